"""A folder of checkpoints: written atomically, checked when read, and pruned with care."""

import json
import os
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from ignite_tb_ext._folders import (
    Folder,
    LocalFolder,
    explaining_write_errors,
    is_outage,
    partial_prefix,
)
from ignite_tb_ext.resume.format import FORMAT_VERSION
from ignite_tb_ext.resume.lock import FolderLock
from ignite_tb_ext.resume.serialization import require_plain

_NAME = re.compile(r"checkpoint-(\d{9}|[1-9]\d{9,})\.pt")


class DamagedError(Exception):
    """A checkpoint that is there, and is not what was written."""


class UnusableError(RuntimeError):
    """A valid checkpoint that this run cannot take. An older one must not be used instead."""


class Store:
    """A folder of checkpoints, named by iteration.

    Each may have `.shards` and `.json` notes beside it. One with a `.keep` is never pruned.
    """

    def __init__(self, folder: Folder, keep: int, keep_every: int | None = None) -> None:
        self.folder, self.keep, self.keep_every = folder, keep, keep_every
        self.protected: Collection[int | None] = ()  # from being pruned, for the time being
        self._lock = FolderLock(folder.location) if isinstance(folder, LocalFolder) else None
        self._is_valid: dict[int, bool] = {}  # of those that this process has written or read

    def address(self, iteration: int, suffix: str = "pt") -> str:
        return self.folder.address(name_of(iteration, suffix))

    def iterations(self) -> list[int]:
        """Newest first."""
        found = filter(None, map(_NAME.fullmatch, self.folder.names()))
        return sorted((int(match[1]) for match in found), reverse=True)

    def is_milestone(self, iteration: int) -> bool:
        return self.keep_every is not None and iteration % self.keep_every == 0

    def open(self) -> str:
        """Take the folder for this job. Returns the name of a new file, for others to look for."""
        mark = f".probe-{os.urandom(4).hex()}"
        with (
            explaining_write_errors(f"checkpoints to {self.folder}", "a writable directory"),
            ExitStack() as undo,
        ):
            undo.callback(self.close)
            if isinstance(self.folder, LocalFolder):
                self.folder.location.mkdir(parents=True, exist_ok=True)
            self.lock()
            with self.folder.writing(mark) as path:
                path.write_text("?")
            for name in self.folder.names():  # what a killed job has left
                if name.startswith(partial_prefix(name_of(0))):
                    self.folder.remove(name)
            undo.pop_all()
        return mark

    def lock(self) -> None:
        if self._lock is not None:
            self._lock.acquire()

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    @contextmanager
    def opened(self, iteration: int) -> Iterator[IO[bytes]]:
        """A store that cannot be reached raises its own error, since the file may be sound."""
        with self.folder.reading(name_of(iteration)) as path, path.open("rb") as file:
            yield file

    def load(self, iteration: int, file: IO[bytes]) -> dict[str, Any]:
        try:
            _verify(file)
            file.seek(0)
            state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
            version = state["format_version"]
        except Exception as error:
            if is_outage(error):
                raise
            self._is_valid[iteration] = False
            raise DamagedError(f"{type(error).__name__}: {error}") from error
        self._is_valid[iteration] = True
        if version > FORMAT_VERSION:
            raise UnusableError(
                f"{self.address(iteration)} has format version {version}, and this release of "
                f"ignite_tb_ext reads up to {FORMAT_VERSION}. Upgrade the library to resume it."
            )
        return state

    def write(self, iteration: int, state: Mapping[str, Any]) -> None:
        """Afterwards the checkpoint is valid, or is as it was."""
        name, present = name_of(iteration), self.iterations()
        if self.is_milestone(iteration):
            with self.folder.writing(name_of(iteration, "keep")) as path:
                path.write_text("AutoResume does not prune the checkpoint of this name.\n")
        with self.folder.writing(name) as path:
            with path.open("wb") as file:
                torch.save({"format_version": FORMAT_VERSION, **state}, file)
            require_plain(path)
            if iteration in present:
                self.folder.remove(name_of(iteration, "json"))
                if not self._checked(iteration):
                    self.folder.rename(name, f"{name}.damaged-{os.urandom(3).hex()}")
        self._is_valid[iteration] = True
        names = self.folder.names()
        older = [
            other
            for other in present
            if other < iteration and name_of(other, "keep") not in names and self._checked(other)
        ]
        for surplus in older[self.keep - 1 :]:
            if surplus not in self.protected:
                self.remove(surplus)

    def remove(self, iteration: int) -> None:
        for suffix in ("pt", "json", "shards", "keep"):
            self.folder.remove(name_of(iteration, suffix))

    def take_back(self, iteration: int) -> None:
        """Remove the later checkpoints, newest first, and this one's notes on what followed it."""
        for later in (other for other in self.iterations() if other > iteration):
            self.remove(later)
        self.folder.remove(name_of(iteration, "json"))

    def make_room(self, iteration: int) -> None:
        """Rename a checkpoint here, so that it is never paired with half-written shards."""
        names, mark = self.folder.names(), os.urandom(3).hex()
        file, shards = name_of(iteration), name_of(iteration, "shards")
        for old in (name for name in (file, shards) if file in names and name in names):
            self.folder.rename(old, f"{old}.replaced-{mark}")
        for suffix in ("shards", "json"):
            self.folder.remove(name_of(iteration, suffix))

    def read_notes(self, iteration: int) -> dict[str, Any]:
        """What was learnt after a checkpoint was written. A run resumes without them too."""
        with suppress(OSError):
            return self.read_json(name_of(iteration, "json"))
        return {}

    def write_notes(self, iteration: int, notes: Mapping[str, Any]) -> None:
        if self._is_valid.get(iteration):
            self.write_json(name_of(iteration, "json"), notes, durable=False)

    def read_json(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError), self.folder.reading(name) as path:
            return dict(json.loads(path.read_text()))
        return {}

    def write_json(self, name: str, value: Mapping[str, Any], *, durable: bool = True) -> None:
        with self.folder.writing(name, durable=durable) as path:
            path.write_text(json.dumps(value))

    def _checked(self, iteration: int) -> bool:
        """Whether it is valid. A remote one is not downloaded just to see."""
        if iteration not in self._is_valid and isinstance(self.folder, LocalFolder):
            self._is_valid[iteration] = False
            with suppress(Exception):
                _verify(self.folder.location / name_of(iteration))
                self._is_valid[iteration] = True
        return self._is_valid.get(iteration, True)


def iteration_in(name: str) -> int | None:
    """The iteration of the checkpoint that has this name. None if it is no checkpoint's."""
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


def name_of(iteration: int, suffix: str = "pt") -> str:
    return f"checkpoint-{iteration:09}.{suffix}"


def _verify(file: Path | IO[bytes]) -> None:
    """`torch.load` ignores the archive's checksums, and takes flipped bits as weights."""
    with zipfile.ZipFile(file) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile("a checksum does not match")
