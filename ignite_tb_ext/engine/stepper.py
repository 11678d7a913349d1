"""The training step, with events inside it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn

from ignite_tb_ext import _compat
from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.attachments import handlers_of
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.network import Network, Optimizers
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.replicas import Replicas
from ignite_tb_ext.engine.samplers import set_epoch
from ignite_tb_ext.engine.step import SkipReason, Step, checked_scalar
from ignite_tb_ext.engine.weights import LazyWeight, Weight, checked_weight
from ignite_tb_ext.engine.window import Window

_Guards = list[AbstractContextManager[None]]


class Stepper(Network):
    """Does one network's backward pass and update inside your own step function.

    It puts the model in train mode, clears gradients, fires every `StepEvents` member, and does
    what handlers ask for through the `Step`. At the start of each epoch it calls the training
    sampler's `set_epoch`, if there is one. An engine may have any number of steppers.

    Args:
        model: The network.
        optimizer: Its optimizer, or a list of them that share its parameters out.
        name: Names the network in tags, and for a handler's `only=`.
        reduction: `"mean"` if the loss is a mean over `weight` items; `"sum"` if it is a sum, to
            be summed over the window too.

    Examples:
        >>> stepper = Stepper(model, optimizer)
        >>> def train_step(engine, batch):
        ...     x, y = batch
        ...     with stepper.forward():
        ...         loss = loss_fn(model(x), y)
        ...     return stepper.backward(loss, weight=len(y))
        >>> trainer = Engine(train_step)
        >>> stepper.attach(trainer)
        >>> trainer.run(loader).iteration
        4
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        name: str = "model",
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(model, optimizer, name)
        if reduction not in ("mean", "sum"):
            raise ValueError(
                f"reduction must be 'mean' or 'sum', got {reduction!r}. The loss has to be a "
                "scalar: make it with one of these two."
            )
        for each in self.optimizers:
            _refuse_closure(each)
        self.reduction = reduction
        # The ready engines tell handlers their loss, and how they get from a batch to a prediction.
        self._loss_fn: Callable[[Any, Any], Tensor] | None = None
        self._prepare_batch: Callable[[Any], Any] | None = None  # if the user gave one
        self._predict: Callable[[nn.Module, Any], Any] | None = None
        self._latent_dim: int | None = None  # of a generator that is given noise
        self._window: Window | None = None
        self._awaits_backward = False
        self._has_siblings = False

    def forward(self, inputs: Any = None, target: Any = None) -> AbstractContextManager[Step]:
        """The context for the forward pass and the loss. Yields the `Step`.

        If you pass `inputs` and `target`, handlers may rewrite them: use `step.inputs` and
        `step.target` inside. Set `step.output` for handlers that read the model's output.
        """
        engine = self._require_engine()
        window = self._window if self._window and self._window.batches else None
        step = self._step = Step(self, engine.state.iteration, window is None, inputs, target)
        step.loss_fn = self._loss_fn
        if _compat.needs_train_call(self.model):
            self.model.train()
        self._fire(engine, StepEvents.STEP_STARTED, step)

        window = window or self._open_window(step)
        step.window_size, step.loss_scale = window.size, window.loss_scale
        self._awaits_backward = False
        is_plain = step.autocast_dtype is None and self._replicas.count == 1
        return _ForwardPass(self, step, None if is_plain else self._surroundings(step, window))

    def backward(self, loss: Tensor, weight: Weight | LazyWeight = 1) -> Tensor:
        """Add this batch's gradient to the window, and update if that fills it.

        Args:
            loss: A scalar, computed inside `forward`.
            weight: How many items the loss is a mean over; a number or a scalar tensor. A batch
                of weight 0 adds nothing, even if its loss is NaN.

        Returns:
            The loss, detached.
        """
        engine = self._require_engine()
        step, window = self._step, self._window
        if not self._awaits_backward or step is None or window is None:
            raise RuntimeError(
                "stepper.backward(loss) must come once after each `with stepper.forward():` "
                "block, outside it. Compute the loss inside the block."
            )
        self._awaits_backward = False
        step.loss = loss = checked_scalar("The loss", loss)
        step._weight = weight if isinstance(weight, LazyWeight) else checked_weight(weight)
        self._fire(engine, StepEvents.LOSS_COMPLETED, step)

        step.loss = loss = self._accumulate(engine, step, window, loss)
        self._fire(engine, StepEvents.BATCH_ACCUMULATED, step)

        if window.batches >= window.size:
            self._update(engine, step, window, averaged=self._masters is None)
        return loss

    def close_window(self, *, drop: bool = False) -> None:
        """Apply the batches that have accumulated so far, or `drop` them. Every rank must call it.

        `GradientAccumulation` does this at the end of each epoch.
        """
        engine, window = self._require_engine(), self._window
        if window is None or not window.batches:
            return
        step = self._step = self._step or Step(self, engine.state.iteration)  # None after a resume
        if drop:
            self._skip(engine, step, "incomplete")
            return
        if self.reduction == "mean":
            window.settle(self.parameters.values(), self._replicas)
        self._update(engine, step, window, averaged=False)

    def register(self, engine: Engine) -> None:
        super().register(engine)
        for stepper in (steppers := handlers_of(engine, Stepper)):
            stepper._has_siblings = len(steppers) > 1
        # After `Phases` has chosen the data, and before a call of the user's own, which wins.
        self.listen(engine, Events.EPOCH_STARTED, _tell_sampler_the_epoch, Stage.MEASURE)

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self._window = None

    def _clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            gradients.clear(optimizer)
        if self._masters is not None:
            self._masters.start_window()

    def _open_window(self, step: Step) -> Window:
        self._clear_gradients()
        if self._replicas.sharded:
            self._name_parameters()
        self._window = Window(
            step.window_size, step.loss_scale, step.can_lower_scale, step.check_finite
        )
        return self._window

    def _accumulate(self, engine: Engine, step: Step, window: Window, loss: Tensor) -> Tensor:
        objective, loss = sum(step.penalties, loss), loss.detach()
        if step.penalties:
            step.penalties = [penalty.detach() for penalty in step.penalties]
        guards = self._shields_for_other_networks(engine) if self._has_siblings else []
        empty = _is_zero(step._weight)
        may_be_empty = empty or isinstance(step._weight, Tensor)
        step._weighted |= window.size > 1 or self._replicas.count > 1 or may_be_empty
        share: Weight = 1
        if self.reduction == "sum":
            step._weighted = False
            share = self._replicas.count  # undoes the average over ranks
        elif step._weighted:
            share = window.weigh(step.weight, self.parameters.values(), self._replicas)
            loss = self._mute_if_empty(step, objective, loss, guards)
        step.backward_factor = share * window.loss_scale
        if objective.requires_grad or not empty:
            _backward(objective, step.backward_factor, guards)
        if self._masters is not None:
            self._masters.collect_gradients()
        window.batches += 1
        if window.check_finite:
            window.losses.append(loss)
        return loss

    def _update(self, engine: Engine, step: Step, window: Window, *, averaged: bool) -> None:
        self._window = None
        if not averaged:
            self._replicas.average_gradients(self.parameters.values())
        if window.check_finite or window.loss_scale != 1:
            reason = window.unscale(self.parameters.values(), self._replicas, step._also_checked)
            if reason is not None:
                self._skipped += 1
                self._skip(engine, step, reason)
                return
        self._fire(engine, StepEvents.BACKWARD_COMPLETED, step)

        self._fire(engine, StepEvents.UPDATE_STARTED, step)
        for optimizer in self.optimizers:
            optimizer.step()
        if self._masters is not None:
            self._masters.update_model()
        self._fire(engine, StepEvents.UPDATE_COMPLETED, step)

    def _skip(self, engine: Engine, step: Step, reason: SkipReason) -> None:
        self._window = None
        step.skip_reason = reason
        self._fire(engine, StepEvents.UPDATE_SKIPPED, step)

    def _mute_if_empty(
        self, step: Step, objective: Tensor, loss: Tensor, guards: _Guards
    ) -> Tensor:
        """A batch with nothing to count gives a gradient of zero, and a loss of zero."""
        if not isinstance(step.weight, Tensor) and step.weight > 0:
            return loss
        empty = torch.as_tensor(step.weight == 0).to(loss.device)
        safe = isinstance(step._weight, LazyWeight) and step._weight.safe_when_zero
        if not safe or step.penalties:
            leaves = {*self.parameters.values(), *self.model.parameters()}
            guards.append(gradients.zeroed_if(empty, leaves, objective))
        return loss.masked_fill(empty, 0)

    def _shields_for_other_networks(self, engine: Engine) -> _Guards:
        """This loss may pass through a network that is in the middle of a window of its own."""
        return [
            gradients.set_aside(set(other.model.parameters()) - set(self.parameters.values()))
            for other in handlers_of(engine, Stepper)
            if other is not self and other._window is not None
        ]

    @contextmanager
    def _surroundings(self, step: Step, window: Window) -> Iterator[None]:
        """DDP all-reduces once per window. It cannot see the gradients of master weights."""
        in_step = self._replicas.count == 1 or (window.at_last_batch and self._masters is None)
        with step.autocast(), nullcontext() if in_step else self._replicas.unsynchronised():
            yield

    @cached_property
    def _replicas(self) -> Replicas:
        return Replicas(self.model)


@dataclass(slots=True)
class _ForwardPass:
    """What `forward` returns. On a tiny model, a generator in its place would cost 1% of a step."""

    stepper: Stepper
    step: Step
    surroundings: AbstractContextManager[None] | None

    def __enter__(self) -> Step:
        if self.surroundings is not None:
            self.surroundings.__enter__()
        return self.step

    def __exit__(self, *exception: Any) -> None:
        if self.surroundings is not None:
            self.surroundings.__exit__(*exception)
        self.stepper._awaits_backward = exception[0] is None


def _tell_sampler_the_epoch(engine: Engine) -> None:
    set_epoch(engine.state.dataloader, engine.state.epoch - 1)


def _backward(objective: Tensor, factor: Weight, guards: _Guards) -> None:
    if isinstance(factor, Tensor) or factor != 1:
        objective = objective.to(torch.promote_types(objective.dtype, torch.float32)) * factor
    if not guards:
        objective.backward()
        return
    with ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard)
        objective.backward()


def _is_zero(weight: Weight | LazyWeight) -> bool:
    """Whether the weight is known to be zero, without reading a tensor."""
    return isinstance(weight, (int, float)) and weight == 0


def _refuse_closure(optimizer: torch.optim.Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise TypeError(
            f"{type(optimizer).__name__} needs a closure, which a Stepper cannot give. Write the "
            "step yourself and attach StepEventsAdapter(model, optimizer), or use another one."
        )
