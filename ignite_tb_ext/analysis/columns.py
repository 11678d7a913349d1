"""Joining the outputs of many batches, in memory or in `.npy` files."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._torch.nested import Keys, is_packed, leaves, map_tensors

_REMEDY = "Pick out or reshape what you need in model_transform, or the target in prepare_batch."


class Columns:
    """Joins each tensor of a nested value with its fellows from other batches.

    Args:
        path: Where a lone tensor goes. The keys of nested ones go before its suffix.
        cleanup: Takes the removal of files that are left unfinished.
        taken: The files that are in use, shared with any other `Columns` on the same folder.
    """

    def __init__(self, path: Path | None, cleanup: ExitStack, taken: set[Path]) -> None:
        self._path, self._cleanup, self._taken = path, cleanup, taken
        self._template: Any = None
        self._layout: dict[Keys, tuple[list[int], torch.dtype]] | None = None
        self._columns: list[Any] = []

    def append(self, value: Any) -> None:
        tensors = tensors_by_keys(value)
        layout = {keys: (list(each.shape[1:]), each.dtype) for keys, each in tensors.items()}
        if self._layout is None:
            self._template, self._layout = map_tensors(value, lambda _: torch.empty(0)), layout
            self._columns = [self._open(keys) for keys in tensors]
        elif layout != self._layout:
            raise ValueError(
                f"Batches cannot be joined: for each sample the first had "
                f"{list(self._layout.values())}, and a later one {list(layout.values())}. {_REMEDY}"
            )
        for keys, column in zip(self._layout, self._columns, strict=True):
            column.append(tensors[keys])

    def joined(self) -> Any:
        """The nested value, with tensors or memory-mapped arrays in it."""
        whole = (torch.cat(c) if isinstance(c, list) else c.finish() for c in self._columns)
        return map_tensors(self._template, lambda _: next(whole))

    def _open(self, keys: Keys) -> Any:
        if self._path is None:
            return []
        words = ["".join(c if c.isalnum() or c in "-_" else "_" for c in str(key)) for key in keys]
        path = self._path.with_name(".".join([self._path.stem, *words]) + self._path.suffix)
        if path in self._taken:
            raise ValueError(
                f"Two arrays would be written to {path}. Rename one in model_transform."
            )
        self._taken.add(path)
        return _NpyFile(path, self._cleanup)


def tensors_by_keys(value: Any) -> dict[Keys, Tensor]:
    """Each tensor under the keys that lead to it, in the order of `map_tensors`."""
    found = {keys: leaf for keys, leaf in leaves(value, is_packed) if leaf is not None}
    for leaf in found.values():
        if not isinstance(leaf, Tensor):
            raise TypeError(f"predict joins tensors, and got {type(leaf).__name__}. {_REMEDY}")
    return found


class _NpyFile:
    """An array that grows on disk. It gets its name only when it is complete."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._partial = path, path.with_name(f"{path.name}.partial")
        self._file = cleanup.enter_context(self._partial.open("wb"))
        cleanup.callback(self._partial.unlink, missing_ok=True)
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
