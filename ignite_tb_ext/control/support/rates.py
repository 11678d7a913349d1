"""Setting an optimizer's rates, which may be tensors."""

from typing import Any

from torch import Tensor

RATE = "the learning rate"  # what a `Control` that sets it decides


def unshare_rates(groups: list[dict[str, Any]]) -> None:
    """An optimizer hands a rate that is a tensor to all its groups, and each needs its own."""
    seen: set[Tensor] = set()
    for group in groups:
        if isinstance(rate := group["lr"], Tensor):
            group["lr"] = rate.clone() if rate in seen else rate
            seen.add(rate)


def assigned(old: float | Tensor, value: float) -> float | Tensor:
    """A compiled or captured optimizer holds on to a setting that is a tensor."""
    return old.fill_(value) if isinstance(old, Tensor) else value
