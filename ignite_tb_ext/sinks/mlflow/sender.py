"""Making requests in order on a thread of their own, through outages."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_PAUSE = 1.0  # seconds between attempts, besides those that MLflow's client makes


class Request(NamedTuple):
    """One call of the server's.

    Attributes:
        records: How many are lost if it is never made.
        size: The bytes of memory that it holds.
        parts: Gives smaller requests, to be made in its place if it is refused.
    """

    label: str
    send: Callable[[], object]
    records: int = 1
    size: int = 0
    parts: Callable[[], list["Request"]] = list


class Sender:
    """A request that waits for the server holds up neither training nor the other sinks.

    Args:
        is_outage: Whether a request that has raised this may yet succeed.
        on_loss: Is told of a request that the server has refused.
    """

    def __init__(
        self,
        is_outage: Callable[[Exception], bool],
        on_loss: Callable[[Request, Exception], None],
    ) -> None:
        self._is_outage, self._on_loss = is_outage, on_loss
        self._waiting: deque[Request] = deque()
        self._changed = threading.Condition()
        self._is_running = False
        self._moved_at = 0.0  # when the first of them became the first
        self.size = 0

    def add(self, request: Request) -> None:
        with self._changed:
            self._waiting.append(request)
            self.size += request.size
            if not self._is_running:
                self._is_running, self._moved_at = True, time.monotonic()
                threading.Thread(target=self._run, name="MlflowSink", daemon=True).start()

    def wait(self, patience: float) -> bool:
        """Returns whether all was sent, unless one request has taken so many seconds in all."""
        with self._changed:
            while self._waiting and (left := self._moved_at + patience - time.monotonic()) > 0:
                self._changed.wait(left)
            return not self._waiting

    def wait_again(self, patience: float) -> bool:
        """`wait`, with the time counted from now."""
        self._moved_at = time.monotonic()
        return self.wait(patience)

    def give_up(self) -> int:
        """Returns how many records are lost."""
        with self._changed:
            lost, self._waiting, self.size = self._waiting, deque(), 0
            return sum(request.records for request in lost)

    def _run(self) -> None:
        while (request := self._first()) is not None:
            parts = []
            try:
                request.send()
            except Exception as error:
                if self._is_outage(error):
                    time.sleep(_PAUSE)
                    continue
                if not (parts := request.parts()):
                    self._on_loss(request, error)
            with self._changed:
                if self._waiting and self._waiting[0] is request:
                    self.size -= self._waiting.popleft().size
                    self._waiting.extendleft(reversed(parts))
                self._moved_at = time.monotonic()
                self._changed.notify_all()

    def _first(self) -> Request | None:
        with self._changed:
            self._is_running = bool(self._waiting)
            return self._waiting[0] if self._waiting else None
