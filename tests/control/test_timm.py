"""timm's schedulers, and its learning rates by layer."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events

import ignite_tb_ext as tb
from tests.support import batches, mlp

scheduler = pytest.importorskip("timm.scheduler")


def layered():
    model = mlp()
    groups = [
        {"params": model[at].parameters(), "lr_scale": scale} for at, scale in ((0, 0.5), (2, 1))
    ]
    optimizer = torch.optim.SGD(groups, 0.1)
    return tb.create_trainer(model, optimizer, F.cross_entropy), optimizer


def rates_of(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_scheduler_gives_the_rates_of_timms_own_loop(in_epochs):
    def cosine(optimizer):
        return scheduler.CosineLRScheduler(optimizer, 10, warmup_t=2, t_in_epochs=in_epochs)

    theirs, wanted, found = cosine(layered()[1]), [], []
    for update in range(1, 13):
        wanted.append(rates_of(theirs.optimizer))
        theirs.step_update(update)
        if update % 4 == 0:
            theirs.step(update // 4)
    trainer, optimizer = layered()
    tb.Schedule(cosine(optimizer)).attach(trainer)
    trainer.on(Events.ITERATION_STARTED)(lambda: found.append(rates_of(optimizer)))
    trainer.run(batches(), max_epochs=3)
    assert found == wanted


def test_only_its_plateau_scheduler_takes_a_metric():
    trainer, optimizer = layered()
    with pytest.raises(TypeError, match="needs no metric"):
        tb.Schedule(scheduler.CosineLRScheduler(optimizer, 10), metric="loss")
    plateau = scheduler.PlateauLRScheduler(optimizer, 0.5, patience_t=0, mode="min")
    evaluator = tb.create_evaluator(mlp(), {"loss": tb.WeightedMean(F.cross_entropy)})
    for handler in (tb.Validate(evaluator, batches()), tb.Schedule(plateau, metric="loss")):
        handler.attach(trainer)
    trainer.run(batches(), max_epochs=3)
    assert rates_of(optimizer)[1] == 0.025


def test_one_cycle_and_the_sweep_keep_the_decay_by_layer():
    (trainer, optimizer), found = layered(), []
    first, second = tb.lr_find(trainer, batches(), steps=20).group_lrs[3]
    assert first == pytest.approx(second / 2)
    tb.OneCycle(0.1).attach(trainer)
    trainer.on(Events.ITERATION_COMPLETED)(lambda: found.append(rates_of(optimizer)))
    trainer.run(batches(), max_epochs=2)
    assert [first / second for first, second in found] == pytest.approx([0.5] * 8)
