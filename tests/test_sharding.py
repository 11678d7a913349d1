"""Tensor parallelism, hybrid sharding and groups within the world, on real gloo processes."""

import math
import time
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ignite_tb_ext as tb
from ignite_tb_ext._distributed import lockstep
from ignite_tb_ext._distributed.shards import whole
from tests.functional.test_histograms import SHAPES, assert_exact
from tests.functional.test_statistics import in_plain_torch
from tests.observe.test_layer_maps import history_of
from tests.processes import on_ranks
from tests.support import batches, gradients_of, joined, mlp, relative_error, sgd, values
from tests.test_unequal_ranks import warnings_given

pytestmark = pytest.mark.slow
DOUBLE = torch.float64


def split_layers(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel(model, rank):
    return split_layers(model, init_device_mesh("cpu", (2,))), 0, 1


def both(model, rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return fully_shard(split_layers(model, mesh["tensor"]), mesh=mesh["data"]), rank // 2, 2


def both_with_a_whole_layer(model, rank):
    """Its parameters are on two different meshes."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(output_layouts=dist.tensor.Replicate())}
    return (
        fully_shard(parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"]),
        rank // 2,
        2,
    )


def hybrid(model, rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return fully_shard(model, mesh=mesh), rank, 4


def two_trainings(model, rank):
    group, _ = dist.new_subgroups(2)
    return DistributedDataParallel(model, process_group=group), rank % 2, 2


# Each gives the model, the rank's place among the data-parallel ranks, and their number.
LAYOUTS = {
    tensor_parallel: 2,
    both: 4,
    both_with_a_whole_layer: 4,
    hybrid: 4,
    two_trainings: 4,
}


def check_layout(rank, folder, layout, reduction):
    model, place, count = layout(mlp(dtype=DOUBLE), rank)
    other_data = layout is two_trainings and rank > 1
    data = batches([3, 5, 2, 7][:count] * 4, DOUBLE, seed=2 if other_data else 1)
    loss_fn, sink, seen = nn.CrossEntropyLoss(reduction=reduction), tb.MemorySink(), []
    trainer, doctor = tb.create_trainer(model, sgd(model), loss_fn), tb.Doctor(every=2)
    for handler in (
        tb.GradientAccumulation(2),
        tb.GradientClipping(0.05),
        tb.SkipNonFinite(),
        tb.Monitor(sink, loss_every=1, stats_every=2, histograms_every=4),
        tb.UpdateRatios(sink, every=2),
        maps := tb.LayerMaps(sink, every=2),
        doctor,
    ):
        handler.attach(trainer)

    @trainer.on(tb.StepEvents.BACKWARD_COMPLETED)
    def note(engine):
        seen.append(
            {name: whole(p.grad).clone() for name, p in engine.state.step.parameters.items()}
        )

    trainer.run(data[place::count])

    plain, expected, ratios, losses = mlp(dtype=DOUBLE), [], [], []
    optimizer = sgd(plain)
    for window in (data[: 2 * count], data[2 * count :]):
        for x, y in (joined(window[:count]), joined(window[count:])):
            losses.append(loss_fn(plain(x), y).item() / (count if reduction == "sum" else 1))
        (x, y), before = joined(window), plain[0].weight.detach().clone()
        optimizer.zero_grad()
        loss_fn(plain(x), y).backward()
        expected.append(gradients_of(plain.named_parameters()))
        nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        optimizer.step()
        ratios.append(((plain[0].weight - before).norm() / before.norm()).item())

    weights = {name: whole(p) for name, p in trainer.state.step.parameters.items()}
    assert relative_error(weights, plain.state_dict()) < 1e-6
    updates = values(doctor.signals.networks["model"].updates)
    for ours, theirs, update in zip(seen, expected, updates, strict=True):
        assert relative_error(ours, theirs) < 1e-6
        assert update.gradient_norms == pytest.approx(
            {n: g.norm().item() for n, g in theirs.items()}
        )
    first_layer = [math.hypot(g["0.weight"].norm(), g["0.bias"].norm()) for g in expected]
    assert 10 ** history_of(maps).logs()[0, 0] == pytest.approx(first_layer, rel=1e-5)
    assert (sink.dropped, bool(sink.records)) == (0, rank == 0)
    if rank == 0:
        assert values(sink.scalars["train/loss"]) == pytest.approx(losses)
        assert values(sink.scalars["model/update_ratios/0.weight"]) == pytest.approx(ratios)
        for name, value in in_plain_torch(expected[-1].values()).items():
            assert sink.scalars[f"model/gradients/{name}"][-1][1] == pytest.approx(value, abs=1e-9)
        for name, weight in weights.items():
            assert_exact(sink.histograms[f"model/weights/{name}"][0][1], weight.detach())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_updates_and_records_are_those_of_one_process(layout, reduction, tmp_path):
    count = LAYOUTS[layout]
    assert on_ranks(check_layout, tmp_path, layout, reduction, count=count) == [0] * count


def check_resume(rank, folder, layout):
    """From the middle of a window, with Adam's moments and an average."""

    def train(name, fails_at=100):
        model, place, count = layout(mlp(), rank)
        optimizer, average = torch.optim.Adam(model.parameters(), 0.01), tb.EMA(0.9)
        trainer = tb.create_trainer(model, optimizer, nn.CrossEntropyLoss())
        for handler in (average, tb.GradientAccumulation(2), tb.AutoResume(folder / name, every=3)):
            handler.attach(trainer)
        trainer.on(Events.ITERATION_COMPLETED(once=fails_at))(lambda: 1 / 0)
        data = batches([4] * 6 * count, seed=rank // 2 * (layout is two_trainings))
        with warnings_given() as messages:
            trainer.run(data[place::count])
        assert not [message for message in messages if "resumed run" in message]
        live = {name: whole(weight).clone() for name, weight in model.state_dict().items()}
        average.copy_to_model()
        return live | {f"average {n}": whole(weight) for n, weight in model.state_dict().items()}

    with pytest.raises(ZeroDivisionError):
        train("parts", fails_at=5)
    dist.barrier()  # rank 0 writes
    assert (folder / "parts" / "checkpoint-000000003.pt").exists()
    assert relative_error(train("parts"), train("whole")) < 1e-6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_resumes(layout, tmp_path):
    count = LAYOUTS[layout]
    assert on_ranks(check_resume, tmp_path, layout, count=count) == [0] * count


def resume_partial_sums(rank, folder):
    """Under sequence parallelism, each rank has only a part of a norm's gradient."""

    def train(name, fails_at=100):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
        plan = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1), output_layouts=dist.tensor.Replicate()),
        }
        model = parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        # In torch 2.6, `mul_` leaves partial sums as they are, so SGD's momentum is wrong.
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9 * (torch.__version__ >= "2.7"))
        trainer = tb.create_trainer(model, optimizer, F.mse_loss)
        tb.GradientAccumulation(2).attach(trainer)
        tb.AutoResume(folder / name, every=3).attach(trainer)
        trainer.on(tb.StepEvents.STEP_STARTED(once=fails_at))(lambda: 1 / 0)
        data = torch.randn(6, 2, 8, 4, generator=torch.Generator().manual_seed(0))
        trainer.run([(x.chunk(2, 1)[rank], x.flip(2)) for x in data])
        return {name: whole(weight) for name, weight in model.state_dict().items()}

    with pytest.raises(ZeroDivisionError):
        train("parts", fails_at=5)
    dist.barrier()  # rank 0 writes
    assert (folder / "parts" / "checkpoint-000000003.pt").exists()
    assert relative_error(train("parts"), train("whole")) < 1e-6


def test_an_open_window_of_partial_sums_resumes(tmp_path):
    assert on_ranks(resume_partial_sums, tmp_path) == [0, 0]


def count_samples_once(rank, folder):
    model, _, _ = tensor_parallel(mlp(), rank)
    evaluator, data = tb.create_evaluator(model), batches([4, 4])
    (interpretation := tb.Interpretation(nn.CrossEntropyLoss())).attach(evaluator)
    evaluator.run(data)
    assert len(interpretation.top_losses()[0]) == 8

    trainer, sink = tb.create_trainer(model, sgd(model), nn.CrossEntropyLoss()), tb.MemorySink()
    tb.Throughput(sink, every=2).attach(trainer)
    trainer.on(Events.ITERATION_STARTED)(lambda: time.sleep(0.25))
    trainer.run(data)
    assert rank or values(sink.scalars["throughput/samples_per_second"])[0] <= 16


def test_tensor_parallel_ranks_do_not_count_their_shared_samples_twice(tmp_path):
    assert on_ranks(count_samples_once, tmp_path) == [0, 0]


def watch_slices(rank, folder):
    model, _, _ = tensor_parallel(mlp(), rank)
    trainer, doctor = (
        tb.create_trainer(model, sgd(model), nn.CrossEntropyLoss()),
        tb.Doctor(every=2),
    )
    doctor.attach(trainer)
    tb.ActivationStats(tb.MemorySink(), every=2).attach(trainer)
    with nullcontext() if rank else pytest.warns(UserWarning, match="rank 0's slice"):
        trainer.run(batches())
    assert "tensor parallelism" in doctor.cannot_run["dead_units"]
    assert doctor.signals.networks["model"].activations == []


def test_a_slice_of_a_layer_does_not_pass_for_the_whole(tmp_path):
    assert on_ranks(watch_slices, tmp_path) == [0, 0]


def doctor_alone(rank, folder):
    lockstep.GRACE = 0.2
    model, _, _ = tensor_parallel(mlp(), rank)
    trainer, doctor = tb.create_trainer(model, sgd(model), F.cross_entropy), tb.Doctor(every=2)
    if rank == 0:
        doctor.attach(trainer)
    with warnings_given():
        assert trainer.run(batches()).iteration == 4
    assert not [why for why in doctor.cannot_run.values() if "raised" in why]


def test_the_doctors_checks_need_no_other_rank_under_tensor_parallelism(tmp_path):
    assert on_ranks(doctor_alone, tmp_path) == [0, 0]


def slice_a_shard(rank, folder):
    weight = distribute_tensor(torch.ones(8, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    with lockstep.refusing_collectives():
        assert (2 * weight).shape == (8, 2)
        with pytest.raises(RuntimeError, match="needs the other ranks"):
            weight[:3]


def test_a_collective_that_a_sharded_tensor_hides_is_refused_too(tmp_path):
    assert on_ranks(slice_a_shard, tmp_path) == [0, 0]


def check_shards(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    tensors = [make(1001) for make in SHAPES.values()]
    tensors += [torch.ones(1), torch.randn(900).relu() * (torch.rand(900) > 0.5)]  # an empty shard
    tensors += [torch.tensor([1, torch.inf, 2, -torch.inf, 3])]
    for tensor in tensors:
        shards = distribute_tensor(tensor, mesh, [Shard(0)])
        assert_exact(tb.functional.histogram(shards), tensor)
        ours, theirs = tb.functional.gradient_statistics([shards]), in_plain_torch([tensor])
        assert ours == pytest.approx(theirs, rel=1e-9, abs=1e-300, nan_ok=True)

    partial = DTensor.from_local(
        torch.tensor([3.0, 0]) if rank else torch.tensor([0, 4.0]), mesh, [Partial()]
    )
    assert tb.functional.gradient_statistics([partial])["global_norm"] == 5


def test_sharded_tensors_give_the_whole_tensors_results(tmp_path):
    assert on_ranks(check_shards, tmp_path) == [0, 0]


class Traffic(TorchDispatchMode):
    """The values that this rank searches through, and the bytes of each kind of collective."""

    def __init__(self):
        super().__init__()
        self.searched, self.sent = 0, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if function.overloadpacket is torch.ops.aten.searchsorted:
            self.searched += args[1].numel()
        if "c10d" in function.name():
            tensors = filter(torch.is_tensor, tree_leaves(args))
            self.sent[function.name()] += sum(tensor.nbytes for tensor in tensors)
        return function(*args, **(kwargs or {}))


def measure_traffic(rank, folder):
    mesh, size = init_device_mesh("cpu", (dist.get_world_size(),)), 1 << 20
    weight, sink = distribute_tensor(torch.randn(size), mesh, [Shard(0)]), tb.MemorySink()
    with Traffic() as traffic:
        sink.histogram("weight", weight, 1)
    assert list(traffic.sent) == ["c10d::allreduce_"]
    assert traffic.sent.total() < 32 << 10
    np.testing.assert_allclose(traffic.searched, 5 * size / dist.get_world_size(), rtol=1e-3)


@pytest.mark.parametrize("count", [2, 4])
def test_a_rank_reads_only_its_shard_and_sends_only_counts(count, tmp_path):
    assert on_ranks(measure_traffic, tmp_path, count=count) == [0] * count


def refuse_fsdp1(rank, folder):
    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
    for use in (
        lambda: tb.create_trainer(model, sgd(model), nn.CrossEntropyLoss()),
        lambda: tb.StepEventsAdapter(nn.Sequential(model), sgd(model)),
        lambda: tb.WeightHistograms(tb.MemorySink(), model),
    ):
        with pytest.raises(TypeError, match=r"FSDP1.*Use FSDP2.*fully_shard"):
            use()


def test_fsdp1_is_refused(tmp_path):
    assert on_ranks(refuse_fsdp1, tmp_path) == [0, 0]
