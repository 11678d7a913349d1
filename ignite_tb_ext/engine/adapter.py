"""Step events for an engine whose step function stays as it is."""

from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.network import Network, Optimizers
from ignite_tb_ext.engine.order import is_heard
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
        if not all(hasattr(each, "register_step_pre_hook") for each in self.optimizers):
            raise TypeError(
                "StepEventsAdapter hooks a torch optimizer. For a wrapper, pass the one inside it."
            )
        self.scaler = scaler
        self._finds_scaler = scaler is None and len(self.optimizers) == 1
        self._hooks: list[RemovableHandle] = []
        self._stepped: set[Optimizer] = set()  # of a list of optimizers, those done this update
        self._updating = False
        self._depth = self._depth_at = 0

    def register(self, engine: Engine) -> None:
        super().register(engine)
        for optimizer in self.optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))
        if self.scaler is not None:
            _WatchedStep.of(self.scaler).adapters.append(self)

    def unregister(self, engine: Engine) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self.scaler is not None:
            _WatchedStep.of(self.scaler).forget(self)

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self._stepped.clear()
        self._depth = 0

    def _prepare(self, engine: Engine) -> None:
        """MONAI makes a new scaler in each `run`."""
        found = getattr(engine, "scaler", None) or getattr(engine.state, "scaler", None)
        if self._finds_scaler and isinstance(found, GradScaler) and found is not self.scaler:
            if self.scaler is not None:
                _WatchedStep.of(self.scaler).forget(self)
            self.scaler = found
            _WatchedStep.of(found).adapters.append(self)

    def _loss_scale(self) -> float | None:
        return self.scaler.get_scale() if self.scaler and self.scaler.is_enabled() else None

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> _Call | None:
        engine = self._engine
        if engine is None or not _compat.is_running(engine):
            return None
        # A subclass that calls `super().step()` runs the hooks once for each class.
        self._depth = self._depth + 1 if self._depth_at == engine.state.iteration else 1
        self._depth_at = engine.state.iteration
        if self._depth > 1:
            return None
        if self._stepped and optimizer not in self._stepped:
            return None
        self._stepped.clear()
        step = self._step = Step(self, engine.state.iteration)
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
        if overflow is not None and not any(is_heard(engine, e) for e in _BEFORE + _AFTER):
            self._skipped = self._skipped + (overflow > 0)  # nobody listens, so leave it unread
        elif overflow is not None and overflow.item():
            self._skip(engine, step)
            return
        if any(is_heard(engine, event) for event in _BEFORE):
            _unscale_for(optimizer)
        self._updating = True
        for event in _BEFORE:
            self._fire(engine, event, step)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        engine = self._engine
        self._depth = max(self._depth - 1, 0)
        if engine is None or self._step is None or self._depth or not self._updating:
            return
        self._stepped.add(optimizer)
        if len(self._stepped) == len(self.optimizers):
            self._stepped.clear()
            self._updating = False
            self._fire(engine, StepEvents.UPDATE_COMPLETED, self._step)

    def _skip(self, engine: Engine, step: Step) -> None:
        self._skipped = self._skipped + 1
        step.skip_reason = "overflow"
        self._fire(engine, StepEvents.UPDATE_SKIPPED, step)


class _WatchedStep:
    """Stands in for one scaler's `step`: on overflow it calls no optimizer, so no hook fires."""

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = scaler
        self.adapters: list[StepEventsAdapter] = []

    @classmethod
    def of(cls, scaler: GradScaler) -> "_WatchedStep":
        watched: _WatchedStep = vars(scaler).setdefault("step", cls(scaler))
        return watched

    def forget(self, adapter: StepEventsAdapter) -> None:
        self.adapters = [other for other in self.adapters if other is not adapter]
        if not self.adapters:
            del vars(self.scaler)["step"]

    def __call__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = {each: each._step for each in self.adapters if optimizer in each.optimizers}
        result = type(self.scaler).step(self.scaler, optimizer, *args, **kwargs)
        for adapter, step in before.items():
            engine = adapter._engine
            if adapter._step is step and engine is not None and _compat.is_running(engine):
                adapter._step = Step(adapter, engine.state.iteration)
                adapter._skip(engine, adapter._step)
        return result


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
