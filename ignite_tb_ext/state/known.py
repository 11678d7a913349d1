"""What a script holds as its run begins, so that a checkpoint need only refer to it."""

import hashlib
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.state.walk import ATOMS, CONTAINERS, Variable, texts_of_class

_BY_CONTENTS = (*CONTAINERS, Tensor, np.ndarray, np.generic, Variable)


class Known:
    """The script's texts and objects, under names that each start of it gives them.

    Attributes:
        texts: By their digests.
        made: The objects that the run has made, by name, as far as they are written or read.
    """

    def __init__(self, texts: Iterable[str], objects: Mapping[str, Any]) -> None:
        self.texts = {digest(text): text for text in texts}
        self.made: dict[str, Any] = {}
        objects = {name: value for name, value in objects.items() if is_object(value)}
        self._objects = {name: reference(value) for name, value in objects.items()}
        self._names = {id(value): name for name, value in objects.items()}
        classes = (x if issubclass(type(x), type) else type(x) for x in objects.values())
        self._classes = {qualified(cls): cls for cls in classes}
        self._rebuilt: dict[type, bool] = {}

    def name_of(self, value: Any) -> str | None:
        name = self._names.get(id(value))
        return name if name is not None and self.get(name) is value else None

    def get(self, name: str) -> Any:
        return self._objects[name]() if name in self._objects else self.made.get(name)

    def add(self, name: str, value: Any) -> None:
        """Let `name` stand for this object from now on."""
        self._objects[name] = reference(value)
        self._names[id(value)] = self.name_of(value) or name

    def note_made(self, value: Any, name: str | None = None) -> str:
        name = name or f"#{len(self.made)}"
        self.made[name], self._names[id(value)] = value, name
        return name

    def forget_made(self, keep: int = 0) -> None:
        while len(self.made) > keep:
            self._names.pop(id(self.made.popitem()[1]), None)

    def definition(self, name: str) -> Any:
        """The class or function of this `qualified` name, if the script has imported it."""
        if name in self._classes:
            return self._classes[name]
        module, _, inner = name.partition(" ")
        with suppress(KeyError, TypeError):
            return reduce(lambda home, key: vars(home)[key], inner.split("."), sys.modules[module])
        return None

    def may_rebuild(self, cls: Any) -> bool:
        """Whether a checkpoint may have objects of this class made. It must not run just any code.

        The texts in the class's methods are known from then on.
        """
        if not isinstance(cls, type) or hasattr(cls, "__next__"):
            return False
        if cls not in self._rebuilt:
            is_plain = issubclass(cls, nn.Module | SimpleNamespace) or hasattr(cls, "state_dict")
            is_allowed = is_plain or is_users(cls) or qualified(cls) in self._classes
            self._rebuilt[cls] = is_allowed and not issubclass(cls, DataLoader | Dataset)
            self.add_texts_of(cls)
        return self._rebuilt[cls]

    def add_texts_of(self, cls: type) -> None:
        self.texts |= {digest(text): text for text in texts_of_class(cls)}


def may_be_named(function: Any) -> bool:
    """Whether a checkpoint may give this function to a script that does not hold it yet."""
    is_function = type(function) is FunctionType
    return is_function and (is_users(function) or function.__module__.startswith("torch.nn."))


def is_object(value: Any) -> bool:
    """Whether it is known by which one it is, and not by its contents."""
    cls = type(value)
    return cls not in ATOMS and not issubclass(cls, _BY_CONTENTS)


def qualified(defined: Any) -> str:
    return f"{getattr(defined, '__module__', '')} {defined.__qualname__}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def reference(value: Any) -> Callable[[], Any]:
    """A weak one where there can be, so that what the run replaces is freed."""
    with suppress(TypeError):
        return weakref.ref(value)
    return lambda: value
