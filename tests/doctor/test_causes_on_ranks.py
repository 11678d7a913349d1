import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests.doctor.support import (
    Net,
    by_hand,
    codes,
    descend,
    learnable,
    network,
    trainer_for,
)
from tests.processes import on_ranks

pytestmark = pytest.mark.slow


def mistakes(rank, folder):
    def found(call, seed=rank):
        model = DistributedDataParallel(network())
        trainer = by_hand(
            model, lambda x, y, o: call(model, lambda m: descend(F.cross_entropy(m(x), y), o))
        )
        return codes(trainer, learnable(8, seed=seed))

    def unsynchronised(model, step):
        with model.no_sync():
            return step(model)

    assert found(lambda model, step: step(model)) == []
    assert found(lambda model, step: step(model.module)) == ["replicas_differ"]
    assert found(unsynchronised) == ["replicas_differ"]
    assert found(lambda model, step: step(model), seed=0) == ["same_data"]


def test_ranks_that_drift_or_share_their_data(tmp_path):
    assert on_ranks(mistakes, tmp_path) == [0, 0]


def collective_in_forward(rank, folder):
    def run(net, x):
        dist.all_reduce(count := torch.ones(()))
        return net.body(x * count).softmax(1) if rank else net.body(x * count)

    trainer = trainer_for(
        DistributedDataParallel(Net(run, body=network())), doctor := tb.Doctor(every=2)
    )
    before = tb.preflight(trainer, learnable(8, seed=rank), verbose=False)
    trainer.run(learnable(8, seed=rank))
    assert (
        [f.code for f in before] == [f.code for f in doctor.findings] == ["activation_before_loss"]
    )
    assert "needs the other ranks" in doctor.cannot_run["samples_mixed"]


def test_a_probe_makes_no_collective_and_all_ranks_share_one_ranks_finding(tmp_path):
    assert on_ranks(collective_in_forward, tmp_path) == [0, 0]


def replayed_steps(rank, folder):
    """A step is replayed if the run is too short to have one watched, or the model is compiled."""
    data = learnable(8, seed=rank)
    assert codes(trainer_for(DistributedDataParallel(network())), data, every=25) == []
    compiled = torch.compile(DistributedDataParallel(network()), backend="eager")
    assert codes(trainer_for(compiled), data) == []


def test_the_doctors_own_replay_does_not_pass_for_a_step_that_bypasses_ddp(tmp_path):
    assert on_ranks(replayed_steps, tmp_path) == [0, 0]
