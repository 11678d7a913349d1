"""Run by `test_recipes_on_two_ranks.py`, as `<rank> <folder> <ddp or fsdp>`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ignite_tb_ext as tb
from ignite_tb_ext._distributed.shards import whole
from tests.support import batches, mlp

WINDOWS = [batches((5, 3), seed=seed) for seed in range(3)]  # a batch for each rank


def train(model, data):
    loss_fn = nn.CrossEntropyLoss()
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), lr=1), loss_fn)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(loss_fn)})
    averaging, table = tb.WeightAveraging(2, evaluator), tb.EpochTable()
    phases = tb.Phases([tb.Phase(1), tb.Phase(1.7, None, torch.optim.Adam(model.parameters()))])
    validate = tb.Validate(evaluator, data, each_iteration=True)
    for handler in (tb.OneCycle(0.1), phases, averaging, table, validate):
        handler.attach(trainer)
    trainer.run(data)
    averaging.copy_to_model()
    history = [{k: v for k, v in row.items() if k != "time"} for row in table.history]
    return {"history": history, "average": [whole(p).detach() for p in model.parameters()]}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    if sys.argv[3] == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(mlp())
    else:
        wrapped = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
    torch.save(train(wrapped, [window[rank] for window in WINDOWS]), f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
