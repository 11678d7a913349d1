"""Which of a dataset's samples each batch holds."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from ignite.engine import DeterministicEngine, Engine, Events
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from ignite_tb_ext._compat.ignite_compat import data_iterator
from ignite_tb_ext._compat.torch_compat import index_sampler, set_index_sampler, wrap_indices
from ignite_tb_ext._torch.loaders import loaders_behind
from ignite_tb_ext.core import Handler, RunEvents, Stage
from ignite_tb_ext.engine.repeats import real_length


class DatasetIndices:
    """Records what an engine's sampler yields, for a handler that names samples.

    The loader has a recorder in place of its sampler only for the moment in which Ignite calls
    `iter`. So any sampler is followed, and none is gone through a second time.
    """

    def __init__(self, owner: Handler, engine: Engine) -> None:
        self._owner = owner
        self._drawn: deque[Any] = deque()  # by the sampler, and yet to arrive as batches
        self._latest: Any = None  # of the batch at hand
        self._given = 0  # samples in this pass, before that batch
        self._tapped: DataLoader[Any] | None = None
        self._is_new = False  # whether a pass has begun since the last batch
        self._iterator: Callable[[], Any] = lambda: None  # that of the recorded pass
        before_iter = (
            Events.EPOCH_STARTED | Events.DATALOADER_STOP_ITERATION | Events.TERMINATE_SINGLE_EPOCH
        )
        after_iter = Events.GET_BATCH_STARTED | Events.EPOCH_COMPLETED | RunEvents.RETURNING
        owner.listen(engine, before_iter, self._tap, Stage.FLUSH)
        owner.listen(engine, after_iter, self._untap, Stage.PREPARE, when=self._is_tapped)
        owner.listen(engine, Events.GET_BATCH_STARTED, self._catch_up, Stage.FLUSH)
        owner.listen(engine, Events.GET_BATCH_COMPLETED, self._advance, Stage.PREPARE)

    @property
    def latest(self) -> list[int] | None:
        """The indices that the sampler has given for the batch at hand, if they are numbers."""
        is_known = isinstance(self._latest, list) and set(map(type, self._latest)) == {int}
        return self._latest if is_known else None

    def take(self, engine: Engine, count: int) -> NDArray[np.int64] | None:
        """The indices of the batch at hand. If a dataset's are not known, there is one warning.

        The repeats with which a `DistributedSampler` evens ranks out are left off the end.
        """
        loader, indices = engine.state.dataloader, np.empty(0)
        with suppress(TypeError, ValueError):
            indices = np.array(self._latest).reshape(-1)
        # A dataset may have keys of any kind, and collation may drop or split samples.
        if indices.dtype.kind not in "iu" or len(indices) != count:
            if any(has_indices(x) and not _is_in_order(x, count) for x in loaders_behind(loader)):
                self._owner.warn_once(
                    "indices",
                    f"{type(self._owner).__name__} cannot tell which of the dataset's samples a "
                    "batch holds, so its indices count samples in the order seen. Use a plain "
                    "DataLoader whose batches have one sample for each index that the sampler "
                    "gives.",
                )
            return None
        if (real := real_length(loader)) is not None:
            indices = indices[: max(real - self._given, 0)]
        return indices.astype(np.int64)

    def _tap(self, engine: Engine) -> None:
        self._untap(engine)
        loader: Any = engine.state.dataloader
        # Such an engine makes a new loader of the sampler's, and sets its attributes.
        if can_follow(loader) and not isinstance(engine, DeterministicEngine):
            self._tapped = loader
            set_index_sampler(loader, _Recorder(index_sampler(loader), self._start_pass))

    def _is_tapped(self, engine: Engine) -> bool:
        return self._tapped is not None or self._is_new

    def _untap(self, engine: Engine) -> None:
        loader, self._tapped = self._tapped, None
        while loader is not None and isinstance(recorder := index_sampler(loader), _Recorder):
            set_index_sampler(loader, recorder.original)
        if self._is_new and (iterator := data_iterator(engine)) is not None:
            self._iterator, self._is_new = weakref.ref(iterator), False

    def _catch_up(self, engine: Engine) -> None:
        """Follow the data after `set_data`.

        Workers have been sent their indices by now, and cannot be followed.
        """
        data, iterator = engine.state.dataloader, data_iterator(engine)
        if isinstance(data, DataLoader) and self._iterator() is not iterator and can_follow(data):
            wrap_indices(iterator, lambda batches: _recorded(batches, self._start_pass()))
            self._untap(engine)

    def _start_pass(self) -> deque[Any]:
        self._drawn, self._latest, self._given, self._is_new = deque(), None, 0, True
        return self._drawn

    def _advance(self, engine: Engine) -> None:
        if not (self._drawn or self._is_new or self._latest is not None):
            return
        self._untap(engine)
        self._given += len(self._latest) if isinstance(self._latest, list) else 0
        is_recorded = self._iterator() is data_iterator(engine)
        self._latest = self._drawn.popleft() if is_recorded and self._drawn else None


class _Recorder:
    """Stands in for a sampler, and appends what it yields to the queue that `start` gives."""

    def __init__(self, sampler: Any, start: Callable[[], deque[Any]]) -> None:
        self.original, self._start = sampler, start

    def __iter__(self) -> Iterator[Any]:
        return _recorded(iter(self.original), self._start())

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)


def has_indices(data: Any) -> bool:
    """Whether its samples have indices in a dataset, and not only an order."""
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)


def can_follow(data: Any) -> bool:
    is_plain = has_indices(data) and type(data).__iter__ is DataLoader.__iter__
    return is_plain and getattr(data, "in_order", True)


def _is_in_order(loader: Any, count: int) -> bool:
    """Whether counting gives the same indices, or the dataset's items are batches themselves."""
    if loader.batch_sampler is None:
        return isinstance(loader.sampler, SequentialSampler)
    is_sequential = isinstance(getattr(loader.batch_sampler, "sampler", None), SequentialSampler)
    is_full = count in (loader.batch_size, len(loader.dataset) % (loader.batch_size or 1))
    return is_sequential and is_full and getattr(loader, "in_order", True)


def _recorded(batches: Iterable[Any], drawn: deque[Any]) -> Iterator[Any]:
    for indices in batches:
        drawn.append(indices[:] if isinstance(indices, list) else indices)  # it may be reused
        yield indices
