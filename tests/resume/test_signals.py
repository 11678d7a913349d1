"""Processes that are really killed, and disks that are really full."""

import multiprocessing
import os
import random
import re
import resource
import signal
import subprocess
import threading
import time
import warnings

import pytest
import torch
from ignite.engine import Events
from tensorboard.backend.event_processing import plugin_event_accumulator
from torch.utils.data import DataLoader

import ignite_tb_ext as tb
from tests.contracts.scenario import EPOCH_LENGTH, Scenario
from tests.processes import in_process
from tests.support import Kill, assert_identical, read_events, read_scalars, steps, wait_for

EPOCHS = 30


def script(folder, interfere=None, *arguments, epochs=EPOCHS, every=4):
    torch.set_num_threads(1)
    run = Scenario(folder)
    with tb.TensorBoardSink(folder / "logs", split=True) as sink:
        for handler in (
            tb.AutoResume(folder / "saved", every=every),
            tb.GradientAccumulation(4),
            tb.MixedPrecision(growth_interval=3),
            tb.OneCycle(0.01),
            tb.Mixup(),
            tb.Validate(run.evaluator, run.valid_loader),
            tb.Monitor(
                sink, evaluator=run.evaluator, loss_every=3, histograms_every=7, stats_every=5
            ),
        ):
            handler.attach(run.trainer)
        run.trainer.on(Events.COMPLETED)(
            lambda: torch.save(run.model.state_dict(), folder / "final.pt")
        )
        if interfere is not None:
            interfere(run.trainer, *arguments)
        run.trainer.run(run.loader, max_epochs=epochs)


def kill_soon_after(trainer, iteration, delay):
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))

    @trainer.on(Events.ITERATION_STARTED)
    def arm():
        if trainer.state.iteration >= iteration and timer.ident is None:
            timer.start()
        if trainer.state.epoch == EPOCHS:  # however fast the machine is, this run must not finish
            time.sleep(60)


def curves(folder):
    found = {}
    for run in ("", *(path.name for path in (folder / "logs").iterdir() if path.is_dir())):
        scalars = read_scalars(folder / "logs" / run)
        found |= {(run, tag): s for tag, s in scalars.items() if not tag.startswith("throughput")}
    events = read_events(folder / "logs")
    for tag in events.Tags()["histograms"]:
        found[tag] = [(each.step, each.histogram_value) for each in events.Histograms(tag)]
    return found


@pytest.mark.slow
def test_twenty_kills_end_with_the_uninterrupted_runs_weights_and_curves(tmp_path):
    whole, parts, draw = tmp_path / "whole", tmp_path / "parts", random.Random(0)
    assert in_process(script, whole) == 0
    for iteration in sorted(draw.sample(range(2 * EPOCH_LENGTH, (EPOCHS - 1) * EPOCH_LENGTH), 20)):
        status = in_process(script, parts, kill_soon_after, iteration, draw.uniform(0, 0.03))
        assert status == -signal.SIGKILL
    assert in_process(script, parts) == 0

    assert_identical(torch.load(parts / "final.pt"), torch.load(whole / "final.pt"))
    assert steps(curves(whole)["train", "loss"]) == list(range(3, EPOCHS * EPOCH_LENGTH + 1, 3))
    assert curves(parts) == curves(whole)


def crash_at(trainer, iteration):
    @trainer.on(Events.ITERATION_STARTED(once=iteration))
    def crash():
        raise Kill


@pytest.mark.parametrize("crashes", [[4], [16], [4, 16, 17]])
def test_the_servers_own_loader_shows_no_point_twice(crashes, tmp_path):
    for iteration in crashes:
        with pytest.raises(Kill):
            script(tmp_path, crash_at, iteration, epochs=3, every=10)
    script(tmp_path, epochs=3, every=10)
    run = "run-2" if crashes[0] < 10 else ""  # with no checkpoint yet, the run starts anew
    server = plugin_event_accumulator.EventAccumulator(
        str(tmp_path / "logs" / run / "train")
    ).Reload()
    assert [event.step for event in server.Tensors("loss")] == [3, 6, 9, 12, 15, 18]


def terminate_at(trainer, event, count, note):
    signal.signal(signal.SIGTERM, lambda number, frame: note.write_text(str(number)))
    trainer.on(Events[event](once=count))(lambda: os.kill(os.getpid(), signal.SIGTERM))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "count", "saved"),
    [("ITERATION_STARTED", 9, 9), ("ITERATION_STARTED", 6, 6), ("EPOCH_COMPLETED", 2, 12)],
)
def test_sigterm_finishes_the_iteration_saves_drains_and_exits(event, count, saved, tmp_path):
    whole, parts, note = tmp_path / "whole", tmp_path / "parts", tmp_path / "note"
    assert in_process(script, parts, terminate_at, event, count, note) == 143

    assert max((parts / "saved").iterdir()).name == f"checkpoint-{saved:09}.pt"
    assert steps(curves(parts)["train", "loss"])[-1] == saved
    assert not (parts / "final.pt").exists()
    assert note.read_text() == "15"

    assert (in_process(script, parts), in_process(script, whole)) == (0, 0)
    assert_identical(torch.load(parts / "final.pt"), torch.load(whole / "final.pt"))
    assert curves(parts) == curves(whole)


@pytest.mark.parametrize("fails", [False, True])
def test_the_earlier_signal_handler_is_put_back(fails, tmp_path):
    before, during = signal.getsignal(signal.SIGTERM), []

    def look(trainer):
        trainer.on(Events.ITERATION_STARTED)(
            lambda: during.append(signal.getsignal(signal.SIGTERM))
        )
        crash_at(trainer, 3 if fails else 99)

    try:
        script(tmp_path, look, epochs=1)
    except Kill:
        assert fails
    assert before not in during
    assert signal.getsignal(signal.SIGTERM) == before


def train_on_a_disk_that_fills(folder):
    run, (_, most) = Scenario(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    tb.AutoResume(folder, every=2).attach(run.trainer)

    @run.trainer.on(Events.ITERATION_STARTED(once=5))
    def fill():
        wait_for(folder / "checkpoint-000000004.pt")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, most))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.run()
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    assert run.trainer.state.iteration == 12
    assert len(caught) == 1
    assert re.search("could not save iteration 6.*File too large", str(caught[0].message))


@pytest.mark.slow
def test_a_failed_save_warns_once_and_keeps_the_older_files(tmp_path):
    assert in_process(train_on_a_disk_that_fills, tmp_path) == 0
    files = sorted(tmp_path.glob("*.pt"))
    assert [torch.load(file, weights_only=True)["iteration"] for file in files] == [2, 4]


def terminate_the_whole_job(folder, event):
    run = Scenario(folder)
    run.loader = DataLoader(run.loader.dataset, 2, num_workers=1, multiprocessing_context="fork")
    tb.AutoResume(folder).attach(run.trainer)

    @run.trainer.on(Events[event](once=3))
    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)
        for worker in multiprocessing.active_children():
            subprocess.run(["sh", "-c", f"kill {worker.pid}"], check=True)  # a parent's is ignored
            worker.join()

    run.run()


@pytest.mark.slow
@pytest.mark.parametrize("event", ["ITERATION_STARTED", "GET_BATCH_STARTED"])
def test_a_sigterm_that_kills_the_loaders_workers_too_still_saves(event, tmp_path):
    assert in_process(terminate_the_whole_job, tmp_path, event) == 143
    assert [torch.load(file)["iteration"] >= 3 for file in tmp_path.iterdir()] == [True]


def test_a_sink_that_only_the_user_logs_to_is_rewound_too(tmp_path):
    def train(crash):
        run = Scenario(tmp_path)
        with tb.TensorBoardSink(tmp_path / "logs") as sink:
            tb.AutoResume(tmp_path, every=5, sink=sink).attach(run.trainer)
            run.trainer.on(Events.ITERATION_COMPLETED)(
                lambda e: sink.scalar("x", 0, e.state.iteration)
            )
            crash_at(run.trainer, crash)
            run.run()

    with pytest.raises(Kill):
        train(crash=9)
    train(crash=99)
    assert steps(read_scalars(tmp_path / "logs")["x"]) == list(range(1, 13))
