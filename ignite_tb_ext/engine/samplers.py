"""Telling samplers which epoch it is. Without that, a `DistributedSampler` repeats one order."""

from typing import Any

from torch.utils.data import IterableDataset


def epoch_takers(data: Any) -> list[Any]:
    """Whatever has a `set_epoch` among a loader, its samplers, and a dataset that is its own."""
    batch_sampler, dataset = getattr(data, "batch_sampler", None), getattr(data, "dataset", None)
    parts = [
        data,
        getattr(data, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        dataset if isinstance(dataset, IterableDataset) else None,
    ]
    return list({id(p): p for p in parts if callable(getattr(p, "set_epoch", None))}.values())


def set_epoch(data: Any, epoch: int, *, spare: Any = None) -> None:
    """Pass on `epoch`, counted from 0; but not to what `data` shares with the loader `spare`."""
    spared = {id(part) for part in epoch_takers(spare)}
    for part in epoch_takers(data):
        if id(part) not in spared:
            part.set_epoch(epoch)
