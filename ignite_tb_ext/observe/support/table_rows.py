"""Choosing samples as batches pass, and taking them out of their batches."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from ignite_tb_ext._distributed.groups import Group, rank
from ignite_tb_ext._torch.devices import download
from ignite_tb_ext._torch.nested import (
    Keys,
    map_leaves,
    parts_of,
)
from ignite_tb_ext._torch.samples import is_list_of_samples
from ignite_tb_ext.functional.values import Array


class Choice:
    """The `n` indices whose hashes are lowest, or else the given `indices`.

    That is a uniform sample. It needs no length and no RNG, and does not depend on how
    the data is cut into batches or shared among ranks.
    """

    def __init__(self, n: int, seed: int, indices: Sequence[int] | None) -> None:
        self._n = n
        self._salt = _mixed(np.array([seed % 2**64], np.uint64))
        self._indices = indices

    def among(self, candidates: Sequence[int]) -> list[int]:
        """The chosen ones, in the order in which to show them."""
        if self._indices is not None:
            offered = set(candidates)
            return [index for index in self._indices if index in offered]
        distinct = np.unique(np.array(candidates, np.int64))
        hashes = _mixed(distinct.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self._salt)
        return sorted(distinct[np.argsort(hashes)[: self._n]].tolist())

    def from_all_ranks(self, samples: Mapping[int, Any], ranks: Group) -> dict[int, Any]:
        """The chosen samples of all ranks on rank 0; elsewhere none. Every rank calls this."""
        chosen = self.among([index for offer in ranks.gathered(list(samples)) for index in offer])
        found = {index: samples[index] for index in chosen if index in samples}
        if ranks.size > 1:
            parts = ranks.gathered(download(found)())
            found = {index: sample for part in parts for index, sample in part.items()}
        return {index: found[index] for index in chosen if index in found and rank() == 0}


class Unbatcher:
    """Copies one sample out of any nesting of tensors, arrays, lists and DataFrames."""

    def __init__(self) -> None:
        self._lists_of_parts: dict[tuple[Any, ...], bool] = {}

    def take(self, batch: Any, at: int, size: int, place: tuple[Any, ...]) -> Any:
        """Sample `at` of `size`, sharing the batch's memory. Several parts give a tuple."""
        if isinstance(batch, PackedSequence):
            return unpack_sequence(batch)[at]
        is_list = isinstance(batch, tuple | list)
        if (parts := parts_of(batch)) and (not is_list or self._holds_parts(batch, size, place)):
            taken = {key: self.take(part, at, size, (*place, key)) for key, part in parts.items()}
            return tuple(taken.values()) if is_list else taken
        if _length(batch) is None:
            return batch  # what all samples share, such as None
        if len(batch) != size:
            shape = list(getattr(batch, "shape", [len(batch)]))
            raise ValueError(
                f"The {place[0]} has shape {shape}, but the batch has {size} samples. Put samples "
                "on the first dimension, with batch_transform= or output_transform="
            )
        if hasattr(batch, "iloc"):  # through a frame, whose columns keep their own types
            return batch.iloc[[at]].to_dict("records")[0] if batch.ndim == 2 else batch.iloc[at]
        return batch[at]

    def _holds_parts(self, batch: Sequence[Any], size: int, place: tuple[Any, ...]) -> bool:
        """Collating gives lists both of parts, `[ids, mask]`, and of samples, `["a", "b"]`."""
        if len(batch) != size:
            holds_parts = any(_length(item) is not None for item in batch)
        elif not all(isinstance(item, Mapping) or _length(item) == size for item in batch):
            holds_parts = False
        else:  # it could be either, but an earlier batch of another size may have told
            are_samples = isinstance(batch[0], Mapping) or is_list_of_samples(batch, size)
            return self._lists_of_parts.get(place, not are_samples)
        self._lists_of_parts[place] = holds_parts
        return holds_parts


def copied(sample: Any) -> Any:
    """A sample that neither changes with its batch nor keeps it alive. Arrays become tensors."""

    def copy(leaf: Any, _: Keys) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            return torch.from_numpy(leaf.copy())
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.tolist()
        return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf

    return map_leaves(sample, copy, plain=True)


def _length(value: Any) -> int | None:
    is_one = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return len(value) if isinstance(value, Sized) and not is_one else None


def _mixed(values: Array) -> Array:
    """SplitMix64's finaliser: one to one, so that no two indices tie."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    mixed: Array = values ^ (values >> np.uint64(31))
    return mixed
