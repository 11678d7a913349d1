"""What the sweep measures. `test_rehearsal.py` holds it to leaving no trace."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from ignite.engine import Engine, create_supervised_trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext.analysis import LRCurve, lr_find
from tests.support import Log, batches, joined, mlp

LOSS = nn.CrossEntropyLoss()


def plain_sweep(model, data, rates, before_update=lambda model, rate: None):
    model = copy.deepcopy(model)
    optimizer, losses = SGD(model.parameters(), momentum=0.9), []
    for rate, (x, y) in zip(rates, itertools.cycle(data)):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = LOSS(model(x), y)
        loss.backward()
        before_update(model, rate)
        optimizer.step()
        losses.append(loss.item())
    return losses


def trainer_for(model, *handlers, loss_fn=LOSS):
    trainer = tb.create_trainer(model, SGD(model.parameters(), 0.1, momentum=0.9), loss_fn)
    for handler in handlers:
        handler.attach(trainer)
    return trainer


def scripted(losses):
    """A trainer whose loss is whatever its batch says."""
    model = nn.Linear(1, 1)
    trainer = trainer_for(model, loss_fn=lambda output, loss: 0 * output.sum() + loss.sum())
    return trainer, [(torch.zeros(1, 1), torch.tensor([float(loss)])) for loss in losses]


def test_matches_a_plain_loop_over_cycled_data(device):
    model, data = mlp().to(device), batches(device=device)
    curve = lr_find(trainer_for(model), data, 1e-4, 1, 21)

    np.testing.assert_allclose(curve.lrs, np.geomspace(1e-4, 1, 21), rtol=1e-12)
    assert curve.raw_losses == pytest.approx(plain_sweep(model, data, curve.lrs), rel=1e-6)
    smoothed = [
        np.average(curve.raw_losses[: n + 1], weights=0.98 ** np.arange(n, -1, -1))
        for n in range(21)
    ]
    assert curve.losses == pytest.approx(smoothed)


def test_a_step_is_one_update_of_a_full_window():
    model, data = mlp(), batches((8, 2, 5, 8, 3))
    curve = lr_find(trainer_for(model, tb.GradientAccumulation(2)), data, 1e-2, 1, 10)
    twice = data * 2
    big = [joined(twice[at : at + 2]) for at in range(0, 10, 2)]
    assert curve.raw_losses == pytest.approx(plain_sweep(model, big, curve.lrs), rel=1e-4)


def test_a_summed_loss_is_summed_over_the_window():
    model, data, loss_fn = mlp(), batches((8, 2)), nn.CrossEntropyLoss(reduction="sum")
    curve = lr_find(trainer_for(model, tb.GradientAccumulation(2), loss_fn=loss_fn), data, steps=2)
    x, y = joined(data)
    assert curve.raw_losses[0] == pytest.approx(loss_fn(model(x), y).item())


def test_clipping_and_decay_take_part_and_a_schedule_does_not():
    def clip_and_decay(model, rate):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for parameter in model.parameters():
            parameter.data.mul_(1 - rate * 0.2)

    model, data = mlp(), batches()
    trainer = trainer_for(model, tb.GradientClipping(0.1), tb.WeightDecay(0.2), tb.OneCycle(0.5))
    curve = lr_find(trainer, data, 1e-2, 1, 12)
    expected = plain_sweep(model, data, curve.lrs, clip_and_decay)
    assert curve.raw_losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("master_weights", [False, True])
def test_an_overflow_is_tried_again_at_the_same_rate(master_weights):
    model, data, types = mlp(), batches((8,)), []
    model[0].register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    expected = plain_sweep(mlp(), data, np.geomspace(1e-2, 1, 8))
    precision = tb.MixedPrecision(init_scale=2**24, master_weights=master_weights)
    curve = lr_find(trainer_for(model, precision), data, 1e-2, 1, 8)

    assert set(types) == {torch.float16}
    assert len(types) > 8
    assert curve.raw_losses == pytest.approx(expected, rel=2e-2)


@pytest.mark.parametrize("through", ["adapter", "monitor"])
def test_works_on_ignites_own_trainer(through, sink):
    model, data = mlp(), batches()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    trainer = create_supervised_trainer(model, optimizer, LOSS)
    if through == "adapter":
        tb.StepEventsAdapter(model, optimizer).attach(trainer)
    else:
        tb.Monitor(sink, model, optimizer, loss_every=1).attach(trainer)
    curve = lr_find(trainer, data, 1e-3, 1, 10)

    assert curve.raw_losses == pytest.approx(plain_sweep(model, data, curve.lrs))
    assert sink.records == []


def test_an_unchanged_steps_loss_is_found_or_picked_from_the_output():
    model, data = mlp(), batches()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    trainer = create_supervised_trainer(
        model, optimizer, LOSS, output_transform=lambda x, y, prediction, loss: (prediction, loss)
    )
    found = lr_find(trainer, data, 1e-3, 1, 5)
    assert tb.Run(trainer).handlers(tb.Handler) == ()
    curve = lr_find(trainer, data, 1e-3, 1, 5, output_transform=lambda output: output[1])
    assert found.raw_losses == curve.raw_losses
    assert curve.raw_losses == pytest.approx(plain_sweep(model, data, curve.lrs))


def test_each_group_has_its_own_range():
    model, seen = mlp(), Log()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    optimizer = Adam(groups, 0.1)
    optimizer.register_step_pre_hook(
        lambda *_: seen.append([float(group["lr"]) for group in optimizer.param_groups])
    )
    trainer = tb.create_trainer(model, optimizer, LOSS)
    curve = lr_find(trainer, batches(), [1e-6, 1e-4], [1e-3, 1e-1], 4)

    expected = np.geomspace([1e-6, 1e-4], [1e-3, 1e-1], 4)
    np.testing.assert_allclose(seen, expected, rtol=1e-6)
    np.testing.assert_allclose(curve.group_lrs, expected)
    np.testing.assert_allclose(curve.lrs, expected[:, 1])


def test_groups_that_share_one_tensor_as_their_rate_can_differ():
    model, seen = mlp(), Log()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    optimizer = Adam(groups, torch.tensor(0.5))
    optimizer.register_step_pre_hook(
        lambda *_: seen.append([float(group["lr"]) for group in optimizer.param_groups])
    )
    lr_find(tb.create_trainer(model, optimizer, LOSS), batches(), [1e-6, 1e-4], 0.1, 2)
    assert seen[0] == pytest.approx([1e-6, 1e-4])
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.5, 0.5]


def test_of_a_gan_one_network_is_swept():
    networks = nn.Linear(2, 4), nn.Linear(4, 1)
    optimizers = [Adam(network.parameters(), 0.01) for network in networks]
    seen = {optimizer: Log() for optimizer in optimizers}
    for optimizer in optimizers:
        optimizer.register_step_pre_hook(lambda o, *_: seen[o].append(o.param_groups[0]["lr"]))
    trainer = tb.create_gan_trainer(*networks, *optimizers, latent_dim=2, critic_steps=2)
    with pytest.raises(ValueError, match="only= with one of 'critic', 'generator'"):
        lr_find(trainer, batches())
    curve = lr_find(trainer, batches(), 1e-5, 1e-2, 4, only="generator")

    assert seen[optimizers[0]] == curve.lrs == pytest.approx([1e-5, 1e-4, 1e-3, 1e-2])
    assert seen[optimizers[1]] == [0.01] * 8


@pytest.mark.parametrize(
    ("losses", "length"),
    [
        ([1, 6.9] + [1] * 4, 6),  # smoothed: 3.98
        ([1, 7.0] + [1] * 4, 2),  # smoothed: 4.03
        ([1, 1, math.nan, 1, 1, 1], 3),
        ([1, 1, math.inf, 1, 1, 1], 3),
        ([-1, -2, -3, -2, -1, -2], 6),
        ([-1, -2, -3, 50, -1, -2], 4),
    ],
)
def test_stops_at_four_times_the_best_or_a_loss_that_is_not_finite(losses, length):
    trainer, data = scripted(losses)
    curve = lr_find(trainer, data, steps=6)
    assert len(curve.lrs) == len(curve.losses) == length
    assert len(lr_find(trainer, data, steps=6, stop_on_divergence=False).lrs) == 6


def test_skip_non_finite_does_not_lose_patience_with_a_sweep():
    skip, data = (
        tb.SkipNonFinite(patience=2),
        [(torch.full((2, 4), math.nan), torch.tensor([0, 1]))],
    )
    curve = lr_find(trainer_for(mlp(), skip), data, steps=5, stop_on_divergence=False)
    assert len(curve.losses) == 5
    assert skip.patience == 2
    with pytest.raises(ValueError, match="not finite at the first update"):
        _ = curve.suggestion


def test_a_batch_with_nothing_to_count_is_no_point_on_the_curve():
    data = batches((8, 8))
    data[1][1].fill_(-100)
    curve = lr_find(trainer_for(mlp()), data, 1e-5, 1e-3, 4)
    assert curve.raw_losses == pytest.approx([curve.raw_losses[0]] * 4, rel=1e-2)


def test_a_short_generator_is_cycled():
    trainer, data = trainer_for(mlp()), batches()
    assert lr_find(trainer, iter(data), steps=10) == lr_find(trainer, data, steps=10)


def test_hidden_state_is_reset_for_each_pass():
    model, events = mlp(), Log()
    model.reset = lambda: events.append("reset")
    model.register_forward_hook(lambda *_: events.append("batch"))
    lr_find(trainer_for(model, tb.ResetState()), batches((8, 8)), steps=3)
    assert events == ["reset", "batch", "batch", "reset", "batch"]


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_training_at_the_suggestion_learns_the_digits(kind):
    x, y = (torch.tensor(each) for each in load_digits(return_X_y=True))
    x = x.float() / 16
    loader = DataLoader(TensorDataset(x, y), 64, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = kind(model.parameters(), lr=1e-9)
    trainer = tb.create_trainer(model, optimizer, LOSS)
    optimizer.param_groups[0]["lr"] = lr_find(trainer, loader).suggestion
    trainer.run(loader, max_epochs=6)
    assert (model(x).argmax(1) == y).float().mean() > 0.9


def test_a_flat_curve_warns_that_its_suggestion_is_a_guess():
    noise = (1 + 0.1 * np.random.randn(100)).tolist()
    curve = LRCurve([[rate] for rate in np.geomspace(1e-7, 10, 100)], noise, noise)
    with pytest.warns(UserWarning, match="guess"):
        assert 1e-7 <= curve.suggestion <= 1


def test_the_plot_has_the_curve_and_the_suggestion():
    curve = lr_find(trainer_for(mlp()), batches((8,)))
    (axes,) = curve.plot().axes
    assert axes.get_xscale() == "log"
    assert list(axes.lines[0].get_ydata()) == curve.losses
    assert axes.lines[-1].get_xdata()[0] == curve.suggestion == curve.group_suggestions[0]


def test_a_step_function_that_never_updates_is_reported():
    model = mlp()
    trainer = Engine(lambda engine, batch: 1.0)
    tb.StepEventsAdapter(model, SGD(model.parameters())).attach(trainer)
    with pytest.raises(RuntimeError, match="made no update"):
        lr_find(trainer, batches())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"trainer": mlp()}, TypeError, "create_trainer"),
        ({"trainer": Engine(lambda engine, batch: 0)}, RuntimeError, "StepEventsAdapter"),
        ({"trainer": trainer_for(nn.LazyLinear(3))}, RuntimeError, "lazy"),
        ({"data": []}, ValueError, "no batches"),
        ({"data": None}, TypeError, "DataLoader"),
        ({"steps": 1}, ValueError, "steps=2"),
        ({"start_lr": 0}, ValueError, "start_lr must be"),
        ({"start_lr": 20}, ValueError, "below end_lr"),
        ({"end_lr": [1, 2]}, ValueError, "2 rates.*1 parameter groups"),
        ({"only": "critic"}, ValueError, "one of 'model'"),
        ({"extra": {"count": 3}}, TypeError, "state_dict"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        lr_find(**{"trainer": trainer_for(mlp()), "data": batches(), **options})


def test_the_groups_rates_may_be_an_array():
    curve = lr_find(trainer_for(mlp()), batches([4]), np.array([1e-3]), np.array([0.1]), steps=3)
    assert curve.lrs == pytest.approx([1e-3, 1e-2, 0.1])


def test_keep_ratios_scales_every_group_by_one_factor():
    def sweep(*ends, **options):
        model = mlp()
        groups = [{"params": model[at].parameters(), "lr": lr} for at, lr in ((0, 0.02), (2, 0.2))]
        trainer = tb.create_trainer(model, torch.optim.SGD(groups), nn.CrossEntropyLoss())
        return tb.lr_find(trainer, batches(), *ends, steps=20, **options)

    kept, by_hand = sweep(1e-4, 1, keep_ratios=True), sweep([1e-5, 1e-4], [0.1, 1])
    torch.testing.assert_close(kept.group_lrs, by_hand.group_lrs)
    assert kept.raw_losses == pytest.approx(by_hand.raw_losses)
    with pytest.raises(ValueError, match="single numbers"):
        sweep([1e-5, 1e-4], 1, keep_ratios=True)
