"""The sink that writes TensorBoard's event files."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorboardX.proto.summary_pb2 import Summary

from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._folders import explaining_write_errors, folder_at
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.records import (
    FileRecord,
    GraphRecord,
    Record,
    ScalarRecord,
)
from ignite_tb_ext.sinks.sink import DEFAULT_PENDING_BYTES, Sink
from ignite_tb_ext.sinks.tensorboard.overview import OVERVIEW, Overview
from ignite_tb_ext.sinks.tensorboard.run_folder import SPLITS, RunFolder
from ignite_tb_ext.sinks.tensorboard.summaries import summary_values

BESIDE_WRITER = "ignite_tb_ext"  # the sub-run for the folder of a user's writer
_LONGEST_HOLD = 0.1  # seconds, while records keep coming


class TensorBoardSink(Sink):
    """Writes TensorBoard event files. Tags are written as they are.

    If the folder holds a run already and this is no resume of it, the sink writes to the sub-run
    `run-2`, then `run-3` and so on.

    Args:
        log_dir: A folder, made if need be, or an fsspec URL such as `s3://bucket/run`. Or a
            `SummaryWriter` or Ignite `TensorboardLogger` that you already have: the sink then
            writes to the sub-run `ignite_tb_ext` of its folder, and never touches yours.
        split: Write `train/…` and `valid/…` into the sub-runs `train` and `valid`, without the
            prefix, so that their curves share a chart.
        overview: The tags of the curves and pictures that TensorBoard should open on. They are
            written a second time, under `0_overview/`. By default, if a `Monitor` logs here, they
            are the losses, the first validation metric and the samples. `[]` writes none.
        max_pending_bytes: As for `Sink`.
        storage_options: For fsspec, such as `{"endpoint_url": ...}`.

    Notes:
        - The overview is in TensorBoard only, and `read_run` leaves its copies out.
        - The HParams tab keeps the settings that a run began with, also if it is resumed with
          others.
        - By default the overview has up to three training losses (of a step function's dict, those
          whose keys contain `loss`, `nll`, `err` or `cost`, or else the first); the validation loss
          and the first other metric that is one number; and the first picture of `Samples`, or else
          of `ImageGrids`.
        - The HParams tab starts with the settings that differ between runs, and after five of those
          come the overview's curves. Settings that were found, and not given, are marked with `~`.
        - Given a writer, it writes to a sub-run, because two writers cannot share a folder:
          TensorBoard's Python loader follows only the newest file, and taking back one writer's
          points after a resume takes back everyone's. Given a path in which another library has
          written, it warns, and leaves those points alone.
        - When a run resumes, what it had logged after the checkpoint moves to
          `events.out.abandoned.*` files, which TensorBoard does not read.
        - With a URL, SIGKILL loses the last ten seconds. Logs are uploaded when a store is back,
          and are split over files, so that at most ten times their size is uploaded.
        - After a write error there is one warning, `dropped` counts the lost records, and a new
          file starts when there is room. A deleted folder is made again. Two sinks that share a
          folder each have a file.

    Examples:
        >>> with TensorBoardSink("runs/first") as sink:
        ...     sink.scalar("answer", 42, step=1)
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | Any,
        *,
        split: bool = False,
        overview: Sequence[str] | None = None,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(max_pending_bytes=max_pending_bytes)
        self._folder = folder_at("log_dir", _location_of(log_dir), storage_options)
        self.log_dir = self._folder.location
        self.split = split
        self.overview = Overview(overview)
        # TensorBoard follows one file in each folder, and what it purges there is everyone's.
        is_path = isinstance(log_dir, str | os.PathLike)
        own = self._folder if is_path else self._folder.inside(BESIDE_WRITER)
        self._run = RunFolder(own, self.delivery.warnings)
        self._has_curves = False
        self._held: dict[str, dict[int, list[Any]]] = {}  # scalars, by run and step
        self._held_since = 0.0
        self._artifacts: Counter[str] = Counter()  # by folder
        if rank() == 0:
            with explaining_write_errors(f"logs to {self._folder}", "a writable folder as log_dir"):
                self._run.open()

    @property
    def run_number(self) -> int:
        """Which of the folder's runs is being written, counted from 1."""
        return self._run.number

    def go_on_with(self, run_number: int) -> None:
        """Write to that one of the folder's runs. `AutoResume` calls this."""
        self.commit()
        self._run.move_to(run_number)

    def write(self, record: Record) -> None:
        run, _, tag = record.tag.partition("/")
        if not (self.split and run in SPLITS and tag):
            run, tag = "", record.tag
        self._has_curves |= record.step > 0
        if self._run.starts_again(run, tag, record.step):
            self.commit()
            self._run.start_next()
        self._write(run, tag, record)
        if self.overview.shows(record):
            self._write(run, OVERVIEW + record.tag.removeprefix(f"{run}/"), record)

    def commit(self) -> None:
        held, self._held = self._held, {}
        for run, by_step in held.items():
            try:
                events = [{"step": s, "summary": Summary(value=v)} for s, v in by_step.items()]
                self._run.append(run, events)
            except Exception as error:
                self.dropped += sum(map(len, by_step.values()))
                self.delivery.warnings.report(f"{self!r} could not write", error)
        self._sync(now=False)

    def flush(self) -> None:
        super().flush()
        self.delivery.call(lambda: self._sync(now=True))

    def begin(self, step: int) -> None:
        self.commit()
        self._run.begin(step)

    def rewind(self, step: int) -> None:
        self.begin(step)
        if step > 0:
            self._run.rewind(step)

    def start_over(self) -> None:
        self.commit()
        self._run.rewind(0)

    def release(self) -> None:
        for file in self._run.files.values():
            file.close()
        if self._has_curves and (missing := self.overview.missing):
            self.delivery.warnings.warn(
                "overview",
                f"The overview of {self!r} lacks {', '.join(missing)}: no curve or picture was "
                "logged under that. Give overview= the tags as they are logged.",
            )

    def __repr__(self) -> str:
        return f"TensorBoardSink({str(self._folder)!r})"

    def _write(self, run: str, tag: str, record: Record) -> None:
        if isinstance(record, ScalarRecord):
            self._hold(run, record.step, Summary.Value(tag=tag, simple_value=record.value))
            return
        self.commit()
        if isinstance(record, FileRecord) and record.value.temporary:
            record = replace(record, value=self._kept(record.value, record.step))
        if isinstance(record, GraphRecord):
            self._run.append(run, [{"step": record.step, "graph_def": record.value}])
        elif values := summary_values(tag, record):
            self._run.append(run, [{"step": record.step, "summary": Summary(value=values)}])

    def _sync(self, *, now: bool) -> None:
        for file in self._run.files.values():
            try:
                file.sync(now=now)
            except Exception as error:
                self.delivery.warnings.report(
                    f"{self!r} could not upload, and will try again", error
                )

    def _hold(self, run: str, step: int, value: Any) -> None:
        """Scalars go out together: each system call makes the threads swap the GIL."""
        if not self._held:
            self._held_since = time.monotonic()
        self._held.setdefault(run, {}).setdefault(step, []).append(value)
        if time.monotonic() - self._held_since > _LONGEST_HOLD:
            self.commit()

    def _forget_held(self) -> None:
        self._held = {}

    def _kept(self, artifact: Artifact, step: int) -> Artifact:
        """Files that exist nowhere else are copied into the log folder."""
        later = f"run-{self.run_number}/" * (self.run_number > 1)
        first = f"{later}artifacts/{artifact.kind}-{step}"
        self._artifacts[first] += 1  # a run may record its live weights and their average
        inner = first + f"-{self._artifacts[first]}" * (self._artifacts[first] > 1)
        for name, file in artifact.files.items():
            with self._folder.inside(inner).writing(name) as path:
                shutil.copyfile(file, path)
        return replace(artifact, path=self._folder.address(inner), temporary=False)  # type: ignore[arg-type]


def _location_of(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        writer = getattr(given, "writer", given)  # Ignite's logger holds a SummaryWriter
        folder = getattr(writer, "log_dir", None) or getattr(writer, "logdir", None)
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(
                "log_dir must be a folder, a SummaryWriter or a TensorboardLogger, got "
                f"{type(given).__name__}. Pass a path such as 'runs/first'."
            )
        given = folder
    return given
