"""Records as the values that W&B takes, under names that it allows."""

import hashlib
import html
import json
import math
import re
from typing import Any

import numpy as np
import PIL.Image

from ignite_tb_ext.functional import Histogram
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.records import (
    HistogramRecord,
    ImageRecord,
    Record,
    ScalarRecord,
    TableRecord,
    TextRecord,
)
from ignite_tb_ext.views import Overlay, Table
from ignite_tb_ext.views.masks import IGNORED

AXIS = "iteration"
InHistory = ScalarRecord | HistogramRecord | ImageRecord | TextRecord | TableRecord

_RESERVED = (AXIS, "_step", "_runtime", "_timestamp", "_wandb")
_LONGEST_NAME = 128
_LONGEST_MEDIA_KEY = 100  # bytes; it becomes part of a file's name, and a table's of an artifact's
_NUMBER_BYTES, _FILE_REFERENCE_BYTES = 26, 2048  # in a row's JSON, at most
_MOST_METADATA_KEYS = 100
_IGNORED_IN_MASKS = 255  # W&B's masks are bytes, which leaves room for 255 classes


def key_of(record: Record) -> str:
    """The record's tag, changed only where W&B would refuse it or take it for its own."""
    key = record.tag.encode(errors="replace").decode()
    key = key.replace("*", "×")  # `define_metric` would take it for a pattern
    if key in _RESERVED:
        return f"logged/{key}"
    if isinstance(record, ImageRecord | TextRecord | TableRecord):
        key = "/".join("_" if part in ("", ".", "..") else part for part in key.split("/"))
        return _shortened(key, _LONGEST_MEDIA_KEY)
    return key


def legal_name(name: str) -> str:
    """An artifact's name. Names in other alphabets, which would all be alike, get a digest."""
    legal = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)
    if legal != name:
        legal = "-".join(filter(None, [legal.strip("-"), "" if name.isascii() else _digest(name)]))
    return _shortened(legal or _digest(name), _LONGEST_NAME)


def value_of(record: InHistory) -> Any:
    """What goes into a row of the history. A media object serves one attempt to log it only."""
    import wandb

    if isinstance(record, ScalarRecord):
        return record.value
    if isinstance(record, HistogramRecord):
        return wandb.Histogram(np_histogram=_bins(record.value))
    if isinstance(record, ImageRecord):
        return _image(record.value)
    if isinstance(record, TextRecord):  # a bare string would get no panel
        text = html.escape(record.value).encode(errors="replace").decode()
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">\n{text}</pre>'
        return wandb.Html(page, inject=False, data_is_not_path=True)
    return _table(record.value)


def bytes_in_row(key: str, record: InHistory) -> int:
    """At least the bytes of a record's JSON. Of a picture, a text or a table, that names a file."""
    size = len(json.dumps(key)) + _NUMBER_BYTES
    if isinstance(record, HistogramRecord):
        return size + 64 + 2 * _NUMBER_BYTES * (len(record.value.edges) + 2)
    return size if isinstance(record, ScalarRecord) else size + _FILE_REFERENCE_BYTES


def artifact_of(artifact: Artifact, run_id: str) -> Any:
    """Has W&B copy the files to its staging folder, so that they may change afterwards."""
    import wandb

    items = list(artifact.metadata.items())
    if len(items) > _MOST_METADATA_KEYS:
        items[_MOST_METADATA_KEYS - 1 :] = [("more", dict(items[_MOST_METADATA_KEYS - 1 :]))]
    name = legal_name(artifact.name or f"run-{run_id}-{artifact.kind}")
    made = wandb.Artifact(name, artifact.kind, artifact.description, dict(items))
    for inner_name, file in artifact.files.items():
        made.add_file(str(file), inner_name)
    return made


def _shortened(text: str, limit: int) -> str:
    if len(text.encode()) <= limit:
        return text
    return f"{text.encode()[: limit - 9].decode(errors='ignore')}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _bins(histogram: Histogram) -> Any:
    """W&B cannot draw a bin that has no width."""
    if not histogram.count:
        return [0], [-0.5, 0.5]
    if histogram.min == histogram.max:
        reach = abs(histogram.min) * 1e-3 or 1e-9
        return [histogram.count], [histogram.min - reach, histogram.max + reach]
    return histogram.counts.tolist(), histogram.edges.tolist()


def _image(pixels: Any, masks: Any = None) -> Any:
    import wandb

    # Through PIL, since W&B would drop a dimension of length one from an array.
    return wandb.Image(PIL.Image.fromarray(pixels), masks=masks)


def _overlay(overlay: Overlay, layer: str) -> Any:
    if len(overlay.classes) > _IGNORED_IN_MASKS:
        return _image(overlay.drawn())
    labels, ignored = dict(enumerate(overlay.classes)), overlay.mask == IGNORED
    if ignored.any():
        labels[_IGNORED_IN_MASKS] = "ignored"
    mask = np.where(ignored, _IGNORED_IN_MASKS, overlay.mask).astype(np.uint8)
    picture = np.zeros((*mask.shape, 3), np.uint8) if overlay.picture is None else overlay.picture
    return _image(picture, {layer: {"mask_data": mask, "class_labels": labels}})


def _table(table: Table) -> Any:
    import wandb

    rows = [list(map(_cell, row, table.columns)) for row in table.rows]
    try:
        return wandb.Table(columns=list(table.columns), data=rows)
    except TypeError:  # a column of mixed types; W&B's panels can then sort and filter less well
        return wandb.Table(columns=list(table.columns), data=rows, allow_mixed_types=True)


def _cell(cell: Any, column: str) -> Any:
    if isinstance(cell, Overlay):
        return _overlay(cell, column)
    if isinstance(cell, np.ndarray):
        return _image(cell)
    if isinstance(cell, list):
        return [_cell(item, column) for item in cell]
    # JSON has neither NaN nor infinity.
    return str(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell
