"""Ranks that differ: in their handlers, their failures, their data, or their pace."""

import os
import time
import warnings
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Loss
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from ignite_tb_ext._distributed import lockstep
from tests.contracts.table import CONTROLS, OBSERVERS
from tests.processes import on_ranks
from tests.support import assert_identical, batches, mlp, plain_loop, sgd, steps, values
from tests.test_distributed import outcome_of, scenario_on, sharded

pytestmark = pytest.mark.slow
WRAPPERS = [DistributedDataParallel, sharded]


@contextmanager
def warnings_given():
    messages = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: messages.append(str(message))
        yield messages


def trainer_for(wrap, loss_fn=F.cross_entropy):
    model = wrap(mlp())
    return tb.create_trainer(model, sgd(model), loss_fn), model


def monitor_on_rank_0(rank, folder, wrap):
    """The other rank runs none of this library."""
    model, sink, losses = wrap(mlp()), tb.MemorySink(), []
    trainer = create_supervised_trainer(model, optimizer := sgd(model), F.cross_entropy)
    trainer.on(Events.ITERATION_COMPLETED(every=2))(lambda: losses.append(trainer.state.output))
    if rank == 0:
        lockstep.GRACE = 0.2
        tb.Monitor(sink, model, optimizer, loss_every=2, stats_every=2).attach(trainer)
    with warnings_given() as messages:
        assert trainer.run(batches(seed=rank)).iteration == 4
    if rank == 0:
        assert values(sink.scalars["train/loss"]) == losses
        assert all("not on rank 1" in m and "Attach it on every rank" in m for m in messages)
        assert len(messages) == (3 if wrap is sharded else 2)
        assert ("model/gradients/global_norm" in sink.scalars) == (wrap is not sharded)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_monitor_on_rank_0_alone_logs_what_it_can_see_and_says_so(wrap, tmp_path):
    assert on_ranks(monitor_on_rank_0, tmp_path, wrap) == [0, 0]


def silent_on_rank_0(rank, folder):
    (trainer, _), sink = trainer_for(DistributedDataParallel), tb.MemorySink()
    if rank == 0:
        lockstep.GRACE = 1000  # nothing may wait for it
        for kind in (tb.WeightHistograms, tb.GradientStats, tb.HyperparameterLogger):
            kind(sink, every=2).attach(trainer)
        tb.ModelArtifact(sink).attach(trainer)
    with warnings_given() as messages:
        trainer.run(batches(seed=rank))
    assert (messages, bool(sink.histograms)) == ([], rank == 0)


def test_observers_that_need_no_other_rank_work_on_one_without_a_word(tmp_path):
    assert on_ranks(silent_on_rank_0, tmp_path) == [0, 0]


NEED_EVERY_RANK = ("Validate", "WeightAveraging", "EMA", "AutoResume", "KeepBest")


def each_observer_on_rank_0(rank, folder, wrapper):
    lockstep.GRACE = 0.1
    for row in OBSERVERS:
        # One row brings Ignite's RunningAverage, which makes collectives of its own.
        if row.name.startswith((*NEED_EVERY_RANK, "MetricsLogger-trainer")):
            continue
        outcomes = []
        for watches in (False, rank == 0):
            run = scenario_on(rank, folder, wrapper)
            row.prepare(run)
            if row.on == "evaluator":
                tb.Validate(run.evaluator, run.valid_loader).attach(run.trainer)
            if watches:
                handler, engine = row.build(run, tb.MemorySink(), every=4)
                handler.attach(engine)
            with warnings_given() as messages:
                outcomes.append(outcome_of(run.run(1)))
        assert_identical(*outcomes)
        assert all("on every rank" in m or "ModelGraph" in m for m in messages), messages


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_no_observer_on_rank_0_alone_hangs_or_disturbs_the_run(wrapper, tmp_path):
    assert on_ranks(each_observer_on_rank_0, tmp_path, wrapper) == [0, 0]


def refused_on_rank_0(rank, folder, name):
    lockstep.GRACE = 0.2
    run = scenario_on(rank, folder, "ddp")
    if rank == 0:
        next(row for row in OBSERVERS + CONTROLS if row.name == name).attach(run, tb.MemorySink())
    with pytest.raises(RuntimeError, match="Attach it on every rank" if rank == 0 else None):
        run.run()
    os._exit(0)  # which ends the other rank's collective


@pytest.mark.parametrize("name", [*NEED_EVERY_RANK, "GradientAccumulation", "GradientClipping"])
def test_a_handler_that_needs_every_rank_raises_and_names_the_fix(name, tmp_path):
    assert on_ranks(refused_on_rank_0, tmp_path, name) == [0, 0]


def evaluation_on_rank_0(rank, folder, name):
    lockstep.GRACE = 0.05
    model = DistributedDataParallel(mlp())
    trainer = create_supervised_trainer(model, optimizer := sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model.module, {"loss": Loss(F.cross_entropy)})

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        time.sleep(1 - rank)  # longer than rank 0 itself would wait
        if rank == 0 or trainer.state.epoch == 1:
            evaluator.run(batches(seed=7))
        dist.barrier()

    plateau = tb.Schedule(
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), evaluator=evaluator
    )
    (plateau if name == "Schedule" else tb.KeepBest(folder / "best")).attach(trainer)
    with pytest.raises(RuntimeError, match=None if rank else f"{name} needs all ranks to evaluate"):
        trainer.run(batches(), max_epochs=2)
    assert trainer.state.epoch == 2
    os._exit(0)  # which ends the other rank's collective


@pytest.mark.parametrize("name", ["KeepBest", "Schedule"])
def test_an_evaluation_on_rank_0_alone_raises_and_names_the_fix(name, tmp_path):
    assert on_ranks(evaluation_on_rank_0, tmp_path, name) == [0, 0]


def dry_run_on_rank_0(rank, folder, function):
    lockstep.GRACE = 0.2
    trainer, _ = trainer_for(DistributedDataParallel)
    with pytest.raises(RuntimeError, match=None if rank else f"{function.__name__} .* every rank"):
        trainer.run(batches()) if rank else function(trainer, batches())
    os._exit(0)  # which ends the other rank's collective


@pytest.mark.parametrize("function", [tb.preflight, tb.lr_find])
def test_a_dry_run_on_rank_0_alone_raises_and_names_the_fix(function, tmp_path):
    assert on_ranks(dry_run_on_rank_0, tmp_path, function) == [0, 0]


def slow_rank(rank, folder):
    lockstep.GRACE = 0.1
    (trainer, _), sink = trainer_for(DistributedDataParallel), tb.MemorySink()
    time.sleep(rank)
    for handler in (
        tb.AutoResume(folder / "saved"),
        tb.GradientClipping(1),
        tb.LossLogger(sink, every=2),
    ):
        handler.attach(trainer)
    trainer.on(Events.ITERATION_COMPLETED(once=1))(lambda: time.sleep(rank))
    trainer.on(tb.StepEvents.UPDATE_COMPLETED(once=2))(lambda: time.sleep(rank))
    with warnings_given() as messages:
        trainer.run(batches(seed=rank))
    assert messages == []
    assert rank or steps(sink.scalars["train/loss"]) == [2, 4]


def test_a_slow_rank_is_not_taken_for_an_absent_one(tmp_path):
    assert on_ranks(slow_rank, tmp_path) == [0, 0]


def private_trainer_first(rank, folder):
    lockstep.GRACE = 0.5
    if rank == 0:
        private, _ = trainer_for(lambda model: model)
        tb.GradientClipping(1).attach(private)
        private.run(batches())
    trainer, _ = trainer_for(DistributedDataParallel)
    tb.GradientClipping(1).attach(trainer)

    @trainer.on(Events.ITERATION_COMPLETED(once=2))
    def attach_late():
        time.sleep(rank)
        tb.WeightDecay(0.1).attach(trainer)

    with warnings_given() as messages:
        assert trainer.run(batches(seed=rank)).iteration == 4
    assert messages == []


def test_a_trainer_of_rank_0s_own_or_a_late_handler_is_no_absence(tmp_path):
    assert on_ranks(private_trainer_first, tmp_path) == [0, 0]


def second_trainer_differs(rank, folder):
    lockstep.GRACE = 0.2
    for ranks in ((0, 1), (0,)):
        trainer, _ = trainer_for(DistributedDataParallel)
        if rank in ranks:
            tb.GradientClipping(1).attach(trainer)
        if len(ranks) == 2:
            trainer.run(batches())
    with pytest.raises(RuntimeError, match="Attach it on every rank" if rank == 0 else None):
        trainer.run(batches())
    os._exit(0)


def test_an_earlier_trainers_handler_does_not_stand_in_for_a_missing_one(tmp_path):
    assert on_ranks(second_trainer_differs, tmp_path) == [0, 0]


def late_evaluation(rank, folder):
    lockstep.GRACE = 0.1
    evaluator = tb.create_evaluator(mlp())
    time.sleep(1 - rank)
    (interpretation := tb.Interpretation(torch.nn.CrossEntropyLoss())).attach(evaluator)
    with warnings_given() as messages:
        evaluator.run(batches([4], seed=rank))
    assert (messages, len(interpretation.top_losses()[0])) == ([], 8)


def test_an_evaluation_outside_training_waits_for_a_late_rank(tmp_path):
    assert on_ranks(late_evaluation, tmp_path) == [0, 0]


def one_failure(rank, folder):
    lockstep.GRACE = 0.2

    class Own(tb.Observer):
        def observe(self, engine):
            step = engine.state.iteration
            if rank == 0 and (run, step) == (0, 2):
                raise ZeroDivisionError
            time.sleep(0.6 if rank and (run, step) in ((0, 4), (1, 2)) else 0)
            self.sink.histogram("own", engine.state.step.parameters["0.weight"], step)

    for run in range(2):
        (trainer, _), sink = trainer_for(sharded), tb.MemorySink()
        Own(sink, every=1).attach(trainer)
        with warnings_given():
            trainer.run(batches())
        assert rank or steps(sink.histograms["own"]) == ([1, 2, 3, 4] if run else [1, 3, 4])


def test_a_failure_costs_no_later_record_however_slow_a_rank_is(tmp_path):
    assert on_ranks(one_failure, tmp_path) == [0, 0]


def failing_observer(rank, folder, culprit, how):
    lockstep.GRACE = 0.5

    class Own(tb.GradientObserver):
        def observe_gradients(self, step, iteration):
            def fail(*_):
                if rank == culprit and iteration == 2:
                    raise ZeroDivisionError

            gradient = step.parameters["0.weight"].grad
            if how == "forward":
                with step.model[1].register_forward_hook(fail):
                    self.sink.scalar("own", step.model(step.inputs).mean(), iteration)
                return
            first = gradient.full_tensor().norm()
            fail()
            if how == "sink":
                self.sink.histogram("own", gradient, iteration)
            else:
                self.sink.scalar("own", first + gradient.full_tensor().norm(), iteration)

    (trainer, model), sink = trainer_for(sharded), tb.MemorySink()
    Own(sink, every=1).attach(trainer)
    with warnings_given() as messages:
        trainer.run(batches())
    assert ["ZeroDivision" in message for message in messages] == [rank == culprit]
    assert rank or [record.step for record in sink.records] == [1, 3, 4]
    plain_loop(plain := mlp(), sgd(plain), F.cross_entropy, batches())
    torch.testing.assert_close(model[0].weight.full_tensor(), plain[0].weight)


@pytest.mark.parametrize("how", ["sink", "gather", "forward"])
@pytest.mark.parametrize("culprit", [0, 1])
def test_an_observer_that_fails_on_one_rank_is_skipped_on_all(culprit, how, tmp_path):
    assert on_ranks(failing_observer, tmp_path, culprit, how) == [0, 0]


def failing_built_in(rank, folder, at):
    lockstep.GRACE = 0.5
    (trainer, _), sink = trainer_for(sharded), tb.MemorySink()

    def loss_of(output):
        return output / 1 if rank or trainer.state.iteration != at else output.missing

    tb.LossLogger(sink, every=2, output_transform=loss_of).attach(trainer)
    tb.WeightHistograms(other := tb.MemorySink(), every=1).attach(trainer)
    if rank == 0:
        trainer.on(Events.ITERATION_STARTED(once=at))(other.close)
    with warnings_given():
        assert trainer.run(batches([8] * 10)).iteration == 10
    assert rank or steps(sink.scalars["train/loss"])[-2:] == [8, 10]


@pytest.mark.parametrize("at", [1, 3, 4])
def test_built_in_observers_recover_from_a_failure_on_one_rank(at, tmp_path):
    assert on_ranks(failing_built_in, tmp_path, at) == [0, 0]


def compiled_model_in_an_observer(rank, folder):
    calls = []

    def backend(graph, _):
        return lambda *inputs: (calls.append(1), graph(*inputs))[1]

    trainer, model = trainer_for(
        lambda m: DistributedDataParallel(torch.compile(m, backend=backend))
    )

    class Own(tb.Observer):
        def observe(self, engine):
            self.sink.scalar("own", model(engine.state.batch[0]).mean(), 1)

    Own(sink := tb.MemorySink(), every=1).attach(trainer, Events.ITERATION_STARTED)
    trainer.run(batches())
    assert len(calls) == 4  # the observer's own calls run eagerly
    assert sink.dropped == 0


def test_an_observer_that_calls_a_compiled_model_leaves_training_compiled(tmp_path):
    assert on_ranks(compiled_model_in_an_observer, tmp_path) == [0, 0]


def uneven_lengths(rank, folder, wrap):
    (trainer, _), seen = trainer_for(wrap), []
    tb.OneCycle(0.1).attach(trainer)
    trainer.on(Events.ITERATION_STARTED)(lambda: seen.append(len(trainer.state.batch[0])))
    with pytest.warns(UserWarning, match="from 2 to 3 batches.*DistributedSampler"):
        trainer.run(batches([1, 2, 3][: 2 + rank]), max_epochs=2)
    assert seen == ([1, 2, 3, 1] if rank else [1, 2, 1, 2])


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_uneven_data_is_evened_out_with_a_warning(wrap, tmp_path):
    assert on_ranks(uneven_lengths, tmp_path, wrap) == [0, 0]


class Stream:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(batches([4] * self.length))


def streams(rank, folder, lengths):
    trainer, _ = trainer_for(DistributedDataParallel)
    if lengths[0] == lengths[1]:
        assert trainer.run(Stream(lengths[rank]), max_epochs=2).iteration == 2 * lengths[0]
        return
    is_short = lengths[rank] == min(lengths)
    with pytest.raises(RuntimeError, match="has more.*epoch_length=" if is_short else None):
        trainer.run(Stream(lengths[rank]))
    os._exit(0)


@pytest.mark.parametrize("lengths", [(3, 3), (2, 3), (3, 1), (0, 2)], ids=str)
def test_a_stream_that_ends_early_on_one_rank_says_so(lengths, tmp_path):
    assert on_ranks(streams, tmp_path, lengths) == [0, 0]


def joining(rank, folder):
    model, sink = DistributedDataParallel(mlp()), tb.MemorySink()
    trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy)
    tb.Monitor(sink, loss_every=2).attach(trainer)
    for data in (batches([4] * (5 - rank)), Stream(5 - rank)):
        trainer.state.epoch_length = None
        with pytest.raises(ValueError, match=r"join\(\).*epoch_length="), model.join():
            trainer.run(data)
        assert trainer.state.iteration == 0
    with model.join():
        trainer.run(Stream(5 - rank), max_epochs=2, epoch_length=4)
    assert rank or steps(sink.scalars["train/loss"]) == [2, 4, 6, 8]


def test_uneven_inputs_under_join_are_refused_and_the_named_fix_works(tmp_path):
    assert on_ranks(joining, tmp_path) == [0, 0]


def uneven_validation(rank, folder, wrap, lengths, message):
    trainer, model = trainer_for(wrap)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    tb.Validate(evaluator, batches([4] * lengths[rank])).attach(trainer)
    with pytest.raises(ValueError, match=message):
        trainer.run(batches())
    assert trainer.state.iteration == 1


@pytest.mark.parametrize(
    "case",
    [
        (DistributedDataParallel, (2, 0), "Rank 1 has no validation batch"),
        (sharded, (2, 1), "from 1 to 2 validation batches"),
    ],
)
def test_validation_that_would_hang_is_refused_on_all_ranks_at_once(case, tmp_path):
    assert on_ranks(uneven_validation, tmp_path, *case) == [0, 0]


def slow_upload(rank, folder, kind):
    class Slow(tb.MemorySink):
        def write(self, record):
            time.sleep(5)
            super().write(record)

    lockstep.GRACE = 0.1
    (folder / f"data{rank}.txt").write_text("1")
    group, sink = dist.new_group(timeout=timedelta(seconds=3)), Slow()
    trainer, _ = trainer_for(lambda model: DistributedDataParallel(model, process_group=group))
    if kind == "dataset":
        tb.DatasetArtifact(sink, folder / "data0.txt").attach(trainer)
    else:
        tb.ModelArtifact(sink).attach(trainer, Events.ITERATION_COMPLETED(once=1))
    assert trainer.run(batches()).iteration == 4
    assert len(sink.files) == (rank == 0)


@pytest.mark.parametrize("kind", ["dataset", "model"])
def test_an_upload_may_outlast_the_process_groups_timeout(kind, tmp_path):
    assert on_ranks(slow_upload, tmp_path, kind) == [0, 0]


def preflight_with_uneven_validation(rank, folder):
    for wrap, lengths, message in (
        (DistributedDataParallel, (2, 0), "Rank 1 has no validation batch"),
        (sharded, (2, 1), "from 1 to 2 validation batches"),
    ):
        trainer, model = trainer_for(wrap)
        evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
        with pytest.raises(ValueError, match=message):
            tb.preflight(
                trainer, batches(), evaluator=evaluator, valid_data=batches([4] * lengths[rank])
            )


def test_preflight_refuses_validation_that_would_hang(tmp_path):
    assert on_ranks(preflight_with_uneven_validation, tmp_path) == [0, 0]
