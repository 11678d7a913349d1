"""What an autograd node has saved, under torch's private names. `test_compat.py` checks each."""

import ctypes
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks

# Their hooks give a saved tensor back with no side effect. Checkpointing's reruns a forward pass.
_HARMLESS_HOOKS = ("torch.autograd.graph", "ignite_tb_ext")
_NARROW: dict[torch.dtype, tuple[Tensor, Any]] = {
    torch.int64: (torch.zeros((), dtype=torch.int8), ctypes.c_int64),
    torch.float64: (torch.zeros((), dtype=torch.half), ctypes.c_double),
}


class UnreadableError(Exception):
    """A saved tensor has been freed, or fetching it would run the user's code."""


def saved_in(node: Any, name: str) -> Any:
    """An argument or a result that a node keeps for the backward pass. None if it has no such."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    hook = getattr(raw, "unpack_hook", None)
    if hook is not None and not str(getattr(hook, "__module__", "")).startswith(_HARMLESS_HOOKS):
        raise UnreadableError
    try:
        # Torch 2.6 does not show the hook. Checkpointing's sets hooks of its own before it reruns.
        is_hidden = raw is not None and not hasattr(raw, "unpack_hook")
        with disable_saved_tensors_hooks("unreadable") if is_hidden else nullcontext():
            value = getattr(node, f"_saved_{name}", None)
    except RuntimeError:
        raise UnreadableError from None
    if isinstance(value, Tensor):
        return _unwrapped_number(value)
    return tuple(map(_signed, value)) if isinstance(value, tuple) else _signed(value)


def output_shape(node: Any, index: int = 0) -> tuple[int, ...]:
    """The shape of a tensor that the node's forward operation returned."""
    try:
        return tuple(node._input_metadata[index].shape)
    except (AttributeError, IndexError, RuntimeError):  # a nested tensor has no shape
        raise UnreadableError from None


def _signed(value: Any) -> Any:
    """Negative dimensions and indices come back as unsigned 64-bit numbers."""
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def _unwrapped_number(tensor: Tensor) -> Any:
    """A Python number that met a tensor is saved as one, which never widens another's type."""
    if type(tensor) is not Tensor or tensor.ndim or not tensor.is_cpu:
        return tensor
    if tensor.dtype == torch.bool:
        return int(ctypes.c_bool.from_address(tensor.data_ptr()).value)
    narrow, c_type = _NARROW.get(tensor.dtype, (None, None))
    if narrow is None or c_type is None or torch.result_type(tensor, narrow) != narrow.dtype:
        return tensor
    return c_type.from_address(tensor.data_ptr()).value  # `item` fails under a dispatch mode
