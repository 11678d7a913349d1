"""Handing records to one sink: one call at a time, and never with an exception."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ignite_tb_ext._warnings import WarnOnce
from ignite_tb_ext.sinks.records import Record


class Writer(Protocol):
    """What the worker needs of a `Sink`."""

    max_pending_bytes: int
    dropped: int
    closed: bool

    def write(self, record: Record) -> None: ...

    def commit(self) -> None: ...


@dataclass(eq=False)
class Delivery:
    """The worker's side of a sink.

    Attributes:
        refuse_closed: Raises the error for a closed sink.
        forget_held: In a forked process, drops what `write` has held back for the parent to commit.
        waited: Seconds that training has waited at this sink's bound.
    """

    sink: Writer
    refuse_closed: Callable[[], None]
    forget_held: Callable[[], None]
    warnings: WarnOnce = field(default_factory=WarnOnce)
    waited: float = 0.0
    opened_at: float = field(default_factory=time.perf_counter)
    lock: Any = field(default_factory=threading.RLock)

    def deliver(self, record: Record) -> None:
        try:
            with self.lock:
                if self.sink.closed:
                    self.refuse_closed()
                self.sink.write(record)
        except Exception as error:
            self.sink.dropped += 1
            self.warnings.report(f"{self.sink!r} could not write {record.tag!r}", error)

    def call(self, method: Callable[[], None], failure: str = "could not write") -> None:
        """Call one of the sink's methods, unless it is closed."""
        try:
            with self.lock:
                if not self.sink.closed:
                    method()
        except Exception as error:
            self.warnings.report(f"{self.sink!r} {failure}", error)
