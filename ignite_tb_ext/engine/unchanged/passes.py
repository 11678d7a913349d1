"""A script's call of `backward`, and what has become of the gradients that it left."""

import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ignite_tb_ext._compat.graph_compat import UnreadableError, saved_in
from ignite_tb_ext._torch.autograd import leaf_of, nodes_behind
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.engine.gradients import Mark, stored_values
from ignite_tb_ext.engine.weights.terms import MEAN_REDUCTION, edges_of, operation_of

# A script's `scaler.scale(loss)`: the scaler, the loss and the result.
Scaling = tuple[GradScaler, Any, Any]

_BACKWARD = inspect.signature(torch.autograd.backward)
_OURS = ("torch", "ignite_tb_ext")


class BackwardPass:
    """One call of `torch.autograd.backward`.

    Attributes:
        number: How many the step function has made before it, in this iteration.
        scaler: The script's own, if it has scaled the loss.
        loss: Unscaled, with its graph. None if the pass does not start from scalars.
    """

    def __init__(
        self,
        number: int,
        scaling: Scaling | None,
        real: Callable[..., None],
        args: Any,
        kwargs: Any,
    ) -> None:
        self.number, self._real, self._args, self._kwargs = number, real, args, kwargs
        self.scaler = None if scaling is None else scaling[0]
        is_usual = len(args) > 1 and args[1] is None and isinstance(args[0], Tensor)
        self.loss = args[0] if is_usual and not args[0].ndim else self._sum_of_roots()
        if scaling is not None and self.loss is not None:
            scaler, loss, scaled = scaling
            if scaled is self.loss:
                self.loss = loss
            elif scaled is not loss:
                self.loss = self.loss / type(scaler).scale(scaler, torch.ones_like(self.loss))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return dict(_BACKWARD.bind(*self._args, **self._kwargs).arguments)

    @cached_property
    def leaves(self) -> list[Tensor]:
        """The tensors that get a gradient, those nearest to the loss first."""
        if (named := self.arguments.get("inputs")) is not None:
            return list(tensors_in(named))
        roots = [root.grad_fn for root in tensors_in(self.arguments["tensors"])]
        found = map(leaf_of, nodes_behind(roots, reach=1 << 30))
        return [leaf for leaf in found if leaf is not None]

    def fraction(self, window: int) -> int:
        """What the loss was last divided by, if that is the length of the script's own `window`.

        Windows differ in length, so a mean may also be divided by a smaller whole number; and
        while the length is not known, by any.
        """
        node: Any = getattr(self.loss, "grad_fn", None)
        if window == 1 or (operation := operation_of(node)) not in ("Div", "Mul"):
            return 1
        with suppress(UnreadableError):
            value, inner = saved_in(node, "other"), next(edges_of(node))[0]
            if isinstance(value, int | float) and value > 0:
                divisor = value if operation == "Div" else 1 / value
                is_mean = (
                    operation_of(inner) == "Mean" or saved_in(inner, "reduction") == MEAN_REDUCTION
                )
                length = min(round(divisor), window or 1 << 30) if is_mean else window or 1
                return length if math.isclose(divisor, length) else 1
        return 1

    @cached_property
    def place(self) -> str:
        """The numbers of the script's lines that have led to the call."""
        lines, frame = [], inspect.currentframe()
        while frame is not None and frame.f_globals.get("__name__") != "ignite.engine.engine":
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _OURS:
                lines.append(str(frame.f_lineno))
            frame = frame.f_back
        return " ".join(lines)

    def run(self, penalties: list[Tensor]) -> None:
        """Make the pass as the script has asked for it, with these added to the loss."""
        if not penalties:
            return self._real(*self._args, **self._kwargs)
        total: Any = sum(penalties, self.loss)  # type: ignore[arg-type]
        total = total if self.scaler is None else type(self.scaler).scale(self.scaler, total)
        return self._real(**self.arguments | {"tensors": total, "grad_tensors": None})

    def _sum_of_roots(self) -> Tensor | None:
        roots, factors = self.arguments["tensors"], self.arguments.get("grad_tensors")
        roots = roots if isinstance(roots, list | tuple) else [roots]
        factors = factors if isinstance(factors, list | tuple) else [factors] * len(roots)
        if not all(isinstance(root, Tensor) and root.numel() == 1 for root in roots):
            return None
        pairs = zip(roots, factors, strict=True)
        first, *rest = ((r if f is None else r * f).reshape(()) for r, f in pairs)
        return sum(rest, first)  # type: ignore[no-any-return]


class PassMark(Mark):
    """The mark of a backward pass.

    Attributes:
        place: The pass's, if there may be something to learn about that.
        is_shared: Whether the pass has reached another network too.
        is_stray: Whether the network does not count the pass as its own.
    """

    place, is_shared, is_stray = "", False, False

    @property
    def is_cleared(self) -> bool:
        """Clipping changes a network's own gradients too. To tell, this reads one of them."""
        if self.is_gone or self.is_shared or self.is_stray:
            return self.is_changed
        return self.is_changed and are_zero(self.parameters)


def are_zero(parameters: Iterable[Tensor]) -> bool:
    """Whether all their gradients are None or zero. This reads from the device."""
    return not any(local_part(values).any() for values in stored_values(parameters))


def copies_of_gradients(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    return {p: p.grad.detach().clone() for p in parameters if p.grad is not None}


def set_gradients(parameters: Iterable[Tensor], gradients: dict[Tensor, Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = gradients.get(parameter)
