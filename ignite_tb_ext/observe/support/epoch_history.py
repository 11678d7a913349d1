"""Each epoch's losses and metrics, for the handlers that show them to a person."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import optional_engine
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._torch.outputs import numbers_among
from ignite_tb_ext.core import Run, RunEvents, Stage
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.notebook import LiveOutput
from ignite_tb_ext.engine.evaluators import adopt_evaluator
from ignite_tb_ext.engine.network import models_of, networks
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.observe.support.smoothed_losses import SmoothedLosses, to_show
from ignite_tb_ext.state.fields import Stateful, saved


class EpochHistory(Observer, Stateful):
    """Adds a row to `history` after each epoch or validation, and then has rank 0 `show` it."""

    sink_is_optional = True

    history: list[dict[str, float]] = saved([])
    has_rows_in_epochs: bool = saved(False)

    needs_networks = spans_runs = True

    def __init__(
        self, evaluator: Engine | None, output_transform: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(None)
        self.evaluator = optional_engine("evaluator", evaluator)
        self.output_transform = output_transform
        self.losses = SmoothedLosses(output_transform)
        self._is_validated, self.output = False, LiveOutput()
        self._counts: dict[Engine, int] = {}  # of each evaluator's runs, as the row started
        self._started = perf_counter()

    def show(self) -> None:
        raise NotImplementedError

    def note_point(self, column: str, iteration: int, value: float) -> None:
        """Called with each point of each smoothed loss, when it is read."""

    def register(self, engine: Engine) -> None:
        self.listen(engine, Events.EPOCH_STARTED, self._start_epoch)
        self.listen(engine, Events.ITERATION_COMPLETED, self._collect, Stage.MEASURE)
        ends = Events.ITERATION_COMPLETED
        self.listen(engine, ends, self.observe, Stage.REPORT, when=lambda _: self._is_validated)
        self.listen(engine, RunEvents.EVALUATION_COMPLETED, self._note_evaluation)
        self.listen(engine, Events.COMPLETED, self._complete_last_row, Stage.REPORT)

    def prepare_run(self, engine: Engine) -> None:
        adopt_evaluator(self, engine)

    def check(self, engine: Engine) -> None:
        if engine is self.evaluator or (models_of(engine) and not networks(engine)):
            raise ValueError(f"Attach {type(self).__name__} to the trainer, not to the evaluator.")
        self._start_epoch(engine)

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self.losses.load_state_dict({})
        self.output = LiveOutput()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"curves": self.losses.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.losses.load_state_dict(state["curves"])

    def observe(self, engine: Engine) -> None:
        self.has_rows_in_epochs |= engine.last_event_name == Events.ITERATION_COMPLETED
        self.losses.align()
        row: dict[str, float] = {"epoch": Run(engine).epoch, "iteration": self.iteration(engine)}
        row |= {_column(name): self._read(name) for name in self.losses}
        for name, value in numbers_among(engine.state.metrics).items():
            row.setdefault(_column(name), value)
        self._add_metrics(engine, row)
        self.history.append(row | {"time": perf_counter() - self._started})
        self._start_epoch(engine)
        if rank() == 0:
            self.show()

    def evaluators(self, engine: Engine) -> dict[str, Engine]:
        return Run(engine).evaluators if self.evaluator is None else {"valid": self.evaluator}

    def _start_epoch(self, engine: Engine) -> None:
        self._started, self._is_validated = perf_counter(), False
        self._counts = {other: Run(other).count for other in self.evaluators(engine).values()}

    def _note_evaluation(self, engine: Engine) -> None:
        """One at the end of an epoch, or of the run, has that row."""
        evaluator, run = Run(engine).latest_evaluator, Run(engine)
        has_row = run.ends_epoch or run.plan.is_last_iteration
        if evaluator is None or evaluator not in self.evaluators(engine).values():
            return
        if run.is_running:
            self._is_validated |= not has_row
        elif Run(evaluator).is_validation:
            self._extend_last_row(self._add_metrics(engine, {}))

    def _collect(self, engine: Engine) -> None:
        for name in filter(self.losses.is_full, self.losses.collect(engine)):
            self._read(name)

    def _read(self, name: str) -> float:
        shown, earlier = None, attachments(self.require_engine()).earlier.iterations
        for iteration, value, smoothed in self.losses.take_smoothed(name)():
            if value is not None:
                shown = to_show(value, smoothed)
                self.note_point(_column(name), earlier + iteration, shown)
        return self.losses[name] if shown is None else shown

    def _complete_last_row(self, engine: Engine) -> None:
        """`max_iters` fires no `EPOCH_COMPLETED`, and after an early stop an average comes late."""
        has_row = self.history and self.history[-1]["iteration"] == self.iteration(engine)
        if Run(engine).plan.is_last_iteration and not has_row:
            self.observe(engine)
        elif Run(engine).metric_prefixes:
            self._extend_last_row(self._add_metrics(engine, {}, only_prefixed=True))

    def _extend_last_row(self, metrics: dict[str, float]) -> None:
        for row in self.history[-1:]:
            late = {name: value for name, value in metrics.items() if row.get(name) != value}
            row |= late
            if late and rank() == 0:
                self.show()

    def _add_metrics(
        self, engine: Engine, row: dict[str, float], *, only_prefixed: bool = False
    ) -> dict[str, float]:
        prefixes = Run(engine).metric_prefixes
        losses = ["loss", *(f"{prefix}loss" for prefix in prefixes)]
        for index, (source, evaluator) in enumerate(self.evaluators(engine).items()):
            metrics = numbers_among(Run(evaluator).validation_metrics)
            if only_prefixed or Run(evaluator).count == self._counts.get(evaluator, 0):
                metrics = {name: v for name, v in metrics.items() if name.startswith(prefixes)}
            for name in sorted(metrics, key=lambda n: (n.startswith(prefixes), n not in losses)):
                is_taken = index or Run(evaluator).name not in (None, "valid")
                is_taken = is_taken or name in row or name in ("loss", "time")
                row[f"{source}_{name}" if is_taken else name] = metrics[name]
        return row


def _column(loss_name: str) -> str:
    return f"train_{loss_name}"
