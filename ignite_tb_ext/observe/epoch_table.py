"""One printed row for each epoch."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TextIO

from ignite.engine import Engine

from ignite_tb_ext.observe.support.epoch_history import EpochHistory

_NUMBER_WIDTH = 10  # the longest that `_number` makes


class EpochTable(EpochHistory):
    """Prints a row after each epoch: smoothed training loss, validation loss, metrics and time.

    It shows the metrics that are single numbers, and leaves them blank in an epoch without an
    evaluation. When a new column turns up, the header is printed again. Only rank 0 prints.

    To have Ignite's progress bar show the smoothed loss, attach it with
    `state_attributes=["smoothed"]`. Without that, losses are read once an epoch.

    Args:
        evaluator: Whose metrics to show. By default all the trainer's evaluators.
        marks: Mark each number that is up or down from the last one in its column.
        file: Where to print, in place of `sys.stdout`.
        output_transform: Picks the loss out of `state.output`, as for `LossLogger`.

    Attributes:
        history: A dict for each epoch, by column, with `iteration` too. `time` is in seconds.

    Examples:
        >>> Validate(evaluator, loader).attach(trainer)
        >>> EpochTable().attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        epoch  train_loss  valid_loss      time
            1         ...         ...     00:0...
            2         ...         ...     00:0...
    """

    def __init__(
        self,
        evaluator: Engine | None = None,
        *,
        marks: bool = False,
        file: TextIO | None = None,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(evaluator, output_transform)
        if file is not None and not hasattr(file, "write"):
            raise TypeError(f"file must be open for writing text, got {file!r}. Pass open(...).")
        self.marks = marks
        self.file = file
        self._header: list[str] | None = None  # the columns, as last printed

    def unregister(self, engine: Engine) -> None:
        vars(engine.state).pop("smoothed", None)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._header = None
        vars(engine.state)["smoothed"] = self.losses

    def show(self) -> None:
        file = sys.stdout if self.file is None else self.file
        row, lines = self.history[-1], []
        known = dict.fromkeys([*(self._header or ()), *row])
        columns = [name for name in known if name not in ("epoch", "iteration", "time")]
        gap = " " * self.marks
        widths = [max(len(name), _NUMBER_WIDTH) + len(gap) for name in columns]

        def line(epoch: str, cells: list[str], time: str) -> str:
            middle = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
            return "  ".join([epoch.rjust(5), *middle, time.rjust(8)])

        if columns != self._header:
            self._header = columns
            lines.append(line("epoch", [name + gap for name in columns], "time"))
        arrows = "↑↓" if "utf" in (getattr(file, "encoding", None) or "utf").lower() else "^v"
        cells = [_number(row[n]) + self._mark(n, arrows) if n in row else "" for n in columns]
        lines.append(line(str(row["epoch"]), cells, _clock(row["time"])))
        text = "\n".join(lines)
        if "tqdm" in sys.modules:  # it takes its bars away meanwhile
            sys.modules["tqdm"].tqdm.write(text, file=file)
        else:
            file.write(text + "\n")
        file.flush()

    def _mark(self, column: str, arrows: str) -> str:
        if not self.marks:
            return ""
        now = self.history[-1][column]
        earlier: list[Mapping[str, float]] = [row for row in self.history[:-1] if column in row]
        before = earlier[-1][column] if earlier else now
        return arrows[0] if now > before else arrows[1] if now < before else " "


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 9999 else f"{value:.2e}"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{f'{hours}:' if hours else ''}{minutes:02}:{seconds:02}"
