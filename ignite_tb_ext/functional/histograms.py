"""Histograms whose buckets follow the bulk of the values, wherever the extremes lie."""

import math
from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ignite_tb_ext.functional.values import CHUNK, Array, Values, aligned_bytes, chunk_sums, sums

_CORE_REACH = 4  # even buckets reach this many interquartile ranges beyond each quartile
_CORE_BUCKETS = 160  # which makes one about an eighteenth of the range wide
_TAIL_BUCKETS = 96  # at most, on each side
_COUNTING_PAYS_FROM = 1 << 15  # values; below this, sorting is faster


@dataclass(frozen=True, eq=False)
class Histogram:
    """Exact counts of a tensor's finite values, in at most 512 buckets.

    Attributes:
        edges: One more than `counts`, from the minimum to the maximum; empty if there is no finite
            value. As in numpy, a bucket holds its left edge, and the last its right edge too.
        counts: Values in each bucket.
        sum: Of the finite values, added in float64.
        sum_squares: Of their squares.
        nonfinite: How many NaNs and infinities were left out.
    """

    edges: Array
    counts: Array
    sum: float
    sum_squares: float
    nonfinite: int = 0

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def min(self) -> float:
        return float(self.edges[0]) if len(self.edges) else math.nan

    @property
    def max(self) -> float:
        return float(self.edges[-1]) if len(self.edges) else math.nan


def histogram(tensor: Tensor) -> Histogram:
    """Count a tensor's values. A sparse tensor's unstored zeros count too.

    Buckets are even, and under a tenth of the interquartile range wide, around the quartiles.
    Towards the minimum and the maximum they grow geometrically.

    Examples:
        >>> result = functional.histogram(torch.tensor([1.0, 2.0, 2.0, 1e9, float("nan")]))
        >>> result.count, result.min, result.max, result.nonfinite
        (4, 1.0, 1000000000.0, 1)
    """
    return histogram_of(Values.of(tensor))


def histogram_of(values: Values) -> Histogram:
    """`histogram` of a copy that has been made already. Reorders it."""
    data = values.data
    with np.errstate(all="ignore"):
        if isinstance(data, np.ndarray) and len(data) >= _COUNTING_PAYS_FROM and not values.zeros:
            counted = _by_counting(data)
            if counted is not None:
                return counted
        return _by_sorting(values)


class _Sorted:
    """Finite values in order, on any device, with a sparse tensor's zeros in their place."""

    def __init__(self, values: Values) -> None:
        data = values.data
        if isinstance(data, Tensor):
            data = data[data.isfinite()].sort().values
        else:
            data.sort()
            if len(data) and not (math.isfinite(data[0]) and math.isfinite(data[-1])):
                data = data[np.isfinite(data)]
        self.data, self.zeros = data, values.zeros
        self.count = len(data) + self.zeros
        self._negatives = int(self.below(np.zeros(1))[0]) if self.zeros else 0

    def at(self, *ranks: int) -> list[float]:
        """The values with these positions in the order."""
        zeros = range(self._negatives, self._negatives + self.zeros)
        stored = [r if r < zeros.start else r - self.zeros for r in ranks if r not in zeros]
        found = iter(self.data[stored].tolist())
        return [0.0 if rank in zeros else next(found) for rank in ranks]

    def below(self, edges: Array) -> Array:
        """How many values are less than each edge."""
        # Searching with float64 edges would convert all the data. Rounded up, they cut the same.
        cuts = edges.astype(np.float32 if self.data.itemsize == 4 else np.float64)
        cuts = np.where(cuts < edges, np.nextafter(cuts, cuts.dtype.type(np.inf)), cuts)
        if isinstance(self.data, Tensor):
            on_device = torch.from_numpy(cuts).to(self.data.device)
            stored = torch.searchsorted(self.data, on_device).cpu().numpy()
        else:
            stored = self.data.searchsorted(cuts)
        return stored + self.zeros * (edges > 0) if self.zeros else stored


def _by_sorting(values: Values) -> Histogram:
    ordered = _Sorted(values)
    count, nonfinite = ordered.count, values.count - ordered.count
    if count == 0:
        return Histogram(np.empty(0), np.empty(0, np.int64), 0.0, 0.0, nonfinite)
    low, first, third, high = ordered.at(0, count // 4, (3 * count - 1) // 4, count - 1)
    if low == high:
        edges = np.array([low, high])
    elif first < third:
        edges = _edges(low, first, third, high)
    else:
        edges = _edges_around_spike(ordered, low, first, high)
    below = ordered.below(edges)
    below[-1] = count
    return Histogram(*_merge_empty(edges, below[1:] - below[:-1]), *sums(ordered.data), nonfinite)


def _edges(low: float, first: float, third: float, high: float) -> Array:
    reach = _CORE_REACH * (third - first)
    start, stop = max(low, first - reach), min(high, third + reach)
    width = stop / _CORE_BUCKETS - start / _CORE_BUCKETS  # stop - start can overflow
    core = start + width * np.arange(_CORE_BUCKETS)
    lower, upper = _tail(start, low, width)[::-1], _tail(stop, high, width)
    edges: Array = np.concatenate([lower, core, [stop], upper])
    return np.append(edges[0], edges[1:][edges[1:] > edges[:-1]])


def _edges_around_spike(ordered: _Sorted, low: float, spike: float, high: float) -> Array:
    """Over half the values are equal, mostly zeros: one thin bucket, and the rest set the scale."""
    before, through = ordered.below(np.array([spike, math.nextafter(spike, math.inf)])).tolist()
    others = ordered.count - (through - before)
    ranks = (others // 4, (3 * others - 1) // 4)
    first, third = ordered.at(*(r if r < before else r + through - before for r in ranks))
    first, third = min(first, spike), max(third, spike)
    thin = max(1e-6 * (third - first), abs(spike) * 2.0**-22)  # TensorBoard shows float32 edges
    around = np.array([spike - thin, spike, spike + thin]).clip(low, high)
    return np.union1d(_edges(low, first, third, high), around)


def _tail(start: float, extreme: float, width: float) -> Array:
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


def _merge_empty(edges: Array, counts: Array) -> tuple[Array, Array]:
    keep = np.ones(len(edges), bool)
    keep[1:-1] = (counts[:-1] > 0) | (counts[1:] > 0)
    return edges[keep], counts[keep[:-1]]


def _by_counting(data: Array) -> Histogram | None:
    """The same without a sort, or None if the values do not suit.

    A sample proposes 256 even buckets, a power of two wide. Adding a number whose last bit is worth
    that width rounds each value to its bucket, and leaves the bucket's index in the lowest byte.
    The few values beyond the buckets are sorted.
    """
    sample = np.sort(data[:: len(data) // 500 | 1])
    first, middle, third = (float(sample[len(sample) * k // 4]) for k in (1, 2, 3))
    if not 2.0**-100 < third - first < 2.0**100 or abs(middle) > 2**16 * (third - first):
        return None
    width = 2.0 ** math.floor(math.log2((third - first) / 14))
    origin = 2 * round(middle / width / 2) - 128
    rounder = (1.5 * 2 ** np.finfo(data.dtype).nmant - origin) * width
    start, stop = (origin - 0.5) * width, (origin + 255.5) * width

    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    codes, scratch = aligned_bytes(len(data)), aligned_bytes(CHUNK * data.itemsize).view(data.dtype)
    strays = [data[:0]]
    for at in range(0, len(data), CHUNK):
        chunk = data[at : at + CHUNK]
        chunk_low, chunk_high = float(chunk.min()), float(chunk.max())
        if not math.isfinite(chunk_high - chunk_low):
            return None
        chunk_sum, chunk_squares = chunk_sums(chunk)
        low, high = min(low, chunk_low), max(high, chunk_high)
        total, squares = total + chunk_sum, squares + chunk_squares
        rounded = scratch[: len(chunk)]
        if chunk_low < start or chunk_high >= stop:
            strays.append(chunk[(chunk < start) | (chunk >= stop)])
            chunk = chunk.clip(origin * width, (origin + 255) * width, out=rounded)
        np.add(chunk, rounder, out=rounded)
        codes[at : at + CHUNK] = rounded.view(f"u{data.itemsize}")

    core = _count_bytes(codes)
    beyond = _Sorted(Values(np.concatenate(strays)))
    under = int(beyond.below(np.array([start]))[0]) if beyond.count else 0
    core[0] -= under
    core[-1] -= beyond.count - under
    below = under + np.concatenate([[0], core.cumsum()])
    quartiles = below.searchsorted([len(data) / 4, 3 * len(data) / 4])
    if quartiles[0] < 1 or quartiles[1] > 256 or quartiles[1] - quartiles[0] < 11:
        return None  # the sample misled

    edges = start + width * np.arange(257)
    # A value on an edge is rounded to the even side, so every other edge lies just above it.
    edges[1::2] = np.nextafter(edges[1::2], np.inf)
    if beyond.count:
        lower, upper = _tail(start, min(low, start), width), _tail(stop, max(high, stop), width)
        lower, upper = lower[lower < start][::-1], upper[upper > stop]
        edges = np.concatenate([lower, edges, upper])
        in_core = len(data) - beyond.count
        below = np.concatenate([beyond.below(lower), below, in_core + beyond.below(upper)])
    inner = (low < edges) & (edges < high)
    edges = np.concatenate([[low], edges[inner], [high]])
    below = np.concatenate([[0], below[inner], [len(data)]])
    return Histogram(*_merge_empty(edges, below[1:] - below[:-1]), total, squares)


def _count_bytes(codes: Array) -> Array:
    """Pillow counts bytes, as pixels of four channels, four times faster than `np.bincount`."""
    pixels = len(codes) // 4
    image = PIL.Image.frombuffer("RGBA", (pixels, 1), codes, "raw", "RGBA", 0, 1)
    channels = np.array(image.histogram()).reshape(4, 256)
    counts: Array = channels.sum(0) + np.bincount(codes[4 * pixels :], minlength=256)
    return counts
