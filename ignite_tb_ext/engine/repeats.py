"""Evaluating without the samples that a `DistributedSampler` repeats to even out the ranks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import ignite.distributed as idist
import torch
from ignite.distributed.auto import DistributedProxySampler
from ignite.engine import Engine, Events
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._compat.torch_compat import index_sampler, set_index_sampler, unshared_loader
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._torch.loaders import sampler_of
from ignite_tb_ext._torch.methods import Replaced
from ignite_tb_ext._torch.rng import rng_state, set_rng_state
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.listeners import entries_of
from ignite_tb_ext.engine.isolation.scratch import AROUND_STEP
from ignite_tb_ext.engine.preemption import vote_before_pass
from ignite_tb_ext.engine.replay import on_copy_of_state
from ignite_tb_ext.state.snapshot import Snapshot
from ignite_tb_ext.state.walk import Scope, walk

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


@contextmanager
def without_repeats(evaluator: Engine, data: Any) -> Iterator[Any]:
    """Gives the data, less this rank's repeat if it has one. Enter it as the evaluation starts.

    If that leaves a batch less, one is run here and discarded: the model may need all ranks for
    each. Inside, Ignite's `all_gather` takes tensors of unequal lengths, as `ROC_AUC` now has.
    """
    if world_size() == 1 or not isinstance(data, DataLoader) or real_length(data) is None:
        yield data
        return
    if _DROPPED not in vars(data):
        if data not in _TRIMMED:
            _TRIMMED[data] = _trimmed(data)
        data = data if _TRIMMED[data] is None else _TRIMMED[data]
    with Replaced(idist, "all_gather", _gather_unevenly):
        if vars(data).get(_DROPPED):
            _run_and_discard(evaluator, data)
        yield data


def _run_and_discard(evaluator: Engine, data: DataLoader[Any]) -> None:
    alone = unshared_loader(data)
    alone.num_workers, alone.prefetch_factor = 0, None
    vote_before_pass()
    step, before = step_function(evaluator), rng_state(data)
    # Its own events fire, since their handlers may need all ranks. The models are left as the pass
    # leaves them, as they are on the other ranks.
    lists = entries_of(evaluator).items()
    own = [entry[0] for event, entries in lists if event not in AROUND_STEP for entry in entries]
    roots = {Scope.STEP: enumerate([step, *own])}
    nodes = walk(roots, lambda value: issubclass(type(value), nn.Module | Engine))
    with Snapshot(nodes) as snapshot, on_copy_of_state(evaluator, next(iter(alone))):
        snapshot.copy_state(is_strict=False)
        step(evaluator, evaluator.state.batch)
    set_rng_state(before, data)


def _gather_unevenly(real: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        return real(tensor, *args, **kwargs)
    lengths = real(len(tensor), *args, **kwargs)
    if not isinstance(lengths, list):  # this rank is not in the group
        return tensor
    padding = tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])
    parts = real(torch.cat([tensor, padding]), *args, **kwargs).tensor_split(len(lengths))
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])


def _trim(evaluator: Engine) -> None:
    state, whole = evaluator.state, evaluator.state.dataloader
    if world_size() > 1 and isinstance(whole, DataLoader) and state.max_iters is None:
        has_length = real_length(whole) is not None
        if has_length and state.epoch_length == len(whole):
            during_run = attachments(evaluator).during_run
            state.dataloader = trimmed = during_run.enter_context(without_repeats(evaluator, whole))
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
