"""Noticing the habits of a step function under which handlers could not give the right result."""

from collections.abc import Container
from contextlib import ExitStack
from typing import NoReturn

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import unserializable_hook

from ignite_tb_ext.engine.gradients import Mark
from ignite_tb_ext.engine.unchanged.follower import Follower
from ignite_tb_ext.state.fingerprints import fingerprint

_REWRITE = "Leave those handlers out, or step through a Stepper."


class Habits:
    """Watches one scope of a network's first window, and refuses what accumulation would break.

    Attributes:
        is_busy: Whether gradients are this library's own, and not the script's.
    """

    def __init__(self) -> None:
        self.is_busy = False
        self._has_other_gradients: set[Follower] = set()
        self._has_cleared: set[Follower] = set()
        self._untrained: dict[Follower, Mark] = {}  # of its weights that no optimizer has
        self._weights: dict[tuple[Follower, int], int] = {}  # before each update of this scope

    def watch_gradients(self, follower: Follower, patches: ExitStack) -> None:
        """The script sees the window's gradient. What it adds to that is from one batch only."""

        def note(_: Tensor) -> None:
            if not self.is_busy:
                self._has_other_gradients.add(follower)

        for parameter in follower.network.parameters.values() if _is_watched(follower) else ():
            if parameter.requires_grad and not is_lazy(parameter):
                patches.enter_context(parameter.register_hook(unserializable_hook(note)))

    def note_pass(self, follower: Follower, trained: Container[Tensor]) -> None:
        if _is_watched(follower):
            untrained = [p for p in follower.network.model.parameters() if p not in trained]
            self._untrained[follower] = Mark([{"params": untrained}])

    def note_clearing(self, follower: Follower) -> None:
        """The script has cleared the gradients of a pass, and may have kept a copy."""
        if _is_watched(follower):
            self._has_cleared.add(follower)

    def require_same_weights(self, follower: Follower, habit: str) -> None:
        """They must not move along the gradient, which is not whole until the window is."""
        if _is_watched(follower):
            now = fingerprint(list(follower.network.parameters.values()))
            if self._weights.setdefault((follower, follower.updates_in_scope), now) != now:
                refuse(follower, habit, "Leave GradientAccumulation out.")

    def check_update(self, follower: Follower) -> None:
        if follower in self._has_other_gradients and follower.mark and follower.mark.is_changed:
            refuse(follower, "takes gradients with autograd.grad, and changes .grad by itself")
        if follower in self._has_cleared and follower.mark and follower.mark.is_replaced:
            fix = "If it only edits the last pass's, do so in place. Else leave those handlers out."
            refuse(follower, "may combine the gradients of several passes, as PCGrad does", fix)
        untrained = self._untrained.get(follower)
        if untrained is not None and untrained.is_changed and not untrained.is_gone:
            fix = "Freeze those with requires_grad_(False), or give them a group with lr=0."
            refuse(follower, "also clips the gradients of weights that no optimizer has", fix)
        if follower.held.doubt is not None:
            refuse(follower, follower.held.doubt)


def refuse_leftovers(follower: Follower) -> NoReturn:
    mark = follower.mark
    if mark is None:
        refuse(follower, "sets the gradients without calling backward")
    if mark.is_stray:
        fix = "Call the optimizer's zero_grad() before its network's own backward pass."
        refuse(follower, "leaves gradients in it from the loss of another network", fix)
    fix = "Have it update after each batch, and leave the rest to GradientAccumulation."
    refuse(follower, "already accumulates gradients over several batches", fix)


def refuse(follower: Follower, habit: str, fix: str = _REWRITE) -> NoReturn:
    if follower.step is not None and follower.step.on_refusal is not None:
        follower.step.on_refusal()
    raise RuntimeError(
        "Handlers that accumulate, set the precision or skip updates cannot control "
        f"{follower.network.name!r}: the step function {habit}. {fix}"
    )


def _is_watched(follower: Follower) -> bool:
    return follower.network.window.size > 1 and not follower.network.attempted_updates
