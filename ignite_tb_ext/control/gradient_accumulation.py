"""Several batches for one update."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events
from torch import Tensor

from ignite_tb_ext import _compat
from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.engine.attachments import batches_into_epoch
from ignite_tb_ext.engine.batches import to_device
from ignite_tb_ext.engine.control import WINDOW, Control
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.modules import device_of
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.window import Window


class GradientAccumulation(Control):
    """Makes one update from a window of batches, with the gradient of one big batch.

    Batches count by their `weight`, so they may differ in size or in padding. The short window at
    an epoch's end is applied before any other handler sees the model, also when `terminate_epoch`
    or `max_iters` cuts the epoch. `terminate` leaves it open, so that the run can go on.

    Args:
        batches: Batches in a window; or a function of the engine, asked as each window opens.
        drop_last: Discard the short window, and fire `UPDATE_SKIPPED`.
        only: The name of the one network to act on. Each network has its own window.

    Examples:
        >>> GradientAccumulation(3).attach(trainer)
        >>> @trainer.on(StepEvents.UPDATE_COMPLETED)
        ... def report(engine):
        ...     print("update at", engine.state.iteration)
        >>> _ = trainer.run(loader)
        update at 3
        update at 4
    """

    _claim = WINDOW
    _needs_stepper = True

    def __init__(
        self,
        batches: int | Callable[[Engine], int],
        *,
        drop_last: bool = False,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        self.batches = batches if callable(batches) else positive_int("batches", batches)
        self.drop_last = drop_last
        self._loaded: Mapping[str, Any] | None = None  # waits for the run to start

    def register(self, engine: Engine) -> None:
        self._on_step(engine, StepEvents.STEP_STARTED, self._choose_window)
        self.listen(engine, Events.STARTED, self._reopen_windows, Stage.WINDOW)
        self.listen(engine, Events.ITERATION_COMPLETED, self._close, Stage.WINDOW, when=_ends_epoch)
        unforeseen = Events.EPOCH_COMPLETED | Events.TERMINATE_SINGLE_EPOCH
        self.listen(engine, unforeseen, self._close, Stage.WINDOW)

    def unregister(self, engine: Engine) -> None:
        self._close(engine)

    def state_dict(self) -> dict[str, Any]:
        """The half-finished windows, with their gradients."""
        if self._loaded is not None:
            return dict(self._loaded)
        steppers = [] if self._engine is None else self._steppers(self._engine)
        return {"windows": {each.name: state for each in steppers if (state := _saved(each))}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state
        if self._engine is not None and _compat.is_running(self._engine):
            self._reopen_windows(self._engine)

    def _choose_window(self, step: Step) -> None:
        step._weighted = True  # in a window of one too, a batch may have nothing to count
        if not step.opens_window:
            return
        if callable(self.batches):
            step.window_size = positive_int("batches", self.batches(self._require_engine()))
        else:
            step.window_size = self.batches

    def _close(self, engine: Engine) -> None:
        for stepper in self._steppers(engine):
            stepper.close_window(drop=self.drop_last)

    def _reopen_windows(self, engine: Engine) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            for stepper in self._steppers(engine):
                _reopen(stepper, loaded["windows"].get(stepper.name))


def _ends_epoch(engine: Engine) -> bool:
    state = engine.state
    return batches_into_epoch(engine) == state.epoch_length or state.iteration == state.max_iters


def _saved(stepper: Stepper) -> dict[str, Any] | None:
    window = stepper._window
    if window is None or not window.batches:
        return None
    gradients = {n: p.grad.clone() for n, p in stepper.parameters.items() if p.grad is not None}
    return {**vars(window), "losses": list(window.losses), "gradients": gradients}


def _reopen(stepper: Stepper, saved: Mapping[str, Any] | None) -> None:
    stepper._window = None
    if saved is None:
        return
    gradients: dict[str, Tensor] = saved["gradients"]
    parameters = stepper.parameters
    for name, gradient in gradients.items():
        if name not in parameters or parameters[name].shape != gradient.shape:
            raise ValueError(
                f"The saved window has a gradient of shape {list(gradient.shape)} for {name!r}, "
                f"which {stepper.name!r} lacks. Load it into the model that it was saved from."
            )
    stepper._clear_gradients()
    for name, gradient in gradients.items():
        parameter = parameters[name]
        if parameter.grad is None:
            parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)
        else:
            parameter.grad.copy_(gradient)  # a view of a flat master's gradient
    fields = {key: value for key, value in saved.items() if key != "gradients"}
    stepper._window = Window(**to_device(fields, device_of(stepper.model) or "cpu"))
