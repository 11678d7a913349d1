"""One folder's TensorBoard event file.

tensorboardX's own writers are not used. `SummaryWriter` hangs for good after one write error.
`EventsWriter` buffers, so it cannot say which records an error has lost, and it truncates a file
of the same name.
"""

import io
import os
import socket
import struct
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c


class EventFile:
    """Appends events, unbuffered: what `append` has returned from outlives the process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: io.FileIO | None = None
        self._has_events = False  # beside the header

    def open(self) -> io.FileIO:
        """The current file. The first call, and the first after an error, starts a new one."""
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads a folder's files in the order of their names.
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{socket.gethostname()}"
            path = self.folder / f"{name}.{os.getpid()}.{os.urandom(3).hex()}"
            self._file, self._has_events = io.FileIO(path, "x"), False
            self.append(file_version="brain.Event:2")
            self._has_events = False
        return self._file

    def was_deleted(self) -> bool:
        """Writing to a deleted file raises nothing. After a True, the next write starts anew."""
        if self._file is None or os.fstat(self._file.fileno()).st_nlink:
            return False
        self.close()
        return True

    def purge_after(self, step: int) -> None:
        """Have TensorBoard forget the events after `step` that came before this call."""
        for _ in range(2):  # the server's Python loader takes the first for the run's own start
            self.append(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def append(self, **fields: Any) -> None:
        self.append_all([fields])

    def append_all(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Write all of these, or none."""
        unwritten = record = memoryview(b"".join(map(_framed, events)))
        file = self.open()
        try:
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        except OSError:
            with suppress(OSError):  # give the space back, and leave no file for each attempt
                file.truncate(file.tell() - len(record) + len(unwritten))
                if not self._has_events:
                    os.unlink(file.name)
            self.close()  # a reader may have met the torn record, and reads nothing after it
            raise
        self._has_events = True

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def __del__(self) -> None:
        self.close()


def _framed(fields: Mapping[str, Any]) -> bytes:
    data = Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    checks = [struct.pack("<I", masked_crc32c(part)) for part in (length, data)]
    return b"".join((length, checks[0], data, checks[1]))
