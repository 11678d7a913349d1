"""The base of handlers that change training."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ignite.engine import Engine

from ignite_tb_ext.engine.attachments import handlers_of
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.network import Network, networks, require_networks
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.step import Step, current_step
from ignite_tb_ext.engine.stepper import Stepper

WINDOW = "the window"  # what an accumulating handler claims


class Control(Handler):
    """A handler that acts on all of an engine's networks, or `only` on the one of that name."""

    _shapes_step = True
    # What this handler decides. Two handlers cannot decide the same thing for one network.
    _claim: ClassVar[str | None] = None
    # Whether it needs the first three step events, or sets fields that only a stepper reads.
    _needs_stepper: ClassVar[bool] = False

    def __init__(self, *, only: str | None = None) -> None:
        if only is not None and not isinstance(only, str):
            raise TypeError(f"only must be a network's name, such as 'critic', got {only!r}.")
        self.only = only

    def acts_on(self, name: str) -> bool:
        return self.only is None or self.only == name

    def check(self, engine: Engine) -> None:
        found = require_networks(engine, self, adapter_serves=not self._needs_stepper)
        names = [network.name for network in found]
        if self.only is not None and self.only not in names:
            raise ValueError(
                f"{type(self).__name__} has only={self.only!r}, but the engine's networks are "
                f"{', '.join(map(repr, names))}. Name one of them."
            )
        self._refuse_adapters(engine)

    def _networks(self, engine: Engine) -> list[Network]:
        return [network for network in networks(engine) if self.acts_on(network.name)]

    def _steppers(self, engine: Engine) -> list[Stepper]:
        return [network for network in self._networks(engine) if isinstance(network, Stepper)]

    def _on_step(self, engine: Engine, event: StepEvents, action: Callable[[Step], None]) -> None:
        """Call `action(step)` on a step event of the networks that this handler acts on."""
        when = None if self.only is None else lambda e: current_step(e).name == self.only
        self.listen(engine, event, lambda e: action(current_step(e)), Stage.CONTROL, when=when)

    def _group_settings(self, index: int, group: Mapping[str, Any]) -> dict[str, float]:
        """What this handler applies to an optimizer's group, for `HyperparameterLogger`."""
        return {}

    def _refuse_bad_engine(self, engine: Engine) -> None:
        super()._refuse_bad_engine(engine)
        self._refuse_adapters(engine)
        for other in handlers_of(engine, Control):
            overlap = other.only is None or self.acts_on(other.only)
            if self._claim is not None and other._claim == self._claim and overlap:
                raise ValueError(
                    f"{other!r} already decides {self._claim} here, so {self!r} cannot. Attach "
                    "one of them, or give each its own network with only=."
                )

    def _refuse_adapters(self, engine: Engine) -> None:
        for network in self._networks(engine):
            if self._needs_stepper and not isinstance(network, Stepper):
                raise RuntimeError(
                    f"{type(self).__name__} has to act inside the step, which StepEventsAdapter "
                    f"only watches. Train {network.name!r} with create_trainer(), or step through "
                    "a Stepper."
                )
