"""A named model with its optimizers: what fires step events on an engine."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext import _compat
from ignite_tb_ext._distributed import is_sharded
from ignite_tb_ext.engine.attachments import attachments, handlers_of
from ignite_tb_ext.engine.events import STEP_COUNT, StepEvents
from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.modules import named_parameters, require_module
from ignite_tb_ext.engine.order import is_heard
from ignite_tb_ext.engine.step import Step

Optimizers = Optimizer | Iterable[Optimizer]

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

    def update_model(self) -> None:
        """Round the copies into the model."""


class Network(Handler):
    """What `Stepper` and `StepEventsAdapter` have in common."""

    _shapes_step = True

    def __init__(self, model: nn.Module, optimizer: Optimizers, name: str) -> None:
        require_module("model", model)
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be a word for tags, such as 'critic', got {name!r}.")
        self.model = model
        self.optimizers = as_optimizers(optimizer)
        self.name = name
        self._step: Step | None = None  # the latest
        self._masters: Masters | None = None
        self._counts = dict.fromkeys((event.value for event in StepEvents), 0)
        # Updates lost to non-finite gradients. A tensor where the adapter has left them unread.
        self._skipped: int | Tensor = 0
        self._parameters: dict[str, Tensor] = {}
        self._parameters_key: object = None
        self._restored_scale: float | None = None  # stands in for the latest step's, after a resume

    @property
    def parameters(self) -> dict[str, Tensor]:
        """By name, the tensors that the optimizers update."""
        if self._masters is not None:
            return self._masters.parameters
        return self._name_parameters()

    def register(self, engine: Engine) -> None:
        for other in networks(engine):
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

    def check(self, engine: Engine) -> None:
        held = set(self._name_parameters().values())
        if self._masters is not None:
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
        self._skipped = 0
        self._step = self._restored_scale = None

    def state_dict(self) -> dict[str, Any]:
        """The counts that event filters go by. The model and optimizers are saved by themselves."""
        return {
            "counts": dict(self._counts),
            "skipped": int(self._skipped),
            "scale": self._loss_scale(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counts = dict(state["counts"])
        self._skipped = state["skipped"]
        self._restored_scale = state.get("scale")

    def _arguments(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizers, **super()._arguments()}

    def _tie_break(self) -> str:
        return f"Network {self.name}"

    def _name_parameters(self) -> dict[str, Tensor]:
        """Call this between steps first: during one, an FSDP model holds stand-ins."""
        groups = [group["params"] for group in self._groups]
        key = [(id(group[0]), len(group)) for group in groups if group]
        if key != self._parameters_key:  # groups may be added in the middle of a run
            self._parameters, self._parameters_key = name_parameters(self.model, groups), key
        return self._parameters

    @property
    def _groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all the optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _members(self, group: Mapping[str, Any]) -> list[Tensor]:
        """Those of `parameters` that an optimizer's group updates."""
        if self._masters is None:
            return list(group["params"])
        return [part for each in group["params"] for part in self._masters.parts_of(each)]

    def _loss_scale(self) -> float | None:
        """The scale of the latest step, if it had one."""
        step = self._step
        if step is None:
            return self._restored_scale
        scaled = step.loss_scale != 1 or step.autocast_dtype == torch.float16
        return step.loss_scale if scaled else None

    def _fire(self, engine: Engine, event: StepEvents, step: Step) -> None:
        key, state = event._value_, engine.state.__dict__
        count = self._counts[key] = self._counts[key] + 1
        state["step"] = step
        if is_heard(engine, event):
            state[STEP_COUNT] = count
            _compat.fire(engine, event)


def refuse_halved(parameters: Iterable[Tensor]) -> None:
    if any(IS_HALVED in vars(each) and each.itemsize == 2 for each in parameters):
        raise ValueError(
            "The model is still in half precision for another trainer's master weights. Call "
            "detach(trainer) on that MixedPrecision first: it gives the fp32 model back."
        )


def networks(engine: Engine) -> list[Network]:
    """The engine's networks, by name."""
    return sorted(handlers_of(engine, Network), key=lambda network: network.name)


def require_networks(
    engine: Engine, needed_by: object, *, adapter_serves: bool = True
) -> list[Network]:
    found, adapter = networks(engine), ", or attach StepEventsAdapter(model, optimizer)"
    if not found:
        raise RuntimeError(
            f"{type(needed_by).__name__} needs step events. Build the trainer with "
            f"create_trainer(), or step through a Stepper{adapter if adapter_serves else ''}."
        )
    return found


def models_of(engine: Engine) -> dict[str, nn.Module]:
    """By name, the models that a trainer trains, or the one that an evaluator evaluates."""
    evaluated = attachments(engine).model
    if evaluated is not None:
        return {"model": evaluated}
    return {network.name: network.model for network in networks(engine)}


def as_optimizers(optimizer: Optimizers) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise TypeError(
            f"optimizer must be a torch optimizer or a list of them, got {optimizer!r}. "
            "Pass one such as torch.optim.AdamW(model.parameters())."
        )
    return optimizers


def name_parameters(model: nn.Module, groups: list[list[Tensor]]) -> dict[str, Tensor]:
    held = dict.fromkeys(parameter for group in groups for parameter in group)
    named = {name: each for name, each in named_parameters(model).items() if each in held}
    in_model = set(named.values())
    outside = [each for each in held if each not in in_model]  # a loss's temperature, say
    return named | {f"outside_model.{index}": each for index, each in enumerate(outside)}
