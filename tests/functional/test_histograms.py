import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ignite_tb_ext.functional import histogram
from ignite_tb_ext.functional.histograms import HISTOGRAM
from tests.support import quantile_from_buckets


def with_outlier(values):
    values[len(values) // 3] = 1e6
    return values


SHAPES = {
    "normal": lambda n: 0.05 * torch.randn(n),
    "uniform": lambda n: torch.rand(n) - 0.5,
    "outlier": lambda n: with_outlier(torch.randn(n)),
    "narrow": lambda n: 1 + 0.01 * torch.randn(n),
    "narrow with outlier": lambda n: with_outlier(1 + 0.01 * torch.randn(n)),
    "few floats apart": lambda n: 1000 + 1e-4 * torch.randn(n),
    "heavy tails": lambda n: torch.randn(n) / torch.randn(n),
    "many magnitudes": lambda n: torch.randn(n) * (6 * torch.randn(n)).exp(),
    "tiny": lambda n: 1e-30 * torch.randn(n),
    "huge": lambda n: 1e37 * torch.randn(n),
    "sorted": lambda n: torch.linspace(-3, 1, n) ** 3,
    "a third zeros": lambda n: torch.randn(n) * (torch.rand(n) > 0.33),
    "period of the sample": lambda n: torch.randn(n) * (1 + 99 * (torch.arange(n) % 201 > 0)),
    "values on the edges": lambda n: (torch.randn(n) * 64).round() / 64,
    "fp16": lambda n: (1 + 0.01 * torch.randn(n)).half(),
    "bf16": lambda n: (1 + 0.01 * torch.randn(n)).bfloat16(),
    "fp64": lambda n: 1 + 1e-12 * torch.randn(n, dtype=torch.float64),
    "wide fp64": lambda n: torch.randn(n, dtype=torch.float64),
}


def as_on_an_accelerator(tensor):
    """The code that runs on a GPU works on tensors, wherever they are."""
    return HISTOGRAM.start({"only": tensor})()["only"]


both_paths = pytest.mark.parametrize("count", [histogram, as_on_an_accelerator])


def assert_exact(result, tensor):
    everything = tensor.to_dense().double().flatten().cpu().numpy()
    finite = everything[np.isfinite(everything)]
    assert (result.count, result.nonfinite) == (len(finite), len(everything) - len(finite))
    assert len(result.counts) <= 512
    if len(finite):
        assert (result.min, result.max) == (finite.min(), finite.max())
        assert result.sum == pytest.approx(math.fsum(finite), abs=1e-13 * np.abs(finite).sum())
        assert result.sum_squares == pytest.approx(np.square(finite).sum(), rel=1e-5, abs=0)
        assert result.counts.tolist() == np.histogram(finite, result.edges)[0].tolist()
        assert (np.diff(result.edges) > 0).all() or result.min == result.max
    return finite


@both_paths
@pytest.mark.parametrize("size", [2_001, 200_003])
@pytest.mark.parametrize("shape", SHAPES)
def test_counts_are_exact_and_quartiles_within_a_tenth_of_their_range(shape, size, count, device):
    tensor = SHAPES[shape](size).to(device)
    before, result = tensor.clone(), count(tensor)
    truth = np.quantile(assert_exact(result, tensor), [0.25, 0.5, 0.75])
    read = [quantile_from_buckets(result.edges, result.counts, q) for q in (0.25, 0.5, 0.75)]
    assert np.abs(read - truth).max() <= 0.1 * (truth[2] - truth[0])
    assert torch.equal(tensor, before)


@both_paths
@pytest.mark.parametrize(
    "tensor",
    [
        torch.empty(0, 3),
        torch.tensor(2.5),
        torch.zeros(70_000),
        torch.full((5,), torch.nan),
        torch.tensor([-torch.inf, 1, torch.nan, 2, torch.inf]),
        torch.cat([torch.randn(70_000), torch.tensor([torch.inf, torch.nan])]),
        torch.tensor([-3.4e38, 0, 3.4e38]),
        torch.arange(7),
        torch.tensor([True, False]),
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.tensor([[0, 0], [4.0, -1], [0, 0], [0, 5]]).to_sparse(1),
        torch.tensor([1.0, 2, 0]).to_sparse(),
        torch.zeros(4).to_sparse(),
    ],
    ids=range(13),
)
def test_odd_tensors(tensor, count):
    assert_exact(count(tensor), tensor)


@both_paths
def test_mostly_zeros_get_a_thin_bucket_and_the_rest_keep_their_shape(count, device):
    tensor = (torch.randn(100_000) * (torch.rand(100_000) > 0.9)).to(device)
    result = count(tensor)
    finite = assert_exact(result, tensor)
    for share in (0.01, 0.25, 0.75, 0.99):
        read = quantile_from_buckets(result.edges, result.counts, share)
        assert read == pytest.approx(np.quantile(finite, share), abs=1e-5, rel=0.02)


@both_paths
@settings(max_examples=200)
@given(st.lists(st.floats(width=32), max_size=12))
def test_any_floats_are_counted_exactly(count, numbers):
    tensor = torch.tensor(numbers)
    assert_exact(count(tensor), tensor)
