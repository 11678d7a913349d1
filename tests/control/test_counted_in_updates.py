"""`MaxUpdates`, `Schedule`, and the cadences that go by updates."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import LinearCyclicalScheduler
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.support import Log, assert_identical, batches, joined, mlp, relative_error, sgd, steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The epoch parameter")


def make(*handlers, schedule=None):
    """The trainer, its model, and the list that gets `(iteration, rate)` for each update."""
    model, seen = mlp(dtype=torch.float64), Log()
    trainer = tb.create_trainer(model, optimizer := sgd(model), F.cross_entropy)
    for handler in (*handlers, *([schedule(optimizer)] if schedule else [])):
        handler.attach(trainer)

    @trainer.on(tb.StepEvents.UPDATE_STARTED)
    def note():
        seen.append((trainer.state.iteration, optimizer.param_groups[0]["lr"]))

    return trainer, model, seen


def data(count=6):
    return batches([4] * count, torch.float64)


class Stream:
    def __iter__(self):
        return iter(data())


def plain_loop(updates, window, scheduler):
    model, given = mlp(dtype=torch.float64), data()
    scheduler = scheduler(optimizer := sgd(model))
    windows = [joined(given[at : at + window]) for at in range(0, len(given), window)]
    for x, y in itertools.islice(itertools.cycle(windows), updates):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


@pytest.mark.parametrize("source", [data, Stream])
@pytest.mark.parametrize(("updates", "window"), [(20, 4), (7, 4), (6, 1), (2, 1), (13, 1), (5, 9)])
def test_max_updates_makes_that_many_and_gives_one_cycle_its_length(updates, window, source):
    handlers = tb.MaxUpdates(updates), tb.GradientAccumulation(window), tb.OneCycle(0.1)
    (trainer, model, seen), completed = make(*handlers), []
    trainer.add_event_handler(Events.COMPLETED, lambda: completed.append(len(seen)))
    trainer.run(source())
    assert completed == [updates]
    expected = plain_loop(updates, window, lambda o: lr_scheduler.OneCycleLR(o, 0.1, updates))
    assert relative_error(model.state_dict(), expected) < 1e-12


def test_it_ends_an_endless_stream_and_a_window_that_is_a_function():
    trainer, _, seen = make(tb.MaxUpdates(5), tb.GradientAccumulation(lambda e: e.state.iteration))
    trainer.run(itertools.cycle(data()))
    assert steps(seen) == [1, 3, 7, 15, 31]


@pytest.mark.parametrize(
    ("limit", "made"),
    [
        ({"max_epochs": 2}, 12),
        ({"max_epochs": 9}, 15),
        ({"max_iters": 8}, 8),
        ({"max_iters": 99}, 15),
    ],
)
def test_a_limit_given_to_run_holds_too_and_the_trainer_can_run_again(limit, made):
    trainer, _, seen = make(tb.MaxUpdates(15))
    trainer.run(data(), **limit)
    assert len(seen) == made
    trainer.run(data(), **limit)
    assert steps(seen) == [*range(1, made + 1)] * 2


def test_a_terminated_run_goes_on_to_the_same_end():
    trainer, _, seen = make(tb.MaxUpdates(15))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=8), trainer.terminate)
    trainer.run(data())
    trainer.run(data())
    assert steps(seen) == list(range(1, 16))


def test_a_skipped_update_does_not_count_and_endless_skips_raise():
    bad = [(torch.full((2, 4), torch.nan).double(), torch.zeros(2).long())]
    schedule = lambda optimizer: tb.Schedule(lr_scheduler.ExponentialLR(optimizer, 0.5))  # noqa: E731
    trainer, _, seen = make(tb.MaxUpdates(3), tb.SkipNonFinite(), schedule=schedule)
    trainer.run(data(1) + bad)
    assert seen == [(1, 0.1), (3, 0.05), (5, 0.025)]
    trainer, _, _ = make(tb.MaxUpdates(3), tb.GradientAccumulation(4, drop_last=True))
    with pytest.raises(RuntimeError, match="never end"):
        trainer.run(data(2))


@pytest.mark.parametrize("crash_at", [None, 4, 9, 13])
@pytest.mark.parametrize("first", [3, 4, 7])
@pytest.mark.matrix
def test_the_count_and_the_schedule_go_on_across_restarts(first, crash_at, tmp_path):
    def run(folder, updates, crash_at=None):
        schedule = lambda o: tb.Schedule(lr_scheduler.MultiStepLR(o, [2, 5, 8], 0.5))  # noqa: E731
        resume = tb.AutoResume(tmp_path / folder, every_updates=1)
        handlers = tb.MaxUpdates(updates), tb.GradientAccumulation(4), resume
        trainer, model, seen = make(*handlers, schedule=schedule)
        trainer.on(Events.ITERATION_STARTED(lambda _, at: at == crash_at))(lambda: 1 / 0)
        try:
            trainer.run(DataLoader(TensorDataset(*joined(data())), 4, shuffle=True))
        except ZeroDivisionError:
            return run(folder, updates)[0], None
        return model, seen

    expected, _ = run("whole", 9)
    model, _ = run("parts", first, crash_at)
    again, seen = run("parts", first)
    assert seen == []
    assert_identical(again, model)
    assert_identical(run("parts", 9)[0], expected)


def test_a_run_that_ignite_resumes_is_told_that_the_count_is_lost():
    trainer, _, _ = make(tb.MaxUpdates(15))
    trainer.load_state_dict({"epoch": 1, "epoch_length": 6, "max_epochs": 3})
    with pytest.warns(UserWarning, match="counts from 0"):
        trainer.run(data())


@pytest.mark.parametrize(
    ("updates", "options", "expected"),
    [
        (7, {}, [6, 12, 18, 22]),
        (4, {}, [6, 12]),
        (6, {"every_epochs": 2}, [12, 18]),
        (7, {"every_updates": 3}, [10, 18, 22]),
        (6, {"every_updates": 3}, [10, 18]),
    ],
)
@pytest.mark.parametrize("source", [data, Stream])
def test_validate_goes_by_updates_and_sees_the_final_weights(
    updates, options, expected, source, sink
):
    trainer, model, _ = make(tb.MaxUpdates(updates), tb.GradientAccumulation(4))
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    tb.Validate(evaluator, data(1), **options).attach(trainer)
    tb.MetricsLogger(sink).attach(evaluator)
    trainer.run(source())
    assert steps(sink.scalars["valid/loss"]) == expected
    x, y = data(1)[0]
    assert evaluator.state.metrics["loss"] == pytest.approx(F.cross_entropy(model(x), y).item())


def test_auto_resume_saves_by_updates(tmp_path):
    resume = tb.AutoResume(tmp_path, every=2, every_updates=3, keep=9)
    make(tb.GradientAccumulation(4), resume)[0].run(data(), max_epochs=4)
    assert sorted(int(path.stem[-3:]) for path in tmp_path.glob("*.pt")) == [10, 18, 24]


def gan(**options):
    nets = mlp(2, 4), mlp(4, 1)
    optimizers = list(map(sgd, nets))
    return tb.create_gan_trainer(*nets, *optimizers, latent_dim=2, **options), optimizers


@pytest.mark.parametrize(("only", "iterations"), [(None, 9), ("critic", 3)])
def test_of_a_gan_each_scheduler_follows_its_own_optimizer(only, iterations):
    trainer, optimizers = gan(critic_steps=3)
    schedulers = [lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for handler in (*map(tb.Schedule, schedulers), tb.MaxUpdates(3, only=only)):
        handler.attach(trainer)
    assert trainer.run(batches()).iteration == iterations
    assert [scheduler.last_epoch for scheduler in schedulers] == [iterations // 3, iterations]


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=3),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=2), lr_scheduler.ExponentialLR(o, 0.8)], [3]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_is_stepped_once_for_each_update_and_saved(kind, tmp_path):
    for epochs in (1, 4):
        handlers = tb.GradientAccumulation(4), tb.AutoResume(tmp_path)
        trainer, model, _ = make(*handlers, schedule=lambda o: tb.Schedule(SCHEDULERS[kind](o)))
        trainer.run(data(), max_epochs=epochs)
    assert relative_error(model.state_dict(), plain_loop(8, 4, SCHEDULERS[kind])) < 1e-12


def test_per_epoch_and_on_an_engine_of_ignites():
    optimizer = sgd(model := mlp())
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    tb.StepEventsAdapter(model, optimizer).attach(trainer)
    tb.Schedule(lr_scheduler.ExponentialLR(optimizer, 0.5), "epoch").attach(trainer)
    tb.Schedule(lr_scheduler.StepLR(optimizer, 6, 0.1)).attach(trainer)
    trainer.run(batches(), max_epochs=3)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.5**3 * 0.1**2)


def test_a_plateau_scheduler_is_given_each_evaluations_metric(sink):
    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.5)

    trainer, model, seen = make(schedule=lambda optimizer: tb.Schedule(plateau(optimizer)))
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    tb.Validate(evaluator, data(1)).attach(trainer)
    tb.Validate(tb.create_evaluator(model), data(1), name="other").attach(trainer)
    tb.MetricsLogger(sink).attach(evaluator)
    trainer.run(data(1), max_epochs=4)
    reference, rates = plateau(optimizer := sgd(mlp())), []
    for _, loss in sink.scalars["valid/loss"]:
        rates.append(optimizer.param_groups[0]["lr"])
        reference.step(loss)
    assert [rate for _, rate in seen] == rates == [0.1, 0.1, 0.05, 0.025]


@pytest.mark.parametrize(
    ("others", "schedule", "message"),
    [
        ([tb.OneCycle(0.1)], lambda o: lr_scheduler.StepLR(o, 1), "OneCycle already decides"),
        ([], lambda o: lr_scheduler.StepLR(sgd(mlp()), 1), "not one of this trainer's"),
        ([], lr_scheduler.ReduceLROnPlateau, "Attach Validate"),
        ([], lambda o: LinearCyclicalScheduler(o, "lr", 0, 1, 4), "a handler itself"),
        ([tb.Phases([tb.Phase(1)]), tb.MaxUpdates(3)], None, "sets the length of this run"),
    ],
)
def test_a_wrong_set_up_is_refused(others, schedule, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(*others, schedule=schedule and (lambda o: tb.Schedule(schedule(o))))[0].run(data())


def test_data_that_runs_out_ends_the_run_with_a_warning():
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    tb.MaxUpdates(20).attach(trainer)
    trainer.on(Events.EPOCH_STARTED(once=5))(lambda: pytest.fail("it would never end"))
    ignites = pytest.warns(UserWarning, match="Data iterator")
    with ignites, pytest.warns(UserWarning, match="run out after 4 of 20 updates"):
        assert trainer.run(iter(batches())).iteration == 4


def test_the_next_run_is_a_new_one_whatever_its_length():
    trainer, _, seen = make(tb.MaxUpdates(7))
    trainer.run(data := batches(dtype=torch.float64))
    trainer.run(data, max_epochs=5)
    assert len(seen) == 14
