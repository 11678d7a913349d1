"""What all observers share: their sinks, their cadence, and the containment of their faults."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from ignite.engine import CallableEventWithFilter, Engine, Events, EventsList

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.engine.attachments import attachments
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.step import Step, current_step
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.sinks.faults import Faults
from ignite_tb_ext.sinks.sink import SinkGroup, Sinks

_PER_BATCH = (StepEvents.STEP_STARTED, StepEvents.LOSS_COMPLETED, StepEvents.BATCH_ACCUMULATED)


class Observer(Handler):
    """A handler that logs when it is due. A subclass implements `observe`.

    An exception in `observe` becomes one warning, and training goes on. The sinks are flushed
    before `run` returns.

    Args:
        sink: A sink, or a list of them. `self.sink` logs to them all.
        every: Iterations from one `observe` to the next; None for each end of an epoch.

    Examples:
        >>> class BatchMean(Observer):
        ...     def observe(self, engine):
        ...         self.sink.scalar("mean", engine.state.batch[0].mean(), self.iteration(engine))
        >>> BatchMean(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [step for step, _ in sink.scalars["mean"]]
        [2, 4]
    """

    # Where `observe` runs by default: the event on which `every` is looked at, and the stage.
    _tick: ClassVar[Events] = Events.ITERATION_COMPLETED
    _stage: ClassVar[Stage] = Stage.REPORT

    def __init__(self, sink: Sinks, *, every: int | None = None) -> None:
        self.sink = SinkGroup(sink)
        self.every = None if every is None else positive_int("every", every)
        self._faults = Faults()
        self._needs_stepper = False

    def attach(self, engine: Engine, event: Any = None) -> None:
        """Start observing `engine`; on an Ignite `event`, filtered or not, in place of `every`."""
        self._attach(engine, partial(self._register_with, event))

    def observe(self, engine: Engine) -> None:
        """Log to `self.sink`."""
        raise NotImplementedError

    def iteration(self, engine: Engine) -> int:
        """The step to log at: the trainer's iteration, also on an evaluator that it runs."""
        return (attachments(engine).trainer or engine).state.iteration

    def check(self, engine: Engine) -> None:
        if not attachments(engine).is_mid_training:  # by then a closed sink is only a warning
            self.sink._require_open()
        if self._needs_stepper and not any(isinstance(n, Stepper) for n in networks(engine)):
            raise RuntimeError(
                f"{type(self).__name__} is attached to an event that only a Stepper fires. Build "
                "the trainer with create_trainer(), or choose another event."
            )
        attachments(engine).before_return(self, self.sink.flush)

    def _schedule(self, engine: Engine, event: Any) -> None:
        """Have `observe` called on `event`, or at the default cadence if that is None."""
        every = 1
        if event is None and self.every is None:
            event = Events.EPOCH_COMPLETED
        elif event is None and self.every is not None:
            event, every = self._tick, self.every
        self.listen(engine, event, self._contained(self.observe), self._stage, every=every)

    def _contained(self, action: Callable[[Engine], None]) -> Callable[[Engine], None]:
        def run(engine: Engine) -> None:
            attached = attachments(engine)
            if not attached.will_do(self):  # `run` has returned from an interruption meanwhile
                attached.before_return(self, self.sink.flush)
            try:
                action(engine)
            except Exception as error:
                for sink in self.sink.members:
                    sink.dropped += 1
                subject = f"{type(self).__name__} could not log at step {self.iteration(engine)}"
                self._faults.report(subject, error)

        return run

    def _register_with(self, event: Any, engine: Engine) -> None:
        events = list(event) if isinstance(event, EventsList) else [] if event is None else [event]
        for each in events:
            if not isinstance(each, CallableEventWithFilter | str):
                raise TypeError(
                    f"event must be an Ignite event, got {each!r}. Pass one such as "
                    "Events.EPOCH_COMPLETED or Events.ITERATION_COMPLETED(every=10)."
                )
            if each == Events.EXCEPTION_RAISED:
                raise ValueError(
                    "Ignite swallows every exception once a handler has been on EXCEPTION_RAISED. "
                    "Choose another event."
                )
        self._needs_stepper = any(each in _PER_BATCH for each in events)
        self.register(engine)
        self._schedule(engine, event)


class GradientObserver(Observer):
    """An observer that, once due, waits for each network's next `BACKWARD_COMPLETED`."""

    _tick = Events.ITERATION_STARTED
    _stage = Stage.CONTROL  # falls due in time for a `BACKWARD_COMPLETED` that is its own event

    def __init__(self, sink: Sinks, *, every: int) -> None:
        super().__init__(sink, every=positive_int("every", every))
        self._due: set[str] = set()
        self._served = False

    def _observe_gradients(self, step: Step, iteration: int) -> None:
        raise NotImplementedError

    def register(self, engine: Engine) -> None:
        self.listen(
            engine,
            StepEvents.BACKWARD_COMPLETED,
            self._contained(self._gradients_ready),
            Stage.MEASURE,
            when=lambda engine: self._due and current_step(engine).name in self._due,
        )
        self.listen(engine, Events.COMPLETED, self._say_if_never_served, Stage.REPORT)

    def check(self, engine: Engine) -> None:
        require_networks(engine, self)
        super().check(engine)

    def reset(self, engine: Engine) -> None:
        self._due.clear()

    def observe(self, engine: Engine) -> None:
        self._due.update(network.name for network in networks(engine))

    def state_dict(self) -> dict[str, Any]:
        return {"due": sorted(self._due), "served": self._served}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._due, self._served = set(state["due"]), state["served"]

    def _schedule(self, engine: Engine, event: Any) -> None:
        for each in event if isinstance(event, EventsList) else [event]:
            if each in tuple(StepEvents):  # these concern one network
                self.listen(engine, each, lambda engine: self._due.add(current_step(engine).name))
            else:
                super()._schedule(engine, each)

    def _say_if_never_served(self, engine: Engine) -> None:
        if self._due and not self._served:
            self._faults.warn(
                "unserved",
                f"{type(self).__name__} has logged nothing: no update came after it fell due. Make "
                "it due sooner, and check that the step uses the optimizer that it was given.",
            )

    def _gradients_ready(self, engine: Engine) -> None:
        step = current_step(engine)
        self._due.discard(step.name)
        self._served = True
        self._observe_gradients(step, self.iteration(engine))
