"""Finding, in the autograd graph, the activations that are functions and so cannot be hooked."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ignite_tb_ext._compat.graph_compat import UnreadableError, saved_in
from ignite_tb_ext._torch.autograd import leaf_of, nodes_behind
from ignite_tb_ext._torch.nested import tensors_in

_KINDS = {"ReluBackward0": "relu", "TanhBackward0": "tanh", "SigmoidBackward0": "sigmoid"}
# These keep their input, and the function's option if it has one.
_FROM_INPUT: dict[str, tuple[Callable[..., Tensor], list[str]]] = {
    "GeluBackward0": (F.gelu, ["approximate"]),
    "SiluBackward0": (F.silu, []),
    "LeakyReluBackward0": (F.leaky_relu, ["negative_slope"]),
}
_KINDS |= dict.fromkeys(_FROM_INPUT, "relu")
_REACH = 6  # nodes from an activation to its layer's weights: views, a cast, a residual sum


def activations_behind(
    inputs: Any, walked: set[Any], hooked: set[Any]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The kind, nearest parameter and output of each one that led to `inputs`.

    The search ends at nodes that were `walked` before, and adds to them. It passes over those of
    activations that are `hooked`.
    """
    roots = [tensor.grad_fn for tensor in tensors_in(inputs)]
    new = list(nodes_behind(roots, lambda node: node not in walked))
    for node in new:
        kind = None if node in hooked else _KINDS.get(node.name())
        parameter = _nearest_parameter(node, walked) if kind else None
        output = None if parameter is None else _output_of(node)
        if kind and parameter is not None and output is not None:
            yield kind, parameter, output
    walked.update(new)


def _output_of(node: Any) -> Tensor | None:
    """None if fetching it would have a side effect, as under checkpointing."""
    with suppress(UnreadableError):
        if node.name() not in _FROM_INPUT:
            return saved_in(node, "result")  # type: ignore[no-any-return]
        function, options = _FROM_INPUT[node.name()]
        return function(saved_in(node, "self").detach(), **{x: saved_in(node, x) for x in options})
    return None


def _nearest_parameter(activation: Any, walked: set[Any]) -> Tensor | None:
    def is_in_layer(node: Any) -> bool:  # beyond the others lie the weights of earlier layers
        is_earlier = node in walked or node.name() in _KINDS
        return node is activation or not is_earlier or leaf_of(node) is not None

    found = map(leaf_of, nodes_behind([activation], is_in_layer, reach=_REACH))
    return next((leaf for leaf in found if isinstance(leaf, nn.Parameter)), None)
