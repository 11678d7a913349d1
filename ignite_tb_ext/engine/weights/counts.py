"""The ways to count a batch's items, and which of them apply to a loss's terms."""

import math
import numbers
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_tb_ext._compat.kernels_compat import assert_without_waiting
from ignite_tb_ext._torch.devices import Weight, widest_float
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.nested import leaves

IGNORED = -100  # torch's default `ignore_index`


class Count(NamedTuple):
    """A way to count the items that a loss is a mean over.

    Attributes:
        kind: From the graph, a term's `"divisors"`; its `"scale"`, which is those over its
            factors; or the `"items"` that it adds up, and that its mask lets through. `"clamped"`
            is its divisors, which count for nothing where another term has no items. From a tensor
            of the batch, its `"unpadded"` or its `"finite"` values, or their `"total"`. Or one of
            the three constants below.
        of: The term's name, or the tensor's.
        value: How many divisors the term has, or the padding.
        shift: 1 to leave out each sample's first position, and -1 for its last. A `"clamped"`
            count with 1 counts for nothing where no target is above zero.
    """

    kind: str
    of: str = ""
    value: float = 0
    shift: int = 0

    @property
    def is_from_graph(self) -> bool:
        return self.kind in ("divisors", "scale", "items", "clamped")


SUM = Count("sum")  # the batches are added up
SAMPLES = Count("samples")
EQUAL = Count("equal")  # the batches' mean


class Weighting(NamedTuple):
    """How a loss's batches are combined.

    Attributes:
        main: That of the loss, and of all that is not named below.
        terms: By name or by family, the terms in the graph that have another.
        values: By name, the charted terms and metrics that have another.
        is_masked: Whether `main` has been seen to count what its term's mask lets through. Then a
            batch with an empty mask counts for nothing, even if its divisor is clamped to 1.
    """

    main: Count
    terms: Mapping[str, Count] = MappingProxyType({})
    values: Mapping[str, Count] = MappingProxyType({})
    is_masked: bool = False

    @property
    def counts(self) -> list[Count]:
        """One for each group of terms that takes a backward pass of its own."""
        return [self.main, *dict.fromkeys(self.terms.values())]

    def fills_alike(self, other: "Weighting | None") -> bool:
        """Whether passes under both may share a window. Its buffers go by the counts' order."""
        return other is not None and other[:2] == self[:2] and other.counts == self.counts

    def as_state(self) -> list[Any]:
        others = ({name: list(count) for name, count in part.items()} for part in self[1:3])
        return [list(self.main), *others, self.is_masked]

    @classmethod
    def from_state(cls, state: list[Any]) -> "Weighting":
        terms, values = ({name: Count(*c) for name, c in part.items()} for part in state[1:3])
        return cls(Count(*state[0]), terms, values, any(state[3:]))  # older states lack the last


def tensors_by_name(batch: Any) -> dict[str, Tensor]:
    """The tensors that a count may be taken from."""
    found = ((keys, leaf) for keys, leaf in leaves(batch) if isinstance(leaf, Tensor))
    return {
        "/".join(map(str, keys)): local_part(tensor)
        for keys, tensor in found
        if tensor.ndim and tensor.layout == torch.strided and not tensor.is_nested
        if not (tensor.requires_grad or tensor.is_complex())
    }


def counts_in(name: str, tensor: Tensor) -> Iterator[Count]:
    """The counts that a tensor suggests, the likeliest first. This reads from the device."""
    if not tensor.numel():
        return
    is_float = tensor.is_floating_point()
    ends = tensor.reshape(len(tensor), -1)[:, [-1, 0]].mode(0).values.tolist()
    extremes = [tensor.min().item(), tensor.max().item()]
    for padding in dict.fromkeys([IGNORED, 0, *ends, *extremes]):
        if padding in (IGNORED, 0) or (tensor == padding).sum() > is_float:
            for shift in (0, 1, -1) if tensor.ndim > 1 and not is_float else (0,):
                yield Count("unpadded", name, padding, shift)
    if is_float:
        yield Count("finite", name)
    if not extremes[0] < 0:
        yield Count("total", name)


def count_by_sample(count: Count, tensor: Tensor) -> Tensor:
    if count.shift and tensor.ndim > 1:
        tensor = tensor[:, 1:] if count.shift > 0 else tensor[:, :-1]
    if count.kind == "unpadded":  # an unsigned type would wrap the padding around
        tensor = (tensor if tensor.is_signed() else tensor.int()) != count.value
    elif count.kind == "finite":
        tensor = tensor.isfinite()
    return tensor.unsqueeze(1).flatten(1).sum(1, dtype=widest_float(tensor.device)).abs_()


def checked_weight(weight: Any) -> Weight:
    """A weight from the user, as a number or a detached scalar tensor."""
    advice = "Pass the number of items that the loss is a mean over."
    if isinstance(weight, Tensor) and weight.numel() == 1:
        count = weight.detach().reshape(()).clone()  # a CUDA graph would overwrite its output
        fine = (count >= 0) & count.isfinite() if count.is_floating_point() else count >= 0
        assert_without_waiting(fine, f"weight must be finite and not negative. {advice}")
        return count
    if not isinstance(weight, numbers.Real):
        got = f"shape {list(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
        raise TypeError(f"weight must be a single number, got {got}. {advice}")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight must be finite and not negative, got {weight}. {advice}")
    return weight if isinstance(weight, int) else float(weight)


def larger(first: Weight, second: Weight) -> Weight:
    if isinstance(first, Tensor):
        return first.clamp(min=second)
    return second.clamp(min=first) if isinstance(second, Tensor) else max(first, second)
