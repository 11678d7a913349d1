"""Taking batches apart, and handing their inputs to a model."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ignite_tb_ext.engine.modules import unwrap

Device = torch.device | str | None


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in any nesting of tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """`value` with `function` applied to each tensor. Unlike Ignite's, passes all else through."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU, as they are
        data = function(value.data)
        return value.to(data.device)._replace(data=data)
    if isinstance(value, Mapping):
        items = {key: map_tensors(item, function) for key, item in value.items()}
        try:
            return type(value)(items)  # type: ignore[call-arg]
        except TypeError:
            return items
    if isinstance(value, tuple | list):
        mapped = [map_tensors(item, function) for item in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return value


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
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    shape: Any = getattr(batch, "shape", None)
    if shape is not None:
        return int(shape[0]) if len(shape) else None
    if not isinstance(batch, (tuple, list)):
        batch = batch.values() if isinstance(batch, Mapping) else ()
    for item in batch:
        if (size := batch_size(item)) is not None:
            return size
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
