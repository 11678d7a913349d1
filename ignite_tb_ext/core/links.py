"""Which trainer an evaluator works for, and on which data."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ignite.engine import Engine, Events
from torch import nn

from ignite_tb_ext._compat.ignite_compat import (
    enclosing_engines,
    fire_event,
    handler_lists,
    is_running,
)
from ignite_tb_ext._torch.loaders import loaders_behind
from ignite_tb_ext._warnings import WarnOnce
from ignite_tb_ext.core.data_names import DataNames
from ignite_tb_ext.core.events import RunEvents
from ignite_tb_ext.core.listeners import Listener, listeners_of, prepared_modules, users_entries
from ignite_tb_ext.core.order import LAST, Place, Stage
from ignite_tb_ext.state.walk import find

KEY = "_ignite_tb_ext"  # the attribute of an engine's that holds its record


class Progress(NamedTuple):
    iterations: int = 0
    epochs: int = 0
    updates: int = 0


class Links:
    """The part of an engine's record that says which other engines it knows, through its handlers.

    Attributes:
        handlers: The attached handlers, in the order of attaching.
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
        is_between_runs: Whether the latest run counts for a trainer that is not running.
        runs: How many runs have started.
        earlier: The length of the earlier runs that this one continues from iteration 0.
        is_nested: Whether the latest run was inside another engine's.
        is_borrowed: Whether that was a trainer that does not know this evaluator.
        latest_evaluator: The one that has most recently started or completed in this engine's run.
    """

    def __init__(self) -> None:
        self.data_names, self.is_validating = DataNames(), False
        self.in_train_mode: set[nn.Module] | None = None
        self.loaders: list[Any] = []
        self.handlers: list[Any] = []
        self.model: nn.Module | None = None
        self.task: Any = None
        self.followers: list[tuple[object, Engine]] = []
        self.caller: Engine | None = None
        self.called_at: int | None = None
        self.latest_evaluator: Engine | None = None
        self._disabled: list[object] = []
        self.is_nested = self.is_borrowed = False
        self.is_between_runs = False
        self._validated_after: float = 0  # so many runs of the trainer's; never, if inside one
        self.runs, self.earlier = 0, Progress()
        self.warnings = WarnOnce()

    def evaluators(self, engine: Engine, *, with_followers: bool = False) -> list[Engine]:
        """The evaluators that the handlers name, in the order of attaching."""
        found = [named_engine(handler, "evaluator") for handler in self.handlers]
        found += [evaluator for _, evaluator in self.followers] if with_followers else []
        return [other for other in dict.fromkeys(found) if other not in (None, engine)]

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

    def _start_evaluation(self, engine: Engine) -> None:
        self._find_caller(engine)
        self.called_at = None if self.caller is None else self.caller.state.iteration
        self._name_data(engine)
        trainer = self.trainer(engine, with_followers=True)
        self.is_between_runs = trainer is not None and self._follows_a_run(engine, trainer)
        if self.in_train_mode is None and self.caller is not None and prepared_modules(engine):
            self.in_train_mode = set()
            notes = Listener(self._note_modes, Place(self, Stage.FLUSH, LAST))
            engine.add_event_handler(Events.ITERATION_STARTED(once=1), notes)

    def _follows_a_run(self, engine: Engine, trainer: Engine) -> bool:
        """Whether this is the validation of a script that makes it between its calls of `run`."""
        own, runs = _links(trainer), self._validated_after
        if not self.data_names.is_aside:
            self._validated_after = math.inf if is_running(trainer) else max(runs, own.runs)
        if is_running(trainer) or runs >= own.runs:
            return False
        inside = [h.evaluator for h in own.handlers if hasattr(h, "evaluation_data")]
        return engine not in (*inside, *find(*users_entries(trainer), kind=Engine))

    def _is_needed(self, engine: Engine, handler: object) -> bool:
        trainer = named_engine(handler, "trainer")
        if handler in self._disabled:
            return False
        if trainer in (None, engine) or is_running(trainer):
            return True
        return self.caller in (None, trainer) and not self.is_borrowed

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
            return
        iteration = _links(trainer).earlier.iterations + trainer.state.iteration
        if self.is_validating:
            self.data_names.note_main(data, iteration)
        else:
            present = trainer.state.dataloader
            loaders = loaders_behind(present) or _links(trainer).loaders
            at_start = iteration == 0 or trainer.last_event_name == Events.STARTED
            self.data_names.note(data, present, loaders, iteration, at_start=at_start)

    def _find_caller(self, engine: Engine) -> None:
        outer = [other for other in enclosing_engines() if other is not engine]
        known = next((other for other in outer if _knows(other, engine, with_followers=True)), None)
        trains = any(h.implies_trainer for other in outer for h in _links(other).handlers)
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

    def _tell_trainer(self, engine: Engine, event: RunEvents) -> None:
        trainer = self.trainer(engine, with_followers=True)
        if trainer is not None and (is_running(trainer) or self.is_between_runs):
            _links(trainer).latest_evaluator = engine
            announce(trainer, event)

    def _tell_all(self, engine: Engine, event: RunEvents) -> None:
        for told in (*self.evaluators(engine, with_followers=True), engine):
            announce(told, event)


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
    return evaluator in _links(trainer).evaluators(trainer, with_followers=with_followers)


def _links(engine: Engine) -> Links:
    return vars(engine).get(KEY) or Links()
