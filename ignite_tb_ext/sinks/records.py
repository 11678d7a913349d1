"""The neutral records that handlers make, and that each sink writes its own way."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import PIL.Image

from ignite_tb_ext.functional import Histogram
from ignite_tb_ext.functional.values import Array
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.views import Table


@dataclass(frozen=True, eq=False)
class Record:
    """Something logged under `tag`, at the trainer's iteration `step`."""

    tag: str
    step: int


@dataclass(frozen=True, eq=False)
class ScalarRecord(Record):
    """A number."""

    value: float


@dataclass(frozen=True, eq=False)
class HistogramRecord(Record):
    """A `functional.Histogram`."""

    value: Histogram


@dataclass(frozen=True, eq=False)
class ImageRecord(Record):
    """A picture: a uint8 numpy array of shape `(H, W, 3)`."""

    value: Array

    @cached_property
    def png(self) -> bytes:
        """The picture as a PNG file, encoded once for all sinks."""
        file = io.BytesIO()
        PIL.Image.fromarray(self.value).save(file, "PNG", compress_level=3)
        return file.getvalue()


@dataclass(frozen=True, eq=False)
class TextRecord(Record):
    """Plain text, to be shown as it was typed."""

    value: str


@dataclass(frozen=True, eq=False)
class TableRecord(Record):
    """A `views.Table`."""

    value: Table


@dataclass(frozen=True, eq=False)
class ConfigRecord(Record):
    """What a run was: a dict in the types that JSON has."""

    value: dict[str, Any]


@dataclass(frozen=True, eq=False)
class FileRecord(Record):
    """An `Artifact`. Its files stay as they are only until `write` returns."""

    value: Artifact


@dataclass(frozen=True, eq=False)
class GraphRecord(Record):
    """A model's graph, as a serialised `GraphDef` of TensorBoard's."""

    value: bytes
