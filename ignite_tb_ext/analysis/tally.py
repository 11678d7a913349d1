"""What is kept of an evaluation: a few bytes for each sample, and a few samples whole."""

import bisect
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ignite_tb_ext.analysis.extremes import ClassExtremes, sort_keys


class Example(NamedTuple):
    """A sample to draw. Examples sort with the most extreme first, and of equals the earliest."""

    sort_key: float
    position: int
    image: Tensor
    caption: list[str]


@dataclass
class Tally:
    """One evaluation's findings. A sample's position is its place in `losses`.

    Attributes:
        indices: Each sample's index in its dataset. Used only if it is known for every sample.
        gaps: For each sample that was left out as ignored, the position that it would have had.
        examples: The samples with the largest (True) and the smallest (False) losses, sorted.
        counts: Tables that add up over batches and ranks.
        by_class: For either end, each class's most extreme losses, and their positions.
        error: What went wrong, if collecting failed.
    """

    keep: int
    # Arrays grow in place. A small tensor for each batch would pin the heap between large ones.
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    indices: "array[int]" = field(default_factory=lambda: array("q"))
    gaps: "array[int]" = field(default_factory=lambda: array("q"))
    dtype: torch.dtype = torch.float32
    examples: dict[bool, list[Example]] = field(default_factory=lambda: {True: [], False: []})
    counts: dict[str, Tensor] = field(default_factory=dict)
    by_class: dict[bool, ClassExtremes] = field(default_factory=dict)
    error: str | None = None

    def add(
        self,
        losses: Tensor,
        rows: NDArray[np.int64],
        indices: NDArray[np.int64] | None,
        images: Tensor | None,
        caption: Callable[[int], list[str]],
    ) -> None:
        """Take in some `rows` of a batch."""
        self.dtype = torch.promote_types(self.dtype, losses.dtype)
        values = losses.cpu().double().numpy()[rows]
        start = len(self.losses)
        self.losses.frombytes(values.tobytes())
        if len(rows) < len(losses):
            left_out = np.setdiff1d(np.arange(len(losses)), rows)
            self.gaps.extend((start + np.searchsorted(rows, left_out)).tolist())
        if indices is not None:
            self.indices.frombytes(indices[rows].tobytes())
        if images is None:
            return
        for largest, examples in self.examples.items():
            keys = sort_keys(values, largest)
            for at in np.argsort(keys, kind="stable")[: self.keep].tolist():
                if len(examples) == self.keep and keys[at] >= examples[-1].sort_key:
                    break
                row = int(rows[at])
                image = images[row].detach().to("cpu", copy=True)  # a view would pin its batch
                bisect.insort(examples, Example(float(keys[at]), start + at, image, caption(row)))
                del examples[self.keep :]

    def table(self, name: str, *shape: int) -> Tensor:
        """One of `counts`, which starts as zeros."""
        if name not in self.counts:
            self.counts[name] = torch.zeros(shape, dtype=torch.int64)
        return self.counts[name]

    def add_by_class(self, losses: Tensor) -> None:
        """Take in the losses, `(samples, classes)`, of the batch that `add` will get next."""
        values = losses.cpu().to(torch.promote_types(losses.dtype, torch.float32)).numpy()
        for largest in (True, False):
            if largest not in self.by_class:
                self.by_class[largest] = ClassExtremes(values.shape[1], self.keep, largest)
            self.by_class[largest].add(values, len(self.losses))

    def is_of_same_samples(self, other: "Tally") -> bool:
        """As when each rank evaluates the whole set. Their batch norm statistics may differ."""
        ours, theirs = np.asarray(self.losses), np.asarray(other.losses)
        if other.error or self.indices != other.indices or not 1 < len(ours) == len(theirs):
            return False
        return bool(np.abs(ours - theirs).sum() <= 0.1 * np.abs(ours - ours.mean()).sum())

    def merge(self, other: "Tally") -> None:
        """Append the findings of the next rank."""
        start = len(self.losses)
        self.losses.extend(other.losses)
        self.indices.extend(other.indices)
        self.gaps.extend(start + gap for gap in other.gaps)
        self.dtype = torch.promote_types(self.dtype, other.dtype)
        self.error = self.error or other.error
        for largest, examples in other.examples.items():
            moved = [example._replace(position=start + example.position) for example in examples]
            self.examples[largest] = sorted(self.examples[largest] + moved)[: self.keep]
        for name, table in other.counts.items():
            self.counts[name] = self.counts.get(name, 0) + table
        for largest, extremes in other.by_class.items():
            empty = ClassExtremes(extremes.classes, self.keep, largest)
            self.by_class.setdefault(largest, empty).note(extremes.cells, extremes.losses, start)

    def top(self, k: int | None, largest: bool) -> tuple[Tensor, Tensor]:
        """The most extreme losses, and their samples' indices."""
        losses = np.asarray(self.losses)
        keys = sort_keys(losses, largest)
        bar = math.inf if k is None or k >= len(keys) else np.partition(keys, k - 1)[k - 1]
        positions = np.flatnonzero(keys <= bar)
        positions = positions[np.argsort(keys[positions], kind="stable")[:k]]
        return torch.from_numpy(losses[positions]).to(self.dtype), self.indices_at(positions)

    def indices_at(self, positions: Any) -> Tensor:
        if len(self.indices) == len(self.losses):
            return torch.as_tensor(np.asarray(self.indices)[positions])
        return torch.as_tensor(positions + np.searchsorted(self.gaps, positions, "right"))

    def describe(self, position: int) -> str:
        return f"#{int(self.indices_at(position))}, loss {self.losses[position]:.3g}"
