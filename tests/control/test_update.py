"""Clipping, decay, penalties and skipping."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import nn

from ignite_tb_ext import (
    GradientAccumulation,
    GradientClipping,
    GradientStats,
    LossLogger,
    MixedPrecision,
    Regularizer,
    SkipNonFinite,
    Stepper,
    WeightDecay,
    create_gan_trainer,
)
from tests.contracts.scenario import Body
from tests.control.test_mixed_precision import normalised, trainer_with, with_nan
from tests.support import (
    assert_identical,
    batches,
    gradients_of,
    joined,
    mlp,
    plain_loop,
    relative_error,
    sgd,
    values,
)


@pytest.mark.parametrize(
    ("handler", "clip"),
    [
        (lambda: GradientClipping(0.1), lambda ps: nn.utils.clip_grad_norm_(ps, 0.1)),
        (lambda: GradientClipping(1e3), lambda ps: None),
        (lambda: GradientClipping(max_value=0.02), lambda ps: nn.utils.clip_grad_value_(ps, 0.02)),
    ],
)
def test_clipping_is_torchs_and_observers_see_the_unclipped(handler, clip, sink, device):
    ours, theirs, data = mlp().to(device), mlp().to(device), batches(device=device)
    trainer_with(ours, sgd(ours), handler(), GradientStats(sink, every=1)).run(data)
    optimizer = sgd(theirs)
    optimizer.register_step_pre_hook(lambda *_: clip(list(theirs.parameters())) and None)
    _, gradients = plain_loop(theirs, optimizer, F.cross_entropy, data)

    assert_identical(ours, theirs)
    norms = [torch.cat([g.flatten() for g in each.values()]).norm().item() for each in gradients]
    assert values(sink.scalars["model/gradients/global_norm"]) == pytest.approx(norms)


@pytest.mark.parametrize("limit", [{"max_norm": 0.01}, {"max_value": 0.01}])
def test_sparse_gradients_are_clipped_as_dense_ones(limit):
    results = []
    for sparse in (True, False):
        torch.manual_seed(0)
        model = nn.Embedding(5, 3, sparse=sparse)
        trainer_with(model, sgd(model), GradientClipping(**limit)).run(
            [(y, y) for _, y in batches()]
        )
        results.append(model.state_dict())
    assert relative_error(*results) < 1e-6


def test_decay_with_adam_is_adamw_with_each_groups_rates(device):
    def groups(model, **second):
        return [{"params": model[0].parameters()}, {"params": model[2].parameters(), **second}]

    ours, theirs, data = mlp().to(device), mlp().to(device), batches(device=device)
    optimizer = torch.optim.Adam(groups(ours, lr=0.3), lr=0.01)
    trainer_with(ours, optimizer, WeightDecay([0.5, 0.1])).run(data)
    adamw = torch.optim.AdamW(groups(theirs, lr=0.3, weight_decay=0.1), lr=0.01, weight_decay=0.5)
    plain_loop(theirs, adamw, F.cross_entropy, data)
    assert_identical(ours, theirs)


def test_decay_takes_the_place_of_the_optimizers_own():
    ours, theirs = mlp(), mlp()
    optimizer = torch.optim.AdamW(ours.parameters(), lr=0.1, weight_decay=0.3)
    trainer_with(ours, optimizer, WeightDecay(0.5, biases=False)).run(batches())
    groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in theirs.parameters()]
    plain_loop(theirs, torch.optim.AdamW(groups, lr=0.1), F.cross_entropy, batches())
    assert_identical(ours, theirs)
    assert optimizer.param_groups[0]["weight_decay"] == 0.3


@pytest.mark.parametrize(
    ("options", "decayed"),
    [
        ({}, "0.weight 0.bias 1.weight 1.bias"),
        ({"biases": False}, "0.weight 1.weight"),
        ({"normalization": False}, "0.weight 0.bias"),
        ({"biases": False, "normalization": False}, "0.weight"),
    ],
)
def test_decay_can_leave_out_biases_and_normalisation(options, decayed):
    model = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Linear(3, 3).requires_grad_(False))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    trainer = trainer_with(
        model, sgd(model, lr=0.5), WeightDecay(0.5, **options), loss_fn=lambda p, y: 0 * p.sum()
    )
    trainer.run(batches((8,)))
    found = {name: p.unique().item() for name, p in model.named_parameters()}
    assert found == {name: 0.75 if name in decayed.split() else 1 for name in found}


class WithActivations(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(dtype=torch.float64)

    def forward(self, x):
        hidden = self.layers[:2](x)
        return self.layers[2](hidden), hidden


def test_a_penalty_is_weighted_with_the_loss_and_not_logged(sink):
    ours, theirs, data = WithActivations(), WithActivations(), batches((9, 2), torch.float64)
    penalty = Regularizer(lambda step: 2 * step.output[1].square().mean())
    handlers = penalty, GradientAccumulation(2), LossLogger(sink, every=1)
    raw = [F.cross_entropy(theirs(x)[0], y).item() for x, y in data]
    trainer_with(ours, sgd(ours), *handlers).run(data)

    def penalised(output, y):
        return F.cross_entropy(output[0], y) + 2 * output[1].square().mean()

    _, (expected,) = plain_loop(theirs, sgd(theirs), penalised, [joined(data)])
    assert relative_error(gradients_of(ours.named_parameters()), expected) < 1e-12
    assert values(sink.scalars["train/loss"]) == raw


def test_a_regularizer_says_when_the_step_has_no_output():
    model = mlp()
    stepper = Stepper(model, sgd(model))

    def step(engine, batch):
        with stepper.forward():
            loss = model(batch[0]).sum()
        stepper.backward(loss)

    trainer = Engine(step)
    stepper.attach(trainer)
    Regularizer(lambda step: step.output[1].sum()).attach(trainer)
    with pytest.raises(RuntimeError, match=r"set `step\.output"):
        trainer.run(batches())


@pytest.mark.parametrize(
    "precision",
    [
        None,
        {"dtype": torch.bfloat16},
        {"loss_scale": 64},
        {"loss_scale": 64, "master_weights": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("window", [1, 2])
def test_a_bad_batch_leaves_no_trace_in_weights_state_or_statistics(window, precision, device):
    def run(data):
        model = normalised().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        handlers = [SkipNonFinite(), GradientAccumulation(window), WeightDecay(0.1)]
        handlers += [MixedPrecision(**precision)] if precision else []
        trainer_with(model, optimizer, *handlers, device=device).run(data)
        return model, optimizer

    data = batches([8] * 6)
    assert_identical(run(with_nan(data, 2)), run(data[:2] + data[2 + window :]))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("scale", [None, 64])
def test_a_model_held_in_bf16_is_checked_and_unscaled(bad, scale, device):
    def run(data, *handlers):
        model = mlp(dtype=torch.bfloat16).to(device)
        factors = iter([1, bad, 1] if len(data) == 3 else [1, 1])
        model[0].bias.register_hook(lambda gradient: gradient * next(factors))
        trainer_with(model, sgd(model), *handlers, device=device).run(data)
        return model

    data = batches((8, 8, 8), torch.bfloat16)
    scaled = [MixedPrecision(loss_scale=scale)] if scale else []
    torch.testing.assert_close(
        run(data, SkipNonFinite(), *scaled).state_dict(),
        run(data[::2]).state_dict(),
        atol=0.005 if scale else 0,
        rtol=0,
    )


def test_an_infinite_gradient_under_a_finite_loss_is_skipped():
    model = mlp()
    model[0].bias.register_hook(lambda gradient: gradient / 0)
    trainer_with(model, sgd(model), SkipNonFinite()).run(batches())
    assert_identical(model, mlp())


@pytest.mark.parametrize("window", [1, 2, 3])
def test_a_bad_batch_reaches_neither_network_of_a_gan(window):
    generator, critic = (nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, n)) for n in (4, 1))
    trainer = create_gan_trainer(generator, critic, sgd(generator), sgd(critic), latent_dim=None)
    for handler in (SkipNonFinite(), GradientAccumulation(window, only="critic")):
        handler.attach(trainer)
    trainer.run([(x, x) for x, _ in with_nan(batches([8] * 8), 3)])
    states = [*generator.state_dict().values(), *critic.state_dict().values()]
    assert all(each.isfinite().all() for each in states)


@pytest.mark.parametrize(("size", "window"), [(torch.nan, 3), (1e20, 1)])
def test_statistics_stay_finite_in_a_discarded_window_and_under_finite_gradients(size, window):
    model, data = normalised(), batches()
    data[3] = data[3][0] * size, data[3][1]
    handlers = SkipNonFinite(), GradientAccumulation(window, drop_last=True)
    trainer_with(model, sgd(model), *handlers).run(data)
    assert model[1].running_var.isfinite().all()
    assert model[1].num_batches_tracked == 3


@pytest.mark.parametrize("holder", ["own", "embedding"])
def test_a_codebook_that_is_a_frozen_parameter_does_not_see_a_skipped_batch(holder):
    class Quantised(nn.Linear):
        def forward(self, x):
            self.codes.weight.data.lerp_(x.mean(0), 0.1)
            return super().forward(x - self.codes.weight)

    def trained(data, *handlers):
        torch.manual_seed(0)
        model = Quantised(4, 3)
        model.codes = (
            nn.Embedding(1, 4) if holder == "embedding" else type("Own", (nn.Module,), {})()
        )
        model.codes.weight = nn.Parameter(torch.ones(1, 4), requires_grad=False)
        trainer_with(model, sgd(model), *handlers).run(data)
        return model.state_dict()

    data = batches([8] * 4)
    assert_identical(trained(with_nan(data, 1), SkipNonFinite()), trained(data[:1] + data[2:]))


def test_a_non_finite_hidden_state_is_reset():
    model = Body()
    trainer = trainer_with(model, sgd(model), SkipNonFinite(patience=2), loss_fn=F.mse_loss)
    trainer.run(with_nan([(torch.rand(2, 1, 4, 4),) * 2] * 4, 1))
    assert model.norm.num_batches_tracked == 3


def test_the_run_stops_after_so_many_skips_in_a_row():
    model = mlp()
    trainer = trainer_with(model, sgd(model), SkipNonFinite(patience=3))
    with pytest.raises(RuntimeError, match=r"3 times in a row.*iteration 7.*learning rate"):
        trainer.run(with_nan(batches([8] * 9), 0, 1, 4, 5, 6))
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_loss_scale_that_is_finding_its_level_does_not_use_up_the_patience():
    model, precision = mlp(), MixedPrecision(init_scale=2**24)
    start = copy.deepcopy(model)
    trainer_with(model, sgd(model), precision, SkipNonFinite(patience=2)).run(batches([8] * 12))
    assert precision.scale <= 2**20
    assert not torch.equal(model[0].weight, start[0].weight)


def test_bad_arguments_are_refused():
    model = mlp()
    for build, message in [
        (GradientClipping, "max_norm=1.0"),
        (lambda: GradientClipping(-1), "positive"),
        (lambda: WeightDecay(-0.1), "zero or more"),
        (lambda: SkipNonFinite(patience=0), "patience=1"),
        (lambda: trainer_with(model, sgd(model), WeightDecay([1, 2])).run([0]), "2 rates.*1 par"),
        (
            lambda: trainer_with(model, sgd(model), WeightDecay(1), WeightDecay(2)),
            "already decides",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            build()


def test_a_skip_beside_a_lazy_layer_keeps_the_other_layers_statistics():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.LazyBatchNorm1d())
    model[0].running_mean.fill_(5)
    [(x, y)] = batches([8])
    trainer_with(model, sgd(model), SkipNonFinite()).run([(x * torch.nan, y)])
    assert model[0].running_mean.tolist() == [5] * 4
    assert model[2].running_var.tolist() == [1] * 3
