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
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c


class EventFile:
    """Appends events, unbuffered: what `append` has returned from outlives the process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: io.FileIO | None = None

    def open(self) -> io.FileIO:
        """The current file. The first call, and the first after a fault, starts a new one."""
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            # TensorBoard reads a folder's files in the order of their names.
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{socket.gethostname()}"
            path = self.folder / f"{name}.{os.getpid()}.{os.urandom(3).hex()}"
            self._file = io.FileIO(path, "x")
            try:
                self.append(file_version="brain.Event:2")
            except OSError:
                path.unlink(missing_ok=True)  # on a full disk, do not leave one for each attempt
                raise
        return self._file

    def append(self, **fields: Any) -> None:
        data = Event(wall_time=time.time(), **fields).SerializeToString()
        length = struct.pack("<Q", len(data))
        checks = [struct.pack("<I", masked_crc32c(part)) for part in (length, data)]
        unwritten = memoryview(b"".join((length, checks[0], data, checks[1])))
        file = self.open()
        try:
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        except OSError:
            self.close()  # nothing after a torn record can be read
            raise

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def __del__(self) -> None:
        self.close()
