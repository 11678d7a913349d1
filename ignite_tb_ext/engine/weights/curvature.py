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
from ignite_tb_ext.engine.weights.terms import Term, edges_of, operation_of, size_of

_DEPTH = 16


class Operation(NamedTuple):
    """A node of a term's graph.

    Attributes:
        results: How many values it gives.
        inputs: How many it is given.
        pools_samples: Whether it gives as many for a part of a batch as for all of it, from fewer.
        is_curved: Whether the loss's gradient changes with such pooled values.
    """

    results: int
    inputs: int
    pools_samples: bool = False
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
            if 0 < own.results == whole.results and own.inputs != whole.inputs:
                own = own._replace(pools_samples=True, is_curved=_is_curved(loss, node))
            found[kind, kinds[kind]] = own
    return found


def compares_samples(parts: Sequence[Operations]) -> bool:
    """Whether one operation pools the samples of every part, and the loss is curved in it."""
    curved = {key for part in parts for key, own in part.items() if own.is_curved}
    return any(all(key in part and part[key].pools_samples for part in parts) for key in curved)


def _is_curved(loss: Tensor, node: Any) -> bool:
    with suppress(RuntimeError):  # the gradient is a constant, or has no derivative of its own
        inputs = [GradientEdge(*edge) for edge in edges_of(node)]
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        size = torch.stack([gradient.float().square().sum() for gradient in gradients]).sum()
        [change] = torch.autograd.grad(size, [GradientEdge(node, 0)], retain_graph=True)
        return bool(change.nan_to_num().any())
    return False
