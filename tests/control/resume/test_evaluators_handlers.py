"""Ignite's own handlers that have state, and sit on the evaluator."""

import pytest
from ignite.engine import Events
from ignite.handlers import Checkpoint, EarlyStopping, ReduceLROnPlateauScheduler

import ignite_tb_ext as tb
from tests.control.resume.test_exactness import assert_resumes, go

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


def score(evaluator):
    return -evaluator.state.metrics["loss"]


MAKERS = {
    "scheduler": lambda run: ReduceLROnPlateauScheduler(
        run.optimizer, "loss", run.trainer, patience=1, threshold=0.9
    ),
    "EarlyStopping": lambda run: EarlyStopping(10, score, run.trainer),
    "Checkpoint": lambda run: Checkpoint(
        {"model": run.model}, lambda *arguments: None, score_function=score, n_saved=None
    ),
}


def on_evaluator(run, kind):
    handler = MAKERS[kind](run)
    run.evaluator.add_event_handler(Events.COMPLETED, handler)
    tb.Validate(run.evaluator, run.valid_loader).attach(run.trainer)
    return {"handler": handler}


@pytest.mark.parametrize("kind", MAKERS)
def test_in_extra_it_resumes_exactly(kind, tmp_path):
    assert_resumes(tmp_path, lambda run: on_evaluator(run, kind), (7, 13), max_epochs=4)


@pytest.mark.parametrize("kind", ["scheduler", "EarlyStopping"])
def test_left_out_of_extra_it_is_found(kind, tmp_path):
    assert_resumes(tmp_path, lambda run: on_evaluator(run, kind) and None, (7, 13), max_epochs=4)


def test_a_scoring_checkpoint_that_is_left_out_is_named_once(tmp_path):
    with pytest.warns(UserWarning, match="Checkpoint.*Pass extra=") as caught:
        go(tmp_path, lambda run: on_evaluator(run, "Checkpoint") and None, max_epochs=1)
    assert len(caught) == 1
