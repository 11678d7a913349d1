"""A progress bar that counts updates."""

import html
import numbers
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, TextIO

from ignite.engine import Engine, Events
from torch import Tensor
from tqdm import tqdm

from ignite_tb_ext._checks import optional_engine, positive_number
from ignite_tb_ext._distributed.groups import ALONE, rank
from ignite_tb_ext._torch.devices import download
from ignite_tb_ext._torch.modules import compute_device
from ignite_tb_ext.core import Run, RunEvents, Stage
from ignite_tb_ext.core.notebook import LiveOutput, in_notebook
from ignite_tb_ext.engine.evaluators import adopt_evaluator
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.position import update_position
from ignite_tb_ext.engine.weighed import WeighedNetwork
from ignite_tb_ext.observe.epoch_table import EpochTable
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.observe.support.smoothed_losses import SmoothedLosses, to_show

_REDRAW_SECONDS = 0.2
_MOST_METRICS = 8
_WIDE = 80  # columns; in fewer, there is no room for the bar and the time so far
_BAR = "{percentage:3.0f}%|{bar}| {desc}"


class Progress(Observer):
    """Shows the updates out of the run's total, the time left, the loss and the learning rate.

    In a terminal it is a bar, and in a notebook an output that is updated in place. Into a file or
    a pipe it writes a plain line now and then. Each validation's results get a line too, unless
    there is an `EpochTable`. The loss is rank 0's, smoothed as `train/loss_smoothed` is. On a GPU
    it lags by a moment, so that the device is never made to wait.

    Args:
        evaluator: Whose results to show. By default all the trainer's evaluators.
        file: Where to write, in place of `sys.stderr`.
        every_seconds: The time between plain lines.

    Examples:
        >>> import sys
        >>> Progress(file=sys.stdout).attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        1/8 updates, 00:00 so far, loss ..., lr 0.1
        8/8 updates, 00:0... so far, loss ..., lr 0.1
    """

    sink_is_optional = needs_networks = True

    def __init__(
        self,
        evaluator: Engine | None = None,
        *,
        file: TextIO | None = None,
        every_seconds: float = 30.0,
    ) -> None:
        super().__init__(None)
        if file is not None and not hasattr(file, "write"):
            raise TypeError(f"file must be open for writing text, got {file!r}. Pass open(...).")
        self.evaluator = optional_engine("evaluator", evaluator)
        self.file = file
        self.every_seconds = positive_number("every_seconds", every_seconds)
        self._bar: Any = None
        self._started: tuple[float, float] | None = None  # the time and the share, after one batch
        self._is_shown = True
        self._output: LiveOutput | None = None

    def register(self, engine: Engine) -> None:
        if rank() != 0:
            return
        trained = Events.ITERATION_COMPLETED | RunEvents.TRAINED_IN_HANDLER
        self.listen(engine, trained, self._note_iteration, Stage.MEASURE)
        self.listen(engine, RunEvents.EVALUATION_COMPLETED, self._show_results, Stage.REPORT)
        self.listen(engine, RunEvents.RETURNING, self._finish, Stage.PREPARE)

    def unregister(self, engine: Engine) -> None:
        bar, self._bar, self._started = self._bar, None, None
        if bar is not None:
            bar.close()

    def prepare_run(self, engine: Engine) -> None:
        adopt_evaluator(self, engine)

    def check(self, engine: Engine) -> None:
        self._losses = SmoothedLosses(None, ALONE)
        self._losses.with_others = False
        self._waiting: dict[str, Callable[[], Any]] = {}  # what is on its way from the device
        self._values: dict[str, float] = {}
        self._results, self._next_at, self._began = "", 0.0, monotonic()
        self._is_running = True
        self._output = LiveOutput() if self.file is None and in_notebook() else None
        self._lags = any(compute_device(n.model).type != "cpu" for n in networks(engine))

    @property
    def _stream(self) -> TextIO:
        return sys.stderr if self.file is None else self.file

    @property
    def _is_plain(self) -> bool:
        return self._output is None and not getattr(self._stream, "isatty", bool)()

    def _note_iteration(self, engine: Engine) -> None:
        self._is_shown = False
        is_full = any(map(self._losses.is_full, self._losses.collect(engine)))
        if is_full or monotonic() >= self._next_at - self._lead:
            self._fetch(engine, waits=not self._lags)
        if monotonic() >= self._next_at:
            self._show(engine)

    @property
    def _lead(self) -> float:
        """A plain line is rare, so its loss is fetched a little ahead of it."""
        return _REDRAW_SECONDS if self._lags and self._is_plain else 0.0

    def _fetch(self, engine: Engine, *, waits: bool) -> None:
        """Read what was asked for last time, and ask for the latest values."""
        self._read()
        for name in [name for name, rows in self._losses.unread.items() if rows]:
            self._waiting[name] = _last_of(self._losses.take_smoothed(name))
        rates = [
            group["lr"]
            for n in networks(engine)
            for group in n.groups
            if group.get("lr") is not None
        ]
        if rates:
            read = download(rates)
            self._waiting["lr"] = lambda: max(map(float, read()))
        if waits:
            self._read()

    def _read(self) -> None:
        self._values |= {name: read() for name, read in self._waiting.items()}
        self._waiting = {}

    def _show(self, engine: Engine) -> None:
        now, (done, total, unit) = monotonic(), _count(engine)
        self._next_at = now + (self.every_seconds if self._is_plain else _REDRAW_SECONDS)
        share = min(done / total, 1) if total else 0.0
        since, first = self._started = self._started or (now, share)
        parts = [f"{done:,}{f'/{total:,}' if total else ''} {unit}"]
        is_narrow = self._bar is not None and 0 < (self._bar.ncols or 0) < _WIDE
        parts += [f"{tqdm.format_interval(now - self._began)} so far"] * (not is_narrow)
        if first < share < 1 and self._is_running:
            left = (now - since) / (share - first) * (1 - share)
            parts.append(f"{tqdm.format_interval(left)} left")
        parts += [f"{name} {value:.4g}" for name, value in self._values.items()]
        self._draw(", ".join(parts), share if total and not is_narrow else None)
        self._is_shown = True

    def _draw(self, text: str, share: float | None) -> None:
        if self._output is not None:
            bar = f'<progress value="{share}"></progress> ' if share is not None else ""
            lines = list(filter(None, (text, self._results)))
            page = bar + "<br>".join(map(html.escape, lines))
            self._output.show({"text/plain": "\n".join(lines), "text/html": page})
        elif self._is_plain:
            print(text, file=self._stream, flush=True)
        else:
            if self._bar is None:
                self._bar = tqdm(total=1, file=self._stream, dynamic_ncols=True, bar_format="")
            self._bar.bar_format = "{desc}" if share is None else _BAR
            self._bar.n = share or 0
            self._bar.set_description_str(text)

    def _show_results(self, engine: Engine) -> None:
        evaluator = Run(engine).latest_evaluator
        if evaluator is None or self.evaluator not in (None, evaluator):
            return
        if Run(engine).handlers(EpochTable):
            return
        scores = [
            f"{name} {float(value):.4g}"
            for name, value in evaluator.state.metrics.items()
            if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and not value.ndim)
        ]
        done, _, unit = _count(engine)
        name = Run(evaluator).data_name or Run(evaluator).name or "valid"
        more = ["..."] * (len(scores) > _MOST_METRICS)
        self._results = f"{name} after {done:,} {unit}: {', '.join(scores[:_MOST_METRICS] + more)}"
        if self._output is not None:
            self._show(engine)
        elif scores:
            tqdm.write(self._results, file=self._stream)
            self._stream.flush()

    def _finish(self, engine: Engine) -> None:
        self._is_running, is_plain = False, self._is_plain
        try:
            if not self._is_shown or (self._started and (self._lags or not is_plain)):
                self._fetch(engine, waits=True)
                self._show(engine)
        finally:
            self.unregister(engine)


def _last_of(read: Callable[[], Any]) -> Callable[[], float]:
    return lambda: float(to_show(*read()[-1][1:]))


def _count(engine: Engine) -> tuple[int, int | None, str]:
    """How many have been made, how many the run is to have, and of what."""
    plan, found = Run(engine).plan, Run(engine).handlers(WeighedNetwork)
    if plan.max_updates is not None:
        return plan.updates_done(), plan.max_updates, "updates"
    updates = max((network.attempted_updates for network in found), default=0)
    if updates and not plan.epochs:
        return updates, None, "updates"
    for network in found if plan.epochs else ():
        position, total = update_position(engine, network)
        # A script may accumulate by itself, or update only at the end of an epoch.
        if network.attempted_updates >= (done := position + network.window.is_empty):
            return done, total, "updates"
    return engine.state.iteration, plan.iterations, "iterations"
