import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import Checkpoint

import ignite_tb_ext as tb
from tests.support import Log, batches, mlp, sgd


def grouped(model, rate=0.1):
    return torch.optim.SGD(
        [{"params": model[0].parameters(), "lr": rate / 10}, {"params": model[2].parameters()}],
        rate,
    )


def rates(*handlers, optimizer=grouped, data=None, **length):
    optimizer, used = optimizer(model := mlp()), []
    optimizer.register_step_pre_hook(
        lambda *_: used.extend(float(g["lr"]) for g in optimizer.param_groups)
    )
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    for handler in handlers:
        handler.attach(trainer)
    trainer.run(data or batches([4] * 7), **length)
    return used


def of_transformers(name, count, **options):
    schedule = getattr(pytest.importorskip("transformers"), name)
    scheduler, found = schedule(optimizer := grouped(mlp()), **options), []
    for _ in range(count):
        found += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return pytest.approx(found)


@pytest.mark.parametrize("shape", ["cosine", "linear"])
def test_the_rates_are_transformers_warm_up_stable_decay(shape):
    schedule = tb.WarmupDecay(0.25, 0.3, shape=shape)
    found = rates(schedule, tb.GradientAccumulation(2), max_epochs=5)  # four updates in an epoch
    options = {"num_warmup_steps": 5, "num_decay_steps": 6, "num_training_steps": 20}
    assert found == of_transformers("get_wsd_schedule", 20, decay_type=shape, **options)


@pytest.mark.parametrize("decay", [1, 0.9])
def test_a_decay_over_the_rest_is_the_usual_cosine(decay):
    found = rates(tb.WarmupDecay(0.1, decay), tb.MaxUpdates(30), data=iter(batches([4] * 40)))
    options = {"num_warmup_steps": 3, "num_training_steps": 30}
    assert found == of_transformers("get_cosine_schedule_with_warmup", 30, **options)


def test_lengths_in_updates_a_floor_and_a_rate_that_is_a_tensor():
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), torch.tensor(1.0))

    found = rates(tb.WarmupDecay(2, 4, shape="linear", final=0.2), optimizer=optimizer)
    assert found == pytest.approx([0, 0.5, 1, 1, 0.8, 0.6, 0.4])


def test_a_second_run_has_the_same_peak_unless_the_script_sets_another():
    trainer = tb.create_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
    tb.WarmupDecay(0, 0.5).attach(trainer)
    peaks = []
    trainer.on(tb.StepEvents.UPDATE_STARTED(once=1))(
        lambda: peaks.append(optimizer.param_groups[0]["lr"])
    )
    trainer.run(batches())
    trainer.run(batches())
    optimizer.param_groups[0]["lr"] = 0.3
    trainer.run(batches())
    assert peaks == [0.1, 0.1, 0.3]


def test_a_rate_that_is_edited_before_a_restart_wins(tmp_path):
    rates(tb.WarmupDecay(2, 0), tb.AutoResume(tmp_path), max_epochs=1)
    with pytest.warns(UserWarning, match="the script has been edited"):
        found = rates(
            tb.WarmupDecay(2, 0),
            tb.AutoResume(tmp_path),
            optimizer=lambda m: grouped(m, 0.5),
            max_epochs=2,
        )
    assert found == pytest.approx([0.05, 0.5] * 7)


def test_wrong_set_ups_name_the_fix():
    with pytest.raises(ValueError, match="more than the whole run"):
        tb.WarmupDecay(0.5, 0.6)
    with pytest.raises(ValueError, match="whole number of updates"):
        tb.WarmupDecay(2.5)
    with pytest.raises(ValueError, match="needs the length of the run"):
        rates(tb.WarmupDecay(), data=iter(batches()))
    with pytest.raises(ValueError, match="already decides the learning rate"):
        rates(tb.WarmupDecay(), tb.OneCycle(0.1))


def stage(model, optimizer, handler, **options):
    used = []
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy, **options)
    handler.attach(trainer)
    with optimizer.register_step_pre_hook(lambda o, *_: used.append(o.param_groups[0]["lr"])):
        trainer.run(batches([4] * 24))
    return used


@pytest.mark.parametrize("first", [tb.WarmupDecay, lambda: tb.OneCycle(0.5)])
@pytest.mark.parametrize(("edit", "peak"), [(None, 0.1), (0.001, 0.001)])
def test_a_later_stage_reaches_the_rate_that_the_script_has_set(first, edit, peak):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    stage(model, optimizer, first())
    if edit:
        optimizer.param_groups[0]["lr"] = edit
    assert max(stage(model, optimizer, tb.WarmupDecay())) == peak


def test_an_optimizer_that_is_loaded_with_two_rates_is_refused():
    model = mlp()
    earlier, loaded = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    stage(model, earlier, tb.WarmupDecay())
    loaded.load_state_dict(earlier.state_dict())
    with pytest.raises(ValueError, match="Set both"):
        stage(model, loaded, tb.WarmupDecay())
    loaded.param_groups[0].update(lr=0.001, initial_lr=0.001)
    assert max(stage(model, loaded, tb.WarmupDecay())) == 0.001


def test_a_warm_up_counts_the_updates_of_an_engine_that_accumulates_by_itself():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 1.0)
    used = stage(model, optimizer, tb.WarmupDecay(4, 0), gradient_accumulation_steps=4)
    assert used == [0, 0.25, 0.5, 0.75, 1, 1]


@pytest.mark.parametrize("make", [tb.WarmupDecay, lambda: tb.OneCycle(0.5)])
def test_a_rate_that_the_script_sets_in_mid_run_is_refused(make):
    optimizer = sgd(model := mlp())
    make().attach(trainer := create_supervised_trainer(model, optimizer, F.cross_entropy))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: optimizer.param_groups[0].update(lr=1e-3))
    with pytest.raises(RuntimeError, match="the script has changed it"):
        trainer.run(batches(), max_epochs=2)


@pytest.mark.parametrize("how", ["before", "beside AutoResume", "at the start"])
def test_a_run_from_ignites_checkpoint_does_not_warm_up_again(how, tmp_path):
    def parts():
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 1.0)
        trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
        tb.WarmupDecay(6, 0).attach(trainer)
        return {"optimizer": optimizer, "trainer": trainer}

    first, second, used = parts(), parts(), []
    first["trainer"].add_event_handler(Events.EPOCH_COMPLETED(once=1), Checkpoint(first, tmp_path))
    first["trainer"].run(batches(), max_epochs=2)
    Checkpoint.load_objects(second, tmp_path / "checkpoint_4.pt")
    if how == "beside AutoResume":
        tb.AutoResume(tmp_path / "empty").attach(second["trainer"])
    elif how == "at the start":
        vars(state := second["trainer"].state).update(iteration=0, epoch=0)
        second["trainer"].on(Events.STARTED)(lambda: vars(state).update(iteration=4, epoch=1))
    second["optimizer"].register_step_pre_hook(lambda o, *_: used.append(o.param_groups[0]["lr"]))
    second["trainer"].run(batches(), max_epochs=2)
    assert used == [4 / 6, 5 / 6, 1, 1]


@pytest.mark.parametrize("first", [tb.WarmupDecay, lambda: tb.OneCycle(0.5)])
def test_a_later_stage_has_the_same_rates_if_a_restart_has_skipped_the_first(first, tmp_path):
    def second_stage():
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
        for handler in (first(), tb.AutoResume(tmp_path)):
            handler.attach(trainer)
        trainer.run(batches())
        return stage(model, optimizer, tb.WarmupDecay())

    assert second_stage() == second_stage()


def test_a_warm_up_goes_on_in_a_second_run():
    optimizer, used = torch.optim.SGD((model := mlp()).parameters(), 1.0), []
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    for handler in (tb.WarmupDecay(8, 0), tb.GradientAccumulation(lambda _: 2)):
        handler.attach(trainer)
    optimizer.register_step_pre_hook(lambda o, *_: used.append(o.param_groups[0]["lr"]))
    for epochs in (1, 3):
        trainer.run(batches(), max_epochs=epochs)
    assert used == [update / 8 for update in range(6)]


def rates_seen(trainer):
    seen = Log()

    @trainer.on(tb.StepEvents.UPDATE_STARTED)
    def note():
        seen.append([group["lr"] for group in trainer.state.step.optimizers[0].param_groups])

    return seen


def test_each_phases_optimizer_keeps_its_own_peak_for_the_next_run():
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    adam = torch.optim.Adam(model.parameters(), 1e-3)
    tb.Phases([tb.Phase(1), tb.Phase(1, optimizer=adam)]).attach(trainer)
    tb.WarmupDecay(0, 0.25).attach(trainer)
    seen = rates_seen(trainer)
    trainer.run(batches())
    trainer.run(batches())
    assert seen[8:] == seen[:8] == [[0.1]] * 4 + [[1e-3]] * 3 + [[5e-4]]


def test_so_does_a_group_that_was_added():
    model = mlp()
    trainer = tb.create_trainer(model, optimizer := sgd(model[0]), F.cross_entropy)
    tb.WarmupDecay(0, 0.5).attach(trainer)
    group = {"params": model[-1].parameters(), "lr": 0.01}
    with trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=1), lambda: optimizer.add_param_group(group)
    ):
        trainer.run(batches())
    seen = rates_seen(trainer)
    trainer.run(batches())
    assert seen[0] == [0.1, 0.01]


@pytest.mark.parametrize("stop", [2, 99])
def test_a_rate_that_is_set_as_the_run_starts_is_the_peak(stop, tmp_path):
    def run(stop):
        trainer = tb.create_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
        trainer.on(Events.STARTED)(lambda: optimizer.param_groups[0].update(lr=0.5))
        tb.WarmupDecay(0.5, 0).attach(trainer)
        tb.AutoResume(tmp_path, every=1).attach(trainer)
        trainer.on(Events.ITERATION_COMPLETED(once=stop))(trainer.interrupt)
        seen = rates_seen(trainer)
        trainer.run(batches(), max_epochs=2)
        return [rate for (rate,) in seen]

    assert run(stop) + run(99) == [0, 0.125, 0.25, 0.375, 0.5, 0.5, 0.5, 0.5]


def test_a_handler_that_starts_a_second_run_finds_the_scripts_own_rate():
    trainer = tb.create_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
    group = optimizer.param_groups[0]
    trainer.on(Events.STARTED)(lambda: group.update(lr=group["lr"] / 2))
    tb.WarmupDecay(0, 0.5).attach(trainer)
    seen = rates_seen(trainer)
    trainer.run(batches())
    trainer.run(batches())
    assert seen[::4] == [[0.05], [0.025]]
