"""The copies of tensors that the training thread leaves for the worker."""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext.functional.values import Array, Values, aligned_bytes, stored_part, working_dtype

_LARGEST_GROUP = 32 << 20  # bytes


def snapshot_bytes(tensor: Tensor) -> int:
    count = stored_part(tensor)[0].numel() if tensor.layout != torch.strided else tensor.numel()
    size = count * working_dtype(tensor).itemsize * (2 if tensor.is_complex() else 1)
    return -(-size // 64) * 64  # each starts on a cache line


def in_groups(tensors: Mapping[str, Tensor], bound: int) -> Iterator[tuple[dict[str, Tensor], int]]:
    """Split tensors into groups that fit well within `bound`. Yields each with its size."""
    limit = min(_LARGEST_GROUP, bound // 4)
    group: dict[str, Tensor] = {}
    total = 0
    for name, tensor in tensors.items():
        size = snapshot_bytes(tensor)
        if group and total + size > limit:
            yield group, total
            group, total = {}, 0
        group[name] = tensor
        total += size
    if group:
        yield group, total


class BufferPool:
    """Memory that is used again and again: a first copy into fresh memory pays for page faults."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[Array] = []

    def take(self, size: int, spare: int) -> Array:
        """`size` bytes. Of the buffers left free, no more than `spare` bytes are kept."""
        with self._lock:
            found = next((i for i, free in enumerate(self._free) if len(free) == size), None)
            buffer = None if found is None else self._free.pop(found)
            while self._free and sum(map(len, self._free)) > spare:
                self._free.pop(0)
        return aligned_bytes(size) if buffer is None else buffer

    def give_back(self, buffer: Array) -> None:
        with self._lock:
            self._free.append(buffer)

    def clear(self) -> None:
        self._free = []


POOL = BufferPool()


class HostCopy:
    """The values of tensors on the CPU, at one moment."""

    def __init__(self, tensors: Mapping[str, Tensor], size: int, spare: int) -> None:
        self._buffer = POOL.take(size, spare)
        self._values: dict[str, Values] = {}
        at = 0
        for name, tensor in tensors.items():
            stored, zeros = stored_part(tensor)
            dtype = np.float64 if working_dtype(stored) == torch.float64 else np.float32
            data = np.ndarray(stored.shape, dtype, self._buffer, at)
            torch.from_numpy(data).copy_(stored)
            self._values[name] = Values(data.reshape(-1), zeros)
            at += -(-data.nbytes // 64) * 64

    def reduced(self, reduce: Callable[[Values], Any]) -> Iterator[tuple[str, Any]]:
        """What `reduce` makes of each tensor's values, after its name. Call this only once."""
        try:
            for name, values in self._values.items():
                yield name, reduce(values)
        finally:
            POOL.give_back(self._buffer)
