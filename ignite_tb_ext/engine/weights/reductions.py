"""The top of a loss's autograd graph: the sums and means that the loss is a combination of."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ignite_tb_ext._compat.graph_compat import UnreadableError, output_shape, saved_in
from ignite_tb_ext._torch.loss_functions import counted_classes

Edge = tuple[Any, int]  # a node, and which of its outputs

# Operations that are linear in what they are given, and count nothing.
_LINEAR = frozenset({
    "Add", "Alias", "Clamp", "ClampMax", "ClampMin", "Clone", "Expand", "MaskedFill", "NanToNum",
    "Neg", "ReshapeAlias", "Rsub", "Squeeze", "Sub", "ToCopy", "UnsafeView", "Unsqueeze", "View",
    "Where",
})  # fmt: skip
_PICKS = frozenset({"Index", "Select", "Slice"})
# DDP, module hooks and tensor parallelism pass each tensor through these.
_IDENTITIES = frozenset({"_DDPSink", "BackwardHookFunction", "_ToTorchTensor", "Redistribute"})
_MEAN, _SUM = 1, 2  # torch's codes for a loss's `reduction`


class Divisor(NamedTuple):
    """Something that a term is divided by, and the node that does it.

    A function stands for a tensor that is yet to be computed.
    """

    node: Any
    value: float | Tensor | Callable[[], Tensor]

    @property
    def is_number(self) -> bool:
        return isinstance(self.value, int | float)


Above = tuple[Divisor, ...]


@dataclass(eq=False)
class LossTerm:
    """One term of a loss.

    Attributes:
        node: The one that reduces it to a scalar.
        above: What that scalar is divided by, from the top down.
        own: What the reduction itself divides by. A sum has nothing.
        factors: The Python numbers that it is multiplied by.
        stacked: If it reduces a stack, how many rows the first part has, and what it divides by.
        is_hidden: Whether the graph does not show how it was reduced, as under `torch.compile`.
        is_summed: Whether its first dimension is summed, so that a number above may be a count.
        is_scaled: Whether a factor or a divisor may have made a mean of that sum.
        safe_when_zero: Whether it gives zero gradients, and not NaN, with nothing to count.
    """

    node: Any
    above: Above
    own: list[Divisor] = field(default_factory=list)
    factors: list[float] = field(default_factory=list)
    stacked: tuple[int, Divisor] | None = None
    is_hidden: bool = False
    is_summed: bool = False
    is_scaled: bool = False
    safe_when_zero: bool = False


def reductions_in(loss: Tensor) -> list[LossTerm]:
    """The loss's terms from left to right. Call it before the backward pass. No tensor work."""
    found, unknown, seen = [], [], set()
    waiting: list[tuple[Edge, Above, Any]] = [((loss.grad_fn, loss.output_nr), (), ())]
    while waiting:
        edge, above, scalings = waiting.pop()
        node = edge[0]
        if node is None or edge in seen:
            continue
        seen.add(edge)
        try:
            if (step := _look_through(edge, above)) is not None:
                if operation_of(node) in ("Mul", "Div", "Mean", "Sum"):
                    scalings = (*scalings, node)
                waiting += [(earlier, step[1], scalings) for earlier in reversed(step[0])]
            elif (reduction := _as_reduction(node, above)) is not None:
                reduction.is_scaled |= bool(scalings)
                factors = (_constant_factor(x) for x in scalings if operation_of(x) == "Mul")
                reduction.factors = [factor for factor in factors if isinstance(factor, float)]
                found.append(reduction)
            else:
                unknown.append(LossTerm(node, above, is_hidden=True))
        except UnreadableError:
            found.append(LossTerm(node, above, is_hidden=True))
    return found or unknown


def operation_of(node: Any) -> str:
    """A node's operation, such as `"Mean"`, for `MeanBackward0` and `MeanBackward1`."""
    return _operation(type(node).__name__)


def input_shape(node: Any) -> tuple[int, ...]:
    """The shape of the node's first input which has a gradient."""
    return output_shape(*next(_edges(node)))


@lru_cache(maxsize=256)
def _operation(name: str) -> str:
    return name.rstrip("0123456789").removesuffix("Backward")


def _edges(node: Any) -> Iterator[Edge]:
    return (edge for edge in node.next_functions if edge[0] is not None)


def _look_through(edge: Edge, above: Above) -> tuple[list[Edge], Above] | None:
    """The scalars that this one combines, and what they are divided by; else None."""
    node, operation = edge[0], operation_of(edge[0])
    edges = list(node.next_functions)
    if operation in _LINEAR or (operation in _PICKS and math.prod(input_shape(node)) == 1):
        return edges, above
    if operation in _IDENTITIES:
        return edges[edge[1] : edge[1] + 1], above
    if operation == "Mul":
        is_void = isinstance(factor := _constant_factor(node), int | float) and factor == 0
        return [] if is_void else edges, (*above, *_reciprocal(node, factor))
    if operation == "Div":
        # A divisor that has a gradient, as soft Dice's, is no count.
        return edges[:1], (*above, *_scalar_divisor(node)) if _has_constant(node) else ()
    if operation in ("Sum", "Mean"):
        if not (shape := input_shape(node)):  # `loss.mean()`, as is written for `DataParallel`
            return edges, above
        joined, count = _beneath_constants(edges[0][0]), math.prod(shape)
        if operation_of(joined) in ("Stack", "Cat") and len(joined.next_functions) == count:
            own = [Divisor(node, count)] if operation == "Mean" else []
            return list(joined.next_functions), (*above, *own)
        if count == 1 and not output_shape(joined):  # `loss.unsqueeze(0).mean()`
            return edges, above
    return None


def _beneath_constants(node: Any) -> Any:
    """The first node below that does more than reshape one tensor, or apply a constant to it."""
    while len(edges := list(_edges(node))) == 1 and operation_of(node) in (*_LINEAR, "Mul", "Div"):
        node = edges[0][0]
    return node


def _as_reduction(node: Any, above: Above) -> LossTerm | None:
    if isinstance(node, BackwardCFunction):
        raise UnreadableError
    operation = operation_of(node)
    kind = {"Mean": _MEAN, "Sum": _SUM, "Nansum": _SUM}.get(operation) or saved_in(
        node, "reduction"
    )
    if kind not in (_MEAN, _SUM):  # such as a dot product: what it is divided by may still tell
        is_counted = any(not divisor.is_number for divisor in above)
        return LossTerm(node, above, is_summed=True) if is_counted else None
    reduction = LossTerm(node, above, is_summed=kind == _SUM)
    if kind == _MEAN and operation in ("NllLoss", "NllLoss2D"):
        # Not its `total_weight`, which has the logits' type: in bf16, 1,001 is 1,000.
        target, weights, ignored = (saved_in(node, n) for n in ("target", "weight", "ignore_index"))
        reduction.own.append(Divisor(node, partial(_class_total, target, weights, ignored)))
        reduction.safe_when_zero = weights is None
    elif kind == _MEAN:
        shape = input_shape(node)
        by_rows = operation in ("MultiMarginLoss", "MultilabelMarginLoss")
        reduction.own.append(Divisor(node, math.prod(shape[:-1] if by_rows else shape)))
    if operation in ("Mean", "Sum"):
        try:
            _add_earlier_divisors(reduction)
        except UnreadableError:
            reduction.is_scaled = True
    return reduction


def _add_earlier_divisors(reduction: LossTerm) -> None:
    """The batch may have been averaged over earlier: `x.mean(0).sum()`, `(x / count).sum()`."""
    pending: list[Divisor] = []
    node, is_stacked = next(_edges(reduction.node))[0], False
    while (operation := operation_of(node)) in (
        *_LINEAR,
        *_PICKS,
        "Mul",
        "Div",
        "Sum",
        "Mean",
        "Stack",
    ):
        reduction.is_scaled |= operation in ("Mul", "Div", "Mean")
        is_stacked |= operation == "Stack"
        if operation in ("Mul", "Div") and not _has_constant(node):
            break
        if operation == "Div" and not is_stacked:
            pending += _scalar_divisor(node, most_dimensions=0)  # not a batch of one's own
        elif operation in ("Sum", "Mean"):
            if not (dimensions := saved_in(node, "dim")):  # a scalar that is broadcast
                break
            shape = input_shape(node)
            if 0 in dimensions or -len(shape) in dimensions:
                items = Divisor(node, math.prod(shape[dimension] for dimension in dimensions))
                if is_stacked:
                    reduction.stacked = (shape[0], items) if operation == "Mean" else None
                else:
                    reduction.own += [items] if operation == "Mean" else pending
                    reduction.is_summed = operation == "Sum" and not pending
                return
        node = next(_edges(node))[0]
    if reduction.is_summed:  # a lone number is more likely a constant, as in `(e**2 / 2).sum()`
        pending = [divisor for divisor in pending if reduction.above or not divisor.is_number]
        reduction.above = (*reduction.above, *pending)


def _has_constant(node: Any) -> bool:
    """Whether a product has a factor without a gradient, or a quotient such a divisor."""
    edges = node.next_functions
    candidates = edges[1:] if operation_of(node) == "Div" else edges
    return len(edges) == 1 or any(earlier is None for earlier, _ in candidates)


def _scalar_divisor(node: Any, most_dimensions: int = 1) -> list[Divisor]:
    value = saved_in(node, "other")
    if isinstance(value, Tensor):
        is_scalar = value.numel() == 1 and value.ndim <= most_dimensions
        return [Divisor(node, value.detach().reshape(()))] if is_scalar else []
    return [Divisor(node, abs(value))]


def _constant_factor(node: Any) -> Any:
    """The factor of a product that has no gradient. None if both have one."""
    if not _has_constant(node):
        return None
    return saved_in(node, "self" if node.next_functions[0][0] is None else "other")


def _reciprocal(node: Any, factor: Any) -> list[Divisor]:
    """`x.sum() * (1 / mask.sum())` divides too. Any other factor is a coefficient."""
    if not isinstance(factor, Tensor) or operation_of(next(_edges(node))[0]) != "Sum":
        return []
    return [Divisor(node, lambda: factor.detach().reshape(()).reciprocal().nan_to_num(posinf=0))]


def _class_total(target: Any, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    return counted_classes(target, class_weights, ignore_index).sum()
