"""Finding, in the autograd graph, the activations that are functions and so cannot be hooked."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ignite_tb_ext.engine.batches import tensors_in

_KINDS = {"ReluBackward0": "relu", "TanhBackward0": "tanh", "SigmoidBackward0": "sigmoid"}
_REACH = 5  # nodes from an activation to its layer's weights: views, a cast, a residual sum


def activations_behind(inputs: Any, visited: set[Any]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The kind, nearest parameter and output of each one that led to `inputs` and is not `visited`.

    A visited activation is passed over, but not what lies behind it.
    """
    waiting = [tensor.grad_fn for tensor in tensors_in(inputs)]
    while waiting:
        node = waiting.pop()
        if node is None or (node, "behind") in visited:
            continue
        visited.add((node, "behind"))
        waiting.extend(before for before, _ in node.next_functions)
        kind = None if node in visited else _KINDS.get(node.name())
        parameter = _nearest_parameter(node) if kind else None
        output = None if parameter is None else saved_result(node)
        if kind and parameter is not None and output is not None:
            yield kind, parameter, output


def _nearest_parameter(node: Any) -> Tensor | None:
    level = [node]
    for _ in range(_REACH):
        level = [before for each in level for before, _ in each.next_functions if before]
        for each in level:
            if isinstance(getattr(each, "variable", None), nn.Parameter):
                return each.variable  # type: ignore[no-any-return]
    return None


def saved_result(node: Any) -> Tensor | None:
    """The output that a node keeps for the backward pass, if fetching it has no side effect."""
    # Under checkpointing or offloading, unpacking would run the user's code.
    if getattr(node._raw_saved_result, "unpack_hook", True) is not None:
        return None
    try:
        return node._saved_result  # type: ignore[no-any-return]
    except RuntimeError:  # freed by an earlier backward pass
        return None


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` has wrapped the module, or its own `compile()` has been called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None
