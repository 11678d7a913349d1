"""Writing to one MLflow run, within its limits, and nothing that it already has."""

import hashlib
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.json_values import flattened
from ignite_tb_ext.sinks.records import ImageRecord, ScalarRecord, TableRecord, TextRecord
from ignite_tb_ext.views import Overlay

MOST_METRICS = 1000  # in one request
_MOST_PARAMS, _LONGEST_KEY, _LONGEST_VALUE = 100, 250, 6000
_LONGEST_FILE_KEY = 100  # bytes; it becomes part of a file's name


class MlflowRun:
    """MLflow cannot take a record back, so a resumed run leaves out what it has logged before.

    Each method may be called again after it has failed.
    """

    def __init__(self, client: Any, run_id: str) -> None:
        self._client, self._id = client, run_id
        self._unfetched: set[str] = set(client.get_run(run_id).data.metrics)
        self._earlier: dict[tuple[str, int], set[float]] = {}
        self._files: dict[str, list[str]] = {}  # by folder, as they were before this sink
        self._names: Counter[tuple[str, int]] = Counter()
        self._folders: dict[str, tuple[int, float]] = {}  # the number of each, and its latest step

    def log_scalars(self, records: Sequence[tuple[ScalarRecord, int]]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for record, milliseconds in records:
            key = legal_key(record.tag)
            if not self._has(key, record):
                metrics.append(Metric(key, record.value, milliseconds, record.step))
        try:
            if metrics:
                self._client.log_batch(self._id, metrics=metrics, synchronous=True)
        except Exception:
            self._unfetched |= {metric.key for metric in metrics}  # some may have been stored
            raise

    def log_config(self, config: Mapping[str, Any], step: int) -> None:
        """A parameter cannot change, so a new value goes under `<key>.from_step_<step>`."""
        from mlflow.entities import Param

        self._client.log_dict(self._id, dict(config), "config.json")
        new, known = {}, self._client.get_run(self._id).data.params  # the script logs some too
        for name, value in flattened(config).items():
            text, key = str(value)[:_LONGEST_VALUE], legal_key(name)  # as `mlflow.log_param` does
            later = (f"{name}.from_step_{step}" + f".{n}" * (n > 1) for n in count(1))
            while known.get(key, text) != text:  # as for the folds of one run
                key = legal_key(next(later))
            if key not in known:
                new[key] = text
        params = [Param(*item) for item in new.items()]
        for at in range(0, len(params), _MOST_PARAMS):
            self._client.log_batch(
                self._id, params=params[at : at + _MOST_PARAMS], synchronous=True
            )

    def log_image(self, record: ImageRecord) -> None:
        key = _file_key(record.tag)
        start = f"{key.replace('/', '~')}+step+{record.step}+"  # as MLflow names the file
        if not any(name.startswith(start) for name in self._earlier_in("images")):
            picture = PIL.Image.fromarray(record.value)
            self._client.log_image(self._id, picture, key=key, step=record.step, synchronous=True)

    def name_for(self, record: TextRecord | TableRecord) -> str:
        """Its step. A second record of one tag and step, as another fold's, gets `-2`."""
        self._names[key := (record.tag, record.step)] += 1
        return f"{record.step}" + f"-{self._names[key]}" * (self._names[key] > 1)

    def log_text(self, record: TextRecord, name: str) -> None:
        text = record.value.encode(errors="replace").decode()
        self._client.log_text(self._id, text, f"text/{_file_key(record.tag)}/{name}.txt")

    def log_table(self, record: TableRecord, name: str) -> None:
        """MLflow appends to a table that is there."""
        folder, name = f"tables/{_file_key(record.tag)}", f"{name}.json"
        if name not in self._listed(folder):
            table = record.value
            columns = {column: list(map(_cell, table[column])) for column in table.columns}
            self._client.log_table(self._id, columns, f"{folder}/{name}")

    def folder_for(self, tag: str, artifact: Artifact, step: int) -> str:
        """A later step's files replace an earlier one's. Another fold's get a new folder."""
        folder = _file_key(f"{tag}/{artifact.name}" if artifact.name else tag)
        number, latest = self._folders.get(folder, (0, math.inf))
        self._folders[folder] = (number := number + (step <= latest)), step
        return folder + f"-{number}" * (number > 1)

    def log_files(self, folder: str, artifact: Artifact, files: Mapping[str, Path]) -> None:
        for name, file in files.items():
            inner = posixpath.join(folder, posixpath.dirname(name)).rstrip("/")
            self._client.log_artifact(self._id, str(file), inner)
        notes = {"kind": artifact.kind, "description": artifact.description, **artifact.metadata}
        self._client.log_dict(self._id, notes, f"{folder}.json")

    def _has(self, key: str, record: ScalarRecord) -> bool:
        """A timing differs each time. Any other new value is that of a run that has been edited."""
        if key in self._unfetched:
            for point in self._client.get_metric_history(self._id, key):
                self._earlier.setdefault((key, point.step), set()).add(point.value)
            self._unfetched.discard(key)
        values = self._earlier.get((key, record.step), ())
        is_timing = key.startswith("throughput/") or not math.isfinite(record.value)
        return record.value in values or (is_timing and bool(values))

    def _earlier_in(self, folder: str) -> list[str]:
        if folder not in self._files:
            self._files[folder] = list(self._listed(folder))
        return self._files[folder]

    def _listed(self, folder: str) -> Iterator[str]:
        found = self._client.list_artifacts(self._id, folder)
        return (posixpath.basename(file.path) for file in found)


def legal_key(tag: str, illegal: str = r"[^/\w.\- ]", longest: int = _LONGEST_KEY) -> str:
    """The tag as MLflow takes it. One that has to change gets a digest, so that no two collide."""
    parts = re.sub(illegal, "_", tag).split("/")
    key = "/".join("_" if part in ("", ".") or part.startswith("..") else part for part in parts)
    if key == tag and len(key) <= longest:
        return key
    return f"{key[: longest - 7]}-{hashlib.sha256(tag.encode(errors='replace')).hexdigest()[:6]}"


def _file_key(tag: str) -> str:
    return legal_key(tag, r"[^/A-Za-z0-9_.\- ]", _LONGEST_FILE_KEY)


def _cell(cell: Any) -> Any:
    if isinstance(cell, Overlay | np.ndarray):
        return PIL.Image.fromarray(cell.drawn() if isinstance(cell, Overlay) else cell)
    if isinstance(cell, list):
        return ["(picture)" if isinstance(x, Overlay | np.ndarray) else x for x in cell]
    return cell
