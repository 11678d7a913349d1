"""Keeping a second job out of a local folder."""

import os
import sys
from pathlib import Path


class FolderLock:
    """The operating system's lock on a folder. It leaves no file, and ends with its job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def acquire(self) -> None:
        if sys.platform == "win32" or self._descriptor is not None:
            return
        import fcntl

        self._descriptor = os.open(self._folder, os.O_RDONLY)
        _HELD.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise RuntimeError(
                f"Another job is running in {self._folder}, and each would overwrite the other's "
                "checkpoints. Wait for it or end it, or give AutoResume a directory of its own."
            ) from None
        except OSError:  # some network file systems have no locks
            self.release()

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        _HELD.discard(self)
        if descriptor is not None:
            os.close(descriptor)


_HELD: set[FolderLock] = set()


def _release_in_child() -> None:
    """Release the locks in a child: a loader's worker may outlive a killed job."""
    for lock in list(_HELD):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
