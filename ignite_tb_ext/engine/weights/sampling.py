"""Choosing the few samples that an experiment runs on."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._torch.nested import Keys, leaves, map_leaves, map_tensors
from ignite_tb_ext._torch.outputs import is_bare_number
from ignite_tb_ext._torch.samples import batch_size, cut_batch, is_list_of_samples, joined_batches
from ignite_tb_ext.engine.weights.counts import Count, count_by_sample, counts_in, tensors_by_name

Batch = tuple[Any, ...]

_MOST_EMPTY = 6


class SamplePool:
    """The samples of the latest experiment, and those of a new batch.

    Only samples that differ in a count can tell it from another. So it offers those that differ
    most, and says whether they differ more than any that have been tried. Only a sample with
    nothing to count shows a divisor that is clamped to 1, so it offers those too.

    Attributes:
        is_novel: Whether the samples on offer could show something new.
        empty: How many of those that were taken, the first, have nothing of some count.
    """

    def __init__(self) -> None:
        self.is_novel, self.empty = True, 0
        self._kept: list[Batch] = []  # one sample each
        self._tried: dict[Count, float] = {}
        self._spreads: dict[Count, tuple[float, int, int]] = {}  # with the two extreme samples
        self._empty: dict[Count, list[int]] = {}  # unless all samples are so
        self._tried_empty: set[Count] = set()
        self._batch: Batch = ()
        self._size = 0

    @property
    def has_pair(self) -> bool:
        """Whether an experiment has had two different samples."""
        return len(self._kept) > 1

    def offer(self, batch: Batch) -> int:
        """Returns how many samples there are to take. Raises if the batch cannot be cut."""
        size = batch_size(batch)
        if not size:
            raise ValueError("The batch has no samples.")
        first, tensors = cut_batch(batch, size, 0, 1), tensors_by_name(batch)
        if any(_are_positions(tensor) for tensor in tensors.values() if not tensor.is_cpu):
            raise ValueError("An index beyond a part's end would end a GPU's process.")
        kept, self._kept = self._kept, []
        earlier: dict[str, Tensor] = {}
        with suppress(RuntimeError, ValueError):  # raised if their shapes differ
            joined([*kept, first])
            self._kept, earlier = kept, tensors_by_name(joined(kept)) if kept else {}
        self._batch, self._size, self._spreads, self._empty = batch, size, {}, {}
        for name, tensor in tensors.items():
            parts = [earlier[name], tensor] if name in earlier else [tensor]
            if sum(map(len, parts)) == len(self._kept) + size:
                for count in (c for part in parts for c in counts_in(name, part) if not c.shift):
                    counts = torch.cat([count_by_sample(count, part) for part in parts]).cpu()
                    self._spreads[count] = _spread(counts)
                    if counts.any() and not counts.all() and count not in self._tried_empty:
                        self._empty[count] = (counts == 0).nonzero()[:, 0].tolist()
        is_first = len(kept) < min(len(self._kept) + size, 2)
        is_wider = any(self._novelty(count) > 0 for count in self._spreads)
        self.is_novel = is_first or is_wider or bool(self._empty)
        return len(self._kept) + size

    def take(self, number: int) -> tuple[list[Batch], list[Batch]]:
        """So many samples, or one sample twice; and the untried ones, if fewer are left over."""
        earlier, counts = len(self._kept), sorted(self._spreads, key=self._novelty, reverse=True)
        extremes = [at for c in counts if self._novelty(c) > 0 for at in self._spreads[c][1:]]
        latest_first = *range(earlier, earlier + self._size), *range(earlier)
        empty = self._choose_empty(min(max(number - 2, 0) * 2 // 3, _MOST_EMPTY))
        self.empty = len(empty)
        chosen = list(dict.fromkeys([*empty, *extremes, *latest_first]))[:number]
        for count, (spread, *ends) in self._spreads.items():
            if set(ends) <= set(chosen):
                self._tried[count] = max(spread, self._tried.get(count, 0))
        rest = [at for at in latest_first if at not in chosen and (at >= earlier or earlier == 1)]
        taken = [*chosen, *(rest if len(rest) < number else ())]
        samples = [self._kept[at] if at < earlier else self._copy(at - earlier) for at in taken]
        samples = [_with_numbers_of(samples[len(chosen) - 1], sample) for sample in samples]
        self._kept, self._batch = samples[: len(chosen)], ()
        return self._kept if self.has_pair else self._kept * 2, samples[len(chosen) :]

    def _choose_empty(self, most: int) -> list[int]:
        chosen: list[int] = []
        for count, samples in self._empty.items():
            if set(chosen).isdisjoint(samples) and len(chosen) < most:
                chosen.append(samples[0])
            if not set(chosen).isdisjoint(samples):
                self._tried_empty.add(count)
        return chosen

    def _novelty(self, count: Count) -> float:
        return self._spreads[count][0] - 2 * self._tried.get(count, 0) - 0.02

    def _copy(self, at: int) -> Batch:
        sample = cut_batch(self._batch, self._size, at, at + 1)
        return map_tensors(sample, lambda t: t.detach().clone().requires_grad_(t.requires_grad))  # type: ignore[no-any-return]


def joined(samples: list[Batch]) -> Batch:
    """One batch of these samples. It shares no memory with them, and leads back to them."""
    with torch.enable_grad():
        edges = range(len(samples) + 1)
        return tuple(joined_batches(parts, edges) for parts in zip(*samples, strict=True))


def _with_numbers_of(other: Batch, sample: Batch) -> Any:
    """A number of the whole batch, such as its tokens, must be the same in each part of another."""
    is_list = partial(is_list_of_samples, size=1)

    def shared(numbers: dict[Keys, Any], leaf: Any, keys: Keys) -> Any:
        return numbers.get(keys, leaf) if is_bare_number(leaf) else leaf

    theirs = (partial(shared, dict(leaves(part, is_list))) for part in other)
    return tuple(map_leaves(*pair, is_list) for pair in zip(sample, theirs, strict=True))


def _spread(counts: Tensor) -> tuple[float, int, int]:
    """How unequal they are, and the extremes. Beside an empty sample, a mean looks like a sum."""
    if len(counts[counts > 0].unique()) > 1:
        counts = counts.where(counts > 0, counts.max())
    spread = (1 - counts.min() / counts.max()).nan_to_num(0)
    return float(spread), int(counts.argmax()), int(counts.argmin())


def _are_positions(tensor: Tensor) -> bool:
    """Whether it holds indices into its own batch, as a contrastive loss's labels do."""
    is_index = tensor.dtype == torch.int64 and tensor.ndim == 1 and len(tensor) > 2
    return is_index and sorted(tensor.tolist()) == list(range(len(tensor)))
