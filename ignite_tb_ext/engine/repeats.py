"""Evaluating without the samples that a `DistributedSampler` repeats to even out the ranks."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ignite.distributed.auto import DistributedProxySampler
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._compat.torch_compat import index_sampler, set_index_sampler, unshared_loader
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._torch.loaders import sampler_of
from ignite_tb_ext._torch.rng import rng_state, set_rng_state

_PADDING_LAST = (DistributedSampler.__iter__, DistributedProxySampler.__iter__)
_TRIMMED = WeakIdKeyDictionary()  # for each loader; a kept one keeps its persistent workers
_DROPPED = "_ignite_tb_ext_dropped"  # on a trimmed loader: whether it has a batch less


class _FirstOf:
    """The first so many of a sampler's indices."""

    def __init__(self, sampler: Any, length: int) -> None:
        self.original, self._length = sampler, length

    def __iter__(self) -> Iterator[Any]:
        return islice(self.original, self._length)

    def __len__(self) -> int:
        return self._length


def real_length(loader: Any) -> int | None:
    """How many of this rank's samples are no repeats. None if its sampler adds none."""
    sampler = sampler_of(loader, DistributedSampler)
    if sampler is None or type(sampler).__iter__ not in _PADDING_LAST:
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def leave_repeats_out(evaluator: Engine) -> None:
    """Have each of the evaluator's runs go through `without_repeats`."""
    if not evaluator.has_event_handler(_trim, Events.STARTED):
        evaluator.add_event_handler(Events.STARTED, _trim)


def without_repeats(evaluator: Engine, data: Any) -> Any:
    """The data, less this rank's repeat if it has one. Call it as the evaluation starts.

    If that leaves a batch less, one is run here and discarded: the model may need all ranks for
    each.
    """
    if world_size() == 1 or not isinstance(data, DataLoader):
        return data
    if _DROPPED not in vars(data):
        if data not in _TRIMMED:
            _TRIMMED[data] = _trimmed(data)
        data = data if _TRIMMED[data] is None else _TRIMMED[data]
    if vars(data).get(_DROPPED):
        alone = unshared_loader(data)
        alone.num_workers, alone.prefetch_factor = 0, None
        before = rng_state(data)
        evaluator.state.batch = next(iter(alone))
        step_function(evaluator)(evaluator, evaluator.state.batch)
        set_rng_state(before, data)
    return data


def _trim(evaluator: Engine) -> None:
    state, whole = evaluator.state, evaluator.state.dataloader
    if world_size() > 1 and isinstance(whole, DataLoader) and state.max_iters is None:
        has_length = real_length(whole) is not None
        if has_length and state.epoch_length == len(whole):
            state.dataloader = trimmed = without_repeats(evaluator, whole)
            state.epoch_length = len(trimmed)


def _trimmed(loader: DataLoader[Any]) -> DataLoader[Any] | None:
    sampler, length = sampler_of(loader, DistributedSampler), real_length(loader)
    if not length or length >= len(sampler) or loader.drop_last:
        return None
    twin, batches = copy.copy(loader), copy.copy(index_sampler(loader))
    if loader.batch_sampler is None:
        batches = _FirstOf(sampler, length)
    else:
        batches.sampler = _FirstOf(sampler, length)
    vars(twin).update({"_iterator": None, "sampler": sampler})
    set_index_sampler(twin, batches)
    vars(twin)[_DROPPED] = len(twin) < len(loader)
    return twin
