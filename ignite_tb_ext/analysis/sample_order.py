"""Which of a dataset's samples a loader is about to give."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.guard import undisturbed

# These depend on nothing but the random streams, so going through one twice changes nothing.
_REPEATABLE = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    DistributedSampler,
    list,
    tuple,
    range,
)


@dataclass
class SampleOrder:
    """The dataset's indices in the order of one pass.

    Attributes:
        real: How many come before the repeats with which a `DistributedSampler` evens ranks out.
    """

    loader: DataLoader[Any]
    indices: NDArray[np.int64]
    batch_size: int
    real: int
    given: int = 0

    def take(self, loader: Any, count: int) -> NDArray[np.int64] | None:
        """The next batch's indices, less any repeats. None if it is not the batch foreseen."""
        if loader is not self.loader:  # by `set_data`, or by a deterministic engine
            return None
        start, self.given = self.given, self.given + self.batch_size
        if len(self.indices[start : self.given]) != count:  # collation has dropped or split some
            return None
        return self.indices[start : min(self.given, self.real)]


def foresee(loader: Any) -> SampleOrder | None:
    """The order that `iter(loader)` will have if it is called next; None if there is no telling."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler or not getattr(loader, "in_order", True):
        return None
    sampler = batches.sampler
    if type(sampler) not in _REPEATABLE:
        return None
    with undisturbed(data=[loader]):
        if not _compat.has_live_workers(
            loader
        ):  # a new iterator first draws a seed for its workers
            iter(DataLoader([], generator=loader.generator))  # type: ignore[arg-type]
        try:
            indices = np.fromiter(sampler, np.int64)
        except (TypeError, ValueError):  # a dataset may have keys of any kind
            return None
    real = len(indices)
    if isinstance(sampler, DistributedSampler):
        size = len(sampler.dataset)  # type: ignore[arg-type]
        real = len(range(sampler.rank, size, sampler.num_replicas))
    return SampleOrder(loader, indices, batches.batch_size, real)
