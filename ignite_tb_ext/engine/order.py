"""The one mechanism that orders handlers, so that the order of attaching does not matter."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from typing import Any

from ignite.engine import Engine, Events

from ignite_tb_ext import _compat

_EACH_ITERATION = {Events.ITERATION_STARTED, Events.ITERATION_COMPLETED}


class Stage(IntEnum):
    """When a handler runs, among all those on one event.

    Attributes:
        PREPARE: The library's own bookkeeping.
        RESTORE: Load a checkpoint.
        WINDOW: Close an accumulation window, so that all later stages see the updated model.
        CONTROL: Change training.
        MEASURE: Read gradients or run an evaluator, before the user's handlers act on them.
        USER: Everything that was added with Ignite's own methods, in the order of adding.
        REPORT: Log, once Ignite's metrics are computed.
        SAVE: Write a checkpoint, when nothing else will change.
        FLUSH: Wait for the sinks.
    """

    PREPARE = 0
    RESTORE = 1
    WINDOW = 2
    CONTROL = 3
    MEASURE = 4
    USER = 5
    REPORT = 6
    SAVE = 7
    FLUSH = 8


@dataclass(eq=False)
class Listener:
    """A callback as Ignite holds it, with its place in the order."""

    callback: Callable[[Engine], object]
    stage: Stage
    tie_break: str = ""
    owner: object = None
    when: Callable[[Engine], object] | None = None
    every: int = 1
    # Ignite goes on through its old list when a handler is removed in the middle of an event.
    removed: bool = False

    def __call__(self, engine: Engine, *_: object, **__: object) -> None:
        if self.removed or engine.state.iteration % self.every:
            return
        if self.when is None or self.when(engine):
            self.callback(engine)


def listener_in(entry: _compat.HandlerEntry) -> Listener | None:
    """The library's listener in one of Ignite's entries, seen through an event filter."""
    function = getattr(entry[0], "__wrapped__", entry[0])
    return function if isinstance(function, Listener) else None


@dataclass(eq=False)
class _Relay:
    """Listeners that stand side by side, as one of Ignite's entries: each entry costs it time."""

    listeners: list[Listener]

    def __call__(self, engine: Engine) -> None:
        iteration = engine.state.iteration
        for each in self.listeners:
            if iteration % each.every or each.removed:
                continue
            if each.when is None or each.when(engine):
                each.callback(engine)


def entries_of(engine: Engine, event: Any) -> list[_compat.HandlerEntry]:
    """Ignite's entries for an event, with one for each listener."""
    found: list[_compat.HandlerEntry] = []
    for entry in _compat.handler_lists(engine)[event]:
        if isinstance(entry[0], _Relay):
            found += [(each, *entry[1:]) for each in entry[0].listeners if not each.removed]
        else:
            found.append(entry)
    return found


def arrange(engine: Engine, *, but: Any = None) -> None:
    """Sort the handlers of every event, `but` one that Ignite is going through right now."""
    for event, entries in _compat.handler_lists(engine).items():
        if event not in _EACH_ITERATION and (but is None or event != but):
            entries.sort(key=_place)
    arrange_iterations(engine)


def arrange_iterations(engine: Engine) -> None:
    """Safe at any time: it makes new lists, and Ignite finishes an event with the old one."""
    lists = _compat.handler_lists(engine)
    for event in _EACH_ITERATION & lists.keys():
        lists[event] = _relayed(sorted(entries_of(engine, event), key=_place))


def is_heard(engine: Engine, event: Any) -> bool:
    """Whether firing `event` now could make any handler do something."""
    for function, _, _ in _compat.handler_lists(engine).get(event, ()):
        if not isinstance(function, Listener):
            return True
        due = engine.state.iteration % function.every == 0
        if due and (function.when is None or function.when(engine)):
            return True
    return False


def users_objects(engine: Engine, kind: type[Any]) -> list[Any]:
    """The objects of a kind that are handlers on the engine, or whose methods are."""
    entries = (entry for each in _compat.handler_lists(engine).values() for entry in each)
    functions = (getattr(function, "__wrapped__", function) for function, _, _ in entries)
    owners = (getattr(function, "__self__", function) for function in functions)
    return list({id(owner): owner for owner in owners if isinstance(owner, kind)}.values())


def _relayed(entries: list[_compat.HandlerEntry]) -> list[_compat.HandlerEntry]:
    joined: list[_compat.HandlerEntry] = []
    for are_ours, group in groupby(entries, key=lambda entry: isinstance(entry[0], Listener)):
        run: list[Any] = list(group)
        joined += [(_Relay([each[0] for each in run]), run[0][1], {})] if are_ours else run
    return joined


def _place(entry: _compat.HandlerEntry) -> tuple[Stage, str]:
    listener = listener_in(entry)
    return (Stage.USER, "") if listener is None else (listener.stage, listener.tie_break)
