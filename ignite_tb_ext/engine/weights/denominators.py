"""How many items each term of a loss is a mean over."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from ignite_tb_ext._compat.graph_compat import UnreadableError, output_shape, saved_in
from ignite_tb_ext._distributed.shards import whole
from ignite_tb_ext._torch.autograd import leaf_of, nodes_behind
from ignite_tb_ext._torch.devices import Weight, widest_float
from ignite_tb_ext.engine.weights.reductions import Divisor, LossTerm, operation_of

# A count that is made on the device stays there, unread.

_REACH = 10  # how many operations before a reduction are taken to belong to the loss
_ELEMENTWISE = frozenset({"Add", "Div", "MseLoss", "Mul", "Pow", "Sub", "Where"})
_PICKS = frozenset({"Select", "Slice", "Split", "SplitWithSizes", "Unbind"})


class Denominator(NamedTuple):
    """A product of divisors. Without any, it stands for the number of samples."""

    divisors: tuple[Divisor, ...] = ()
    safe_when_zero: bool = False

    @property
    def number(self) -> float | None:
        """The denominator's value, if it has divisors and none is a tensor."""
        numbers = [d.value for d in self.divisors if isinstance(d.value, int | float)]
        return math.prod(numbers) if 0 < len(numbers) == len(self.divisors) else None

    def value(self) -> Weight:
        factors = [d.value() if callable(d.value) else d.value for d in self.divisors]
        first, *rest = (_as_count(x) if isinstance(x, Tensor) else x for x in factors)
        return math.prod(rest, start=first)


def denominators_of(
    reductions: list[LossTerm], samples: int | None, *, are_penalties: bool = False
) -> list[Denominator]:
    """A denominator for each term that is a mean over a batch's items, in order.

    A term that is computed from parameters alone is the same in every batch, and is left out.
    """
    terms = [term for term in reductions if term.is_hidden or term.own or term.above]
    if len(reductions) > 1 or are_penalties:
        of_data = [term for term in terms if term.is_hidden or _depends_on_data(term.node)]
        has_data = of_data or any(_depends_on_data(term.node) for term in reductions)
        terms = of_data if has_data or are_penalties else terms
    # A loop over the samples gives a term for each, and only the division of their sum counts.
    by_divisor: dict[Any, list[LossTerm]] = {}
    outers = {term: _outer_divisor(term, samples) for term in terms}
    for term, outer in outers.items():
        by_divisor.setdefault(outer.node, []).append(term)
    found = []
    for group in by_divisor.values():
        outer = outers[group[0]]
        if samples and (outer.node or len(group) > 1) and _is_loop(group, outer, samples):
            found.append(Denominator((outer,) if outer.node else ()))
        else:
            found += (_own(term, samples) for term in group)
    return found


def is_plain_sum(reductions: list[LossTerm]) -> bool:
    """Whether the loss is a sum over the batch, with nothing that could make a mean of it."""
    are_sums = all(term.is_summed and not (term.is_scaled or term.own) for term in reductions)
    return bool(reductions) and are_sums


def _own(term: LossTerm, samples: int | None) -> Denominator:
    if term.is_hidden:
        return Denominator()
    own = list(term.own)
    if term.stacked and term.stacked[0] == samples and not _is_of_one_sample(term, samples):
        own.append(term.stacked[1])
    # Above a mean, a number is a constant. Above a sum it may be one too, which does no harm to a
    # product: `sum() / 2 / len(x)` is in proportion to `len(x)`.
    above = [divisor for divisor in term.above if term.is_summed or not divisor.is_number]
    return Denominator((*own, *above), term.safe_when_zero and not above)


def _as_count(tensor: Tensor) -> Tensor:
    return whole(tensor).to(widest_float(tensor.device), copy=True).abs_()


def _outer_divisor(term: LossTerm, samples: int | None) -> Divisor:
    """The divisor of a loop's sum: the number of samples, or else the topmost."""
    numbers = [divisor for divisor in term.above if divisor.is_number]
    fallback = next(iter(numbers), Divisor(None, 0))
    return next((divisor for divisor in numbers if divisor.value == samples), fallback)


def _is_loop(terms: list[LossTerm], outer: Divisor, samples: int) -> bool:
    """Whether each term is one sample's. In a batch of two, `(a + b) / 2` looks like that too."""
    if _is_of_one_sample(terms[0], samples):
        return True
    if not isinstance(outer.value, int) or outer.value != samples:
        return False
    if samples == 1 or len(terms) == 1:  # all of a sum's divisors count, in any batch
        return samples == 1 and not terms[0].is_summed
    graphs = list(map(_graph_of, terms[:2]))
    have_batch = all(any(_shape_of(node)[:1] == (samples,) for node in graph) for graph in graphs)
    return not have_batch and not any(map(_depends_on_data, graphs[0] & graphs[1]))


def _graph_of(term: LossTerm) -> set[Any]:
    return set(nodes_behind([term.node], lambda node: not _is_parameter(node), reach=_REACH))


def _is_of_one_sample(term: LossTerm, samples: int) -> bool:
    return any(_picks_one_sample(node, samples) for node in _graph_of(term))


def _picks_one_sample(node: Any, samples: int) -> bool:
    if operation_of(node) not in _PICKS or saved_in(node, "dim") != 0:
        return False
    given = _shape_of(*node.next_functions[0])
    shapes = [given[1:], (1, *given[1:])] if samples > 1 else [given[1:]]
    return given[:1] == (samples,) and _shape_of(node) in shapes


def _shape_of(node: Any, index: int = 0) -> tuple[int, ...]:
    with suppress(UnreadableError):
        return output_shape(node, index)
    return ()


def _is_parameter(node: Any) -> bool:
    return isinstance(leaf_of(node), nn.Parameter)


def _depends_on_data(node: Any) -> bool:
    """A batch leaves no node of its own. It shows in a long graph, or in a layer's constant."""
    near = set(nodes_behind([node], reach=_REACH))
    return any(_takes_data(earlier, near) for earlier in near)


def _takes_data(node: Any, near: set[Any]) -> bool:
    if leaf_of(node) is not None:
        return not _is_parameter(node)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    if operation_of(node).startswith("Embedding") or any(edge[0] not in near for edge in edges):
        return True
    if len(edges) == len(node.next_functions):
        return False
    # `weight - initial` has a constant too, but keeps the weight's shape.
    keeps_shape = _shape_of(node) in ((), *(_shape_of(*edge) for edge in edges))
    return not (keeps_shape and operation_of(node) in _ELEMENTWISE)
