"""What a script does with gradients beside its `Stepper`, while those are scaled or in parts."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._compat.torch_compat import tensor_version
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext.engine.gradients import Mark
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.engine.replay import used_by


@dataclass(eq=False, repr=False)  # as a dataclass, it is restored after a dry run
class OpenGradients:
    """Holds a window's gradients between two passes, so that clearing `.grad` loses nothing.

    A write may leave the values as they were, as `clip_grad_norm_(parameters, inf)` does. So their
    norms decide. Those are taken in the first window, and after it if the script writes at all.
    """

    _network: Network
    _is_written: bool = False
    _held: list[tuple[Tensor, Tensor | None, int]] = field(default_factory=list)
    _norms: list[Tensor] | None = None

    def hold(self) -> None:
        pairs = ((p, p.grad) for group in self._network.groups for p in group["params"])
        self._held = [(p, g, 0 if g is None else tensor_version(g)) for p, g in pairs]
        is_doubted = self._is_written or not self._network.attempted_updates
        self._norms = self._measure() if is_doubted else None

    def release(self) -> None:
        self._held, self._norms = [], None

    def put_back(self, shared: Container[Tensor] = ()) -> None:
        """The `shared` parameters may have another network's gradients."""
        is_written = is_edited = False
        for parameter, gradient, version in self._held:
            if (present := parameter.grad) is not gradient and parameter.requires_grad:
                if not (present is None or present.is_sparse or parameter in shared):
                    # DDP gives a gradient other memory as it arranges its buckets anew.
                    is_edited |= gradient is None or _differs(present, gradient)
                parameter.grad = gradient
            is_written |= gradient is not None and tensor_version(gradient) != version
        self._is_written |= is_written
        if is_written and self._norms is not None:
            is_edited |= any(map(_differs, self._measure(), self._norms))
        if is_edited:
            self._network.refuse(
                f"The script changes the gradients of {self._network.name!r} between two batches "
                "of one update. Take out its own zero_grad(set_to_none=False), clipping or "
                "backward: add to the loss, and clip with GradientClipping."
            )

    def _measure(self) -> list[Tensor]:
        dense = (g for _, g, _ in self._held if g is not None and not g.is_sparse)
        return [torch.linalg.vector_norm(local_part(gradient)) for gradient in dense]


def _differs(now: Tensor, before: Tensor) -> bool:
    """What has overflowed is dropped anyway."""
    now, before = local_part(now), local_part(before)
    return bool(before.isfinite().all()) and not now.equal(before)


@contextmanager
def watching_other_optimizers(network: Network, hooks: ExitStack) -> Iterator[None]:
    """While `hooks` last, refuse an update by hand with the gradients of this block's pass."""
    engine = network.require_engine()
    known = {id(optimizer.param_groups) for n in networks(engine) for optimizer in n.optimizers}
    used = (x for x in used_by(step_function(engine)) if issubclass(type(x), Optimizer))
    before = {o: Mark(o.param_groups) for o in used if id(o.param_groups) not in known}
    yield
    own = set(network.parameters.values())
    for optimizer, mark in before.items():
        groups = [
            {"params": [p for p in g["params"] if p not in own]} for g in optimizer.param_groups
        ]
        if mark.is_changed and not (after := Mark(groups)).is_gone:
            hooks.enter_context(optimizer.register_step_pre_hook(partial(_refuse, network, after)))


def _refuse(network: Network, mark: Mark, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # which makes its own pass
    if not (mark.is_changed or has_closure):
        raise RuntimeError(
            f"The script steps a {type(optimizer).__name__} with gradients from the loss of "
            f"{network.name!r}, which are scaled, or a share of an update. Give the Stepper both "
            "optimizers, in a list."
        )
