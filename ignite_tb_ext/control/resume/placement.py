"""Checkpoints are read onto the CPU. This puts the user's tensors back on their devices."""

from typing import Any

from ignite.metrics import Metric
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext._torch.ignite_compat import move_to_own_device
from ignite_tb_ext._torch.nested import Keys, leaves, map_leaves


def load_into(target: Any, state: Any) -> None:
    """`target.load_state_dict(state)`, also for an object that keeps the tensors it is given."""
    if isinstance(target, Metric):
        target.load_state_dict(state)
        move_to_own_device(target)
    elif isinstance(target, nn.Module | Optimizer):  # which move what they load
        target.load_state_dict(state)
    else:
        target.load_state_dict(placed_like(state, target.state_dict()))


def placed_like(saved: Any, present: Any) -> Any:
    """`saved`, with each tensor on the device of the one that is in its place in `present`."""
    devices = {keys: leaf.device for keys, leaf in leaves(present) if isinstance(leaf, Tensor)}

    def placed(leaf: Any, keys: Keys) -> Any:
        return leaf.to(devices[keys]) if isinstance(leaf, Tensor) and keys in devices else leaf

    return map_leaves(saved, placed)
