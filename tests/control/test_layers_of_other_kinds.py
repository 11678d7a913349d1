"""Scripted layers, layers that take timesteps, and an optimizer that estimates its rate."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ignite_tb_ext as tb
from tests.support import batches, mlp, relative_error, sgd


def trained(model, optimizer, *handlers):
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    for handler in handlers:
        handler.attach(trainer)
    trainer.run(batches())
    return model.state_dict()


def test_a_scripted_backbone_that_is_frozen_keeps_its_statistics():
    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    model = nn.Sequential(torch.jit.script(body), mlp())
    assert not trained(model, sgd(model[1]), tb.FreezeLayers())["0.1.running_mean"].any()


def test_a_scripted_normalisation_is_spared_by_the_decay():
    model = torch.jit.script(nn.Sequential(nn.LayerNorm(4), mlp()))
    decay = tb.WeightDecay(1e8, normalization=False)
    assert trained(model, sgd(model, lr=1e-9), decay)["0.weight"].allclose(torch.ones(4))


def test_the_decay_goes_by_the_rate_that_prodigy_has_estimated():
    prodigy = pytest.importorskip("prodigyopt").Prodigy
    ours = trained(model := mlp(), prodigy(model.parameters()), tb.WeightDecay(0.1))
    own = trained(model := mlp(), prodigy(model.parameters(), weight_decay=0.1))
    assert relative_error(ours, own) < 1e-3


def test_master_weights_do_not_round_timesteps():
    class Fourier(nn.Module):
        def __init__(self):
            super().__init__()
            self.frequencies = nn.Parameter(torch.randn(4), requires_grad=False)

        def forward(self, times):
            return (times[:, None] * self.frequencies).sin()

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.position, self.embed, self.body = nn.Parameter(torch.zeros(4)), Fourier(), mlp()

        def forward(self, times):
            return self.body(self.embed(times) + self.position)

    model, times = Denoiser(), 1000 * torch.rand(32)
    expected = model(times)
    trainer = tb.create_trainer(model, sgd(model, lr=0), F.cross_entropy)
    tb.MixedPrecision(torch.bfloat16, master_weights=True).attach(trainer)
    output = trainer.run([(times, torch.zeros(32, dtype=torch.long))]).step.output
    assert (output - expected).norm() < 0.02 * expected.norm()
