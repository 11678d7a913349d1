"""Finding the stateful objects that a step function of the user's works with."""

import inspect
import logging
import random
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ignite_tb_ext._torch.torch_compat import MODULE_INTERNALS

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_OPAQUE = (Engine, DataLoader, Dataset, Tensor, logging.Logger)
# Nothing of a run is kept in their globals, and these lead to hundreds of functions.
_LIBRARIES = sys.stdlib_module_names | {"torch", "ignite", "ignite_tb_ext"}
_MOST_HOPS = 9
_MOST_ITEMS = 100  # a longer container is data


def is_stateful(value: Any) -> bool:
    """Whether it is a generator of random numbers, or has a `state_dict`, as schedulers do."""
    has_state = hasattr(type(value), "state_dict") and not isinstance(value, _OPAQUE)
    return has_state or isinstance(value, GENERATORS)


def held_by(*roots: Any, kind: Any = object, opaque: tuple[type, ...] = ()) -> list[Any]:
    """The stateful objects of a `kind` that these functions or objects can reach.

    That is through closures, globals, containers, the attributes of objects such as `self`, and
    the methods that their code names. Objects of the `opaque` classes are left out, with all they
    hold.
    """
    return [x for x in reached_from(roots, opaque) if is_stateful(x) and isinstance(x, kind)]


def reached_from(roots: Iterable[Any], opaque: tuple[type, ...]) -> list[Any]:
    """As `held_by`, with objects of every kind. An engine is among them, but is not entered."""
    names: set[str] = set()
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_MOST_HOPS):
        level = [value for value in level if not issubclass(type(value), opaque)]
        level = [seen.setdefault(id(value), value) for value in level if id(value) not in seen]
        for value in filter(inspect.isfunction, level):
            names.update(_names_in(value.__code__))
        level = [found for value in level for found in _references(value, names)]
    return list(seen.values())


def _references(value: Any, names: set[str]) -> list[Any]:
    kind = type(value)  # `isinstance` would make a lazy proxy load what it stands for
    if issubclass(kind, _OPAQUE):
        return []
    if issubclass(kind, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MOST_ITEMS else []
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):  # its owner may be an engine, whose subclass holds the model
        return [value.__func__, value.__self__, *getattr(value.__self__, "__dict__", {}).values()]
    if inspect.isfunction(value):
        is_library = str(value.__module__).partition(".")[0] in _LIBRARIES
        found = [] if is_library else list(map(value.__globals__.get, _names_in(value.__code__)))
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that is not assigned yet
                found.append(cell.cell_contents)
        return [*found, value.__defaults__, value.__kwdefaults__]
    attributes = vars(value) if kind.__dictoffset__ else {}
    if issubclass(kind, ModuleType | type):
        return list(filter(is_stateful, map(attributes.get, sorted(names & attributes.keys()))))
    if issubclass(kind, nn.Module):
        return [item for name, item in attributes.items() if name not in MODULE_INTERNALS]
    # The methods of a stepper or an optimizer lead only into their own libraries.
    of_class = [
        vars(base)[name]
        for base in (() if is_stateful(value) else kind.__mro__[:-1])
        for name in ("__call__", *sorted(names.intersection(vars(base))))
        if name in vars(base)
    ]
    slots = (getattr(value, name, None) for name in getattr(kind, "__slots__", ()))
    return [*attributes.values(), *slots, *of_class]


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for function in inner for name in _names_in(function))]
