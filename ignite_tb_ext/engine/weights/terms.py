"""The top of a loss's autograd graph: the terms that it adds up, and what each is divided by.

What is read here is a proposal, which an experiment checks. See `check.py`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from ignite_tb_ext._compat.graph_compat import UnreadableError, output_shape, saved_in
from ignite_tb_ext._torch.loss_functions import counted_classes
from ignite_tb_ext._torch.nested import tensors_in

Edge = tuple[Any, int]  # a node, and which of its outputs
Number = float | Tensor | Callable[[], Tensor]  # a function gives a tensor that is yet to be made

# Operations that are linear in what they are given, and count nothing.
_LINEAR = frozenset({
    "Add", "Alias", "Clamp", "ClampMax", "ClampMin", "Clone", "Expand", "Index", "MaskedFill",
    "NanToNum", "Neg", "ReshapeAlias", "Rsub", "Select", "Slice", "Squeeze", "Sub", "ToCopy",
    "UnsafeView", "Unsqueeze", "View", "Where",
})  # fmt: skip
# DDP, module hooks and tensor parallelism pass each tensor through these.
_IDENTITIES = frozenset({"_DDPSink", "BackwardHookFunction", "_ToTorchTensor", "Redistribute"})
_DEPTH = 16  # operations between a model's output and its loss
MEAN_REDUCTION, _SUM_REDUCTION = 1, 2  # torch's codes for a loss's `reduction`


class Term(NamedTuple):
    """One of the scalars that a loss is a linear combination of.

    Attributes:
        edge: Where it is in the graph.
        entries: The nodes that add it into the loss, each with the place of that input.
        divisors: What its items are divided by on their way into the loss.
        factors: The scalars that they are multiplied by.
        mask: The constant that its items were last multiplied by, one for each.
        items: How many of them it adds up, mask aside, if it is a sum. Its divisor may be clamped.
        vector: The divisor that has a value for each sample, or for each task, if there is one.
        family: Names it and the like terms under the same factor, as a loop makes them.
        shared: How many of the divisors, the first, come after its reduction to a scalar.
        chooses: Whether it is of the samples that a mask picks from a column or an output.
        is_task: Whether it is named after its column or output, and so is no sample's in a loop.
        is_visible: Whether the graph shows how it was reduced. Under `torch.compile` it does not.
        safe_when_zero: Whether it gives zero gradients, and not NaN, with nothing to count.
    """

    edge: Edge
    divisors: tuple[Number, ...] = ()
    factors: tuple[Number, ...] = ()
    mask: Tensor | None = None
    items: Number | None = None
    vector: Tensor | None = None
    family: str = ""
    shared: int = 0
    chooses: bool = False
    is_task: bool = False
    is_visible: bool = False
    safe_when_zero: bool = False
    entries: tuple[Edge, ...] = ()

    @property
    def is_plain_sum(self) -> bool:
        return self.is_visible and not (self.divisors or self.factors)

    def divided_by(self, *divisors: Number) -> "Term":
        return self._replace(divisors=(*self.divisors, *divisors))


def terms_in(losses: Mapping[str, Tensor], outputs: Any = None) -> dict[str, Term]:
    """The terms of these scalars, from left to right. Call it before the backward pass.

    A scalar's first term has the scalar's name, and the others are numbered. But a batch may lack
    a task's term, so in a lone scalar, one that is taken from a column of the model's `outputs`,
    or from one of several, is named after that. This does no tensor work.
    """
    heads = {(t.grad_fn, t.output_nr): at for at, t in enumerate(tensors_in(outputs)) if t.grad_fn}
    found: dict[str, Term] = {}
    seen: set[Edge] = set()
    for name, loss in losses.items():
        waiting, families, scalings = [Term((loss.grad_fn, loss.output_nr))], Counter[str](), 0
        while waiting:
            term = above = waiting.pop()
            if term.edge[0] is None or term.edge in seen:
                for key in [key for key, other in found.items() if other.edge == term.edge]:
                    entries = (
                        found[key].entries and term.entries and found[key].entries + term.entries
                    )
                    found[key] = found[key]._replace(entries=entries)
                continue
            seen.add(term.edge)
            with suppress(UnreadableError):
                if (summands := _summands(term)) is not None:
                    if not term.family and any(s.divisors or s.factors for s in summands):
                        scalings += 1
                        summands = [s._replace(family=str(scalings)) for s in summands]
                    waiting += reversed(summands)
                    continue
                term = _reduced(term, term.edge)
            family = f"{name}/{term.family}/{operation_of(term.edge[0])}"
            origin, chooses = _origin(term.edge, heads) if term.is_visible else ("", False)
            origin = origin if name == "loss" else ""
            first, kind = (name + origin, name + origin) if origin else (name, family)
            families[kind] += 1
            term = term._replace(family=family, shared=len(above.divisors))
            term = term._replace(chooses=chooses, is_task=bool(origin))
            found[f"{kind}/{families[kind]}" if first in found else first] = term
    return found


def _origin(edge: Edge, heads: Mapping[Edge, int]) -> tuple[str, bool]:
    """The column and the output that a term of some samples is taken from, and its `chooses`."""
    steps, operations = "", set()
    for _ in range(_DEPTH):
        if edge in heads:
            steps += f"@{heads[edge]}" * (len(heads) > 1)
            break
        operations.add(operation := operation_of(node := edge[0]))
        if operation == "Select" and saved_in(node, "dim"):
            steps += f"[{saved_in(node, 'index')}]"
        if len(edges := list(edges_of(node))) != 1:
            break
        edge = edges[0]
    chooses = bool(steps and operations & {"Index", "MaskedSelect"})
    return steps if chooses or "NllLoss" in operations else "", chooses


def operation_of(node: Any) -> str:
    """A node's operation, such as `"Mean"`, for `MeanBackward0` and `MeanBackward1`."""
    return _operation(type(node).__name__)


@lru_cache(maxsize=256)
def _operation(name: str) -> str:
    return name.rstrip("0123456789").removesuffix("Backward")


def edges_of(node: Any) -> Iterator[Edge]:
    return (edge for edge in node.next_functions if edge[0] is not None)


def size_of(edge: Edge) -> int:
    return math.prod(output_shape(*edge))


def _summands(term: Term) -> list[Term] | None:
    """The scalars that this one is a linear combination of; else None."""
    node, index = term.edge
    operation, edges = operation_of(node), list(edges_of(node))
    if operation in _IDENTITIES:
        return [term._replace(edge=node.next_functions[index], entries=((node, index),))]
    if operation in ("Mul", "Div") and _has_constant(node):
        term = _scaled(term, node)
        if any(isinstance(factor, int | float) and not factor for factor in term.factors):
            return []
    elif operation in ("Sum", "Mean"):
        size, joined = size_of(edges[0]), edges[0][0]
        while operation_of(joined) in (*_LINEAR, "Mul", "Div") and len([*edges_of(joined)]) == 1:
            if not output_shape(joined):
                break
            joined = next(edges_of(joined))[0]
        if operation_of(joined) in ("Stack", "Cat") and len(joined.next_functions) == size:
            term, node = term.divided_by(size) if operation == "Mean" else term, joined
        elif size > 1 or output_shape(joined):  # else `loss.mean()`, as for `DataParallel`
            return None
    elif operation not in _LINEAR:
        return None
    inputs = {at: edge for at, edge in enumerate(node.next_functions) if edge[0] is not None}
    if not inputs or any(size_of(edge) != 1 for edge in inputs.values()):
        return None
    return [term._replace(edge=edge, entries=((node, at),)) for at, edge in inputs.items()]


def _reduced(term: Term, edge: Edge) -> Term:
    """The term with what it is divided by from `edge` down, as far as all is linear."""
    columns: list[tuple[int, int]] = []  # as they were selected, the last first
    while True:
        node = edge[0]
        operation, edges = operation_of(node), list(edges_of(node))
        if operation in ("Sum", "Mean", "Nansum"):
            if operation == "Mean":
                term = term.divided_by(size_of(edges[0]) // max(size_of(edge), 1))
            elif not term.is_visible:
                term = term._replace(items=size_of(edges[0]))
            term = term._replace(is_visible=True)
        elif operation in ("Mul", "Div") and _has_constant(node):
            try:
                term = _scaled(term, node, columns)
            except UnreadableError:  # as a mask is in an evaluation; it may hold a divisor
                term = term._replace(factors=(*term.factors, 1))
        elif operation == "Mul" and not term.is_visible:  # a learned coefficient
            sides = (_reduced(term, side) for side in edges)
            return max(sides, key=lambda side: (len(side.divisors), side.is_visible))
        elif (reduction := saved_in(node, "reduction")) in (MEAN_REDUCTION, _SUM_REDUCTION):
            term = term._replace(is_visible=True)
            if reduction == _SUM_REDUCTION:
                with suppress(UnreadableError):
                    term = term._replace(items=_items_of_loss(node)[0])
                return term
            items, is_safe = _items_of_loss(node)
            is_safe &= all(isinstance(x, int | float) for x in term.divisors)
            return term.divided_by(items)._replace(safe_when_zero=is_safe)
        elif operation not in _LINEAR or (term.is_visible and len(edges) > 1):
            return term
        elif operation == "Select":
            columns.append((saved_in(node, "dim"), saved_in(node, "index")))
        edge = edges[0]


def _items_of_loss(node: Any) -> tuple[Number, bool]:
    """The denominator of one of torch's losses, and whether it may be zero without harm."""
    operation, shape = operation_of(node), output_shape(*next(edges_of(node)))
    if not operation.startswith("NllLoss"):
        by_rows = operation in ("MultiMarginLoss", "MultilabelMarginLoss")
        return math.prod(shape[:-1] if by_rows else shape), False
    # Not its `total_weight`, which has the logits' type: in bf16, 1,001 is 1,000.
    target, weights, ignored = (saved_in(node, n) for n in ("target", "weight", "ignore_index"))
    return partial(class_total, target, weights, ignored), weights is None


def _has_constant(node: Any) -> bool:
    """Whether a product has a factor without a gradient, or a quotient such a divisor."""
    edges = node.next_functions
    candidates = edges[1:] if operation_of(node) == "Div" else edges
    return len(edges) == 1 or any(earlier is None for earlier, _ in candidates)


def _scaled(term: Term, node: Any, columns: Sequence[tuple[int, int]] = ()) -> Term:
    """The term with the constant of this product or quotient, if that is a scalar."""
    value = saved_in(node, "self" if node.next_functions[0][0] is None else "other")
    if isinstance(value, Tensor):
        if value.numel() != 1 or (value.ndim and term.is_visible):  # one value for each sample
            with suppress(IndexError, RuntimeError):  # if there are other views among them
                for column in reversed(columns if value.shape == output_shape(node) else ()):
                    value = value.select(*column)
            if operation_of(node) == "Div" and term.vector is None:
                term = term._replace(vector=value.detach())
            return term._replace(mask=value.detach()) if term.mask is None else term
        value = value.detach().reshape(())
    if operation_of(node) == "Div":
        return term.divided_by(value)
    return term._replace(factors=(*term.factors, value))


def class_total(target: Any, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    return counted_classes(target, class_weights, ignore_index).sum()
