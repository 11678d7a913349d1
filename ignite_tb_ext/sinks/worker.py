"""The one background thread, which makes records and hands them to the sinks."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ignite_tb_ext.sinks.delivery import Delivery
from ignite_tb_ext.sinks.records import Record

MakeRecords = Callable[[], Iterable[Record]]

_JOB_BYTES = 1024  # about what a job's own Python objects take
_IDLE_SECONDS = 0.5
# Smaller jobs do not wake the worker, and wait for its next look: done together, they take less of
# the interpreter away from training.
_SMALL_JOB_BYTES = 16 << 10
_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE = 0.1, 0.05  # of waiting, before it is worth a warning


@dataclass
class Job:
    """Records to be made from a snapshot. `label` names them in a warning."""

    sinks: Sequence[Delivery]
    label: str
    size: int
    make: MakeRecords = tuple


class Worker:
    """Runs jobs in order, while those that wait stay within a bound in bytes.

    The thread starts with the first job and ends when idle. It is no daemon, so Python waits for
    it before any `atexit` function runs: however the script ends, what was logged gets written.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[Job] = deque()
        self._thread: threading.Thread | None = None
        self._busy = False
        self._dismissed = False
        self._is_held = False  # awake, but waiting for the holders
        self._holders = self._waiting_for_room = 0
        self._uncommitted: dict[Delivery, None] = {}
        self.pending_bytes = 0

    @contextmanager
    def job(self, sinks: Sequence[Delivery], label: str, size: int = 0) -> Iterator[Job]:
        """Wait for room, let the caller take a snapshot of `size` bytes, and queue the job."""
        job = Job(sinks, label, size + _JOB_BYTES)
        self._reserve(job)
        try:
            yield job
        except BaseException:
            self._release(job)
            raise
        self._queue(job)

    def submit(self, sinks: Sequence[Delivery], label: str, size: int, make: MakeRecords) -> None:
        """`job`, for a snapshot that has been taken already."""
        job = Job(sinks, label, size + _JOB_BYTES, make)
        self._reserve(job)
        self._queue(job)

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Start no job meanwhile, unless room runs out: it would slow the snapshots down."""
        with self._changed:
            self._holders += 1
        try:
            yield
        finally:
            with self._changed:
                self._holders -= 1
                if self._is_held:
                    self._changed.notify_all()

    def wait(self) -> None:
        """Return when every queued job is done."""
        if threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._jobs and not self._busy)

    def dismiss(self) -> None:
        """End the thread as soon as it has nothing to do."""
        with self._changed:
            thread, self._dismissed = self._thread, True
            self._changed.notify_all()
        if thread is not None and thread is not threading.current_thread():
            thread.join(_IDLE_SECONDS)

    def forget_parents_work(self) -> None:
        """A forked loader worker inherits the queue but not the thread, and must not write it."""
        for delivery in self._uncommitted:
            delivery.forget_held()
        Worker.__init__(self)

    def _reserve(self, job: Job) -> None:
        tightest = min(job.sinks, key=lambda delivery: delivery.sink.max_pending_bytes)

        def has_room() -> bool:  # a job that is larger than the bound passes alone
            after = self.pending_bytes + job.size
            return after <= tightest.sink.max_pending_bytes or self.pending_bytes == 0

        with self._changed:
            if not has_room() and threading.current_thread() is not self._thread:
                began = time.perf_counter()
                self._waiting_for_room += 1
                try:
                    self._changed.notify_all()
                    self._changed.wait_for(has_room)
                finally:
                    self._waiting_for_room -= 1
                tightest.waited += time.perf_counter() - began
            self.pending_bytes += job.size
        waited, age = tightest.waited, time.perf_counter() - tightest.opened_at
        if waited > _NOTICEABLE_SECONDS and waited > _NOTICEABLE_SHARE * age:
            tightest.warnings.warn(
                "slow",
                f"Logging is holding training up: {tightest.sink!r} has max_pending_bytes="
                f"{tightest.sink.max_pending_bytes} of work waiting. Nothing is lost. Log less "
                "often, or raise that bound.",
            )

    def _release(self, job: Job) -> None:
        with self._changed:
            self.pending_bytes -= job.size
            if self._waiting_for_room:
                self._changed.notify_all()

    def _queue(self, job: Job) -> None:
        with self._changed:
            self._jobs.append(job)
            if job.size > _SMALL_JOB_BYTES:
                self._changed.notify_all()
            if self._thread is not None:
                return
            self._dismissed = False
            self._thread = threading.Thread(target=self._run, name="ignite_tb_ext", daemon=False)
            try:
                if threading.main_thread().is_alive():
                    self._thread.start()
                    return
            except RuntimeError:
                pass
            # Called from `atexit`, or out of threads: nobody would wait for one, so work here.
            self._thread, self._dismissed = threading.current_thread(), True
        self._run()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._dismissed, _IDLE_SECONDS)
                self._is_held = True
                self._changed.wait_for(
                    lambda: not self._holders or self._waiting_for_room or self._dismissed
                )
                self._is_held = False
                if not self._jobs and not self._uncommitted:
                    self._thread = None
                    return
                job = self._jobs.popleft() if self._jobs else None
                self._busy = True
            try:
                if job is None:
                    self._commit()
                else:
                    self._do(job)
            finally:
                with self._changed:
                    self._busy = False
                    if not self._jobs:  # a thread that is woken sooner only takes the interpreter
                        self._changed.notify_all()

    def _do(self, job: Job) -> None:
        try:
            for record in job.make():
                for delivery in job.sinks:
                    self._uncommitted[delivery] = None
                    delivery.deliver(record)
        except BaseException as error:
            for delivery in job.sinks:
                delivery.sink.dropped += 1
            job.sinks[0].warnings.report(f"Could not log {job.label}", error, key=job.label)
        finally:
            job.make = tuple  # frees the snapshot before its bytes are given back
            self._release(job)

    def _commit(self) -> None:
        while self._uncommitted:
            delivery, _ = self._uncommitted.popitem()
            delivery.call(delivery.sink.commit)


WORKER = Worker()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WORKER.forget_parents_work)
