"""Keeping to the types that `torch.load(weights_only=True)` accepts."""

import inspect
import io
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric

from ignite_tb_ext._torch.nested import OMIT, Keys, is_no_plain_container, map_leaves


def require_plain(file: Any) -> None:
    """Refuse a saved file that `torch.load(weights_only=True)` would."""
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if unsafe:
        raise TypeError(
            f"it holds {', '.join(sorted(unsafe))}, which a safe load refuses. Let state_dict() "
            "give only tensors, numbers, strings, lists and dicts"
        )


def require_saveable(name: str, value: Any) -> None:
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise TypeError(
            f"extra[{name!r}] is a {type(value).__name__}, which has no state_dict() and "
            "load_state_dict(). Pass objects that have both, such as a scheduler."
        )
    if not isinstance(value, torch.nn.Module | torch.optim.Optimizer | Metric):
        file = io.BytesIO()
        try:
            torch.save(as_plain(value.state_dict()), file)
            file.seek(0)
            require_plain(file)
        except Exception as error:
            raise TypeError(f"The state of extra[{name!r}] cannot be saved: {error}.") from error


def as_plain(value: Any) -> Any:
    """`value` with Python's numbers for numpy's, and without methods: a safe load refuses both."""

    def converted(leaf: Any, _: Keys) -> Any:
        if inspect.ismethod(leaf):  # Ignite's ReduceLROnPlateauScheduler has one in its state
            return OMIT
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    def is_leaf(part: Any) -> bool:
        return is_no_plain_container(part) and not isinstance(part, dict)

    return map_leaves(value, converted, is_leaf, plain=True)
