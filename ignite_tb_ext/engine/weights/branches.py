"""Finding a loss that depends on its own value, as under `if loss > 1:`.

The graph shows only the branch that was taken. So the step runs again, and is told that its loss
has fallen to almost nothing, as it will in training. A guard against a large loss stays inactive.
Only `>` and `>=` are told so: the step must not log that value, nor act as if it had converged.
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.terms import terms_in

_COMPARISONS = frozenset({"__ge__", "__gt__", "ge", "gt"})
_LOW = 1e-3  # above the floors that only guard against rounding


class _Lowered(float):
    """A number that is itself, but exceeds no threshold."""

    def __gt__(self, other: float) -> bool:
        return min(float(self), _LOW) > other

    def __ge__(self, other: float) -> bool:
        return min(float(self), _LOW) >= other


class ScalarReads(TorchFunctionMode):
    """Notes each read of a scalar with a graph. Those numbered in `lowered` compare as `_LOW`."""

    def __init__(self, lowered: Collection[int] = ()) -> None:
        super().__init__()
        self._lowered = lowered
        self._scalars: list[Tensor] = []
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}  # by its id, after its source

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_read = args and (name in _COMPARISONS or name in ("item", "detach"))
        scalar = self._detached.get(id(args[0]), args)[0] if is_read else None
        if isinstance(scalar, Tensor) and scalar.grad_fn and scalar.numel() == 1:
            if name == "detach":
                result = func(args[0])
                self._detached[id(result)] = scalar, result
                return result
            self._scalars.append(scalar)
            if len(self._scalars) - 1 in self._lowered:
                if name == "item":
                    return _Lowered(func(args[0]))
                args = args[0].detach().clamp(max=_LOW), *args[1:]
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
