import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_evaluator
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, joined, plain_loop, steps

TRAIN, VALID = batches((8, 8, 8, 5)), batches((8, 3), seed=2)


class Run:
    def __init__(self, make_evaluator=tb.create_evaluator, wrap=lambda model: model):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.3)
        self.trainer = tb.create_trainer(wrap(self.model), self.optimizer, F.cross_entropy)
        metrics = {"loss": Loss(F.cross_entropy), "error": 1 - Accuracy()}
        self.evaluator = make_evaluator(wrap(self.model), metrics)

    def attach(self, *handlers):
        for handler in handlers:
            handler.attach(self.trainer)
        return handlers[0]


def torchs(start, epochs):
    run = Run()
    averaged = AveragedModel(run.model)
    for epoch in range(1, epochs + 1):
        plain_loop(run.model, run.optimizer, F.cross_entropy, TRAIN)
        if epoch >= start:
            averaged.update_parameters(run.model)
    update_bn(TRAIN, averaged)
    return averaged.module.eval()


def loss_of(model):
    x, y = joined(VALID)
    return F.cross_entropy(model(x), y).item()


@pytest.mark.parametrize("make", [tb.create_evaluator, create_supervised_evaluator])
def test_model_and_metrics_are_those_of_torchs_averaged_model(make):
    run, expected = Run(make), torchs(2, 4)
    averaging = run.attach(tb.WeightAveraging(2, run.evaluator, VALID))
    early = averaging.model
    run.trainer.run(TRAIN, max_epochs=4)

    assert averaging.model is early
    torch.testing.assert_close(early.state_dict(), expected.state_dict())
    assert list(run.evaluator.state.metrics) == ["swa_loss", "swa_error"]
    assert run.evaluator.state.metrics["swa_loss"] == pytest.approx(loss_of(expected))
    assert loss_of(early) == pytest.approx(loss_of(expected))


def test_refits_without_an_evaluator_and_after_an_early_stop():
    run = Run()
    averaging = run.attach(tb.WeightAveraging(2, every_epochs=10))
    run.trainer.on(Events.EPOCH_COMPLETED(once=3))(lambda engine: engine.terminate())
    run.trainer.run(TRAIN, max_epochs=9)
    torch.testing.assert_close(averaging.model.state_dict(), torchs(2, 3).state_dict())


def test_refit_reaches_into_a_compiled_model():
    run = Run(wrap=lambda model: torch.compile(model, backend="eager"))
    averaging = run.attach(tb.WeightAveraging(2, run.evaluator), tb.Validate(run.evaluator, VALID))
    run.trainer.run(TRAIN, max_epochs=3)
    torch.testing.assert_close(averaging.model.state_dict(), torchs(2, 3).state_dict())


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("validate_every", [1, 3])
def test_each_result_is_reported_once_beside_the_ordinary_ones(order, validate_every, sink):
    run, table, fired = Run(), tb.EpochTable(file=io.StringIO()), []
    averaging = tb.WeightAveraging(2, run.evaluator, every_epochs=2)
    handlers = [averaging, tb.Validate(run.evaluator, VALID, every_epochs=validate_every), table]
    run.attach(*(handlers[index] for index in order))
    tb.MetricsLogger(sink).attach(run.evaluator)
    run.evaluator.on(Events.COMPLETED)(lambda: fired.append(run.trainer.state.epoch))
    run.trainer.run(TRAIN, max_epochs=5)

    assert fired == list(range(validate_every, 6, validate_every))
    assert steps(sink.scalars["valid/loss"]) == [4 * epoch for epoch in fired]
    expected = {epoch: pytest.approx(loss_of(torchs(2, epoch))) for epoch in (2, 4, 5)}
    assert sink.scalars["valid/swa_loss"] == [(4 * epoch, loss) for epoch, loss in expected.items()]
    assert {r["epoch"]: r["swa_loss"] for r in table.history if "swa_loss" in r} == expected


@pytest.mark.parametrize("flat", [False, True])
def test_averages_the_master_weights_after_the_last_window_and_leaves_them_alone(flat):
    def trained(*handlers):
        run, snapshots = Run(), []
        precision = tb.MixedPrecision(init_scale=64, master_weights=True, flat_master=flat)
        run.attach(precision, tb.GradientAccumulation(3), *(make(run) for make in handlers))
        run.trainer.on(Events.EPOCH_COMPLETED)(
            lambda: snapshots.append(precision.state_dict()["masters"]["model"])
        )
        run.trainer.run(TRAIN, max_epochs=3)
        return run, snapshots

    made = []
    run, snapshots = trained(
        lambda run: made.append(tb.WeightAveraging(1, run.evaluator, VALID)) or made[0]
    )
    alone, expected = trained()
    assert_identical([snapshots, run.model], [expected, alone.model])
    model = made[0].model
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight, torch.stack([each[name] for each in expected]).mean(0))
    assert not any(each._forward_pre_hooks or each._forward_hooks for each in model.modules())
    assert run.evaluator.state.metrics["swa_loss"] == pytest.approx(loss_of(model), abs=2e-3)
    made[0].copy_to_model()
    assert loss_of(run.model.eval()) == pytest.approx(loss_of(model), abs=2e-3)


def test_frozen_batch_norm_keeps_its_statistics():
    run = Run()
    run.model[1].requires_grad_(False).running_mean.fill_(0.5)
    averaging = run.attach(tb.WeightAveraging(1), tb.FreezeLayers())
    run.trainer.run(TRAIN, max_epochs=2)
    assert averaging.model[1].running_mean.tolist() == [0.5] * 8


def test_state_carries_the_average_into_a_new_run():
    first, file = Run(), io.BytesIO()
    averaging = first.attach(tb.WeightAveraging(2))
    first.trainer.run(TRAIN, max_epochs=3)
    torch.save(averaging.state_dict(), file)
    second = Run()
    second.model.load_state_dict(copy.deepcopy(first.model.state_dict()))
    resumed = second.attach(tb.WeightAveraging(2))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.trainer.load_state_dict(first.trainer.state_dict() | {"max_epochs": 5})
    second.trainer.run(TRAIN)
    torch.testing.assert_close(resumed.model.state_dict(), torchs(2, 5).state_dict())


def test_a_second_run_on_other_weights_starts_a_new_average():
    run = Run()
    averaging = run.attach(tb.WeightAveraging(2))
    run.trainer.run(TRAIN, max_epochs=2)
    nn.init.zeros_(next(run.model.parameters()))
    run.trainer.run(TRAIN, max_epochs=2)
    assert_identical(list(averaging.model.parameters()), list(run.model.parameters()))


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (lambda run: tb.WeightAveraging(1, run.evaluator), TRAIN, "Pass data="),
        (lambda run: tb.WeightAveraging(1, Run().evaluator, VALID), TRAIN, "another model"),
        (lambda run: tb.WeightAveraging(1), iter(TRAIN), "refit_data="),
    ],
)
def test_a_wrong_set_up_is_refused_before_training(make, data, message):
    run = Run()
    run.attach(make(run))
    with pytest.raises(ValueError, match=message):
        run.trainer.run(data)
    assert run.trainer.state.iteration == 0


def test_a_start_beyond_the_last_epoch_warns_before_training():
    run = Run()
    run.attach(tb.WeightAveraging(3))
    with pytest.warns(UserWarning, match="will end with nothing averaged"):
        run.trainer.run(TRAIN, max_epochs=2)


def test_the_model_warns_if_the_run_stopped_before_the_start():
    run = Run()
    averaging = run.attach(tb.WeightAveraging(3))
    run.trainer.on(Events.EPOCH_COMPLETED)(lambda: run.trainer.terminate())
    run.trainer.run(TRAIN, max_epochs=5)
    with pytest.warns(UserWarning, match="has ended with nothing averaged"):
        _ = averaging.model


def test_after_an_early_stop_the_table_shows_the_average():
    run, file = Run(), io.StringIO()
    table = run.attach(tb.EpochTable(file=file), tb.Validate(run.evaluator, VALID))
    run.attach(tb.WeightAveraging(2, run.evaluator, every_epochs=9))
    run.trainer.on(Events.EPOCH_COMPLETED(once=3))(lambda: run.trainer.terminate())
    run.trainer.run(TRAIN, max_epochs=9)

    assert [row["epoch"] for row in table.history] == [1, 2, 3]
    assert table.history[-1]["swa_loss"] == pytest.approx(loss_of(torchs(2, 3)))
    header, row = (line.split() for line in file.getvalue().splitlines()[-2:])
    assert row[header.index("swa_loss")] == f"{table.history[-1]['swa_loss']:.4f}"


def test_frozen_batch_norm_keeps_its_statistics_after_an_early_stop():
    run = Run()
    run.model[1].requires_grad_(False).running_mean.fill_(0.5)
    averaging = run.attach(tb.WeightAveraging(1, every_epochs=9), tb.FreezeLayers())
    run.trainer.on(Events.EPOCH_COMPLETED(once=2))(lambda: run.trainer.terminate())
    run.trainer.run(TRAIN, max_epochs=9)
    assert averaging.model[1].running_mean.tolist() == [0.5] * 8
    assert not run.model[1]._forward_pre_hooks


def test_without_an_evaluator_the_refit_prepares_batches_as_the_trainer_does():
    run = Run()
    trainer = tb.create_trainer(
        run.model,
        run.optimizer,
        F.cross_entropy,
        prepare_batch=lambda batch, device, non_blocking: (batch["x"] / 4, batch["y"]),
        model_fn=lambda model, x: model(x / 2),
    )
    (averaging := tb.WeightAveraging(2)).attach(trainer)
    trainer.run([{"x": 8 * x, "y": y} for x, y in TRAIN], max_epochs=3)
    torch.testing.assert_close(averaging.model[1].running_var, torchs(2, 3)[1].running_var)


def test_a_generator_is_refitted_on_noise():
    generator, critic = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (generator, critic)]
    trainer = tb.create_gan_trainer(generator, critic, *optimizers, latent_dim=2)
    (averaging := tb.WeightAveraging(1, only="generator")).attach(trainer)
    trainer.run([5 + torch.randn(2000, 4)] * 5, max_epochs=2)
    linear, norm = averaging.model
    torch.testing.assert_close(norm.running_var, linear.weight.square().sum(1), rtol=0.1, atol=0)
    torch.testing.assert_close(norm.running_mean, linear.bias, rtol=0, atol=0.05)
