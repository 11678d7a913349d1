"""What the doctor remembers of early batches: hashes, labels, a few moments, and a small sample.

It stays in memory, and is never saved.
"""

import zlib
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice
from operator import ne
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._torch.batches import Keywords, inputs_and_target
from ignite_tb_ext._torch.nested import tensors_in

_WIDTH = 1024  # values of a sample; of a larger one, evenly spaced values stand for it
_VIEWED = 256  # samples
SAMPLED, _FEATURES, _TARGETS = 768, 256, 16  # rows that are kept, and their columns


@dataclass(eq=False)
class Digest:
    """Batches, reduced on the CPU to a few megabytes at most.

    Attributes:
        batches: How many it has taken.
        hashes: Of each sample's inputs.
        views: For the first samples, a hash of each input that is as large as the largest.
        labels: Each sample's class, in the order of drawing. Empty if the targets are no classes.
        moments: Of each batch of float inputs, their mean and standard deviation.
        features: Some values of the first samples' float inputs.
        targets: Those of their targets.
        is_continuous: Whether two samples could not be equal by chance.
        dimensions: Of the largest input.
        target_values: The first few different classes, or other values, among the targets.
        validation_hashes: The `views` of earlier evaluations, by their labels.
        loss: The function that their whole loss is taken with, and the range of its predictions.
        validation_loss: The evaluator's, if that is one of torch's.
        computed_loss: `loss` of the latest evaluation's outputs, if the evaluator reports none.
        has_raw_outputs: Whether it returns the model's output and the batch's target as they are.
    """

    batches: int = 0
    hashes: list[int] = field(default_factory=list)
    views: list[list[int]] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    moments: list[tuple[float, float]] = field(default_factory=list)
    features: Tensor | None = None
    targets: Tensor | None = None
    is_continuous: bool = False
    dimensions: int = 0
    target_values: list[float] = field(default_factory=list)
    validation_hashes: dict[tuple[int, ...], list[list[int]]] = field(default_factory=dict)
    loss: tuple[Any, tuple[float, float]] | None = None
    validation_loss: Any = None
    computed_loss: float | None = None
    has_raw_outputs: bool = False

    @property
    def may_be_sorted(self) -> bool:
        """Whether hardly any class has come back after another."""
        changes = sum(map(ne, self.labels, self.labels[1:]))
        return bool(self.labels) and changes < 1.5 * len(set(self.labels))

    @cached_property
    def is_ordered(self) -> bool:
        """Whether a sample's target is much like the one before it, as in a series."""
        if self.targets is None:
            return self.may_be_sorted
        near, far = ((self.targets - self.targets.roll(by, 0)).abs().sum() for by in (1, 101))
        return bool(near < far / 2)

    def add(self, batches: list[Any]) -> None:
        pairs = [pair for pair in map(inputs_and_targets, batches) if pair[0]]
        # A buffer that is filled again holds only the last batch.
        pairs = list(
            {(inputs[0].data_ptr(), inputs[0].shape): (inputs, y) for inputs, y in pairs}.values()
        )
        vars(self).pop("is_ordered", None)
        for _, alike in groupby(pairs, _layout):
            self._add_alike(*zip(*alike, strict=True))

    def _add_alike(self, inputs: tuple[list[Tensor], ...], targets: tuple[Any, ...]) -> None:
        size, self.batches = len(inputs[0][0]), self.batches + len(inputs)
        self.dimensions = inputs[0][0].ndim
        parts = [_rows(column) for column in zip(*inputs, strict=True)]
        rows = np.concatenate(parts, 1)
        # Without the zeros at the end, so that padding to another length changes nothing.
        self.hashes += [zlib.crc32(row.tobytes().rstrip(b"\0")) for row in rows]
        largest = [
            part for part, t in zip(parts, inputs[0], strict=True) if t.shape == inputs[0][0].shape
        ]
        samples = islice(zip(*largest, strict=True), _VIEWED - len(self.views))
        self.views += [[zlib.crc32(view.tobytes()) for view in sample] for sample in samples]
        values = None if targets[0] is None else _rows(targets)
        if values is not None:
            self.labels += (classes := _classes(values, targets[0].is_floating_point()))
            known = [*self.target_values, *(classes or (float(values.min()), float(values.max())))]
            self.target_values = list(dict.fromkeys(known))[:4]
        if not inputs[0][0].is_floating_point() and inputs[0][0].dtype != torch.uint8:
            return
        by_batch = np.nan_to_num(parts[0], posinf=0, neginf=0).reshape(len(inputs), -1)
        self.moments += zip(by_batch.mean(1).tolist(), by_batch.std(1).tolist(), strict=True)
        self.is_continuous |= len(np.unique(rows[0])) >= 8 or len(np.unique(by_batch[0])) > 2 * size
        if values is not None and (self.features is None or len(self.features) < SAMPLED):
            self._sample(
                _thinned(by_batch.reshape(len(rows), -1), _FEATURES), _thinned(values, _TARGETS)
            )

    def _sample(self, features: Any, targets: Any) -> None:
        new = torch.tensor(features), torch.tensor(targets)
        if self.features is None or self.targets is None:
            self.features, self.targets = (rows[:SAMPLED] for rows in new)
        elif (self.features.shape[1], self.targets.shape[1]) == (new[0].shape[1], new[1].shape[1]):
            self.features = torch.cat([self.features, new[0]])[:SAMPLED]
            self.targets = torch.cat([self.targets, new[1]])[:SAMPLED]


def inputs_and_targets(batch: Any) -> tuple[list[Tensor], Tensor | None]:
    """The tensors that have a row for each sample, the largest first; and the target, if it has."""
    inputs, target = inputs_and_target(batch)
    inputs = inputs.without_target() if isinstance(inputs, Keywords) else inputs
    dense = sorted(filter(_has_rows, tensors_in(inputs)), key=lambda tensor: -tensor.numel())
    dense = [tensor for tensor in dense if len(tensor) == len(dense[0])]
    is_one = dense and _has_rows(target) and len(target) == len(dense[0])
    return dense, target if is_one else None


def _has_rows(value: Any) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    return bool(value.ndim and value.numel()) and not value.is_complex()


def _layout(pair: tuple[list[Tensor], Tensor | None]) -> list[Any]:
    return [t if t is None else (t.shape, t.dtype, t.device) for t in (*pair[0], pair[1])]


def _rows(alike: Any) -> Any:
    """The samples of batches of one shape, as rows of float32."""
    is_wide = alike[0][0].numel() > _WIDTH
    rows = [_thinned(tensor.detach().flatten(1), _WIDTH) for tensor in alike] if is_wide else alike
    joined = torch.cat(list(rows)).detach().cpu()
    return joined.float().reshape(len(joined), -1).numpy()


def _thinned(rows: Any, width: int) -> Any:
    """An odd step does not fall in with a width that is a power of two."""
    return rows if rows.shape[1] <= width else rows[:, :: rows.shape[1] // width + 1 | 1]


def _classes(targets: Any, is_float: bool) -> list[int]:
    """The classes in class indices, in a column of zeros and ones, or in one-hot rows."""
    is_binary = bool(np.isin(targets, (0, 1)).all())
    if targets.shape[1] == 1 and (is_binary or not is_float):
        return targets[:, 0].astype(int).tolist()  # type: ignore[no-any-return]
    is_one_hot = is_binary and bool((targets.sum(1) == 1).all())
    return targets.argmax(1).tolist() if is_one_hot else []
