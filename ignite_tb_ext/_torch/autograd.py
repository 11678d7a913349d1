"""The one walk over the autograd graph, and a graph that is made only to be walked."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_MOST_IN_MASK = 1 << 18  # values. A larger constant may be a frozen weight that has been cast


def nodes_behind(
    roots: Iterable[Any], enter: Callable[[Any], bool] = bool, *, reach: int | None = None
) -> Iterator[Any]:
    """The nodes `roots`, and those that they were computed from, each once.

    Args:
        roots: Such as a tensor's `grad_fn`. None is ignored.
        enter: Whether to yield a node, and to look behind it.
        reach: Go no more than so many edges, nearest first. By default the walk is depth first.
    """
    waiting, seen = deque((node, 0) for node in roots), set()
    while waiting:
        node, distance = waiting.pop() if reach is None else waiting.popleft()
        if node is None or node in seen or not enter(node):
            continue
        seen.add(node)
        yield node
        if distance != reach:
            waiting.extend((earlier, distance + 1) for earlier, _ in node.next_functions)


def leaf_of(node: Any) -> Tensor | None:
    """The tensor in whose `.grad` a node accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def hides_leaves(loss: Tensor | None) -> bool:
    """Whether it has come through reentrant checkpointing, whose graph is made only later."""
    nodes = nodes_behind([None if loss is None else loss.grad_fn])
    return any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes)


@contextmanager
def light_graph(*, keeps_constants: bool = False) -> Iterator[None]:
    """Autograd is on, but keeps no activation: only scalars, class weights, labels and masks.

    A mask is what has no gradient. Without `keeps_constants`, only a small one is kept.
    """
    pack = partial(_if_small, keeps_constants)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, _as_packed):
        yield


def _if_small(keeps_constants: bool, tensor: Tensor) -> Tensor | None:
    if not tensor.requires_grad and (keeps_constants or tensor.numel() <= _MOST_IN_MASK):
        return tensor
    are_labels = tensor.dtype in (torch.int64, torch.uint8) and tensor.ndim <= 3
    return tensor.detach() if are_labels or tensor.ndim <= 1 or tensor.numel() == 1 else None


def _as_packed(packed: Tensor | None) -> Tensor:
    if packed is None:
        raise RuntimeError("This model differentiates in order to evaluate. Pass grad=True.")
    return packed
