"""Standing in for `torch.autograd.backward` on one thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from ignite_tb_ext._compat.torch_compat import never_compiled
from ignite_tb_ext._torch.methods import StandIn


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
