"""The loss, terms and metrics of several passes, as one big batch would give them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ignite_tb_ext._torch.devices import Weight, as_precise
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.weights.counts import SUM, Count
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.separation import values_by_count

THE_LOSS = ""


class Entry(NamedTuple):
    """One pass's part in a number that is charted.

    Attributes:
        name: That of a term or a metric, or `THE_LOSS`.
        group: The number is the sum of its groups, each of which is combined by itself.
        weight: None for a sum.
    """

    name: str
    group: int
    value: Tensor
    weight: Weight | None


def entries_of(
    step: Step, loss: Tensor, reading: Reading | None, *, summed: bool
) -> tuple[Tensor, list[Entry]]:
    """The pass's loss, in which what has nothing to count is zero; and its entries."""

    def weight(count: Count | None) -> Weight | None:
        if reading is None or count is None:
            return None if summed else step.weight
        return None if count == SUM else reading.weight(count)

    groups = {None: loss} if reading is None else values_by_count(reading, loss)
    entries = []
    for at, (count, value) in enumerate(groups.items()):
        if isinstance(own := weight(count), Tensor) or own == 0:
            value = value.masked_fill(torch.as_tensor(own == 0).to(value.device), 0)
        entries.append(Entry(THE_LOSS, at, value, own))
    loss = sum((entry.value for entry in entries[1:]), entries[0].value)
    if reading is not None and len(groups) < len(reading.weighting.counts):
        loss = loss.nan_to_num(0, torch.inf, -torch.inf)  # a group may have had nothing to count
        entries[0] = entries[0]._replace(value=loss)
    counts = {} if reading is None else reading.weighting.values
    terms = step.loss_terms.items()
    return loss, entries + [Entry(name, 0, v, weight(counts.get(name))) for name, v in terms]


def by_group(passes: Iterable[list[Entry]]) -> dict[tuple[str, int], list[Entry]]:
    groups: dict[tuple[str, int], list[Entry]] = {}
    for entries in passes:
        for entry in entries:
            groups.setdefault((entry.name, entry.group), []).append(entry)
    return groups


def combined(passes: Iterable[list[Entry]]) -> dict[str, Tensor]:
    """By name, the numbers of these passes as one batch. Nothing is read from the device."""
    numbers: dict[str, Tensor] = {}
    for (name, _), entries in by_group(passes).items():
        like = entries[0].value
        zero = torch.zeros_like(torch.as_tensor(as_precise(like)))
        if entries[0].weight is None:
            number = sum((entry.value for entry in entries), zero)
        else:  # a pass with nothing to count may have a term that is NaN
            pairs = [
                (entry.value, zero + (entry.weight if entry.weight is not None else 0))
                for entry in entries
            ]
            total = sum((weight for _, weight in pairs), zero)
            weighted = sum(torch.where(weight > 0, value * weight, 0) for value, weight in pairs)
            number = torch.where(total > 0, weighted / total, 0)
        numbers[name] = numbers.get(name, 0) + number.to(like.dtype)
    return numbers
