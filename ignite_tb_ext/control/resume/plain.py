"""Keeping to the types that `torch.load(weights_only=True)` accepts."""

import inspect
import io
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric
from torch import Tensor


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
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(as_plain, value))
    if isinstance(value, dict) and not any(isinstance(item, Tensor) for item in value.values()):
        value = value.copy()  # keeps its kind, such as a scheduler's Counter
        for key, item in list(value.items()):
            value[key] = as_plain(item)
            if inspect.ismethod(item):  # Ignite's ReduceLROnPlateauScheduler has one in its state
                del value[key]
    elif type(value) is dict:
        return {key: as_plain(item) for key, item in value.items()}
    return value
