"""One network of an engine whose step function stays as it is."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ignite_tb_ext._compat.ignite_compat import accumulation_steps, batch_options, is_running
from ignite_tb_ext._torch.hooks import is_observed
from ignite_tb_ext._torch.optimizers import Optimizers
from ignite_tb_ext.core import RunEvents, Stage
from ignite_tb_ext.core.attachments import handlers_of
from ignite_tb_ext.engine.ranks import refuse_uneven_join
from ignite_tb_ext.engine.replay import can_run_again
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.engine.unchanged.follower import Follower
from ignite_tb_ext.engine.unchanged.parts import Parts, optimizers_at_hand, parameters_of
from ignite_tb_ext.engine.unchanged.passes import copies_of_gradients, set_gradients
from ignite_tb_ext.engine.unchanged.rerun import Rerun
from ignite_tb_ext.engine.unchanged.watch import StepWatch
from ignite_tb_ext.engine.weighed import WeighedNetwork

_FOR_UPDATES = {Events.ITERATION_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED}


class StepEventsAdapter(WeighedNetwork):
    """Gives step events to an engine whose step function stays as it is.

    Handlers attach one by themselves for each network that they find in the step function. Attach
    your own to choose the networks or their names; then no others are looked for.

    Args:
        model: The network.
        optimizer: Its optimizer, or a list of them that the step function steps together.
        name: Names the network in tags. Attach one adapter for each network.
        scaler: The step function's `GradScaler`, should it not be found.

    Notes:
        - To check a batch's weight, the step function runs again now and then, on a few samples and
          with no update. It also does so to clip the last window of a stream. What it changes is
          undone, but a `print` happens again. With `GradientAccumulation(batch_weight=)` there is
          no check. There is none either if a handler makes the update; the loss's graph then
          decides. A handler's window spans epochs.
        - Control takes memory for a second copy of the gradients, and for a third between
          `backward` and the update. Watching copies them only when an observer is due.
        - Under accumulation with several networks, DDP's communication hook is bypassed. A loop of
          several updates in one iteration fills a window as several batches do.
        - Several backward passes before one update are added up as the loss. If the step
          accumulates by itself, its division by the number of batches is undone. If none is seen,
          the `loss` that it returns is logged.

    Examples:
        >>> from ignite.engine import create_supervised_trainer
        >>> trainer = create_supervised_trainer(model, optimizer, loss_fn)
        >>> StepEventsAdapter(model, optimizer, name="student").attach(trainer)
        >>> GradientStats(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [step for step, _ in sink.scalars["student/gradients/global_norm"]]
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
        if not all(hasattr(item, "register_step_pre_hook") for item in self.optimizers):
            raise TypeError(
                "StepEventsAdapter hooks a torch optimizer. For a wrapper, pass the one inside it."
            )
        self.scaler = scaler
        self._finds_scaler = scaler is None and len(self.optimizers) == 1
        self._hooks = ExitStack()
        self._on_all: RemovableHandle | None = None
        self._handler_events: set[Any] = set()
        self._met: WeakSet[Optimizer] = WeakSet()
        self.follower = Follower(self)
        self.is_updated_by_handler = False

    @property
    def loss_scale(self) -> float | None:
        scaler = self.follower.scaler or self.scaler
        step = self.latest_step
        if scaler and scaler.is_enabled() and not (step and step.autocast_dtype == torch.float16):
            return scaler.get_scale()
        return super().loss_scale

    @property
    def step_with_loss(self) -> Step | None:
        return self.follower.reported

    def register(self, engine: Engine) -> None:
        super().register(engine)
        self.task = Task(**batch_options(engine))
        self.follower.stated_window = accumulation_steps(engine)
        self._hook_optimizers()
        self._watch = StepWatch.of(engine)
        self._watch.add(self.follower)
        edges = Events.EPOCH_STARTED | Events.EPOCH_COMPLETED
        self.listen(engine, edges, self._follow_new_optimizers, Stage.REPORT)
        self.listen(engine, Events.EPOCH_STARTED, self._watch_all_optimizers)
        starts = Events.STARTED | Events.EPOCH_STARTED
        self.listen(engine, starts, partial(refuse_uneven_join, self), Stage.REPORT)
        self.listen(engine, RunEvents.RETURNING, self._stop_watching)
        self.listen(engine, RunEvents.RETURNING, self._watch.abandon, Stage.PREPARE)

    def unregister(self, engine: Engine) -> None:
        super().unregister(engine)
        self._hooks.close()
        self._stop_watching(engine)
        StepWatch.of(engine).remove(engine, self.follower)
        self._handler_events.clear()

    def prepare_run(self, engine: Engine) -> None:
        super().prepare_run(engine)
        # MONAI makes a new scaler in each `run`.
        found = getattr(engine, "scaler", None) or getattr(engine.state, "scaler", None)
        if self._finds_scaler and isinstance(found, GradScaler):
            self.scaler = found
        parts = self._watch.search(engine, self.follower, self.scaler)
        self._at_hand = optimizers_at_hand(engine)
        # In REINFORCE, for one, the update is made by a handler.
        events = {e for optimizer in self.optimizers for e in parts.events.get(optimizer, ())}
        is_in_step = not set(self.optimizers).isdisjoint(parts.in_step)  # if only to read its rate
        events &= {Events.EPOCH_COMPLETED} if is_in_step else _FOR_UPDATES
        for event in events - self._handler_events:
            self.listen(engine, event, self._open_handlers, Stage.USER)
            self.listen(engine, event, self._watch.close, Stage.REPORT)
        self._handler_events |= events
        self.is_updated_by_handler = bool(events) and not is_in_step

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self.follower.reset()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.follower.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.follower.load_state_dict(state)

    def run_again(
        self, template: Step, earlier: int, context: AbstractContextManager[Any], batch: Any
    ) -> tuple[Step, Any]:
        return Rerun(self, self._watch.parts, template).loss(context, batch)

    def window_state(self) -> dict[str, Any]:
        with self.follower.held.showing(self.follower.held.kept):
            return super().window_state()

    def load_window(self, state: Mapping[str, Any] | None) -> None:
        super().load_window(state)
        self.follower.held.clear()
        self.follower.held.kept = None if state is None else self.follower.held.held()

    def close_window(self, *, drop: bool = False) -> None:
        """Apply or `drop` a window whose end was not foreseen, such as a stream's last.

        The step function runs again, so that it can clip. If it clips and cannot run again, the
        window stays open. One that a handler fills goes on from epoch to epoch.
        """
        if not self.window.batches:
            return
        engine, step = self.require_engine(), self.follower.reported
        # One call may clip all the networks that a backward pass has reached.
        adapters = handlers_of(engine, StepEventsAdapter)
        reports = ((adapter, adapter.follower.reported) for adapter in adapters)
        sharing = [a for a, own in reports if step and own and own.passes == step.passes]
        due = [a for a in sharing or [self] if a.prepare_last_update(engine, drop=drop)]
        true = copies_of_gradients(p for adapter in due for p in adapter.parameters.values())
        edited: dict[Tensor, Tensor] = {}
        for adapter in due if self._can_rerun(engine) else ():
            assert adapter.follower.reported is not None
            with suppress(LookupError):
                rerun = Rerun(adapter, self._watch.parts, adapter.follower.reported)
                edited |= rerun.edited(adapter.follower.batch, true)
        for adapter in due:
            if edited:
                set_gradients(adapter.parameters.values(), edited)
            follower, wrappers = adapter.follower, self._watch.parts.wrappers
            for optimizer in adapter.optimizers:
                outer = (w for w in wrappers if follower.optimizer_in(w) is optimizer)
                follower.step_wrapper(engine, next(outer, optimizer).step)
            follower.held.is_due = False

    def prepare_last_update(self, engine: Engine, *, drop: bool) -> bool:
        """Part of `close_window`. Returns whether the optimizers are to step."""
        follower, held = self.follower, self.follower.held
        if not self.window.batches or (follower.is_in_handlers and is_running(engine)):
            return False
        if follower.edits_gradients and not (drop or self._can_rerun(engine)):
            return False
        step = follower.reported or Step(self, engine.state.iteration)  # None after a resume
        held.take_back()
        held.clear()
        self.weigher.end_window()
        self.window.check_finite |= follower.scaler is not None
        reason = "incomplete" if drop else self.window.close(step, step.iteration)
        if reason is not None:
            self.window.discard()
            self.skip_update(engine, step, reason)
            return False
        follower.prepare_update(engine, step)
        return True

    def _can_rerun(self, engine: Engine) -> bool:
        step = self.follower.reported
        return bool(step and step.passes and not self.follower.is_in_handlers) and can_run_again(
            engine
        )

    def _open_handlers(self, engine: Engine) -> None:
        """Beside a step function that trains, a handler's backward pass has another purpose."""
        if not self.follower.has_stepped:
            self._watch.open_handlers(engine)

    def _hook_optimizers(self) -> None:
        self._hooks.close()
        for optimizer in self.optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_step))

    def _watch_all_optimizers(self, engine: Engine) -> None:
        """Once for a run, since each new hook has a compiled optimizer compiled again."""
        self._on_all = self._on_all or register_optimizer_step_pre_hook(self._before_any_step)

    def _stop_watching(self, engine: Engine) -> None:
        if self._on_all is not None:
            self._on_all.remove()
        self._on_all = None

    def _before_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Torch calls this before the optimizer's own hooks, so those can still be added."""
        if not (
            torch.compiler.is_compiling() or optimizer in self._at_hand or optimizer in self._met
        ):
            self._met.add(optimizer)
            is_ours = not set(self.parameters.values()).isdisjoint(parameters_of(optimizer))
            if is_ours and self.follower.is_watched:  # else it may be a handler's, for a while
                self._follow_new_optimizers(self.require_engine())

    def _follow_new_optimizers(self, engine: Engine) -> None:
        """A script may make a new optimizer, as it unfreezes layers."""
        if (at_hand := optimizers_at_hand(engine)) == self._at_hand:
            return
        if not self.is_found and set(self.optimizers) <= set(at_hand):  # the script has named them
            self._at_hand = at_hand
            return
        own = set(self.model.parameters())
        for found in Parts(engine).networks():
            if found.optimizers != self.optimizers and own == set(found.model.parameters()):
                self.optimizers = found.optimizers
                self._hook_optimizers()
        self.prepare_run(engine)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        engine = self.attached_engine
        if not (
            engine
            and is_running(engine)
            and is_observed()
            and self.follower.enter(engine, optimizer)
        ):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if closure is None:
            self.follower.start_update(engine, optimizer)
            return None
        # The backward pass is yet to come, inside the closure.
        announcing = _then_once(closure, lambda: self.follower.start_update(engine, optimizer))
        if len(args) > 1:
            return (args[0], announcing, *args[2:]), kwargs
        return args, {**kwargs, "closure": announcing}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (engine := self.attached_engine) is not None and is_observed():
            self.follower.leave(engine, optimizer)


def _then_once(closure: Callable[[], Any], action: Callable[[], None]) -> Callable[[], Any]:
    waiting = [action]

    def wrapped() -> Any:
        loss = closure()
        if waiting:
            waiting.pop()()
        return loss

    return wrapped
