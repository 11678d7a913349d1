"""Statistics of a network's gradients."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext.functional.values import CHUNK, Array, Values, chunk_sums, sums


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
    return combine([summarise(Values.of(each)) for each in gradients if each.numel()])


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
    """Of at least one value, stored or not. Reorders them."""
    data = values.data
    if len(data) == 0:
        return TensorSummary(0.0, 0.0, 0.0, 0.0, 0.0, values.zeros, 0)
    library = torch if isinstance(data, Tensor) else np
    low, high, total, squares, zeros = _scan(data)
    zeros += values.zeros
    if values.zeros and not math.isnan(low):
        low, high = min(low, 0.0), max(high, 0.0)
    finite = math.isfinite(low) and math.isfinite(high)
    nonfinite = 0 if finite else len(data) - int(library.count_nonzero(library.isfinite(data)))
    median = math.nan if math.isnan(low) else _lower_median(values, zeros)
    return TensorSummary(
        math.sqrt(squares), total / values.count, median, low, high, zeros, nonfinite
    )


def _scan(data: Array | Tensor) -> tuple[float, float, float, float, int]:
    """The minimum, the maximum, the sum, the sum of squares and the number of zeros."""
    if isinstance(data, Tensor):
        return float(data.min()), float(data.max()), *sums(data), int((data == 0).sum())
    with np.errstate(all="ignore"):
        chunks = (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))
        parts = [(c.min(), c.max(), *chunk_sums(c), np.count_nonzero(c == 0)) for c in chunks]
        lows, highs, totals, squares, zeros = zip(*parts, strict=True)
    if any(map(math.isnan, lows)):
        lows = highs = (math.nan,)
    return float(min(lows)), float(max(highs)), sum(totals), sum(squares), int(sum(zeros))


def _lower_median(values: Values, zeros: int) -> float:
    """As `torch.median`: of an even number of values, the lower of the middle two."""
    data, rank = values.data, (values.count - 1) // 2
    if values.zeros or zeros > values.count // 16:  # selection is also slow among many ties
        library = torch if isinstance(data, Tensor) else np
        negatives = int(library.count_nonzero(data < 0))
        if negatives <= rank < negatives + zeros:
            return 0.0
        rank -= values.zeros if rank >= negatives else 0
    if isinstance(data, Tensor):
        return float(data.sort().values[rank])  # on a GPU, far faster than `kthvalue`
    data.partition(rank)
    return float(data[rank])
