"""A folder on this machine, or behind an fsspec URL, in which files appear whole or not at all."""

import copy
import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ignite_tb_ext._checks import checked_path
from ignite_tb_ext._secrets import learn, redacted

# On these an object appears only when its upload is complete, and renaming it would copy it.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "oss"}
_PAUSES = (0.2, 1.0, 4.0)  # seconds before each further attempt to reach a store


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.location = path

    def __str__(self) -> str:
        return str(self.location)

    def address(self, name: str) -> str:
        return str(self.location / name)

    def inside(self, name: str) -> "LocalFolder":
        return LocalFolder(self.location / name)

    def names(self) -> list[str]:
        return os.listdir(self.location) if self.location.is_dir() else []

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        yield self.location / name

    @contextmanager
    def writing(self, name: str, *, durable: bool = True) -> Iterator[Path]:
        """Yields a path to write to. If the block succeeds, that file becomes `name`."""
        self.location.mkdir(parents=True, exist_ok=True)
        unfinished = self.location / _partial_name(name)
        try:
            yield unfinished
            if durable:
                with unfinished.open("rb+") as file:
                    os.fsync(file.fileno())
            unfinished.replace(self.location / name)
        finally:
            unfinished.unlink(missing_ok=True)
        if durable:  # the new name must be on disk before an old one goes
            with suppress(OSError):  # Windows, and some network file systems, cannot
                descriptor = os.open(self.location, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def rename(self, name: str, new_name: str) -> None:
        (self.location / name).replace(self.location / new_name)

    def remove(self, name: str) -> None:
        """A file or a folder, if it is there."""
        if (path := self.location / name).is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


class RemoteFolder:
    """A `LocalFolder`'s counterpart behind a URL.

    Files pass through this machine's temporary folder.

    Only those of fsspec's methods are called that take a path literally: its `rm`, `mv` and `copy`
    expand `[`, `]`, `*` and `?`. `location` may hold a password, and `str` and `address` do not.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None = None) -> None:
        import fsspec  # slow to import

        self.location, self._options = url.rstrip("/"), dict(storage_options or {})
        learn(self._options)
        try:
            self._fs, root = fsspec.url_to_fs(url, **self._options)
        except (ImportError, ValueError) as error:
            raise type(error)(
                f"Cannot reach {self}: {redacted(str(error)).rstrip('.')}. Install the fsspec "
                "package for its protocol; for s3://, that is `pip install s3fs`, or the extra "
                "ignite_tb_ext[s3fs]."
            ) from None
        self._root = root.rstrip("/")
        self._is_object_store = url.partition("://")[0] in _OBJECT_STORES
        is_copied = type(self._fs).mv is fsspec.AbstractFileSystem.mv
        self._can_rename = not self._is_object_store and not is_copied

    def __str__(self) -> str:
        return str(redacted(self.location))

    def address(self, name: str) -> str:
        return f"{self}/{name}"

    def inside(self, name: str) -> "RemoteFolder":
        inner = copy.copy(self)
        vars(inner).update(location=f"{self.location}/{name}", _root=self._path(name))
        return inner

    def names(self) -> list[str]:
        self._fs.invalidate_cache()
        try:
            found = _asked(lambda: self._fs.ls(self._root, detail=False))
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in found]

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "file")
            _asked(lambda: self._fs.get_file(self._path(name), str(file)))
            yield file

    @contextmanager
    def writing(self, name: str, *, durable: bool = True) -> Iterator[Path]:
        """A write that is not `durable` is tried only once."""
        with tempfile.TemporaryDirectory() as folder:
            yield (file := Path(folder, "file"))
            _asked(lambda: self._upload(file, name), _PAUSES if durable else ())

    def rename(self, name: str, new_name: str) -> None:
        _asked(lambda: self._move(name, new_name))

    def remove(self, name: str) -> None:
        files = self._files_at(name)
        for file in files:
            with suppress(FileNotFoundError):
                _asked(partial(self._fs.rm_file, file))
        if files and files != [self._path(name)]:
            with suppress(Exception):  # an object store has no folders
                self._fs.rmdir(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _files_at(self, name: str) -> list[str]:
        self._fs.invalidate_cache()
        return list(_asked(lambda: self._fs.find(self._path(name))))

    def _move(self, name: str, new_name: str) -> None:
        old, new = self._path(name), self._path(new_name)
        if self._can_rename:
            self._fs.mv(old, new)
            return
        for file in self._files_at(name):
            self._fs.cp_file(file, new + file.partition(old)[2])
        self.remove(name)

    def _upload(self, file: Path, name: str) -> None:
        target = self._path(name)
        if self._is_object_store:
            self._fs.put_file(str(file), target)
            return
        self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        unfinished = _partial_name(name)
        try:
            self._fs.put_file(str(file), self._path(unfinished))
            self._move(unfinished, name)
        except Exception:
            with suppress(Exception):
                self._fs.rm_file(self._path(unfinished))
            raise


Folder = LocalFolder | RemoteFolder


@contextmanager
def explaining_write_errors(what: str, remedy: str) -> Iterator[None]:
    """Have an `OSError` in the block say what could not be written, and what to pass instead."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise type(error)(f"Cannot write {what}: {reason}. Pass {remedy}.") from error


def try_writing(folder: Folder) -> None:
    with folder.writing(".probe") as path:
        path.touch()
    folder.remove(".probe")


def folder_at(argument: str, given: Any, storage_options: Mapping[str, Any] | None) -> Folder:
    """The folder that the user has named with a path or a URL."""
    if isinstance(given, str) and given.startswith("file://"):
        given = given.removeprefix("file://")
    if isinstance(given, str) and "://" in given:
        return RemoteFolder(given, storage_options)
    if isinstance(given, os.PathLike) and re.match(r"[a-z][a-z0-9]+:[/\\]", os.fsdecode(given)):
        raise ValueError(f"{argument} is a Path that began as a URL. Pass it as a string.")
    return LocalFolder(checked_path(argument, given))


def partial_prefix(name: str) -> str:
    """What the unfinished copies of such files begin with. It has only the name's first word.

    TensorBoard would read any file that has "tfevents" in its name.
    """
    return ".partial-" + re.split(r"\W", name)[0]


def is_outage(error: BaseException) -> bool:
    """Whether a read failed through no fault of the file. A truncated one may give `EINVAL`."""
    is_the_files = (
        isinstance(error, FileNotFoundError) or getattr(error, "errno", 0) == errno.EINVAL
    )
    return isinstance(error, OSError | MemoryError) and not is_the_files


def _partial_name(name: str) -> str:
    return f"{partial_prefix(name)}-{os.urandom(6).hex()}"


def _asked(request: Callable[[], Any], pauses: Sequence[float] = _PAUSES) -> Any:
    """Raises only `OSError`s: a store's client has exceptions of its own, which may quote a URL."""
    try:
        return request()
    except Exception as error:
        if not pauses or isinstance(error, FileNotFoundError | PermissionError):
            if isinstance(error, OSError) and redacted(str(error)) == str(error):
                raise
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            raise kind(redacted(f"{type(error).__name__}: {error}")) from None
    time.sleep(pauses[0])
    return _asked(request, pauses[1:])
