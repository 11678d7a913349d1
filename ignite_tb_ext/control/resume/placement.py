"""Checkpoints are read onto the CPU. This puts the user's tensors back on their devices."""

import copy
from typing import Any

from ignite.metrics import Metric
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext import _compat


def load_into(target: Any, state: Any) -> None:
    """`target.load_state_dict(state)`, also for an object that keeps the tensors it is given."""
    if isinstance(target, Metric):
        target.load_state_dict(state)
        _compat.move_to_own_device(target)
    elif isinstance(target, nn.Module | Optimizer):  # which move what they load
        target.load_state_dict(state)
    else:
        target.load_state_dict(placed_like(state, target.state_dict()))


def placed_like(saved: Any, present: Any) -> Any:
    """`saved`, with each tensor on the device of the one that is in its place in `present`."""
    if isinstance(saved, Tensor) and isinstance(present, Tensor):
        return saved.to(present.device)
    if isinstance(saved, dict) and isinstance(present, dict):
        placed = copy.copy(saved)  # keeps its kind, and a module's metadata
        for key in saved.keys() & present.keys():
            placed[key] = placed_like(saved[key], present[key])
        return placed
    if type(saved) in (list, tuple) and isinstance(present, list | tuple):
        return type(saved)([*map(placed_like, saved, present), *saved[len(present) :]])
    return saved
