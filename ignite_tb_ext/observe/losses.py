"""An iteration's losses, kept unread until someone needs their values."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._distributed import sum_over_ranks, world_size
from ignite_tb_ext.engine.attachments import handlers_of
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.weights import Weight, as_precise
from ignite_tb_ext.functional.smoothing import ExponentialAverage

# A loss and the weight of its batch. Either may be a tensor on the device.
Loss = tuple[Weight, Weight]

_MOST_UNREAD = 4096


@dataclass
class SmoothedLoss:
    """A loss's exponential average, and the later losses that are not in it yet."""

    average: ExponentialAverage = field(default_factory=ExponentialAverage)
    unread: list[Loss] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        """Whether to read the losses now, due or not, to bound the memory."""
        return len(self.unread) >= _MOST_UNREAD

    def state_dict(self) -> dict[str, Any]:
        unread = [(float(value), float(weight)) for value, weight in self.unread]
        return {"total": self.average.total, "count": self.average.count, "unread": unread}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.average = ExponentialAverage(total=state["total"], count=state["count"])
        self.unread = list(state["unread"])


def losses_of(engine: Engine, transform: Callable[[Any], Any] | None = None) -> dict[str, Loss]:
    """By name, the losses of the iteration that has just been computed. Reads no tensor.

    They are the steppers' own, or with a `transform` or no stepper, those in `state.output`.
    """
    steppers = handlers_of(engine, Stepper) if transform is None else ()
    if not steppers:
        output = engine.state.output if transform is None else transform(engine.state.output)
        return {name: (value, 1) for name, value in _numbers_in(output).items()}
    losses: dict[str, Loss] = {}
    for stepper in steppers:
        step = stepper._step
        if step is not None and step.iteration == engine.state.iteration and step.loss is not None:
            name = "loss" if stepper.name == "model" else f"{stepper.name}_loss"
            losses[name] = step.loss, step.weight if step._weighted else 1
    return losses


class Stacked(NamedTuple):
    """Each iteration's loss over all ranks, and its weight, still unread."""

    values: Tensor
    weights: Tensor | tuple[Weight, ...]


def stacked(losses: list[Loss]) -> Stacked:
    column, weights = zip(*losses, strict=True)
    values = _as_vector(column)
    if world_size() == 1:
        are_numbers = set(map(type, weights)) <= {int, float}
        return Stacked(values, weights if are_numbers else _as_vector(weights))
    values, counts = torch.as_tensor(as_precise(values)), _as_vector(weights)
    # Only a copy from the CPU is safe to use without waiting for it.
    counts = counts.to(values.dtype).to(values.device, non_blocking=counts.is_cpu)
    totals, counts = sum_over_ranks(torch.stack([values * counts, counts]))
    return Stacked(totals / counts, counts)


def counted(losses: Stacked) -> list[float | None]:
    """Read what `stacked` made. An iteration with nothing to count has no loss."""
    values, weights = (each.tolist() if isinstance(each, Tensor) else each for each in losses)
    return [float(value) if weight else None for value, weight in zip(values, weights, strict=True)]


def _as_vector(column: tuple[Weight, ...]) -> Tensor:
    tensors = [each for each in column if isinstance(each, Tensor)]
    if not tensors:
        return torch.tensor(column, dtype=torch.float64)
    device = tensors[-1].device
    # Mixed after a resume, or where a step function makes up a loss for an empty batch.
    if len(tensors) < len(column) or len({each.device for each in tensors}) > 1:
        wide = torch.float32 if device.type == "mps" else torch.float64
        tensors = [torch.as_tensor(each, dtype=wide, device=device) for each in column]
    return torch.stack(tensors)


def _numbers_in(output: Any) -> dict[str, Weight]:
    # MONAI splits its output into a dict for each sample, and repeats the batch's loss in each.
    first = output[0] if isinstance(output, list) and output else None
    if isinstance(first, Mapping) and "loss" in first:
        output = first["loss"]
    named = output if isinstance(output, Mapping) else {"loss": output}
    found: dict[str, Weight] = {}
    for name, value in named.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.detach() if value.requires_grad else value
            found[str(name)] = value.reshape(()) if value.ndim else value
        elif isinstance(value, numbers.Real) or (isinstance(value, np.ndarray) and not value.ndim):
            found[str(name)] = float(value)
    if not found and output is not None:
        raise TypeError(
            f"state.output is a {type(output).__name__} that is no loss, nor a dict with one. Pass "
            "output_transform=lambda output: ... to pick the loss out."
        )
    return found
