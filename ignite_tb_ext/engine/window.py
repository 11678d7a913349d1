"""The arithmetic of a window: the batches that make one update."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.replicas import Replicas
from ignite_tb_ext.engine.step import SkipReason
from ignite_tb_ext.engine.weights import Weight, as_precise


@dataclass
class Window:
    """Keeps `.grad` equal to `loss_scale · Σ weight · gradient / divisor`, reading no tensor.

    The right divisor, the total weight, is known only at the last batch. Until then it is guessed
    from the heaviest batch so far, which keeps fp16 gradients near their final size. For equal
    batches the guess is right, and the arithmetic is that of the usual `loss / size`.
    """

    size: int
    loss_scale: float
    can_lower_scale: bool
    check_finite: bool
    batches: int = 0
    total: Weight = 0
    divisor: Weight = 0
    losses: list[Tensor] = field(default_factory=list)

    @property
    def at_last_batch(self) -> bool:
        return self.batches + 1 >= self.size

    def weigh(self, weight: Weight, parameters: Iterable[Tensor], replicas: Replicas) -> Weight:
        """Make room for a batch, and return what to multiply its loss by."""
        weight = as_precise(weight)
        self.total = self.total + weight
        if self.at_last_batch:
            self.settle(parameters, replicas)
        else:
            # Where the ranks' gradients meet at every batch, they must guess alike.
            guess = self.size * (replicas.mean(weight) if replicas.averages_each_batch else weight)
            self._divide_by(_larger(self.divisor, guess), parameters)
        return _ratio(weight, self.divisor)

    def settle(self, parameters: Iterable[Tensor], replicas: Replicas) -> None:
        """Replace the guess by the total. DDP and FSDP divide by the number of ranks themselves."""
        self._divide_by(replicas.mean(self.total), parameters)

    def unscale(
        self, parameters: Iterable[Tensor], replicas: Replicas, also_checked: Sequence[Tensor]
    ) -> SkipReason | None:
        """Take the loss scale out, and say why the window must be dropped, if it must."""
        if not self.check_finite:
            gradients.multiply(parameters, 1 / self.loss_scale)
            return None
        bad_loss = ~torch.stack(self.losses).isfinite().all()
        values, device = gradients.stored_values(parameters), bad_loss.device
        flag = gradients.unscale(values, self.loss_scale, device) * (1 + bad_loss)
        if also_checked:
            flag = torch.maximum(flag, 2 * gradients.unscale(also_checked, 1, device))
        verdict = replicas.maximum(flag).item()  # the update's one read
        if verdict == 0:
            return None
        return "overflow" if verdict == 1 and self.can_lower_scale else "non_finite"

    def _divide_by(self, divisor: Weight, parameters: Iterable[Tensor]) -> None:
        if self.batches:
            gradients.multiply(parameters, _ratio(self.divisor, divisor))
        self.divisor = divisor


def _ratio(part: Weight, whole: Weight) -> Weight:
    """`part / whole`, and zero while nothing has been counted."""
    if isinstance(whole, Tensor):
        return torch.where(whole > 0, torch.div(part, whole), 0.0)
    return part / whole if whole else 0.0


def _larger(first: Weight, second: Weight) -> Weight:
    if isinstance(first, Tensor):
        return first.clamp(min=second)
    return second.clamp(min=first) if isinstance(second, Tensor) else max(first, second)
