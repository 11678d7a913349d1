"""Setting an optimizer's rates, which may be tensors, and remembering the script's own."""

import math
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.network import Network

# By optimizer, for each group: the group, the rate that a run has left it, and the script's own.
_LEFT: WeakKeyDictionary[Optimizer, list[tuple[Any, float, float]]] = WeakKeyDictionary()


class Rates:
    """Sets a network's rates for one run, and tells those from the ones that the script sets.

    Loading an optimizer's state gives it new groups, whose rates are neither.

    Attributes:
        own: Each group's rate as the script has set it, before any schedule. None if it has been
            loaded with one that may be a schedule's.
    """

    def __init__(self, control: Control, network: Network) -> None:
        self._name, self._network = type(control).__name__, network
        self._begin()

    def give(self, rates: Iterable[float]) -> None:
        """Set each group's. Raises if the script has changed one. A tensor is not read."""
        if self._network.optimizers[0] is not self._optimizers[0]:
            self.leave()
            self._begin()
        if len(groups := self._network.groups) > len(self.own):
            self._read_new_groups()
        for at, (group, rate) in enumerate(zip(groups, rates, strict=True)):
            (known, last), present = self._given.get(at, (None, 0)), group["lr"]
            if known is group and not isinstance(present, Tensor) and present != last:
                raise RuntimeError(
                    f"{self._name} decides the learning rate, and the script has changed it from "
                    f"{last:.3g} to {present:.3g}. Leave one of them out."
                )
            group["lr"], self._given[at] = assigned(present, rate), (group, rate)

    def rewind(self) -> None:
        """Put the script's own rates back, for the handlers that start a new run."""
        for at, ((group, _), own) in enumerate(zip(self._found, self.own, strict=True)):
            if own is not None:
                group["lr"] = assigned(group["lr"], own)
                self._found[at] = group, float(group["lr"])

    def take_changes(self) -> None:
        """Before the first `give`: a rate that a handler has set is the script's own."""
        for at, (group, rate) in enumerate(self._found):
            if float(group["lr"]) != rate:
                self.own[at] = group["initial_lr"] = float(group["lr"])

    def leave(self) -> None:
        """Call this as the run ends."""
        left = _LEFT[self._optimizers[0]] = []
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        for at, (group, own) in enumerate(zip(groups, self.own, strict=False)):
            known, last = self._given.get(at, (None, 0))
            rate = last if known is group else float(group["lr"])
            left.append((group, rate, own or float(group.get("initial_lr", rate))))

    def _begin(self) -> None:
        self._optimizers = list(self._network.optimizers)
        self._given: dict[int, tuple[Any, float]] = {}
        self._found: list[tuple[Any, float]] = []
        self.own: list[float | None] = []
        self._read_new_groups()

    def _read_new_groups(self) -> None:
        require_rates(self._name, self._network)
        _unshare_rates(self._optimizers)
        groups = self._network.groups
        left = dict(enumerate(_LEFT.get(self._optimizers[0], ())))
        for at, group in list(enumerate(groups))[len(self.own) :]:
            rate, (known, last, own) = float(group["lr"]), left.get(at, (None, math.nan, None))
            if not math.isclose(rate, last, rel_tol=1e-6):
                own = rate if known is group or group.get("initial_lr", rate) == rate else None
            self.own.append(own)
            self._found.append((group, rate))


def require_rates(handler: str, network: Network) -> None:
    if any(group.get("lr") is None for group in network.groups):
        raise ValueError(
            f"{handler} needs the learning rate of {network.name!r}, and its optimizer has none. "
            "Give it one; to Adafactor, pass relative_step=False and lr=."
        )


def _unshare_rates(optimizers: list[Optimizer]) -> None:
    """An optimizer hands a rate that is a tensor to all its groups, present and future."""
    seen: set[Tensor] = set()
    for optimizer in optimizers:
        for group in (*optimizer.param_groups, getattr(optimizer, "defaults", {})):
            if isinstance(rate := group.get("lr"), Tensor):
                group["lr"] = rate.clone() if rate in seen else rate
                seen.add(rate)


def assigned(old: float | Tensor, value: float) -> float | Tensor:
    """A compiled or captured optimizer holds on to a setting that is a tensor."""
    return old.fill_(value) if isinstance(old, Tensor) else value
