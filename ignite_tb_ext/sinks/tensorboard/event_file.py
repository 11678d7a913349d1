"""TensorBoard's event files: writing one folder's, and reading any.

tensorboardX's own writers are not used. `SummaryWriter` hangs for good after one write error.
`EventsWriter` buffers, so it cannot say which records an error has lost, and it truncates a file
of the same name.
"""

import io
import math
import os
import re
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from ignite_tb_ext._folders import Folder, RemoteFolder

_UPLOAD_EVERY = 10.0  # seconds
_LARGEST_FILE, _MOST_UNSENT = 4 << 20, 256 << 20  # bytes
_MOST_RESENT = 8  # times a file's size
_NAME = re.compile(r"events\.out\.tfevents\.\d+\.\d{9}\.(.*\.[0-9a-f]{6})")


class EventFile:
    """Appends events, unbuffered: what `append` has returned from outlives the process.

    Attributes:
        names: Of the files that it has started.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = os.urandom(3).hex()
        self.names: list[str] = []
        self._file: io.FileIO | None = None
        self._has_events = False  # beside the header

    def open(self) -> io.FileIO:
        """The current file. The first call, and the first after an error, starts a new one."""
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.names.append(_new_name(self._writer))
            self._file, self._has_events = io.FileIO(self.folder / self.names[-1], "x"), False
            self.append(file_version="brain.Event:2")
            self._has_events = False
        return self._file

    def sync(self, *, now: bool) -> None:
        """Nothing is held back."""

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


class RemoteEventFile(EventFile):
    """An object store cannot append, so the file is uploaded again as it grows.

    The next file is begun when the uploads have come to several times its size.
    """

    def __init__(self, remote: RemoteFolder) -> None:
        self._remote, self._file, self.names = remote, None, []
        self._writer, self._content = os.urandom(3).hex(), bytearray()
        self._uploaded = self._sent = 0
        self._tried_at = -math.inf

    def open(self) -> Any:
        self.append_all([])
        self.sync(now=True)

    def append_all(self, events: Iterable[Mapping[str, Any]]) -> None:
        if len(self._content) > _MOST_UNSENT:
            raise OSError(f"{_MOST_UNSENT >> 20} MiB are waiting for {self._remote}")
        if not self._content:
            self.names.append(_new_name(self._writer))
            self._uploaded = self._sent = 0
            self._content += _framed({"file_version": "brain.Event:2"})
        self._content += b"".join(map(_framed, events))

    def sync(self, *, now: bool) -> None:
        """Upload what is new, `now` or if it is time. What fails is kept for the next call."""
        is_due = now or time.monotonic() - self._tried_at > _UPLOAD_EVERY
        if is_due and len(self._content) > self._uploaded:
            try:
                with self._remote.writing(self.names[-1], durable=False) as path:
                    path.write_bytes(self._content)
            finally:
                self._tried_at = time.monotonic()
            self._uploaded = len(self._content)
            self._sent += self._uploaded
            if self._uploaded > _LARGEST_FILE or self._sent > _MOST_RESENT * self._uploaded:
                self.close()

    def close(self) -> None:
        self._content, self._uploaded = bytearray(), 0


class DamagedFileError(Exception):
    """An event file cannot be read on, although more follows."""


def event_files(folder: Folder) -> list[str]:
    """The event files' names, oldest first."""
    return sorted(name for name in folder.names() if "tfevents" in name)


def is_ours(name: str) -> bool:
    """Whether an `EventFile` wrote the file of this name."""
    return _NAME.fullmatch(name) is not None


def writer_of(name: str) -> str:
    """What the names of one writer's files have in common."""
    return match[1] if (match := _NAME.fullmatch(name)) else name


def set_aside_after(folder: Folder, step: int) -> bool:
    """Move our events after `step` to files that TensorBoard does not read. Returns if any were.

    Its default loader knows no other way to forget a point, unless that tag is logged again.
    """
    finished, has_moved = set(), False
    for name in filter(is_ours, reversed(event_files(folder))):
        if writer_of(name) in finished:
            continue
        with suppress(DamagedFileError):
            if not any(event.step > step for event in events_in(folder, name)):
                finished.add(writer_of(name))
                continue
            aside = f"{name.replace('tfevents', 'abandoned', 1)}.after-{step}"
            with ExitStack() as stack:
                paths = [stack.enter_context(folder.writing(target)) for target in (name, aside)]
                kept, moved = (stack.enter_context(path.open("wb")) for path in paths)
                for event in events_in(folder, name):
                    (moved if event.step > step else kept).write(_with_checksums(event))
            has_moved = True
    return has_moved


def events_in(folder: Folder, name: str) -> Iterator[Any]:
    """The events of one file. A torn last one, as a live or killed run leaves it, is left out."""
    with folder.reading(name) as path, path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            length, check = struct.unpack("<QI", header)
            is_valid = check == masked_crc32c(header[:8])
            data, footer = (file.read(length), file.read(4)) if is_valid else (b"", b"")
            if is_valid and len(footer) < 4:
                return
            if not is_valid or footer != struct.pack("<I", masked_crc32c(data)):
                at = file.tell()
                if file.read().strip(b"\0"):  # after a power cut, a file may end in zeros
                    raise DamagedFileError(f"{folder.address(name)} is damaged before byte {at}")
                return
            yield Event.FromString(data)


def _new_name(writer: str) -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{socket.gethostname()}"
    return f"{name}.{os.getpid()}.{writer}"


def _framed(fields: Mapping[str, Any]) -> bytes:
    return _with_checksums(Event(wall_time=time.time(), **fields))


def _with_checksums(event: Any) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    checks = [struct.pack("<I", masked_crc32c(part)) for part in (length, data)]
    return b"".join((length, checks[0], data, checks[1]))
