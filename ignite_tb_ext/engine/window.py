"""Gradient accumulation: the arithmetic and the state of the micro-batches of one update."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.batches import to_device
from ignite_tb_ext._torch.devices import Weight, as_precise, copies_of
from ignite_tb_ext._torch.modules import compute_device
from ignite_tb_ext._torch.shapes import describe_mismatch
from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.step import SkipReason, Step, kept_loss
from ignite_tb_ext.engine.weights.batch_weights import LazyWeight

ACCUMULATION = "the window"  # what a `Control` that sets `window_size` decides
SPLITTING = "the splitting of batches"  # and one that sets `parts`

_SAVED = ("size", "loss_scale", "can_lower_scale", "check_finite", "batches", "total", "divisor")


class Closed(NamedTuple):
    """The losses of the latest window that was closed, and the weights of their batches."""

    iteration: int
    losses: list[Tensor]
    weights: list[Weight]


@dataclass(eq=False, repr=False)
class Window:
    """Keeps `.grad` equal to `loss_scale · Σ weight · gradient / divisor`, reading no tensor.

    The right divisor, the total weight, is known only at the last batch. Until then it is guessed
    from the heaviest batch so far, which keeps fp16 gradients near their final size. For equal
    batches the guess is right, and the arithmetic is that of the usual `loss / size`.

    Attributes:
        summed: Whether the loss is a sum, which needs no divisor.
        is_open: From the first forward pass until the update.
        batches: How many have been added.
        parts: While a batch is added in several passes, how many. The caller counts the batch, and
            closes the window. Those passes make no collective under DDP, so ranks may differ in it.
        weights: Those of the batches' `losses`.
        closed: Of the latest window, if it was meant to have several batches.
        is_retried: Whether the next pass begins a batch again.
    """

    network: Network
    summed: bool
    is_open: bool = False
    size: int = 1
    loss_scale: float = 1.0
    can_lower_scale: bool = False
    check_finite: bool = False
    batches: int = 0
    total: Weight = 0
    divisor: Weight = 0
    losses: list[Tensor] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    parts: int = 0
    closed: Closed | None = None
    is_retried: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.batches or self.losses)

    @property
    def combines(self) -> bool:
        """Whether an update is made of more than one backward pass."""
        return self.size > 1 or self.parts > 0 or self.network.replicas.count > 1

    def open(self, step: Step) -> None:
        """Clear the gradients, and take the settings that handlers have put into `step`."""
        self.network.clear_gradients()
        self.is_open, self.size, self.loss_scale = True, step.window_size, step.loss_scale
        self.can_lower_scale, self.check_finite = step.can_lower_scale, step.check_finite

    def discard(self) -> None:
        self.is_open, self.batches, self.total, self.divisor = False, 0, 0, 0
        self.losses, self.weights = [], []

    def is_averaged(self, batch: int) -> bool:
        """Whether DDP averages in the backward pass of the `batch`-th, counted from 1.

        It does so once, at the last. It cannot see the gradients of master weights.
        """
        return batch >= self.size and self.network.masters is None and not self.parts

    def add(self, step: Step, loss: Tensor, others: Sequence["Window"] = ()) -> Tensor:
        """Do the backward pass. Returns the loss, detached, or zero if it had nothing to count.

        The loss may pass through other networks, whose open windows are kept as they are.
        """
        network, replicas = self.network, self.network.replicas
        objective = sum(step.penalties, loss)
        loss = kept_loss(loss)
        if step.penalties:
            step.penalties = [penalty.detach() for penalty in step.penalties]
        guards = [self._shield(other) for other in others if other.is_open] if others else []
        given = step.given_weight
        is_empty = isinstance(given, (int, float)) and given == 0
        step.weighted |= self.combines or is_empty or isinstance(given, Tensor)
        share: Weight = 1
        if self.summed:
            step.weighted, share = False, replicas.count  # undoes the average over ranks
        elif step.weighted:
            share = self._make_room(as_precise(step.weight))
            if isinstance(step.weight, Tensor) or step.weight == 0:
                empty = torch.as_tensor(step.weight == 0).to(loss.device)
                loss = loss.masked_fill(empty, 0)
                if step.penalties or not (isinstance(given, LazyWeight) and given.safe_when_zero):
                    leaves = {*network.parameters.values(), *network.model.parameters()}
                    guards.append(gradients.zeroed_if(empty, leaves, objective))
        step.backward_factor = share * self.loss_scale
        if objective.requires_grad or not is_empty:
            _backward(objective, step, guards)
        if network.masters is not None:
            network.masters.collect_gradients()
        elif (self.size > 1 or self.parts > 1) and self.is_empty:
            gradients.own_memory(network.parameters.values())
        self.batches += not self.parts
        self.losses.append(loss)
        self.weights.append(step.weight if step.weighted else 1)
        return loss

    def close(self, iteration: int, also_checked: Sequence[Tensor] = ()) -> SkipReason | None:
        """Make the gradients the true ones. If the update must be skipped, say why."""
        network, reason = self.network, None
        if (self.batches < self.size or self.parts) and not self.summed:
            self._divide_by(network.replicas.mean(self.total))
        if not self.is_averaged(self.batches):
            network.replicas.average_gradients(network.parameters.values())
        if self.check_finite:
            reason = self._unscale_and_check(also_checked)
        elif self.loss_scale != 1:
            gradients.multiply(network.parameters.values(), 1 / self.loss_scale)
        self.closed = Closed(iteration, self.losses, self.weights) if self.size > 1 else None
        self.discard()
        return reason

    def factor_to_sum(self) -> float:
        """What turns `.grad`, as it is now, into Σ weight · gradient. This reads a tensor."""
        replicas = self.network.replicas
        divisor = 1 / replicas.count if self.summed else float(self.divisor)
        return divisor / self.loss_scale * (replicas.count if replicas.sharded else 1)

    def state_dict(self) -> dict[str, Any]:
        parameters = self.network.parameters.items()
        held = copies_of({name: p.grad for name, p in parameters if p.grad is not None})
        settings = {name: getattr(self, name) for name in _SAVED}
        return settings | {
            "losses": list(self.losses),
            "weights": list(self.weights),
            "gradients": held,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        network, parameters = self.network, self.network.parameters
        present = {name: p for name, p in parameters.items() if name in state["gradients"]}
        if mismatch := describe_mismatch(state["gradients"], present):
            raise ValueError(
                f"The saved window's gradients do not fit {network.name!r}: {mismatch}. Load it "
                "into the model that it was saved from."
            )
        network.clear_gradients()
        for name, gradient in state["gradients"].items():
            parameter = parameters[name]
            gradient = sharded_like(gradient, parameter)
            if parameter.grad is None:
                parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)
            else:
                parameter.grad.copy_(gradient)  # a view of a flat master's gradient
        if network.masters is None and not self.parts:
            network.replicas.mark_as_used(present.values())
        saved = {name: state[name] for name in (*_SAVED, "losses")}
        saved["weights"] = state.get("weights") or [1] * len(saved["losses"])  # only for the logs
        vars(self).update(to_device(saved, compute_device(network.model)), is_open=True)

    def _make_room(self, weight: Weight) -> Weight:
        """Rescale the gradients for one more batch, and return what to multiply its loss by."""
        self.total, replicas = self.total + weight, self.network.replicas
        if self.batches + 1 >= self.size and not self.parts:
            self._divide_by(replicas.mean(self.total))  # DDP and FSDP divide by the ranks' number
        else:
            # Where the ranks' gradients meet at every batch, they must guess alike.
            typical = replicas.mean(weight) if replicas.averages_each_batch else weight
            self._divide_by(_larger(self.divisor, self.size * (self.parts or 1) * typical))
        return _ratio(weight, self.divisor)

    def _divide_by(self, divisor: Weight) -> None:
        if not self.is_empty:
            gradients.multiply(self.network.parameters.values(), _ratio(self.divisor, divisor))
        self.divisor = divisor

    def _unscale_and_check(self, also_checked: Sequence[Tensor]) -> SkipReason | None:
        bad_loss = ~torch.stack(self.losses).isfinite().all()
        values, device = gradients.stored_values(self.network.parameters.values()), bad_loss.device
        flag = gradients.unscale(values, self.loss_scale, device) * (1 + bad_loss)
        if also_checked:
            flag = torch.maximum(flag, 2 * gradients.unscale(also_checked, 1, device))
        verdict = self.network.replicas.maximum(flag).item()  # the update's one read
        if verdict == 0:
            return None
        return "overflow" if verdict == 1 and self.can_lower_scale else "non_finite"

    def _shield(self, other: "Window") -> AbstractContextManager[None]:
        theirs = set(other.network.model.parameters())
        return gradients.set_aside(theirs - set(self.network.parameters.values()))


def _backward(objective: Tensor, step: Step, guards: list[AbstractContextManager[None]]) -> None:
    factor = step.backward_factor
    if isinstance(factor, Tensor) or factor != 1:
        objective = objective.to(torch.promote_types(objective.dtype, torch.float32)) * factor
    if not guards and step.finish_backward is None:
        objective.backward()
        return
    finish, step.finish_backward = step.finish_backward, None
    with ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard)
        objective.backward()
        if finish is not None:
            finish()


def _ratio(part: Weight, total: Weight) -> Weight:
    """`part / total`, and zero while nothing has been counted."""
    if isinstance(total, Tensor):
        return torch.where(total > 0, torch.div(part, total), 0.0)
    return part / total if total else 0.0


def _larger(first: Weight, second: Weight) -> Weight:
    if isinstance(first, Tensor):
        return first.clamp(min=second)
    return second.clamp(min=first) if isinstance(second, Tensor) else max(first, second)
