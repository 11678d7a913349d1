"""The file of a `KeepBest`: reading and writing it, and which run it belongs to."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine

from ignite_tb_ext._folders import Folder, explaining_write_errors, try_writing
from ignite_tb_ext.core import Run
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.resume.serialization import as_plain

FILE = "best.pt"
_NOTES = "ignite_tb_ext.KeepBest"  # in the `_metadata` of the `state_dict`, so that it is one file
_RUN = "ignite_tb_ext.run"


def require_writable(folder: Folder) -> None:
    with explaining_write_errors(f"the best model to {folder}", "a writable directory"):
        try_writing(folder)


def read(folder: Folder) -> Any:
    """The weights, or None if there is no file."""
    with suppress(FileNotFoundError), folder.reading(FILE) as path:
        return torch.load(path, map_location="cpu", weights_only=True)
    return None


def write(folder: Folder, weights: Any, notes: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    """Replace the file. `run` has the writer's `run_name` as `name`, and its first as `origin`."""
    vars(weights).setdefault("_metadata", {}).update({_NOTES: notes, _RUN: run})
    with folder.writing(FILE) as path, path.open("wb") as file:
        weights.update(as_plain(dict(weights)))
        torch.save(weights, file)


def claim(
    folder: Folder, engine: Engine, goal: tuple[str, str], origin: str | None
) -> dict[str, Any]:
    """The notes of the file, if the engine's run goes on with it. Another file is renamed.

    Args:
        folder: Where the file is.
        engine: The trainer, as its run starts.
        goal: The metric and the mode.
        origin: The first `run_name` of a run that is resumed.
    """
    names = folder.names()
    if FILE not in names:
        return {}
    is_resumed = bool(Run(engine).iteration) or attachments(engine).is_taken_back
    is_branching = attachments(engine).is_branching
    weights = read(folder) if is_resumed or is_branching else None
    notes, run = notes_of(weights) if is_resumed else {}, notes_of(weights, _RUN)
    if is_branching and run.get("name") != run_name(engine):
        raise ValueError(
            f"This branch would write over {folder.address(FILE)}, which is another run's. Give "
            "KeepBest a new directory."
        )
    if (notes.get("metric"), notes.get("mode")) == goal:
        if origin and run.get("origin") not in (origin, None):
            raise ValueError(
                f"{folder.address(FILE)} is another run's, which has moved this one's to an "
                "earlier-<n>.pt. Give KeepBest a directory for each run, and put that file there "
                f"as {FILE}."
            )
        return notes
    free = (f"earlier-{number}.pt" for number in range(1, len(names) + 2))
    folder.rename(FILE, next(name for name in free if name not in names))
    return {}


def notes_of(weights: Any, key: str = _NOTES) -> dict[str, Any]:
    return dict(getattr(weights, "_metadata", {}).get(key, {}))


def run_name(engine: Engine) -> str:
    """A hash of where its checkpoints are: a file that is shared is not to hold a path."""
    return hashlib.sha256(os.fsencode(resolved(attachments(engine).home))).hexdigest()


def resolved(location: Path | str) -> str:
    return str(location.resolve() if isinstance(location, Path) else location)
