"""Validation on several ranks gives one process's metrics, although the sampler repeats samples."""

import ignite.distributed as idist
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, create_supervised_evaluator
from ignite.metrics import Accuracy, EpochMetric, Loss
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


def with_other_habits(rank, folder):
    ((x, y),) = batches((9,))
    data = TensorDataset(x, y)
    for size in (2, 3):  # with 2, the repeat is a batch of its own
        loader = DataLoader(data, size, sampler=DistributedSampler(data, shuffle=False))
        model, seen, gather = DistributedDataParallel(mlp()), [], idist.all_gather

        def step(engine, batch, model=model, seen=seen):
            seen.extend(batch[1].tolist())
            return model(batch[0]).detach(), batch[1]

        EpochMetric(lambda p, y: F.cross_entropy(p, y).item()).attach(own := Engine(step), "loss")
        trainer = tb.create_trainer(model, sgd(model, lr=0), F.cross_entropy)
        tb.Validate(own, loader).attach(trainer)
        trainer.run(loader)
        assert seen == y[rank::2].tolist()
        wanted = {"loss": pytest.approx(F.cross_entropy(mlp()(x), y).item())}
        assert own.state.metrics == wanted == tb.evaluate(own, loader)
        assert idist.all_gather is gather
    if torch.__version__ >= "2.8":
        model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
        loader = DataLoader(data, 2, sampler=DistributedSampler(data))
        trainer = tb.create_trainer(model, sgd(model, lr=0), F.cross_entropy)
        evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
        for handler in (tb.Validate(evaluator, loader), tb.AutoResume(folder / "saved")):
            handler.attach(trainer)
        trainer.run(loader)
        assert evaluator.state.metrics == wanted


@pytest.mark.slow
def test_metrics_that_gather_and_steps_that_keep_count_see_each_sample_once(tmp_path):
    assert on_ranks(with_other_habits, tmp_path) == [0, 0]
