"""Sums over what a loader's data set and samplers hold, found without loading a sample."""

import logging
import math
import numbers
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._torch.loaders import generators_of
from ignite_tb_ext._torch.nested import parts_of
from ignite_tb_ext._torch.rng import GENERATORS, generator_state
from ignite_tb_ext.functional.values import Array
from ignite_tb_ext.state.fingerprints import fingerprint

FEWEST_VALUES = 8  # sums over fewer would come near to giving them back
_DEEPEST, _MOST_PARTS = 8, 64  # a longer container has rows, not parts
_MOST_VALUES = 1 << 22  # that are read of one array, which may be a mapped file
_NOT_ENTERED = (Engine, nn.Module, ModuleType, type, logging.Logger)


class Column(NamedTuple):
    """A list or an array. Its sums do not depend on the order of its rows, and `order` does.

    Attributes:
        is_data: Whether it has a row for each sample, as labels, file names and indices do.
    """

    total: float
    size: float
    order: int
    is_data: bool

    def has_rows_of(self, other: "Column") -> bool:
        """Up to rounding, since another machine may have prepared them."""
        apart = max(abs(self.total - other.total), abs(self.size - other.size))
        return apart <= 1e-5 * self.size


class Contents:
    """What some data holds at one moment.

    Attributes:
        columns: By the path of attributes that leads to each. A random number generator or a seed
            is a column without rows, which only has an order.
        settings: The numbers and texts.
        is_read_once: Whether any of it is an iterator, which reading would use up.
    """

    def __init__(self, data: Any) -> None:
        self.columns: dict[str, Column] = {}
        self.settings: dict[str, Any] = {}
        self.is_read_once = False
        seen = {id(generator): generator for generator in generators_of(data)}  # those are saved
        waiting = deque([("data", data, FEWEST_VALUES)])
        while waiting:
            path, value, samples = waiting.popleft()
            if isinstance(value, numbers.Real | str | None):
                self._add_setting(path, value)
            elif id(value) not in seen and path.count(".") <= _DEEPEST:
                seen[id(value)] = value
                with suppress(Exception):  # a tensor may have no values, and a length may raise
                    waiting += self._add(path, value, samples)

    def _add_setting(self, path: str, value: Any) -> None:
        self.settings[path] = value
        if "seed" in path.rpartition(".")[2].lower():
            self.columns[path] = Column(0, 0, fingerprint(value), False)

    def _add(self, path: str, value: Any, samples: int) -> list[tuple[str, Any, int]]:
        """Returns the value's parts, each with the number of samples that its owner has."""
        if isinstance(value, GENERATORS):
            self.columns[path] = Column(0, 0, fingerprint(generator_state(value)), False)
            return []
        if _has_rows(value) or (path == "data" and isinstance(value, list | tuple)):
            values = values_of(value, every_row=True)
            is_data = (len(value) >= samples or path == "data") and "seed" not in path.lower()
            if len(values) >= 2:
                sums = float(values.sum()), float(np.abs(values).sum())
                is_data &= len(values) >= FEWEST_VALUES
                self.columns[path] = Column(*sums, zlib.crc32(values.tobytes()), is_data)
            return []
        if isinstance(value, list | tuple | dict):
            parts = (parts_of(value) or {}) if len(value) <= _MOST_PARTS else {}
            # A key that is a file's name, or a sample, must not get into the path.
            named = enumerate(parts.values())
            return [(f"{path}.{number}", part, samples) for number, part in named]
        self.is_read_once |= isinstance(value, Iterator)
        if isinstance(value, _NOT_ENTERED) or not hasattr(value, "__dict__"):
            return []
        # Asking a transform for its length may have side effects: MONAI's `Compose` reseeds.
        has_items = isinstance(value, Iterable) or hasattr(type(value), "__getitem__")
        with suppress(TypeError, NotImplementedError):
            samples = max(len(value), FEWEST_VALUES) if has_items else samples
        return [(f"{path}.{name}", part, samples) for name, part in vars(value).items()]


def values_of(value: Any, *, every_row: bool = False) -> Array:
    """Some numbers of each row, on a scale on which large ones do not hide small ones."""
    arrays: list[Any] = []
    scalars: list[float] = []
    _collect(value, arrays, scalars, every_row, _DEEPEST)
    values = np.concatenate([*arrays, scalars], dtype=np.float64)
    scaled: Array = np.arcsinh(values, out=np.zeros_like(values), where=np.isfinite(values))
    return scaled


def _collect(value: Any, arrays: list[Any], scalars: list[float], whole: bool, depth: int) -> None:
    if isinstance(value, Tensor):
        # numpy is faster, and has no bfloat16.
        is_plain = value.is_cpu and value.itemsize > 2 and not value.is_complex()
        thinned = _thinned(value.numpy(force=True) if is_plain else value.detach())
        arrays.append(thinned.ravel() if is_plain else thinned.cpu().double().numpy().ravel())
    elif isinstance(value, (int, float, np.number)):
        scalars.append(value)  # type: ignore[arg-type]
    elif isinstance(value, (str, os.PathLike)):  # without the folder, so that data can be moved
        name = os.fsdecode(value).replace("\\", "/").rpartition("/")[2]
        scalars.append(zlib.crc32(name.encode(errors="replace")) / 2**31 - 1)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays.append(np.ravel(_thinned(value)))
    elif isinstance(value, range):
        arrays.append(np.array(value[:_MOST_VALUES]))
    elif hasattr(value, "iloc"):
        for column in [value] if value.ndim == 1 else (c for _, c in value.items()):
            _collect(column.to_numpy(), arrays, scalars, whole, depth)
    elif depth:
        is_listed = isinstance(value, list | tuple | np.ndarray)
        parts = value if is_listed else list((parts_of(value) or {}).values())
        for part in parts if whole else parts[:16]:
            _collect(part, arrays, scalars, False, depth - 1)


def _thinned(array: Any) -> Any:
    """Up to 16 columns of each row, or 4 along each axis of a picture."""
    return array[_thinning(tuple(array.shape))] if array.ndim else array


@lru_cache(maxsize=64)
def _thinning(shape: tuple[int, ...]) -> tuple[slice, ...]:
    steps = [length // (16 if len(shape) == 2 else 4) + 1 for length in shape[1:]]
    slices = [slice(step // 2, None, step) for step in steps]
    kept = math.prod(len(range(n)[part]) for n, part in zip(shape[1:], slices, strict=True))
    return slice(_MOST_VALUES // max(kept, 1)), *slices


def _has_rows(value: Any) -> bool:
    """A short list of other things has parts: a data set's tensors, or the steps of a transform."""
    if isinstance(value, list | tuple):
        kinds: Any = numbers.Real | str | os.PathLike
        if len(value) >= FEWEST_VALUES:
            kinds |= list | tuple | dict | Tensor | np.ndarray
        return len(value) > _MOST_PARTS or all(isinstance(item, kinds) for item in value)
    return isinstance(value, Tensor | np.ndarray | range) or hasattr(type(value), "iloc")
