"""Ctrl-C, an exception outside the step, and slow steps lose no work."""

import signal
import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.handlers import PiecewiseLinear
from ignite.metrics import Accuracy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ignite_tb_ext as tb
from tests.contracts.scenario import Augmented, Scenario
from tests.contracts.table import TOGETHER, WITH_RIVALS, without_figures
from tests.contracts.test_resume import ROWS
from tests.processes import in_process, on_ranks
from tests.support import Log, assert_identical, batches, failing_on, mlp, mostly_slow, sgd

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


def saved_in(folder):
    return [int(path.stem[-9:]) for path in sorted(folder.glob("*.pt"))]


def simple(folder, wrap=lambda model: model, **options):
    model = wrap(mlp())
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.AutoResume(folder, **options).attach(trainer)
    return trainer, model


class Failing(Augmented):
    """It raises in the middle of a batch, after it has drawn random numbers."""

    fails = staticmethod(lambda: False)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if self.fails():
            raise ArithmeticError
        return sample


def script(folder, rows, where=None, count=None):
    """The user's handlers keep state, draw random numbers and change the batch."""
    run, calls = Scenario(folder), []
    trainer, state = run.trainer, run.trainer.state
    run.loader = DataLoader(Failing(23), 4, shuffle=True)
    run.loader.dataset.fails = lambda: where == "data" and state.iteration == count - 1
    for row in (row for row in rows if row in ROWS):
        handler, engine = row.build(run, tb.MemorySink(), every=4)
        handler.attach(engine)
    tb.AutoResume(folder / "saved").attach(trainer)
    events = [Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED]
    events += [Events.ITERATION_COMPLETED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED]

    def add(event):
        def decay(engine):
            run.model.head.bias.data.mul_(0.9)

        def maybe_fail(engine):
            calls.append(event)
            if event != Events.ITERATION_COMPLETED:
                torch.rand(())
            if event.name == where and calls.count(event) == count:
                raise ArithmeticError

        for handler in (decay, maybe_fail, lambda engine: decay(engine)):
            trainer.add_event_handler(event, handler)

    for event in events:
        add(event)
    schedule = PiecewiseLinear(run.optimizer, "eps", [(0, 1e-3), (12, 1e-2)])
    trainer.add_event_handler(Events.ITERATION_STARTED, schedule)
    trainer.on(Events.GET_BATCH_COMPLETED)(lambda: state.batch[0].add_(torch.rand(())))
    return run.run().outcome()


@cache
def uninterrupted(rows):
    with TemporaryDirectory() as folder:
        return script(Path(folder), rows)


BEFORE_STEP = ("data", "GET_BATCH_STARTED", "GET_BATCH_COMPLETED", "ITERATION_STARTED")
MOMENTS = [(where, count, count - 1) for where in BEFORE_STEP for count in (2, 4, 6, 7, 8, 12)]
MOMENTS += [("ITERATION_COMPLETED", count, count) for count in (1, 5, 6, 7, 12)]
MOMENTS += [("EPOCH_STARTED", 2, 6), ("EPOCH_COMPLETED", 1, 6), ("EPOCH_COMPLETED", 2, 12)]
SET_UPS = {"alone": (), "together": tuple(TOGETHER), "rivals": tuple(WITH_RIVALS)}


@pytest.mark.parametrize(("where", "count", "saved"), MOMENTS)
@pytest.mark.parametrize("set_up", mostly_slow(SET_UPS, quick=["alone"]))
@pytest.mark.matrix
def test_an_exception_saves_and_the_restart_is_exact(set_up, where, count, saved, tmp_path):
    rows = SET_UPS[set_up] if count == 1 else without_figures(SET_UPS[set_up])
    with pytest.raises(ArithmeticError):
        script(tmp_path, rows, where, count)
    assert saved_in(tmp_path / "saved") == [saved]
    assert_identical(script(tmp_path, rows), uninterrupted(rows))


@pytest.mark.parametrize("length", [None, 4, 9])
@pytest.mark.parametrize("count", [2, 4, 5, 7, 10])
@pytest.mark.matrix
def test_so_it_is_where_only_a_new_pass_draws_random_numbers(count, length, tmp_path):
    def go(folder, fails_at=None):
        class Data(list):
            def __getitem__(self, index):
                if trainer.state.iteration + 1 == fails_at:
                    raise ArithmeticError
                return super().__getitem__(index)

        trainer, model = simple(folder)
        loader = DataLoader(Data(batches([4] * 6)), None, shuffle=True)
        trainer.run(loader, max_epochs=3, epoch_length=length)
        return model

    with pytest.raises(ArithmeticError):
        go(tmp_path / "parts", count)
    assert saved_in(tmp_path / "parts") == [count - 1]
    assert_identical(go(tmp_path / "parts"), go(tmp_path / "whole"))


@failing_on("A resumed run", "AutoResume")
def with_a_metric(rank, folder, cadence, wrap):
    def go(name, is_mended):
        trainer, model = simple(folder / name, wrap)
        seen, target = Log(), (lambda y: y) if is_mended else (lambda y: y[:, None, None])
        evaluator = tb.create_evaluator(model, {"a": Accuracy(lambda o: (o[0], target(o[1])))})
        evaluator.on(Events.COMPLETED)(lambda: seen.append(trainer.state.iteration))
        tb.Validate(evaluator, DataLoader(batches(), None), **cadence).attach(trainer)
        trainer.run(DataLoader(batches(seed=rank), None, shuffle=True), max_epochs=2)
        return model.state_dict(), seen

    with pytest.raises(ValueError, match="y must have shape"):
        go("parts", False)
    assert saved_in(folder / "parts") == [cadence.get("every_updates", 4)]
    assert_identical(go("parts", True), go("whole", True))


@pytest.mark.parametrize("cadence", [{}, {"every_updates": 3}], ids=["epochs", "updates"])
@pytest.mark.parametrize("ranks", mostly_slow([1, 2], quick=[1]))
def test_the_evaluation_whose_metric_raised_is_made_up(ranks, cadence, tmp_path):
    if ranks == 1:
        with_a_metric(0, tmp_path, cadence, lambda model: model)
    else:
        assert on_ranks(with_a_metric, tmp_path, cadence, DistributedDataParallel) == [0, 0]


@pytest.mark.parametrize("event", [tb.StepEvents.LOSS_COMPLETED, tb.StepEvents.UPDATE_STARTED])
def test_nothing_is_saved_from_inside_a_step_or_an_update(event, tmp_path):
    trainer, _ = simple(tmp_path, every=2)
    tb.GradientAccumulation(3).attach(trainer)
    trainer.on(event)(lambda: 1 / (trainer.state.iteration != 4))
    with pytest.raises(ZeroDivisionError):
        trainer.run(batches())
    assert saved_in(tmp_path) == [2]


def test_a_handler_that_needs_the_lost_output_is_named_and_does_not_keep_the_run_out(tmp_path):
    def go(fails_at):
        trainer, _ = simple(tmp_path)
        trainer.on(Events.ITERATION_COMPLETED(once=fails_at))(lambda: 1 / 0)

        @trainer.on(Events.ITERATION_COMPLETED)
        def look_at_output():
            len(trainer.state.batch), len(trainer.state.step.output)

        return trainer.run(batches()).iteration

    with pytest.raises(ZeroDivisionError):
        go(2)
    with pytest.warns(UserWarning, match="look_at_output missed iteration 2.*AttributeError"):
        assert go(99) == 4


@pytest.fixture
def ctrl_c():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def test_the_first_ctrl_c_finishes_the_iteration_saves_and_raises(ctrl_c, tmp_path, capsys):
    trainer, _ = simple(tmp_path / "parts")
    trainer.on(tb.StepEvents.LOSS_COMPLETED(once=3))(ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        trainer.run(batches(), max_epochs=2)
    assert saved_in(tmp_path / "parts") == [3]
    assert "Press Ctrl-C again" in capsys.readouterr().err
    (resumed, found), (whole, expected) = simple(tmp_path / "parts"), simple(tmp_path / "whole")
    resumed.run(batches(), max_epochs=2), whole.run(batches(), max_epochs=2)
    assert_identical(found, expected)


@pytest.mark.parametrize(
    "event",
    [
        Events.ITERATION_STARTED(every=3),
        Events.EPOCH_STARTED,
        Events.STARTED | Events.ITERATION_COMPLETED(every=3),
    ],
    ids=["before a step", "before an epoch", "at the start and after a step"],
)
def test_an_interrupted_validation_is_of_the_weights_that_it_was_due_for(event, ctrl_c, tmp_path):
    def validations(name, *, is_interrupted=False):
        (trainer, model), found = simple(tmp_path / name), Log()
        evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
        tb.Validate(evaluator, batches(seed=1)).attach(trainer, event)
        evaluator.on(Events.COMPLETED)(lambda: found.append(evaluator.state.metrics["loss"]))
        evaluator.on(Events.STARTED)(lambda: is_interrupted and len(found) == 1 and ctrl_c())
        with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
            trainer.run(batches(), max_epochs=3)
        return list(found)

    assert validations("parts", is_interrupted=True) + validations("parts") == validations("whole")


def test_the_second_acts_at_once(ctrl_c, tmp_path):
    trainer, _ = simple(tmp_path)
    trainer.on(tb.StepEvents.LOSS_COMPLETED(once=3))(lambda: (ctrl_c(), ctrl_c(), 1 / 0))
    with pytest.raises(KeyboardInterrupt):
        trainer.run(batches())
    assert saved_in(tmp_path) == []


def test_a_scripts_own_handler_of_ctrl_c_is_left_alone(ctrl_c, tmp_path):
    trainer, _ = simple(tmp_path)
    signal.signal(signal.SIGINT, lambda *_: trainer.terminate())
    trainer.on(Events.ITERATION_STARTED(once=3))(ctrl_c)
    assert trainer.run(batches()).iteration == 3
    signal.signal(signal.SIGINT, signal.default_int_handler)


def signalled_while_the_sink_is_awaited(folder):
    class Slow(tb.MemorySink):
        def commit(self):
            if trainer.state.times["COMPLETED"] and next(self.first_time, False):
                signal.raise_signal(signal.SIGTERM)

    trainer, _ = simple(folder)
    Slow.first_time = iter([True])
    tb.LossLogger(Slow()).attach(trainer)
    trainer.run(batches())


@pytest.mark.slow
def test_sigterm_is_not_swallowed_as_the_run_ends(tmp_path):
    assert in_process(signalled_while_the_sink_is_awaited, tmp_path) == 143


def slow_on_the_last_rank(rank, folder, size):
    trainer, _ = simple(folder, every_seconds=0.01 if rank == size - 1 else None, keep=9)
    trainer.on(Events.ITERATION_STARTED)(lambda: time.sleep(0.02))
    trainer.run(batches())


@pytest.mark.parametrize("size", mostly_slow([1, 2], quick=[1]))
def test_slow_steps_are_saved_by_the_clock_of_any_rank(size, tmp_path):
    if size == 1:
        slow_on_the_last_rank(0, tmp_path, 1)
    else:
        assert on_ranks(slow_on_the_last_rank, tmp_path, 2) == [0, 0]
    assert saved_in(tmp_path) == [1, 2, 3, 4]
    assert tb.AutoResume(tmp_path).every_seconds == 900
    with pytest.raises(ValueError, match="every_seconds"):
        tb.AutoResume(tmp_path, every_seconds=0)
