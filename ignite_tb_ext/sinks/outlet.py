"""The calls that log. Each takes a snapshot, and leaves the rest to the worker."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._distributed import is_sharded, rank, whole
from ignite_tb_ext.functional.histograms import histogram_of
from ignite_tb_ext.functional.images import Range, image_grid, is_image_batch
from ignite_tb_ext.functional.values import Values
from ignite_tb_ext.sinks.files import Artifact, StrPath, checked_labels, existing, files_in
from ignite_tb_ext.sinks.records import (
    FileRecord,
    HistogramRecord,
    ImageRecord,
    Record,
    ScalarRecord,
    TableRecord,
    TextRecord,
)
from ignite_tb_ext.sinks.snapshots import Snapshot, in_groups, kept
from ignite_tb_ext.sinks.worker import WORKER, MakeRecords
from ignite_tb_ext.views.table import table_of

if TYPE_CHECKING:
    from ignite_tb_ext.sinks.sink import Sink

Reduce = Callable[[str, Values], Iterable[Record]]


class Outlet:
    """Logs to one sink or to several, doing the work once for all. Only rank 0 logs."""

    @property
    def _sinks(self) -> tuple[Sink, ...]:
        raise NotImplementedError

    def scalar(self, tag: str, value: float | Tensor, step: int) -> None:
        """Log a number. A tensor on a GPU is read in the background."""
        self._scalars({tag: value}, step)

    def _scalars(self, values: Mapping[str, float | Tensor], step: int) -> None:
        """Log several numbers, by tag."""
        step = checked_address(values, step)
        held = {tag: _held_number(tag, value) for tag, value in values.items()}
        self._submit(
            ", ".join(held),
            lambda: [ScalarRecord(tag, step, float(value)) for tag, value in held.items()],
            size=128 * len(held),
        )

    def histogram(self, tag: str, values: Any, step: int) -> None:
        """Log the histogram of a tensor or an array, as it is now."""
        self._histograms({tag: values}, step)

    def _histograms(self, tensors: Mapping[str, Any], step: int) -> None:
        """Log several histograms, by tag."""
        step = checked_address(tensors, step)
        faults = self._sinks[0]._faults

        def reduce(tag: str, values: Values) -> Iterator[Record]:
            result = histogram_of(values)
            if result.nonfinite and not result.count:
                faults.warn("empty", f"{tag} has no finite value at step {step}: nothing to draw.")
            yield HistogramRecord(tag, step, result)

        self._reduce("a histogram", {tag: as_tensor(v) for tag, v in tensors.items()}, reduce)

    def image(self, tag: str, image: Any, step: int, *, value_range: Range | None = None) -> None:
        """Log a picture, or a batch of them as a grid.

        Args:
            tag: Its name.
            image: A tensor or an array: `(H, W)`, `(C, H, W)`, `(H, W, C)` or `(N, C, H, W)`.
            step: The trainer's iteration.
            value_range: As for `functional.image_grid`.
        """
        step = checked_address([tag], step)
        images = as_tensor(image)
        shape = list(images.shape)
        if images.ndim == 3 and shape[0] not in (1, 3, 4):
            images = images.permute(2, 0, 1)
        images = images if images.ndim == 4 else images[None]
        if not is_image_batch(images):
            raise ValueError(
                f"Cannot draw {tag!r}, of shape {shape}. Pass (H, W), (C, H, W), (H, W, C) or "
                "(N, C, H, W), with 1, 3 or 4 channels."
            )
        self._submit_copies(tag, [images], lambda copy: [grid_record(tag, step, copy, value_range)])

    def text(self, tag: str, text: str, step: int) -> None:
        """Log plain text. It is shown as typed, never as Markdown or HTML."""
        record = TextRecord(tag, checked_address([tag], step), str(text))
        self._submit(tag, lambda: [record], size=len(record.value))

    def table(self, tag: str, rows: Any, step: int) -> None:
        """Log a DataFrame, or a list of dicts by column. Cells are as for `views.View`."""
        step = checked_address([tag], step)
        rows = rows.to_dict("records") if hasattr(rows, "iloc") else rows
        listed = list(rows) if isinstance(rows, Iterable) else [rows]
        if not all(isinstance(row, Mapping) for row in listed):
            raise TypeError(
                f"The rows of {tag!r} must be a DataFrame, or one dict for each row. Pass a list "
                "such as [{'word': 'cat', 'count': 3}]."
            )
        record = TableRecord(tag, step, table_of(listed))
        size = sum(getattr(cell, "nbytes", 64) for row in record.value.rows for cell in row)
        self._submit(tag, lambda: [record], size=size)

    def file(
        self,
        tag: str,
        path: StrPath,
        step: int,
        *,
        metadata: Mapping[str, Any] | None = None,
        description: str | None = None,
    ) -> None:
        """Log a file or a folder: in W&B an artifact named after `tag`, in TensorBoard a note.

        Returns when the sinks are done with it, so it may then be changed or deleted.
        """
        step = checked_address([tag], step)
        labels = checked_labels(tag, metadata, description)
        if rank() == 0:  # other ranks need not have it
            found = existing(path)
            self._artifact(
                tag, Artifact(found, files_in(found), "file", tag, labels, description), step
            )

    def _artifact(self, tag: str, artifact: Artifact, step: int) -> None:
        """Files are too large for a snapshot, so training waits until they have been taken."""
        self._submit(tag, lambda: [FileRecord(tag, step, artifact)])
        WORKER.wait()

    def _submit(self, label: str, make: MakeRecords, *, size: int = 0) -> None:
        """Have the worker call `make`, which holds `size` bytes that nobody will change."""
        sinks = self._open_sinks()
        if sinks:
            WORKER.submit(sinks, label, size, make)

    def _submit_copies(
        self, label: str, tensors: list[Tensor], make: Callable[..., Iterable[Record]]
    ) -> None:
        """Have the worker call `make` with copies of `tensors`, made once there is room."""
        sinks = self._open_sinks()
        if sinks:
            with WORKER.job(sinks, label, sum(tensor.nbytes for tensor in tensors)) as job:
                job.make = partial(make, *map(kept, tensors))

    def _reduce(self, label: str, tensors: Mapping[str, Tensor], reduce: Reduce) -> None:
        """Have the worker call `reduce` on each tensor's present values, a few at a time."""
        sinks = self._open_sinks()
        bound = min(sink.max_pending_bytes for sink in self._sinks)
        with WORKER.held_back():
            for group, size in in_groups(tensors, bound):
                if any(map(is_sharded, group.values())):  # every rank takes part, a group at a time
                    group = {name: whole(tensor.detach()) for name, tensor in group.items()}
                if sinks:
                    with WORKER.job(sinks, label, size) as job:
                        snapshot = Snapshot(group, size, spare=bound - WORKER.pending_bytes)
                        job.make = partial(_reduced, snapshot, reduce)

    def _open_sinks(self) -> tuple[Sink, ...]:
        """The sinks to write to. One that is closed is an error only if all are."""
        sinks = tuple(sink for sink in self._sinks if not sink.closed)
        for sink in self._sinks:
            if sink.closed and not sinks:
                sink._refuse_closed()
            elif sink.closed:
                sink._faults.warn("closed", f"{sink!r} is closed; only the other sinks log on.")
        return sinks if rank() == 0 else ()


def grid_record(tag: str, step: int, images: Tensor, value_range: Range | None) -> ImageRecord:
    grid = image_grid(images, value_range=value_range)
    return ImageRecord(tag, step, grid.permute(1, 2, 0).contiguous().numpy())


def checked_address(tags: Iterable[str], step: Any) -> int:
    """Refuse a bad tag or step while the caller can still be told. Returns the step as an int."""
    for tag in tags:
        if not isinstance(tag, str) or not tag:
            raise TypeError(f"A tag must be text such as 'train/loss', got {tag!r}.")
    try:
        return operator.index(step)
    except TypeError:
        raise TypeError(
            f"step must be a whole number, got {step!r}. Pass trainer.state.iteration."
        ) from None


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _held_number(tag: str, value: Any) -> float | Tensor:
    if isinstance(value, float | int | numbers.Real | np.bool_):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value.detach()) if value.is_cpu else kept(value)
    if isinstance(value, np.ndarray) and value.size == 1:
        return float(value.item())
    got = f"shape {list(value.shape)}" if hasattr(value, "shape") else repr(value)
    raise TypeError(f"{tag!r} must be one number, got {got}. Reduce it, or log a histogram.")


def _reduced(snapshot: Snapshot, reduce: Reduce) -> Iterator[Record]:
    with snapshot.opened() as values:
        for name, each in values.items():
            yield from reduce(name, each)
