"""A second `run()` on the same engine, as in a notebook."""

import copy

import pytest
import torch
from ignite.engine import Events

import ignite_tb_ext as tb
from tests.contracts.scenario import Scenario
from tests.contracts.table import TOGETHER, without_figures
from tests.contracts.test_resume import ROWS
from tests.support import Kill, assert_identical, mostly_slow

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


@pytest.mark.parametrize("iteration", mostly_slow([1, 5, 6, 9], quick=[5]))
def test_a_terminated_run_goes_on_exactly(iteration, tmp_path):
    rows = TOGETHER if iteration == 9 else without_figures(TOGETHER)

    def outcome(folder, stops):
        run, sink = Scenario(folder), tb.MemorySink()
        for row in (row for row in ROWS if row in rows):
            handler, engine = row.build(run, sink, every=4)
            handler.attach(engine)
        tb.AutoResume(folder / "saved").attach(run.trainer)
        if stops:
            run.trainer.on(Events.ITERATION_COMPLETED(once=iteration))(run.trainer.terminate)
            assert run.run().trainer.state.iteration == iteration
        return run.run().outcome()

    assert_identical(outcome(tmp_path / "parts", True), outcome(tmp_path / "whole", False))


def test_what_was_changed_after_terminate_is_kept(tmp_path):
    run = Scenario(tmp_path)
    tb.AutoResume(tmp_path).attach(run.trainer)
    run.trainer.on(Events.ITERATION_COMPLETED(once=4))(run.trainer.terminate)
    run.run()
    run.optimizer.param_groups[0]["lr"] = 0.0
    torch.nn.init.ones_(run.model.head.weight)
    assert run.run().trainer.state.iteration == 12
    assert run.model.head.weight.eq(1).all()


def test_a_finished_run_says_that_it_trains_nothing_and_keeps_the_live_model(tmp_path):
    run = Scenario(tmp_path)
    tb.AutoResume(tmp_path).attach(run.trainer)
    run.run().model.head.reset_parameters()
    edited = copy.deepcopy(run.model)
    with pytest.warns(UserWarning, match="trains nothing.*raise max_epochs"):
        run.run()
    assert_identical(run.model, edited)


def test_going_on_without_a_checkpoint_is_said_to_be_inexact(tmp_path):
    run, crashes = Scenario(tmp_path), [Kill]
    tb.AutoResume(tmp_path).attach(run.trainer)

    @run.trainer.on(Events.ITERATION_COMPLETED(once=4))
    def crash():
        if crashes:
            raise crashes.pop()

    with pytest.raises(Kill):
        run.run()
    with pytest.warns(UserWarning, match="before its first checkpoint"):
        run.run()


def loop_of_calls(folder, between, epochs):
    run = Scenario(folder)
    tb.AutoResume(folder / "saved").attach(run.trainer)
    for epoch in range(1, epochs + 1):
        run.trainer.run(run.loader, max_epochs=epoch)
        between(run, epoch)
    return run.model


def test_a_restart_does_not_overwrite_an_earlier_calls_file_with_later_weights(tmp_path):
    def save(run, epoch):
        torch.save(run.model.state_dict(), tmp_path / f"{epoch}.pt")

    def as_advised(run, epoch):
        if run.trainer.state.epoch <= epoch:
            save(run, epoch)

    loop_of_calls(tmp_path, save, 2)
    first = torch.load(tmp_path / "1.pt")
    with pytest.raises(RuntimeError, match=r"wrong weights.*epoch, now 2"):
        loop_of_calls(tmp_path, save, 3)
    model = loop_of_calls(tmp_path, as_advised, 3)
    assert_identical(torch.load(tmp_path / "1.pt"), first)
    assert_identical(model, loop_of_calls(tmp_path / "whole", lambda *_: None, 3))


def test_a_restart_says_that_the_code_between_calls_gets_later_weights(tmp_path):
    def evaluate(run, epoch):
        run.model.head(torch.ones(run.model.head.in_features))

    loop_of_calls(tmp_path, evaluate, 2)
    with pytest.warns(UserWarning, match="running again, on the later weights"):
        loop_of_calls(tmp_path, evaluate, 3)


def test_a_list_of_tensors_comes_back_past_a_skipped_call_without_a_warning(tmp_path):
    def start(folder, calls):
        run, kept = Scenario(folder), []
        bias = run.model.head.bias
        run.trainer.on(Events.EPOCH_COMPLETED)(lambda: kept.append(bias.detach().clone()))
        tb.AutoResume(folder).attach(run.trainer)
        for epochs in range(1, calls + 1):
            run.trainer.run(run.loader, max_epochs=epochs)
        return kept

    start(tmp_path / "parts", 2)
    assert_identical(start(tmp_path / "parts", 3), start(tmp_path / "whole", 3))
