"""Our callbacks in an engine's lists of handlers."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile, groupby
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import BasicTimeProfiler, HandlersTimeProfiler
from ignite.metrics import Metric
from torch import nn

from ignite_tb_ext._compat.ignite_compat import (
    HandlerEntry,
    handler_called_in,
    handler_lists,
    is_engines_loop,
)
from ignite_tb_ext._compat.torch_compat import all_modules
from ignite_tb_ext.core.order import FIRST, Place, Stage, in_order
from ignite_tb_ext.state.walk import find

STARTS = Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_STARTED
_EACH_ITERATION = (
    Events.GET_BATCH_STARTED,
    Events.GET_BATCH_COMPLETED,
    Events.ITERATION_STARTED,
    Events.ITERATION_COMPLETED,
)
_PROFILERS = (BasicTimeProfiler, HandlersTimeProfiler)


@dataclass(eq=False, repr=False)
class Listener:
    """A callback as Ignite holds it. The fields are the arguments of `Handler.listen`.

    Attributes:
        on_error: Takes an exception in place of the engine.
        active: False once removed: Ignite finishes an event with the list that it began with.
        offset: The iterations of the earlier runs that this one continues.
    """

    callback: Callable[[Engine], object]
    place: Place
    every: int = 1
    when: Callable[[Engine], object] | None = None
    optional: bool = False
    on_error: Callable[[Engine, Exception], None] | None = None
    active: bool = True
    offset: int = 0

    def __post_init__(self) -> None:
        # What Ignite's profilers show.
        name = getattr(self.callback, "__name__", type(self.callback).__name__)
        self.__qualname__ = f"{type(self.place.owner).__name__}.{name}"

    def __call__(self, engine: Engine, *_: object, **__: object) -> None:
        _call_each((self,), engine)


def _call_each(listeners: Sequence[Listener], engine: Engine) -> None:
    iteration = engine.state.iteration
    for listener in listeners:
        if (iteration + listener.offset) % listener.every or not listener.active:
            continue
        try:
            if listener.when is None or listener.when(engine):
                listener.callback(engine)
        except Exception as error:
            if listener.on_error is None:
                raise
            listener.on_error(engine, error)


def listener_in(entry: HandlerEntry) -> Listener | None:
    """Ours in one of Ignite's entries, seen through event filters and profilers."""
    function = _unwrapped(entry)
    return function if isinstance(function, Listener) else None


def owner_of(entry: HandlerEntry) -> object:
    """The handler that an entry belongs to: a method's object, or else the callable itself."""
    function = _unwrapped(entry)
    if isinstance(function, Listener):
        return function.place.owner
    return getattr(function, "__self__", function)


def entries_of(engine: Engine) -> dict[Any, list[HandlerEntry]]:
    """A copy of Ignite's lists, by event, with one entry for each listener."""
    found: dict[Any, list[HandlerEntry]] = {}
    for event, entries in handler_lists(engine).items():
        single = found[event] = []
        for entry in entries:
            if type(entry[0]) is partial and entry[0].func is _call_each:
                single += [(listener, *entry[1:]) for listener in entry[0].args[0]]
            else:
                single.append(entry)
    return found


def listeners_of(engine: Engine) -> Iterator[tuple[Any, Listener]]:
    """Each of this library's listeners, after its event."""
    for event, entries in entries_of(engine).items():
        yield from ((event, listener) for listener in map(listener_in, entries) if listener)


def users_entries(engine: Engine, *events: Any) -> list[HandlerEntry]:
    """The handlers that were added in Ignite's way: to these events, or else to any."""
    lists = entries_of(engine)
    entries = chain.from_iterable(lists.get(event, ()) for event in events or lists)
    return [entry for entry in entries if listener_in(entry) is None]


def owners_of(engine: Engine, kind: Any = object) -> list[Any]:
    """The handlers of a `kind` that were added in Ignite's way, such as metrics."""
    owners = map(owner_of, users_entries(engine))
    return list({id(owner): owner for owner in owners if isinstance(owner, kind)}.values())


def prepared_modules(engine: Engine) -> list[nn.Module]:
    """The modules that the user's handlers reach before a step, and may set the modes of."""
    return all_modules(find(*users_entries(engine, *STARTS), kind=nn.Module, opaque=(Metric,)))


def remove_listeners(engine: Engine, owner: object) -> None:
    for event, entries in entries_of(engine).items():
        ours = [entry for entry in entries if listener_in(entry) and owner_of(entry) is owner]
        for listener in filter(None, map(listener_in, ours)):
            listener.active = False
        if ours:
            kept = [entry for entry in entries if not any(entry is other for other in ours)]
            handler_lists(engine)[event] = kept


def has_listeners(engine: Engine, event: Any) -> bool:
    """Whether firing `event` now could make any handler do something."""
    for function, _, _ in handler_lists(engine).get(event, ()):
        if type(function) is not Listener:
            return True
        try:
            due = (engine.state.iteration + function.offset) % function.every == 0
            if due and (function.when is None or function.when(engine)):
                return True
        except Exception:  # firing the event will deal with it
            return True
    return False


def arrange(engine: Engine, *, running: bool, first: Listener | None = None) -> None:
    """Put the handlers of every event in order.

    Args:
        engine: Its lists are replaced, since Ignite may be going through one of them.
        running: Whether a run is under way. The event that is being fired is then left as it is.
        first: The listener that is being called. Those that follow it are sorted in place.
    """
    lists, profilers = handler_lists(engine), owners_of(engine, _PROFILERS)
    timers = [timer for profiler in profilers for timer in vars(profiler).values()]
    pinned = {id(owner) for owner in (*profilers, *timers)}
    for event, entries in entries_of(engine).items():
        if event in _EACH_ITERATION and running and not profilers:
            lists[event] = _joined(_sorted(entries, pinned))
        elif first is not None and first in (found := list(map(listener_in, entries))):
            start = found.index(first) + 1
            lists[event][start:] = _sorted(entries[start:], pinned, leading=False)
        elif not running or event != engine.last_event_name or event in _EACH_ITERATION:
            lists[event] = _sorted(entries, pinned)


def failed_entry(error: BaseException) -> tuple[Any, Any]:
    """The event and the function that raised an exception which Ignite has just caught.

    Both are None if it came from the step, or from the data.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # The first frames are those that have caught it, and raised it again.
    at = next((at for at, frame in enumerate(frames) if is_engines_loop(frame)), len(frames))
    called = list(dropwhile(is_engines_loop, frames[at:]))
    event, function = handler_called_in(called[0]) if called else (None, None)
    if isinstance(function, partial) and function.func is _call_each:
        function = called[1].f_locals["listener"]
    return event, function


def let_exceptions_through(engine: Engine) -> None:
    """A profiler looks up every event's list. With one for exceptions, Ignite swallows them."""
    lists = handler_lists(engine)
    if lists.get(Events.EXCEPTION_RAISED) == [] and owners_of(engine, _PROFILERS):
        del lists[Events.EXCEPTION_RAISED]


def _unwrapped(entry: HandlerEntry) -> Any:
    function = entry[0]
    if type(function) is not Listener and hasattr(function, "__wrapped__"):
        return inspect.unwrap(function, stop=inspect.ismethod)
    return function


def _sorted(
    entries: list[HandlerEntry], pinned: set[int], *, leading: bool = True
) -> list[HandlerEntry]:
    """A profiler's own entries stay first and last, around the handlers that they time."""
    if len(entries) < 2:
        return entries
    places = []
    for entry in entries:
        listener, owner = listener_in(entry), owner_of(entry)
        leading = leading and id(owner) in pinned
        if id(owner) in pinned:
            # The basic profiler cannot remove its entries until the other has unwrapped them.
            last = (math.inf, str(isinstance(owner, BasicTimeProfiler)))
            edge = (Stage.PREPARE, FIRST) if leading else (Stage.FLUSH, last)
            places.append(Place(owner, *edge))
        else:
            places.append(Place(owner) if listener is None else listener.place)
    return [entries[at] for at in in_order(places)]


def _joined(entries: list[HandlerEntry]) -> list[HandlerEntry]:
    """Listeners that stand side by side become one entry, since each entry costs Ignite time."""
    joined: list[HandlerEntry] = []
    for are_ours, group in groupby(entries, key=lambda entry: isinstance(entry[0], Listener)):
        stretch = list(group)
        listeners: list[Any] = [function for function, _, _ in stretch]
        joined += [(partial(_call_each, listeners), stretch[0][1], {})] if are_ours else stretch
    return joined
