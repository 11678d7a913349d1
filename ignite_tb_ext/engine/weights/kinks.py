"""Finding where a loss bends at a mean over its batch, as flooding and free bits make it do.

Such a loss passes the experiment while all its parts are on one side of the kink, as they are when
training begins. Later they are not.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from ignite_tb_ext._compat.graph_compat import UnreadableError, saved_in
from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext.engine.weights.terms import edges_of, operation_of, size_of

# Autograd's operations that are linear on either side of a kink.
_BENDS = frozenset({
    "Abs", "Clamp", "ClampMax", "ClampMin", "Fmax", "Fmin", "Hardtanh", "LeakyRelu", "Maximum",
    "Minimum", "Relu", "Sign", "Threshold", "Where",
})  # fmt: skip
_DEPTH = 16
_EPSILON = 1e-4  # a floor up to here only guards against rounding


class Kink(NamedTuple):
    """How many values are bent, and how many have been added up to give those."""

    bent: int
    summed: int


def kinks_in(loss: Tensor) -> list[Kink]:
    """Those near the top of its graph, nearest first."""
    found: list[Kink] = []
    for node in nodes_behind([loss.grad_fn], reach=_DEPTH):
        with suppress(UnreadableError):
            found += _kink_at(node) if operation_of(node) in _BENDS else ()
    return found


def spans_samples(whole: Sequence[Kink], *parts: Sequence[Kink]) -> bool:
    """Whether some kink bends as many values in a batch as in its parts, but of more items."""
    if any(len(part) != len(whole) for part in parts):  # a loop makes one for each sample
        return False
    return any(
        all(0 < other.bent == kink.bent for other in others)
        and any(other != kink for other in others)
        for kink, *others in zip(whole, *parts, strict=True)
    )


def _kink_at(node: Any) -> Iterator[Kink]:
    """A guard has none: one that keeps a mean above zero, below a limit, or within its range."""
    size, operation = size_of((node, 0)), operation_of(node)
    behind = list(nodes_behind([node], lambda other: size_of((other, 0)) == size, reach=_DEPTH))
    floor = saved_in(node, "min") or saved_in(node, "threshold")
    has_floor = operation in ("Maximum", "Fmax") or (floor is not None and floor > _EPSILON)
    is_range = saved_in(node, "min") is not None and saved_in(node, "max") is not None
    is_fallback = operation == "Where" and len([*edges_of(node)]) == 1
    if has_floor or (any(map(_shifts, behind)) and not (is_range or is_fallback)):
        inputs = (size_of(edge) for other in behind for edge in edges_of(other))
        yield Kink(size, sum(count for count in inputs if count != size))


def _shifts(node: Any) -> bool:
    """Whether it subtracts, or adds a constant."""
    operation = operation_of(node)
    return operation in ("Sub", "Rsub") or (operation == "Add" and len([*edges_of(node)]) == 1)
