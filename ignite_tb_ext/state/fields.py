"""The state that a handler declares, and how that is cleared, saved and loaded."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from functools import cache
from itertools import repeat
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch

from ignite_tb_ext._torch.nested import map_leaves
from ignite_tb_ext.functional.values import Array

Value = TypeVar("Value")
_hints_of = cache(get_type_hints)


@dataclasses.dataclass
class _Field:
    initial: Any
    is_saved: bool

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.hint = name, owner.__annotations__[name]

    def __get__(self, holder: Any, owner: type) -> Any:
        """Python calls this only while the holder has no such attribute of its own."""
        if holder is None:
            return self
        return vars(holder).setdefault(self.name, copy.deepcopy(self.initial))


def saved(initial: Value) -> Value:
    """Declares an attribute that starts each run as a copy of `initial`, and that is saved.

    Its key is its name without a leading underscore. Its annotation says how to load it.
    """
    return _Field(initial, True)  # type: ignore[return-value]


def unsaved(initial: Value) -> Value:
    """Declares an attribute that starts each run as a copy of `initial`."""
    return _Field(initial, False)  # type: ignore[return-value]


def clear_fields(holder: object) -> None:
    """Set the declared attributes back to their initial values."""
    for field in _fields_of(holder):
        vars(holder).pop(field.name, None)


class Stateful:
    """Gives a class the `state_dict` of the attributes that it has declared with `saved`."""

    is_base = True

    def state_dict(self) -> dict[str, Any]:
        """The state in plain types. Tensors are not copied."""
        fields = (field.name for field in _fields_of(self) if field.is_saved)
        return {name.lstrip("_"): stored(getattr(self, name)) for name in fields}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An attribute that `state` lacks, as an earlier release's may, gets its initial value."""
        fields = {field.name.lstrip("_"): field for field in _fields_of(self) if field.is_saved}
        for field in fields.values():
            vars(self).pop(field.name, None)
        for key, value in _by_name(fields, state).items():
            setattr(self, fields[key].name, rebuilt(fields[key].hint, value))


def stored(value: Any) -> Any:
    """A copy of `value` with dicts for dataclasses, lists for sets, and tensors for arrays."""

    def plain(leaf: Any, _: object) -> Any:
        if isinstance(leaf, np.ndarray):
            return torch.tensor(leaf)
        return sorted(leaf) if isinstance(leaf, set) else leaf

    return map_leaves(value, plain, plain=True, skip_builtins=True)


def rebuilt(hint: Any, value: Any) -> Any:
    """The reverse of `stored`, for a value of the type `hint`."""
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if value is None:
        return None
    if hint == Array:
        return value.cpu().numpy().copy()
    if kind in (Union, UnionType):
        return rebuilt(arguments[0], value)
    if kind is dict:
        return {key: rebuilt(arguments[1], item) for key, item in value.items()}
    if kind in (list, set, tuple):
        is_record = kind is tuple and ... not in arguments
        return kind(map(rebuilt, arguments if is_record else repeat(arguments[0]), value))
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        hints = _hints_of(kind)
        return kind(**{key: rebuilt(hints[key], x) for key, x in _by_name(hints, value).items()})
    return stored(value)


def _by_name(names: Collection[str], record: Any) -> dict[str, Any]:
    """A record may be stored as a dict, or as a tuple in the order of its fields."""
    items = record.items() if isinstance(record, Mapping) else zip(names, record, strict=False)
    return {name: value for name, value in items if name in names}


def _fields_of(holder: object) -> list[_Field]:
    bases = reversed(type(holder).__mro__)
    return [field for base in bases for field in vars(base).values() if type(field) is _Field]
