"""Holding back the script's calls of `optimizer.step` and of its scaler until an update is due."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ignite.engine import Engine
from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ignite_tb_ext._compat.ignite_compat import enclosing_engines
from ignite_tb_ext._compat.torch_compat import forget_unscaling, note_optimizer_step
from ignite_tb_ext._torch.methods import Replaced
from ignite_tb_ext.engine.unchanged.follower import Follower
from ignite_tb_ext.engine.unchanged.habits import refuse
from ignite_tb_ext.engine.unchanged.parts import NAME_EACH, Parts


@dataclass(eq=False)
class Gates:
    """Stands in for those methods during one scope.

    Attributes:
        arrive: Is told that the script is about to update a network.
        full_precision: Gives the context for an update.
    """

    engine: Engine
    followers: list[Follower]
    arrive: Callable[[Follower], None]
    full_precision: Callable[[], AbstractContextManager[Any]]
    _stepped_scalers: set[GradScaler] = field(default_factory=set)

    def install(self, parts: Parts, patches: ExitStack) -> None:
        for follower in self.followers:
            for optimizer in (*follower.network.optimizers, *parts.wrappers):
                if self._follower_of(optimizer) is follower:
                    gate = partial(self._step, follower, optimizer)
                    patches.enter_context(Replaced(optimizer, "step", gate))
        if self.followers[0].network.is_found:
            patches.enter_context(register_optimizer_step_pre_hook(self._refuse_unknown))
        for scaler in parts.scalers:
            patches.enter_context(Replaced(scaler, "step", partial(self._scaler_step, scaler)))
            patches.enter_context(Replaced(scaler, "update", partial(self._scaler_update, scaler)))

    def _step(
        self,
        follower: Follower,
        optimizer: Any,
        real: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if any(map(callable, (*args, *kwargs.values()))):
            refuse(follower, "gives its optimizer a closure, which may run the model again")
        with self.full_precision():
            self.arrive(follower)
            if follower.held.is_due:
                return real(*args, **kwargs)
        note_optimizer_step(optimizer)
        return None

    def _scaler_step(
        self, scaler: GradScaler, real: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The scaler sees each window once; a skipped one too, so that its scale can fall."""
        if (follower := self._follower_of(optimizer)) is not None:
            self.arrive(follower)
            if not follower.held.is_full:
                note_optimizer_step(optimizer)
                return None
        self._stepped_scalers.add(scaler)
        return real(optimizer, *args, **kwargs)

    def _scaler_update(self, scaler: GradScaler, real: Any, *args: Any, **kwargs: Any) -> None:
        is_left_out = any(follower.held.pending is not None for follower in self.followers)
        if scaler in self._stepped_scalers or is_left_out or args or kwargs:
            self._stepped_scalers.discard(scaler)
            real(*args, **kwargs)
        else:
            forget_unscaling(scaler)

    def _follower_of(self, optimizer: Any) -> Follower | None:
        return next((f for f in self.followers if f.optimizer_in(optimizer)), None)

    def _refuse_unknown(self, optimizer: Any, *_: Any) -> None:
        """One of the known optimizers may have others inside."""
        is_inside = any(follower.is_stepping for follower in self.followers)
        is_here = next(enclosing_engines(), None) is self.engine
        if is_here and not is_inside and self._follower_of(optimizer) is None:
            habit = f"steps a {type(optimizer).__name__} that was not there as the epoch began"
            refuse(self.followers[0], habit, NAME_EACH)
