"""Doing the backward passes of a script's own step function, through its networks' windows."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._torch.batches import inputs_and_target
from ignite_tb_ext._torch.methods import Replaced
from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.unchanged.follower import Follower
from ignite_tb_ext.engine.unchanged.forward import autocast_depth, autocast_off, autocast_on
from ignite_tb_ext.engine.unchanged.gates import Gates
from ignite_tb_ext.engine.unchanged.habits import Habits, refuse, refuse_leftovers
from ignite_tb_ext.engine.unchanged.parts import Parts
from ignite_tb_ext.engine.unchanged.passes import BackwardPass, are_zero
from ignite_tb_ext.engine.unchanged.sharing import add_gradients, divided, share
from ignite_tb_ext.engine.weights.counts import checked_weight
from ignite_tb_ext.engine.window import Window


def asks_for_control(step: Step, window: Window) -> bool:
    """Whether handlers want of this step what the script's own arithmetic cannot give."""
    if step.weighted or step.check_finite or step.autocast_dtype is not None or window.batches:
        return True
    return step.window_size > 1 or step.loss_scale != 1


class Takeover:
    """Controls all of an engine's adapters for one scope, through their `Window`s."""

    def __init__(
        self, engine: Engine, followers: list[Follower], parts: Parts, *, is_step: bool
    ) -> None:
        self._engine, self._followers, self._parts = engine, followers, parts
        self._is_step = is_step
        self._precision = followers[0].step if is_step else None
        self._begun: set[Follower] = set()
        self._habits, self._recorders = Habits(), ExitStack()

    def start(self, patches: ExitStack) -> None:
        self._patches = patches
        if len(networks(self._engine)) > len(self._followers):
            refuse(self._followers[0], "has a Stepper for another network", "Give each one.")
        if self._precision is not None:
            if len({f.step.autocast_dtype for f in self._followers if f.step}) > 1:
                fix = "Leave only= out of MixedPrecision."
                refuse(self._followers[0], "runs all its networks in one precision", fix)
            patches.enter_context(autocast_on(self._precision))
            for other in self._parts.engines:
                if other is not self._engine:
                    patches.enter_context(Replaced(other, "run", self._in_full_precision))
        self._depth = autocast_depth()
        patches.enter_context(self._recorders)
        for follower in self._followers:
            if self._is_step and follower.step is not None:
                self._begin(follower, follower.step, is_ahead=True)
            else:
                patches.enter_context(follower.network.replicas.unsynchronised())
            self._habits.watch_gradients(follower, patches)
            follower.forward.start(patches, partial(self._note_output, follower))
        gates = Gates(self._engine, self._followers, self._arrive_at_update, self._full_precision)
        gates.install(self._parts, patches)

    def finish(self) -> None:
        """The scope has ended. Passes that no update has followed do not count."""
        for follower in self._followers:
            held, network = follower.held, follower.network
            if follower.end_update(self._engine):
                refuse(follower, "steps only some of the network's optimizers")
            if held.pending is not None:
                # A script may leave out an update that has overflowed, and the scale must fall.
                if network.window.check_finite and not (follower.mark and follower.mark.is_shared):
                    with gradients.set_aside(network.parameters.values()):
                        assert follower.step is not None
                        follower.step.closes_window = True
                        held.take_back()
                        held.hand_over(follower.step, 1, may_close=True)
                if held.skip_reason is not None:
                    self._commit(follower)
                else:
                    self._habits.require_same_weights(
                        follower, "updates the weights without its optimizer"
                    )
                    held.roll_back()
                    follower.step = None
                    follower.drop_true_gradients()
            if follower in self._begun:
                network.weigher.drop_pass()
            held.is_due = False
            follower.usual_updates = follower.updates_in_scope or follower.usual_updates

    def settle(self, follower: Follower, place: str) -> None:
        """Before a network's next pass, see what has become of its last."""
        mark, held = follower.mark, follower.held
        assert mark is not None
        is_pending = held.pending is not None and not mark.is_stray
        is_cleared = are_zero(follower.network.parameters.values())
        if is_cleared and is_pending and not mark.is_changed:  # they may have been zero all along
            with held.showing(held.pending):
                is_cleared = not are_zero(follower.network.parameters.values())
        if is_cleared:
            if is_pending:
                self._habits.note_clearing(follower)
            if held.pending is not None:
                held.roll_back()
            is_same_scope = bool(follower.step and follower.step.passes)
            if follower.forget_passes(place, is_same_scope=is_same_scope):
                for other in self._followers:  # what they have checked may not be their loss
                    other.network.weigher.forget()
        elif is_pending and mark.is_changed:
            refuse(follower, "changes the gradients between two of its backward passes")
        elif not (
            is_pending or place in follower.not_own or (mark.is_shared and mark.place == place)
        ):
            refuse_leftovers(follower)

    def backward(self, backward: BackwardPass, owners: list[Follower]) -> None:
        self._recorders.close()
        self._in_full_precision(
            partial(self._add, backward, owners) if owners else partial(backward.run, [])
        )

    def _add(self, backward: BackwardPass, owners: list[Follower]) -> None:
        if backward.loss is None or backward.arguments.get("create_graph"):
            refuse(owners[0], "calls backward with create_graph, or on what is no scalar")
        scale = 1.0 if backward.scaler is None else backward.scaler.get_scale()
        steps: dict[Follower, Step] = {}
        for follower in owners:
            step = steps[follower] = follower.step or follower.start(self._engine)
            if follower not in self._begun:
                self._begin(follower, step, is_ahead=False)
            follower.held.take_back()
            window = follower.network.window
            if window.is_empty and backward.scaler and step.autocast_dtype != torch.float16:
                step.loss_scale = window.loss_scale = scale
                step.can_lower_scale = window.can_lower_scale = True
            step.backward_options = {
                k: backward.arguments.get(k) for k in ("inputs", "retain_graph")
            }
        if len(owners) == 1:
            habit = "changes the weights between two backward passes, as SAM and FGM do"
            self._habits.require_same_weights(owners[0], habit)
        first = max(owners, key=lambda follower: follower.network.window.size)
        penalties = {f: f.note_loss(self._engine, steps[f], backward) for f in owners}
        others = [follower for follower in owners if follower is not first]
        shared = self._add_to_first(first, backward, [p for f in others for p in penalties[f]])
        for follower in others:
            share(follower, steps[follower], first, backward.loss, shared)
        for follower, step in steps.items():
            state = self._engine.state
            is_last = follower.updates_in_scope + 1 >= follower.usual_updates
            may_close = is_last and (self._is_step or state.epoch == state.max_epochs)
            follower.held.hand_over(step, scale, may_close=may_close)
            follower.note_gradients(self._engine, step)
            self._habits.note_gradients(follower)

    def _add_to_first(
        self, first: Follower, backward: BackwardPass, penalties: list[Tensor]
    ) -> dict[Tensor, Tensor]:
        """Make the one real pass. Returns the gradients, at their own size, of other networks."""
        network, step, loss = first.network, first.step, backward.loss
        assert step is not None
        assert loss is not None
        own = set(network.parameters.values())
        trained = dict.fromkeys(p for f in self._followers for p in f.network.parameters.values())
        others = dict.fromkeys(p for p in (*trained, *backward.leaves) if p not in own)

        def add(one: Step) -> Tensor:
            for tensor in others:  # earlier passes may be repeated
                tensor.grad = None
            return network.window.add(one)

        with gradients.set_aside(others):
            if len(step.passes) > 1:
                network.window.add_more(step, loss, penalties)
                network.weigher.examine_more(step)
            else:
                step.penalties += penalties
                network.window.stated_sum = False
                step.given_weight = self._weight(first, step, loss)
                is_weighed = network.window.combines and self._is_step
                step.loss = network.weigher.add(step, add) if is_weighed else add(step)
            factor = step.backward_factor
            found = {p: divided(p.grad, factor) for p in others if p.grad is not None}
        # What no window collects gets the gradient that it would have had without handlers.
        collected = {
            p
            for f in self._followers
            if f.step and f.step.passes[-1:] == [backward.number]
            for p in f.network.parameters.values()
        }
        scale = 1.0 if backward.scaler is None else backward.scaler.get_scale()
        add_gradients({p: g for p, g in found.items() if p not in collected}, scale)
        self._habits.note_pass(first, trained)
        return found

    def _weight(self, follower: Follower, step: Step, loss: Tensor) -> Any:
        weigher = follower.network.weigher
        if not step.weighted and step.window_size == 1:  # the ranks count as the script has them
            return weigher.stated(1)
        if step.batch_weight is None:
            return weigher.read(step, loss, step.output if self._is_step else None, self._batch)
        batch = inputs_and_target(self._engine.state.batch)
        return weigher.stated(checked_weight(step.batch_weight(*batch)))

    @property
    def _batch(self) -> Any:
        return self._engine.state.batch if self._is_step else None

    def _begin(self, follower: Follower, step: Step, *, is_ahead: bool) -> None:
        """Unless this `is_ahead` of the forward pass, DDP has been told not to average."""
        network, window = follower.network, follower.network.window
        if window.is_empty:
            with gradients.set_aside(network.parameters.values()):
                network.open_window(step)
        step.window_size, step.loss_scale = window.size, window.loss_scale
        window.averages_late = not is_ahead or len(self._followers) > 1
        self._begun.add(follower)
        if not window.combines:
            return
        is_weighed = self._is_step and not follower.is_in_handlers
        recorder = network.weigher.begin(step) if is_weighed else None
        if is_ahead:
            self._patches.enter_context(window.synchronisation() or nullcontext())
            self._recorders.enter_context(recorder or nullcontext())

    def _commit(self, follower: Follower) -> None:
        held, network = follower.held, follower.network
        self._habits.check_update(follower, self._batch)
        follower.edits_gradients |= follower.mark is not None and follower.mark.is_changed
        follower.is_in_handlers, follower.batch = not self._is_step, self._batch
        follower.end_batch(self._engine)
        held.commit()
        self._begun.discard(follower)
        if held.is_full:
            network.weigher.end_window()
        if held.skip_reason is not None:
            follower.skip(self._engine, None, held.skip_reason)
        elif not held.is_full:
            follower.drop_true_gradients()
            follower.mark, follower.updates_in_scope = None, follower.updates_in_scope + 1

    def _arrive_at_update(self, follower: Follower) -> None:
        mark, held = follower.mark, follower.held
        parameters = follower.network.parameters.values()
        if mark is not None and mark.is_gone and all(p.grad is None for p in parameters):
            self.settle(follower, mark.place)
        elif held.pending is not None and not (mark and mark.is_stray):
            self._commit(follower)
            self._patches.enter_context(follower.network.replicas.unsynchronised())
        elif held.is_due or (follower.updates_in_scope and mark is None):
            return  # another of the network's optimizers has come first
        elif not are_zero(parameters):
            refuse_leftovers(follower)

    def _in_full_precision(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        was_busy, self._habits.is_busy = self._habits.is_busy, True
        try:
            with self._full_precision():
                return real(*args, **kwargs)
        finally:
            self._habits.is_busy = was_busy

    def _full_precision(self) -> Any:
        return nullcontext() if self._precision is None else autocast_off(self._precision)

    def _note_output(self, follower: Follower, output: Any) -> None:
        step = follower.step
        if step is None or self._habits.is_busy:
            return
        if step.autocast_dtype is not None and autocast_depth() > self._depth:
            fix = "Take that block out, or leave MixedPrecision out."
            refuse(follower, "calls the model in an autocast block of its own, enabled or not", fix)
        step.output = output
