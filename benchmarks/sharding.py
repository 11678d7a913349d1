"""What one observation of a sharded ResNet-50 costs a rank: `python benchmarks/sharding.py`.

The ranks are gloo processes on the CPU. Each reports its own CPU time, so they may share cores.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ignite_tb_ext as tb

ROUNDS = 3


def cpu_seconds(work) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return statistics.median(times)


def on_rank(rank: int, count: int, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = Path(folder, f"store{count}").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
    mesh, weights = init_device_mesh("cpu", (count,)), torchvision.models.resnet50().parameters()
    shards = [distribute_tensor(weight.detach(), mesh, [Shard(0)]) for weight in weights]
    statistics_of, all_reduce, sent = tb.functional.gradient_statistics, dist.all_reduce, []

    def counted(tensor, *arguments):
        sent.append(tensor.nbytes)
        return all_reduce(tensor, *arguments)

    dist.all_reduce = counted
    ours = cpu_seconds(lambda: statistics_of(shards))
    gathering = cpu_seconds(lambda: statistics_of([shard.full_tensor() for shard in shards]))
    whole = sum(shard.numel() * shard.element_size() for shard in shards)
    if rank == 0:
        print(
            f"{count} ranks: {ours:.2f} s of CPU each, {ours / gathering:.1f}× that of gathering. "
            f"{len(sent) // ROUNDS} all-reduces of {sum(sent) / ROUNDS / 2**20:.1f} MiB in all, "
            f"against {len(shards)} all-gathers of {whole / 2**20:.0f} MiB."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for count in (2, 4):
            torch.multiprocessing.spawn(on_rank, (count, folder), count)
