"""Moving batches, taking their targets out, and handing their inputs to a model."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext._torch.nested import is_flat, is_graph, is_packed, map_leaves

Device = torch.device | str | None

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_INPUT_KEYS = ("image", "images", "input", "inputs", "x")


class Keywords(dict[str, Any]):
    """A batch that is a dict, with its target still in it: a model such as T5 needs that too."""

    @property
    def target_key(self) -> str | None:
        return next((key for key in TARGET_KEYS if key in self), None)

    def without_target(self) -> "Keywords":
        target_key = self.target_key
        return Keywords({key: value for key, value in self.items() if key != target_key})


def collated(value: Any) -> Any:
    """A list with a dict for each sample, as MONAI makes of a batch, as one dict again."""
    if not (type(value) is list and value and all(isinstance(item, Mapping) for item in value)):
        return value
    columns: dict[str, Any] = {key: [item.get(key) for item in value] for key in value[0]}
    for key, column in columns.items():
        if all(isinstance(x, Tensor) and x.shape == column[0].shape for x in column):
            columns[key] = torch.stack([x.as_subclass(Tensor) for x in column])
    return columns


def main_input(inputs: Any) -> Any:
    """Of a dict batch without its target, the item that a script would give to its model."""
    if not isinstance(inputs, Mapping):
        return inputs
    named = [key for key in _INPUT_KEYS if key in inputs]
    keys = named or [key for key, item in inputs.items() if isinstance(item, Tensor)]
    return inputs[keys[0]] if len(keys) == 1 else inputs


def to_device(value: Any, device: Device, non_blocking: bool = False) -> Any:
    if device is None:
        return value
    if is_flat(value):
        return type(value)(tensor.to(device, non_blocking=non_blocking) for tensor in value)

    def moved(leaf: Any, _: object) -> Any:
        leaf = copy.copy(leaf) if is_graph(leaf) else leaf  # it moves in place
        has_tensors = isinstance(leaf, Tensor) or is_packed(leaf) or is_graph(leaf)
        return leaf.to(device, non_blocking=non_blocking) if has_tensors else leaf

    return map_leaves(value, moved, is_packed, skip_builtins=True)


def split_batch(batch: Any, device: Device = None, non_blocking: bool = False) -> tuple[Any, Any]:
    """The default `prepare_batch`: `(x, y)` as it is, `(x1, …, xn, y)` as `((x1, …, xn), y)`."""
    if isinstance(batch, (tuple, list)) and len(batch) > 1:
        *inputs, target = to_device(batch, device, non_blocking)
        if type(target) is tuple:
            return _as_lists_of_samples(inputs, target)
        return inputs[0] if len(inputs) == 1 else tuple(inputs), target
    if isinstance(batch, Mapping) and any(key in batch for key in TARGET_KEYS):
        return inputs_and_target(to_device(batch, device, non_blocking))
    got = f"one of length {len(batch)}" if isinstance(batch, tuple | list) else type(batch).__name__
    keys = f" with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
    raise TypeError(
        f"A batch must be a tuple (x, y) or (x1, …, xn, y), or a dict with one of {TARGET_KEYS}, "
        f"got {got}{keys}. For any other form, pass prepare_batch=lambda batch, device, "
        "non_blocking: (x, y)."
    )


def inputs_and_target(batch: Any, *, pass_targets: bool = False) -> tuple[Any, Any]:
    """The parts that `split_batch` gives.

    A batch of any other form is all inputs, and its target is None.

    With `pass_targets`, the inputs are the whole batch.
    """
    if isinstance(batch, Mapping):
        keywords = Keywords(batch)
        return keywords, keywords.get(keywords.target_key or "")
    if not isinstance(batch, tuple | list) or is_packed(batch) or not batch:
        return batch, None
    if len(batch) == 1:
        return batch[0], None
    inputs, target = split_batch(batch)
    if pass_targets:
        return (inputs, target) if len(batch) == 2 else (*inputs, target), target
    return inputs, target


def call_model(model: nn.Module, inputs: Any) -> Any:
    """The default `model_fn`.

    A tuple is spread over the arguments, unless there is only one. So is a dict, as keywords, if it
    names the first of several. A dict batch is spread if the model can take it that way, with its
    target or else without.
    """
    if type(inputs) is Tensor:
        return model(inputs)
    forward = type(unwrap(model)).forward
    if type(inputs) is Keywords:
        for keywords in (inputs, inputs.without_target()):
            if _takes_keywords(forward, tuple(keywords)):
                return model(**keywords)
    if isinstance(inputs, Mapping) and _first_keyword(forward) in inputs:
        return model(**inputs)
    if type(inputs) is tuple and not _takes_one_argument(forward):
        return model(*inputs)
    try:
        return model(inputs)
    except (TypeError, AttributeError) as error:
        if type(inputs) is not Keywords:
            raise
        raise type(error)(
            f"{error}\nThe model was given the whole batch, a dict with the keys {list(inputs)}. "
            "If it takes one of them, pass prepare_batch=."
        ) from error


def _as_lists_of_samples(inputs: list[Any], target: tuple[Any, ...]) -> tuple[Any, Any]:
    """Detection data is collated with `zip`, and a tuple of images would be spread."""
    if target and all(isinstance(item, Mapping) for item in target):
        inputs = [list(x) if type(x) is tuple and len(x) == len(target) else x for x in inputs]
    return inputs[0] if len(inputs) == 1 else tuple(inputs), target


@lru_cache(maxsize=64)
def _first_keyword(forward: Callable[..., Any]) -> str | None:
    if not inspect.isfunction(forward) or _takes_one_argument(forward):
        return None
    return next(iter(list(inspect.signature(forward).parameters)[1:]), None)


@lru_cache(maxsize=64)
def _takes_keywords(forward: Callable[..., Any], names: tuple[Any, ...]) -> bool:
    try:
        inspect.signature(forward).bind("self", **dict.fromkeys(names))
    except TypeError:
        return False
    return inspect.isfunction(forward)


@lru_cache(maxsize=64)
def _takes_one_argument(forward: Callable[..., Any]) -> bool:
    try:
        inspect.signature(forward).bind_partial("self", "first", "second")
    except TypeError:
        return inspect.isfunction(forward)  # of a scripted model, nothing can be told
    return False
