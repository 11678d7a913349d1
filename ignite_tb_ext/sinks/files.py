"""A file or a folder to be recorded, and what is said about it."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ignite_tb_ext._checks import StrPath, checked_path
from ignite_tb_ext._secrets import redacted
from ignite_tb_ext.sinks.json_values import fields_of, plain


@dataclass(frozen=True, eq=False)
class Artifact:
    """Files that belong together. They are never read into memory.

    Attributes:
        path: The file or the folder.
        files: Each file, by its name within the artifact.
        kind: `"model"`, `"dataset"` (an input of the run) or any other word.
        name: None leaves it to the sink.
        metadata: In the types that JSON has.
        description: Free text.
        temporary: Whether the files are deleted along with this object, so that a sink must
            copy them to keep them.
    """

    path: Path
    files: Mapping[str, Path]
    kind: str = "file"
    name: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    description: str | None = None
    temporary: bool = False


def existing(path: StrPath) -> Path:
    found = checked_path("path", path)
    if not found.exists():
        raise FileNotFoundError(f"{found} does not exist. Pass the path of a file or a folder.")
    return found


def checked_exclusions(exclude: StrPath | Iterable[StrPath] | None) -> list[str]:
    """One path, several or None, as a list."""
    given = [exclude] if isinstance(exclude, str | os.PathLike) else exclude or ()
    try:
        return [os.fspath(path) for path in given]
    except TypeError:
        raise TypeError(
            f"exclude must be paths, got {exclude!r}. Pass a list such as ['cache']."
        ) from None


def files_in(path: Path, exclude: Collection[str] = ()) -> dict[str, Path]:
    """The files in or at `path`, by relative name, without hidden ones and `exclude`."""
    left_out = {path / os.path.expanduser(name) for name in exclude}  # an absolute one stays

    def walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if folder.resolve() in above:  # a link back up
            return
        for entry in sorted(folder.iterdir()):
            if entry in left_out or entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk(entry, (*above, folder.resolve()))
            elif entry.is_file():
                yield entry

    if path.is_file():
        return {path.name: path}
    files = {file.relative_to(path).as_posix(): file for file in walk(path, ())}
    if not files:
        besides = ", apart from hidden or excluded ones" if any(path.iterdir()) else ""
        raise ValueError(f"{path} holds no files{besides}. Pass the folder that has them.")
    return files


def checked_labels(name: Any, metadata: Any, description: Any) -> dict[str, Any]:
    """Refuse what cannot label an artifact. Returns a plain copy of the metadata."""
    for argument, value in (("name", name), ("description", description)):
        if not isinstance(value, str | None):
            raise TypeError(f"{argument} must be text, got {value!r}.")
    fields = {} if metadata is None else fields_of(metadata)
    if fields is None:
        raise TypeError(f"metadata must be a dict, got {metadata!r}. Pass one such as {{'k': 1}}.")
    return dict(redacted({str(key): plain(value) for key, value in fields.items()}))
