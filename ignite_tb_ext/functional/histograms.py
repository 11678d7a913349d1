"""Histograms whose buckets follow the bulk of the values, wherever the extremes lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ignite_tb_ext._torch.devices import download, upload
from ignite_tb_ext.functional import buckets
from ignite_tb_ext.functional.blocks import Blocks
from ignite_tb_ext.functional.reduction import Reduction
from ignite_tb_ext.functional.selection import Survey, select, survey
from ignite_tb_ext.functional.values import CHUNK, Array, Values, aligned_bytes, chunk_sums, sums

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
    return HISTOGRAM([tensor])[0]


def histogram_of(values: Values) -> Histogram:
    """`histogram` of a copy that has been made already. Reorders it."""
    data = values.data
    with np.errstate(all="ignore"):
        if len(data) >= _COUNTING_PAYS_FROM and not values.zeros:
            counted = _by_counting(data)
            if counted is not None:
                return counted
        return _by_sorting(values)


class _Sorted:
    """Finite values in order, with a sparse tensor's zeros in their place."""

    def __init__(self, values: Values) -> None:
        data = values.data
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
        stored: Array = self.data.searchsorted(buckets.rounded_up(edges, self.data.dtype))
        return stored + self.zeros * (edges > 0) if self.zeros else stored


def _by_sorting(values: Values) -> Histogram:
    ordered = _Sorted(values)
    count, nonfinite = ordered.count, values.count - ordered.count
    if count == 0:
        return _empty(nonfinite)
    low, first, third, high = ordered.at(0, *buckets.quartiles(count), count - 1)
    others = [first, third]
    if buckets.has_spike(low, first, third, high):
        before, through = ordered.below(np.array([first, math.nextafter(first, math.inf)])).tolist()
        others = ordered.at(*buckets.quartiles_of_others(count, before, through))
    edges = buckets.edges(low, first, third, high, *others)
    return _counted(edges, ordered.below(edges), count, *sums(ordered.data), nonfinite)


def _of_blocks(blocks: Blocks) -> Callable[[], list[Histogram]]:
    """The host places the buckets, so this waits for the device once, or with spikes twice."""
    found = survey(blocks, lambda start, count: [start + q for q in buckets.quartiles(count)])()
    others = _quartiles_beside_spikes(blocks, found)
    dtype = np.dtype(f"f{blocks.dtype.itemsize}")
    cuts, edges = np.full((len(found), buckets.MOST), np.inf, dtype), {}
    with np.errstate(all="ignore"):
        for row, one in enumerate(found):
            if one.finite:
                own = buckets.edges(*one.landmarks, *others.get(row, one.chosen))
                cuts[row, : len(own)] = np.nextafter(buckets.rounded_up(own, dtype), -np.inf)
                edges[row] = own
    counts = download(blocks.count_at_most(upload(torch.from_numpy(cuts), blocks.device)))

    def finish(row: int, one: Survey, at_most: Array) -> Histogram:
        if row not in edges:
            return _empty(one.total)
        below = at_most[: len(edges[row])] - one.minus_infinite
        return _counted(edges[row], below, one.finite, one.sum, one.squares, one.total - one.finite)

    return lambda: list(map(finish, range(len(found)), found, counts().numpy()))


def _quartiles_beside_spikes(blocks: Blocks, found: list[Survey]) -> dict[int, list[float]]:
    rows = [at for at, s in enumerate(found) if s.finite and buckets.has_spike(*s.landmarks)]
    if not rows:
        return {}
    spiked = Blocks([blocks.parts[row] for row in rows], blocks.group, blocks.device)
    spikes = torch.tensor([found[row].chosen[0] for row in rows], dtype=blocks.dtype)
    cuts = torch.stack([spikes.nextafter(torch.full_like(spikes, -math.inf)), spikes], 1)
    before, through = spiked.count_at_most(upload(cuts, blocks.device)).split(1, 1)

    def ranks(start: Tensor, count: Tensor) -> list[Tensor]:
        own = buckets.quartiles_of_others(count, before - start, through - start)
        return [start + rank for rank in own]

    return dict(zip(rows, select(spiked, ranks)[0].tolist(), strict=True))


def _empty(nonfinite: int) -> Histogram:
    return Histogram(np.empty(0), np.empty(0, np.int64), 0.0, 0.0, nonfinite)


def _counted(
    edges: Array, below: Array, count: int, total: float, squares: float, nonfinite: int = 0
) -> Histogram:
    """The histogram, from how many values are below each edge.

    Neighbouring empty buckets become one.
    """
    below[-1] = count
    counts, keep = below[1:] - below[:-1], np.ones(len(edges), bool)
    keep[1:-1] = (counts[:-1] > 0) | (counts[1:] > 0)
    return Histogram(edges[keep], counts[keep[:-1]], total, squares, nonfinite)


def _by_counting(data: Array) -> Histogram | None:
    """The histogram without a sort, or None if the values do not suit.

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
        lower = buckets.tail(start, min(low, start), width)
        upper = buckets.tail(stop, max(high, stop), width)
        lower, upper = lower[lower < start][::-1], upper[upper > stop]
        edges = np.concatenate([lower, edges, upper])
        in_core = len(data) - beyond.count
        below = np.concatenate([beyond.below(lower), below, in_core + beyond.below(upper)])
    inner = (low < edges) & (edges < high)
    edges = np.concatenate([[low], edges[inner], [high]])
    below = np.concatenate([[0], below[inner], [len(data)]])
    return _counted(edges, below, len(data), total, squares)


def _count_bytes(codes: Array) -> Array:
    """Pillow counts bytes, as pixels of four channels, four times faster than `np.bincount`."""
    pixels = len(codes) // 4
    image = PIL.Image.frombuffer("RGBA", (pixels, 1), codes, "raw", "RGBA", 0, 1)
    channels = np.array(image.histogram()).reshape(4, 256)
    counts: Array = channels.sum(0) + np.bincount(codes[4 * pixels :], minlength=256)
    return counts


HISTOGRAM = Reduction(histogram_of, _of_blocks)
