"""The handlers that an engine has, and the life cycle that they go through together."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from ignite.engine import Engine, Events
from torch import nn

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.events import register_events
from ignite_tb_ext.engine.order import Listener, Stage, arrange

if TYPE_CHECKING:
    from ignite_tb_ext.engine.handler import Handler

Kind = TypeVar("Kind")


class Attachments:
    """What this library knows about one engine. It lives on the engine, and dies with it.

    Attributes:
        handlers: The attached handlers.
        trainer: On an evaluator: the trainer whose `Validate` runs it.
        model: On an evaluator from `create_evaluator`: its model.
        runs: How many runs have started.
        epoch_start: The iteration after which the current epoch's first batch came.
    """

    def __init__(self, engine: Engine) -> None:
        self.handlers: list[Handler] = []
        self.by_kind: dict[type, tuple[Any, ...]] = {}  # for `handlers_of`, which steps call
        self.trainer: Engine | None = None
        self.model: nn.Module | None = None
        self.runs = 0
        self.epoch_start = 0
        self.starting = False
        self._before_return: dict[Hashable, Callable[[], None]] = {}

        register_events(engine)
        run_ends = Events.COMPLETED | Events.TERMINATE | Events.INTERRUPT
        engine.add_event_handler(Events.STARTED, Listener(self._start_run, Stage.PREPARE))
        engine.add_event_handler(Events.STARTED, Listener(self._reset_new_run, Stage.WINDOW))
        engine.add_event_handler(Events.EPOCH_STARTED, Listener(self._start_epoch, Stage.PREPARE))
        engine.add_event_handler(run_ends, Listener(self._end_run, Stage.FLUSH))
        _compat.on_failure(engine, self._end_failed_run)
        if _compat.is_running(engine) and engine.state.epoch_length:
            self.epoch_start = max(engine.state.epoch - 1, 0) * engine.state.epoch_length
        else:
            arrange(engine)

    @property
    def is_mid_training(self) -> bool:
        """Whether this is an evaluator whose trainer's run is under way."""
        trainer = self.trainer
        if trainer is None or not _compat.is_running(trainer):
            return False
        return not attachments(trainer).starting

    def set_handlers(self, handlers: Iterable[Handler]) -> None:
        self.handlers[:], self.by_kind = list(handlers), {}

    def before_return(self, key: Hashable, action: Callable[[], None]) -> None:
        """Do `action` once, last of all, when the outermost run returns or raises."""
        if self.trainer is not None and _compat.is_running(self.trainer):
            attachments(self.trainer).before_return(key, action)
        else:
            self._before_return[key] = action

    def will_do(self, key: Hashable) -> bool:
        return key in self._before_return

    def check(self, engine: Engine) -> None:
        """Let the handlers finish setting up, and then have each check the whole."""
        self.starting = True
        try:
            for handler in self.handlers:  # the list may grow meanwhile
                handler._prepare(engine)
            for handler in self.handlers:
                handler.check(engine)
        finally:
            self.starting = False

    def _start_run(self, engine: Engine) -> None:
        self.check(engine)
        self.runs += 1
        # This listener is first on its event, so sorting the rest under Ignite's loop is safe.
        arrange(engine)

    def _reset_new_run(self, engine: Engine) -> None:
        if engine.state.iteration == 0:
            for handler in self.handlers:
                handler.reset(engine)

    def _start_epoch(self, engine: Engine) -> None:
        self.epoch_start = engine.state.iteration - _compat.batches_already_done(engine)
        arrange(engine, but=Events.STARTED)  # for handlers that were added since

    def _end_failed_run(self, engine: Engine) -> None:
        _compat.forget_failed_run(engine)  # the user will mend the cause, and run again
        self._end_run(engine)

    def _end_run(self, engine: Engine) -> None:
        while self._before_return:
            self._before_return.pop(next(iter(self._before_return)))()


def attachments(engine: Engine) -> Attachments:
    found: Attachments | None = vars(engine).get("_ignite_tb_ext")
    if found is None:
        found = vars(engine)["_ignite_tb_ext"] = Attachments(engine)
    return found


def handlers_of(engine: Engine, kind: type[Kind]) -> tuple[Kind, ...]:
    attached = attachments(engine)
    if kind not in attached.by_kind:
        attached.by_kind[kind] = tuple(each for each in attached.handlers if isinstance(each, kind))
    return attached.by_kind[kind]


def batches_into_epoch(engine: Engine) -> int:
    """How many batches of the current epoch have been started."""
    return engine.state.iteration - attachments(engine).epoch_start
