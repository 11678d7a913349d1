"""A network with a window for its batches, and a weigher for their losses."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from ignite.engine import Engine
from torch import nn
from torch.jit import ScriptModule

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext._torch.nested import map_tensors
from ignite_tb_ext._torch.optimizers import Optimizers
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.core.settings import is_built_in
from ignite_tb_ext.engine.gradient_hooks import require_linear_hooks
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.replay import can_run_again
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.engine.weigher import Weigher
from ignite_tb_ext.engine.window import Window


class _Called(BaseException):
    """Ends the step function where it calls the model."""


class WeighedNetwork(Network):
    """What a `Stepper` and a `StepEventsAdapter` share: the arithmetic of their updates.

    Attributes:
        accumulates_itself: Whether the script has been seen to add up batches by itself.
        fraction: The whole number that it has divided its latest loss by, as it would for that.
    """

    fires_events = tuple(StepEvents)
    accumulates_itself = _has_tried_hooks = False
    fraction = 1

    def __init__(
        self, model: nn.Module, optimizer: Optimizers, name: str, task: Task | None = None
    ) -> None:
        super().__init__(model, optimizer, name, task)
        self.window = Window(self, stated_sum=False)
        self.weigher = Weigher(self.window, self.run_again)

    @property
    def step_with_loss(self) -> Step | None:
        """The latest step whose loss is this network's."""
        return self.latest_step

    def run_again(
        self, template: Step, earlier: int, context: AbstractContextManager[Any], batch: Any
    ) -> tuple[Step, Any]:
        """The step and the loss that the step function gives for another batch. See `Replay`."""
        raise NotImplementedError

    def model_calls(self, batch: Any, most: int | None = None) -> list[tuple[Any, Any]]:
        """What a step function of the user's gives the model in train mode, as it may prepare it.

        It has none if the task says so, or if the step cannot run again. The step is stopped as it
        makes the last of `most` calls.
        """
        engine, model = self.require_engine(), unwrap(self.model)
        is_known = self.task.prepare_batch is not None or is_built_in(step_function(engine))
        calls: list[tuple[Any, Any]] = []
        if is_known or isinstance(model, ScriptModule) or not can_run_again(engine):
            return calls

        def note(_: nn.Module, args: Any, kwargs: Any) -> None:
            if model.training:  # the model may write into what it is given
                calls.append(map_tensors((args, kwargs), torch.clone))
            if len(calls) == most:
                raise _Called

        template = self.step_with_loss or Step(self, engine.state.iteration)
        with preserve_state(engine, step_function(engine)), Hooks() as hooks, torch.enable_grad():
            model.training = True
            hooks.add(model.register_forward_pre_hook(note, with_kwargs=True, prepend=True))
            with self.replicas.unsynchronised(), suppress(Exception, _Called):
                self.run_again(template, 0, nullcontext(), batch)
        return calls

    def open_window(self, step: Step) -> None:
        is_scaled = step.window_size > 1 or step.loss_scale != 1 or self.window.parts > 1
        if is_scaled and not self._has_tried_hooks:
            require_linear_hooks(self)
            self._has_tried_hooks = True
        self.window.open(step)

    def close_window(self, *, drop: bool = False) -> None:
        raise NotImplementedError

    def window_state(self) -> dict[str, Any]:
        return self.window.state_dict()

    def load_window(self, state: Mapping[str, Any] | None) -> None:
        """Load what `window_state` has given. None empties the window."""
        self.window.discard()
        if state is not None:
            self.window.load_state_dict(state)

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self.window.discard()
        self.window.closed = None
        self.weigher.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.weigher.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.window.closed = None
        self.weigher.load_state_dict(state)
