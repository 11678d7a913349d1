"""The base of handlers that change training."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any, ClassVar, NoReturn

from ignite.engine import Engine

from ignite_tb_ext._compat.ignite_compat import enclosing_engines
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext.core import Handler, Run, StepEvents
from ignite_tb_ext.core.listeners import Listener
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.ranks import require_on_all
from ignite_tb_ext.engine.step import Step, current_step
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.weighed import WeighedNetwork


class Control(Handler):
    """A handler that changes the step, of all of an engine's networks or `only` of one.

    It takes part in `lr_find`. The step events of other networks do not reach it.

    Args:
        only: The name of the one network to act on.

    Attributes:
        decides: What it decides, in words. Two handlers cannot decide the same for one network.
        needs_every_rank: Whether to refuse a run in which some of the network's ranks lack it, so
            that they would take different steps.

    Notes:
        - Handlers that have state have a `state_dict`, so Ignite's `Checkpoint` can save them.
          `AutoResume` finds them by itself, and also saves the size that `Microbatches("auto")` has
          found.
        - After a sweep, `lr_find` restores all that a `Control` holds.

    Examples:
        >>> class FreezeBias(Control):
        ...     def register(self, engine):
        ...         self.on_step(engine, StepEvents.UPDATE_STARTED, self.drop_gradient)
        ...     def drop_gradient(self, step):
        ...         step.parameters["bias"].grad = None
        >>> before = model.bias.clone()
        >>> FreezeBias(only="model").attach(trainer)
        >>> _ = trainer.run(loader)
        >>> torch.equal(model.bias, before)
        True
    """

    is_base = shapes_step = needs_networks = True
    decides: ClassVar[str | None] = None
    needs_every_rank: ClassVar[bool] = True
    only: str | None = None

    def __init__(self, *, only: str | None = None) -> None:
        if only is not None and not isinstance(only, str):
            raise TypeError(f"only must be a network's name, such as 'critic', got {only!r}.")
        self.only = only

    @property
    def overwrites(self) -> set[str]:
        """The keys of parameter groups whose first values it does not keep."""
        return set()

    def acts_on(self, name: str) -> bool:
        return self.only is None or self.only == name

    def networks(self, engine: Engine) -> list[WeighedNetwork]:
        """The networks that this handler acts on, in the order of their names."""
        return networks(engine, self.only)  # type: ignore[return-value]

    def steppers(self, engine: Engine) -> list[Stepper]:
        """`networks`, for a handler that cannot work in a step function that stays as it is."""
        found = self.networks(engine)
        for network in (network for network in found if not isinstance(network, Stepper)):
            raise RuntimeError(
                f"{self!r} cannot work in a step function that stays as it is, since it has to "
                f"call the model itself, or to replace its inputs or weights. Train "
                f"{network.name!r} with create_trainer(), or step through a Stepper."
            )
        return found  # type: ignore[return-value]

    def on_step(
        self, engine: Engine, event: Any, callback: Callable[[Step], object], **options: Any
    ) -> None:
        """Listen to a step event, with a `callback` that is given the `Step`."""
        with_step = wraps(callback, updated=())(lambda engine: callback(current_step(engine)))
        self.listen(engine, event, with_step, **options)

    def give_up(self, step: Step, message: str) -> NoReturn:
        """End a run whose updates keep being dropped, unless a handler can `rescue` it."""
        engine = next(enclosing_engines(), None) or self.require_engine()  # it may have several
        for control in Run(engine).handlers(Control):
            control.rescue(step)
        raise RuntimeError(message)

    def rescue(self, step: Step) -> None:
        """Another control is about to end the run, on all ranks. Raise to end it otherwise."""

    def group_settings(self, index: int, group: Mapping[str, Any]) -> dict[str, float]:
        """What this handler applies to an optimizer's group, for `HyperparameterLogger`."""
        return {}

    def check(self, engine: Engine) -> None:
        require_networks(engine, self, self.only)
        if self.needs_every_rank and world_size() > 1:
            for network in self.networks(engine):
                require_on_all(self, engine, network.replicas.everyone)

    def _add_listener(self, engine: Engine, event: Any, listener: Listener) -> None:
        if self.only is not None and event in tuple(StepEvents):
            when = listener.when or bool
            listener = replace(
                listener, when=lambda e: self.acts_on(current_step(e).name) and when(e)
            )
        super()._add_listener(engine, event, listener)

    def _attach(self, engine: Engine, register: Callable[[Engine], None]) -> None:
        def register_unless_refused(engine: Engine) -> None:
            for other in Run(engine).handlers(Control):
                overlap = other is not self and (other.only is None or self.acts_on(other.only))
                if overlap and self.decides is not None and other.decides == self.decides:
                    raise ValueError(
                        f"{other!r} already decides {self.decides} here, so {self!r} cannot. "
                        "Attach one of them, or give each its own network with only=."
                    )
            register(engine)

        super()._attach(engine, register_unless_refused)
