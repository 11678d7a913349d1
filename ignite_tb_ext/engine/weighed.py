"""A network with a window for its batches, and a weigher for their losses."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from ignite.engine import Engine
from torch import nn

from ignite_tb_ext._torch.optimizers import Optimizers
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.engine.weigher import Weigher
from ignite_tb_ext.engine.window import Window


class WeighedNetwork(Network):
    """What a `Stepper` and a `StepEventsAdapter` share: the arithmetic of their updates.

    Attributes:
        accumulates_itself: Whether the script has been seen to add up batches by itself.
    """

    fires_events = tuple(StepEvents)
    accumulates_itself = False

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
