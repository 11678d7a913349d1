"""What every sink is, and several sinks as one."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext._distributed import rank
from ignite_tb_ext.sinks.faults import Faults
from ignite_tb_ext.sinks.outlet import Outlet
from ignite_tb_ext.sinks.records import Record
from ignite_tb_ext.sinks.snapshots import POOL
from ignite_tb_ext.sinks.worker import WORKER

DEFAULT_PENDING_BYTES = 256 << 20

Same = TypeVar("Same", bound="Sink")


class Sink(Outlet, ABC):
    """Somewhere for records to go. A context manager, which closes it.

    A sink of your own implements `write`, and `commit` and `release` if it holds anything back.
    They are never called at the same time. An exception in them becomes one warning.

    Args:
        max_pending_bytes: How much may wait for the background worker before training does.
            Among a handler's sinks the smallest applies. One larger tensor passes alone.

    Attributes:
        dropped: How many records were lost to faults.
        closed: Whether `close` has been called.

    Examples:
        >>> class PrintSink(Sink):
        ...     def write(self, record):
        ...         if isinstance(record, ScalarRecord):
        ...             print(record.step, record.tag, record.value)
        >>> with PrintSink() as sink:
        ...     sink.scalar("answer", 42, step=1)
        1 answer 42.0
    """

    def __init__(self, *, max_pending_bytes: int = DEFAULT_PENDING_BYTES) -> None:
        self.max_pending_bytes = positive_int("max_pending_bytes", max_pending_bytes)
        self.dropped = 0
        self.closed = False
        self._faults = Faults()
        self._waited = 0.0  # seconds that training has waited at this sink's bound
        self._opened_at = time.perf_counter()
        self._writing = threading.RLock()

    @abstractmethod
    def write(self, record: Record) -> None:
        """Write one record. Called on the background worker; ignore kinds that you do not know."""

    def commit(self) -> None:
        """Write what `write` has held back. Called by `flush`, and whenever logging pauses."""

    def release(self) -> None:
        """Give up files and connections. Called once, by `close`."""

    def rewind(self, step: int) -> None:
        """Take back what was logged after `step`, if that can be done. `AutoResume` calls this."""

    def flush(self) -> None:
        """Return when all that was logged has been written."""
        WORKER.wait()
        self._commit()

    def close(self) -> None:
        """Flush, and take no more records. Closing again does nothing."""
        if self.closed:
            return
        self.flush()
        with self._writing:
            self.closed = True
            try:
                self.release()
            except Exception as error:
                self._faults.report(f"{self!r} could not be closed", error)
        WORKER.dismiss()
        POOL.clear()

    def __enter__(self: Same) -> Same:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def _sinks(self) -> tuple["Sink", ...]:
        return (self,)

    def _age(self) -> float:
        return time.perf_counter() - self._opened_at

    def _deliver(self, record: Record) -> None:
        try:
            with self._writing:
                if self.closed:
                    self._refuse_closed()
                self.write(record)
        except Exception as error:
            self.dropped += 1
            self._faults.report(f"{self!r} could not write {record.tag!r}", error)

    def _commit(self) -> None:
        self._contain(self.commit)

    def _forget_held(self) -> None:
        """In a forked process: what `write` has held back is the parent's to commit."""

    def _rewind(self, step: int) -> None:
        self.flush()
        if rank() == 0:
            self._contain(lambda: self.rewind(step))

    def _contain(self, action: Callable[[], None]) -> None:
        try:
            with self._writing:
                if not self.closed:
                    action()
        except Exception as error:
            self._faults.report(f"{self!r} could not write", error)

    def _refuse_closed(self) -> None:
        raise RuntimeError(
            f"{self!r} is closed. Log inside its `with` block, which must hold trainer.run(), or "
            "make a new sink."
        )


Sinks = Sink | Sequence[Sink]


class SinkGroup(Outlet):
    """A handler's `sink` argument, one sink or a list, as a single thing to log to."""

    def __init__(self, sink: Sinks) -> None:
        given = tuple(sink) if isinstance(sink, list | tuple) else (sink,)
        self.members = tuple(dict.fromkeys(each for each in given if isinstance(each, Sink)))
        if not given or not all(isinstance(each, Sink) for each in given):
            raise TypeError(
                f"sink must be a sink or a list of sinks, got {sink!r}. Pass one such as "
                "TensorBoardSink('runs/first'), which also takes a SummaryWriter."
            )

    @property
    def _sinks(self) -> tuple[Sink, ...]:
        return self.members

    def _require_open(self) -> None:
        for sink in self.members:
            if sink.closed:
                sink._refuse_closed()

    def flush(self) -> None:
        for sink in self.members:
            sink.flush()

    def __repr__(self) -> str:
        return repr(self.members[0] if len(self.members) == 1 else list(self.members))
