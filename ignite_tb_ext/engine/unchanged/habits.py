"""Noticing the habits of a step function under which handlers could not give the right result."""

import math
from collections.abc import Container
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import unserializable_hook

from ignite_tb_ext._torch.batches import inputs_and_target
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.engine.gradients import Mark, stored_values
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
        self._norms: dict[Follower, Tensor] = {}  # of its first gradient, as it was handed over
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

    def note_gradients(self, follower: Follower) -> None:
        if _is_watched(follower) and follower.network.window.summed:
            self._norms[follower] = _first_norm(follower)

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

    def check_update(self, follower: Follower, batch: Any) -> None:
        if follower in self._norms and _is_divided_by_count(follower, self._norms[follower], batch):
            fix = "Divide the loss by it, and not the gradients."
            refuse(follower, "divides the gradients by a count of one batch's", fix)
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


def _first_norm(follower: Follower) -> Tensor:
    first = stored_values(Mark(follower.network.groups).parameters)
    return local_part(first[0]).abs().double().norm() if first else torch.zeros(())


def _is_divided_by_count(follower: Follower, before: Tensor, batch: Any) -> bool:
    """Whether the gradients have shrunk by the number of the batch's samples or targets."""
    ratio, counts = float(before / _first_norm(follower)), [batch_size(batch) or 1]
    for labels in tensors_in(inputs_and_target(batch)[1]):
        is_dense = labels.layout == torch.strided and labels.dtype == torch.int64
        counts += [int((labels >= first).sum()) for first in (0, 1) if is_dense] + [labels.numel()]
    scale = follower.scaler.get_scale() if follower.scaler else 1
    return any(
        math.isclose(ratio, n * s, rel_tol=1e-5) for n in counts if n > 1 for s in (1, scale)
    )


def _is_watched(follower: Follower) -> bool:
    return follower.network.window.size > 1 and not follower.network.attempted_updates
