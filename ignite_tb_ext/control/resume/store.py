"""A folder of checkpoints: written atomically, checked when read, and pruned with care."""

import os
import re
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ignite_tb_ext.control.resume.format import FORMAT_VERSION
from ignite_tb_ext.control.resume.serialization import require_plain

_NAME = re.compile(r"checkpoint-(\d+)\.pt")


class Store:
    def __init__(self, directory: Path, keep: int) -> None:
        self.directory = directory
        self.keep = keep
        self._partial = directory / ".partial"
        self._valid: set[Path] = set()  # those that this process has written or verified

    def path_for(self, iteration: int) -> Path:
        return self.directory / f"checkpoint-{iteration:09}.pt"

    def paths(self) -> list[Path]:
        """Newest first."""
        found = self.directory.iterdir() if self.directory.is_dir() else ()
        return sorted((path for path in found if _NAME.fullmatch(path.name)), key=_number)[::-1]

    def require_writable(self) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
            self._partial.unlink()
        except OSError as error:
            raise type(error)(
                f"Cannot write checkpoints to {self.directory}: {error.strerror}. Pass a directory "
                "that is writable, or can be made."
            ) from error

    def read(self, path: Path) -> dict[str, Any]:
        """Raises `UnusableError` for a newer format, and anything else for a damaged file."""
        self._verify(path)
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        if state["format_version"] > FORMAT_VERSION:
            raise UnusableError(
                f"{path} has format version {state['format_version']}, and this release of "
                f"ignite_tb_ext reads up to {FORMAT_VERSION}. Upgrade the library to resume it."
            )
        return state

    def write(self, path: Path, state: Mapping[str, Any]) -> None:
        """Afterwards `path` is valid, or is as it was."""
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            with self._partial.open("wb") as file:
                torch.save({"format_version": FORMAT_VERSION, **state}, file)
                file.flush()
                os.fsync(file.fileno())
            require_plain(self._partial)
            if path.exists() and not self._is_valid(path):
                path.replace(path.with_name(f"{path.name}.damaged-{os.urandom(3).hex()}"))
            self._partial.replace(path)
        finally:
            self._partial.unlink(missing_ok=True)
        self._valid.add(path)
        _sync_folder(self.directory)  # the new name must be on disk before an old one goes
        older = [other for other in self.paths() if _number(other) <= _number(path)]
        for surplus in list(filter(self._is_valid, older))[self.keep :]:
            surplus.unlink()
            shutil.rmtree(shards_of(surplus), ignore_errors=True)
            self._valid.discard(surplus)

    def _is_valid(self, path: Path) -> bool:
        if path not in self._valid:
            with suppress(Exception):
                self._verify(path)
        return path in self._valid

    def _verify(self, path: Path) -> None:
        """`torch.load` ignores the archive's checksums, and takes flipped bits as weights."""
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
        self._valid.add(path)


class UnusableError(RuntimeError):
    """A valid checkpoint that this run cannot take. An older one must not be used instead."""


def shards_of(path: Path) -> Path:
    """The folder beside a checkpoint that holds its sharded tensors."""
    return path.with_suffix(".shards")


def _number(path: Path) -> int:
    return int(path.stem.partition("-")[2])


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows, and some network file systems, cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
