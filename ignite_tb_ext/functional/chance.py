"""The loss of the best prediction that knows nothing of its sample."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST = 1 << 22  # values of an output; of a larger one, evenly spaced samples stand for it


def against_constant(
    loss_fn: Callable[[Tensor, Tensor], Any], output: Tensor, target: Tensor, weights: Any = 1.0
) -> tuple[float, float]:
    """The loss of `output`, and the lowest loss of a constant prediction, which may be NaN.

    Each sample's constant is fitted on the other samples, so that a small batch does not flatter
    it. The work is done on the CPU, where a value that the loss refuses cannot end the process.

    Args:
        loss_fn: Takes a prediction and the target.
        output: The model's prediction.
        target: Class indices, or values of the output's size.
        weights: What the loss is multiplied by: a number, or one for each of its values.
    """
    rows = slice(None, None, output.numel() // _MOST + 1)
    output, target = (
        tensor[rows].cpu().float() if tensor.is_floating_point() else tensor[rows].cpu()
        for tensor in (output.detach(), target.detach())
    )
    weights = weights[rows].cpu() if getattr(weights, "ndim", 0) else float(weights)
    losses = []
    for constant in _constants(output, target):
        with suppress(RuntimeError, ValueError):
            losses.append((loss_fn(constant, target) * weights).sum())
    valid = [loss for loss in map(float, losses) if 0 <= loss < math.inf]
    return float((loss_fn(output, target) * weights).sum()), min(valid, default=math.nan)


def bounds_of(output: Tensor) -> tuple[float, float]:
    """The range that its values keep to: that of probabilities, of their logarithms, or none."""
    low, high = map(float, output.aminmax())
    return (0, 1) if 0 <= low <= high <= 1 else (-math.inf, 0 if high <= 0 else math.inf)


def class_axis(output: Tensor, target: Tensor) -> int | None:
    """Where `output` has a score for each class, if `target` has class indices."""
    for axis in () if target.is_floating_point() or output.ndim < 2 else (1, output.ndim - 1):
        if output.shape[:axis] + output.shape[axis + 1 :] == target.shape:
            return axis if output.shape[axis] > 1 else None
    return None


def _constants(output: Tensor, target: Tensor) -> Iterator[Tensor]:
    """The mean output; the median target; and the mean target, in each form that losses take."""
    if len(output) > 1:
        yield _of_others(output)
    if (axis := class_axis(output, target)) is not None:
        classes, labels = output.shape[axis], target.flatten().long()
        own = F.one_hot(labels % classes, classes) * (labels % classes == labels)[:, None]
        counts = own.sum(0) - own + math.sqrt(len(own)) / classes
        shares = F.normalize(counts, 1).reshape(*target.shape, classes).movedim(-1, axis)
        for means in (shares, torch.full_like(output, 1 / classes)):
            yield means if bounds_of(output)[0] == 0 else means.log()
    elif target.numel() == output.numel() and len(output) > 1:
        each = _of_others(target.reshape(output.shape).float())
        halves = target.reshape(output.shape).float().chunk(2)  # each gets the other's median
        yield torch.cat([b.median(0).values.expand_as(a) for a, b in (halves, halves[::-1])])
        places = [0, *range(2, each.ndim)]  # of a map, which few samples would fit badly one by one
        for means in (each, each.mean(places, keepdim=True).expand_as(each))[: 1 + (each.ndim > 2)]:
            yield means
            if bounds_of(means)[0] == 0 != bounds_of(output)[0]:
                yield from (means.logit(1e-3), means.clamp(min=1e-3).log())


def _of_others(rows: Tensor) -> Tensor:
    return (rows.sum(0) - rows) / (len(rows) - 1)
