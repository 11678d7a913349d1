"""Pre-emption, two jobs, folders that not all ranks see, and another number of ranks."""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.shards import whole
from tests.processes import CONTEXT, in_process, in_processes, on_ranks
from tests.resume.test_files import train
from tests.support import (
    Log,
    assert_identical,
    batches,
    failing_on,
    joined,
    mlp,
    read_scalars,
    sgd,
    wait_for,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:A resumed run")]


@failing_on("A resumed run")
def validated(rank, folder, signalled, cadence):
    """With `signalled`, the second validation would take nine minutes."""
    if signalled:
        os.setpgid(0, 0)  # a group of its own, with its loader's workers
    model = DistributedDataParallel(mlp()) if world_size() > 1 else mlp()
    optimizer = torch.optim.Adam(model.parameters())
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    valid = TensorDataset(*joined(batches([8] * 5)))
    loader = DataLoader(valid, 2, num_workers=1, multiprocessing_context="fork")
    epochs = Log()
    trainer.on(Events.EPOCH_COMPLETED)(lambda e: epochs.append(e.state.epoch))

    @evaluator.on(Events.ITERATION_COMPLETED)
    def be_slow():
        if signalled and trainer.state.iteration > 4 and evaluator.state.iteration >= 2:
            if evaluator.state.iteration == 2 and rank == world_size() - 1:
                os.killpg(0, signal.SIGTERM)
            elif rank == world_size() - 1:
                time.sleep(30)

    with tb.TensorBoardSink(folder / "logs") as sink:
        tb.MetricsLogger(sink).attach(evaluator)
        for handler in (
            tb.Validate(evaluator, loader, **cadence),
            tb.Schedule(
                torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0),
                metric="loss",
            ),
            tb.AutoResume(folder / "saved"),
        ):
            handler.attach(trainer)
        trainer.run(batches(seed=rank), max_epochs=3)
    torch.save([model.state_dict(), list(epochs)], folder / f"final-{rank}.pt")


@pytest.mark.parametrize("cadence", [{}, {"every_updates": 3}], ids=["epochs", "updates"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_in_a_long_validation_saves_at_once_and_it_is_made_up(ranks, cadence, tmp_path):
    def launch(name, signalled):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        if ranks == 1:
            return [in_process(validated, 0, folder, signalled, cadence)]
        return on_ranks(validated, folder, signalled, cadence)

    assert launch("parts", True) == [143] * ranks
    assert max(tmp_path.glob("parts/saved/*.pt")).stem[-1] == ("6" if cadence else "8")
    assert launch("parts", False) == launch("whole", False) == [0] * ranks
    (found, epochs), (expected, _) = (
        torch.load(tmp_path / n / "final-0.pt") for n in ("parts", "whole")
    )
    assert_identical(found, expected)
    assert epochs == [2, 3]  # the user's handlers follow the validation
    assert read_scalars(tmp_path / "parts/logs") == read_scalars(tmp_path / "whole/logs") != {}


def with_handler(folder, handler, **options):
    model = mlp()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.AutoResume(folder, **options).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, handler, trainer.state, folder)
    trainer.run(batches(), max_epochs=2)


def send_sigusr1(state, folder):
    if state.iteration == 3:
        os.kill(os.getpid(), signal.SIGUSR1)


def on_sigusr1(folder):
    with_handler(folder, send_sigusr1, signals=["SIGUSR1"])


def test_another_signal_can_be_named(tmp_path):
    assert in_process(on_sigusr1, tmp_path) == 128 + signal.SIGUSR1
    assert train(tmp_path)[1] == [4, 5, 6, 7, 8]
    with pytest.raises(ValueError, match="can be caught"):
        tb.AutoResume(tmp_path, signals=[signal.SIGKILL])


def use_a_pool(state, folder):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(time.sleep, (600,))
        assert pool.apply(signal.getsignal, (signal.SIGTERM,)) == signal.SIG_DFL


def test_a_pools_children_can_be_terminated(tmp_path):
    assert in_process(with_handler, tmp_path, use_a_pool) == 0


def hang_with_a_child(state, folder):
    if state.iteration == 3:
        if not (child := os.fork()):
            time.sleep(100)
            os._exit(0)
        (folder / "pid").write_text(str(child))
        (folder / "started").touch()
        time.sleep(100)


def test_a_live_job_keeps_a_second_out_and_a_dead_one_does_not(tmp_path):
    first = CONTEXT.Process(target=with_handler, args=(tmp_path, hang_with_a_child))
    first.start()
    wait_for(tmp_path / "started")
    try:
        with pytest.raises(RuntimeError, match="Another job is running"):
            train(tmp_path)
        first.kill()
        first.join()
        assert train(tmp_path)[1][-1] == 8
    finally:
        first.kill()
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


def on_own_disks(rank, folder):
    def go(epochs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = DistributedDataParallel(mlp())
            _, trained = train(folder / str(rank), epochs, model, data=batches(seed=rank))
        return trained, [str(each.message) for each in caught]

    _, said = go(1)
    assert ["Ranks [1] do not see" in message for message in said] == [True] * (rank == 0)
    assert go(2) == ([5, 6, 7, 8], said)


def test_a_folder_that_a_rank_cannot_see_is_warned_of_and_not_called_damaged(tmp_path):
    assert on_ranks(on_own_disks, tmp_path) == [0, 0]


class Branches(nn.Module):
    """Which of them is used depends on the batch."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([mlp(seed=seed) for seed in range(3)])

    def forward(self, x):
        return self.branches[len(x) % 3](x)


@failing_on("A resumed run")
def with_unused_parameters(rank, folder):
    def go(name, stop=None):
        model = DistributedDataParallel(Branches(), find_unused_parameters=True)
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        tb.GradientAccumulation(2).attach(trainer)
        tb.AutoResume(folder / name).attach(trainer)
        trainer.on(Events.ITERATION_COMPLETED(once=stop or 99))(lambda: trainer.terminate())
        trainer.run(batches((3, 4, 5, 3), seed=rank), max_epochs=2)
        return model

    go("parts", 3)
    assert_identical(go("parts"), go("whole"))


def test_a_window_whose_last_batch_skips_a_branch_is_averaged_after_a_restart(tmp_path):
    assert on_ranks(with_unused_parameters, tmp_path) == [0, 0]


def in_some_world(rank, folder, wrapper, is_first):
    model = mlp()
    if world_size() > 1:
        model = fully_shard(model) if wrapper == "fsdp" else DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    schedule, ema = tb.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)), tb.EMA(0.5)
    for handler in (schedule, ema, tb.AutoResume(folder / "saved")):
        handler.attach(trainer)
    samples = TensorDataset(*joined(batches([8] * 6)))
    loader = DataLoader(samples, 4, sampler=DistributedSampler(samples, world_size(), rank))

    def present():
        moments = [optimizer.state[p]["exp_avg_sq"] for p in model.parameters()]
        tensors = [*model.parameters(), *moments, *ema.state_dict()["weights"].values()]
        counts = (
            trainer.state.iteration,
            schedule.scheduler.last_epoch,
            optimizer.param_groups[0]["lr"],
        )
        return [whole(tensor).detach().clone() for tensor in tensors], counts

    if is_first:
        trainer.on(Events.ITERATION_COMPLETED(once=len(loader) * 3 // 2))(
            lambda: trainer.terminate()
        )
        trainer.run(loader, max_epochs=3)
        torch.save(present(), folder / f"left-{rank}.pt")
        return
    seen, epochs = Log(), Log()
    trainer.on(Events.GET_BATCH_STARTED)(lambda: seen.append(present()))
    trainer.on(Events.ITERATION_STARTED)(lambda e: epochs.append(e.state.epoch))
    with pytest.warns(UserWarning, match="not be exactly.*world size of") as caught:
        trainer.run(loader, max_epochs=3)
    assert sum("resumed" in str(each.message) for each in caught) == 1
    assert_identical(seen[0], torch.load(folder / "left-0.pt"))
    assert epochs == [2] * (len(loader) // 2) + [3] * len(loader)
    if world_size() > 1:
        dist.barrier()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2), (2, 3)], ids=str)
def test_another_world_size_goes_on_with_one_warning(sizes, wrapper, tmp_path):
    for count, is_first in zip(sizes, (True, False), strict=True):
        if count == 1:
            in_some_world(0, tmp_path, wrapper, is_first)
        else:
            assert on_ranks(in_some_world, tmp_path, wrapper, is_first, count=count) == [0] * count


def beside_another_back_end(rank, folder):
    """Any but plain gloo takes the branch that NCCL does."""
    address, limit = (folder / "store").as_uri(), timedelta(hours=3)
    dist.init_process_group("cpu:gloo", address, limit, world_size=2, rank=rank)
    model = DistributedDataParallel(mlp())
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    (resume := tb.AutoResume(folder / "saved")).attach(trainer)
    trainer.run(batches())
    assert resume.ranks.process_group._get_backend(torch.device("cpu")).options._timeout == limit
    dist.barrier()


def test_the_ranks_wait_for_each_other_as_long_as_the_user_has_said(tmp_path):
    assert in_processes([(beside_another_back_end, (rank, tmp_path)) for rank in (0, 1)]) == [0, 0]


def in_a_lasting_store(rank, folder, attempt, dies):
    """As under torchrun, whose store outlives the workers. Gloo's own keys are kept apart."""
    lasting = dist.FileStore(str(folder / "store"), 99)
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(attempt), lasting), rank=rank, world_size=2
    )
    model = DistributedDataParallel(mlp())
    dist.distributed_c10d._get_default_store = lambda: lasting
    lasting.set_timeout(timedelta(seconds=40))
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    sink = tb.MemorySink()
    if (rank, dies) == (1, "before attaching"):
        time.sleep(1), os._exit(9)
    time.sleep(1 - rank if attempt else 0)  # rank 1 is the first to use the store
    tb.LossLogger(sink, every=1).attach(trainer)
    tb.ModelArtifact(sink).attach(trainer)
    if dies == "in a meeting":
        leave = threading.Timer(1, os._exit, [9]).start if rank == 0 else lambda: os._exit(9)
        trainer.on(Events.ITERATION_COMPLETED(once=2))(leave)
    elif dies:
        os._exit(9)
    with failing_on(".*rank"):
        trainer.run(batches(seed=rank))
    assert len(sink.scalars.get("train/loss", ())) == (4 if rank == 0 else 0)
    dist.barrier()


@pytest.mark.parametrize("dies", ["before attaching", "in a meeting"])
def test_what_dead_workers_have_left_in_the_store_does_not_mislead_the_next(dies, tmp_path):
    for attempt, (its_end, status) in enumerate([(dies, 9), (None, 0)]):
        calls = [(in_a_lasting_store, (rank, tmp_path, attempt, its_end)) for rank in (0, 1)]
        assert in_processes(calls) == [status] * 2


def with_communication_hooks(rank, folder):
    compressed = powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook
    for at, (state, hook) in enumerate([(None, default_hooks.allreduce_hook), compressed]):
        (model := DistributedDataParallel(mlp())).register_comm_hook(state, hook)
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        tb.AutoResume(folder / str(at)).attach(trainer)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            trainer.run(batches())
        assert sum("communication hook" in str(warning.message) for warning in said) == at


def test_a_communication_hook_that_has_a_state_is_named_at_the_start(tmp_path):
    assert on_ranks(with_communication_hooks, tmp_path) == [0, 0]
