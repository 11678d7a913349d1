import gc
import multiprocessing
import os
import re
import resource
import shutil
import signal
import threading
import time
import tracemalloc
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.processes import in_process, run_script
from tests.support import batches, joined, mlp, read_scalars, sgd, steps


def logging_trainer(sink, **options):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    tb.LossLogger(sink, every=1, **options).attach(trainer)
    return trainer


def at(trainer, iteration, sink, action):
    @trainer.on(Events.ITERATION_STARTED(once=iteration))
    def act():
        sink.flush()
        action()


def train_while_the_disk_fills_and_clears(folder, room):
    sink, (_, most) = tb.TensorBoardSink(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer = logging_trainer(sink)
    at(trainer, 4, sink, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, most)))
    at(trainer, 8, sink, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most, most)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.run(batches([8] * 10))
    assert ["File too large" in str(each.message) for each in caught] == [True]
    assert sink.dropped == 2 * 4


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 60], ids=["nothing fits", "a record is torn"])
def test_a_full_disk_warns_once_counts_what_is_lost_and_logging_resumes(room, tmp_path):
    assert in_process(train_while_the_disk_fills_and_clears, tmp_path, room) == 0
    assert steps(read_scalars(tmp_path)["train/loss"]) == [1, 2, 3, 8, 9, 10]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_deleted_folder_is_made_again(tmp_path):
    with tb.TensorBoardSink(tmp_path / "logs") as sink:
        trainer = logging_trainer(sink)
        at(trainer, 3, sink, lambda: shutil.rmtree(tmp_path / "logs"))
        with pytest.warns(UserWarning, match="deleted") as caught:
            trainer.run(batches())
    assert len(caught) == 1
    assert steps(read_scalars(tmp_path / "logs")["train/loss"]) == [3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "last_words"),
    [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), signal.SIGINT)", "KeyboardInterrupt")],
)
def test_all_is_on_disk_when_the_process_ends_with_the_sink_open(ending, last_words, tmp_path):
    result = run_script(
        f"""
        import atexit, os, signal, sys, time
        from ignite.engine import Engine
        import ignite_tb_ext as tb

        class Slow(tb.TensorBoardSink):
            def write(self, record):
                time.sleep(0.02)
                super().write(record)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sink = Slow(sys.argv[1])
        atexit.register(sink.scalar, "at exit", 1, 1)
        trainer = Engine(lambda engine, i: i if i < 20 else {ending})
        tb.LossLogger(sink, every=1).attach(trainer)
        try:
            trainer.run(range(30))
        finally:
            for step in range(30):
                sink.scalar("after the run", step, step)
        """,
        tmp_path,
    )
    assert result.returncode != 0
    assert result.stderr.splitlines()[-1].startswith(last_words)
    counts = {tag: len(series) for tag, series in read_scalars(tmp_path).items()}
    assert counts == {
        "train/loss": 20,
        "train/loss_smoothed": 20,
        "after the run": 30,
        "at exit": 1,
    }


def log_and_die(folder):
    sink = tb.TensorBoardSink(folder)
    trainer = logging_trainer(sink)

    @trainer.on(Events.ITERATION_COMPLETED(once=50))
    def die():
        time.sleep(2)
        os.kill(os.getpid(), signal.SIGKILL)

    trainer.run(batches(), max_epochs=99)


@pytest.mark.slow
def test_after_sigkill_the_file_has_all_but_the_last_two_seconds(tmp_path):
    assert in_process(log_and_die, tmp_path) == -signal.SIGKILL
    assert steps(read_scalars(tmp_path)["train/loss"]) == list(range(1, 51))


def test_sinks_made_in_one_second_overwrite_nothing(tmp_path):
    sinks = [tb.TensorBoardSink(tmp_path) for _ in range(5)]
    for number, sink in enumerate(sinks):
        sink.scalar("number", number, number)
        sink.close()
    assert read_scalars(tmp_path)["number"] == [(number, number) for number in range(5)]


class Slow(tb.Sink):
    def __init__(self, seconds, **options):
        super().__init__(**options)
        self.seconds, self.seen = seconds, []

    def write(self, record):
        time.sleep(self.seconds)
        self.seen.append((record.tag, record.step))


def peak_bytes_of_histograms(sinks, model, iterations):
    """Snapshots are numpy's memory, which tracemalloc sees."""
    engine = Engine(lambda engine, batch: None)
    tb.WeightHistograms(sinks, model, every=1).attach(engine)
    tb.MemorySink().close()  # gives up the buffers that earlier tests have left
    tracemalloc.start()
    try:
        engine.run(range(iterations))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_slow_sink_bounds_memory_drops_nothing_and_says_so_once():
    megabyte = nn.Linear(512, 512, bias=False)
    slow, roomy = Slow(0.03, max_pending_bytes=4 << 20), tb.MemorySink()
    with pytest.warns(UserWarning, match="holding training up") as caught:
        peak = peak_bytes_of_histograms([roomy, slow], megabyte, 30)
    assert len(caught) == 1
    assert 2 << 20 < peak < 5 << 20  # the bound, and the binning's own scratch
    assert slow.seen == [("model/weights/weight", step) for step in range(1, 31)]


@pytest.mark.filterwarnings("ignore:Logging is holding")
def test_a_model_larger_than_the_bound_is_never_copied_whole():
    model = nn.Sequential(*(nn.Linear(512, 512 + i, bias=False) for i in range(16)))
    slow = Slow(0.01, max_pending_bytes=1 << 19)  # smaller than any one tensor
    assert peak_bytes_of_histograms(slow, model, 1) < 3 << 20
    assert len(slow.seen) == 16


def test_a_record_that_cannot_be_drawn_spares_the_rest(sink):
    class Picky(tb.MemorySink):
        def write(self, record):
            if record.step == 2:
                raise ValueError("not this one")
            super().write(record)

    picky = Picky()
    with pytest.warns(UserWarning, match="not this one") as caught:
        logging_trainer([picky, sink]).run(batches())
    assert (len(caught), picky.dropped, sink.dropped) == (1, 2, 0)
    assert steps(picky.scalars["train/loss"]) == [1, 3, 4]
    assert steps(sink.scalars["train/loss"]) == [1, 2, 3, 4]


@pytest.mark.filterwarnings("error")
def test_warnings_turned_into_errors_do_not_end_a_run_either(caplog):
    class Broken(tb.Sink):
        def write(self, record):
            raise OSError("gone")

    assert logging_trainer(Broken()).run(batches()).iteration == 4
    assert "gone" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_write_nothing_again(method, tmp_path):
    data = TensorDataset(*joined(batches()))
    loader = DataLoader(data, 8, num_workers=1, multiprocessing_context=method)
    with tb.TensorBoardSink(tmp_path) as sink:
        logging_trainer([Slow(0.02), sink]).run(loader, max_epochs=2)
    assert steps(read_scalars(tmp_path)["train/loss"]) == list(range(1, 9))


@pytest.mark.slow
def test_a_forked_process_does_not_write_the_parents_scalars(tmp_path):
    with tb.TensorBoardSink(tmp_path) as sink:
        sink.scalar("loss", 1, 1)
        tb.MemorySink().flush()  # the worker has handed the scalar over, and the sink holds it
        child = multiprocessing.get_context("fork").Process(target=sink.flush)
        child.start()
        child.join()
    assert (child.exitcode, read_scalars(tmp_path)["loss"]) == (0, [(1, 1)])


def test_an_engine_that_runs_twice_logs_each_run_once(sink):
    trainer = tb.create_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
    tb.Monitor(sink, model, optimizer, loss_every=3, stats_every=3).attach(trainer)
    for _ in range(2):
        trainer.run(batches())
    assert steps(sink.scalars["train/loss"]) == [3, 6]
    assert steps(sink.scalars["model/gradients/avg_norm"]) == [3, 6]
    assert not optimizer._optimizer_step_pre_hooks


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts files through /proc")
def test_a_hundred_sinks_leave_no_thread_or_file(tmp_path):
    tb.MemorySink().close()
    gc.collect()
    files, threads, sinks = len(os.listdir("/proc/self/fd")), set(threading.enumerate()), []
    for number in range(100):
        with tb.TensorBoardSink(tmp_path / str(number), split=True) as sink:
            sink.scalar("train/loss", 1, 1)
            sinks.append(sink)
    assert len(os.listdir("/proc/self/fd")) <= files
    assert set(threading.enumerate()) <= threads


def watch_a_long_run(folder):
    torch.set_num_threads(1)
    model, resident = nn.Linear(4, 3), []
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters()), F.cross_entropy)

    @trainer.on(Events.ITERATION_COMPLETED(once=[10_000, 100_000]))
    def measure():
        sink.flush()
        # Not the peak: the list of all objects would set that.
        sizes = re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", Path("/proc/self/status").read_text())
        resident.append((sum(map(int, sizes)), len(gc.get_objects())))

    with tb.TensorBoardSink(folder) as sink:
        tb.Monitor(sink).attach(trainer)
        trainer.run(batches([2] * 100), max_epochs=1000)
    (kilobytes, objects), (later_kilobytes, later_objects) = resident
    assert kilobytes > 0
    assert later_kilobytes - kilobytes < 2048
    assert later_objects - objects < 1000


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isfile("/proc/self/status"), reason="reads memory from /proc")
def test_memory_stays_flat_over_a_hundred_thousand_iterations(tmp_path):
    assert in_process(watch_a_long_run, tmp_path) == 0
