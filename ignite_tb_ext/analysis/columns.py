"""Joining the outputs of many batches, in memory or in `.npy` files."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._torch.nested import Keys, is_packed, leaves, map_leaves

_REMEDY = "Pick out or reshape what you need in model_transform, or the target in prepare_batch."


class Items:
    """A list with one item for each sample, such as a detector's boxes. It is no container."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = list(items)

    def __len__(self) -> int:
        return len(self.items)


def join_batches(batches: Iterable[Any], path: Path | None) -> Any:
    """Join each tensor of a nested value with its fellows from the other batches.

    Args:
        batches: At least one `(outputs,)` or `(outputs, targets)`, all nested alike.
        path: Where a lone output goes. The keys of other tensors go before its suffix. By default
            all is kept in memory.

    Returns:
        The nested value, with tensors or memory-mapped arrays in it.
    """
    columns: dict[Keys, Any] = {}
    with ExitStack() as cleanup:  # removes the files that are left unfinished
        for batch in batches:
            parts = parts_by_keys(batch)
            layout = {keys: _layout_of(part, path) for keys, part in parts.items()}
            if not columns:
                template, first = with_parts(batch, repeat(torch.empty(0))), layout
                columns = _open_columns(list(parts), path, cleanup)
            elif layout != first:
                raise ValueError(
                    f"Batches cannot be joined: for each sample the first had "
                    f"{list(first.values())}, and a later one {list(layout.values())}. {_REMEDY}"
                )
            for keys, column in columns.items():
                column.append(parts[keys])
        return with_parts(template, (c.finish() if path else _joined(c) for c in columns.values()))


def parts_by_keys(value: Any) -> dict[Keys, Tensor | Items]:
    """Each tensor or list of samples, under the keys that lead to it."""
    found = {keys: leaf for keys, leaf in leaves(value, is_packed) if leaf is not None}
    for leaf in found.values():
        if not isinstance(leaf, Tensor | Items):
            raise TypeError(f"predict joins tensors, and got {type(leaf).__name__}. {_REMEDY}")
    return found


def with_parts(value: Any, parts: Iterator[Any]) -> Any:
    """`value` with these in place of its `parts_by_keys`."""
    return map_leaves(value, lambda leaf, _: None if leaf is None else next(parts))


def _layout_of(part: Tensor | Items, path: Path | None) -> Any:
    if isinstance(part, Tensor):
        return list(part.shape[1:]), part.dtype
    if path is not None:
        raise TypeError(f"A list with an item for each sample is no array to write. {_REMEDY}")
    return "an item"


def _joined(column: list[Any]) -> Any:
    is_list = isinstance(column[0], Items)
    return [item for part in column for item in part.items] if is_list else torch.cat(column)


def _open_columns(all_keys: list[Keys], path: Path | None, cleanup: ExitStack) -> dict[Keys, Any]:
    if path is None:
        return {keys: [] for keys in all_keys}
    paths: dict[Keys, Path] = {}
    for keys in all_keys:
        is_target, *inner = keys
        words = [re.sub(r"[^\w-]", "_", str(key)) for key in inner]
        stem = f"{path.stem}.targets" if is_target else path.stem
        file = path.with_name(".".join([stem, *words]) + path.suffix)
        if file in paths.values():
            raise ValueError(
                f"Two arrays would be written to {file}. Rename one in model_transform."
            )
        paths[keys] = file
    return {keys: _NpyFile(file, cleanup) for keys, file in paths.items()}


class _NpyFile:
    """An array that grows on disk. It gets its name only when it is complete."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._partial = path, path.with_name(f"{path.name}.partial")
        cleanup.callback(self._partial.unlink, missing_ok=True)  # once it is closed, for Windows
        self._file = cleanup.enter_context(self._partial.open("wb"))
        self._header: dict[str, Any] = {}

    def append(self, tensor: Tensor) -> None:
        rows = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()
        if not self._header:
            descr = np.lib.format.dtype_to_descr(rows.dtype)
            self._header = {"descr": descr, "fortran_order": False, "shape": (0, *rows.shape[1:])}
            np.lib.format.write_array_header_1_0(self._file, self._header)
        self._file.write(rows.tobytes())
        self._header["shape"] = (self._header["shape"][0] + len(rows), *rows.shape[1:])

    def finish(self) -> Any:
        self._file.seek(0)  # numpy pads the header so that the first dimension can grow in place
        np.lib.format.write_array_header_1_0(self._file, self._header)
        self._file.close()
        os.replace(self._partial, self._path)
        return np.load(self._path, mmap_mode="r")
