"""Turning one network's backward passes and optimizer steps into step events."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ignite_tb_ext._compat.torch_compat import tensor_version
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.core.listeners import has_listeners
from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.step import SkipReason, Step
from ignite_tb_ext.engine.unchanged.forward import ForwardWatch
from ignite_tb_ext.engine.unchanged.held_window import HeldWindow
from ignite_tb_ext.engine.unchanged.parts import NAME_EACH, AmbiguousError
from ignite_tb_ext.engine.unchanged.passes import (
    BackwardPass,
    PassMark,
    copies_of_gradients,
    set_gradients,
)
from ignite_tb_ext.engine.weighed import WeighedNetwork

_BEFORE = (StepEvents.BACKWARD_COMPLETED, StepEvents.UPDATE_STARTED)
_AFTER = (StepEvents.UPDATE_COMPLETED, StepEvents.UPDATE_SKIPPED)
_SHOWING = (StepEvents.BATCH_ACCUMULATED, StepEvents.BACKWARD_COMPLETED)


class Follower:
    """Follows what the script does to one network.

    A batch may have several backward passes. Those count that the script does not clear before
    the optimizer steps.

    Attributes:
        step: The one that has started, until its batch ends.
        reported: The latest whose loss counts.
        mark: Of the latest pass, until an update.
        not_own: The places of the passes whose gradients the script has been seen to clear.
        scaler: The script's, if it has been seen to scale this network's loss.
        batch: That of `reported`, if handlers control the step.
        is_controlled: Whether they do.
        is_watched: Whether the step function is running, or the handlers that update in its place.
        is_in_handlers: Whether the latest batch ended in a handler, and not in the step function.
        edits_gradients: Whether the script may clip, or otherwise change gradients by itself.
        updates_in_scope: How often the script has stepped, in this call of its step function.
        usual_updates: How often it did in the last call in which it did.
        own_window: The most iterations from one of its updates to the next; 0 before the first.
        stated_window: That number, if Ignite's own step has been told it.
        has_stepped: Whether the step function itself has called for an update.
        divides: Whether it has divided a loss by the length of its own window.
    """

    def __init__(self, network: WeighedNetwork) -> None:
        self.network = network
        self.held = HeldWindow(network.window)
        self.forward = ForwardWatch(network.model)
        self.scaler: GradScaler | None = None
        self.stated_window = 0
        self.reset()

    def reset(self) -> None:
        self.held.clear()
        self.step: Step | None = None
        self.reported: Step | None = None
        self.mark: PassMark | None = None
        self.batch: Any = None
        self.is_controlled = self.is_watched = self._has_edited_true = False
        self.updates_in_scope = 0
        self._true: dict[Tensor, Tensor] | None = None
        self._ended: Step | None = None  # waits for its update
        self._updating: Step | None = None
        self._stepped: set[Optimizer] = set()  # of a list of optimizers, those done this update
        self._depth = self._depth_at = self.optimizer_steps = 0
        self._is_in_wrapper = False
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        habits = self.network.accumulates_itself, self.is_in_handlers, self.edits_gradients
        state = {"not_own": sorted(self.not_own), "habits": [*habits, self.usual_updates]}
        return state | {"own_window": self.own_window, "seen": [self.has_stepped, self.divides]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.not_own, self.own_window = set(state.get("not_own", ())), state.get("own_window", 0)
        self.has_stepped, self.divides = state.get("seen", (False, False))
        *habits, self.usual_updates = state.get("habits", (False, False, False, 1))
        self.network.accumulates_itself, self.is_in_handlers, self.edits_gradients = habits

    def optimizer_in(self, wrapper: Any) -> Optimizer | None:
        """The network's optimizer that this one is, or passes its step on to."""
        groups = wrapper.param_groups
        return next((own for own in self.network.optimizers if own.param_groups is groups), None)

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0

    @property
    def is_in_update(self) -> bool:
        """Whether an optimizer is stepping, which may call its closure again."""
        return self._depth > 0 and self._updating is not None

    def start(self, engine: Engine) -> Step:
        network = self.network
        opens_window = network.window.is_empty and (self.is_controlled or self.mark is None)
        step = self.step = Step(network, engine.state.iteration, opens_window)
        network.fire(engine, StepEvents.STEP_STARTED, step)
        if not (step.inputs is step.target is step.loss_fn is None):
            raise RuntimeError(
                f"A handler has set the inputs, the target or the loss of {network.name!r}, which "
                "the step function would ignore. Step through a Stepper, or use create_trainer()."
            )
        return step

    def forget_passes(self, place: str, *, is_same_scope: bool) -> bool:
        """The script has cleared the gradients. Returns whether that has shown something new."""
        mark, step, self.mark, self._true = self.mark, self.step, None, None
        if step is not None:
            step.loss, step.passes, step.penalties, step.loss_terms = None, [], [], {}
            step.regularizers = ()
        if mark is None or mark.is_stray or mark.place in ("", place):
            return False
        if mark.is_shared or is_same_scope:
            self.not_own.add(mark.place)
        return mark.is_shared or is_same_scope

    def note_loss(self, engine: Engine, step: Step, backward: BackwardPass) -> list[Tensor]:
        """Call this before a pass. Returns the penalties to add to it."""
        step.passes.append(backward.number)
        self.scaler = backward.scaler
        if step.loss is not None or backward.loss is None:
            return []
        network, window = self.network, self.stated_window or self.own_window
        window *= window > 1 or not network.accumulates_itself  # the first may have been short
        step.loss, fraction = backward.loss, backward.fraction(window)
        self.divides |= fraction == window > 1
        network.fraction = fraction if self.divides or not window else 1
        network.fire(engine, StepEvents.LOSS_COMPLETED, step)
        is_added = network.accumulates_itself and self.mark is not None and not self.mark.is_stray
        if step.penalties and is_added and not self.stated_window:
            raise RuntimeError(
                "The step function accumulates gradients by itself, so a penalty's share of each "
                "batch is not known. Add it to your loss, or use GradientAccumulation."
            )
        return (
            [penalty / window for penalty in step.penalties]
            if self.stated_window > 1
            else step.penalties
        )

    def note_gradients(self, engine: Engine, step: Step) -> None:
        """Call this after a pass. The script may clip before it is known to be the batch's last."""
        vars(engine.state)["step"] = step  # listeners go by it, to say whether they would hear
        self._true = None
        if has_listeners(engine, _SHOWING[1]) or has_listeners(engine, _SHOWING[0]):
            self._true = copies_of_gradients(self.network.parameters.values())
            self._true_scale = self.scaler.get_scale() if self.scaler else 1.0

    def end_batch(self, engine: Engine) -> None:
        """The passes so far count."""
        step, self.step = self.step, None
        if step is None or not step.passes:
            self.step = step
            return
        self.reported = self._ended = step
        vars(engine.state)["step"] = step
        if self._true is None:
            self.network.fire(engine, StepEvents.BATCH_ACCUMULATED, step)
            return
        pending = self.held.pending
        with self._showing(self._true) if pending is None else self.held.showing(pending):
            self.network.fire(engine, StepEvents.BATCH_ACCUMULATED, step)

    def prepare_update(self, engine: Engine, step: Step) -> None:
        """The optimizers are about to step, with no call of the script's."""
        scaler, self.scaler = self.scaler, None  # the gradients are unscaled
        self.note_gradients(engine, step)
        self.scaler, self._ended, self.held.is_due = scaler, step, True

    def drop_true_gradients(self) -> None:
        self._true = self._ended = None

    def enter(self, engine: Engine, optimizer: Optimizer) -> bool:
        """An optimizer is about to step. Returns whether that begins an update."""
        # A subclass that calls `super().step()` runs the hooks once for each class.
        self._depth = self._depth + 1 if self._depth_at == engine.state.iteration else 1
        self._depth_at, self.optimizer_steps = engine.state.iteration, self.optimizer_steps + 1
        return self._depth == 1 and self.begins_update(optimizer)

    def begins_update(self, optimizer: Optimizer) -> bool:
        network = self.network
        # An update between two steps, beside those of the step function, is the script's own.
        is_extra = not self.is_watched and network.attempted_updates and network.window.is_empty
        if self.is_controlled and not (self.held.is_due or is_extra):
            raise RuntimeError(
                f"The optimizer of {network.name!r} steps where it cannot be held back. Call "
                "optimizer.step() in the step function, after the backward pass, and make a new "
                "optimizer only between epochs."
            )
        if not self._stepped or optimizer in self._stepped:
            self._stepped.clear()
            return True
        if self.mark is not None and network.is_found:
            raise AmbiguousError(
                "The model's optimizers step after different backward passes, as those of several "
                f"networks do. {NAME_EACH}"
            )
        return False

    def start_update(self, engine: Engine, optimizer: Optimizer) -> None:
        if self._is_in_wrapper:  # it may step more than once
            self.end_update(engine)
        is_edited = self._is_edited()
        network, step = self.network, self._end_for_update(engine)
        # A scaler leaves it to a fused optimizer to unscale, and to skip on overflow.
        overflow: Tensor | None = getattr(optimizer, "found_inf", None)
        if overflow is not None and not any(has_listeners(engine, e) for e in _BEFORE + _AFTER):
            # Nobody listens, so it is left unread.
            network.skipped_updates = network.skipped_updates + (overflow > 0)
        elif overflow is not None and overflow.item():
            self._ended = step
            self.skip(engine, optimizer, "overflow")
            return
        if overflow is not None and any(has_listeners(engine, event) for event in _BEFORE):
            _unscale_for(optimizer)
        self._updating, true, self._true = step, self._true, None
        if true is None:
            network.fire(engine, StepEvents.BACKWARD_COMPLETED, step)
        elif self._show_true(engine, step, true) and is_edited:
            network.refuse(
                f"A handler of BACKWARD_COMPLETED changes the gradients of {network.name!r}, which "
                "undoes the step function's own clipping or masking. Move it to UPDATE_STARTED."
            )
        network.fire(engine, StepEvents.UPDATE_STARTED, step)

    def skip(self, engine: Engine, optimizer: Optimizer | None, reason: SkipReason) -> None:
        step, self._true = self._end_for_update(engine), None
        self.network.skip_update(engine, step, reason)
        if optimizer is not None:
            self.note_stepped(engine, optimizer)

    def leave(self, engine: Engine, optimizer: Optimizer) -> None:
        """An optimizer has stepped."""
        if self._depth:
            self._depth -= 1
            if not self._depth:
                self.note_stepped(engine, optimizer)

    def note_stepped(self, engine: Engine, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        if len(self._stepped) == len(self.network.optimizers) and not self._is_in_wrapper:
            self.end_update(engine)

    def step_wrapper(self, engine: Engine, step: Any, *args: Any, **kwargs: Any) -> Any:
        """A wrapper may write into the weights after its optimizer has, as Lookahead does."""
        was_in_wrapper, self._is_in_wrapper = self._is_in_wrapper, True
        try:
            result = step(*args, **kwargs)
        finally:
            self._is_in_wrapper = was_in_wrapper
        for optimizer in [*self._stepped][:1]:
            self.note_stepped(engine, optimizer)
        return result

    def end_update(self, engine: Engine) -> bool:
        """Returns whether one was under way for which some of the optimizers have not stepped."""
        step, self._updating = self._updating, None
        is_partial = 0 < len(self._stepped) < len(self.network.optimizers)
        self._stepped.clear()
        if step is not None:
            self.network.fire(engine, StepEvents.UPDATE_COMPLETED, step)
        return is_partial

    def abandon(self) -> None:
        """An exception has ended the step function."""
        if self.held.pending is not None:
            self.held.roll_back()
        self.step = self.mark = self._true = self._ended = self._updating = None
        self._depth, self.held.is_due = 0, False
        self._stepped.clear()

    def _is_edited(self) -> bool:
        """Whether the script has changed the gradients' values, if a handler may undo that."""
        if self._true is None or self.scaler or not (self.mark and self.mark.is_changed):
            return False
        if self.network.attempted_updates and not self._has_edited_true:
            return False  # which spares reading them
        pairs = ((p.grad, true) for p, true in self._true.items() if not true.is_sparse)
        return not all(own is not None and own.equal(true) for own, true in pairs)

    def _end_for_update(self, engine: Engine) -> Step:
        self.end_batch(engine)
        step = self._ended or self.step or Step(self.network, engine.state.iteration)
        if self.mark is not None and self.mark.is_stray and not self.mark.is_gone:
            self.not_own.discard(self.mark.place)
        self.mark = self._ended = None
        if self.network.updated_at is not None or not self.network.attempted_updates:
            gap = engine.state.iteration - (self.network.updated_at or 0)
            self.own_window = max(self.own_window, gap)
        self.network.updated_at = engine.state.iteration
        self.updates_in_scope += 1
        vars(engine.state)["step"] = step
        return step

    def _show_true(self, engine: Engine, step: Step, true: dict[Tensor, Tensor]) -> bool:
        """Fire `BACKWARD_COMPLETED` with the gradients as they were before the script had them.

        Returns whether a handler has changed any.
        """
        with self._showing(true):
            gradients.multiply(true, 1 / self._true_scale)
            before = [(p, p.grad, tensor_version(p.grad)) for p in true if p.grad is not None]
            self.network.fire(engine, StepEvents.BACKWARD_COMPLETED, step)
            edited = {p: p.grad for p, g, v in before if p.grad is not g or tensor_version(g) != v}
        set_gradients(edited, edited)  # type: ignore[arg-type]
        self._has_edited_true |= bool(edited)
        return bool(edited)

    @contextmanager
    def _showing(self, shown: dict[Tensor, Tensor]) -> Iterator[None]:
        parameters = self.network.parameters.values()
        with gradients.set_aside(parameters):
            set_gradients(parameters, shown)
            yield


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
