"""A named model with its optimizers: what fires step events on an engine."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from operator import attrgetter
from typing import Any, Protocol

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext._checks import checked_module
from ignite_tb_ext._compat.ignite_compat import fire_event
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.lockstep import announce_run
from ignite_tb_ext._distributed.replicas import Replicas
from ignite_tb_ext._torch.batches import Keywords, collated, inputs_and_target, main_input
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.modules import refuse_fsdp1
from ignite_tb_ext._torch.optimizers import Optimizers, as_optimizers, name_parameters
from ignite_tb_ext.core import Handler, StepEvents
from ignite_tb_ext.core.attachments import attachments, handlers_of
from ignite_tb_ext.core.events import HOW_TO_GET, STEP_COUNT
from ignite_tb_ext.core.listeners import has_listeners
from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.step import SkipReason, Step, current_step
from ignite_tb_ext.engine.task import Task

Names = str | Collection[str]

_NAME = attrgetter("name")
_COMPLETED, _SKIPPED = StepEvents.UPDATE_COMPLETED.value, StepEvents.UPDATE_SKIPPED.value
IS_HALVED = "_ignite_tb_ext_halved"  # marks a model's weight, while it is in half precision
IS_MASTER = "_ignite_tb_ext_master"  # marks a master weight, while it stands in for a model's


class Masters(Protocol):
    """Precise copies of a model's weights, which the optimizers update in their place."""

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The copies, under the names of the model's weights."""

    def parts_of(self, tensor: Tensor) -> list[Tensor]:
        """The copies that make up a tensor of the optimizer's: several, if it is flat."""

    def start_window(self) -> None:
        """Clear the gradients."""

    def collect_gradients(self) -> None:
        """Move the gradients of one backward pass from the model onto the copies."""

    def follow_edits(self) -> None:
        """Take over what has been written into the model since the last update."""

    def update_model(self) -> None:
        """Round the copies into the model."""

    def suspended(self) -> AbstractContextManager[None]:
        """Put the model in fp32 for a block, with its own weights in the optimizers."""

    def exact_values(self) -> Mapping[Tensor, Tensor]:
        """The fp32 value of each weight that no optimizer holds at present."""


class Network(Handler):
    """A named model with its optimizers: a `Stepper` or a `StepEventsAdapter`.

    `Run(engine).handlers(Network)` gives those of an engine.

    Attributes:
        task: How the step function calls the model.
        latest_step: The latest `Step`, if there has been one.
        updated_at: In a script's own step, the iteration at which it last stepped its optimizer.
        is_in_extra: Whether it was found, but `AutoResume` has been given it in `extra`.
        masters: Under mixed precision, the fp32 master weights, if there are any.
        skipped_updates: How many were lost to NaN or Inf. May be a tensor that is yet unread.

    Examples:
        >>> [(network.name, list(network.parameters)) for network in Run(trainer).handlers(Network)]
        [('model', ['weight', 'bias'])]
    """

    shapes_step = implies_trainer = names_network = True
    is_in_extra = False

    def __init__(
        self, model: nn.Module, optimizer: Optimizers, name: str, task: Task | None = None
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be a word for tags, such as 'critic', got {name!r}.")
        if not isinstance(task, Task | None):
            raise TypeError(f"task must be a Task, got {task!r}. Pass Task(loss_fn, model_fn=...).")
        self.model = checked_module("model", model)
        refuse_fsdp1(model)
        self.optimizers = as_optimizers(optimizer)
        self.name = self.order_key = name
        self.task = task or Task()
        self.latest_step: Step | None = None
        self.updated_at: int | None = None
        self.masters: Masters | None = None
        self.replay: Any = None  # a `Replay`, while the step function is run again
        self._counts = dict.fromkeys((event.value for event in StepEvents), 0)
        self.skipped_updates: int | Tensor = 0
        self._parameters: dict[str, Tensor] = {}
        self._parameters_key: object = None
        self._restored_scale: float | None = None  # stands in for the latest step's, after a resume

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The tensors, by name, that the optimizers update."""
        if self.masters is not None:
            return self.masters.parameters
        return self._name_parameters()

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all the optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def members(self, group: Mapping[str, Any]) -> list[Tensor]:
        """The `parameters` that an optimizer's group updates."""
        if self.masters is None:
            return list(group["params"])
        return [part for tensor in group["params"] for part in self.masters.parts_of(tensor)]

    @property
    def loss_scale(self) -> float | None:
        """The scale of the latest step, if it had one."""
        step = self.latest_step
        if step is None:
            return self._restored_scale
        scaled = step.loss_scale != 1 or step.autocast_dtype == torch.float16
        return step.loss_scale if scaled else None

    @property
    def updates(self) -> int:
        """How many updates it has made. Skipped ones do not count."""
        return self._counts[_COMPLETED]

    @property
    def attempted_updates(self) -> int:
        """How many windows have closed, with an update or without."""
        return self._counts[_COMPLETED] + self._counts[_SKIPPED]

    @cached_property
    def replicas(self) -> Replicas:
        """The ranks that train this network together."""
        return Replicas(self.model)

    def clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            gradients.clear(optimizer)
        if self.masters is not None:
            self.masters.start_window()
        elif self.replicas.sharded:
            self._name_parameters()

    def set_optimizers(self, optimizers: list[Optimizer]) -> None:
        """Go on with other optimizers. Master weights pass through the model, in fp32."""
        with nullcontext() if self.masters is None else self.masters.suspended():
            self.clear_gradients()
            self.optimizers = optimizers

    def fire(self, engine: Engine, event: StepEvents, step: Step) -> None:
        """Fire a step event of this network, if anything listens."""
        key, state = event._value_, engine.state.__dict__
        count = self._counts[key] = self._counts[key] + 1
        state["step"] = self.latest_step = step
        if has_listeners(engine, event):
            state[STEP_COUNT] = count
            fire_event(engine, event)

    def skip_update(self, engine: Engine, step: Step, reason: SkipReason) -> None:
        self.skipped_updates = self.skipped_updates + (reason != "incomplete")
        step.skip_reason = reason
        self.fire(engine, StepEvents.UPDATE_SKIPPED, step)

    def refuse(self, message: str) -> None:
        """Raise before the first update. After it, stopping would lose more, so warn once."""
        if not self.attempted_updates:
            raise RuntimeError(message)
        self.warn_once(message, message)

    def get_arguments(self) -> dict[str, Any]:
        arguments = {"model": self.model, "optimizer": self.optimizers, **super().get_arguments()}
        return {name: value for name, value in arguments.items() if name != "task"}

    def register(self, engine: Engine) -> None:
        for other in networks(engine):
            if other.is_found and not self.is_found:  # in an earlier run
                other.detach(engine)
                continue
            if other is not self and other.name == self.name:
                raise ValueError(
                    f"This engine already has step events for a network named {self.name!r}. "
                    "Attach one Stepper or adapter for each network, each with its own name=."
                )
            if other is not self and set(other.optimizers) & set(self.optimizers):
                raise ValueError(
                    f"This optimizer already fires step events, as {other.name!r}. Attach one "
                    "Stepper or adapter for each optimizer."
                )

    def unregister(self, engine: Engine) -> None:
        if vars(engine.state).get("step") is self.latest_step:
            vars(engine.state).pop("step", None)

    def prepare_run(self, engine: Engine) -> None:
        if world_size() > 1 and self.replicas.everyone.size > 1:
            announce_run()

    def check(self, engine: Engine) -> None:
        held = set(self._name_parameters().values())
        if self.masters is not None:
            return
        if any(IS_MASTER in vars(parameter) for parameter in held):
            raise RuntimeError(
                f"The optimizer of {self.name!r} holds the master weights of another trainer, so "
                "this one would train nothing. Detach that trainer's MixedPrecision first."
            )
        refuse_halved(held)
        trainable = {parameter for parameter in self.model.parameters() if parameter.requires_grad}
        if not trainable or trainable & held or any(map(is_sharded, held)):
            return
        trouble = f"The optimizer of {self.name!r} holds none of its model's trainable parameters"
        for other in networks(engine):
            if other.model is not self.model and held & set(other.model.parameters()):
                raise ValueError(f"{trouble}, but those of {other.name!r}. Swap the optimizers.")
        warnings.warn(f"{trouble}. Make it from model.parameters().", stacklevel=2)

    def reset(self, engine: Engine) -> None:
        self._counts = dict.fromkeys(self._counts, 0)
        self.skipped_updates = 0
        self.latest_step = self._restored_scale = self.updated_at = None

    def state_dict(self) -> dict[str, Any]:
        """The counts that event filters go by. The model and optimizers are saved by themselves."""
        return {
            "counts": dict(self._counts),
            "skipped": int(self.skipped_updates),
            "scale": self.loss_scale,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counts = dict(state["counts"])
        self.skipped_updates = state["skipped"]
        self._restored_scale = state.get("scale")

    def _name_parameters(self) -> dict[str, Tensor]:
        """Call this between steps first: during one, an FSDP model holds stand-ins."""
        groups = [group["params"] for group in self.groups]
        key = [(id(group[0]), len(group)) for group in groups if group]
        if key != self._parameters_key:  # groups may be added in the middle of a run
            self._parameters, self._parameters_key = name_parameters(self.model, groups), key
        return self._parameters


def refuse_halved(parameters: Iterable[Tensor]) -> None:
    if any(IS_HALVED in vars(p) and p.itemsize == 2 for p in parameters):
        raise ValueError(
            "The model is still in half precision for another trainer's master weights. Call "
            "detach(trainer) on that MixedPrecision first: it gives the fp32 model back."
        )


def networks(engine: Engine, only: Names | None = None) -> list[Network]:
    """The engine's networks, or `only` those so named, in the order of their names."""
    found = sorted(handlers_of(engine, Network), key=_NAME)
    if only is None:
        return found
    names = [only] if isinstance(only, str) else only
    return [network for network in found if network.name in names]


def current_network(engine: Engine) -> Network:
    """During a step event, the one that is firing it."""
    return networks(engine, current_step(engine).name)[0]


def require_networks(engine: Engine, needed_by: object, only: Names | None = None) -> list[Network]:
    """`networks(engine, only)`, or an error if any is missing."""
    name = needed_by if isinstance(needed_by, str) else type(needed_by).__name__
    known = [network.name for network in networks(engine)]
    if not known:
        advice = attachments(engine).ambiguity or HOW_TO_GET[StepEvents.STEP_STARTED]
        raise RuntimeError(f"{name} needs step events. {advice}")
    if not set([only] if isinstance(only, str) else only or ()) <= set(known):
        raise ValueError(
            f"{name} has only={only!r}, but the engine's networks are "
            f"{', '.join(map(repr, known))}. Name one of them."
        )
    return networks(engine, only)


def models_of(engine: Engine, only: Names | None = None) -> dict[str, nn.Module]:
    """The models, by name, that a trainer trains, or the one that an evaluator evaluates."""
    evaluated = attachments(engine).model
    if evaluated is not None:
        return {"model": evaluated}
    return {network.name: network.model for network in networks(engine, only)}


def current_inputs(engine: Engine, batch: Any) -> Any:
    """What the only model was given for `batch`, apart from the target.

    If the engine does not say, it goes by the batch's form.
    """
    steps = [network.latest_step for network in networks(engine)]
    if attachments(engine).task is not None and "inputs" in vars(engine.state):
        inputs = vars(engine.state)["inputs"]
    elif len(steps) == 1 and steps[0] is not None and steps[0].inputs is not None:
        inputs = steps[0].inputs
    else:
        inputs = inputs_and_target(collated(batch))[0]
        return main_input(inputs.without_target()) if isinstance(inputs, Keywords) else inputs
    if type(inputs) is tuple and Task.of(engine).pass_targets:
        return inputs_and_target(inputs)[0]
    return inputs.without_target() if isinstance(inputs, Keywords) else inputs
