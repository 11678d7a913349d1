"""Where a histogram's edges go: evenly around the quartiles, and ever further apart outside."""

import math
from typing import Any

import numpy as np

from ignite_tb_ext.functional.values import Array

_CORE_REACH = 4  # even buckets reach this many interquartile ranges beyond each quartile
_CORE_BUCKETS = 160  # which makes one about an eighteenth of the range wide
_TAIL_BUCKETS = 96  # at most, on each side
MOST = _CORE_BUCKETS + 2 * _TAIL_BUCKETS + 6  # edges


def quartiles(count: Any) -> list[Any]:
    """The quartiles' positions among so many values in order. Works on numbers and on tensors."""
    return [count // 4, (3 * count - 1) // 4]


def has_spike(low: float, first: float, third: float, high: float) -> bool:
    """Whether over half of the values, but not all, are equal. Mostly they are zeros."""
    return low < high and first == third


def quartiles_of_others(count: Any, before: Any, through: Any) -> list[Any]:
    """The positions of the quartiles of all values but those from `before` up to `through`."""
    equal = through - before
    return [rank + equal * (rank >= before) for rank in quartiles(count - equal)]


def edges(low: float, first: float, third: float, high: float, *others: float) -> Array:
    """A spike gets one thin bucket, and the quartiles of the `others` set the scale."""
    if low == high:
        return np.array([low, high])
    if first < third:
        return _around_quartiles(low, first, third, high)
    spike, first, third = first, min(others[0], first), max(others[1], first)
    thin = max(1e-6 * (third - first), abs(spike) * 2.0**-22)  # TensorBoard shows float32 edges
    around = np.array([spike - thin, spike, spike + thin]).clip(low, high)
    return np.union1d(_around_quartiles(low, first, third, high), around)


def rounded_up(edges: Array, dtype: np.dtype[Any]) -> Array:
    """The edges in the values' own type, so that those need no conversion. They cut the same."""
    cuts = edges.astype(dtype)
    return np.where(cuts < edges, np.nextafter(cuts, cuts.dtype.type(np.inf)), cuts)


def tail(start: float, extreme: float, width: float) -> Array:
    """Edges from beyond `start` up to and including `extreme`, ever further apart."""
    distance = abs(extreme - start)
    if not 0 < width < distance < math.inf:
        return np.array([extreme])
    growth = math.log(distance) - math.log(width)
    steps = min(_TAIL_BUCKETS, math.ceil(growth / math.log(1.25)) + 1)
    away = np.exp(math.log(width) + growth / steps * np.arange(steps + 1))
    edges = start + away if extreme > start else start - away
    edges[-1] = extreme
    return edges


def _around_quartiles(low: float, first: float, third: float, high: float) -> Array:
    reach = _CORE_REACH * (third - first)
    start, stop = max(low, first - reach), min(high, third + reach)
    width = stop / _CORE_BUCKETS - start / _CORE_BUCKETS  # stop - start can overflow
    core = start + width * np.arange(_CORE_BUCKETS)
    lower, upper = tail(start, low, width)[::-1], tail(stop, high, width)
    edges: Array = np.concatenate([lower, core, [stop], upper])
    return np.append(edges[0], edges[1:][edges[1:] > edges[:-1]])
