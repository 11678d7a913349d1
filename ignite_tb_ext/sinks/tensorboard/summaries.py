"""Records as the values of TensorBoard's summaries."""

import json
import time
from typing import Any

from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboardX.proto.tensor_pb2 import TensorProto

from ignite_tb_ext.functional import Histogram
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.json_values import flattened
from ignite_tb_ext.sinks.records import (
    ConfigRecord,
    FileRecord,
    HistogramRecord,
    ImageRecord,
    Record,
    TableRecord,
    TextRecord,
)
from ignite_tb_ext.sinks.tensorboard import markdown
from ignite_tb_ext.sinks.tensorboard.contact_sheet import contact_sheet
from ignite_tb_ext.views.table import is_pictorial

JSON_SUFFIX = "/json"  # of the page that has a config exactly
# The HParams tab shows five settings at first, by name. A `~` puts these after the user's own.
_OBSERVED = ("networks.", "handlers.", "versions.", "observed.")


def summary_values(tag: str, record: Record) -> list[Any]:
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
        return _config(tag, record.value)
    if isinstance(record, FileRecord):
        return [_json_page(tag, _note(record.value))]
    return []


def _table(tag: str, record: TableRecord) -> list[Any]:
    """A table's summaries; with pictures, a contact sheet.

    Its captions may be cut, so the words get a page too.
    """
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


def _config(tag: str, config: dict[str, Any]) -> list[Any]:
    """A table to read, the JSON to copy, and a row of the HParams tab.

    No experiment is declared: TensorBoard would use one run's for all, and without one it finds the
    settings and metrics of every run, and shows first the settings that differ.
    """
    settings = flattened(config, brief=True)
    rows = [(name, _as_text(value)) for name, value in settings.items()]
    data = HParamsPluginData(version=0, session_start_info={"start_time_secs": time.time()})
    for name, value in settings.items():
        field = data.session_start_info.hparams["~" * name.startswith(_OBSERVED) + name]
        if isinstance(value, bool):
            field.bool_value = value
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
            field.number_value = value
        else:
            field.string_value = _as_text(value)
    plugin = SummaryMetadata.PluginData(plugin_name="hparams", content=data.SerializeToString())
    return [
        _page(tag, markdown.table(["setting", "value"], rows)),
        _json_page(tag + JSON_SUFFIX, config),
        Summary.Value(
            tag="_hparams_/session_start_info",
            metadata=SummaryMetadata(plugin_data=plugin),
            tensor=TensorProto(dtype="DT_FLOAT", float_val=[0]),
        ),
    ]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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
