"""Real offline W&B runs, read back from their files. Of wandb, only its protobuf is used."""

import json
import os
import struct
import tempfile
import time
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import PIL.Image

_BLOCK, _HEADER = 32768, struct.Struct("<IHB")
_ENDS_A_RECORD = (1, 4)  # the whole of one, or its last piece


@cache
def _home():
    """W&B would stage files under the user's home. Subprocesses share this folder instead."""
    if "wandb-tests-" in os.environ.get("WANDB_DATA_DIR", ""):
        return None
    home = tempfile.TemporaryDirectory(prefix="wandb-tests-")
    for name in ("DATA", "CACHE", "CONFIG"):
        os.environ[f"WANDB_{name}_DIR"] = os.path.join(home.name, name.lower())
    return home


def quiet_settings():
    import wandb

    _home()
    off = {"x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False}
    return wandb.Settings(mode="offline", silent=True, console="off", disable_git=True, **off)


@contextmanager
def offline_run(folder, **options):
    """A run in `folder`. After the block, `read_run(folder)` gives what it holds."""
    import wandb

    with wandb.init(dir=folder, settings=quiet_settings(), **options) as run:
        os.environ.pop("WANDB_SERVICE", None)  # or a subprocess's runs would end with this one
        yield run


@dataclass
class SavedArtifact:
    name: str
    type: str
    description: str
    metadata: dict
    is_input: bool
    files: dict


class SavedRun:
    def __init__(self, folder):
        (log,) = Path(folder).glob("*.wandb")
        self.files = log.parent / "files"
        self.rows, self.config, self.axes, self.exit_code = [], {}, {}, None
        self._artifacts = {}
        for record in _records(log.read_bytes()):
            self._take(record)
        self.config.pop("_wandb", None)

    @property
    def artifacts(self):
        """Without those in which W&B keeps tables."""
        return [each for each in self._artifacts.values() if each.type != "run_table"]

    def series(self, key):
        """`(x, value)`, where x is what the key's chart has as its axis."""
        return [(row[self.axes.get(key, "_step")], row[key]) for row in self.rows if key in row]

    def pixels(self, value):
        return np.array(PIL.Image.open(self.files / value["path"]))

    def tables(self, key):
        """`(x, columns by name)`. An image's cell has `pixels`, and may have `masks`, `classes`."""
        return [(x, self._table(value)) for x, value in self.series(key)]

    def _table(self, value):
        owner, name = value["artifact_path"].split("://")[1].split("/", 1)
        files = self._artifacts[owner].files
        table = json.loads(files[name].read_text("utf-8"), parse_constant=_refuse)

        def opened(cell):
            if not isinstance(cell, dict):
                return cell
            image = {"pixels": np.array(PIL.Image.open(files[cell["path"]]))}
            if "masks" in cell:
                masks = {layer: files[mask["path"]] for layer, mask in cell["masks"].items()}
                image["masks"] = {k: np.array(PIL.Image.open(path)) for k, path in masks.items()}
                classes = json.loads(files[cell["classes"]["path"]].read_text("utf-8"))
                image["classes"] = {each["id"]: each["name"] for each in classes["class_set"]}
            return image

        return {
            column: [opened(row[at]) for row in table["data"]]
            for at, column in enumerate(table["columns"])
        }

    def _take(self, record):
        kind = record.WhichOneof("record_type")
        part = getattr(record, kind)
        if kind == "history":
            self.rows.append(_nested(part.item))
        elif kind in ("run", "config"):
            self.config |= _nested((part.config if kind == "run" else part).update)
        elif kind == "metric" and part.step_metric:
            self.axes[part.name or part.glob_name] = part.step_metric
        elif kind == "exit":
            self.exit_code = part.exit_code
        elif kind == "artifact":
            self._artifacts[part.client_id] = SavedArtifact(
                part.name,
                part.type,
                part.description,
                json.loads(part.metadata or "{}", parse_constant=_refuse),
                part.use_after_commit,
                {entry.path: Path(entry.local_path) for entry in part.manifest.contents},
            )


def read_run(folder):
    """The one finished run under `folder`."""
    (found,) = Path(folder).glob("wandb/offline-run-*")
    for _ in range(200):  # before wandb 0.32, `finish` can return before the file is written
        if (saved := SavedRun(found)).exit_code is not None:
            break
        time.sleep(0.05)
    return saved


def _records(data):
    """The file is blocks of checksummed pieces; a record that crosses blocks has several."""
    from wandb.proto.wandb_internal_pb2 import Record

    assert data.startswith(b":W&B")
    gathered = b""
    for start in range(0, len(data), _BLOCK):
        block = data[start : start + _BLOCK]
        at = 0 if start else _HEADER.size  # the file's own header is as long as a piece's
        while at + _HEADER.size <= len(block):
            checksum, length, kind = _HEADER.unpack_from(block, at)
            at += _HEADER.size + length
            piece = block[at - length : at]
            assert zlib.crc32(bytes([kind]) + piece) == checksum
            gathered += piece
            if kind in _ENDS_A_RECORD:
                yield Record.FromString(gathered)
                gathered = b""


def _nested(items):
    tree = {}
    for item in items:
        *path, leaf = item.nested_key or [item.key]
        branch = tree
        for name in path:
            branch = branch.setdefault(name, {})
        branch[leaf] = json.loads(item.value_json)
    return tree


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON, and a browser would not read it")
