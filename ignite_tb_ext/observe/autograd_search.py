"""Finding, in the autograd graph, the activations that are functions and so cannot be hooked."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.batches import tensors_in

_KINDS = {"ReluBackward0": "relu", "TanhBackward0": "tanh", "SigmoidBackward0": "sigmoid"}
_REACH = 6  # nodes from an activation to its layer's weights: views, a cast, a residual sum


def activations_behind(
    inputs: Any, walked: set[Any], hooked: set[Any]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The kind, nearest parameter and output of each one that led to `inputs`.

    The search ends at nodes that were `walked` before, and adds to them. It passes over those of
    activations that are `hooked`.
    """
    waiting, new = [tensor.grad_fn for tensor in tensors_in(inputs)], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in new or node in walked:
            continue
        new.add(node)
        waiting.extend(before for before, _ in node.next_functions)
        kind = None if node in hooked else _KINDS.get(node.name())
        parameter = _nearest_parameter(node, walked) if kind else None
        output = None if parameter is None else _compat.saved_result(node)
        if kind and parameter is not None and output is not None:
            yield kind, parameter, output
    walked |= new


def _nearest_parameter(node: Any, walked: set[Any]) -> Tensor | None:
    level = [node]
    for _ in range(_REACH):
        level = [before for each in level for before, _ in each.next_functions if before]
        for each in level:
            if isinstance(getattr(each, "variable", None), nn.Parameter):
                return each.variable  # type: ignore[no-any-return]
        # Beyond these lie the weights of earlier layers.
        level = [each for each in level if each not in walked and each.name() not in _KINDS]
    return None
