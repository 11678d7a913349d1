"""The gradients of terms that are means over other items than the rest of their loss."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.devices import Weight, at_least_fp32, copies_of
from ignite_tb_ext.engine.gradients import set_aside


@dataclass(eq=False)
class TermBuffer:
    """Σ weight · gradient of one group of terms, until the window's total weight is known.

    Attributes:
        summed: Whether the terms are sums, which need no divisor.
        total: The weight so far.
        gradients: By the model's parameter, in at least fp32.
    """

    summed: bool
    total: Weight = 0
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)

    def add(
        self, parameters: Iterable[Tensor], backward: Callable[[], None], times: Weight
    ) -> None:
        """Add so many `times` the gradient that `backward` gives. `.grad` stays as it is."""
        with set_aside(parameters):
            backward()
            for parameter in parameters:
                if parameter.grad is not None:
                    new = _multiplied(at_least_fp32(parameter.grad), times)
                    held = self.gradients.get(parameter)
                    self.gradients[parameter] = new if held is None else held.add_(new)

    def empty_into_gradients(self, times: Weight) -> None:
        while self.gradients:
            parameter, held = self.gradients.popitem()
            share = _multiplied(held, times).to(parameter.dtype)
            parameter.grad = share if parameter.grad is None else parameter.grad + share

    def state_dict(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        held = {name: self.gradients[p] for name, p in parameters.items() if p in self.gradients}
        return {"summed": self.summed, "total": self.total, "gradients": copies_of(held)}

    @classmethod
    def loaded(cls, state: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> "TermBuffer":
        saved = ((parameters[name], gradient) for name, gradient in state["gradients"].items())
        held = {p: sharded_like(gradient, p).to(p.device, copy=True) for p, gradient in saved}
        return cls(state["summed"], state["total"], held)


def _multiplied(gradient: Tensor, factor: Weight) -> Tensor:
    if isinstance(factor, Tensor):
        factor = factor.to(gradient.device, torch.promote_types(gradient.dtype, torch.float32))
    return gradient * factor
