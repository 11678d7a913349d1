"""Two real gloo processes. Each function here runs on both, and asserts on both."""

import os
import signal
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import Loss
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import ignite_tb_ext as tb
from ignite_tb_ext._distributed.shards import whole
from tests.contracts.scenario import Augmented, Scenario
from tests.contracts.table import OBSERVERS
from tests.functional.test_statistics import in_plain_torch
from tests.processes import on_ranks
from tests.support import (
    Kill,
    Log,
    assert_identical,
    batches,
    failing_on,
    joined,
    mlp,
    plain_loop,
    read_scalars,
    relative_error,
    sgd,
    steps,
)

pytestmark = pytest.mark.slow
DOUBLE = torch.float64


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.children():
        if list(layer.parameters()):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "static ddp": lambda model: DistributedDataParallel(model, static_graph=True),
    "fsdp": sharded,
    "compiled ddp": lambda model: compiled(DistributedDataParallel(model)),
    "ddp of compiled": lambda model: DistributedDataParallel(compiled(model)),
}


def run_on_ranks(function, folder, *arguments):
    assert on_ranks(function, folder, *arguments) == [0, 0]


def gathered(model):
    return {name: whole(value).clone() for name, value in model.state_dict().items()}


def assert_same_on_all_ranks(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    assert_identical(*both)


def uneven_data():
    """For each rank five batches. Some have nothing to count, and one has no samples at all."""
    data = batches((8, 3, 5, 2, 6), DOUBLE, seed=1), batches((1, 4, 0, 7, 3), DOUBLE, seed=2)
    data[1][1][1][:] = data[1][3][1][:] = data[1][4][1][:] = data[0][0][1][:3] = -100
    return data


def masked(logits, y):
    return (F.cross_entropy(logits, y.clamp(min=0), reduction="none") * (y >= 0)).sum() / (
        y >= 0
    ).sum()


def big_batches(data, window):
    return [
        joined([*data[0][at : at + window], *data[1][at : at + window]])
        for at in range(0, 5, window)
    ]


def clip(optimizer, *_):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)


def check_updates(rank, folder, wrapper):
    losses = [
        (F.cross_entropy, {}),
        (nn.CrossEntropyLoss(reduction="sum"), {}),
        (masked, {"batch_weight": lambda x, y: (y >= 0).sum()}),
    ]
    for loss_fn, options in losses:
        for window in (1, 3):
            model = WRAPPERS[wrapper](inner := mlp(dtype=DOUBLE))
            trainer = tb.create_trainer(model, sgd(model), loss_fn, **options)
            tb.GradientAccumulation(window).attach(trainer)
            tb.GradientClipping(0.2).attach(trainer)
            trainer.run(uneven_data()[rank], max_epochs=2)

            optimizer = sgd(expected := mlp(dtype=DOUBLE))
            optimizer.register_step_pre_hook(clip)
            plain_loop(expected, optimizer, loss_fn, big_batches(uneven_data(), window) * 2)
            assert relative_error(gathered(inner), expected.state_dict()) < 1e-12
            assert_same_on_all_ranks(gathered(inner))


@pytest.mark.parametrize("wrapper", ["ddp", "static ddp", "fsdp", "compiled ddp"])
def test_the_update_is_the_single_big_batchs_however_uneven_the_ranks(wrapper, tmp_path):
    run_on_ranks(check_updates, tmp_path, wrapper)


def count_all_reduces(rank, folder):
    model, at = DistributedDataParallel(mlp()), []
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)

    def counting(state, bucket):
        at.append(trainer.state.iteration)
        return allreduce_hook(None, bucket)

    model.register_comm_hook(None, counting)
    tb.GradientAccumulation(4).attach(trainer)
    trainer.run(batches([8] * 12, seed=rank))
    assert at == [4, 8, 12]


def test_ddp_all_reduces_once_per_window(tmp_path):
    run_on_ranks(count_all_reduces, tmp_path)


def check_overflow(rank, folder, wrapper, options):
    model, events = WRAPPERS[wrapper](inner := mlp()), []
    precision = tb.MixedPrecision(init_scale=1024, **options)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    for handler in (precision, tb.GradientAccumulation(2), tb.SkipNonFinite()):
        handler.attach(trainer)
    trainer.on(tb.StepEvents.UPDATE_SKIPPED)(lambda e: events.append(e.state.iteration))
    data = [batches([8] * 5, seed=each) for each in range(2)]
    data[1][0][0][0] = data[0][4][0][0] = torch.inf  # in a whole window, and in the short one
    trainer.run(data[rank])
    assert (events, precision.scale) == ([2, 5], 256)

    precision.detach(trainer)
    plain_loop(expected := mlp(), sgd(expected), F.cross_entropy, [big_batches(data, 2)[1]])
    assert relative_error(gathered(inner), expected.state_dict()) < 1e-4
    assert_same_on_all_ranks(gathered(inner))


@pytest.mark.parametrize(
    ("wrapper", "options"),
    [
        ("ddp", {}),
        ("ddp", {"master_weights": True}),
        ("ddp", {"master_weights": True, "flat_master": True}),
        ("fsdp", {}),
    ],
    ids=str,
)
def test_an_overflow_on_one_rank_skips_the_update_on_all(wrapper, options, tmp_path):
    run_on_ranks(check_overflow, tmp_path, wrapper, options)


def check_records(rank, folder, wrapper):
    def build():  # a bias of one element leaves rank 1 with an empty shard
        return nn.Sequential(*mlp(outputs=1, dtype=DOUBLE), nn.Linear(1, 3, dtype=DOUBLE))

    model, data = WRAPPERS[wrapper](build()), uneven_data()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    with (
        tb.MemorySink(max_pending_bytes=2048) as memory,
        tb.TensorBoardSink(folder / str(rank)) as files,
    ):
        tb.Monitor([memory, files], loss_every=1, histograms_every=1, stats_every=1).attach(trainer)
        tb.GradientHistograms(memory, every=1).attach(trainer)
        trainer.run(data[rank])
    if rank == 1:
        assert memory.records == []
        assert not (folder / "1").exists()
        return

    losses, gradients = plain_loop(m := build(), sgd(m), F.cross_entropy, big_batches(data, 1))
    assert [value for _, value in memory.scalars["train/loss"]] == pytest.approx(losses)
    for name, value in in_plain_torch(gradients[-1].values()).items():
        assert memory.scalars[f"model/gradients/{name}"][-1] == (5, pytest.approx(value, abs=1e-12))
    for kind, truth in (("weights", m.state_dict()), ("gradient_histograms", gradients[-1])):
        for name, tensor in truth.items():
            found = memory.histograms[f"model/{kind}/{name}"][-1][1]
            expected = tensor.numel(), tensor.min().item(), tensor.max().item(), tensor.sum().item()
            assert (found.count, found.min, found.max, found.sum) == pytest.approx(expected)
    assert len(memory.histograms) == 12
    assert steps(read_scalars(folder / "0")["throughput/samples_per_second"]) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_rank_0_alone_logs_the_whole_under_the_usual_tags(wrapper, tmp_path):
    run_on_ranks(check_records, tmp_path, wrapper)


def scenario_on(rank, folder, wrapper):
    run = Scenario(folder)
    torch.manual_seed(rank)
    if wrapper == "fsdp":
        for part in (run.model.body, run.model):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    wrapped = DistributedDataParallel(run.model) if wrapper in ("ddp", "zero") else run.model
    run.optimizer = torch.optim.Adam(wrapped.parameters(), lr=0.01)
    if wrapper == "zero":
        run.optimizer = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.Adam, lr=0.01)
    run.trainer = tb.create_trainer(wrapped, run.optimizer, run.loss_fn)
    run.evaluator = tb.create_evaluator(wrapped, {"loss": Loss(run.loss_fn)})
    run.loader = DataLoader(data := Augmented(48), 4, sampler=DistributedSampler(data))
    if wrapper == "ddp":  # under FSDP every forward pass is a collective, so ranks must keep step
        run.valid_loader = DataLoader(Augmented(10 - 6 * rank), 4)
    return run


def outcome_of(run):
    state = getattr(run.optimizer, "optim", run.optimizer).state_dict()["state"]
    moments = [whole(value) for key in sorted(state) for value in state[key].values()]
    return gathered(run.model), moments, torch.get_rng_state(), run.model.body.hidden


def watch_with_everything(rank, folder, wrapper):
    def accumulating():
        run = scenario_on(rank, folder, wrapper)
        tb.GradientAccumulation(2).attach(run.trainer)
        return run

    expected = outcome_of(accumulating().run())
    run, sink = accumulating(), tb.MemorySink()
    left_out = {"AutoResume"} | ({"ModelGraph"} if wrapper == "fsdp" else set())
    for row in OBSERVERS:
        if row.name not in left_out:
            handler, engine = row.build(run, sink)
            handler.attach(engine)
    assert_identical(outcome_of(run.run()), expected)
    assert sink.dropped == 0
    kinds = Counter(type(record).__name__ for record in sink.records)
    assert bool(kinds["ImageRecord"]) == bool(kinds["TableRecord"]) == (rank == 0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_no_observer_deadlocks_or_disturbs_the_ranks(wrapper, tmp_path):
    run_on_ranks(watch_with_everything, tmp_path, wrapper)


def resumable(rank, folder, wrapper, every=1000):
    run = scenario_on(rank, folder, wrapper)
    precision = tb.MixedPrecision(init_scale=2**17, growth_interval=2)
    for handler in (tb.GradientAccumulation(4), precision, tb.AutoResume(folder, every=every)):
        handler.attach(run.trainer)
    return run


def note_statistics(run, seen):
    """Each rank has running statistics of its own."""
    seen.append(run.model.body.norm.running_mean.clone())


@failing_on("A resumed run")
def check_resume(rank, folder, wrapper):
    run, statistics = resumable(rank, folder / "whole", wrapper), []
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, note_statistics, run, statistics)
    expected = outcome_of(run.run())
    for iteration in (2, 6, 9):
        run = resumable(rank, folder / str(iteration), wrapper, every=iteration)

        @run.trainer.on(Events.ITERATION_STARTED(once=iteration + 1))
        def crash():
            raise Kill

        with pytest.raises(Kill):
            run.run()
        run, trained = resumable(rank, folder / str(iteration), wrapper), Log()
        run.trainer.add_event_handler(Events.ITERATION_COMPLETED, note_statistics, run, trained)
        assert_identical(outcome_of(run.run()), expected)
        assert_identical(trained, statistics[iteration:])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "zero", "no wrapper"])
def test_resume_is_exact_on_every_rank(wrapper, tmp_path):
    run_on_ranks(check_resume, tmp_path, wrapper)
    assert any((tmp_path / "whole").glob("*.shards/.metadata")) == (wrapper == "fsdp")


def terminate_one_rank(rank, folder):
    run = resumable(rank, folder / "saved", "ddp")
    if rank == 1:
        event = Events.ITERATION_STARTED(once=3)
        run.trainer.on(event)(lambda: os.kill(os.getpid(), signal.SIGTERM))
    run.run()


def test_sigterm_on_one_rank_saves_and_ends_all(tmp_path):
    assert on_ranks(terminate_one_rank, tmp_path) == [143, 143]
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["checkpoint-000000003.pt"]


def check_gan(rank, folder, wrapper):
    def networks(normalised):
        first = (lambda: [nn.BatchNorm1d(4).double()]) if normalised else list
        return [nn.Sequential(*first(), *mlp(4, n, DOUBLE, seed=n)) for n in (4, 1)]

    def train(models, data, loss):
        trainer = tb.create_gan_trainer(*models, *map(sgd, models), latent_dim=None, loss=loss)
        tb.GradientAccumulation(2).attach(trainer)
        trainer.run([(x.sin(), x) for x, _ in data])

    data = batches((8, 3, 5), DOUBLE, seed=1), batches((2, 4, 6), DOUBLE, seed=2)
    train(list(map(WRAPPERS[wrapper], ours := networks(False))), data[rank], "hinge")
    train(theirs := networks(False), map(joined, zip(*data, strict=True)), "hinge")
    for one, other in zip(ours, theirs, strict=True):
        assert relative_error(gathered(one), other.state_dict()) < 1e-12

    if wrapper == "ddp":
        train(list(map(WRAPPERS[wrapper], ours := networks(True))), data[rank], "wasserstein")
        assert_same_on_all_ranks([list(each.parameters()) for each in ours])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_gan_trains_as_on_one_process(wrapper, tmp_path):
    run_on_ranks(check_gan, tmp_path, wrapper)
