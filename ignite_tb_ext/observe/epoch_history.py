"""Each epoch's losses and metrics, for the handlers that show them to a person."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from ignite.engine import Engine, Events
from torch import Tensor

from ignite_tb_ext._checks import require_callable, require_engine
from ignite_tb_ext._distributed import rank
from ignite_tb_ext.engine.attachments import attachments, handlers_of
from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.side_evaluation import Evaluating
from ignite_tb_ext.functional.smoothing import ExponentialAverage
from ignite_tb_ext.observe.losses import SmoothedLoss, counted, losses_of, stacked
from ignite_tb_ext.sinks.faults import Faults

_LOSSES = ("loss", "swa_loss")


@dataclass
class _Curve(SmoothedLoss):
    iterations: list[int] = field(default_factory=list)  # of the unread losses
    # The average as it would be with the first so many unread losses of this rank's.
    preview: ExponentialAverage | None = None
    previewed: int = 0


class SmoothedLosses(Mapping[str, float]):
    """The smoothed losses by name, worked out only when somebody looks.

    Looking makes no collective, so a progress bar on one rank alone is safe.
    """

    def __init__(self, curves: Mapping[str, _Curve]) -> None:
        self._curves = curves

    def __getitem__(self, name: str) -> float:
        if name not in self._curves:
            raise KeyError(name)
        curve = self._curves[name]
        curve.preview = curve.preview or replace(curve.average)
        for value, weight in curve.unread[curve.previewed :]:
            if weight:
                curve.preview.add(float(value))
        curve.previewed = len(curve.unread)
        return curve.preview.value

    def __iter__(self) -> Iterator[str]:
        return iter(self._curves)

    def __len__(self) -> int:
        return len(self._curves)


class EpochHistory(Handler):
    """Adds a row to `history` as each epoch ends, and then has rank 0 `_show` it."""

    def __init__(
        self, evaluator: Engine | None, output_transform: Callable[[Any], Any] | None
    ) -> None:
        if evaluator is not None:
            require_engine("evaluator", evaluator)
        if output_transform is not None:
            require_callable("output_transform", output_transform, "lambda output: output['loss']")
        self.evaluator = evaluator
        self.output_transform = output_transform
        self.history: list[dict[str, float]] = []
        self._curves: dict[str, _Curve] = defaultdict(_Curve)
        self._runs: dict[Engine, int] = {}  # each evaluator's count, as the epoch started
        self._started = perf_counter()
        self._faults = Faults()

    def register(self, engine: Engine) -> None:
        def cut_short(engine: Engine) -> bool:  # then Ignite fires no EPOCH_COMPLETED
            state = engine.state
            has_row = self.history and self.history[-1]["iteration"] == state.iteration
            return state.iteration == state.max_iters and not has_row

        self.listen(engine, Events.EPOCH_STARTED, self._start_epoch)
        collect, add_row = self._contained(self._collect), self._contained(self._add_row)
        self.listen(engine, Events.ITERATION_COMPLETED, collect, Stage.MEASURE)
        self.listen(engine, Events.EPOCH_COMPLETED, add_row, Stage.REPORT)
        self.listen(engine, Events.COMPLETED, add_row, Stage.REPORT, when=cut_short)
        self.listen(engine, Events.COMPLETED, self._contained(self._amend_row), Stage.REPORT)

    def check(self, engine: Engine) -> None:
        if engine is self.evaluator or attachments(engine).model is not None:
            raise ValueError(f"Attach {type(self).__name__} to the trainer, not to the evaluator.")
        self._start_epoch(engine)

    def reset(self, engine: Engine) -> None:
        self.history = []
        self._curves.clear()

    def state_dict(self) -> dict[str, Any]:
        curves = {
            name: curve.state_dict() | {"iterations": list(curve.iterations)}
            for name, curve in self._curves.items()
        }
        return {"history": [dict(row) for row in self.history], "curves": curves}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.history = [dict(row) for row in state["history"]]
        self._curves.clear()
        for name, saved in state["curves"].items():
            self._curves[name] = _Curve(iterations=list(saved["iterations"]))
            self._curves[name].load_state_dict(saved)

    def _show(self) -> None:
        raise NotImplementedError

    def _smoothed(self, column: str, iteration: int, value: float) -> None:
        """Called with each point of each smoothed loss, when it is read."""

    def _contained(self, action: Callable[[Engine], None]) -> Callable[[Engine], None]:
        def run(engine: Engine) -> None:
            try:
                action(engine)
            except Exception as error:
                subject = f"{type(self).__name__} could not show epoch {engine.state.epoch}"
                self._faults.report(subject, error)

        return run

    def _evaluators(self, engine: Engine) -> list[Engine]:
        if self.evaluator is not None:
            return [self.evaluator]
        runners = sorted(handlers_of(engine, Evaluating), key=lambda each: each._tie_break())
        return list(dict.fromkeys(each.evaluator for each in runners if each.evaluator is not None))

    def _start_epoch(self, engine: Engine) -> None:
        self._started = perf_counter()
        self._runs = {each: attachments(each).runs for each in self._evaluators(engine)}

    def _collect(self, engine: Engine) -> None:
        for name, loss in losses_of(engine, self.output_transform).items():
            curve = self._curves[name]
            curve.unread.append(loss)
            curve.iterations.append(engine.state.iteration)
            if curve.is_full:
                self._read(name)

    def _read(self, name: str) -> float:
        curve = self._curves[name]
        self._curves[name] = _Curve(curve.average)
        values = counted(stacked(curve.unread)) if curve.unread else []
        for iteration, value in zip(curve.iterations, values, strict=True):
            if value is not None:
                curve.average.add(value)
                self._smoothed(_column(name), iteration, curve.average.value)
        # The average passes over NaN, and would show a run that has diverged as a healthy one.
        seen = [value for value in values if value is not None]
        if seen and not any(abs(value) < float("inf") for value in seen):
            return seen[-1]
        return curve.average.value

    def _add_row(self, engine: Engine) -> None:
        row: dict[str, float] = {"epoch": engine.state.epoch, "iteration": engine.state.iteration}
        row |= {_column(name): self._read(name) for name in list(self._curves)}
        for name, value in _numbers(engine.state.metrics).items():
            row.setdefault(f"train_{name}", value)
        self._add_metrics(engine, row)
        self.history.append(row | {"time": perf_counter() - self._started})
        if rank() == 0:
            self._show()

    def _amend_row(self, engine: Engine) -> None:
        """After an early stop, the average is evaluated when the last row has been shown."""
        if not self.history:
            return
        row, now = self.history[-1], self._add_metrics(engine, {})
        late = {name: value for name, value in now.items() if "swa_" in name and name not in row}
        row |= late
        if late and rank() == 0:
            self._show()

    def _add_metrics(self, engine: Engine, row: dict[str, float]) -> dict[str, float]:
        for index, evaluator in enumerate(self._evaluators(engine)):
            metrics = _numbers(evaluator.state.metrics)
            if attachments(evaluator).runs == self._runs.get(evaluator, 0):  # not in this epoch
                metrics = {name: v for name, v in metrics.items() if name.startswith("swa_")}
            for name in sorted(metrics, key=lambda n: (n.startswith("swa_"), n not in _LOSSES)):
                if index:
                    row[f"valid{index + 1}_{name}"] = metrics[name]
                else:
                    taken = name in row or name in ("loss", "time")
                    row[f"valid_{name}" if taken else name] = metrics[name]
        return row


def _column(loss_name: str) -> str:
    return f"train_{loss_name}"


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {
        str(name): float(value)
        for name, value in metrics.items()
        if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }
