"""Deferring a signal until the run can be saved."""

import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

_SAVING = "AutoResume: finishing this iteration, and saving. Press Ctrl-C again to stop at once."


class SignalCatcher:
    """Catches SIGTERM, the first Ctrl-C, and any others that are named.

    Attributes:
        received: The first that has come.
    """

    def __init__(self, others: Any) -> None:
        listed = (
            others if isinstance(others, Iterable) and not isinstance(others, str) else [others]
        )
        self.others = tuple(map(_checked, listed))
        self.received: signal.Signals | None = None
        self.watching = False
        self._previous: dict[signal.Signals, Any] = {}

    def watch(self) -> None:
        """Catch each signal, unless it is ignored, handled from C, or this is no main thread."""
        self.watching = True
        # A script that has a handler of its own for Ctrl-C has other plans for it.
        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        numbers = {signal.SIGTERM, *self.others, *[signal.SIGINT] * is_usual}
        for number in (number for number in numbers if _CAUGHT.get(number) is not self):
            current = signal.getsignal(number)
            ours_to_take = current is not None and current != signal.SIG_IGN
            if ours_to_take and threading.current_thread() is threading.main_thread():
                self._previous[number] = signal.signal(number, self._note)
                _CAUGHT[number] = self

    def stop_watching(self) -> None:
        self.watching = False
        for number, previous in self._previous.items():
            if _CAUGHT.get(number) is self:
                del _CAUGHT[number]
            if signal.getsignal(number) == self._note:
                signal.signal(number, previous)

    def exit(self) -> NoReturn:
        """Call the earlier signal handler, and raise `SystemExit` so that `with` blocks close.

        Python's own handler for Ctrl-C raises `KeyboardInterrupt`.
        """
        received, self.received = self.received, None
        previous = None if received is None else self._previous.get(received)
        self.stop_watching()
        if callable(previous):
            previous(received, None)
        raise SystemExit(128 + (received or signal.SIGTERM))

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.received is not None:
            self.received = signal.SIGINT
            self.exit()
        self.received = self.received or signal.Signals(number)
        # The loader's workers may have got it too, and torch would raise in mid-step when they die.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if number == signal.SIGINT:
            with suppress(RuntimeError):  # the signal has interrupted another write
                print(_SAVING, file=sys.stderr)


def _checked(given: Any) -> signal.Signals:
    try:
        number = signal.Signals[given] if isinstance(given, str) else signal.Signals(given)
    except (KeyError, ValueError):
        number = None
    if number is None or number.name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(
            f"signals must be ones that can be caught, got {given!r}. Pass such as "
            "[signal.SIGUSR1]."
        )
    return number


# A forked child would inherit the handlers, and `Pool.terminate` would wait for it for ever. The
# signals are blocked during the fork, since Python drops one that comes before the child is set up.
_CAUGHT: dict[signal.Signals, SignalCatcher] = {}
_FORKING = threading.local()


def _block() -> None:
    _FORKING.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_CAUGHT)) if _CAUGHT else None


def _unblock() -> None:
    if (mask := getattr(_FORKING, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _give_back_in_child() -> None:
    for watcher in list(_CAUGHT.values()):
        watcher.stop_watching()
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_give_back_in_child)
