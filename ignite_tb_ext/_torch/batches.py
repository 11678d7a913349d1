"""Moving and counting batches, and handing their inputs to a model."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext._torch.nested import is_packed, leaves, map_tensors

Device = torch.device | str | None


def to_device(value: Any, device: Device, non_blocking: bool = False) -> Any:
    if device is None:
        return value
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def batch_size(batch: Any) -> int | None:
    """The length of the first tensor in `batch`, or None if there is none to tell by."""
    # First the usual case, which `Throughput` meets on every iteration.
    first = batch[0] if type(batch) in (tuple, list) and batch else None
    if type(first) is Tensor and (sizes := first.shape):
        return sizes[0]
    for _, leaf in leaves(batch, lambda value: is_packed(value) or hasattr(value, "shape")):
        if is_packed(leaf):
            return int(leaf.batch_sizes[0])
        if len(getattr(leaf, "shape", None) or ()):
            return int(leaf.shape[0])
    return None


def split_batch(batch: Any, device: Device = None, non_blocking: bool = False) -> tuple[Any, Any]:
    """The default `prepare_batch`: `(x, y)` as it is, `(x1, …, xn, y)` as `((x1, …, xn), y)`."""
    if not isinstance(batch, (tuple, list)) or len(batch) < 2:
        got = f"one of length {len(batch)}" if isinstance(batch, tuple | list) else None
        raise TypeError(
            f"A batch must be a tuple (x, y) or (x1, …, xn, y), got {got or type(batch).__name__}. "
            "For any other form, pass prepare_batch=lambda batch, device, non_blocking: (x, y)."
        )
    *inputs, target = to_device(batch, device, non_blocking)
    return inputs[0] if len(inputs) == 1 else tuple(inputs), target


def call_model(model: nn.Module, inputs: Any) -> Any:
    """The default `model_fn`.

    A tuple is spread over the arguments, unless there is only one. So is a dict, as keywords, if it
    names the first of several.
    """
    if type(inputs) is Tensor:
        return model(inputs)
    if isinstance(inputs, Mapping) and _first_keyword(type(unwrap(model)).forward) in inputs:
        return model(**inputs)
    if type(inputs) is tuple and not _takes_one_argument(type(unwrap(model)).forward):
        return model(*inputs)
    return model(inputs)


def first_item(output: Any) -> Any:
    """The default `model_transform`: of a tuple, the first item is the prediction."""
    is_several = isinstance(output, tuple) and not isinstance(output, PackedSequence)
    return output[0] if is_several else output


@lru_cache(maxsize=64)
def _first_keyword(forward: Callable[..., Any]) -> str | None:
    if not inspect.isfunction(forward) or _takes_one_argument(forward):
        return None
    return next(iter(list(inspect.signature(forward).parameters)[1:]), None)


@lru_cache(maxsize=64)
def _takes_one_argument(forward: Callable[..., Any]) -> bool:
    try:
        inspect.signature(forward).bind_partial("self", "first", "second")
    except TypeError:
        return inspect.isfunction(forward)  # of a scripted model, nothing can be told
    return False
