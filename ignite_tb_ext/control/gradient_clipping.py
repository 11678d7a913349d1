"""Clipping of the true gradients."""

import torch
from ignite.engine import Engine

from ignite_tb_ext._checks import positive_number
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.step import Step


class GradientClipping(Control):
    """Clips once per update, after gradient accumulation, unscaling and all observers.

    The arithmetic is that of `torch.nn.utils.clip_grad_norm_` and `clip_grad_value_`, for sparse
    gradients too. The norm is computed in at least fp32. Given both limits, it clips by value
    first.

    Args:
        max_norm: The largest L2 norm of all of a network's gradients together.
        max_value: The largest magnitude of any element, or of its real and imaginary parts.
        only: The name of the one network to act on. Each network has its own norm.

    Examples:
        >>> GradientClipping(0.01).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> round(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item(), 4)
        0.01
    """

    decides = "the clipping"

    def __init__(
        self,
        max_norm: float | None = None,
        *,
        max_value: float | None = None,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        if max_norm is None and max_value is None:
            raise ValueError("GradientClipping needs a limit. Pass max_norm=1.0, or max_value=.")
        self.max_norm = None if max_norm is None else positive_number("max_norm", max_norm)
        self.max_value = None if max_value is None else positive_number("max_value", max_value)

    def register(self, engine: Engine) -> None:
        self.on_step(engine, StepEvents.UPDATE_STARTED, self._clip)

    def _clip(self, step: Step) -> None:
        parameters = step.parameters.values()
        values = gradients.stored_values(parameters)
        with torch.no_grad():
            if self.max_value is not None:
                for gradient in values:
                    own = local_part(gradient)
                    real = torch.view_as_real(own) if own.is_complex() else own
                    real.clamp_(-self.max_value, self.max_value)
            if self.max_norm is not None and values:
                norm = gradients.total_norm(values)
                gradients.multiply(parameters, (self.max_norm / (norm + 1e-6)).clamp(max=1.0))
