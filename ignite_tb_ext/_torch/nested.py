"""The one walk over nested containers: tuples, lists, mappings and dataclasses."""

from __future__ import annotations  # torch 2.6 cannot compile those of inner functions

import copy
import dataclasses
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Keys = tuple[Any, ...]  # those that lead from the outermost container to a value
IsLeaf = Callable[[Any], bool] | None

_BUILTINS = frozenset({int, float, bool, str, type(None)})
_TENSORS = frozenset({Tensor})
OMIT = object()  # returned to `map_leaves`, drops the item from its container


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """A container's items by index, key or field name. None if `value` is no container."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any, is_leaf: IsLeaf = None) -> Iterator[tuple[Keys, Any]]:
    """Each value that is no container, or that `is_leaf` accepts, with its keys."""
    waiting: list[tuple[Keys, Any, tuple[int, ...]]] = [((), value, ())]
    while waiting:
        keys, value, within = waiting.pop()
        parts = _parts_to_enter(value, is_leaf, within)
        if parts is None:
            yield keys, value
        else:
            within = (*within, id(value))
            waiting += [((*keys, key), part, within) for key, part in parts.items()][::-1]


def map_leaves(
    value: Any,
    function: Callable[[Any, Keys], Any],
    is_leaf: IsLeaf = None,
    *,
    plain: bool = False,
    skip_builtins: bool = False,
) -> Any:
    """`value` with `function(leaf, keys)` in place of each of its `leaves`.

    Containers keep their types. With `plain`, they become tuples, lists and dicts. With
    `skip_builtins`, numbers, strings and None stay as they are, which is several times faster.
    """
    skipped = _BUILTINS if skip_builtins else frozenset()

    def mapped(value: Any, keys: Keys, within: tuple[int, ...]) -> Any:
        if skip_builtins and has_only_builtins(value):
            return value[:]
        parts = _parts_to_enter(value, is_leaf, within)
        if parts is None:
            return function(value, keys)
        within = (*within, id(value))
        new = {
            key: part if type(part) in skipped else mapped(part, (*keys, key), within)
            for key, part in parts.items()
        }
        return _rebuilt(value, {key: part for key, part in new.items() if part is not OMIT}, plain)

    return mapped(value, (), ())


def tensors_in(value: Any) -> Iterator[Tensor]:
    if is_flat(value):
        return iter(value)  # type: ignore[no-any-return]
    return (leaf for _, leaf in leaves(value, has_only_builtins) if isinstance(leaf, Tensor))


def bytes_in(value: Any) -> int:
    """The size of its tensors."""
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(value))


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """`value` with `function` applied to each tensor. Unlike Ignite's, passes all else through."""
    if is_flat(value):
        return type(value)(map(function, value))

    def mapped(leaf: Any, _: Keys) -> Any:
        if is_packed(leaf):  # its batch sizes must stay on the CPU, as they are
            data = function(leaf.data)
            return leaf.to(data.device)._replace(data=data)
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return map_leaves(value, mapped, is_packed, skip_builtins=True)


def has_only_builtins(value: Any) -> bool:
    """Whether it is a list or tuple of numbers, texts and None, which a walk need not enter."""
    return type(value) in (tuple, list) and _BUILTINS.issuperset(map(type, value))


def is_packed(value: Any) -> bool:
    return isinstance(value, PackedSequence)


def is_graph(value: Any) -> bool:
    """Whether it is one of torch_geometric's graphs, or a batch of them."""
    return hasattr(type(value), "to_dict") and hasattr(type(value), "num_nodes")


def is_no_plain_container(value: Any) -> bool:
    """Whether a value is none of the containers that `torch.load(weights_only=True)` accepts."""
    return type(value) not in (tuple, list, dict)


def is_flat(value: Any) -> bool:
    """The usual batch, which is met on every iteration and needs no walk."""
    return type(value) in (tuple, list) and _TENSORS.issuperset(map(type, value))


def _parts_to_enter(
    value: Any, is_leaf: IsLeaf, within: tuple[int, ...]
) -> Mapping[Any, Any] | None:
    """A container that holds itself is a leaf the second time."""
    if isinstance(value, Tensor) or id(value) in within or (is_leaf and is_leaf(value)):
        return None
    return parts_of(value)


def _rebuilt(old: Any, parts: dict[Any, Any], plain: bool) -> Any:
    kind = type(old)
    if isinstance(old, tuple | list):
        kind = kind if not plain else list if isinstance(old, list) else tuple
        return kind(*parts.values()) if hasattr(kind, "_fields") else kind(list(parts.values()))
    if kind in (OrderedDict, Counter):
        new = kind(parts)
        vars(new).update(vars(old))  # a module's state_dict keeps its layers' versions there
        return new
    if plain:
        return parts
    if isinstance(old, Mapping):
        try:
            return kind(parts)
        except TypeError:
            return parts
    changed = {name: part for name, part in parts.items() if part is not getattr(old, name, None)}
    # Not through the constructor, whose `__post_init__` has run already.
    new = copy.copy(old) if changed else old
    for name, part in changed.items():
        object.__setattr__(new, name, part)
    return new
