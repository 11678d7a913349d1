"""Finding the terms that are curved in a sum over their batch, as a batch Dice or an RMSE is.

While an untrained model gives all samples much the same output, such a term passes the experiment.
Its second derivative shows it however alike the samples are.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ignite_tb_ext._compat.graph_compat import UnreadableError
from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.engine.weights.terms import Term, edges_of, operation_of, size_of

_DEPTH = 16


class Operation(NamedTuple):
    """A node of a term's graph.

    Attributes:
        results: How many values it gives.
        inputs: How many it is given.
        is_curved: Whether it has pooled values, and the loss's gradient changes with its results.
    """

    results: int
    inputs: int
    is_curved: bool = False


Operations = dict[tuple[str, int], Operation]  # by kind, and by number among their kind


def operations_in(loss: Tensor, term: Term, of_whole: Operations) -> Operations:
    """Those near the top of a term, nearest first. For a part of a batch, pass the whole's."""
    found: Operations = {}
    kinds = Counter[str]()
    for node in nodes_behind([term.edge[0]], reach=_DEPTH):
        kinds[kind := operation_of(node)] += 1
        with suppress(UnreadableError):
            own = Operation(size_of((node, 0)), sum(map(size_of, edges_of(node))))
            whole = of_whole.get((kind, kinds[kind]), own)
            may_pool = whole.results == own.results < own.inputs < whole.inputs
            found[kind, kinds[kind]] = own._replace(is_curved=may_pool and _is_curved(loss, node))
    return found


def compares_samples(whole: Operations, parts: Sequence[Operations]) -> bool:
    """Whether the loss is curved in an operation that makes as many results of any samples."""
    for key in {key for part in parts for key, own in part.items() if own.is_curved}:
        results, inputs, _ = zip(*(part.get(key, Operation(0, 0)) for part in parts), strict=True)
        if {*results} == {whole[key].results} and sum(inputs) == whole[key].inputs:
            return True
    return False


def _is_curved(loss: Tensor, node: Any) -> bool:
    """A node that only picks values out or splits them up, as into samples, does not count."""
    passes: list[Any] = []
    with suppress(RuntimeError):  # its gradient is a constant, or has no derivative
        with node.register_hook(lambda *gradients: passes.append(gradients)):
            torch.autograd.grad(loss, [GradientEdge(*e) for e in edges_of(node)], create_graph=True)
        made, received = (torch.cat([x.flatten() for x in tensors_in(side)]) for side in passes[0])
        # In a squared norm the two curves cancel, but for rounding.
        is_curved = _slope(made, node) > _slope(received, node) / 10
        return is_curved and int(made.count_nonzero()) > len(received)
    return False


def _slope(gradient: Tensor, node: Any) -> float:
    """How fast a gradient changes with the results of a node, relative to its size."""
    if not gradient.requires_grad:
        return 0.0
    size, results = gradient.double().norm().log(), [GradientEdge(node, 0)]
    [change] = torch.autograd.grad(size, results, retain_graph=True, allow_unused=True)
    return 0.0 if change is None else float(change.nan_to_num().norm())
