"""One of the two processes of a test in `test_prediction_table.py`."""

import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ignite_tb_ext as tb
from tests import HAS_FSDP_ON_CPU, wandb_run
from tests.support import batches, mlp, sgd


def main(folder, rank):
    mesh = init_device_mesh("cpu", (2,))
    model = fully_shard(mlp(), mesh=mesh) if HAS_FSDP_ON_CPU else DistributedDataParallel(mlp())
    trainer = tb.create_trainer(model, sgd(model, lr=0.0), nn.CrossEntropyLoss())
    data = TensorDataset(torch.arange(21.0), 10 * torch.arange(21.0))
    samplers = {
        "padded": DistributedSampler(data, shuffle=False),
        "shuffled": DistributedSampler(data),
        "strided": range(rank, 21, 2),
        "replicated": None,
        "all": DistributedSampler(data),
    }
    number = tb.views.Number()
    with wandb_run.offline_run(folder) if rank == 0 else nullcontext(), tb.WandbSink() as sink:
        for tag, sampler in samplers.items():
            evaluator, n = tb.create_evaluator(nn.Identity()), 99 if tag == "all" else 8
            tb.PredictionTable(sink, number, number, n=n, tag=tag).attach(evaluator)
            tb.Validate(evaluator, DataLoader(data, 3, sampler=sampler)).attach(trainer)
        tb.RunConfig(sink).attach(trainer)
        tb.ModelArtifact(sink).attach(trainer)
        trainer.run(batches(), max_epochs=2)
    assert sink.dropped == 0


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/group", world_size=2, rank=rank)
    main(sys.argv[1], rank)
    dist.destroy_process_group()
