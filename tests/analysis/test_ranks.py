"""Two gloo processes give what one process gives on all the data."""

import os
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext import analysis
from ignite_tb_ext._distributed.shards import whole
from tests import HAS_FSDP_ON_CPU
from tests.support import assert_identical, batches, joined, mlp


def sweep(rank):
    def trainer_for(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        trainer = tb.create_trainer(model, optimizer, nn.CrossEntropyLoss())
        tb.GradientAccumulation(2).attach(trainer)
        return trainer

    def sharded(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    data = batches((8, 3) * 4)
    together = [joined(data[at : at + 2]) for at in range(0, 8, 2)]
    expected = analysis.lr_find(trainer_for(mlp()), together, 1e-2, 1e3, 20)
    assert len(expected.lrs) < 20
    for wrap in (DistributedDataParallel, sharded)[: 1 + HAS_FSDP_ON_CPU]:
        swept, plain = wrap(mlp()), wrap(mlp())
        trainer = trainer_for(swept)
        curve = analysis.lr_find(trainer, data[rank::2], 1e-2, 1e3, 20)
        assert curve.raw_losses == pytest.approx(expected.raw_losses, rel=1e-2)
        assert analysis.summary(swept, data[0][0]).parameters == 67
        trainer.run(data[rank::2])
        trainer_for(plain).run(data[rank::2])
        assert_identical(*([whole(p.detach()) for p in m.parameters()] for m in (swept, plain)))


def evaluate(rank, folder):
    """Rank 1's last batch is nothing but the sampler's repeat."""
    model = nn.Sequential(nn.Flatten(), mlp())
    x, y = torch.rand(21, 1, 2, 2), torch.randint(3, (21,))
    logits, dataset, hot = model(x).detach(), TensorDataset(x, y), F.one_hot(y, 3)
    evaluator, sink = tb.create_evaluator(model), tb.MemorySink()
    single = analysis.ClassificationInterpretation(range(3), keep=4, sink=sink)
    multi = analysis.MultiLabelInterpretation(
        range(3), keep=4, output_transform=lambda output: (output[0], F.one_hot(output[1], 3))
    )
    single.attach(evaluator)
    multi.attach(evaluator)
    evaluator.run(DataLoader(dataset, 5, sampler=DistributedSampler(dataset)))

    losses = F.cross_entropy(logits, y, reduction="none")
    np.testing.assert_array_equal(single.confusion_matrix(), confusion_matrix(y, logits.argmax(1)))
    torch.testing.assert_close(single.top_losses(), tuple(losses.topk(21)))
    for axes, index in zip(single.plot_top_losses(4).axes, losses.topk(4).indices, strict=True):
        np.testing.assert_allclose(axes.images[0].get_array()[..., 0], 255 * x[index, 0], atol=0.51)
        assert f"#{index}," in axes.get_title()
    assert len(sink.records) == (2 if rank == 0 else 0)
    matrices = multilabel_confusion_matrix(hot, logits.sigmoid() > 0.3)
    np.testing.assert_array_equal(multi.confusion_matrix(), matrices)
    own = F.softplus(logits * (1 - 2 * hot))[:, 1]
    torch.testing.assert_close(multi.top_losses(4, label=1), tuple(own.topk(4)))

    wrapped = DistributedDataParallel(model)
    loader = DataLoader(dataset, 5, sampler=DistributedSampler(dataset, shuffle=False))
    torch.testing.assert_close(analysis.predict(wrapped, loader, with_targets=True), (logits, y))
    path = folder / f"{rank}.npy"
    analysis.predict(wrapped, loader, out=path)
    if rank == 0:
        np.testing.assert_allclose(np.load(path), logits, atol=1e-6)
        analysis.predict(wrapped, x)  # alone


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    sweep(rank)
    evaluate(rank, folder)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_results_are_over_all_ranks(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    assert [path.name for path in tmp_path.glob("*.npy*")] == ["0.npy"]
