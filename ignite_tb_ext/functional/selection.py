"""Exact medians and quartiles from counts alone: no sort, and nothing read on the way.

Floats are in the order of their keys: their bit patterns, with those of the negative ones flipped.
Counting the values below 256 evenly spaced keys finds one byte of the wanted value's key, so four
passes find a float32.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_tb_ext._torch.devices import download, upload, widest_float
from ignite_tb_ext.functional.blocks import Blocks

_KEYS = {torch.float32: torch.int32, torch.float64: torch.int64}

# From how many values are minus infinity, and how many are finite: the positions that are wanted.
Ranks = Callable[[Tensor, Tensor], list[Tensor]]


class Survey(NamedTuple):
    """One tensor's counts and range.

    `low`, `high`, `sum` and `squares` are those of its finite values.
    """

    total: int
    minus_infinite: int
    finite: int
    infinite: int
    zeros: int
    sum: float
    squares: float
    low: float
    chosen: list[float]
    high: float

    @property
    def landmarks(self) -> list[float]:
        return [self.low, *self.chosen, self.high]


def survey(blocks: Blocks, ranks: Ranks) -> Callable[[], list[Survey]]:
    """Queue the work. Returns the function that waits for the results, on any thread."""

    def with_extremes(start: Tensor, finite: Tensor) -> list[Tensor]:
        return [start, *ranks(start, finite), start + finite - 1]

    values, counts = select(blocks, with_extremes)
    scale = None
    if widest_float(blocks.device) != torch.float64:  # squares would leave float32's range
        scale = torch.maximum(-values[:, :1], values[:, -1:]).nan_to_num(1, 1, 1).clamp(min=1e-37)
    zeros, sums = blocks.sums(scale)
    floats = torch.cat(
        [torch.ones_like(values[:, :1]) if scale is None else scale, sums, values], 1
    )
    copies = download([torch.cat([counts, zeros], 1), floats])
    totals = [part.size for part in blocks.parts]

    def read() -> list[Survey]:
        rows = zip(totals, *(table.tolist() for table in copies()), strict=True)
        return [
            Survey(size, *counted, total * unit, squares * unit**2, low, chosen, high)  # type: ignore[call-arg]
            for size, counted, (unit, total, squares, low, *chosen, high) in rows
        ]

    return read


def select(blocks: Blocks, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """The values at these positions in each tensor's order; and its counts: -inf, finite, inf.

    A position beyond the values gives an arbitrary result.
    """
    dtype, height = blocks.dtype, len(blocks.parts)
    keys = upload(_first_keys(dtype), blocks.device).expand(height, -1)
    at_most = blocks.count_at_most(_floats(keys, dtype))
    start, stop, end = at_most[:, :1], at_most[:, -2:-1], at_most[:, -1:]
    wanted, order = torch.cat(ranks(start, stop - start), 1).sort(1)
    digits = torch.arange(1, 257, dtype=keys.dtype, device=blocks.device)
    for shift in range(8 * dtype.itemsize - 16, -1, -8):
        prefix = _first_above(wanted, at_most, keys) >> (shift + 8) << (shift + 8)
        # Two positions may have one prefix. Its cuts must be in order all the same.
        keys = (prefix[:, :, None] + ((digits << shift) - 1)).flatten(1).sort(1).values
        at_most = blocks.count_at_most(_floats(keys, dtype))
    found = _floats(_first_above(wanted, at_most, keys), dtype) + 0.0  # -0.0 becomes 0.0
    counts = torch.cat([start, stop - start, end - stop], 1)
    return found.scatter(1, order, found), counts


def _first_above(wanted: Tensor, at_most: Tensor, keys: Tensor) -> Tensor:
    """The first key that has more than `wanted` values at or below it."""
    index = torch.searchsorted(at_most, wanted, right=True)
    return keys.gather(1, index.clamp_(max=keys.shape[1] - 1))


@cache
def _infinity(dtype: torch.dtype) -> int:
    """The key of infinity. That of minus infinity is `~key`."""
    return int(torch.tensor(math.inf, dtype=dtype).view(_KEYS[dtype]))


@cache
def _first_keys(dtype: torch.dtype) -> Tensor:
    """Minus infinity, the last key with each first byte, the largest float, and infinity."""
    infinity, shift = _infinity(dtype), 8 * dtype.itemsize - 8
    ends = [(byte << shift) - 1 for byte in range(-127, 128)]
    return torch.tensor([[~infinity, *ends, infinity - 1, infinity]], dtype=_KEYS[dtype])


def _floats(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """The floats that have these keys. Those of NaN give the nearer infinity."""
    keys = keys.clamp(~_infinity(dtype), _infinity(dtype)).contiguous()
    return torch.where(keys < 0, keys ^ torch.iinfo(keys.dtype).max, keys).view(dtype)
