"""Checks of arguments, of paths and of optional packages, with errors that name the fix."""

import importlib
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar

from ignite.engine import Engine
from torch import nn

Value = TypeVar("Value")
StrPath = str | os.PathLike[str]


def positive_int(name: str, value: Any) -> int:
    """Return `value` if it is a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}. Pass {name}=1 or more.")
    if value < 1:
        raise ValueError(f"{name} must be positive, got {value}. Pass {name}=1 or more.")
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else positive_int(name, value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` if it is a finite number above zero, or zero where that is allowed."""
    wanted = "a finite number, zero or more" if or_zero else "a finite, positive number"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {wanted}, got {value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        raise ValueError(f"{name} must be {wanted}, got {value!r}.")
    return number


def checked_engine(name: Literal["trainer", "evaluator"], value: Value) -> Value:
    if not isinstance(value, Engine):
        arguments = "model, optimizer, loss_fn" if name == "trainer" else "model, metrics"
        raise TypeError(
            f"{name} must be an Ignite Engine, got {type(value).__name__}. Make one with "
            f"create_{name}({arguments})."
        )
    return value


def optional_engine(name: Literal["trainer", "evaluator"], value: Value) -> Value:
    return value if value is None else checked_engine(name, value)


def checked_module(name: str, value: Value) -> Value:
    if not isinstance(value, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(value).__name__}.")
    return value


def optional_module(name: str, value: Value) -> Value:
    return value if value is None else checked_module(name, value)


def checked_path(name: str, value: Any) -> Path:
    """A path from the user, made absolute, and with `~` expanded."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {type(value).__name__}.")
    return Path(os.path.abspath(os.path.expanduser(value)))


def checked_tag(tag: Any) -> str:
    if not isinstance(tag, str) or not tag:
        raise TypeError(f"tag is what the tags begin with, got {tag!r}. Pass one such as 'test'.")
    return tag


def checked_function(name: str, value: Value, example: str) -> Value:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}. Pass one such as {example}.")
    return value


def optional_function(name: str, value: Value, example: str) -> Value:
    return value if value is None else checked_function(name, value, example)


def checked_loss(value: Value) -> Value:
    if isinstance(value, type):
        raise TypeError(f"loss_fn is a class. Pass an instance: {value.__name__}().")
    return checked_function("loss_fn", value, "torch.nn.CrossEntropyLoss()")


def checked_data(name: str, data: Value) -> Value:
    if not isinstance(data, Iterable) or isinstance(data, Iterator):
        raise TypeError(
            f"{name} must be something to go through again and again, got {type(data).__name__}."
            " Pass a DataLoader, or a list of batches."
        )
    return data


def ordered_names(argument: str, given: Any) -> list[Any]:
    """Names in order: from a sequence, a dict by index, or torchvision's `class_to_idx`."""
    if isinstance(given, Mapping):
        by_index = dict(given)
        if not all(isinstance(key, numbers.Integral) for key in given):
            by_index = {index: name for name, index in given.items()}
        if set(by_index) != set(range(len(given))):
            raise ValueError(
                f"{argument} must be numbered from 0 to {len(given) - 1}, got {given!r}. Pass a "
                "list of names, in the order of their indices."
            )
        given = [by_index[index] for index in range(len(given))]
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise TypeError(
            f"{argument} must be a list of names, got {given!r}. Pass one such as ['cat', 'dog']."
        )
    names = list(given.tolist() if hasattr(given, "tolist") else given)
    if not names:
        raise ValueError(f"{argument} is empty. Pass a list of names, such as ['cat', 'dog'].")
    return names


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
