"""Checks of arguments and of optional packages, with errors that name the fix."""

import importlib
import math
import numbers
from types import ModuleType
from typing import Any


def positive_int(name: str, value: Any) -> int:
    """Return `value` if it is a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}. Pass {name}=1 or more.")
    if value < 1:
        raise ValueError(f"{name} must be positive, got {value}. Pass {name}=1 or more.")
    return int(value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` if it is a finite number above zero, or zero where that is allowed."""
    wanted = "a finite number, zero or more" if or_zero else "a finite, positive number"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {wanted}, got {value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        raise ValueError(f"{name} must be {wanted}, got {value!r}.")
    return number


def require_callable(name: str, value: Any, example: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}. Pass one such as {example}.")


def import_extra(module: str, needed_by: str) -> ModuleType:
    """Import an optional package. Each extra has the name of the package that it brings."""
    extra = module.partition(".")[0]
    try:
        importlib.import_module(extra)
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{needed_by} needs the {extra} package. Install it with `pip install {extra}`, or as "
            f'the extra ignite_tb_ext[{extra}] (in a checkout: pip install ".[{extra}]").',
            name=extra,
        ) from error
    return importlib.import_module(module)
