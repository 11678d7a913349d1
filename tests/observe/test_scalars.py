"""Losses, metrics, hyperparameters and throughput, read back from real event files."""

import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import ConfusionMatrix, Loss, Recall, RunningAverage
from sklearn.metrics import recall_score

import ignite_tb_ext as tb
from tests.support import batches, joined, mlp, plain_loop, read_scalars, sgd, steps, values


def smoothed(losses):
    """The bias-corrected average is a weighted mean, with weights that fall off by 0.98."""
    return np.average(losses, weights=0.98 ** np.arange(len(losses))[::-1])


def plain_trainer(model=None):
    model = model or mlp()
    return tb.create_trainer(model, sgd(model), F.cross_entropy)


def test_raw_and_smoothed_losses_match_the_plain_loop(tmp_path, device):
    model = mlp().to(device)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy, device)
    with tb.TensorBoardSink(tmp_path) as sink:
        tb.LossLogger(sink, every=5).attach(trainer)
        trainer.run(batches(), max_epochs=4)
        logged = read_scalars(tmp_path)  # on disk when `run` returns

    losses, _ = plain_loop(m := mlp(), sgd(m), F.cross_entropy, batches() * 4)
    near = {"rel": 1e-5}
    assert logged == {
        "train/loss": [(i, pytest.approx(losses[i - 1], **near)) for i in (5, 10, 15)],
        "train/loss_smoothed": [
            (i, pytest.approx(smoothed(losses[:i]), **near)) for i in (5, 10, 15)
        ],
    }


def test_the_average_passes_over_nan_and_covers_long_stretches(sink):
    losses = np.random.rand(10_000)
    trainer = Engine(lambda engine, loss: loss)
    tb.LossLogger(sink).attach(trainer, Events.COMPLETED)
    trainer.run([*losses[:-3], np.nan, *losses[-3:]])
    assert sink.scalars["train/loss_smoothed"] == [(10_001, pytest.approx(smoothed(losses)))]


def test_a_dict_output_gives_a_curve_for_each_number(sink):
    trainer = Engine(lambda engine, i: {"a": torch.tensor([i]), "b": -i, "logits": torch.ones(2)})
    tb.LossLogger(sink, every=2).attach(trainer)
    trainer.run([1.0, 2.0])
    assert (sink.scalars["train/a"], sink.scalars["train/b"]) == ([(2, 2)], [(2, -2)])
    assert len(sink.scalars) == 4


def test_a_transform_takes_the_place_of_the_steppers_loss(sink):
    trainer = plain_trainer()
    tb.LossLogger(sink, every=4, output_transform=lambda loss: {"twice": 2 * loss}).attach(trainer)
    loss = trainer.run(batches()).output.item()
    assert sink.scalars["train/twice"] == [(4, 2 * loss)]
    assert "train/loss" not in sink.scalars


def test_an_output_that_is_no_loss_gives_one_warning_with_the_fix(sink):
    trainer = Engine(lambda engine, batch: (1, 2))
    tb.LossLogger(sink, every=1).attach(trainer)
    with pytest.warns(UserWarning, match="output_transform") as caught:
        trainer.run(range(3))
    assert (len(caught), sink.dropped) == (1, 3)


def test_a_second_run_starts_a_fresh_average_and_saved_state_continues_one(sink):
    first, logger = Engine(lambda engine, loss: loss), tb.LossLogger(sink, every=4)
    logger.attach(first)
    first.run([9.0] * 3)
    first.run([1.0, 2.0, 3.0])
    second, resumed = Engine(lambda engine, loss: loss), tb.LossLogger(sink, every=4)
    resumed.attach(second)
    resumed.load_state_dict(logger.state_dict())
    second.load_state_dict({"iteration": 3, "epoch_length": 4, "max_epochs": 1})
    second.run([4.0])
    assert sink.scalars["train/loss_smoothed"] == [(4, pytest.approx(smoothed([1, 2, 3, 4])))]


def test_numbers_vectors_and_dicts_of_an_evaluator(tmp_path):
    model, data = mlp(), batches()
    trainer = plain_trainer(model)
    metrics = {"loss": Loss(F.cross_entropy), "recall": Recall(average=False)}
    evaluator = tb.create_evaluator(model, metrics)
    evaluator.on(Events.EPOCH_COMPLETED)(lambda e: e.state.metrics.update(top={"k@1": [7]}))
    with tb.TensorBoardSink(tmp_path) as sink:
        tb.MetricsLogger(sink).attach(evaluator)
        tb.Validate(evaluator, data, every_epochs=2).attach(trainer)
        trainer.run(data, max_epochs=2)
        logged = read_scalars(tmp_path)

    x, y = joined(data)
    recalls = recall_score(y, model(x).argmax(1), average=None)
    assert logged == {
        "valid/loss": [(8, pytest.approx(F.cross_entropy(model(x), y).item()))],
        **{f"valid/recall/{i}": [(8, pytest.approx(each))] for i, each in enumerate(recalls)},
        "valid/top/k@1/0": [(8, 7)],
    }


@pytest.mark.parametrize("create", [tb.create_evaluator, create_supervised_evaluator])
def test_an_evaluator_by_itself_counts_evaluations_unless_given_a_trainer(create, sink):
    trainer, evaluator = plain_trainer(), create(mlp(), {"loss": Loss(F.cross_entropy)})
    tb.MetricsLogger(sink).attach(evaluator)
    tb.MetricsLogger(sink, trainer, tag="test").attach(evaluator)
    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(batches()))
    trainer.run(batches(), max_epochs=2)
    assert (steps(sink.scalars["valid/loss"]), steps(sink.scalars["test/loss"])) == ([1, 2], [4, 8])


@pytest.mark.parametrize("create", [tb.create_trainer, create_supervised_trainer])
def test_a_running_average_on_a_trainer_even_if_attached_later(create, sink):
    trainer = create(model := mlp(), sgd(model), F.cross_entropy)
    tb.MetricsLogger(sink).attach(trainer)
    RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
    state = trainer.run(batches())
    assert sink.scalars == {"train/loss": [(4, state.metrics["loss"])]}


def test_a_running_average_named_loss_does_not_share_the_loss_curve(sink):
    trainer = plain_trainer()
    RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
    tb.Monitor(sink, loss_every=4).attach(trainer)
    state = trainer.run(batches())
    assert sink.scalars["train/loss"] == [(4, state.output.item())]
    assert sink.scalars["train/metrics/loss"] == [(4, state.metrics["loss"])]


def test_a_matrix_gives_one_warning_and_the_other_metrics_are_logged(sink):
    metrics = {"confusion": ConfusionMatrix(3), "loss": Loss(F.cross_entropy)}
    tb.MetricsLogger(sink).attach(evaluator := tb.create_evaluator(mlp(), metrics))
    with pytest.warns(UserWarning, match=r"valid/confusion.*\[3, 3\]") as caught:
        [evaluator.run(batches()) for _ in range(2)]
    assert len(caught) == 1
    assert steps(sink.scalars["valid/loss"]) == [1, 2]


def test_hyperparameters_are_those_that_the_update_used(sink):
    model = mlp()
    first = torch.optim.SGD(model[0].parameters(), lr=1.0, momentum=0.5, weight_decay=0.25)
    second = torch.optim.Adam(model[2].parameters(), lr=0.125, betas=(0.75, 0.9))
    trainer = tb.create_trainer(model, [first, second], F.cross_entropy)
    schedule = torch.optim.lr_scheduler.ExponentialLR(first, 0.5)
    trainer.on(tb.StepEvents.UPDATE_COMPLETED)(lambda: schedule.step())
    precision, decay = tb.MixedPrecision(init_scale=64), tb.WeightDecay([0.5, 0.0])
    for handler in (tb.HyperparameterLogger(sink, every=2), precision, decay):
        handler.attach(trainer)
    data = batches()
    data[2] = data[2][0] * torch.nan, data[2][1]
    trainer.run(data)

    assert {
        tag.removeprefix("model/hyperparameters/"): values(s) for tag, s in sink.scalars.items()
    } == {
        "train/epoch": [0.5, 1.0],
        "lr/0": [0.5, 0.25],
        "momentum/0": [0.5, 0.5],
        "weight_decay/0": [0.0, 0.0],
        "decoupled_weight_decay/0": [0.5, 0.5],
        "lr/1": [0.125, 0.125],
        "momentum/1": [0.75, 0.75],
        "weight_decay/1": [0, 0],
        "decoupled_weight_decay/1": [0, 0],
        "loss_scale": [64, 32],
        "skipped_updates": [0, 1],
    }


def test_throughput_agrees_with_the_loops_own_clock_and_leaves_out_validation(sink):
    """Both sides are measured in the same run, so a slow machine changes nothing."""
    spent = {"data": 0.0, "step": 0.0}

    def spend(what, seconds):
        began = time.perf_counter()
        time.sleep(seconds)
        spent[what] += time.perf_counter() - began

    class Slow(list):
        def __iter__(self):
            for batch in super().__iter__():
                spend("data", 0.06)
                yield batch

    trainer = Engine(lambda engine, batch: spend("step", 0.02))
    trainer.on(Events.EPOCH_COMPLETED(once=1))(lambda: time.sleep(0.4))
    tb.Throughput(sink, every=6).attach(trainer)
    trainer.run(Slow(batches((8, 8, 2))), max_epochs=2)

    total = sum(spent.values())
    assert sink.scalars == {
        "throughput/samples_per_second": [(6, pytest.approx(36 / total, rel=0.15))],
        "throughput/data_wait_share": [(6, pytest.approx(spent["data"] / total, rel=0.15))],
    }


@pytest.mark.parametrize("empty_at", [0, 1, 2])
def test_an_empty_batchs_loss_may_be_on_the_cpu(empty_at, sink, device):
    losses = [torch.tensor(float(value), device=device) for value in (1, 2, 3)]
    losses[empty_at] = torch.tensor(0.0)
    trainer = Engine(lambda engine, loss: loss)
    tb.LossLogger(sink, every=3).attach(trainer)
    trainer.run(losses)
    expected = smoothed([each.item() for each in losses])
    assert sink.scalars["train/loss_smoothed"] == [(3, pytest.approx(expected))]


@pytest.mark.parametrize("place", ["evaluator", "trainer", "between runs"])
def test_a_metric_that_the_script_adds_afterwards_has_its_evaluations_step(place, sink):
    trainer, expected = plain_trainer(model := mlp()), []
    evaluator = create_supervised_evaluator(model, {"loss": Loss(F.cross_entropy)})

    def add():
        evaluator.state.metrics["twice"] = 2 * evaluator.state.metrics["loss"]
        expected.append((tb.Run(trainer).iteration, evaluator.state.metrics["twice"]))

    def validate():
        evaluator.run(batches([6]))
        if place != "evaluator":
            add()

    if place == "evaluator":
        evaluator.add_event_handler(Events.COMPLETED, add)
    tb.Monitor(sink, evaluator=evaluator).attach(trainer)
    if place == "between runs":
        for _ in range(3):
            trainer.run(batches())
            validate()
        trainer.run(batches())
    else:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, validate)
        trainer.run(batches(), max_epochs=3)
    assert sink.scalars["valid/twice"] == expected
    assert sink.scalars["valid/loss"] == [(step, value / 2) for step, value in expected]


@pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.COMPLETED, None])
def test_a_scripts_metric_is_logged_also_when_its_value_repeats(event, sink):
    trainer, evaluator, counts = plain_trainer(), Engine(lambda *_: None), [0, 0, 0, 3]
    evaluator.state.metrics["errors"] = 0

    def count():
        evaluator.state.metrics["errors"] = counts.pop()

    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run([0]))
    (evaluator if event else trainer).add_event_handler(event or Events.EPOCH_COMPLETED, count)
    tb.MetricsLogger(sink, trainer).attach(evaluator)
    trainer.run(batches(), max_epochs=4)
    assert sink.scalars["valid/errors"] == [(4, 3), (8, 0), (12, 0), (16, 0)]
