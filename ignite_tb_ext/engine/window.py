"""Gradient accumulation: the arithmetic and the state of the micro-batches of one update."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.batches import to_device
from ignite_tb_ext._torch.devices import Weight, as_precise, copies_of
from ignite_tb_ext._torch.modules import compute_device, named_parameters
from ignite_tb_ext._torch.shapes import describe_mismatch
from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.charted import THE_LOSS, Entry, combined, entries_of
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.step import SkipReason, Step, kept_loss
from ignite_tb_ext.engine.weights.counts import SUM, larger
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.separation import scaled_terms, terms_with
from ignite_tb_ext.engine.weights.term_buffers import TermBuffer

ACCUMULATION = "the window"  # what a `Control` that sets `window_size` decides
SPLITTING = "the splitting of batches"  # and one that sets `parts`

_NOTHING: Any = nullcontext()
_SAVED = ("size", "loss_scale", "can_lower_scale", "check_finite", "batches", "total", "divisor")


class Closed(NamedTuple):
    """What the passes of the latest window that was closed have to chart."""

    iteration: int
    entries: list[list[Entry]]


@dataclass(eq=False, repr=False)
class Window:
    """Keeps `.grad` equal to `loss_scale · Σ weight · gradient / divisor`, reading no tensor.

    The right divisor, the total weight, is known only at the last batch. Until then it is guessed
    from the heaviest batch so far, which keeps fp16 gradients near their final size. For equal
    batches the guess is right, and the arithmetic is that of the usual `loss / size`.

    Attributes:
        stated_sum: Whether the user has said that the loss is a sum.
        summed: Whether it is taken as a sum, which needs no divisor.
        is_open: From the first forward pass until the update.
        batches: How many have been added.
        least: What the loss divides by if nothing counts, where that is not zero.
        parts: While a batch is added in several passes, how many. The caller counts the batch, and
            closes the window. Those passes make no collective under DDP, so ranks may differ in it.
        entries: For each pass that is combined with others, its loss, terms and metrics.
        buffers: For the loss's terms that have other counts.
        closed: Of the latest window, if it was meant to have several batches.
        is_retried: Whether the next pass begins a batch again.
        measures: The loss and the gradient norm that the latest window's `judges` were given.
        averages_late: Whether DDP is left out even at the last batch.
    """

    network: Network
    stated_sum: bool
    summed: bool = False
    is_open: bool = False
    size: int = 1
    loss_scale: float = 1.0
    can_lower_scale: bool = False
    check_finite: bool = False
    batches: int = 0
    total: Weight = 0
    least: Weight = 0
    divisor: Weight = 0
    losses: list[Tensor] = field(default_factory=list)
    entries: list[list[Entry]] = field(default_factory=list)
    buffers: list[TermBuffer] = field(default_factory=list)
    parts: int = 0
    closed: Closed | None = None
    is_retried: bool = False
    averages_late: bool = False
    measures: tuple[float, float] | None = None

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
        if self.batches and not self.is_averaged(self.batches):
            self.network.replicas.mark_as_unused()
        self.is_open, self.batches, self.total, self.least, self.divisor = False, 0, 0, 0, 0
        self.losses, self.entries, self.buffers = [], [], []

    def start_over(self) -> None:
        """Empty the window, and keep its settings."""
        self.discard()
        self.network.clear_gradients()
        self.is_open = True

    def synchronisation(self) -> AbstractContextManager[None] | None:
        """The context for the next forward pass, if DDP is not to average its gradients."""
        replicas = self.network.replicas
        is_put_off = replicas.count > 1 and not self.is_averaged(self.batches + 1)
        return replicas.unsynchronised() if is_put_off else None

    def is_averaged(self, batch: int) -> bool:
        """Whether DDP averages in the backward pass of the `batch`-th, counted from 1.

        It does so once, at the last. It cannot see the gradients of master weights.
        """
        is_late = self.averages_late or self.network.masters is not None or self.parts
        return batch >= self.size and not is_late

    def add(self, step: Step, others: Sequence["Window"] = ()) -> Tensor:
        """Do the backward pass. Returns the loss, detached, or zero if it had nothing to count.

        The loss may pass through other networks, whose open windows are kept as they are.
        """
        network, given = self.network, step.given_weight
        assert step.loss is not None
        objective, loss = sum(step.penalties, step.loss), kept_loss(step.loss)
        if step.penalties:
            step.penalties = [penalty.detach() for penalty in step.penalties]
        is_empty = isinstance(given, (int, float)) and given == 0
        step.weighted |= self.combines or is_empty or isinstance(given, Tensor)
        reading = given if isinstance(given, Reading) and step.weighted else None
        self.summed = self.stated_sum if reading is None else reading.weighting.main == SUM
        share: Weight = 1
        if self.summed:
            step.weighted, share = False, network.replicas.count  # undoes the average over ranks
        elif step.weighted:
            is_counted = 1 if reading is None else reading.is_counted(reading.weighting.main)
            share = self._make_room(as_precise(step.weight), is_counted)
        step.backward_factor = share * self.loss_scale
        with ExitStack() if others else _NOTHING as shields:
            for other in (other for other in others if other.is_open):
                shields.enter_context(self._shield(other))
            if reading is not None and reading.weighting.terms:
                self._backward_by_terms(objective, step, reading, share)
            elif objective.requires_grad or not is_empty:
                is_safe = not step.weighted or (reading is not None and reading.safe_when_zero)
                weight = 1 if is_safe and not step.penalties else step.weight
                self._backward(
                    objective, step, step.backward_factor, weight if step.weighted else 1
                )
        step.finish_backward = None
        if network.masters is not None:
            network.masters.collect_gradients()
        elif (self.size > 1 or self.parts > 1) and self.is_empty:
            gradients.own_memory(network.parameters.values())
        if step.weighted or self.combines:
            loss, entries = entries_of(step, loss, reading, summed=self.summed)
            self.entries.append(entries)
        if isinstance(given, Reading):
            given.release()
        self.batches += not self.parts
        self.losses.append(loss)
        return loss

    def add_more(self, step: Step, loss: Tensor, penalties: list[Tensor]) -> None:
        """Do another backward pass of the latest batch, with the weight of its first."""
        weight = step.weight if step.weighted else 1
        self._backward(sum(penalties, loss), step, step.backward_factor, weight)
        more = kept_loss(loss).masked_fill(torch.as_tensor(weight == 0).to(loss.device), 0)
        step.loss = self.losses[-1] = self.losses[-1] + more
        if self.entries:
            first, *rest = self.entries[-1]
            self.entries[-1] = [first._replace(value=first.value + more), *rest]

    def close(self, step: Step, iteration: int) -> SkipReason | None:
        """Make the gradients the true ones. If the update must be skipped, say why."""
        network, reason, self.measures = self.network, None, None
        if (self.batches < self.size or self.parts) and not self.summed:
            self._divide_by(self._final_divisor())
        if self.buffers:
            self._empty_buffers()
        if not self.is_averaged(self.batches):
            network.replicas.average_gradients(network.parameters.values())
        if self.check_finite:
            reason = self._unscale_and_check(step)
        elif self.loss_scale != 1:
            gradients.multiply(network.parameters.values(), 1 / self.loss_scale)
        self.closed = Closed(iteration, self.entries) if self.size > 1 else None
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
            "weights": [1 if own[0].weight is None else own[0].weight for own in self.entries],
            "summed": self.summed,
            "least": self.least,
            "entries": [list(map(list, entries)) for entries in self.entries],
            "buffers": [buffer.state_dict(self._leaves()) for buffer in self.buffers],
            "gradients": held,
            "rank": rank(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        network, parameters = self.network, self.network.parameters
        if state.get("rank", rank()) != rank() and not network.replicas.averages_each_batch:
            raise ValueError(
                f"The saved window of {network.name!r} has only rank {state['rank']}'s gradients, "
                "and this rank's are lost. Save on an iteration that ends a window, or use "
                "AutoResume, which keeps each rank's."
            )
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
        saved |= {"summed": state.get("summed", self.stated_sum), "least": state.get("least", 0)}
        weights = state.get("weights") or [1] * len(saved["losses"])
        plain = [[["", 0, *pair]] for pair in zip(saved["losses"], weights, strict=True)]
        saved["entries"] = [[Entry(*e) for e in own] for own in state.get("entries", plain)]
        device = compute_device(network.model)
        vars(self).update(to_device(saved, device), is_open=True)
        buffers = (
            own | {"total": to_device(own["total"], device)} for own in state.get("buffers", ())
        )
        self.buffers = [TermBuffer.loaded(buffer, self._leaves()) for buffer in buffers]

    @property
    def _is_last_pass(self) -> bool:
        return self.batches + 1 >= self.size and not self.parts

    def _leaves(self) -> dict[str, Tensor]:
        """By name, the tensors that a backward pass gives gradients to."""
        network = self.network
        own = named_parameters(network.model) if network.masters is not None else {}
        return network.parameters | own

    def _backward(
        self, objective: Tensor, step: Step, factor: Weight, weight: Weight, *, keep: bool = False
    ) -> None:
        """With a `weight` of zero it adds zeros, even if the loss is NaN."""
        if step.given_gradients is not None:
            add, step.given_gradients = step.given_gradients, None
            add(factor)
            return
        if isinstance(factor, Tensor) or factor != 1:
            objective = objective.to(torch.promote_types(objective.dtype, torch.float32)) * factor
        guard: AbstractContextManager[Any] = _NOTHING
        if isinstance(weight, Tensor) or weight == 0:
            empty = torch.as_tensor(weight == 0).to(objective.device)
            leaves = {*self.network.parameters.values(), *self.network.model.parameters()}
            guard = gradients.zeroed_if(empty, leaves, objective)
        with guard:
            objective.backward(**step.backward_options | ({"retain_graph": True} if keep else {}))
            if step.finish_backward is not None:
                step.finish_backward()

    def _backward_by_terms(
        self, objective: Tensor, step: Step, reading: Reading, share: Weight
    ) -> None:
        """Until the totals are known, each group of terms has a pass and a buffer of its own."""
        replicas, (first, *others) = self.network.replicas, reading.weighting.counts
        self.buffers += [TermBuffer(count == SUM) for count in others[len(self.buffers) :]]
        factors = dict.fromkeys(terms_with(reading, first), share)
        for count, buffer in zip(others, self.buffers, strict=True):
            names = terms_with(reading, count)
            weight = 1 if buffer.summed else as_precise(reading.weight(count))
            buffer.total = buffer.total + weight
            if self._is_last_pass:
                factors |= dict.fromkeys(names, weight * self._factor_for(buffer))
                continue
            # Where the ranks' gradients meet at every batch, they must scale alike.
            typical = replicas.mean(weight) if replicas.averages_each_batch else weight
            times = typical * self.size * (self.parts or 1)
            factor = self.loss_scale * _ratio(weight, times)
            with scaled_terms(reading, dict.fromkeys(names, 1)):
                backward = partial(self._backward, objective, step, factor, weight, keep=True)
                buffer.add(self._leaves().values(), backward, times)
        if self._is_last_pass:
            self._empty_buffers()
            if self.size > 1:  # only a term that is left out cannot give NaN
                factors = {name: float(factor) for name, factor in factors.items()}
        with scaled_terms(reading, factors):
            is_guarded = step.weighted and not self._is_last_pass
            self._backward(objective, step, self.loss_scale, step.weight if is_guarded else 1)

    def _factor_for(self, buffer: TermBuffer) -> Weight:
        replicas = self.network.replicas
        return replicas.count if buffer.summed else _ratio(1, replicas.mean(buffer.total))

    def _empty_buffers(self) -> None:
        for buffer in self.buffers if not self.is_empty else ():
            buffer.empty_into_gradients(self._factor_for(buffer))
        self.buffers = []
        if self.network.masters is not None:
            self.network.masters.collect_gradients()

    def _make_room(self, weight: Weight, is_counted: Weight) -> Weight:
        """Rescale the gradients for one more batch, and return what to multiply its loss by."""
        counted, replicas = weight, self.network.replicas
        if isinstance(is_counted, Tensor) or not is_counted:
            counted = weight * is_counted
            self.least = larger(self.least, weight - counted)
        self.total = self.total + counted
        if self._is_last_pass:
            self._divide_by(self._final_divisor())
        else:
            # Where the ranks' gradients meet at every batch, they must guess alike.
            typical = replicas.mean(weight) if replicas.averages_each_batch else weight
            self._divide_by(larger(self.divisor, self.size * (self.parts or 1) * typical))
        return _ratio(weight, self.divisor)

    def _final_divisor(self) -> Weight:
        replicas = self.network.replicas
        mean = replicas.mean(self.total)  # DDP and FSDP divide by the ranks' number
        has_least = isinstance(self.least, Tensor) or self.least
        return larger(mean, self.least / replicas.count) if has_least else mean

    def _divide_by(self, divisor: Weight) -> None:
        if not self.is_empty:
            gradients.multiply(self.network.parameters.values(), _ratio(self.divisor, divisor))
        self.divisor = divisor

    def _unscale_and_check(self, step: Step) -> SkipReason | None:
        bad_loss = ~torch.stack(self.losses).isfinite().all()
        values, device = gradients.stored_values(self.network.parameters.values()), bad_loss.device
        has_judges = bool(step.judges and values)
        needs_pass = self.loss_scale != 1 or not has_judges  # else the norm tells it
        flag = gradients.unscale(values if needs_pass else [], self.loss_scale, device)
        norm = gradients.total_norm(values).to(flag) if has_judges else None
        if norm is not None and not needs_pass:
            flag = (~norm.isfinite()).to(flag)
        flag = flag * (1 + bad_loss)
        if step.also_checked:
            flag = torch.maximum(flag, 2 * gradients.unscale(step.also_checked, 1, device))
        found = [flag]
        if norm is not None:
            loss = combined(self.entries)[THE_LOSS] if self.entries else self.losses[-1]
            found += [x.to(flag).nan_to_num(0) for x in (loss, norm)]
        # The update's one read. Of the ranks' losses, the highest counts.
        verdict, *measures = self.network.replicas.maximum(torch.stack(found)).tolist()
        if verdict == 0 and measures:
            self.measures = measures[0], measures[1]
            return "spike" if any(judge(*measures) for judge in step.judges) else None
        if verdict == 0:
            return None
        return "overflow" if verdict == 1 and self.can_lower_scale else "non_finite"

    def _shield(self, other: "Window") -> AbstractContextManager[None]:
        theirs = set(other.network.model.parameters())
        return gradients.set_aside(theirs - set(self.network.parameters.values()))


def _ratio(part: Weight, total: Weight) -> Weight:
    """`part / total`, and zero while nothing has been counted."""
    if isinstance(total, Tensor):
        return torch.where(total > 0, torch.div(part, total), 0.0)
    return part / total if total else 0.0
