"""Watching a script's own step function, and telling each network of its backward passes."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from ignite.engine import Engine
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ignite_tb_ext._compat.ignite_compat import (
    enclosing_engines,
    step_function,
    step_wrapper,
    wrap_step_function,
)
from ignite_tb_ext._compat.torch_compat import is_fsdp
from ignite_tb_ext._torch.autograd import hides_leaves
from ignite_tb_ext._torch.methods import Replaced
from ignite_tb_ext.core import RunEvents, StepEvents
from ignite_tb_ext.core.links import announce
from ignite_tb_ext.core.listeners import has_listeners
from ignite_tb_ext.engine.step import kept_loss
from ignite_tb_ext.engine.unchanged.follower import Follower
from ignite_tb_ext.engine.unchanged.interception import (
    intercept_backward,
    release_backward,
)
from ignite_tb_ext.engine.unchanged.parts import Parts, parameters_of
from ignite_tb_ext.engine.unchanged.passes import BackwardPass, PassMark, Scaling
from ignite_tb_ext.engine.unchanged.takeover import Takeover, asks_for_control


class StepWatch:
    """Is called in place of the step function, for all of an engine's adapters.

    What it patches lasts for one *scope*: a call of the step function, or of those handlers of
    the user's that may make an update.
    """

    def __init__(self, engine: Engine) -> None:
        self.watched_step = step_function(engine)
        self._followers: list[Follower] = []
        self._others: set[Tensor] = set()  # the parameters of optimizers that have no adapter
        self._engine: Engine | None = None  # while a scope is open
        self._patches: ExitStack | None = None
        self._takeover: Takeover | None = None
        self._scaling: Scaling | None = None
        self._scalers: list[GradScaler] = []

    @staticmethod
    def of(engine: Engine) -> "StepWatch":
        """The engine's, which it is given if need be."""
        watch: StepWatch = step_wrapper(engine) or StepWatch(engine)
        wrap_step_function(engine, watch)
        return watch

    def add(self, follower: Follower) -> None:
        self._followers = sorted([*self._followers, follower], key=lambda f: f.network.name)

    def remove(self, engine: Engine, follower: Follower) -> None:
        self._followers = [other for other in self._followers if other is not follower]
        if not self._followers:
            self.abandon(engine)
            wrap_step_function(engine, None)

    def search(self, engine: Engine, follower: Follower, scaler: GradScaler | None) -> Parts:
        """Look for the step function's parts, as a run starts."""
        if follower is self._followers[0] or not hasattr(self, "parts"):
            self.parts = Parts(engine)
        named = (getattr(other.network, "scaler", None) for other in self._followers)
        known = filter(None, [*self.parts.scalers, scaler, *named])
        self._scalers = self.parts.scalers = [s for s in dict.fromkeys(known) if s.is_enabled()]
        held = {p for f in self._followers for p in f.network.parameters.values()}
        self._others = {p for o in self.parts.optimizers for p in parameters_of(o)} - held
        return self.parts

    def __call__(self, engine: Engine, batch: Any) -> Any:
        try:
            self._open(engine, is_step=True)
            output = self.watched_step(engine, batch)
            self.close(engine)
        except BaseException:
            self.abandon(engine)
            raise
        return output

    def open_handlers(self, engine: Engine) -> None:
        if self._engine is None:
            self._open(engine, is_step=False)

    def close(self, engine: Engine) -> None:
        if self._engine is None:
            return
        takeover = self._takeover
        self._release()
        if takeover is not None:
            takeover.finish()
        for follower in self._followers if self._is_step else ():
            follower.has_stepped |= follower.updates_in_scope > 0
        for follower in self._followers if takeover is None else ():
            follower.end_update(engine)
            mark = follower.mark
            if mark is not None and not (mark.is_shared and self._has_updated()):
                follower.network.accumulates_itself |= not (mark.is_stray or mark.is_cleared)
                follower.end_batch(engine)
        if self._passes and not self._is_step:
            announce(engine, RunEvents.TRAINED_IN_HANDLER)

    def abandon(self, engine: Engine) -> None:
        if self._engine is not None:
            self._release()
            for follower in self._followers:
                follower.abandon()

    def _open(self, engine: Engine, *, is_step: bool) -> None:
        self._is_step, self._passes, self._scaling = is_step, 0, None
        is_controlled = False
        for follower in self._followers:
            follower.updates_in_scope = 0
            if is_step:
                is_controlled |= asks_for_control(follower.start(engine), follower.network.window)
            else:
                is_controlled |= follower.is_controlled
        self._outer, self._engine = intercept_backward(self._backward), engine
        is_output_wanted = not is_controlled and has_listeners(engine, StepEvents.LOSS_COMPLETED)
        if is_controlled or is_output_wanted or self._scalers or self.parts.wrappers:
            patches = self._patches = ExitStack()
            for follower in self._followers:
                for wrapper in filter(follower.optimizer_in, self.parts.wrappers):
                    stand_in = partial(follower.step_wrapper, engine)
                    patches.enter_context(Replaced(wrapper, "step", stand_in))
            for scaler in self._scalers:
                patches.enter_context(Replaced(scaler, "scale", partial(self._scale, scaler)))
                patches.enter_context(Replaced(scaler, "step", self._step_through_scaler))
            for follower in self._followers if is_output_wanted else ():
                follower.forward.start(patches, partial(_note_output, follower))
            if is_controlled:
                self._takeover = Takeover(engine, self._followers, self.parts, is_step=is_step)
                self._takeover.start(patches)
        for follower in self._followers:
            follower.is_controlled, follower.is_watched = is_controlled, True

    def _release(self) -> None:
        patches, self._patches = self._patches, None
        self._engine = self._takeover = self._scaling = None
        release_backward(self._outer)
        for follower in self._followers:
            follower.is_watched = False
        if patches is not None:
            patches.close()

    def _has_updated(self) -> bool:
        return any(follower.updates_in_scope for follower in self._followers)

    def _backward(self, real: Any, *args: Any, **kwargs: Any) -> None:
        engine, scaling, self._scaling = self._engine, self._scaling, None
        if engine is None or next(enclosing_engines(), None) is not engine:
            return real(*args, **kwargs)  # type: ignore[no-any-return]
        backward = BackwardPass(self._passes, scaling, real, args, kwargs)
        self._passes += 1
        is_plain = len(self._followers) == 1 and not (self._others or self._takeover)
        reached = self._followers if is_plain else self._reached_by(backward)
        reached = [follower for follower in reached if not follower.is_in_update]
        is_shared = len(reached) > 1 or not (is_plain or self._others.isdisjoint(backward.leaves))
        place = "" if is_plain else f"{backward.place} of {len(reached)}"
        for follower in reached:
            self._settle_earlier(follower, place)
        owners = [follower for follower in reached if place not in follower.not_own]
        # In a GAN, the pass for one network goes through the other, which has just been updated.
        if is_shared and (self._others or not all(f.updates_in_scope for f in owners)):
            owners = [follower for follower in owners if not follower.updates_in_scope]
        if self._takeover is not None:
            self._takeover.backward(backward, owners)
        else:
            _let_pass(engine, backward, owners)
        for follower in reached:
            mark = follower.mark = PassMark(follower.network.groups)
            mark.place, mark.is_shared, mark.is_stray = place, is_shared, follower not in owners
        return None

    def _reached_by(self, backward: BackwardPass) -> list[Follower]:
        """The networks that the pass gives gradients to, the farthest from the loss first."""
        if len(self._followers) == 1 and not self._others:
            return self._followers
        depth = {leaf: at for at, leaf in enumerate(backward.leaves)}
        found = {}
        for follower in self._followers:
            model = follower.network.model
            # FSDP computes with stand-ins, and reentrant checkpointing hides the graph.
            if any(map(is_fsdp, model.modules())) or hides_leaves(backward.loss):
                found[follower] = -1
            own = (depth[p] for p in follower.network.parameters.values() if p in depth)
            if (farthest := max(own, default=None)) is not None:
                found[follower] = farthest
        return sorted(found, key=lambda follower: -found[follower])

    def _settle_earlier(self, follower: Follower, place: str) -> None:
        """Before a network's next pass, see what has become of its last."""
        if follower.mark is None:
            return
        if self._takeover is not None:
            self._takeover.settle(follower, place)
        elif follower.mark.is_cleared:
            is_same_scope = bool(follower.step and follower.step.passes)
            follower.forget_passes(place, is_same_scope=is_same_scope)

    def _scale(self, scaler: GradScaler, real: Any, outputs: Any) -> Any:
        scaled = real(outputs)
        self._scaling = scaler, outputs, scaled
        return scaled

    def _step_through_scaler(
        self, real: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """On overflow a scaler does not call the optimizer, so none of its hooks fires."""
        engine = self._engine
        follower = next((f for f in self._followers if f.optimizer_in(optimizer)), None)
        inner = None if follower is None else follower.optimizer_in(optimizer)
        if engine is None or follower is None or inner is None:
            return real(optimizer, *args, **kwargs)
        steps = follower.optimizer_steps
        result = real(optimizer, *args, **kwargs)
        if follower.optimizer_steps == steps and (
            follower.held.is_due or not follower.is_controlled
        ):
            if follower.begins_update(inner):
                follower.skip(engine, inner, "overflow")
            else:
                follower.note_stepped(engine, inner)
        return result


def _let_pass(engine: Engine, backward: BackwardPass, owners: list[Follower]) -> None:
    """Only watch the pass. The script's arithmetic stays as it is, apart from penalties."""
    steps, penalties = [], []
    for follower in owners:
        steps.append(step := follower.step or follower.start(engine))
        penalties += follower.note_loss(engine, step, backward)
    backward.run(penalties)
    for follower, step in zip(owners, steps, strict=True):
        if step.loss is backward.loss and step.loss is not None:
            step.loss = kept_loss(step.loss)
            step.penalties = [penalty.detach() for penalty in step.penalties]
        elif step.loss is not None and backward.loss is not None:
            step.loss = step.loss + backward.loss.detach()
        follower.note_gradients(engine, step)


def _note_output(follower: Follower, output: Any) -> None:
    if follower.step is not None:
        follower.step.output = output
