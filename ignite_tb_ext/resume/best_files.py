"""Keeping the best files of Ignite's `Checkpoint` across a restart.

Its files run ahead of this library's checkpoints, so their scores are kept in a list of their own.
That is written before and after each saving, and an old file goes only once the new one is there.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ignite.handlers import Checkpoint, DiskSaver
from ignite.handlers.checkpoint import BaseSaveHandler

from ignite_tb_ext._compat.ignite_compat import saved_files, set_saved_files
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext.resume.ranks import Ranks
from ignite_tb_ext.resume.serialization import as_plain

_LIST = "best-files.json"


class BestFiles:
    """Stands between each `Checkpoint` and its `save_handler` during a run.

    Args:
        ranks: With the store.
        report: Is told if the list cannot be written.

    Attributes:
        has_news: Whether a file has been saved since this was last set to False.
    """

    def __init__(self, ranks: Ranks, report: Callable[[Exception], None]) -> None:
        self._ranks, self._report = ranks, report
        self._guards: dict[str, _Guard] = {}
        self._entries: dict[str, dict[str, Any]] = {}
        self.has_news = False

    def watch(self, checkpoints: Iterable[Checkpoint]) -> None:
        self.stop_watching()
        seen: Counter[str] = Counter()
        for checkpoint in checkpoints:
            saver = checkpoint.save_handler
            folder = saver.dirname.name if isinstance(saver, DiskSaver) else ""
            names = checkpoint.filename_prefix, checkpoint.score_name, checkpoint.filename_pattern
            seen[kind := "/".join(filter(None, (folder, *names)))] += 1
            key = f"{kind}/{seen[kind]}"
            guard = _DiskGuard if isinstance(saver, DiskSaver) else _Guard
            self._guards[key] = guard(checkpoint, partial(self._note, key))
            checkpoint.save_handler = self._guards[key]  # type: ignore[assignment]

    def stop_watching(self) -> None:
        while self._guards:
            guard = self._guards.popitem()[1]
            guard.checkpoint.save_handler = guard.saver

    def read(self) -> bool:
        """Read the list, on every rank as it resumes.

        Returns whether every `Checkpoint` is in the list.
        """

        def settled() -> dict[str, dict[str, Any]]:
            entries, guards = self._ranks.store.read_json(_LIST), self._guards
            return entries | {k: guards[k].settled(e) for k, e in entries.items() if k in guards}

        self._entries = self._ranks.from_first(settled)
        return all(
            key in self._entries or saved_files(guard.checkpoint)
            for key, guard in self._guards.items()
        )

    def restore(self) -> None:
        """Restore the lists: loading may have given a `Checkpoint` in `extra` an older one."""
        for key, guard in self._guards.items():
            if key in self._entries:
                set_saved_files(guard.checkpoint, self._entries[key]["files"])
            guard.files = as_plain(saved_files(guard.checkpoint))

    def _note(self, key: str, entry: dict[str, Any]) -> None:
        self._entries[key], self.has_news = entry, True
        try:
            if rank() == 0:
                self._ranks.store.write_json(_LIST, self._entries)
        except OSError as error:
            self._report(error)


class _Guard(BaseSaveHandler):
    """A `Checkpoint` removes the old file before it saves the new one. This reverses that."""

    def __init__(self, checkpoint: Checkpoint, note: Callable[[dict[str, Any]], None]) -> None:
        self.checkpoint, self.saver, self._note = checkpoint, checkpoint.save_handler, note
        self.files = as_plain(saved_files(checkpoint))  # as `(score, name)`

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("saver"), name)

    def __call__(self, state: Mapping[str, Any], name: str, *metadata: Any) -> None:
        files = as_plain(saved_files(self.checkpoint))
        self._note({"files": self.files, "next": files, "name": name, "was": self._stamp(name)})
        self.saver(state, name, *metadata)
        self._remove_replaced(self.files, files)
        self.files = files
        self._note({"files": files})

    def remove(self, filename: str) -> None:
        """Remove a file, once its successor has been saved."""

    def settled(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """The files that there are, also if the job was killed while one was being saved."""
        files = entry["files"]
        if "next" in entry and self._stamp(entry["name"]) not in (None, entry["was"]):
            self._remove_replaced(files, files := entry["next"])
        is_there = self._stamp if isinstance(self.saver, DiskSaver) else bool
        return {"files": [(score, name) for score, name in files if is_there(name)]}

    def _stamp(self, name: str) -> list[int] | None:
        """What changes when the file is written again, if that can be told."""
        if isinstance(self.saver, DiskSaver) and (path := self.saver.dirname / name).exists():
            return [path.stat().st_ino, path.stat().st_mtime_ns]
        return None

    def _remove_replaced(self, before: Iterable[Any], now: Iterable[Any]) -> None:
        for name in {name for _, name in before} - {name for _, name in now}:
            if isinstance(self.saver, BaseSaveHandler):
                with suppress(FileNotFoundError):
                    self.saver.remove(name)


class _DiskGuard(_Guard, DiskSaver):
    """`Checkpoint.last_checkpoint` is a whole path only with a `DiskSaver`."""
