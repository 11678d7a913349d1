"""Running a model outside any engine."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.guard import evaluation_mode, undisturbed
from ignite_tb_ext.engine.modules import resettable


@contextmanager
def inference(model: nn.Module, data: Iterable[Any] = (), *, grad: bool = False) -> Iterator[None]:
    """Eval mode and a fresh hidden state, inside the guard."""
    with undisturbed([model], data), evaluation_mode(model, grad=grad):
        for layer in resettable(model):
            layer.reset()  # type: ignore[operator]
        yield


def private_loader(data: Iterable[Any]) -> Iterable[Any]:
    """`data`, to go through without a trace: a loader may keep its workers, or its place."""
    return _compat.unshared_loader(copy.copy(data)) if isinstance(data, DataLoader) else data
