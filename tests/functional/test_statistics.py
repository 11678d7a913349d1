import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ignite_tb_ext.functional import gradient_statistics
from ignite_tb_ext.functional.statistics import SUMMARY, combine


def in_plain_torch(gradients):
    dense = [each.to_dense().double() for each in gradients if each.numel()]
    norms = [each.norm().item() for each in dense]
    everything = torch.cat([each.flatten() for each in dense])
    return {
        "avg_norm": statistics.fmean(norms),
        "median_norm": statistics.median(norms),
        "max_norm": max(norms),
        "min_norm": min(norms),
        "global_norm": everything.norm().item(),
        "avg_gradient": statistics.fmean(each.mean().item() for each in dense),
        "median_gradient": statistics.median(each.median().item() for each in dense),
        "max_gradient": everything.max().item(),
        "min_gradient": everything.min().item(),
        "num_zeros": (everything == 0).sum().item(),
        "num_nonfinite": (~everything.isfinite()).sum().item(),
    }


def as_on_an_accelerator(gradients):
    named = {str(index): tensor for index, tensor in enumerate(gradients) if tensor.numel()}
    return combine(list(SUMMARY.start(named)().values()))


both_paths = pytest.mark.parametrize("compute", [gradient_statistics, as_on_an_accelerator])
CASES = {
    "an even number": lambda: [torch.randn(n) for n in (1, 2, 70_001, 200_000)],
    "an odd number": lambda: [torch.randn(4, 3), torch.randn(()), torch.empty(0), torch.zeros(6)],
    "large and constant": lambda: [torch.full((1 << 17,), 0.1)],
    "large": lambda: [torch.randn(300_000)],
    "large and skewed": lambda: [torch.randn(300_001).exp() - 3],
    "large and sorted": lambda: [torch.linspace(-1, 3, 300_000)],
    "large with ties": lambda: [torch.randint(-2, 5, (300_000,)).float()],
    "mostly zeros": lambda: [torch.randn(300_000) * (torch.rand(300_000) > 0.6)],
    "a few zeros": lambda: [(torch.randn(300_000) + 1).relu()],
    "half precision": lambda: [torch.full((70_000,), 300.0).half(), torch.randn(9).bfloat16()],
    "tiny": lambda: [1e-30 * torch.randn(100)],
    "huge": lambda: [1e30 * torch.randn(100)],
    "sparse, uncoalesced": lambda: [torch.sparse_coo_tensor([[1, 1, 3]], [1.0, -1, 5], (9,))],
    "sparse, median below": lambda: [torch.tensor([-3.0, -2, -1, 0, 1]).to_sparse()],
    "sparse, median above": lambda: [torch.tensor([3.0, 2, 4, 0, -1]).to_sparse()],
    "sparse, all zero": lambda: [torch.zeros(3).to_sparse()],
}


@both_paths
@pytest.mark.parametrize("case", CASES)
def test_matches_plain_torch(case, compute, device):
    if device == "sim" and case.startswith("sparse"):
        pytest.skip("the simulated device has no sparse tensors")
    gradients = [each.to(device) for each in CASES[case]()]
    ours, theirs = compute(gradients), in_plain_torch(gradients)
    assert ours == pytest.approx(theirs, rel=1e-5, abs=1e-40)
    for exact in ("median_gradient", "max_gradient", "min_gradient", "num_zeros"):
        assert ours[exact] == theirs[exact]


@both_paths
@settings(max_examples=300)
@given(st.lists(st.sampled_from([-2.0, -1.0, -0.0, 0.0, 1.0, 3.0]), min_size=1), st.booleans())
def test_the_median_is_torchs_among_ties_and_both_zeros(compute, numbers, sparse):
    tensor = torch.tensor(numbers)
    result = compute([tensor.to_sparse() if sparse else tensor])
    assert (result["median_gradient"], result["num_zeros"]) == (tensor.median(), numbers.count(0))


@both_paths
@pytest.mark.parametrize("size", [0, 200_000])
def test_non_finite_values_are_counted_and_spread_as_in_torch(compute, size):
    infinite = torch.cat([torch.tensor([1, torch.inf, 0, -torch.inf, 2]), torch.ones(size)])
    result = compute([infinite])
    assert (result["num_nonfinite"], result["num_zeros"], result["median_gradient"]) == (2, 1, 1)
    assert result["global_norm"] == result["max_gradient"] == -result["min_gradient"] == torch.inf

    result = compute([infinite, torch.cat([torch.ones(size + 1), torch.tensor([torch.nan])])])
    assert result["num_nonfinite"] == 3
    assert {name for name, value in result.items() if value == value} == {
        "num_zeros",
        "num_nonfinite",
    }
