"""Interruptions in a validation inside an epoch, and one after another, against the whole run."""

import os
import signal
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_evaluator
from ignite.metrics import Loss

import ignite_tb_ext as tb
from tests.support import Kill, assert_identical, batches, mlp, sgd

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


def start(folder, stop=None, lengths=(3,), patience=None, every=3, with_metric=False):
    """A `stop` is an iteration and a way. Returns the weights, the script's notes and its log."""
    torch.manual_seed(0)
    optimizer, notes = sgd(model := mlp()), []
    trainer = tb.create_trainer(
        model, optimizer, F.cross_entropy, output_transform=lambda x, y, scores, _: (scores, y)
    )
    evaluator = create_supervised_evaluator(model, {"loss": Loss(F.cross_entropy)})
    worsening = [(x, (y + 1) % 3) for x, y in batches()]

    @evaluator.on(Events.ITERATION_COMPLETED(once=1))
    def in_validation():
        if stop == (trainer.state.iteration, "signal"):
            os.kill(os.getpid(), signal.SIGTERM)
        if stop == (trainer.state.iteration, "exception"):
            raise ZeroDivisionError

    @trainer.on(Events.ITERATION_STARTED)
    def in_training():
        if stop == (trainer.state.iteration, "kill"):
            raise Kill

    @trainer.on(Events.ITERATION_COMPLETED(every=every) | Events.EPOCH_COMPLETED)
    def note():
        notes.append((trainer.state.iteration, evaluator.state.metrics["loss"]))

    if with_metric:  # which needs the step's output
        Loss(F.cross_entropy).attach(trainer, "loss")
        trainer.on(Events.EPOCH_COMPLETED)(lambda: notes.append(trainer.state.metrics["loss"]))
    with suppress(Kill, SystemExit, ZeroDivisionError), tb.CsvSink(folder / "log.csv") as sink:
        for handler in (
            tb.Validate(evaluator, worsening, every_updates=every),
            tb.Schedule(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)),
            tb.KeepBest(folder / "best", patience=patience, min_delta=10),
            tb.LossLogger(sink, every=1),
            tb.AutoResume(folder / "checkpoints"),
        ):
            handler.attach(trainer)
        tb.MetricsLogger(sink, trainer).attach(evaluator)
        for length in lengths:
            trainer.run(batches(), max_epochs=length)
    return model.state_dict(), notes, sorted(sink.path.read_text().splitlines())


@pytest.mark.parametrize(
    "stops",
    [
        [(6, "signal")],
        [(6, "exception")],
        [(12, "signal")],
        [(6, "signal"), (6, "signal")],
        [(6, "exception"), (6, "signal")],
        [(6, "signal"), (11, "kill")],
    ],
    ids=str,
)
def test_a_validation_that_broke_off_is_made_up_before_the_scripts_handlers(stops, tmp_path):
    for stop in stops:
        start(tmp_path / "parts", stop)
    assert_identical(start(tmp_path / "parts"), start(tmp_path / "whole"))


def test_a_metric_of_the_trainers_has_the_batch_after_which_a_signal_came(tmp_path):
    start(tmp_path / "parts", (6, "signal"), with_metric=True)
    assert_identical(*(start(tmp_path / name, with_metric=True) for name in ("parts", "whole")))


def test_an_evaluator_that_fails_at_the_restart_too_raises(tmp_path):
    first, again = (start(tmp_path, (6, "exception")) for _ in range(2))
    assert_identical(again, first)


def test_what_a_second_run_had_logged_before_its_first_checkpoint_is_taken_back(tmp_path):
    start(tmp_path / "parts", (15, "kill"), (2, 4))
    assert_identical(*(start(tmp_path / name, lengths=(2, 4)) for name in ("parts", "whole")))


def test_a_run_that_stopped_early_in_an_epochs_last_iteration_ends_no_epoch_later(tmp_path):
    first, again = (start(tmp_path, patience=3, every=2) for _ in range(2))
    assert first[1][-1][0] == 8
    assert_identical(again, first)
