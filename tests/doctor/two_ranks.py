"""What each of two gloo ranks runs for `test_ranks.py`: RANK FOLDER."""

import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests import HAS_FSDP_ON_CPU
from tests.doctor.support import examined, learnable, network, trainer_for
from tests.support import batches, mlp

SIZES = (3, 12, 5), (9, 4, 7)


def sharded(model):
    if not HAS_FSDP_ON_CPU:
        return DistributedDataParallel(model)
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def diagnose(wrap, data, *handlers, **options):
    model = wrap(network(lambda x: x + 0 * (100 - x).log()))
    trainer = trainer_for(model, *handlers)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        doctor = examined(trainer, data, **options)
    return {
        "findings": [[f.code, f.iteration, f.where] for f in doctor.findings],
        "messages": [finding.message for finding in doctor.findings],
        "end": trainer.state.iteration,
        "warnings": sum("Doctor" in str(each.message) for each in caught),
    }


def signals(wrap, rank):
    with tb.MemorySink() as sink:
        observers = tb.GradientNoiseScale, tb.UpdateRatios, tb.ActivationStats
        handlers = [kind(sink, every=1) for kind in observers]
        trainer = trainer_for(wrap(mlp()), tb.GradientAccumulation(3), *handlers)
        trainer.run(batches(SIZES[rank], seed=rank))
    return {tag: series[-1][1] for tag, series in sink.scalars.items()}


def main(rank, folder):
    def data(outlier=None):
        found = learnable(100, seed=rank)
        if rank == 1 and outlier is not None:
            found[32][0][0] = outlier
        return found

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    ddp, stop = DistributedDataParallel, {"stop_on": {"non_finite", "rank"}}

    class OnOneRank(tb.Rule):
        code = "rank"

        def examine(self, signals):
            if rank == 1 and signals.iteration >= 75:
                yield tb.Finding(self.code, signals.iteration, "data", "Only rank 1 sees this.")

    stop["rules"] = [OnOneRank()]
    results = {
        "module": diagnose(ddp, data(1e3), **stop),
        "skipped": diagnose(ddp, data(1e3), tb.SkipNonFinite(), **stop),
        "input": diagnose(sharded, data(torch.nan), **stop),
        "one rank": diagnose(ddp, data(), **stop),
        "ddp": signals(ddp, rank),
        "fsdp": signals(sharded, rank),
    }
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
