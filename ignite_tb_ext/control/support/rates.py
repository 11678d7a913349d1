"""Setting an optimizer's rates, which may be tensors, and which nothing else may set."""

from abc import ABC
from typing import Any

from ignite.engine import Engine
from ignite.handlers import ParamScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.evaluators import NOT_ENTERED, script_of
from ignite_tb_ext.state.walk import find

RATE = "the learning rate"  # what a `Control` that sets it decides


class TimmScheduler(ABC):  # noqa: B024
    """A scheduler of timm's. It is told the epoch and the update, so its state is its settings."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "step_update")


def refuse_schedulers(control: Control, engine: Engine) -> None:
    """Raise if the script has a scheduler for a rate that this handler sets. One would be lost."""
    kinds, opaque = (LRScheduler, ParamScheduler, TimmScheduler), (Optimizer, nn.Module)
    for scheduler in find(*script_of(engine), kind=kinds, opaque=(*NOT_ENTERED, *opaque)):
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        is_shared = any(
            o.param_groups is groups for n in control.networks(engine) for o in n.optimizers
        )
        if is_shared and getattr(scheduler, "param_name", "lr") == "lr":
            raise ValueError(
                f"{type(control).__name__} decides the learning rate, and so would the script's "
                f"{type(scheduler).__name__}. Leave one of them out."
            )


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
