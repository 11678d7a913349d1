"""The base of observers that read gradients."""

from functools import wraps
from typing import Any

from ignite.engine import Engine, Events, EventsList

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.core import Stage, StepEvents
from ignite_tb_ext.engine.cadence import AfterUpdate, listen_to_next_update, updates_of
from ignite_tb_ext.engine.network import Names, networks, require_networks
from ignite_tb_ext.engine.step import Step, current_step
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.state.fields import Stateful, saved


class GradientObserver(Observer, Stateful):
    """An observer of the true gradients. A subclass implements `observe_gradients`.

    Once due, it waits for each network's next `BACKWARD_COMPLETED`. So under gradient accumulation,
    mixed precision and clipping it sees one big batch's gradients, unscaled and unclipped.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between observations. Each network is observed at its next update.
        every_updates: Updates in place of iterations.
        only: The name of the one network to observe, or several names.

    Attributes:
        due: The names of the networks that are waited for.

    Examples:
        >>> class LargestGradient(GradientObserver):
        ...     def observe_gradients(self, step, iteration):
        ...         largest = max(p.grad.abs().max() for p in step.parameters.values())
        ...         self.sink.scalar(f"{step.name}/largest_gradient", largest, iteration)
        >>> GradientAccumulation(2).attach(trainer)
        >>> LargestGradient(sink, every=1).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [step for step, _ in sink.scalars["model/largest_gradient"]]
        [2, 4]
    """

    is_base = spans_runs = needs_networks = True
    observe_event = Events.ITERATION_STARTED
    observe_stage = Stage.CONTROL  # in time for a `BACKWARD_COMPLETED` that is its own event

    due: set[str] = saved(set())
    _served: bool = saved(False)

    def __init__(
        self,
        sink: Sinks,
        *,
        every: int = 100,
        every_updates: int | None = None,
        only: Names | None = None,
    ) -> None:
        super().__init__(sink, every=positive_int("every", every), every_updates=every_updates)
        self.only = only

    def observe_gradients(self, step: Step, iteration: int) -> AfterUpdate:
        """Log what you read in the `.grad` of `step.parameters`, at `iteration`.

        To see the update too, return a function. It is called after `optimizer.step()`.
        """
        raise NotImplementedError

    def observe(self, engine: Engine) -> None:
        self.due.update(network.name for network in networks(engine, self.only))

    def check(self, engine: Engine) -> None:
        require_networks(engine, self, self.only)
        super().check(engine)

    def schedule_observe(self, engine: Engine, event: Any) -> None:
        for single in event if isinstance(event, EventsList) else [event]:
            if single in tuple(StepEvents):  # these concern one network
                self.listen(engine, single, self._schedule_network)
            else:
                super().schedule_observe(engine, single)
        self.schedule_gradients(engine)

    def schedule_gradients(self, engine: Engine) -> None:
        """Have `observe_gradients` called at the next update of each network that is `due`."""

        @wraps(self.observe_gradients)  # with its name, and its mark if it is `side_effect_free`
        def observe(step: Step) -> AfterUpdate:
            self._served = True
            return self.observe_gradients(step, self.iteration(engine))

        listen_to_next_update(self, engine, lambda: self.due, observe)
        self.listen(engine, Events.COMPLETED, self._warn_if_never_served, Stage.REPORT)

    def _schedule_network(self, engine: Engine) -> None:
        self.due.update({current_step(engine).name} & {n.name for n in networks(engine, self.only)})

    def _warn_if_never_served(self, engine: Engine) -> None:
        is_early = self.every_updates and updates_of(engine)  # it is due an update ahead
        if self.due and not self._served and not is_early:
            self.warn_once(
                "unserved",
                f"{type(self).__name__} has logged nothing: no update came after it was scheduled. "
                "Lower every=, and check that the step uses the optimizer that it was given.",
            )
