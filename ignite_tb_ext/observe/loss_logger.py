"""The training loss, raw and smoothed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import positive_int, require_callable
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.observe.losses import SmoothedLoss, counted, losses_of, stacked
from ignite_tb_ext.observe.observer import Observer
from ignite_tb_ext.sinks.records import Record, ScalarRecord
from ignite_tb_ext.sinks.sink import Sinks


@dataclass
class _Curve(SmoothedLoss):
    """Its average is the worker's to move."""

    iteration: int = 0  # of the latest loss
    due: bool = False


class LossLogger(Observer):
    """Logs `train/loss`, and `train/loss_smoothed`: a bias-corrected average with decay 0.98.

    The average is over every iteration, logged or not, but passes over NaN and infinity. A network
    that is not named `model` gives `train/<name>_loss`; if it does not step on an iteration that is
    due, it is logged when it next does. A batch with nothing to count has no loss.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between points.
        output_transform: Picks the loss out of `state.output`; a dict gives `train/<key>` for each
            number in it. On an engine with no `Stepper`, the default is the output as it is.

    Examples:
        >>> LossLogger(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(sink.scalars)
        ['train/loss', 'train/loss_smoothed']
    """

    _stage = Stage.MEASURE  # before a user's checkpoint, which may hold this handler's state

    def __init__(
        self,
        sink: Sinks,
        *,
        every: int = 25,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(sink, every=positive_int("every", every))
        if output_transform is not None:
            require_callable("output_transform", output_transform, "lambda output: output['loss']")
        self.output_transform = output_transform
        self._curves: dict[str, _Curve] = defaultdict(_Curve)
        self._all_due = False  # when due before any loss has been seen

    def register(self, engine: Engine) -> None:
        collect = self._contained(self._collect)
        self.listen(engine, Events.ITERATION_COMPLETED, collect, Stage.MEASURE)

    def reset(self, engine: Engine) -> None:
        self._curves.clear()
        self._all_due = False

    def observe(self, engine: Engine) -> None:
        self._all_due = True
        for name, curve in self._curves.items():
            if curve.iteration != engine.state.iteration:
                curve.due = True
            elif curve.unread:  # else it was overdue, and has just been logged
                self._read(name, curve, self.iteration(engine))

    def state_dict(self) -> dict[str, Any]:
        for name, curve in self._curves.items():
            if len(curve.unread) > 1:  # the latest may yet be logged
                latest = curve.unread.pop()
                self._read(name, curve, None)
                curve.unread.append(latest)
        self.sink.flush()
        curves = {
            name: curve.state_dict() | {"iteration": curve.iteration, "due": curve.due}
            for name, curve in self._curves.items()
        }
        return {"curves": curves, "all_due": self._all_due}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._curves.clear()
        self._all_due = state["all_due"]
        for name, saved in state["curves"].items():
            self._curves[name] = _Curve(iteration=saved["iteration"], due=saved["due"])
            self._curves[name].load_state_dict(saved)

    def _collect(self, engine: Engine) -> None:
        for name, loss in losses_of(engine, self.output_transform).items():
            if name not in self._curves:
                self._curves[name].due = self._all_due
            curve = self._curves[name]
            if curve.is_full:
                self._read(name, curve, None)
            curve.unread.append(loss)
            curve.iteration = engine.state.iteration
            if curve.due:
                self._read(name, curve, self.iteration(engine))

    def _read(self, name: str, curve: _Curve, iteration: int | None) -> None:
        """Have the worker fold the unread losses in, and log the last if given an `iteration`."""
        unread, curve.unread = curve.unread, []
        curve.due = curve.due and iteration is None
        losses, average = stacked(unread), curve.average

        def make() -> Iterator[Record]:
            values = counted(losses)
            for value in values:
                if value is not None:
                    average.add(value)
            if iteration is not None and values[-1] is not None:
                yield ScalarRecord(f"train/{name}", iteration, values[-1])
            if iteration is not None and average.count:
                yield ScalarRecord(f"train/{name}_smoothed", iteration, average.value)

        self.sink._submit(f"train/{name}", make, size=16 * len(unread))
