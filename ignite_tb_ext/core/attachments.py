"""The handlers that an engine has, and the life cycle that they go through together."""

import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from ignite.engine import Engine, Events
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from ignite_tb_ext._compat.ignite_compat import (
    batches_already_done,
    enclosing_engines,
    forget_run,
    handler_lists,
    is_running,
    on_failure,
)
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.lockstep import barrier_of
from ignite_tb_ext.core.data_names import DataNames
from ignite_tb_ext.core.events import HOW_TO_GET, RunEvents, register_events
from ignite_tb_ext.core.links import KEY, Links, Progress, announce, named_engine
from ignite_tb_ext.core.listeners import (
    Listener,
    arrange,
    entries_of,
    let_exceptions_through,
    listener_in,
    listeners_of,
    owner_of,
    remove_listeners,
)
from ignite_tb_ext.core.order import FIRST, LAST, Place, Stage
from ignite_tb_ext.core.plan import Plan
from ignite_tb_ext.state.fingerprints import WeightMarks

Kind = TypeVar("Kind")


class Failure(NamedTuple):
    """The exception that is ending a run, the last event, and the sinks that have been told."""

    error: BaseException
    event: Any
    told: list[object]


class Attachments(Links):
    """The record behind `Run`. It is kept on the engine for as long as anything uses it.

    Attributes:
        ambiguity: Why no networks were found in the step function, although it has optimizers.
        preemption: While `AutoResume` is on this trainer, how to learn that the job must stop.
        home: Where `AutoResume` keeps this trainer's checkpoints.
        is_branching: Whether the latest run began from another run's checkpoint.
        is_repeating: Whether the events that start it had been fired before its checkpoint.
        is_taken_back: Whether `Recover` has begun it again, inside this call of `run`.
        plan: The latest run's, once somebody has asked for it.
        epoch_start: The iteration after which the current epoch's first batch came.
        starting: Whether the handlers are being checked.
        returning: Whether `run` is about to return or raise.
        failure: While it is about to raise, what.
        during_run: Is closed as `run` returns or raises.
        has_updated: Whether an optimizer was seen to step during a run.
    """

    # Set by the package, since it needs the step's code, which is above this.
    search: ClassVar[Callable[[Engine], None]]

    def __init__(self) -> None:
        super().__init__()
        self.ambiguity: str | None = None
        self.by_kind: dict[type, tuple[Any, ...]] = {}  # for `handlers_of`, which steps call
        self.preemption: Any = None
        self.home: Path | str = ""
        self.is_branching = self.is_repeating = self.is_taken_back = False
        self.plan: Plan | None = None
        self.failure: Failure | None = None
        self.left: tuple[Progress, WeightMarks] | None = None  # by the last run
        self.epoch_start = 0
        self.starting = self.returning = self.has_updated = self._has_failed = False
        self.during_run = ExitStack()
        self._arranged: list[int] = []

    def add(self, handler: object) -> None:
        self.handlers.append(handler)
        self.by_kind = {}

    def link(self, engine: Engine, handler: object) -> None:
        """Introduce the engine to the one that a new handler names."""
        evaluator, trainer = named_engine(handler, "evaluator"), named_engine(handler, "trainer")
        if evaluator not in (None, engine):
            install(evaluator).set_caller(evaluator, engine)
        if trainer not in (None, engine):
            install(trainer).followers.append((handler, engine))

    def remove(self, engine: Engine, handler: Any) -> None:
        remove_listeners(engine, handler)
        self.handlers[:] = [other for other in self.handlers if other is not handler]
        self.by_kind = {}
        evaluator, trainer = named_engine(handler, "evaluator"), named_engine(handler, "trainer")
        if trainer is not None:
            of_trainer = attachments(trainer)
            of_trainer.followers = [f for f in of_trainer.followers if f != (handler, engine)]
        if not handler.is_found and all(other.is_found for other in self.handlers):
            for network in list(self.handlers):
                network.detach(engine)
        for involved in filter(None, (engine, evaluator, trainer)):
            attachments(involved).uninstall_if_unused(involved)

    def find_networks(self, engine: Engine) -> None:
        """Look for the step function's networks, at another time than a run's start."""
        was_starting, self.starting = self.starting, True
        known = list(self.handlers)
        try:
            Attachments.search(engine)
            for network in [handler for handler in self.handlers if handler not in known]:
                network.prepare_run(engine)
        finally:
            self.starting = was_starting

    def check(self, engine: Engine) -> None:
        """Let the handlers finish setting up, and then have each check the whole."""
        self.starting = True
        try:
            Attachments.search(engine)
            for handler in self.handlers:  # the list may grow meanwhile
                handler.prepare_run(engine)
            for handler in self.handlers if world_size() > 1 else ():
                barrier_of(handler).start_run()
            for handler in self.handlers:
                if self._is_needed(engine, handler):
                    handler.check(engine)
            for evaluator in self.evaluators(engine, with_followers=True):
                if not (of_evaluator := install(evaluator)).starting and not is_running(evaluator):
                    of_evaluator.set_caller(evaluator, engine)
                    of_evaluator.check(evaluator)
            self.warn_of_unfired_events(engine)
        finally:
            self.starting = False

    def warn_of_unfired_events(self, engine: Engine) -> None:
        fired = {event for handler in self.handlers for event in handler.fires_events}
        for event, entries in entries_of(engine).items():
            for entry in entries if event in HOW_TO_GET and event not in fired else ():
                listener, owner = listener_in(entry), owner_of(entry)
                if (listener is None or not listener.optional) and owner is not self:
                    name = getattr(owner, "__name__", type(owner).__name__)
                    event_name = event.name.removeprefix("TB_EXT_")
                    self.warnings.warn(
                        (name, event),
                        f"{name} listens to {event_name}, which nothing on this engine fires, so "
                        f"it will never be called. {HOW_TO_GET[event]}",
                    )

    def install(self, engine: Engine) -> None:
        vars(engine)[KEY] = self
        register_events(engine)
        self._starts = Listener(self._start_run, Place(self, Stage.PREPARE, FIRST))
        self._epoch_starts = Listener(self._start_epoch, Place(self, Stage.PREPARE, FIRST))
        engine.add_event_handler(Events.STARTED, self._starts)
        engine.add_event_handler(Events.EPOCH_STARTED, self._epoch_starts)
        ends = Listener(self._end_epoch, Place(self, Stage.PREPARE, FIRST))
        engine.add_event_handler(Events.EPOCH_COMPLETED | Events.TERMINATE, ends)
        resets = Listener(self._reset_new_run, Place(self, Stage.WINDOW, FIRST))
        engine.add_event_handler(Events.STARTED, resets)
        for events, callback, place in (
            (Events.COMPLETED, self._complete, Place(self, Stage.REPORT, LAST)),
            (Events.COMPLETED | Events.INTERRUPT, self._return, Place(self, Stage.FLUSH, LAST)),
        ):
            engine.add_event_handler(events, Listener(callback, place))
            engine.add_event_handler(Events.TERMINATE, Listener(callback, place, when=_is_the_end))
        on_failure(engine, self._fail)
        if is_running(engine) and engine.state.epoch_length:
            self.epoch_start = max(engine.state.epoch - 1, 0) * engine.state.epoch_length
        arrange(engine, running=is_running(engine))

    def uninstall_if_unused(self, engine: Engine) -> None:
        if not (self.handlers or self.followers or self.task or self.trainer(engine)):
            remove_listeners(engine, self)
            on_failure(engine, None)
            vars(engine).pop(KEY, None)
            self.during_run.close()

    def _start_run(self, engine: Engine) -> None:
        self._has_failed, self.plan = False, None
        self._start_evaluation(engine)
        let_exceptions_through(engine)
        self.check(engine)
        self.runs += 1
        self._arrange(engine, self._starts)
        self._tell_trainer(engine, RunEvents.EVALUATION_STARTED)
        if not (self.has_updated or self.task or any(h.implies_trainer for h in self.handlers)):
            note = partial(self._note_update, weakref.ref(engine))
            self.during_run.callback(register_optimizer_step_post_hook(note).remove)

    def _note_update(self, engine: weakref.ref[Engine], *_: object) -> None:
        if not self.has_updated and not torch.compiler.is_compiling():
            self.has_updated = next(enclosing_engines(), None) is engine()

    def _reset_new_run(self, engine: Engine) -> None:
        left, self.left = self.left, None
        if engine.state.iteration == 0:
            continues = left is not None and left[1].fit(self._weights())
            for evaluator in () if continues else self.evaluators(engine, with_followers=True):
                attachments(evaluator).data_names = DataNames()
            self.earlier = left[0] if left and continues else Progress()
            for handler in self.handlers:
                if not (continues and handler.spans_runs):
                    handler.reset(engine)
        for _, listener in listeners_of(engine):
            listener.offset = self.earlier.iterations

    def _weights(self) -> list[Tensor]:
        return [p for n in self._networks() for p in n.model.parameters() if not is_lazy(p)]

    def _networks(self) -> list[Any]:
        return [h for h in self.handlers if h.implies_trainer and hasattr(h, "attempted_updates")]

    def _start_epoch(self, engine: Engine) -> None:
        self.epoch_start = engine.state.iteration - batches_already_done(engine)
        if self._arranged != _last_entries(engine):  # handlers have been added in Ignite's way
            self._arrange(engine, self._epoch_starts)

    def _arrange(self, engine: Engine, first: Listener) -> None:
        arrange(engine, running=True, first=first)
        self._arranged = _last_entries(engine)

    def _end_epoch(self, engine: Engine) -> None:
        self._tell_trainer(engine, RunEvents.EVALUATION_ENDING)

    def _complete(self, engine: Engine) -> None:
        if self.data_names.latest is None:
            self.data_names.main_metrics = dict(engine.state.metrics)
        if self.trainer(engine, with_followers=True) is None:
            self._tell_all(engine, RunEvents.TRAINING_COMPLETED)
        self._tell_trainer(engine, RunEvents.EVALUATION_COMPLETED)

    def _return(self, engine: Engine) -> None:
        self.during_run.close()
        self.returning = True
        try:
            self._tell_all(engine, RunEvents.RETURNING)
        finally:
            self.returning = False
        updates = min((network.updates for network in self._networks()), default=0)
        done = engine.state.iteration, engine.state.epoch, updates
        self.left = (
            Progress(*map(sum, zip(self.earlier, done, strict=True))),
            WeightMarks(self._weights()),
        )
        self._arranged = []
        arrange(engine, running=False)  # a profiler that is attached next finds each listener

    def _fail(self, engine: Engine) -> None:
        if isinstance(error := sys.exc_info()[1], GeneratorExit):
            return  # an interrupted run is being discarded, and has returned already
        if not self._has_failed:
            self._has_failed = True
            # `SystemExit` is how a job stops on purpose.
            pruned = getattr(sys.modules.get("optuna"), "TrialPruned", ())  # and a trial does
            is_crash = isinstance(error, Exception | KeyboardInterrupt)
            is_crash &= not isinstance(error, pruned)
            self.failure = (
                Failure(error, engine.last_event_name, []) if error and is_crash else None
            )
            with ExitStack() as finish:
                finish.callback(setattr, self, "failure", None)  # it holds the step's tensors
                finish.callback(self._return, engine)
                finish.callback(forget_run, engine)  # the user will mend the cause, and run again
                announce(engine, RunEvents.FAILING)
        forget_run(engine)


def attachments(engine: Engine) -> Attachments:
    """The engine's record. If it has none, an empty one that is not kept."""
    return vars(engine).get(KEY) or Attachments()


def install(engine: Engine) -> Attachments:
    """The engine's record, which it is given if need be."""
    attached = attachments(engine)
    if KEY not in vars(engine):
        attached.install(engine)
    return attached


def forget_attachments(engine: Engine) -> None:
    """Drop the record of a scratch engine, which has other lists of handlers."""
    vars(engine).pop(KEY, None)
    on_failure(engine, None)


def handlers_of(engine: Engine, kind: type[Kind]) -> tuple[Kind, ...]:
    try:
        return engine.__dict__[KEY].by_kind[kind]  # type: ignore[no-any-return]
    except KeyError:
        attached = attachments(engine)
    found = attached.by_kind[kind] = tuple(h for h in attached.handlers if isinstance(h, kind))
    return found


def _is_the_end(engine: Engine) -> bool:
    return engine.should_terminate == "skip_completed"  # else `COMPLETED` follows `TERMINATE`


def _last_entries(engine: Engine) -> list[int]:
    return [id(entries[-1]) for entries in handler_lists(engine).values() if entries]
