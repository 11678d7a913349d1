"""What may be recorded of the objects in a run: their settings, but no secret and no sample."""

import inspect
import numbers
import os
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._secrets import is_secret
from ignite_tb_ext._torch.nested import parts_of
from ignite_tb_ext.views import View

# The arguments of this library's handlers that hold samples.
DATA_ARGUMENTS = {"data", "valid_data", "refit_data", "images", "inputs"}
_MOST_ITEMS = 32  # a longer list is described by its length
_MOST_NUMBERS = 4  # in one argument of another library's object: a size, or a mean for each channel


def is_built_in(value: object) -> bool:
    defined = value if inspect.isfunction(value) or inspect.ismethod(value) else type(value)
    return str(defined.__module__).startswith("ignite_tb_ext.")


def settings_of(owner: Any) -> dict[str, Any]:
    """The constructor's arguments. Of an object that is not built in, only the plain numbers."""
    arguments = {name: value for name, value in _arguments_of(owner).items() if name != "sink"}
    if is_built_in(owner):
        return {
            name: outline(value) if name in DATA_ARGUMENTS else _setting(value)
            for name, value in arguments.items()
        }
    found = ((name, _numbers_in(value)) for name, value in arguments.items())
    return {
        name: value for name, value in found if value is not None and not is_secret(name, value)
    }


def call_of(value: Any) -> str:
    """A function's name, or an object's class with its `settings_of`."""
    if isinstance(value, partial) or inspect.isroutine(value):
        return name_of(value)
    arguments = ", ".join(f"{name}={setting}" for name, setting in settings_of(value).items())
    return f"{type(value).__name__}({arguments})"


def name_of(value: Any) -> str:
    if isinstance(value, partial):
        return name_of(value.func)
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else type(value).__name__


def _arguments_of(owner: Any) -> dict[str, Any]:
    if hasattr(type(owner), "get_arguments"):
        return dict(owner.get_arguments())
    with suppress(TypeError, ValueError):  # a class of C's has no signature
        names = inspect.signature(type(owner)).parameters.keys() - {"last_epoch"}  # it is state
        return {name: value for name, value in vars(owner).items() if name in names}
    return {}


def _numbers_in(value: Any) -> Any:
    value = sorted(value.elements()) if type(value) is Counter else value  # milestones
    if isinstance(value, list | tuple) and 0 < len(value) <= _MOST_NUMBERS:
        return value if all(isinstance(item, numbers.Real) for item in value) else None
    return value if isinstance(value, numbers.Real) else None


def _setting(value: Any) -> Any:
    if isinstance(value, numbers.Real | str | os.PathLike | torch.dtype | None):
        return value
    if isinstance(value, View) and is_built_in(value):
        return repr(value)
    if is_built_in(value) and parts_of(value):  # a `Phase`
        return settings_of(value)
    if isinstance(value, list | tuple | set | frozenset | range) and len(value) <= _MOST_ITEMS:
        return list(map(_setting, sorted(value) if isinstance(value, set | frozenset) else value))
    if isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        return {str(key): _setting(item) for key, item in value.items()}
    return outline(value)


def outline(value: Any) -> str | None:
    """A value's kind and size."""
    if isinstance(value, Tensor | np.ndarray):
        return f"{type(value).__name__}{list(value.shape)}"
    if isinstance(value, list | tuple | dict):
        return f"{type(value).__name__} of {len(value)}"
    return None if value is None else name_of(value)
