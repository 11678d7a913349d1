"""Which of a dataset's samples a loader is about to give."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from numpy.typing import NDArray
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ignite_tb_ext._torch.ignite_compat import data_iterator
from ignite_tb_ext._torch.torch_compat import has_live_workers
from ignite_tb_ext.core import Handler, Run, Stage, side_effect_free
from ignite_tb_ext.engine.isolation.preserve import preserve_state

# These depend on nothing but the RNG state, so going through one twice changes nothing.
_REPEATABLE = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    np.ndarray,
    torch.Tensor,
    list,
    tuple,
    range,
)


@dataclass
class PassOrder:
    """The dataset's indices in the order of one pass.

    Attributes:
        real: How many come before the repeats with which a `DistributedSampler` evens ranks out.
        iterator: The one that the first batch came from.
    """

    loader: DataLoader[Any]
    indices: NDArray[np.int64]
    batch_size: int
    real: int
    given: int = 0
    iterator: weakref.ref[Any] | None = None

    def is_under_way(self, iterator: Any) -> bool:
        return self.iterator is not None and self.iterator() is iterator

    def take(self, loader: Any, iterator: Any, count: int) -> NDArray[np.int64] | None:
        """The next batch's indices, less any repeats. None if it is not the batch foreseen."""
        if loader is not self.loader:  # by `set_data`, or by a deterministic engine
            return None
        self.iterator = self.iterator or weakref.ref(iterator)
        if not self.is_under_way(iterator):  # somebody has begun another pass
            return None
        start, self.given = self.given, self.given + self.batch_size
        if len(self.indices[start : self.given]) != count:  # collation has dropped or split some
            return None
        return self.indices[start : min(self.given, self.real)]


class DatasetIndices:
    """Follows an engine's passes over its data, for a handler that names samples."""

    def __init__(self, owner: Handler, engine: Engine) -> None:
        self.order: PassOrder | None = None
        self._run = Run(engine).count
        self._opened: weakref.ref[Any] | None = None  # the iterator that has been looked at
        new_pass = Events.DATALOADER_STOP_ITERATION | Events.TERMINATE_SINGLE_EPOCH
        owner.listen(engine, Events.EPOCH_STARTED, self._start, Stage.FLUSH)
        owner.listen(engine, new_pass, self._foresee, Stage.FLUSH)
        owner.listen(engine, Events.GET_BATCH_STARTED, self._foresee_again, Stage.FLUSH)

    def take(self, engine: Engine, count: int) -> NDArray[np.int64] | None:
        """The indices of the batch at hand, less any repeats, if they are known."""
        if self.order is None:
            return None
        return self.order.take(engine.state.dataloader, data_iterator(engine), count)

    @side_effect_free
    def _start(self, engine: Engine) -> None:
        if self._run != Run(engine).count:  # also a run that goes on from another
            self._run = Run(engine).count
            self._foresee(engine)

    @side_effect_free
    def _foresee(self, engine: Engine) -> None:
        """Last on the events after which Ignite calls `iter`, so nobody draws in between."""
        self.order, self._opened = foresee(engine.state.dataloader), None

    @side_effect_free
    def _foresee_again(self, engine: Engine) -> None:
        """A loader without workers shuffles at its first `next`. Handlers may have drawn since."""
        order, iterator = self.order, data_iterator(engine)
        if order is None or order.loader.num_workers or order.loader is not engine.state.dataloader:
            return
        if self._opened is None or self._opened() is not iterator:
            if not order.is_under_way(iterator):
                self.order = foresee(order.loader, opened=True)
            self._opened = weakref.ref(iterator)


def foresee(loader: Any, *, opened: bool = False) -> PassOrder | None:
    """The order that `iter(loader)` will have if it is called next; None if there is no telling.

    Args:
        loader: The data.
        opened: `iter` has been called already, and its first `next` is what comes now. Only a
            loader without workers waits so long to shuffle.
    """
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler or not getattr(loader, "in_order", True):
        return None
    sampler = batches.sampler
    # This one shuffles with a generator of its own. Subclasses may seed the global one.
    as_distributed = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    if type(sampler) not in _REPEATABLE and not as_distributed:
        return None
    if _draws_as_it_goes(sampler):
        return None
    with preserve_state(loader):
        if not opened and not has_live_workers(loader):  # `iter` draws the workers' seed
            iter(DataLoader([], generator=loader.generator))  # type: ignore[arg-type]
        try:
            indices = np.fromiter(sampler, np.int64)
        except (TypeError, ValueError):  # a dataset may have keys of any kind
            return None
    real = len(indices)
    if isinstance(sampler, DistributedSampler):
        size = len(sampler.dataset)  # type: ignore[arg-type]
        real = len(range(sampler.rank, size, sampler.num_replicas))
    return PassOrder(loader, indices, batches.batch_size, real)


def _draws_as_it_goes(sampler: Any) -> bool:
    """From the global generator, which the dataset and the handlers may draw from in between."""
    return (
        isinstance(sampler, torch_data.RandomSampler)
        and sampler.generator is torch.default_generator
        and (sampler.replacement or sampler.num_samples > len(sampler.data_source))
    )
