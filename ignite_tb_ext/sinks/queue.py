"""Taking snapshots, and queueing the work that turns them into records."""

import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._distributed.shards import whole
from ignite_tb_ext._torch.devices import download
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.hooks import is_observed
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._warnings import WarnOnce
from ignite_tb_ext.functional.histograms import HISTOGRAM, Histogram
from ignite_tb_ext.functional.images import Range, image_grid
from ignite_tb_ext.functional.reduction import Reduction, Result, is_on_host
from ignite_tb_ext.sinks.delivery import Delivery
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.records import (
    FileRecord,
    HistogramRecord,
    ImageRecord,
    Record,
    ScalarRecord,
)
from ignite_tb_ext.sinks.snapshots import HostCopy, in_groups
from ignite_tb_ext.sinks.worker import WORKER, MakeRecords

_RESULT_BYTES = 8 << 10  # about what the counts of one tensor take


class Queue:
    """Logs many values at once, or leaves the making of records to the background worker."""

    def __init__(self, deliveries: Iterable[Delivery]) -> None:
        self._deliveries = tuple(deliveries)

    @property
    def warnings(self) -> WarnOnce:
        """The warnings that the worker gives about these records."""
        return self._deliveries[0].warnings if self._deliveries else WarnOnce()

    def scalars(self, values: Mapping[str, float | Tensor], step: int) -> None:
        """Log several numbers, by tag."""
        step = checked_address(values, step)
        held = {tag: _checked_number(tag, value) for tag, value in values.items()}
        on_device = any(isinstance(number, Tensor) for number in held.values())
        read = download(held) if on_device else lambda: held
        self.submit(
            ", ".join(held),
            lambda: [ScalarRecord(tag, step, float(value)) for tag, value in read().items()],
            size=128 * len(held),
        )

    def histograms(self, tensors: Mapping[str, Any], step: int) -> None:
        """Log several histograms, by tag."""
        step = checked_address(tensors, step)

        def record(tag: str, result: Histogram) -> Iterator[Record]:
            if result.nonfinite and not result.count:
                self.warnings.warn(
                    "empty", f"{tag} has no finite value at step {step}: nothing to draw."
                )
            yield HistogramRecord(tag, step, result)

        self.reduce("a histogram", {t: as_tensor(v) for t, v in tensors.items()}, HISTOGRAM, record)

    def artifact(self, tag: str, artifact: Artifact, step: int) -> None:
        """Files are too large for a snapshot, so training waits until they have been taken."""
        self.submit(tag, lambda: [FileRecord(tag, step, artifact)])
        WORKER.wait()

    def submit(self, label: str, make: MakeRecords, *, size: int = 0) -> None:
        """Have the worker call `make`, which holds `size` bytes that nobody will change."""
        sinks = self._open_sinks()
        if sinks:
            WORKER.submit(sinks, label, size, make)

    def submit_copies(
        self, label: str, values: list[Any], make: Callable[..., Iterable[Record]]
    ) -> None:
        """Have the worker call `make` with CPU copies of `values`, made once there is room."""
        sinks = self._open_sinks()
        if sinks:
            with WORKER.job(sinks, label, sum(t.nbytes for t in tensors_in(values))) as job:
                copies = download(values)
                job.make = lambda: make(*copies())

    def reduce(
        self,
        label: str,
        tensors: Mapping[str, Tensor],
        reduction: Reduction[Result],
        make: Callable[[str, Result], Iterable[Record]],
    ) -> None:
        """Have the worker call `make` with each tensor's name and the result for its values.

        Tensors on the CPU are copied, a few at a time, and the worker reduces them. The others are
        reduced where they are, and for sharded ones every rank must call this.
        """
        sinks = self._open_sinks()

        def records(results: Callable[[], Iterable[tuple[str, Result]]]) -> Iterator[Record]:
            for name, result in results():
                yield from make(name, result)

        wanted = {name: t for name, t in tensors.items() if sinks or is_sharded(t)}
        on_host = {name: tensor for name, tensor in wanted.items() if is_on_host(tensor)}
        if len(on_host) < len(wanted):
            read = reduction.start({n: t for n, t in wanted.items() if n not in on_host})
            size = _RESULT_BYTES * (len(wanted) - len(on_host))
            self.submit(label, partial(records, lambda: read().items()), size=size)
        bound = min((to.sink.max_pending_bytes for to in self._deliveries), default=0)
        with WORKER.held_back():
            for group, size in in_groups(on_host, bound):
                with WORKER.job(sinks, label, size) as job:
                    snapshot = HostCopy(group, size, spare=bound - WORKER.pending_bytes)
                    job.make = partial(records, partial(snapshot.reduced, reduction.of_values))

    def _open_sinks(self) -> tuple[Delivery, ...]:
        """The sinks to write to. One that is closed is an error only if all are."""
        opened = tuple(to for to in self._deliveries if not to.sink.closed)
        for to in self._deliveries:
            if to.sink.closed and not opened:
                to.refuse_closed()
            elif to.sink.closed:
                to.warnings.warn("closed", f"{to.sink!r} is closed; only the other sinks log on.")
        return opened if rank() == 0 and is_observed() else ()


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


def _checked_number(tag: str, value: Any) -> float | Tensor:
    if isinstance(value, float | int | numbers.Real | np.bool_):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        value = whole(value.detach())
        return float(value) if value.is_cpu else value
    if isinstance(value, np.ndarray) and value.size == 1:
        return float(value.item())
    got = f"shape {list(value.shape)}" if hasattr(value, "shape") else repr(value)
    raise TypeError(f"{tag!r} must be one number, got {got}. Reduce it, or log a histogram.")
