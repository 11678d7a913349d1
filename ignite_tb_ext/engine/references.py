"""What a step function that is not ours works with."""

import inspect
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

TRAINING_OBJECTS = (Optimizer, GradScaler, LRScheduler)
_GENERATORS = (torch.Generator, np.random.Generator, random.Random)


def held_by(value: Any, depth: int = 3) -> Iterator[Any]:
    """The models, optimizers, scalers, schedulers and generators that a step function refers to."""
    if isinstance(value, (nn.Module, *TRAINING_OBJECTS, *_GENERATORS)):
        yield value
    elif depth:
        for item in _references(value):
            yield from held_by(item, depth - 1)


def _references(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        items = list(value.values() if isinstance(value, dict) else value)
        return items if len(items) <= 100 else []  # longer ones are data
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        owner = value.__self__
        return [value.__func__, owner, *getattr(owner, "__dict__", {}).values()]
    if inspect.isfunction(value):
        found = [value.__globals__.get(name) for name in value.__code__.co_names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that is not assigned yet
                found.append(cell.cell_contents)
        return found
    if callable(value) and not isinstance(value, type):
        return list(getattr(value, "__dict__", {}).values())
    return []
