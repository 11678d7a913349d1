import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ignite_tb_ext import (
    GradientAccumulation,
    MixedPrecision,
    UpdateRatios,
    WeightDecay,
    create_trainer,
)
from ignite_tb_ext.observe.support.norms import WeightsBefore
from tests.support import batches, mlp, plain_loop, steps


def logged(model, optimizer, data, sink, *handlers, every=1):
    trainer = create_trainer(model, optimizer, F.cross_entropy)
    for handler in (*handlers, UpdateRatios(sink, every=every)):
        handler.attach(trainer)
    trainer.run(data)
    return {tag.split("/")[2]: series for tag, series in sink.scalars.items()}


def test_ratios_match_a_plain_loop_with_adam(sink, device):
    data, twin, model = batches(device=device), mlp().to(device), mlp().to(device)
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    plain_loop(twin, optimizer, F.cross_entropy, data[:2])
    before = copy.deepcopy(twin.state_dict())
    plain_loop(twin, optimizer, F.cross_entropy, data[2:3])

    found = logged(model, torch.optim.Adam(model.parameters(), 0.01), data, sink, every=3)
    assert found == {
        name: [(3, pytest.approx(float((after - before[name]).norm() / before[name].norm())))]
        for name, after in twin.state_dict().items()
    }


def test_weight_decay_by_a_handler_is_part_of_the_update(sink):
    model = nn.Linear(4, 3)
    data = [(torch.zeros(2, 4), torch.tensor([0, 1]))]  # the weight's gradient is zero
    found = logged(model, torch.optim.SGD(model.parameters(), 0.1), data, sink, WeightDecay(0.5))
    assert found["weight"] == [(1, pytest.approx(0.05))]


def test_it_waits_for_the_window_and_leaves_out_frozen_and_zero_tensors(sink):
    model = mlp()
    model[0].requires_grad_(False)
    model[2].bias.data.zero_()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    found = logged(model, optimizer, batches(), sink, GradientAccumulation(4), every=3)
    assert {name: steps(series) for name, series in found.items()} == {"2.weight": [4]}


@pytest.mark.parametrize("flat", [False, True])
def test_master_weights_show_an_update_that_half_precision_would_lose(flat, sink):
    model, twin, data = mlp(), mlp(), batches([8])
    _, (gradients,) = plain_loop(twin, torch.optim.SGD(twin.parameters(), 0), F.cross_entropy, data)
    precision = MixedPrecision(torch.bfloat16, master_weights=True, flat_master=flat)
    found = logged(model, torch.optim.SGD(model.parameters(), 1e-4), data, sink, precision)
    expected = 1e-4 * gradients["2.weight"].norm() / twin[2].weight.detach().norm()
    assert found["2.weight"] == [(1, pytest.approx(float(expected), rel=0.05))]


def test_a_bounded_copy_still_gives_the_ratio():
    weight = torch.randn(512, 512)
    before = WeightsBefore({"weight": weight}, max_bytes=weight.nbytes // 10)
    assert sum(each.nbytes for each in before._copies) <= weight.nbytes // 10
    weight += 0.01 * torch.randn_like(weight)
    assert before.ratios()["weight"] == pytest.approx(0.01, rel=0.05)
