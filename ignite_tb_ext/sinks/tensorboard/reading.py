"""A run's event files, back as records."""

import io
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image
from tensorboardX.proto.event_pb2 import SessionLog
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.proto.types_pb2 import DT_DOUBLE

from ignite_tb_ext._checks import StrPath, optional_count
from ignite_tb_ext._folders import Folder, folder_at
from ignite_tb_ext.functional import Histogram
from ignite_tb_ext.functional.values import Array
from ignite_tb_ext.sinks.memory import MemorySink
from ignite_tb_ext.sinks.records import (
    ConfigRecord,
    GraphRecord,
    HistogramRecord,
    ImageRecord,
    Record,
    ScalarRecord,
    TableRecord,
    TextRecord,
)
from ignite_tb_ext.sinks.sweep import Sweep
from ignite_tb_ext.sinks.tensorboard import markdown
from ignite_tb_ext.sinks.tensorboard.event_file import (
    DamagedFileError,
    event_files,
    events_in,
    is_ours,
    writer_of,
)
from ignite_tb_ext.sinks.tensorboard.overview import OVERVIEW
from ignite_tb_ext.sinks.tensorboard.run_folder import LATER_RUN, SPLITS, latest_run, run_in
from ignite_tb_ext.sinks.tensorboard.sink import BESIDE_WRITER
from ignite_tb_ext.sinks.tensorboard.summaries import JSON_SUFFIX
from ignite_tb_ext.views import Table


def read_run(
    log_dir: StrPath, *, number: int | None = None, storage_options: Mapping[str, Any] | None = None
) -> MemorySink | Sweep:
    """Read a run's TensorBoard event files, without the stretches that a resume abandoned.

    It reads those of `TensorBoardSink`, of torch's and tensorboardX's `SummaryWriter`, of Ignite's
    `TensorboardLogger` and of Keras. The run may be under way, or may have been killed. Event files
    hold scalars in float32, and a table's cells as the text that is shown.

    Args:
        log_dir: One run's folder, or an fsspec URL. The tags of a sub-run, as from `split=True`
            or from `add_scalars`, get its name as a prefix. A folder of runs gives a `Sweep`.
        number: Which run to read, from 1, if `TensorBoardSink` has written several to the folder.
            By default the latest.
        storage_options: For fsspec, such as `{"endpoint_url": ...}`.

    Notes:
        - A table with pictures comes as its contact sheet. It names the tags that it cannot read,
          such as audio. Tags in a sub-folder, such as `add_scalars` and `add_hparams` make, get its
          name as a prefix.

    Examples:
        >>> with TensorBoardSink("runs/first") as sink:
        ...     sink.scalar("answer", 42, step=1)
        >>> read_run("runs/first").scalars["answer"]
        [(1, 42.0)]
    """
    root = folder_at("log_dir", log_dir, storage_options)
    found = dict(_runs_in(root))
    if not found:
        raise FileNotFoundError(
            f"{root} holds no event files. Pass the folder that TensorBoardSink was given."
        )
    if "" in found:
        return _read(root, optional_count("number", number))
    return Sweep({name: _read(folder, number) for name, folder in found.items()})


def _runs_in(folder: Folder, name: str = "", depth: int = 3) -> Iterator[tuple[str, Folder]]:
    # A sink has a file beside its splits, so without one, a folder such as `train` is a whole run.
    others = (f for inner in SPLITS for f in event_files(folder.inside(inner)) if not is_ours(f))
    if event_files(folder) or event_files(folder.inside(BESIDE_WRITER)) or any(others):
        yield name, folder
    elif depth:
        for inner in sorted(folder.names()):
            yield from _runs_in(folder.inside(inner), f"{name}/{inner}".lstrip("/"), depth - 1)


def _read(root: Folder, number: int | None) -> MemorySink:
    reader, run = _Reader(), MemorySink()
    for folder, prefix in _with_sub_runs(root, number):
        for name in event_files(folder):
            reader.read(folder, name, prefix)
    records = (record for series in reader.series.values() for record, _ in series.points)
    for record in sorted(records, key=lambda record: record.step):
        run.write(record)
    for trouble in reader.troubles():
        warnings.warn(trouble, stacklevel=3)
    return run


def _with_sub_runs(
    folder: Folder, number: int | None, prefix: str = "", depth: int = 3
) -> Iterator[tuple[Folder, str]]:
    latest = latest_run(folder)
    if not prefix and (number or 1) > latest and BESIDE_WRITER not in folder.names():
        raise ValueError(f"{folder} has no run {number}. Pass a number from 1 to {latest}.")
    folder = run_in(folder, min(number or latest, latest))
    yield folder, prefix
    for name in sorted(set(folder.names()) - set(event_files(folder))) if depth else ():
        if latest == 1 or not LATER_RUN.fullmatch(name):
            inner = prefix if name == BESIDE_WRITER else f"{prefix}{name}/"
            yield from _with_sub_runs(
                folder.inside(name), number if not inner else None, inner, depth - 1
            )


class _Series:
    """One tag's records in one folder, from this library's files or from other writers'."""

    def __init__(self) -> None:
        self.points: list[tuple[Record, str]] = []  # each with its writer
        self._writers: dict[int, str] = {}  # by step

    def add(self, record: Record, writer: str) -> None:
        """A run that was resumed without a purge shows that by logging another's step again."""
        if self._writers.get(record.step, writer) != writer:
            self.drop_from(record.step, but=writer)
        self.points.append((record, writer))
        self._writers[record.step] = writer

    def drop_from(self, step: int, but: str | None = None) -> None:
        self.points = [
            (record, by) for record, by in self.points if record.step < step or by == but
        ]
        self._writers = {record.step: by for record, by in self.points}


class _Reader:
    def __init__(self) -> None:
        self.series: dict[tuple[str, bool, type[Record], str], _Series] = {}
        self._damage: list[str] = []
        self._unread: set[str] = set()

    def read(self, folder: Folder, name: str, prefix: str) -> None:
        ours = is_ours(name)
        writer = str(folder.location), ours
        plugins: dict[str, str] = {}  # only a tag's first value need name its own
        try:
            for event in events_in(folder, name):
                if event.HasField("session_log") and event.session_log.status == SessionLog.START:
                    for series in (s for key, s in self.series.items() if key[:2] == writer):
                        series.drop_from(event.step)
                for record in self._records(event, prefix, plugins, ours=ours):
                    key = (*writer, type(record), record.tag)
                    self.series.setdefault(key, _Series()).add(record, writer_of(name))
        except DamagedFileError as error:
            self._damage.append(f"{error}. The rest of that file is left out.")

    def troubles(self) -> Iterator[str]:
        yield from self._damage
        if self._unread:
            yield (
                f"read_run leaves out {len(self._unread)} tags, such as {min(self._unread)}. It "
                "reads scalars, histograms, pictures, text and graphs."
            )

    def _records(
        self, event: Any, prefix: str, plugins: dict[str, str], *, ours: bool
    ) -> Iterator[Record]:
        if event.graph_def:
            yield GraphRecord("graph", event.step, event.graph_def)
        tags = {value.tag for value in event.summary.value}
        for value in event.summary.value:
            plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
            tag, step, kind = prefix + value.tag, event.step, value.WhichOneof("value")
            is_copy = value.tag.startswith(OVERVIEW) and value.tag.removeprefix(OVERVIEW) in plugins
            is_copy = is_copy or (plugin == "text" and value.tag + JSON_SUFFIX in tags)
            if ours and (is_copy or plugin == "hparams"):
                continue
            if plugin == "hparams":
                data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
                if settings := dict(data.session_start_info.hparams):
                    config = {name: _setting(stored) for name, stored in settings.items()}
                    yield ConfigRecord(f"{prefix}hparams", step, config)
            elif kind == "simple_value":
                yield ScalarRecord(tag, step, value.simple_value)
            elif kind == "histo":
                yield HistogramRecord(tag, step, _histogram(value.histo))
            elif kind == "image":
                picture = PIL.Image.open(io.BytesIO(value.image.encoded_image_string))
                yield ImageRecord(tag, step, np.array(picture.convert("RGB")))
            elif plugin == "scalars" and (numbers := _numbers(value.tensor)).size:
                yield ScalarRecord(tag, step, float(numbers[0]))
            elif plugin == "histograms":
                yield HistogramRecord(tag, step, _from_rows(_numbers(value.tensor).reshape(-1, 3)))
            elif plugin == "text":
                page = b"\n".join(value.tensor.string_val).decode(errors="replace")
                theirs = TextRecord(tag.removesuffix("/text_summary"), step, page)
                yield _own_page(tag, step, page) if ours else theirs
            else:
                self._unread.add(tag)


def _own_page(tag: str, step: int, page: str) -> Record:
    if (cells := markdown.cells_of(page)) is not None:
        return TableRecord(tag, step, Table(cells[0], cells[1:]))
    text = markdown.text_of(page)
    if tag.removesuffix(JSON_SUFFIX) == "config" and text.startswith('{\n  "'):
        return ConfigRecord("config", step, json.loads(text))
    return TextRecord(tag, step, text)


def _setting(stored: Any) -> Any:
    return getattr(stored, stored.WhichOneof("kind") or "", None)


def _numbers(tensor: Any) -> Array:
    kind = np.float64 if tensor.dtype == DT_DOUBLE else np.float32
    packed = np.frombuffer(tensor.tensor_content, kind)
    return np.array([*tensor.float_val, *tensor.double_val, *packed], np.float64)


def _from_rows(rows: Array) -> Histogram:
    """TensorFlow stores each bucket's two edges and count, and no sums: those are estimates."""
    left, right, counts = rows.T
    middles, edges = (left + right) / 2, np.concatenate([left, right[-1:]])
    return Histogram(
        edges, counts.astype(np.int64), float(counts @ middles), float(counts @ middles**2)
    )


def _histogram(stored: Any) -> Histogram:
    """Other writers' outer buckets reach beyond the extremes, and may be empty."""
    counts = np.array(stored.bucket).astype(np.int64)
    filled = np.flatnonzero(counts)
    first, last = (filled[0], filled[-1] + 1) if filled.size else (0, 0)
    edges = [stored.min, *stored.bucket_limit[first : last - 1], stored.max] if filled.size else []
    return Histogram(np.array(edges), counts[first:last], stored.sum, stored.sum_squares)
