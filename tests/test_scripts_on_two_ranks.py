"""What scripts do under DDP: add up their losses, score their own data, and leave layers out."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

import ignite_tb_ext as tb
from tests.doctor.support import Net, learnable
from tests.processes import on_ranks
from tests.support import values

pytestmark = pytest.mark.slow


def adding_up_losses(rank, folder):
    model, means = DistributedDataParallel(nn.Linear(4, 3)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss.detach()

    def add_up(engine):
        dist.all_reduce(engine.state.output)
        means.append(engine.state.output.item() / 2)

    for trainer in Engine(step), tb.create_trainer(model, optimizer, F.cross_entropy):
        means.clear()
        trainer.add_event_handler(Events.ITERATION_COMPLETED, add_up)
        tb.LossLogger(sink := tb.MemorySink(), every=1).attach(trainer)
        trainer.run(learnable(4, seed=rank))
        assert rank or values(sink.scalars["train/loss"]) == pytest.approx(means)


def scoring_own_data(rank, folder):
    model = DistributedDataParallel(nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer, evaluator = tb.create_trainer(model, optimizer, F.cross_entropy), Engine(lambda *_: 0)
    score = evaluator.on(Events.EPOCH_COMPLETED)
    score(lambda e: e.state.metrics.update(loss=(2 * rank - 1) * trainer.state.epoch))
    tb.Validate(evaluator, [0]).attach(trainer)
    tb.Schedule(ReduceLROnPlateau(optimizer, patience=0, threshold=0)).attach(trainer)
    trainer.run(learnable(2, seed=rank), max_epochs=3)
    assert optimizer.param_groups[0]["lr"] == 0.1  # rank 0's loss falls


def leaving_a_head_out(rank, folder):
    def run(net, x):
        return net.body(x) + (net.head(x) if trainer.state.iteration == 4 else 0)

    net = Net(run, body=nn.Linear(4, 3), head=nn.Linear(4, 3))
    model = DistributedDataParallel(net, find_unused_parameters=True)
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.1), F.cross_entropy)
    tb.GradientAccumulation(3).attach(trainer)
    had_gradient = []
    note = trainer.on(tb.StepEvents.BACKWARD_COMPLETED)
    note(lambda: had_gradient.append(net.head.weight.grad is not None))
    trainer.run(learnable(4, seed=rank), max_epochs=2)
    assert had_gradient == [False, True, False, False]


@pytest.mark.parametrize("script", [adding_up_losses, scoring_own_data, leaving_a_head_out])
def test_it_gives_the_right_result(script, tmp_path):
    assert on_ranks(script, tmp_path) == [0, 0]
