import numpy as np
import pytest
import torch
from ignite.engine import Events, create_supervised_trainer
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import ignite_tb_ext as tb
from tests.support import batches, joined, mlp


def sgd(model, **options):
    groups = [{"params": [each]} for each in list(model.parameters())[:3]]
    return torch.optim.SGD(groups, **{"lr": 1.0, "momentum": 0.9} | options)


def adam(model):
    return torch.optim.Adam([{"params": [each]} for each in list(model.parameters())[:3]])


def settings(optimizer):
    groups = optimizer.param_groups
    momentums = [group["betas"][0] if "betas" in group else group["momentum"] for group in groups]
    return [float(group["lr"]) for group in groups] + momentums


def torchs(steps, max_lr=0.1, make=sgd, **options):
    optimizer = make(mlp())
    scheduler, seen = OneCycleLR(optimizer, max_lr, total_steps=steps, **options), []
    for _ in range(steps):
        seen.append(pytest.approx(settings(optimizer), rel=1e-9))
        optimizer.step()
        scheduler.step()
    return seen


def ours(*handlers, data=None, make=sgd, **run):
    model = mlp()
    optimizer = make(model)
    trainer, seen = tb.create_trainer(model, optimizer, nn.CrossEntropyLoss()), []
    for handler in handlers:
        handler.attach(trainer)
    trainer.on(tb.StepEvents.UPDATE_STARTED)(lambda: seen.append(settings(optimizer)))
    trainer.run(batches([4] * 7) if data is None else data, **run)
    return seen


@pytest.mark.parametrize("make", [sgd, adam])
def test_agrees_with_torch(make):
    assert ours(tb.OneCycle(0.1), make=make, max_epochs=3) == torchs(21, make=make)


@pytest.mark.parametrize("pct_start", [0.0, 0.02, 0.5, 0.9])
def test_options_agree_with_torch(pct_start):
    options = {"div_factor": 10, "final_div_factor": 50, "pct_start": pct_start}
    expected = torchs(14, max_momentum=0.8, base_momentum=0.5, **options)
    assert ours(tb.OneCycle(0.1, (0.8, 0.5), 10, pct_start, 500), max_epochs=2) == expected


@pytest.mark.parametrize(("drop_last", "updates"), [(False, 12), (True, 8)])
def test_counts_updates_under_accumulation(drop_last, updates):
    accumulation = tb.GradientAccumulation(3, drop_last=drop_last)
    assert ours(tb.OneCycle(0.1), accumulation, max_epochs=4) == torchs(updates)


def test_weights_are_those_of_big_batches_with_torchs_scheduler():
    data, loss_fn = batches([4] * 6, torch.float64), nn.CrossEntropyLoss()
    model, expected = mlp(dtype=torch.float64), mlp(dtype=torch.float64)
    optimizer = torch.optim.Adam(expected.parameters())
    scheduler = OneCycleLR(optimizer, 0.1, total_steps=9)
    for start in [0, 2, 4] * 3:
        x, y = joined(data[start : start + 2])
        optimizer.zero_grad()
        loss_fn(expected(x), y).backward()
        optimizer.step()
        scheduler.step()
    trainer = tb.create_trainer(model, torch.optim.Adam(model.parameters()), loss_fn)
    tb.OneCycle(0.1).attach(trainer)
    tb.GradientAccumulation(2).attach(trainer)
    trainer.run(data, max_epochs=3)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("options", [{}, {"master_weights": True, "flat_master": True}])
def test_skipped_updates_use_their_steps_up(options):
    precision = tb.MixedPrecision(init_scale=2**22, **options)
    seen = ours(tb.OneCycle(0.1), precision, max_epochs=3)
    assert len(seen) < 21
    assert seen[-5:] == torchs(21)[-5:]


def test_max_iters_sets_the_length_also_of_data_that_has_none():
    assert ours(tb.OneCycle(0.1), tb.GradientAccumulation(2), max_iters=17) == torchs(10)
    assert ours(tb.OneCycle(0.1), data=iter(batches([4] * 20)), max_iters=12) == torchs(12)


def test_windows_of_changing_size_end_on_the_final_rate():
    accumulation = tb.GradientAccumulation(lambda engine: engine.state.epoch)
    assert ours(tb.OneCycle(0.1), accumulation, max_epochs=3)[-1] == torchs(21)[-1]


def test_spans_phases_of_different_lengths():
    phases = tb.Phases([tb.Phase(1.5, batches([4] * 4)), tb.Phase(2)])
    assert ours(tb.OneCycle(0.1), phases, tb.GradientAccumulation(2)) == torchs(2 + 1 + 4 + 4)


@pytest.mark.parametrize("max_lr", [[1e-3, 1e-2, 0.1], (1e-3, 0.1), slice(1e-3, 0.1)])
def test_a_rate_for_each_group(max_lr):
    assert ours(tb.OneCycle(max_lr)) == torchs(7, [1e-3, 1e-2, 0.1])


def test_joins_a_longer_cycle():
    cycle = tb.OneCycle(0.1, total_epochs=5, start_epoch=3)
    assert ours(cycle, max_epochs=2) == torchs(35)[14:28]
    assert ours(tb.OneCycle(0.1, total_epochs=5), max_iters=3) == torchs(35)[:3]


def test_works_on_ignites_trainer_and_keeps_a_tensor_rate():
    model, rate, seen = mlp(), torch.tensor(1.0), []
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
    tb.StepEventsAdapter(model, optimizer).attach(trainer)
    tb.OneCycle(0.1, momentums=None).attach(trainer)
    trainer.on(Events.ITERATION_COMPLETED)(lambda: seen.append(float(rate)))
    trainer.run(batches(), max_epochs=3)
    assert seen == pytest.approx([each.expected[0] for each in torchs(12)], rel=1e-6)
    assert optimizer.param_groups[0]["momentum"] == 0


def test_a_run_resumed_by_ignite_goes_on_along_the_cycle():
    model = mlp()
    optimizer, seen = sgd(model), []
    trainer = tb.create_trainer(model, optimizer, nn.CrossEntropyLoss())
    tb.OneCycle(0.1).attach(trainer)
    trainer.on(tb.StepEvents.UPDATE_STARTED)(lambda: seen.append(settings(optimizer)))
    trainer.load_state_dict({"iteration": 6, "epoch_length": 4, "max_epochs": 3})
    trainer.run(batches())
    assert seen == torchs(12)[6:]


@pytest.mark.parametrize(
    ("make", "run", "message"),
    [
        (lambda: tb.OneCycle([0.1, 0.2]), {}, "2 rates.*3 parameter groups"),
        (lambda: tb.OneCycle(0.1), {"data": iter(batches())}, "epoch_length="),
        (lambda: tb.OneCycle(0.1, total_epochs=2), {"max_epochs": 3}, "total_epochs"),
        (lambda: tb.OneCycle(0.1, pct_start=30), {}, "share"),
        (lambda: tb.OneCycle(0.1, momentums=0.9), {}, "two numbers"),
        (lambda: tb.OneCycle(-1), {}, "positive"),
    ],
)
def test_a_wrong_set_up_names_the_fix(make, run, message):
    with pytest.raises(ValueError, match=message):
        ours(make(), **run)


def test_an_array_has_a_rate_for_each_group():
    peaks = np.array([0.1, 0.5, 0.2])
    assert ours(tb.OneCycle(peaks)) == torchs(7, peaks.tolist())


def test_a_slice_needs_both_ends():
    with pytest.raises(ValueError, match="Pass both"):
        tb.OneCycle(slice(0.1))


def test_an_rmsprop_that_has_trained_without_momentum_starts_it_from_zero():
    def trained(add_buffers):
        torch.manual_seed(0)
        model, data = mlp(), batches([4] * 7)
        optimizer = torch.optim.RMSprop(model.parameters())
        trainer = tb.create_trainer(model, optimizer, nn.CrossEntropyLoss())
        trainer.run(data)
        for weight in model.parameters() if add_buffers else ():
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        tb.OneCycle(0.01).attach(trainer)
        trainer.run(data)
        return model.state_dict()

    torch.testing.assert_close(trained(False), trained(True), rtol=0, atol=0)


def test_groups_that_share_a_tensor_rate_each_get_their_own():
    model = torch.nn.Linear(4, 3)
    groups = [{"params": [model.weight]}, {"params": [model.bias]}]
    optimizer = torch.optim.SGD(groups, lr=torch.tensor(0.1))
    trainer = tb.create_trainer(model, optimizer, torch.nn.functional.cross_entropy)
    tb.OneCycle([0.01, 1.0], final_div=10).attach(trainer)
    trainer.run(batches())
    assert [float(g["lr"]) for g in optimizer.param_groups] == pytest.approx([0.001, 0.1])


def test_a_stream_whose_length_shows_at_its_end_has_one_cycle():
    class Stream:
        def __iter__(self):
            return iter(batches([4] * 7))

    assert ours(tb.OneCycle(0.1), data=Stream(), max_iters=20) == torchs(20)


def test_the_config_of_a_resumed_run_is_that_of_its_first_start(tmp_path, sink):
    for stop in (3, 5):
        model = mlp()
        trainer = tb.create_trainer(model, adam(model), nn.CrossEntropyLoss())
        for handler in (tb.OneCycle(0.1), tb.RunConfig(sink), tb.AutoResume(tmp_path)):
            handler.attach(trainer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), trainer.terminate)
        trainer.run(batches(), 2)
    first, second = (config["networks"] for _, config in sink.configs["config"])
    assert first == second
