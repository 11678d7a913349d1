"""Saving in types that `torch.load(weights_only=True)` accepts, and loading onto devices."""

import inspect
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ignite_tb_ext._compat.ignite_compat import load_own_state, sums_of
from ignite_tb_ext._compat.torch_compat import is_annotated
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.nested import (
    OMIT,
    Keys,
    has_only_builtins,
    is_no_plain_container,
    leaves,
    map_leaves,
)

_ALWAYS_SAFE = (Tensor, nn.Parameter, int, float, bool, str, type(None))


def require_plain(file: Any) -> None:
    """Refuse a saved file that `torch.load(weights_only=True)` would."""
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if unsafe:
        raise TypeError(
            f"it holds {', '.join(sorted(unsafe))}, which a safe load refuses. Let state_dict() "
            "give only tensors, numbers, strings, lists and dicts"
        )


def saves_itself(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def require_saveable(name: str, value: Any) -> None:
    if not saves_itself(value):
        raise TypeError(
            f"extra[{name!r}] is a {type(value).__name__}, which has no state_dict() and "
            "load_state_dict(). Pass objects that have both, lists, dicts, tensors, or "
            "generators of random numbers."
        )
    if not isinstance(value, nn.Module | Optimizer | Metric):
        require_writable(f"The state of extra[{name!r}]", value.state_dict)


def require_writable(what: str, state: Callable[[], Any]) -> None:
    """Try to save it, without the values of its plain tensors. The error names the part."""
    keys: Keys = ()
    try:
        for keys, leaf in leaves(as_plain(state()), lambda x: _is_leaf(x) or has_only_builtins(x)):
            odd = [
                x for x in (*keys, leaf) if not (type(x) in _ALWAYS_SAFE or has_only_builtins(x))
            ]
            if odd and not (isinstance(leaf, Tensor) and (is_sharded(leaf) or is_lazy(leaf))):
                torch.save(odd, file := io.BytesIO())
                file.seek(0)
                require_plain(file)
    except Exception as error:
        where = f" (at {'/'.join(map(str, keys))})" if keys else ""
        raise TypeError(f"{what} cannot be saved{where}: {error}.") from error


def as_plain(value: Any) -> Any:
    """`value` without numpy's numbers, methods and annotated tensors, which a safe load refuses."""

    def converted(leaf: Any, _: Keys) -> Any:
        if inspect.ismethod(leaf):  # Ignite's ReduceLROnPlateauScheduler has one in its state
            return OMIT
        if isinstance(leaf, Tensor) and is_annotated(leaf):
            return leaf.detach().as_subclass(Tensor)
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    return map_leaves(value, converted, _is_leaf, plain=True, skip_builtins=True)


def _is_leaf(part: Any) -> bool:
    return is_no_plain_container(part) and not isinstance(part, dict)


def load_into(target: Any, state: Any) -> None:
    """`target.load_state_dict(state)`, also for an object that keeps the tensors it is given.

    Checkpoints are read onto the CPU, so this puts such tensors back on their devices.
    """
    if isinstance(target, Metric):
        load_own_state(target, state, rank())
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

    return map_leaves(saved, placed, skip_builtins=True)


def move_to_own_device(metric: Metric) -> None:
    """Put a metric's sums, and those of the metrics inside it, where it adds them up."""
    names, device = sums_of(metric)

    def moved(leaf: Any, _: object) -> Any:
        if isinstance(leaf, Metric):
            move_to_own_device(leaf)
        return leaf.to(device) if isinstance(leaf, Tensor) else leaf

    for name in names:
        setattr(metric, name, map_leaves(getattr(metric, name), moved))
