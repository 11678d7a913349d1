"""Statistics of a network's gradients."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ignite_tb_ext.functional.blocks import Blocks
from ignite_tb_ext.functional.reduction import Reduction
from ignite_tb_ext.functional.selection import Survey, survey
from ignite_tb_ext.functional.values import CHUNK, Array, Values, sum_of_squares

_RUN = 512
_CHUNK = 4 * CHUNK  # these passes need no scratch, and fewer calls save more than the cache loses


class TensorSummary(NamedTuple):
    """What one tensor adds to the statistics. NaN spreads as it does in torch."""

    norm: float
    mean: float
    median: float
    min: float
    max: float
    zeros: int
    nonfinite: int


def gradient_statistics(gradients: Iterable[Tensor]) -> dict[str, float]:
    """What `GradientStats` logs, by name. Empty tensors are left out.

    Examples:
        >>> result = functional.gradient_statistics([torch.tensor([3.0, -4.0]), torch.zeros(5)])
        >>> result["global_norm"], result["median_norm"], result["num_zeros"]
        (5.0, 2.5, 5.0)
    """
    return combine(SUMMARY([gradient for gradient in gradients if gradient.numel()]))


def combine(summaries: Sequence[TensorSummary]) -> dict[str, float]:
    if not summaries:
        return {}
    norms, means, medians, lows, highs, zeros, nonfinite = np.array(summaries, np.float64).T
    with np.errstate(all="ignore"):
        statistics = {
            "avg_norm": norms.mean(),
            "median_norm": np.median(norms),
            "max_norm": norms.max(),
            "min_norm": norms.min(),
            "global_norm": np.sqrt(np.square(norms).sum()),
            "avg_gradient": means.mean(),
            "median_gradient": np.median(medians),
            "max_gradient": highs.max(),
            "min_gradient": lows.min(),
            "num_zeros": zeros.sum(),
            "num_nonfinite": nonfinite.sum(),
        }
    return {name: float(value) for name, value in statistics.items()}


def summarise(values: Values) -> TensorSummary:
    """The summary of at least one value, stored or not. Reorders them."""
    data = values.data
    if len(data) == 0:
        return TensorSummary(0.0, 0.0, 0.0, 0.0, 0.0, values.zeros, 0)
    low, high, total, squares, zeros, negatives = _scan(data)
    if values.zeros and not math.isnan(low):
        low, high = min(low, 0.0), max(high, 0.0)
    nonfinite = 0
    if not math.isfinite(low) or not math.isfinite(high):
        nonfinite = len(data) - int(np.isfinite(data).sum())
    zeros += values.zeros

    # As `torch.median`: of an even number of values, the lower of the middle two.
    rank = (values.count - 1) // 2
    if math.isnan(low) or negatives <= rank < negatives + zeros:
        median = math.nan if math.isnan(low) else 0.0
    else:
        # Selecting among the bit patterns is over twice as fast. Negative floats come first, but
        # backwards, and after the negative zeros.
        bits, signed = data.view(f"i{data.itemsize}"), negatives
        if rank < negatives and zeros > values.zeros:
            signed = int(np.count_nonzero(bits < 0))
        rank = signed - 1 - rank if rank < negatives else rank - values.zeros
        bits.partition(rank)
        median = float(data[rank])
    mean = total / values.count
    return TensorSummary(math.sqrt(squares), mean, median, low, high, zeros, nonfinite)


def _scan(data: Array) -> tuple[float, float, float, float, int, int]:
    """The minimum, the maximum, the sum, that of the squares, the zeros and the negatives."""
    with np.errstate(all="ignore"):
        chunks = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
        lows, highs, totals, squares, zeros, negatives = zip(*map(_scan_chunk, chunks), strict=True)
    if any(map(math.isnan, lows)):
        lows = highs = (math.nan,)
    return min(lows), max(highs), sum(totals), sum(squares), sum(zeros), sum(negatives)


def _scan_chunk(chunk: Array) -> tuple[float, float, float, float, int, int]:
    low, high = float(np.minimum.reduce(chunk)), float(np.maximum.reduce(chunk))
    # Short runs add up in float32 as accurately as torch's mean does, in half the time of float64.
    if len(chunk) % _RUN == 0 and max(-low, high) < 1e30:
        total = np.einsum("ij->i", chunk.reshape(-1, _RUN)).sum(dtype=np.float64)
    else:
        total = chunk.sum(dtype=np.float64)
    zeros, negatives = np.count_nonzero(chunk == 0), np.count_nonzero(chunk < 0)
    return low, high, float(total), sum_of_squares(chunk), int(zeros), int(negatives)


def _summarise_blocks(blocks: Blocks) -> Callable[[], list[TensorSummary]]:
    middle = blocks.column([(part.size - 1) // 2 for part in blocks.parts])
    read = survey(blocks, lambda start, finite: [middle])
    return lambda: list(map(_from_survey, read()))


def _from_survey(found: Survey) -> TensorSummary:
    nonfinite = found.total - found.finite
    if nonfinite > found.minus_infinite + found.infinite:
        return TensorSummary(
            math.nan, math.nan, math.nan, math.nan, math.nan, found.zeros, nonfinite
        )
    values = [-math.inf] * bool(found.minus_infinite) + [math.inf] * bool(found.infinite)
    total, norm = sum(values, found.sum), math.inf if values else math.sqrt(found.squares)
    values += [found.low, found.high] * bool(found.finite)
    mean, median = total / found.total, found.chosen[0]
    return TensorSummary(norm, mean, median, min(values), max(values), found.zeros, nonfinite)


SUMMARY = Reduction(summarise, _summarise_blocks)
