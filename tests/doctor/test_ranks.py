import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import needs_fsdp
from tests.doctor.two_ranks import SIZES
from tests.support import batches, joined, mlp, plain_loop

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.doctor.two_ranks"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | loopback}
    processes = [subprocess.Popen([*command, str(rank), folder], **options) for rank in (0, 1)]
    try:
        assert [each.wait(timeout=240) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("run", "finding", "end"),
    [
        ("module", ["non_finite", 33, "middle"], 50),
        ("skipped", ["non_finite", 33, "middle"], 33),
        ("input", ["non_finite", 33, "input"], 50),
        ("one rank", ["rank", 75, "data"], 75),
    ],
)
def test_trouble_on_one_rank_stops_both_and_rank_0_tells_it(run, finding, end, ranks):
    for result, warnings in zip(ranks, (1, 0), strict=True):
        found = result[run]
        assert (found["findings"], found["end"], found["warnings"]) == ([finding], end, warnings)
    assert "on rank 1" in ranks[0]["input"]["messages"][0]


def gradient(batch):
    model = mlp()
    _, found = plain_loop(model, torch.optim.SGD(model.parameters(), 0), F.cross_entropy, [batch])
    return found[0]


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_the_observers_measure_all_ranks_together(kind, ranks):
    def squared_norm(batch):
        return sum(float(each.square().sum()) for each in gradient(batch).values())

    first, second = (batches(SIZES[rank], seed=rank) for rank in (0, 1))
    whole = joined(first + second)
    # DDP averages the ranks' last batches, and FSDP every one.
    pairs = [joined(pair) for pair in zip(first, second, strict=True)]
    seen = first[:2] + second[:2] if kind == "ddp" else pairs
    sizes = [len(target) for _, target in seen]
    of_small = np.average([squared_norm(each) for each in seen], weights=sizes)
    variance = (of_small - squared_norm(whole)) / (1 / np.mean(sizes) - 1 / len(whole[1]))
    ratio = 0.1 * gradient(whole)["0.weight"].norm() / mlp()[0].weight.detach().norm()

    found = ranks[0][kind]
    assert found["model/gradient_noise/variance"] == pytest.approx(variance, rel=1e-4)
    assert found["model/update_ratios/0.weight"] == pytest.approx(float(ratio), rel=1e-4)
    assert "model/activations/1/saturated_share" in found
    assert ranks[1][kind] == {}
