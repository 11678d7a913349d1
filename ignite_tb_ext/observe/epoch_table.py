"""One printed row for each epoch."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, TextIO

from ignite.engine import Engine
from tqdm import tqdm

from ignite_tb_ext.core.notebook import in_notebook
from ignite_tb_ext.observe.support.epoch_history import EpochHistory
from ignite_tb_ext.views.html import html_table

_NUMBER_WIDTH = 10  # the longest that `_number` makes
_MOST_DISPLAYED = 200  # epochs; a notebook is sent the whole table after each


class EpochTable(EpochHistory):
    """Prints a row after each epoch: smoothed training loss, validation loss, metrics and time.

    A validation inside an epoch, as on an endless stream, gets a row too, with its `iteration`.

    It shows the metrics that are single numbers, and leaves them blank in an epoch without an
    evaluation. When a new column turns up, the header is printed again. Only rank 0 prints. In a
    notebook it is one table that grows in place, unless `file` is given.

    To have Ignite's progress bar show the smoothed loss, attach it with
    `state_attributes=["smoothed"]`. Without that, losses are read once an epoch.

    Args:
        evaluator: Whose metrics to show. By default all the trainer's evaluators.
        marks: Mark each number that is up or down from the last one in its column.
        file: Where to print, in place of `sys.stdout`.
        output_transform: Picks the loss out of `state.output`, as for `LossLogger`.

    Attributes:
        history: A dict for each row, by column, with `iteration` too. `time` is in seconds.

    Notes:
        - `EpochTable` names a trainer's own metrics `train_<metric>`, and those of a second
          `Validate` `<name>_<metric>`, or `valid2_<metric>` if it has no name. An epoch's time
          includes its validation.
        - On a GPU, the smoothed loss in Ignite's bar costs a read on each iteration.
        - In a notebook it shows the last 200 epochs. In a console that cannot update an output,
          pass `EpochTable(file=sys.stdout)`.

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
        if self.file is None and in_notebook():
            self._display()
        else:
            self._print(sys.stdout if self.file is None else self.file)

    def _display(self) -> None:
        columns = self._columns(chain(*self.history))
        first = max(len(self.history) - _MOST_DISPLAYED, 0)
        rows = [self._cells(at, columns, "↑↓") for at in range(first, len(self.history))]
        header = self._headings(columns)
        caption = f"The last {len(rows)} of {len(self.history):,} rows." if first else ""
        text = "\n".join(self._line(cells, columns) for cells in (header, *rows))
        table = html_table(header, rows, caption=caption, right=header)
        self.output.show({"text/plain": text, "text/html": table})

    def _print(self, file: TextIO) -> None:
        columns, rows = self._columns([*(self._header or ()), *self.history[-1]]), []
        if columns != self._header:
            self._header = columns
            rows.append(self._headings(columns))
        arrows = "↑↓" if "utf" in (getattr(file, "encoding", None) or "utf").lower() else "^v"
        rows.append(self._cells(len(self.history) - 1, columns, arrows))
        # It takes its bars away meanwhile.
        tqdm.write("\n".join(self._line(cells, columns) for cells in rows), file=file)
        file.flush()

    def _columns(self, names: Iterable[str]) -> list[str]:
        own = [name for name in dict.fromkeys(names) if name not in ("epoch", "iteration", "time")]
        return ["iteration"] * self.has_rows_in_epochs + own

    def _headings(self, columns: list[str]) -> list[str]:
        return ["epoch", *(name + " " * self.marks for name in columns), "time"]

    def _cells(self, at: int, columns: list[str], arrows: str) -> list[str]:
        row = self.history[at]
        cells = [_number(row[n]) + self._mark(at, n, arrows) if n in row else "" for n in columns]
        if self.has_rows_in_epochs:
            cells[0] = str(row["iteration"]) + " " * self.marks
        return [str(row["epoch"]), *cells, tqdm.format_interval(round(row["time"]))]

    def _line(self, cells: list[str], columns: list[str]) -> str:
        widths = [5, *(max(len(name), _NUMBER_WIDTH) + self.marks for name in columns), 8]
        return "  ".join(map(str.rjust, cells, widths))

    def _mark(self, at: int, column: str, arrows: str) -> str:
        if not self.marks:
            return ""
        now = self.history[at][column]
        earlier = (self.history[index] for index in reversed(range(at)))
        before = next((row[column] for row in earlier if column in row), now)
        return arrows[0] if now > before else arrows[1] if now < before else " "


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 9999 else f"{value:.2e}"
