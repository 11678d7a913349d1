"""The parts of a data loader that decide the order of its samples."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from ignite_tb_ext._compat.torch_compat import loader_of

_MOST_LOADERS = 16  # a longer tuple holds batches
_TOLD = WeakIdKeyDictionary()  # what `set_epoch` has last told each sampler; None once marked


class LoaderParts(NamedTuple):
    """The parts of a loader. Each is None where `data` has no such part."""

    data: Any
    sampler: Any
    batch_sampler: Any
    inner_sampler: Any  # the batch sampler's own
    stream: Any  # an `IterableDataset`

    @classmethod
    def of(cls, data: Any) -> "LoaderParts":
        batches, dataset = getattr(data, "batch_sampler", None), getattr(data, "dataset", None)
        sampler, inner = (getattr(owner, "sampler", None) for owner in (data, batches))
        stream = dataset if isinstance(dataset, IterableDataset) else None
        return cls(data, sampler, batches, inner, stream)


def sampler_of(data: Any, kind: Any) -> Any:
    """The loader's sampler of this kind, or None."""
    return next((part for part in LoaderParts.of(data) if isinstance(part, kind)), None)


def is_dealt_out(data: Any) -> bool:
    """Whether a `DistributedSampler` gives each of several ranks a share of it."""
    return getattr(sampler_of(data, DistributedSampler), "num_replicas", 1) > 1


def loaders_behind(data: Any) -> list[Any]:
    """The loaders that it draws from, as `islice(loader, 10)`, a generator or `tqdm` does."""
    found, parts, seen = {}, [] if isinstance(data, Sequence) else [data], {id(data)}
    for part in parts:  # the list grows
        if (loader := part if isinstance(part, DataLoader) else loader_of(part)) is not None:
            found[id(loader.dataset), id(loader.sampler)] = loader
        elif isinstance(part, Iterator) or (type(part) is tuple and len(part) <= _MOST_LOADERS):
            parts += [x for x in gc.get_referents(part) if id(x) not in seen]
            seen.update(map(id, parts))
        elif isinstance(part, Iterable):
            parts += [
                x for x in getattr(part, "__dict__", {}).values() if isinstance(x, DataLoader)
            ]
    return list(found.values())


def generators_of(data: Any) -> list[torch.Generator]:
    """The generators that a loader and its samplers shuffle with, in place of the global one."""
    parts = LoaderParts.of(data)
    owners = data, parts.sampler, parts.inner_sampler, parts.batch_sampler  # as in checkpoints
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(value for value in found if isinstance(value, torch.Generator)))


def epoch_takers(data: Any) -> list[Any]:
    """The parts that have a `set_epoch`. Without it, a `DistributedSampler` repeats one order."""
    takers = (part for part in LoaderParts.of(data) if callable(getattr(part, "set_epoch", None)))
    return list({id(part): part for part in takers}.values())


def set_epoch(data: Any, epoch: int, *, spare: Any = None) -> None:
    """Pass on `epoch`, counted from 0; but not to what `data` shares with the loader `spare`."""
    spared = {id(part) for part in epoch_takers(spare)}
    for part in epoch_takers(data):
        if id(part) not in spared:
            part.set_epoch(epoch)
            with suppress(TypeError):  # it has `__slots__`
                _TOLD[part] = epoch


class _Ours(int):
    """An epoch that this library has set. Any `set_epoch` of the script's replaces it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def mark_epochs(data: Any) -> None:
    """Mark the samplers' epochs as a run ends, so that `users_epoch` notices any later call."""
    for part in epoch_takers(data):
        if part in _TOLD and type(getattr(part, "__dict__", {}).get("epoch")) is int:
            part.epoch, _TOLD[part] = _Ours(part.epoch), None


def users_epoch(data: Any) -> int | None:
    """The epoch that the script itself has passed to a sampler, if that can be told."""
    for part in epoch_takers(data):
        if type(epoch := getattr(part, "epoch", None)) is int and epoch != _TOLD.get(part, 0):
            return epoch
    return None
