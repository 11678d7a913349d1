"""A private, flat copy of a tensor's values, which a reduction is free to reorder."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ignite_tb_ext._torch.devices import widest_float

Array = NDArray[Any]

# Several passes over this many values stay inside the processor's second-level cache.
CHUNK = 1 << 16
_BLAS_RUN = 4096
SOFTMAX_SLACK = 0.02  # a softmax in bfloat16 adds up to 1 no better


@dataclass
class Values:
    """The values of a tensor on the CPU, where numpy is several times faster than torch.

    Attributes:
        data: float32 or float64.
        zeros: How many zeros a sparse tensor has beside those in `data`.
    """

    data: Array
    zeros: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "Values":
        stored, zeros = stored_part(tensor)
        copy = stored.to(working_dtype(stored), copy=True).reshape(-1)
        return cls(copy.numpy(), zeros)

    @property
    def count(self) -> int:
        return len(self.data) + self.zeros


def stored_part(tensor: Tensor) -> tuple[Tensor, int]:
    """The real numbers that a tensor stores, and how many zeros it leaves unstored."""
    stored = tensor.detach() if tensor.requires_grad else tensor
    if stored.layout != torch.strided:
        stored = stored.to_sparse_coo().coalesce().values()
    zeros = tensor.numel() - stored.numel()
    if stored.is_complex():
        return torch.view_as_real(stored.resolve_conj()), 2 * zeros
    return stored, zeros


def working_dtype(tensor: Tensor) -> torch.dtype:
    """A type that holds the tensor's values exactly, and that numpy is fast in."""
    needs_double = tensor.dtype in (torch.float64, torch.complex128, torch.int64, torch.int32)
    return widest_float(tensor.device) if needs_double else torch.float32


def aligned_bytes(size: int) -> Array:
    """Memory that starts on a cache line. numpy's own does not, which slows vector loads down."""
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size]


def sums(data: Array) -> tuple[float, float]:
    """The sum of the values, and of their squares."""
    with np.errstate(all="ignore"):
        parts = [chunk_sums(data[start : start + CHUNK]) for start in range(0, len(data), CHUNK)]
    return sum(total for total, _ in parts), sum(squares for _, squares in parts)


def chunk_sums(chunk: Array) -> tuple[float, float]:
    return float(np.einsum("i->", chunk, dtype=np.float64)), sum_of_squares(chunk)


def sum_of_squares(chunk: Array) -> float:
    # BLAS is fast in float32, but some of its kernels round badly over long runs, and the squares
    # of tiny or huge values leave its range.
    squares = math.nan
    if chunk.itemsize == 4 and len(chunk) <= _BLAS_RUN:
        squares = float(chunk.dot(chunk))
    elif chunk.itemsize == 4:
        whole = len(chunk) - len(chunk) % _BLAS_RUN
        runs, rest = chunk[:whole].reshape(-1, 1, _BLAS_RUN), chunk[whole:]
        squares = sum((runs @ runs.swapaxes(1, 2)).ravel().tolist(), float(rest.dot(rest)))
    if not 1e-25 < squares < math.inf:
        squares = float(np.einsum("i,i->", chunk, chunk, dtype=np.float64))
    return squares
