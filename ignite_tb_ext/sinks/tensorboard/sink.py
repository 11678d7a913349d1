"""Records as TensorBoard events."""

import json
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorboardX.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboardX.proto.tensor_pb2 import TensorProto

from ignite_tb_ext._folders import Folder, RemoteFolder, folder_at
from ignite_tb_ext._torch.distributed import rank
from ignite_tb_ext.functional import Histogram
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.records import (
    ConfigRecord,
    FileRecord,
    GraphRecord,
    HistogramRecord,
    ImageRecord,
    Record,
    ScalarRecord,
    TableRecord,
    TextRecord,
)
from ignite_tb_ext.sinks.sink import DEFAULT_PENDING_BYTES, Sink
from ignite_tb_ext.sinks.tensorboard import markdown
from ignite_tb_ext.sinks.tensorboard.contact_sheet import contact_sheet
from ignite_tb_ext.sinks.tensorboard.event_file import EventFile, RemoteEventFile
from ignite_tb_ext.views.table import is_pictorial

_SPLITS = ("train", "valid")
_LONGEST_HOLD = 0.1  # seconds, while records keep coming


class TensorBoardSink(Sink):
    """Writes TensorBoard event files. Tags are written as they are.

    Args:
        log_dir: A folder, made if need be, or an fsspec URL such as `s3://bucket/run`. Or a
            `SummaryWriter` or Ignite `TensorboardLogger` that you already have: the sink writes its
            own file in that folder, and never closes yours.
        split: Write `train/…` and `valid/…` into the sub-runs `train` and `valid`, without the
            prefix, so that their curves share a chart.
        max_pending_bytes: As for `Sink`.
        storage_options: For fsspec, such as `{"endpoint_url": ...}`.

    Examples:
        >>> with TensorBoardSink("runs/first") as sink:
        ...     sink.scalar("answer", 42, step=1)
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | Any,
        *,
        split: bool = False,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(max_pending_bytes=max_pending_bytes)
        self._folder = folder_at("log_dir", _location_of(log_dir), storage_options)
        self.log_dir = self._folder.location
        self.split = split
        self._files = {run: _event_file(self._folder, run) for run in ("", *_SPLITS)}
        self._has_curves = False
        self._held: dict[str, dict[int, list[Any]]] = {}  # scalars, by run and step
        self._held_since = 0.0
        if rank() == 0:
            try:
                self._files[""].open()
            except OSError as error:
                raise type(error)(
                    f"Cannot write logs to {self.log_dir}: {error.strerror or error}. Pass a "
                    "log_dir that is a writable folder, or can be made one."
                ) from error

    def write(self, record: Record) -> None:
        run, _, tag = record.tag.partition("/")
        if not (self.split and run in _SPLITS and tag):
            run, tag = "", record.tag
        self._has_curves |= record.step > 0
        if isinstance(record, ScalarRecord):
            self._hold(run, record.step, Summary.Value(tag=tag, simple_value=record.value))
            return
        self.commit()
        if isinstance(record, FileRecord) and record.value.temporary:
            record = replace(record, value=self._kept(record.value, record.step))
        if isinstance(record, GraphRecord):
            self._file(run).append(step=record.step, graph_def=record.value)
        elif values := _summary_values(tag, record):
            self._file(run).append(step=record.step, summary=Summary(value=values))

    def commit(self) -> None:
        held, self._held = self._held, {}
        for run, by_step in held.items():
            try:
                events = [{"step": s, "summary": Summary(value=v)} for s, v in by_step.items()]
                self._file(run).append_all(events)
            except Exception as error:
                self.dropped += sum(map(len, by_step.values()))
                self.delivery.warnings.report(f"{self!r} could not write", error)
        self._sync(now=False)

    def flush(self) -> None:
        super().flush()
        self.delivery.call(lambda: self._sync(now=True))

    def rewind(self, step: int) -> None:
        if step == 0 and self._has_curves:  # an earlier trainer's, in this same script
            return
        for file in self._files.values():
            if file.has_folder():
                file.purge_after(step)

    def release(self) -> None:
        for file in self._files.values():
            file.close()

    def __repr__(self) -> str:
        return f"TensorBoardSink({str(self.log_dir)!r})"

    def _sync(self, *, now: bool) -> None:
        for file in self._files.values():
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

    def _file(self, run: str) -> EventFile:
        if self._files[run].was_deleted():
            message = (
                f"The logs in {self.log_dir} were deleted during the run. Logging goes on there."
            )
            self.delivery.warnings.warn("deleted", message)
        return self._files[run]

    def _kept(self, artifact: Artifact, step: int) -> Artifact:
        """Files that exist nowhere else are copied into the log folder."""
        inner = f"artifacts/{artifact.kind}-{step}"
        if isinstance(self._folder, RemoteFolder):
            for name, file in artifact.files.items():
                with self._folder.writing(f"{inner}/{name}") as path:
                    shutil.copyfile(file, path)
            return replace(artifact, path=self._folder.address(inner), temporary=False)  # type: ignore[arg-type]
        folder = self._folder.location / inner
        folder.mkdir(parents=True, exist_ok=True)
        files = {
            name: shutil.copyfile(file, folder / name) for name, file in artifact.files.items()
        }
        return replace(artifact, path=folder, files=files, temporary=False)


def _event_file(folder: Folder, run: str) -> EventFile:
    if isinstance(folder, RemoteFolder):
        return RemoteEventFile(RemoteFolder(folder.address(run), folder.storage_options))
    return EventFile(folder.location / run)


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


def _summary_values(tag: str, record: Record) -> list[Any]:
    if isinstance(record, HistogramRecord):
        # TensorBoard would draw an empty one as all zeros.
        return [Summary.Value(tag=tag, histo=_histogram(record.value))] * bool(record.value.count)
    if isinstance(record, ImageRecord):
        return [_image(tag, record)]
    if isinstance(record, TextRecord):
        return [_page(tag, markdown.block(record.value))]
    if isinstance(record, TableRecord):
        return _table(tag, record)
    if isinstance(record, ConfigRecord):
        return [_json_page(tag, record.value)]
    if isinstance(record, FileRecord):
        return [_json_page(tag, _note(record.value))]
    return []


def _table(tag: str, record: TableRecord) -> list[Any]:
    """With pictures, a contact sheet. Its captions may be cut, so the words get a page too."""
    table = record.value
    worded = [
        at
        for at in range(len(table.columns))
        if not any(is_pictorial(row[at]) for row in table.rows)
    ]
    columns, *rows = ([row[at] for at in worded] for row in (table.columns, *table.rows))
    page = markdown.table(columns, rows) if columns else ""
    if len(worded) == len(table.columns):
        return [_page(tag, page)]
    sheet = _image(tag, ImageRecord(tag, record.step, contact_sheet(table)))
    return [sheet, _page(f"{tag}/text", page)] if columns else [sheet]


def _note(artifact: Artifact) -> dict[str, Any]:
    note = {
        "name": artifact.name,
        "description": artifact.description,
        "path": str(artifact.path),
        "files": len(artifact.files),
        "bytes": sum(file.stat().st_size for file in artifact.files.values()),
        "metadata": dict(artifact.metadata) or None,
    }
    return {key: value for key, value in note.items() if value is not None}


def _json_page(tag: str, value: Any) -> Any:
    return _page(tag, markdown.block(json.dumps(value, indent=2, ensure_ascii=False)))


def _histogram(histogram: Histogram) -> Any:
    return HistogramProto(
        min=histogram.min,
        max=histogram.max,
        num=histogram.count,
        sum=histogram.sum,
        sum_squares=histogram.sum_squares,
        bucket_limit=histogram.edges[1:].tolist(),
        bucket=histogram.counts.tolist(),
    )


def _image(tag: str, record: ImageRecord) -> Any:
    height, width, channels = record.value.shape
    image = Summary.Image(
        height=height, width=width, colorspace=channels, encoded_image_string=record.png
    )
    return Summary.Value(tag=tag, image=image)


def _page(tag: str, source: str) -> Any:
    """A page of Markdown, for the text dashboard."""
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    tensor = TensorProto(dtype="DT_STRING", string_val=[source.encode(errors="replace")])
    return Summary.Value(tag=tag, metadata=metadata, tensor=tensor)
