"""Finding a loss that depends on its own value, as under `if loss > 1:`.

The graph shows only the branch that was taken. So the step runs again, and is told that its loss
has fallen to almost nothing, as it will in training. A guard against a large loss stays inactive.
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.terms import terms_in

# These take a value out of the graph.
_READS = frozenset({
    "__float__", "__ge__", "__gt__", "__le__", "__lt__", "detach", "ge", "gt", "item", "le", "lt",
})  # fmt: skip
_LOW = 1e-3  # above the floors that only guard against rounding


class ScalarReads(TorchFunctionMode):
    """Notes each read of a scalar that has a graph. Those numbered in `lowered` give `_LOW`."""

    def __init__(self, lowered: Collection[int] = ()) -> None:
        super().__init__()
        self._lowered = lowered
        self._scalars: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scalar = args[0] if args and getattr(func, "__name__", "") in _READS else None
        if isinstance(scalar, Tensor) and scalar.grad_fn and scalar.numel() == 1:
            if len(self._scalars) in self._lowered:
                args = scalar.detach().clamp(-_LOW, _LOW), *args[1:]
            self._scalars.append(scalar)
        return func(*args, **(kwargs or {}))

    def of_terms(self, reading: Reading) -> dict[int, float]:
        """By number, the values that were read of the loss and of its terms."""
        edges = {term.edge for term in reading.terms.values()}
        return {
            at: scalar.detach().item()
            for at, scalar in enumerate(self._scalars)
            if all(term.edge in edges for term in terms_in({"loss": scalar}).values())
        }


def reads_of_the_batch(whole: dict[int, float], parts: Sequence[dict[int, float]]) -> set[int]:
    """Neither those of a loop over the samples, nor those of a term of the weights alone."""
    if any(part.keys() != whole.keys() for part in parts):
        return set()
    return {at for at, value in whole.items() if any(part[at] != value for part in parts)}
