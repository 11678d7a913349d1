"""Step events for an engine whose step function stays as it is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ignite_tb_ext._compat.ignite_compat import is_running
from ignite_tb_ext._torch.optimizers import Optimizers
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.core.events import PER_UPDATE
from ignite_tb_ext.core.listeners import has_listeners
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.step import Step

_Call = tuple[tuple[Any, ...], dict[str, Any]]
_BEFORE = (StepEvents.BACKWARD_COMPLETED, StepEvents.UPDATE_STARTED)
_AFTER = (StepEvents.UPDATE_COMPLETED, StepEvents.UPDATE_SKIPPED)


class StepEventsAdapter(Network):
    """Fires the last four `StepEvents` from hooks on the optimizer of any engine.

    Handlers see the gradients that the optimizer receives, unscaled. If the step function clips
    by itself, they are clipped. Handlers that need the first three events refuse such an engine.

    Args:
        model: The network.
        optimizer: Its optimizer, or a list of them that the step function steps together.
        name: Names the network in tags. Attach one adapter for each network.
        scaler: The step function's `GradScaler`, if it has one; `UPDATE_SKIPPED` needs it. One
            that is kept as `engine.scaler` (MONAI) or `engine.state.scaler` (Ignite) is found.

    Examples:
        >>> from ignite.engine import create_supervised_trainer
        >>> trainer = create_supervised_trainer(model, optimizer, loss_fn)
        >>> StepEventsAdapter(model, optimizer).attach(trainer)
        >>> GradientStats(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [step for step, _ in sink.scalars["model/gradients/global_norm"]]
        [2, 4]
    """

    fires_events = PER_UPDATE

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        name: str = "model",
        *,
        scaler: GradScaler | None = None,
    ) -> None:
        super().__init__(model, optimizer, name)
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise TypeError(f"scaler must be the step function's GradScaler, got {scaler!r}.")
        if scaler is not None and len(self.optimizers) > 1:
            raise ValueError(
                "A GradScaler unscales and skips each optimizer by itself. Attach one "
                "StepEventsAdapter for each optimizer, each with its own name=."
            )
        if not all(hasattr(item, "register_step_pre_hook") for item in self.optimizers):
            raise TypeError(
                "StepEventsAdapter hooks a torch optimizer. For a wrapper, pass the one inside it."
            )
        self.scaler = scaler
        self._finds_scaler = scaler is None and len(self.optimizers) == 1
        self._hooks = ExitStack()
        self._scaler_hook = ExitStack()
        self._stepped: set[Optimizer] = set()  # of a list of optimizers, those done this update
        self._updating = False
        self._depth = self._depth_at = 0

    def register(self, engine: Engine) -> None:
        super().register(engine)
        for optimizer in self.optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
        self._watch(self.scaler)

    def unregister(self, engine: Engine) -> None:
        super().unregister(engine)
        self._hooks.close()
        self._scaler_hook.close()

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self._stepped.clear()
        self._depth = 0

    def prepare_run(self, engine: Engine) -> None:
        """MONAI makes a new scaler in each `run`."""
        super().prepare_run(engine)
        found = getattr(engine, "scaler", None) or getattr(engine.state, "scaler", None)
        if self._finds_scaler and isinstance(found, GradScaler) and found is not self.scaler:
            self._watch(found)

    @property
    def loss_scale(self) -> float | None:
        return self.scaler.get_scale() if self.scaler and self.scaler.is_enabled() else None

    def _watch(self, scaler: GradScaler | None) -> None:
        self._scaler_hook.close()
        self.scaler = scaler
        if scaler is not None:
            self._scaler_hook.enter_context(_wrapping_step(scaler, self._around_scaler_step))

    @contextmanager
    def _around_scaler_step(self, optimizer: Optimizer) -> Iterator[None]:
        """Notice a skipped update. On overflow the scaler calls no optimizer, so no hook fires."""
        engine, before = self.attached_engine, self.latest_step
        yield
        is_skipped = optimizer in self.optimizers and self.latest_step is before
        if is_skipped and engine is not None and is_running(engine):
            self.skip_update(engine, Step(self, engine.state.iteration), "overflow")

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> _Call | None:
        engine = self.attached_engine
        if engine is None or not is_running(engine):
            return None
        # A subclass that calls `super().step()` runs the hooks once for each class.
        self._depth = self._depth + 1 if self._depth_at == engine.state.iteration else 1
        self._depth_at = engine.state.iteration
        if self._depth > 1:
            return None
        if self._stepped and optimizer not in self._stepped:
            return None
        self._stepped.clear()
        step = self.latest_step = Step(self, engine.state.iteration)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self._start_update(engine, step, optimizer)
            return None
        # The backward pass is yet to come, inside the closure.
        announcing = _then_once(closure, lambda: self._start_update(engine, step, optimizer))
        if len(args) > 1:
            return (args[0], announcing, *args[2:]), kwargs
        return args, {**kwargs, "closure": announcing}

    def _start_update(self, engine: Engine, step: Step, optimizer: Optimizer) -> None:
        vars(engine.state)["step"] = step  # listeners go by it, to say whether they would hear
        # A scaler leaves it to a fused optimizer to unscale, and to skip on overflow.
        overflow: Tensor | None = getattr(optimizer, "found_inf", None)
        if overflow is not None and not any(has_listeners(engine, e) for e in _BEFORE + _AFTER):
            # Nobody listens, so it is left unread.
            self.skipped_updates = self.skipped_updates + (overflow > 0)
        elif overflow is not None and overflow.item():
            self.skip_update(engine, step, "overflow")
            return
        if any(has_listeners(engine, event) for event in _BEFORE):
            _unscale_for(optimizer)
        self._updating = True
        for event in _BEFORE:
            self.fire(engine, event, step)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        engine = self.attached_engine
        self._depth = max(self._depth - 1, 0)
        if engine is None or self.latest_step is None or self._depth or not self._updating:
            return
        self._stepped.add(optimizer)
        if len(self._stepped) == len(self.optimizers):
            self._stepped.clear()
            self._updating = False
            self.fire(engine, StepEvents.UPDATE_COMPLETED, self.latest_step)


@contextmanager
def _wrapping_step(scaler: GradScaler, around: Callable[[Optimizer], Any]) -> Iterator[None]:
    """Meanwhile, `scaler.step(optimizer)` runs inside `around(optimizer)`."""
    wrappers = vars(scaler).setdefault("step", partial(_wrapped_step, scaler, [])).args[1]
    wrappers.append(around)
    yield
    wrappers.remove(around)
    if not wrappers:
        del vars(scaler)["step"]


def _wrapped_step(
    scaler: GradScaler, wrappers: list[Any], optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        for around in wrappers:
            stack.enter_context(around(optimizer))
        return type(scaler).step(scaler, optimizer, *args, **kwargs)


def _unscale_for(optimizer: Optimizer) -> None:
    """Do the division that a fused optimizer's kernel would, and tell it that this is done."""
    scale: Tensor | None = getattr(optimizer, "grad_scale", None)
    if scale is None:
        return
    with torch.no_grad():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
    optimizer.grad_scale = None  # type: ignore[attr-defined]


def _then_once(closure: Callable[[], Any], action: Callable[[], None]) -> Callable[[], Any]:
    waiting = [action]

    def wrapped() -> Any:
        loss = closure()
        if waiting:
            waiting.pop()()
        return loss

    return wrapped
