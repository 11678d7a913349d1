"""Which of a log folder's runs is being written: the first is the folder, the second `run-2`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from ignite_tb_ext._folders import Folder, RemoteFolder, try_writing
from ignite_tb_ext._warnings import WarnOnce
from ignite_tb_ext.sinks.tensorboard.event_file import (
    DamagedFileError,
    EventFile,
    RemoteEventFile,
    event_files,
    events_in,
    is_ours,
    set_aside_after,
)

SPLITS = ("train", "valid")
LATER_RUN = re.compile(r"run-([2-9]|[1-9]\d+)")

_FILES_READ, _EVENTS_READ = 8, 200  # a run shows how it began in its first few
_MOST_MOVABLE = 200  # events


class RunFolder:
    """The event files of one sink. It goes on with the latest run, until it knows better.

    What is logged before a trainer starts may belong to a new run or to a resumed one. So until
    then it is remembered, and moves with the sink.

    Attributes:
        number: The run's, from 1.
        files: By split, with "" for the tags of neither.
    """

    def __init__(self, root: Folder, warnings: WarnOnce) -> None:
        self._root, self._warnings = root, warnings
        self._movable: list[tuple[str, Mapping[str, Any]]] | None = []
        self._has_trainer = self._has_trained = self._has_looked = self._has_foreign = False
        self._enter(1)

    def open(self) -> None:
        """Raises `OSError` if the folder cannot be written to."""
        self._enter(latest_run(self._root))
        self._earlier.update(_first_steps(self._folders))
        if not self._earlier:
            self.files[""].open()
            return
        # A new event file would keep TensorBoard from following a job that still runs there.
        try_writing(self._root)

    def append(self, split: str, events: Sequence[Mapping[str, Any]]) -> None:
        if self.files[split].was_deleted():
            message = (
                f"The logs in {self._root} were deleted during the run. Logging goes on there."
            )
            self._warnings.warn("deleted", message)
        self.files[split].append_all(events)
        if self._movable is not None:
            self._movable += [(split, event) for event in events]
            self._movable = self._movable if len(self._movable) <= _MOST_MOVABLE else None

    def starts_again(self, split: str, tag: str, step: int) -> bool:
        """Note a record. Without a trainer to say so, whether it shows that a new run has begun."""
        self._look_for_other_writers()
        self._has_trained |= self._has_trainer and step > 0
        if self._has_trainer or step <= 0:
            return False
        earlier = self._earlier.pop((split, tag), ())
        first, latest = self._spans.get((split, tag), (step, step))
        self._spans[split, tag] = first, step
        if step == first < latest:
            self._movable = None
            return True
        return len(earlier) > 1 and step <= min(earlier)

    def begin(self, iteration: int) -> None:
        """A trainer starts its run at this iteration."""
        if iteration == 0 and (self._has_trained or self._is_taken):
            self.start_next()
        self._movable, self._has_trainer = None, True

    def start_next(self) -> None:
        self.move_to(max(latest_run(self._root), self.number) + 1)
        print(f"TensorBoardSink: {self._root} holds a run already. This one goes to {self.folder}")

    def move_to(self, number: int) -> None:
        if number == self.number:
            return
        for split, file in self.files.items():
            file.sync(now=True)
            file.close()
            for name in () if self._movable is None else file.names:
                self._folders[split].remove(name)
        self._enter(number)
        for split, event in self._movable or ():
            self.files[split].append_all([event])

    def rewind(self, step: int) -> None:
        """Take back what was logged after `step`."""
        self._has_trained &= step > 0
        self._look_for_other_writers()
        for split, file in self.files.items():
            file.sync(now=True)
            file.close()
            # A server that is running has read those events, and needs to be told.
            if set_aside_after(self._folders[split], step) and not self._has_foreign:
                file.purge_after(step)

    @property
    def _is_taken(self) -> bool:
        own = [name for file in self.files.values() for name in file.names]
        return bool(_first_steps(self._folders, without=own))

    def _enter(self, number: int) -> None:
        self.number, self.folder, self._has_trained = number, run_in(self._root, number), False
        self._folders = _with_splits(self.folder)
        self.files = {
            split: RemoteEventFile(f) if isinstance(f, RemoteFolder) else EventFile(f.location)
            for split, f in self._folders.items()
        }
        self._earlier: dict[tuple[str, str], set[int]] = {}  # by tag, other starts' first steps
        self._spans: dict[tuple[str, str], tuple[int, int]] = {}  # this one's first and latest

    def _look_for_other_writers(self) -> None:
        """Look for other writers once, at the first record: by then the script has made them."""
        if self._has_looked:
            return
        self._has_looked = True
        with suppress(OSError):  # writing will report that
            self._has_foreign = not all(map(is_ours, event_files(self.folder)))
        if self._has_foreign:
            self._warnings.warn(
                "foreign",
                f"{self.folder} holds the event files of another writer. TensorBoard may stop "
                "updating its curves or this sink's. Pass that writer to TensorBoardSink, or give "
                "each its own folder.",
            )


def run_in(root: Folder, number: int) -> Folder:
    return root if number == 1 else root.inside(f"run-{number}")


def latest_run(root: Folder) -> int:
    """The number of the last one that has logged beyond step 0; or else 1."""
    numbers = [int(match[1]) for match in map(LATER_RUN.fullmatch, root.names()) if match]
    begun = (
        n for n in sorted(numbers, reverse=True) if _first_steps(_with_splits(run_in(root, n)))
    )
    return next(begun, 1)


def _with_splits(folder: Folder) -> dict[str, Folder]:
    return {"": folder} | {split: folder.inside(split) for split in SPLITS}


def _first_steps(
    folders: Mapping[str, Folder], without: list[str] | None = None
) -> dict[tuple[str, str], set[int]]:
    """The earliest steps beyond 0 in this library's files, by split and tag."""
    found = defaultdict(set)
    for split, folder in folders.items():
        names = [
            name for name in event_files(folder) if is_ours(name) and name not in (without or ())
        ]
        for event in (
            event for name in names[:_FILES_READ] for event in _first_events(folder, name)
        ):
            for value in event.summary.value:
                found[split, value.tag].add(event.step)
    return found


def _first_events(folder: Folder, name: str) -> Iterator[Any]:
    with suppress(DamagedFileError):
        yield from islice((e for e in events_in(folder, name) if e.step > 0), _EVENTS_READ)
