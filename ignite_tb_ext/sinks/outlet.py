"""The calls that log. Each takes a snapshot, and leaves the rest to the worker."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from ignite_tb_ext._checks import StrPath
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext.functional.images import Range, grid_maker, is_image_batch
from ignite_tb_ext.sinks.files import Artifact, checked_labels, existing, files_in
from ignite_tb_ext.sinks.queue import Queue, as_tensor, checked_address, grid_record
from ignite_tb_ext.sinks.records import TableRecord, TextRecord
from ignite_tb_ext.views.table import table_of


class Outlet:
    """Logs to one sink or to several, doing the work once for all. Only rank 0 logs."""

    _queue: Queue

    def scalar(self, tag: str, value: float | Tensor, step: int) -> None:
        """Log a number. A tensor on a GPU is read in the background."""
        self._queue.scalars({tag: value}, step)

    def histogram(self, tag: str, values: Any, step: int) -> None:
        """Log the histogram of a tensor or an array, as it is now."""
        self._queue.histograms({tag: values}, step)

    def image(self, tag: str, image: Any, step: int, *, value_range: Range | None = None) -> None:
        """Log a picture, or a batch of them as a grid.

        Args:
            tag: Its name.
            image: A tensor or an array: `(H, W)`, `(C, H, W)`, `(H, W, C)` or `(N, C, H, W)`.
            step: The trainer's iteration.
            value_range: As for `functional.image_grid`.
        """
        grid_maker()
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
        self._queue.submit_copies(
            tag, [images], lambda copy: [grid_record(tag, step, copy, value_range)]
        )

    def text(self, tag: str, text: str, step: int) -> None:
        """Log plain text. It is shown as typed, never as Markdown or HTML."""
        record = TextRecord(tag, checked_address([tag], step), str(text))
        self._queue.submit(tag, lambda: [record], size=len(record.value))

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
        self._queue.submit(tag, lambda: [record], size=size)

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
            self._queue.artifact(
                tag, Artifact(found, files_in(found), "file", tag, labels, description), step
            )
