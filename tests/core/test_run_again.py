"""`for epoch in range(3): trainer.run(loader)` is one run."""

import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, joined, mlp, sgd, steps


def script(sink, model):
    data = TensorDataset(*joined(batches()))
    loader = DataLoader(data, 8, sampler=DistributedSampler(data, 1, 0))
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    averages = tb.EMA(0.9), tb.WeightAveraging(2)
    monitor = tb.Monitor(sink, evaluator=evaluator, loss_every=5, stats_every=3)
    for handler in (monitor, tb.Validate(evaluator, batches()), *averages):
        handler.attach(trainer)
    return trainer, loader, averages


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_it_gives_the_logs_and_the_averages_of_one_run(sets_epoch):
    outcomes = []
    for runs, epochs in ((1, 3), (3, 1)):
        trainer, loader, averages = script(sink := tb.MemorySink(), mlp())
        for epoch in range(runs):
            if sets_epoch:
                loader.sampler.set_epoch(7 + epoch)
            trainer.run(loader, max_epochs=epochs)
        assert loader.sampler.epoch == 2 + 7 * sets_epoch
        curves = {tag: s for tag, s in sink.scalars.items() if not tag.startswith("throughput")}
        outcomes.append([curves, [average.model for average in averages]])
    assert_identical(*outcomes)


def validated_script(folder, sink):
    optimizer = sgd(model := mlp())
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    best, table = tb.KeepBest(folder, evaluator=evaluator), tb.EpochTable(file=io.StringIO())
    for handler in (
        best,
        table,
        tb.EMA(0.9),
        tb.Schedule(plateau),
        tb.MetricsLogger(sink, trainer),
    ):
        handler.attach(evaluator if isinstance(handler, tb.MetricsLogger) else trainer)
    return trainer, evaluator, best, table, plateau


def test_a_validation_between_the_calls_counts_as_one_inside_a_run(tmp_path):
    outcomes, (*train, valid) = [], batches([8] * 5)
    for is_loop in False, True:
        sink = tb.MemorySink()
        trainer, evaluator, best, table, plateau = validated_script(tmp_path / str(is_loop), sink)
        if not is_loop:
            trainer.add_event_handler(
                Events.EPOCH_COMPLETED, lambda _, e: e.run([valid]), evaluator
            )
            trainer.run(train, max_epochs=4)
        for _ in range(4 * is_loop):
            trainer.run(train)
            evaluator.run([valid])
        rows = [dict(sorted((row | {"time": 0}).items())) for row in table.history]
        outcomes.append([torch.load(best.path), plateau.state_dict(), dict(sink.scalars), rows])
    assert [row["epoch"] for row in rows] == [1, 2, 3, 4]
    assert {"valid/loss", "valid/ema_loss"} <= set(sink.scalars)
    assert_identical(*outcomes)


@pytest.mark.parametrize("validates_inside", [False, True])
def test_a_test_after_training_decides_nothing(validates_inside, sink, tmp_path):
    trainer, evaluator, best, _, plateau = validated_script(tmp_path, sink)
    train, valid = batches([8] * 4), batches([6])
    if validates_inside:
        tb.Validate(evaluator, valid).attach(trainer)
    trainer.run(train)
    evaluator.run(valid)
    score = best.score
    evaluator.run(train[:2] + batches([5]))
    best.load()
    evaluator.run(valid)
    assert (plateau.last_epoch, best.score) == (1, score)


@pytest.mark.parametrize("is_scripts", [False, True])
def test_nor_does_it_in_a_job_that_has_not_validated(is_scripts, sink, tmp_path):
    trainer, evaluator, best, *_ = validated_script(tmp_path, sink)
    if is_scripts:
        trainer.on(Events.EPOCH_COMPLETED(every=5))(lambda: evaluator.run(batches([6])))
    else:
        tb.Validate(evaluator, batches([6]), every_epochs=5).attach(trainer)
    trainer.run(batches())
    evaluator.run(batches([7]))
    assert best.score is None


def test_validation_data_that_each_turn_makes_anew_keep_their_name(sink, tmp_path):
    class Valid:
        def __iter__(self):
            return iter(batches([6]))

    trainer, evaluator, *_ = validated_script(tmp_path, sink)
    for _ in range(3):
        trainer.run(batches())
        evaluator.run(Valid())
        evaluator.state.dataloader = evaluator.state.epoch_length = None
    assert steps(sink.scalars["valid/loss"]) == [4, 8, 12]


def test_every_epochs_counts_the_epochs_of_all_calls(sink):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    tb.Validate(evaluator, batches(), every_epochs=2).attach(trainer)
    tb.MetricsLogger(sink, trainer).attach(evaluator)
    for _ in range(4):
        trainer.run(batches())
    assert steps(sink.scalars["valid/loss"]) == [8, 16]


@pytest.mark.parametrize(
    ("make", "lengths", "message"),
    [
        (tb.WarmupDecay, [1, 1], "whole schedule in each call"),
        (lambda: tb.OneCycle(0.1), [1, 1], "whole schedule in each call"),
        (lambda: tb.WarmupDecay(decay=0.5), [1, 2], "prolonged"),
    ],
)
def test_a_schedule_that_a_loop_repeats_says_so(make, lengths, message):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    make().attach(trainer)
    trainer.run(data := batches(), max_epochs=lengths[0])
    with pytest.warns(UserWarning, match=message):
        trainer.run(data, max_epochs=lengths[1])


def test_on_other_weights_it_is_a_new_run(sink):
    trainer, loader, _ = script(sink, model := mlp())
    for _ in range(2):
        torch.nn.init.zeros_(model[0].bias)
        trainer.run(loader, max_epochs=2)
    assert steps(sink.scalars["valid/loss"]) == [4, 8, 4, 8]


@pytest.mark.parametrize("epochs", [[0, 0, 0], [5, 5, 5], [0, 0, 1, 1], [2, 1, 0]])
def test_an_epoch_that_the_script_sets_again_is_kept(epochs):
    data = TensorDataset(torch.randn(8, 4), torch.arange(8) % 3)
    sampler, used = DistributedSampler(data, 1, 0), []
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    trainer.on(Events.ITERATION_COMPLETED)(lambda: used.append(sampler.epoch))
    for epoch in epochs:
        sampler.set_epoch(epoch)
        trainer.run(DataLoader(data, 8, sampler=sampler))
    assert used == epochs


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_trainer_is_discarded_quietly():
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    tb.LossLogger(tb.MemorySink()).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), trainer.interrupt)
    trainer.run(batches())
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None
