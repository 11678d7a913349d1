"""The handlers that an engine has, and the life cycle that they go through together."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ignite_tb_ext._compat.ignite_compat import (
    batches_already_done,
    enclosing_engines,
    fire_event,
    forget_run,
    handler_lists,
    is_running,
    on_failure,
)
from ignite_tb_ext._compat.torch_compat import tensor_version
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.lockstep import barrier_of
from ignite_tb_ext._torch.loaders import loaders_behind
from ignite_tb_ext._warnings import WarnOnce
from ignite_tb_ext.core.data_names import DataNames
from ignite_tb_ext.core.events import HOW_TO_GET, RunEvents, register_events
from ignite_tb_ext.core.listeners import (
    Listener,
    arrange,
    entries_of,
    let_exceptions_through,
    listener_in,
    listeners_of,
    owner_of,
    prepared_modules,
    remove_listeners,
)
from ignite_tb_ext.core.order import FIRST, LAST, Place, Stage
from ignite_tb_ext.core.plan import Plan

Kind = TypeVar("Kind")

_KEY = "_ignite_tb_ext"


class Failure(NamedTuple):
    """The exception that is ending a run, the last event, and the sinks that have been told."""

    error: BaseException
    event: Any
    told: list[object]


class Progress(NamedTuple):
    iterations: int = 0
    epochs: int = 0
    updates: int = 0


class Attachments:
    """The record behind `Run`. It is kept on the engine for as long as anything uses it.

    Attributes:
        handlers: The attached handlers, in the order of attaching.
        ambiguity: Why no networks were found in the step function, although it has optimizers.
        model: On an evaluator from `create_evaluator`: its model.
        task: That evaluator's `Task`.
        followers: The handlers on other engines that have this one as their `trainer`, and where.
        caller: Of the trainers that know this evaluator, the one that it works for at present.
        called_at: That trainer's iteration, when this engine last started.
        data_names: Of an evaluator's data sets.
        in_train_mode: What an evaluator's handlers had left so, as its latest run came to a step.
            None until it has run for a trainer.
        loaders: Those that the latest run's iterator drew from as it began.
        is_validating: Whether `Validate` is running it.
        is_nested: Whether the latest run was inside another engine's.
        is_borrowed: Whether that was a trainer that does not know this evaluator.
        latest_evaluator: The one that has most recently started or completed in this engine's run.
        preemption: While `AutoResume` is on this trainer, how to learn that the job must stop.
        home: Where `AutoResume` keeps this trainer's checkpoints.
        is_branching: Whether the latest run began from another run's checkpoint.
        is_repeating: Whether the events that start it had been fired before its checkpoint.
        is_taken_back: Whether `Recover` has begun it again, inside this call of `run`.
        plan: The latest run's, once somebody has asked for it.
        runs: How many runs have started.
        earlier: The length of the earlier runs that this one continues from iteration 0.
        epoch_start: The iteration after which the current epoch's first batch came.
        starting: Whether the handlers are being checked.
        returning: Whether `run` is about to return or raise.
        failure: While it is about to raise, what.
        has_updated: Whether an optimizer was seen to step during a run.
    """

    # Set by the package, since it needs the step's code, which is above this.
    search: ClassVar[Callable[[Engine], None]]

    def __init__(self) -> None:
        self.ambiguity: str | None = None
        self.data_names, self.is_validating = DataNames(), False
        self.in_train_mode: set[nn.Module] | None = None
        self.loaders: list[Any] = []
        self.handlers: list[Any] = []
        self.by_kind: dict[type, tuple[Any, ...]] = {}  # for `handlers_of`, which steps call
        self.model: nn.Module | None = None
        self.task: Any = None
        self.followers: list[tuple[object, Engine]] = []
        self.caller: Engine | None = None
        self.called_at: int | None = None
        self.latest_evaluator: Engine | None = None
        self.preemption: Any = None
        self.home: Path | str = ""
        self.is_branching = self.is_repeating = self.is_taken_back = False
        self.plan: Plan | None = None
        self.failure: Failure | None = None
        self.earlier = Progress()
        self.left: tuple[Progress, list[tuple[int, int]]] | None = None  # by the last run
        self._disabled: list[object] = []
        self.runs = self.epoch_start = 0
        self.starting = self.returning = self.has_updated = self._has_failed = False
        self.is_nested = self.is_borrowed = False
        self.warnings = WarnOnce()
        self._during_run = ExitStack()
        self._arranged: list[int] = []

    def evaluators(self, engine: Engine, *, with_followers: bool = False) -> list[Engine]:
        """The evaluators that the handlers name, in the order of attaching."""
        found = [named_engine(handler, "evaluator") for handler in self.handlers]
        found += [evaluator for _, evaluator in self.followers] if with_followers else []
        return [other for other in dict.fromkeys(found) if other not in (None, engine)]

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

    def trainer(self, engine: Engine, *, with_followers: bool = False) -> Engine | None:
        """The caller, if this engine is among its `evaluators`."""
        if (caller := self.caller) is None or self.is_borrowed:
            return None
        return caller if _knows(caller, engine, with_followers=with_followers) else None

    def set_caller(self, engine: Engine, trainer: Engine | None, *, borrowed: bool = False) -> None:
        """Work for `trainer`. Handlers whose `trainer` is another engine are disabled."""
        self.caller, self.is_borrowed = trainer, borrowed
        for _, listener in listeners_of(engine):
            listener.active = self._is_needed(engine, listener.place.owner)

    def disable(self, engine: Engine, handlers: list[object]) -> None:
        """Have these handlers do nothing, until this is called again."""
        if handlers or self._disabled:
            self._disabled = handlers
            self.set_caller(engine, self.caller, borrowed=self.is_borrowed)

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
        vars(engine)[_KEY] = self
        register_events(engine)
        self._starts = Listener(self._start_run, Place(self, Stage.PREPARE, FIRST))
        self._epoch_starts = Listener(self._start_epoch, Place(self, Stage.PREPARE, FIRST))
        engine.add_event_handler(Events.STARTED, self._starts)
        engine.add_event_handler(Events.EPOCH_STARTED, self._epoch_starts)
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
            vars(engine).pop(_KEY, None)
            self._during_run.close()

    def _is_needed(self, engine: Engine, handler: object) -> bool:
        trainer = named_engine(handler, "trainer")
        if handler in self._disabled:
            return False
        if trainer in (None, engine) or is_running(trainer):
            return True
        return self.caller in (None, trainer) and not self.is_borrowed

    def _start_run(self, engine: Engine) -> None:
        self._has_failed, self.plan = False, None
        self._find_caller(engine)
        self.called_at = None if self.caller is None else self.caller.state.iteration
        self._name_data(engine)
        if self.in_train_mode is None and self.caller is not None and prepared_modules(engine):
            self.in_train_mode = set()
            notes = Listener(self._note_modes, Place(self, Stage.FLUSH, LAST))
            engine.add_event_handler(Events.ITERATION_STARTED(once=1), notes)
        let_exceptions_through(engine)
        self.check(engine)
        self.runs += 1
        self._arrange(engine, self._starts)
        self._tell_trainer(engine, RunEvents.EVALUATION_STARTED)
        if not (self.has_updated or self.task or any(h.implies_trainer for h in self.handlers)):
            note = partial(self._note_update, weakref.ref(engine))
            self._during_run.callback(register_optimizer_step_post_hook(note).remove)

    def _note_modes(self, engine: Engine) -> None:
        training = {module for module in prepared_modules(engine) if module.training}
        if training != self.in_train_mode:
            self.in_train_mode = training
            self._tell_trainer(engine, RunEvents.MODES_CHANGED)

    def _name_data(self, engine: Engine) -> None:
        trainer, data = self.trainer(engine, with_followers=True), engine.state.dataloader
        # At the start, since `cycle` lets go of its loader after one pass.
        self.loaders = loaders_behind(data) if isinstance(data, Iterator) else []
        if trainer is None or trainer.state.dataloader is None:
            self.data_names.latest = None
        elif self.is_validating:
            self.data_names.note_main(data, trainer.state.iteration)
        else:
            present = trainer.state.dataloader
            loaders = loaders_behind(present) or attachments(trainer).loaders
            self.data_names.note(data, present, loaders, trainer.state.iteration)

    def _find_caller(self, engine: Engine) -> None:
        outer = [other for other in enclosing_engines() if other is not engine]
        known = next((other for other in outer if _knows(other, engine, with_followers=True)), None)
        trains = any(h.implies_trainer for other in outer for h in attachments(other).handlers)
        self.is_nested = bool(outer)
        self.set_caller(engine, known or self.caller, borrowed=trains and known is None)
        disabled = [type(h).__name__ for h in self.handlers if not self._is_needed(engine, h)]
        if self.is_borrowed and disabled:
            self.warnings.warn(
                "borrowed",
                f"A trainer that does not know this evaluator is running it, so its {disabled[0]}, "
                "which was made for another trainer, logs nothing meanwhile. To log here too, pass "
                "Monitor(sink, evaluator=evaluator) or MetricsLogger(sink, trainer).",
            )

    def _note_update(self, engine: weakref.ref[Engine], *_: object) -> None:
        if not self.has_updated and not torch.compiler.is_compiling():
            self.has_updated = next(enclosing_engines(), None) is engine()

    def _reset_new_run(self, engine: Engine) -> None:
        left, self.left = self.left, None
        if engine.state.iteration == 0:
            continues = left is not None and left[1] == self._weights() != []
            for evaluator in () if continues else self.evaluators(engine, with_followers=True):
                attachments(evaluator).data_names = DataNames()
            self.earlier = left[0] if left and continues else Progress()
            for handler in self.handlers:
                if not (continues and handler.spans_runs):
                    handler.reset(engine)
        for _, listener in listeners_of(engine):
            listener.offset = self.earlier.iterations

    def _weights(self) -> list[tuple[int, int]]:
        """Changes if the script loads or initialises what this engine trains."""
        return [(id(p), tensor_version(p)) for n in self._networks() for p in n.model.parameters()]

    def _networks(self) -> list[Any]:
        return [h for h in self.handlers if h.implies_trainer and hasattr(h, "attempted_updates")]

    def _start_epoch(self, engine: Engine) -> None:
        self.epoch_start = engine.state.iteration - batches_already_done(engine)
        if self._arranged != _last_entries(engine):  # handlers have been added in Ignite's way
            self._arrange(engine, self._epoch_starts)

    def _arrange(self, engine: Engine, first: Listener) -> None:
        arrange(engine, running=True, first=first)
        self._arranged = _last_entries(engine)

    def _complete(self, engine: Engine) -> None:
        if self.data_names.latest is None:
            self.data_names.main_metrics = dict(engine.state.metrics)
        if self.trainer(engine, with_followers=True) is None:
            self._tell_all(engine, RunEvents.TRAINING_COMPLETED)
        self._tell_trainer(engine, RunEvents.EVALUATION_COMPLETED)

    def _tell_trainer(self, engine: Engine, event: RunEvents) -> None:
        trainer = self.trainer(engine, with_followers=True)
        if trainer is not None and is_running(trainer):
            attachments(trainer).latest_evaluator = engine
            announce(trainer, event)

    def _return(self, engine: Engine) -> None:
        self._during_run.close()
        self.returning = True
        try:
            self._tell_all(engine, RunEvents.RETURNING)
        finally:
            self.returning = False
        updates = min((network.updates for network in self._networks()), default=0)
        done = engine.state.iteration, engine.state.epoch, updates
        self.left = Progress(*map(sum, zip(self.earlier, done, strict=True))), self._weights()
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

    def _tell_all(self, engine: Engine, event: RunEvents) -> None:
        for told in (*self.evaluators(engine, with_followers=True), engine):
            announce(told, event)


def attachments(engine: Engine) -> Attachments:
    """The engine's record. If it has none, an empty one that is not kept."""
    return vars(engine).get(_KEY) or Attachments()


def install(engine: Engine) -> Attachments:
    """The engine's record, which it is given if need be."""
    attached = attachments(engine)
    if _KEY not in vars(engine):
        attached.install(engine)
    return attached


def forget_attachments(engine: Engine) -> None:
    """Drop the record of a scratch engine, which has other lists of handlers."""
    vars(engine).pop(_KEY, None)
    on_failure(engine, None)


def handlers_of(engine: Engine, kind: type[Kind]) -> tuple[Kind, ...]:
    try:
        return engine.__dict__[_KEY].by_kind[kind]  # type: ignore[no-any-return]
    except KeyError:
        attached = attachments(engine)
    found = attached.by_kind[kind] = tuple(h for h in attached.handlers if isinstance(h, kind))
    return found


def named_engine(handler: object, role: str) -> Any:
    """The engine that a handler keeps in the attribute `role`, or None."""
    engine = getattr(handler, role, None)
    return engine if isinstance(engine, Engine) else None


def announce(engine: Engine, event: RunEvents) -> None:
    """Fire an event in the middle of another, which stays the engine's latest."""
    if handler_lists(engine).get(event):
        latest = engine.last_event_name
        fire_event(engine, event)
        engine.last_event_name = latest


def _knows(trainer: Engine, evaluator: Engine, *, with_followers: bool) -> bool:
    return evaluator in attachments(trainer).evaluators(trainer, with_followers=with_followers)


def _is_the_end(engine: Engine) -> bool:
    return engine.should_terminate == "skip_completed"  # else `COMPLETED` follows `TERMINATE`


def _last_entries(engine: Engine) -> list[int]:
    return [id(entries[-1]) for entries in handler_lists(engine).values() if entries]
