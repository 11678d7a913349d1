"""Each rule's near misses. That they catch real faults is the benchmark's part."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn

from ignite_tb_ext import (
    CriticDominatesRule,
    DataStarvedRule,
    Doctor,
    ModeCollapseRule,
    OverfittingRule,
    Signals,
    StepEvents,
    StepEventsAdapter,
    Stepper,
    create_trainer,
)
from ignite_tb_ext.doctor.measurements import _variety
from ignite_tb_ext.doctor.memory import Memory
from ignite_tb_ext.doctor.rules import SYMPTOMS
from ignite_tb_ext.doctor.series import LossCurve, NetworkSignals
from tests.doctor.support import QUIET, examined, learnable, network, said, trainer_for

pytestmark = QUIET

FALLING = 2 * np.exp(-np.arange(200) / 40) + 0.2


def codes_for(losses, batch=32):
    values, labelled = iter(losses), (torch.empty(batch), torch.zeros(batch).long())
    trainer = Engine(lambda engine, batch: float(next(values)))
    return [each.code for each in examined(trainer, [labelled] * len(losses)).findings]


@pytest.mark.parametrize("offset", [0, -10])
def test_a_rise_must_last_to_be_divergence(offset):
    def with_a_hill(length):
        slope = np.linspace(0.2, 9, 60)
        return offset + np.concatenate([FALLING, slope, np.full(length, 9), FALLING[100:]])

    assert codes_for(with_a_hill(100)) == ["diverging"]
    assert codes_for(with_a_hill(10)) == []


def test_a_blow_up_is_divergence_unless_learning_follows():
    start = [2.3, 40, 900, 70, 5]
    assert codes_for([*start, *np.random.default_rng(0).normal(2.35, 0.05, 150)]) == ["diverging"]
    assert codes_for([*start, *FALLING]) == []


@pytest.mark.parametrize(
    ("start", "level", "expected"),
    [
        ([2.31, 2.3, 15], 2.42, ["diverging"]),
        ([2.31, 2.3, 2.28], 2.7, ["diverging"]),
        ([2.31, 2.3, 15], 2.2, []),
        ([2.31, 2.7, 2.8], 2.7, []),
        ([2.31, *[2.42, 2.3, 2.5] * 30, 15], 2.42, ["loss_spike"]),
    ],
    ids=["one blow-up", "stays above", "recovers", "lucky first batch", "a bad batch later"],
)
def test_a_loss_that_settles_above_its_start(start, level, expected):
    assert codes_for([*start, *np.random.default_rng(0).normal(level, 0.1, 200)]) == expected


def test_noise_with_a_heavy_tail_is_neither_spike_nor_divergence():
    for seed in range(10):
        losses = np.random.default_rng(seed).lognormal(-3, 1.5, (500, 4)).clip(max=15).mean(1)
        assert codes_for(losses, batch=4) == []


def test_one_hard_sample_is_a_spike_only_where_it_cannot_be_one_sample():
    losses = np.concatenate([FALLING, [5], FALLING[-30:]])
    assert codes_for(losses, batch=64) == ["loss_spike"]
    assert codes_for(losses, batch=2) == []


@pytest.mark.parametrize(("other", "expected"), [("discriminator", []), ("encoder", ["diverging"])])
def test_a_gans_losses_may_rise(other, expected):
    trainer = Engine(lambda engine, loss: {"generator_loss": loss, f"{other}_loss": 0.5})
    doctor = examined(trainer, np.linspace(0.7, 9, 200).tolist())
    assert [each.code for each in doctor.findings] == expected


@pytest.mark.parametrize(("restarts", "expected"), [(True, []), (False, ["loss_spike"])])
def test_the_jump_after_a_warm_restart_is_no_spike(restarts, expected):
    def loss_fn(logits, y):
        return F.cross_entropy(logits, y) + 9 * (trainer.state.iteration == 154)

    trainer = trainer_for(network(), loss_fn=loss_fn)

    @trainer.on(StepEvents.STEP_STARTED)
    def anneal(engine):
        done = (engine.state.iteration - 1) % (150 if restarts else 999)
        engine.state.step.optimizers[0].param_groups[0]["lr"] = 0.1 * 0.98**done

    assert [code for code, _ in said(examined(trainer, learnable(200)))] == expected


def test_a_blip_near_zero_is_no_spike():
    assert codes_for(np.concatenate([FALLING - 0.2, np.full(100, 1e-5), [0.05, 1e-5]])) == []


@pytest.mark.parametrize(
    ("factor", "expected"),
    [
        (lambda step: 1e-5, [("tiny_updates", "model")]),
        (lambda step: 1e-7 * (step + 1), [("not_learning", "model")]),
        (lambda step: 1 if step < 100 else 1e-5, []),
    ],
    ids=["low", "warm-up", "annealed"],
)
def test_a_schedule_excuses_tiny_updates(factor, expected):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    trainer = create_trainer(model, optimizer, F.cross_entropy)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    assert said(examined(trainer, learnable(1) * 300)) == expected


def test_a_dead_model_is_not_told_to_raise_its_learning_rate():
    model = network()
    model.body.bias.data.fill_(-100)
    assert said(examined(trainer_for(model), learnable(1) * 250)) == [("dead_units", "act")]


@pytest.mark.parametrize(("positives", "expected"), [(8, [("saturated_units", "1")]), (0, [])])
def test_a_last_sigmoid_that_falls_to_one_end_at_once(positives, expected):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    batch = 1 + torch.rand(32, 4), (torch.arange(32) < positives).float()[:, None]
    nn.init.constant_(model[0].weight, 0.15)
    trainer = trainer_for(model, lr=7, loss_fn=F.mse_loss)
    assert said(examined(trainer, [batch] * 250)) == expected


def test_fine_tuning_a_trained_model_may_take_tiny_steps():
    model = network()
    trainer_for(model, lr=0.5).run(learnable(150))
    assert said(examined(trainer_for(model, lr=1e-5), learnable(1) * 200)) == []


def test_a_gradient_that_is_always_zero_is_none():
    assert said(examined(trainer_for(network(torch.sign)), learnable(150))) == [
        ("no_gradient", "body")
    ]
    model = network()
    nn.init.zeros_(model.head.weight)  # the body's gradient is zero at first only
    assert said(examined(trainer_for(model), learnable(150), every=1)) == []


@pytest.mark.parametrize(("kind", "expected"), [("SGD", ["vanishing_gradients"]), ("Adam", [])])
def test_small_gradients_are_fine_if_the_layer_learns(kind, expected):
    model = network(lambda x: 1e-4 * x + x.detach())
    optimizer = getattr(torch.optim, kind)(model.parameters(), 0.01)
    doctor = examined(create_trainer(model, optimizer, F.cross_entropy), learnable(200))
    assert said(doctor) == [(code, "body") for code in expected]


def test_a_confident_last_sigmoid_is_not_saturation():
    def run(*tail):
        model = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid(), *tail)
        model[0].weight.data = 100 * torch.eye(3, 4)
        return said(examined(trainer_for(model), learnable(100), ignore="activation_before_loss"))

    assert run() == []
    assert run(nn.Linear(3, 3)) == [("saturated_units", "1")]


def test_frozen_and_rarely_used_parameters_are_fine():
    model = network()
    model.body.requires_grad_(False)
    model.rare, model.never = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    trainer = trainer_for(model)
    model.middle.function = lambda x: x + model.rare if trainer.state.iteration == 31 else x
    assert said(examined(trainer, learnable(150))) == [("no_gradient", "never")]


def test_an_unknown_optimizer_and_a_stale_gradient_make_no_strays():
    model = network()
    model.stale = nn.Parameter(torch.ones(2))
    model.stale.grad = torch.ones(2)
    known, unknown = (torch.optim.SGD(part.parameters(), 0.1) for part in (model.head, model.body))
    stepper = Stepper(model, known)

    def step(engine, batch):
        unknown.zero_grad()
        with stepper.forward():
            loss = F.cross_entropy(model(batch[0]), batch[1])
        stepper.backward(loss)
        unknown.step()

    trainer = Engine(step)
    stepper.attach(trainer)
    assert examined(trainer, learnable(100)).findings == []


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scalers_skips_are_seen_through_the_adapter(fused):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=0.99)

    def step(engine, batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    trainer = Engine(step)
    StepEventsAdapter(model, optimizer, scaler=scaler).attach(trainer)
    assert said(examined(trainer, learnable(100))) == [("scale_collapse", "model")]


@pytest.mark.parametrize(
    ("milliseconds", "starved"),
    [
        ([(20, 5, 5)], True),
        ([(80, 5, 5), *[(0, 5, 5)] * 3], True),
        ([(20, 8, 2)], True),
        ([(20, 50, 50)], False),
        ([(1.5, 0.4, 0.4)], False),
        ([(100, 0.4, 0.4), (100, 0.4, 0.4), (1, 90, 0.4), *[(1, 0.4, 0.4)] * 7], False),
        ([(5000, 5, 5), *[(0, 5, 5)] * 99], False),
    ],
    ids=["slow", "workers", "slow and busy", "long step", "tiny", "tiny and busy", "one stall"],
)
def test_waiting_for_data(milliseconds, starved):
    timings = [tuple(each / 1000 for each in row) for row in milliseconds * 100][:100]
    signals = Signals(iteration=100, timings=timings)
    signals.memory = Memory()
    assert bool(list(DataStarvedRule().examine(signals))) == starved
    assert signals.memory.troubled == 100 * starved


@pytest.mark.parametrize(
    ("validation", "training", "overfits"),
    [
        ([1, 0.5, 0.6, 0.7, 0.8], [1, 0.5, 0.4, 0.3, 0.2], True),
        ([1, 0.5, 0.6, 0.7, 0.8], [1, 0.5, 0.6, 0.7, 0.8], False),
        ([1, 0.5, 0.5, 0.9, 0.5], [1, 0.5, 0.4, 0.3, 0.2], False),
        ([1, 0.01, 0.02, 0.03, 0.04], [1, 0.01, 1e-3, 1e-4, 1e-5], False),
    ],
    ids=["overfitting", "both rise", "one bad evaluation", "near zero"],
)
def test_overfitting(validation, training, overfits):
    signals = Signals(validation={1: list(zip(range(5), validation, training, strict=True))})
    assert bool(list(OverfittingRule().examine(signals))) == overfits


def test_a_few_modes_far_apart_are_no_variety():
    real = torch.randn(64, 20)
    assert _variety(torch.randn(64, 20), real) == pytest.approx(1, abs=0.1)
    assert _variety(3 * real[:4].repeat(16, 1), real) < 0.01


@pytest.mark.parametrize(("end", "collapsed"), [(0.01, True), (0.045, False)])
def test_a_young_generator_whose_variety_grows_is_left_alone(end, collapsed):
    variety = list(zip(range(25, 250, 25), np.linspace(0.015, end, 9), strict=True))
    signals = Signals(networks={"generator": NetworkSignals("generator", variety=variety)})
    assert bool(list(ModeCollapseRule().examine(signals))) == collapsed


@pytest.mark.parametrize("kind", SYMPTOMS)
def test_every_threshold_is_checked(kind):
    assert vars(kind())
    for name in vars(kind()):
        with pytest.raises(ValueError, match=name):
            kind(**{name: -1})


@pytest.mark.parametrize("name", ["critic", "discriminator"])
def test_a_critic_that_has_won_is_found_under_either_name(name):
    signals = Signals(losses={f"{name}_loss": LossCurve(values=[0.001] * 150)})
    assert [finding.where for finding in CriticDominatesRule().examine(signals)] == [name]


def test_a_rule_may_have_an_attribute_named_function():
    rule = DataStarvedRule()
    rule.function = nn.MSELoss()
    assert Doctor(rules=[rule]).rules == [rule]
