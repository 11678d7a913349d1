"""Standing in for `torch.autograd.backward` on one thread, and for methods of one object."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch

from ignite_tb_ext._compat.torch_compat import never_compiled

# Is given the real function, and the arguments of the call.
StandIn = Callable[..., Any]


class _Patch:
    """Is in place while any thread needs it. A function mode would have models compiled again."""

    lock = threading.Lock()
    users = 0
    real: Any = torch.autograd.backward


class _Thread(threading.local):
    stand_in: StandIn | None = None


_thread = _Thread()


@never_compiled
@wraps(torch.autograd.backward)
def _backward(*args: Any, **kwargs: Any) -> Any:
    stand_in, _thread.stand_in = _thread.stand_in, None  # checkpointing nests backward passes
    try:
        if stand_in is None:
            return _Patch.real(*args, **kwargs)
        return stand_in(_Patch.real, *args, **kwargs)
    finally:
        _thread.stand_in = stand_in


def intercept_backward(stand_in: StandIn | None) -> StandIn | None:
    """Give this thread's backward passes to `stand_in`. Returns what `release_backward` needs."""
    with _Patch.lock:
        if not _Patch.users:
            _Patch.real, torch.autograd.backward = torch.autograd.backward, _backward
        _Patch.users += 1
    outer, _thread.stand_in = _thread.stand_in, stand_in
    return outer


def release_backward(outer: StandIn | None) -> None:
    _thread.stand_in = outer
    with _Patch.lock:
        _Patch.users -= 1
        if not _Patch.users:
            torch.autograd.backward = _Patch.real


@contextmanager
def intercepting_backward(stand_in: StandIn | None) -> Iterator[None]:
    outer = intercept_backward(stand_in)
    try:
        yield
    finally:
        release_backward(outer)


class Replaced:
    """A context in which `stand_in` gets the calls of one object's method."""

    def __init__(self, owner: object, name: str, stand_in: StandIn) -> None:
        self._owner, self._name, self._stand_in = owner, name, stand_in

    def __enter__(self) -> None:
        attributes, real = vars(self._owner), getattr(self._owner, self._name)
        self._own = attributes.get(self._name)
        method = attributes[self._name] = partial(_call, self._stand_in, real)
        # `GradScaler` reads the signature, and a scheduler looks for the mark that it has left.
        vars(method).update(getattr(real, "__dict__", {}), __wrapped__=real)
        vars(method)["__func__"] = getattr(real, "__func__", None)

    def __exit__(self, *exception: object) -> None:
        if self._own is None:
            vars(self._owner).pop(self._name, None)
        else:
            vars(self._owner)[self._name] = self._own


@never_compiled
def _call(stand_in: StandIn, /, *args: Any, **kwargs: Any) -> Any:
    return stand_in(*args, **kwargs)
