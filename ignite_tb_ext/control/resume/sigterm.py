"""Deferring SIGTERM until the run can be saved."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn


class Sigterm:
    def __init__(self) -> None:
        self.received = False
        self.watching = False
        self._previous: Any = None

    def watch(self) -> None:
        """Catch the signal, unless it is ignored, handled from C, or this is no main thread."""
        self.watching = True
        current = signal.getsignal(signal.SIGTERM)
        ours_to_take = current is not None and current != signal.SIG_IGN
        if ours_to_take and threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._note)

    def stop_watching(self) -> None:
        self.watching = False
        previous, self._previous = self._previous, None
        if previous is not None and signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, previous)

    def exit(self) -> NoReturn:
        """Call the earlier signal handler, and raise `SystemExit` so that `with` blocks close."""
        previous, received, self.received = self._previous, self.received, False
        self.stop_watching()
        if received and callable(previous):
            previous(signal.SIGTERM, None)
        raise SystemExit(128 + signal.SIGTERM)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        # The loader's workers may have got it too, and torch would raise in mid-step when they die.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
