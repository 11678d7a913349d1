"""Validation on several ranks gives one process's metrics, although the sampler repeats samples."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import create_supervised_evaluator
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ignite_tb_ext as tb
from tests.processes import on_ranks
from tests.support import batches, mlp, sgd


def on_two_ranks(rank, folder):
    ((x, y),) = batches((11,))
    logits, data = mlp()(x), TensorDataset(x, y)
    loss = F.cross_entropy(logits, y).item()
    wanted = {"loss": loss, "ignites": loss, "accuracy": (logits.argmax(1) == y).sum().item() / 11}
    for kind in ["ddp", "ignite", *["fsdp"] * (torch.__version__ >= "2.8")]:
        for size in (1, 4, 5):  # with 1 and 5, the repeat is a batch of its own
            mesh = init_device_mesh("cpu", (2,))
            model = (
                fully_shard(mlp(), mesh=mesh) if kind == "fsdp" else DistributedDataParallel(mlp())
            )
            loader = DataLoader(data, size, sampler=DistributedSampler(data))
            metrics = {
                "loss": tb.WeightedMean(nn.CrossEntropyLoss()),
                "ignites": Loss(F.cross_entropy),
                "accuracy": Accuracy(),
            }
            create = create_supervised_evaluator if kind == "ignite" else tb.create_evaluator
            evaluator = create(model, metrics)
            trainer = tb.create_trainer(model, sgd(model, lr=0), F.cross_entropy)
            for handler in (tb.Validate(evaluator, loader), tb.EMA()):
                handler.attach(trainer)
            assert trainer.run(loader, max_epochs=2).iteration == 2 * len(loader)
            of_average = {f"ema_{name}": value for name, value in wanted.items()}
            assert evaluator.state.metrics == pytest.approx(wanted | of_average), (kind, size)
    direct = tb.create_evaluator(mlp(), {"accuracy": Accuracy()}).run(loader)
    assert direct.metrics["accuracy"] == pytest.approx(wanted["accuracy"])


@pytest.mark.slow
def test_every_metric_is_that_of_one_process(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]
