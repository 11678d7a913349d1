"""The samples in a batch: counting them, and cutting a batch along them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._torch.nested import Keys, is_packed, leaves, map_leaves, parts_of, tensors_in


def batch_size(batch: Any) -> int | None:
    """How many samples the first tensor or list of samples in `batch` has. None if it has neither.

    A list may hold one item for each sample, as a detector's images do, or the parts of all
    samples, as `[ids, mask]` does. The rest of the batch decides which.
    """
    # First the usual case, which `Throughput` meets on every iteration.
    first = batch[0] if type(batch) in (tuple, list) and batch else None
    if type(first) is Tensor and (sizes := first.shape):
        return sizes[0]
    parts = batch if type(batch) in (tuple, list) else [batch]
    readings = [reading for part in parts for reading in _readings(part)]
    if not readings:  # such as a list of texts
        return next((len(part) for part in parts if type(part) in (tuple, list) and part), None)
    return max(readings[0], key=lambda size: sum(size in reading for reading in readings))


def samples_seen(batch: Any) -> int:
    """The `batch_size`, also of a batch that cannot be cut: of graphs, or a dict of texts."""
    size = batch_size(batch) or getattr(batch, "num_graphs", None)
    return size or batch_size(list((parts_of(batch) or {}).values())) or 1


def is_list_of_samples(value: Any, size: int | None = None) -> bool:
    """Whether `value` has one item for each sample; of a batch of this `size`, if that is known."""
    if type(value) not in (tuple, list) or size not in (None, len(value)):
        return False
    if _are_columns(value):
        return False
    lengths = set(_lengths(value))
    if size is not None and lengths != {size}:
        return True
    if all(isinstance(item, Mapping) for item in value):
        return len(lengths) > 1 or all("boxes" in item for item in value)
    if all(isinstance(item, Tensor) for item in value):
        are_images = all(x.ndim == 3 and len(x) in (1, 3) and x.is_floating_point() for x in value)
        return are_images or (len(lengths) > 1 and len({x.shape[1:] for x in value}) == 1)
    return False


def cut_batch(batch: tuple[Any, ...], size: int, start: int, stop: int) -> tuple[Any, ...]:
    """The samples from `start` to `stop` of a batch of `size`.

    What has no length is shared by all.
    """

    def is_cut(value: Any) -> bool:
        return is_packed(value) or hasattr(value, "shape") or is_list_of_samples(value, size)

    def cut(leaf: Any, keys: Keys) -> Any:
        if is_packed(leaf):
            raise ValueError("A PackedSequence cannot be cut into samples. Pack it in the model.")
        if not is_cut(leaf) or getattr(leaf, "ndim", 1) == 0:
            return leaf
        if len(leaf) != size:
            name = f" {keys[-1]!r}" if keys and isinstance(keys[-1], str) else ""
            raise ValueError(
                f"A batch of {size} samples cannot be cut, since its tensor{name} has shape "
                f"{list(leaf.shape)}. Put the samples on the first dimension of each tensor."
            )
        return leaf[start:stop]

    def is_spread(part: Any) -> bool:
        """Whether it is three inputs of three samples, which look like three RGB images.

        Those would differ in width, or have a list of targets.
        """
        if type(part) is not tuple or len({x.shape[-1:] for x in tensors_in(part)}) > 1:
            return False
        has_lists = any(is_list_of_samples(other, size) for other in batch if other is not part)
        return not has_lists and set(_lengths(part)) == {size}

    return tuple(
        cut_batch(part, size, start, stop) if is_spread(part) else map_leaves(part, cut, is_cut)
        for part in batch
    )


def joined_batches(batches: Sequence[Any], edges: Sequence[int]) -> Any:
    """The reverse of `cut_batch`. Of what has no samples, such as a scalar, the last is kept."""

    def columns(batch: Any, size: int) -> list[Any]:
        return [leaf for _, leaf in leaves(batch, lambda value: is_list_of_samples(value, size))]

    def joined(column: Sequence[Any]) -> Any:
        if type(column[0]) in (tuple, list):
            return [sample for part in column for sample in part]
        return torch.cat(column) if getattr(column[0], "ndim", 0) else column[-1]  # type: ignore[arg-type]

    sizes = [stop - start for start, stop in pairwise(edges)]
    waiting = map(joined, zip(*map(columns, batches, sizes), strict=True))
    return map_leaves(
        batches[0], lambda *_: next(waiting), lambda v: is_list_of_samples(v, sizes[0])
    )


def _are_columns(value: Sequence[Any]) -> bool:
    """Whether they are unlike, and each as long as their number, as two images and boxes are."""
    kinds = set()
    for item in value:
        is_list = type(item) in (tuple, list)
        if ((len(item),) if is_list else getattr(item, "shape", ())[:1]) != (len(value),):
            return False
        kinds.add(type(item[0]) if is_list else None)
    return len(kinds) > 1


def _readings(value: Any) -> Iterator[Sequence[int]]:
    """The numbers of samples that each tensor and list in `value` may have, best first."""
    if is_packed(value) or hasattr(value, "shape"):
        yield from ([length] for length in _lengths(value))
    elif type(value) in (tuple, list):
        as_parts = [size for item in value for reading in _readings(item) for size in reading][:1]
        if as_parts or (value and is_list_of_samples(value)):
            as_samples = [len(value)]
            yield as_samples + as_parts if is_list_of_samples(value) else as_parts + as_samples
    else:
        for part in (parts_of(value) or {}).values():
            yield from _readings(part)


def _lengths(value: Any) -> Iterator[int]:
    for _, leaf in leaves(value, lambda part: is_packed(part) or hasattr(part, "shape")):
        if is_packed(leaf):
            yield int(leaf.batch_sizes[0])
        elif len(getattr(leaf, "shape", None) or ()):
            yield int(leaf.shape[0])
