"""Any value in the types that JSON has, for configs and metadata."""

import argparse
import datetime
import enum
import math
import numbers
import os
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._torch.nested import parts_of
from ignite_tb_ext.core.settings import name_of

_MOST_VALUES = 100  # of a tensor; a larger one is described by its shape


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The items of a dict, a dataclass, a namespace or a named tuple; None for anything else."""
    if not isinstance(value, tuple | list) and (parts := parts_of(value)) is not None:
        return parts
    if isinstance(value, argparse.Namespace) or type(value).__name__ == "SimpleNamespace":
        return dict(vars(value))
    if hasattr(type(value), "as_dict") and hasattr(type(value), "keys"):  # `wandb.config`
        return dict(value)
    is_named = isinstance(value, tuple) and hasattr(value, "_asdict")
    return dict(value._asdict()) if is_named else None


def plain(value: Any, _within: tuple[int, ...] = ()) -> Any:
    """A copy of `value` that strict JSON can hold. What cannot be serialised becomes its name."""
    try:
        return _plain(value, _within)
    except Exception:  # such as a tensor without data
        return name_of(value)


def _plain(value: Any, within: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) > _MOST_VALUES:
            return f"{type(value).__name__}{list(value.shape)}"
        return plain(value.tolist())
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value).encode(errors="replace").decode()
    if isinstance(value, torch.device | torch.dtype | range | datetime.date | datetime.timedelta):
        return str(value)
    if id(value) in within:  # it holds itself
        return name_of(value)
    within = (*within, id(value))
    if (fields := fields_of(value)) is not None:
        return {str(plain(key)): _item_of(fields, key, within) for key in fields}
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
        items = [plain(item, within) for item in value]
        return sorted(items, key=str) if isinstance(value, Set) else items
    return name_of(value)


def _item_of(fields: Mapping[Any, Any], key: Any, within: tuple[int, ...]) -> Any:
    try:
        return plain(fields[key], within)
    except Exception:  # a lazy config, such as Hydra's, cannot resolve it
        return "???"


def flattened(config: Mapping[Any, Any], prefix: str = "", brief: bool = False) -> dict[str, Any]:
    """A plain config's values by dotted name. With `brief`, a list's only record has no number."""
    found: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = value[0] if brief and len(value) == 1 else dict(enumerate(value))
        if isinstance(value, dict) and value:
            found |= flattened(value, f"{prefix}{key}.", brief)
        else:
            found[f"{prefix}{key}"] = value
    return found
