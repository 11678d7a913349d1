"""One loss for each sample, from whatever loss function was trained with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext.engine.batches import map_tensors
from ignite_tb_ext.engine.weights import unreduced

LossFn = Callable[[Any, Any], Tensor]


def losses_of(loss_fn: LossFn, prediction: Any, target: Any, count: int) -> Tensor:
    """The losses of `count` samples, of shape `(count, values for each)`."""
    loss_fn = unreduced(loss_fn) or loss_fn
    losses = loss_fn(prediction, target)
    if not isinstance(losses, Tensor):
        raise TypeError(f"loss_fn must return a tensor, got {type(losses).__name__}.")
    if losses.ndim == 0 and count > 1:  # it cannot help reducing, so it gets one sample at a time
        pairs = [_sample((prediction, target), index) for index in range(count)]
        try:
            losses = torch.stack([loss_fn(*pair) for pair in pairs])
        except (ValueError, RuntimeError, IndexError):  # a `squeeze()` takes a batch of one apart
            losses = torch.stack([loss_fn(*map_tensors(pair, _twice)) for pair in pairs])
    if losses.numel() == 0 or losses.numel() % count:
        raise ValueError(
            f"loss_fn gave shape {list(losses.shape)} for {count} samples. Have it return one "
            "loss for each sample, with the samples along the first dimension."
        )
    return losses.reshape(count, -1)


def ignored_class(loss_fn: LossFn | None) -> int:
    """The target that the loss passes over."""
    keywords = loss_fn.keywords if isinstance(loss_fn, partial) else {}
    return int(keywords.get("ignore_index", getattr(loss_fn, "ignore_index", -100)))


def _sample(batch: Any, index: int) -> Any:
    return map_tensors(batch, lambda tensor: tensor[index : index + 1])


def _twice(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor])
