import pytest
import torch
import torch.nn.functional as F
from ignite.engine import create_supervised_trainer

import ignite_tb_ext as tb
from tests.support import batches, mlp, sgd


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
