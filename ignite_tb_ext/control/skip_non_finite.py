"""Keeping NaN and Inf out of the model."""

import torch
from ignite.engine import Engine

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.control.support.skipping import SkippingControl
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.state.fields import saved


class SkipNonFinite(SkippingControl):
    """Skips an update whose gradients contain NaN or Inf, with or without mixed precision.

    Weights and optimizer state stay as they were, and buffers, such as batch norm's running
    statistics, go back to before the update's first micro-batch. A recurrent model's `reset()` is
    called.

    Args:
        patience: After this many skips in a row the run stops with a `RuntimeError`. An fp16
            overflow does not count while the loss is finite and its scale can still be lowered.
        only: The name of the one network to act on.

    Examples:
        >>> SkipNonFinite().attach(trainer)
        >>> _ = trainer.run([(torch.full((2, 4), torch.nan), torch.tensor([0, 1])), *loader])
        >>> bool(model.weight.isfinite().all())
        True
    """

    decides = "what happens to non-finite gradients"

    _in_a_row: dict[str, int] = saved({})

    def __init__(self, *, patience: int = 10, only: str | None = None) -> None:
        super().__init__(only=only)
        self.patience = positive_int("patience", patience)

    def register(self, engine: Engine) -> None:
        self.on_step(engine, StepEvents.STEP_STARTED, self._remember)
        self.on_step(engine, StepEvents.UPDATE_COMPLETED, self._updated)
        self.on_step(engine, StepEvents.UPDATE_SKIPPED, self._skipped)

    def _remember(self, step: Step) -> None:
        step.check_finite = True
        self._back_up(step)

    def _updated(self, step: Step) -> None:
        self._in_a_row[step.name] = 0
        self._forget(step)

    def _skipped(self, step: Step) -> None:
        self._restore(step)
        if step.skip_reason != "non_finite":
            return
        count = self._in_a_row[step.name] = self._in_a_row.get(step.name, 0) + 1
        if count >= self.patience:
            bf16 = "use torch.bfloat16 (bf16), " * (step.autocast_dtype == torch.float16)
            self.give_up(
                step,
                f"The gradients of {step.name!r} were non-finite {count} times in a row, up to "
                f"iteration {step.iteration}; the weights are those from before. Check the data "
                f"for NaN, lower the learning rate, {bf16}or raise SkipNonFinite's patience.",
            )
