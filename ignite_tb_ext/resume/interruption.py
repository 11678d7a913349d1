"""Saving when an exception outside the step ends a run, and going on from that very handler.

A checkpoint then has the state as the exception left it, with the handlers that had yet to run.
Its place in the data and its RNG state are those of the latest mark, from before whatever raised.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from ignite.engine import Engine, Events
from ignite.metrics import Metric

from ignite_tb_ext._compat.ignite_compat import HandlerEntry, fire_event, handler_lists
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.store import meet
from ignite_tb_ext._torch.methods import do_nothing
from ignite_tb_ext.core import Handler, Run, Stage
from ignite_tb_ext.core.attachments import Failure
from ignite_tb_ext.core.listeners import (
    Listener,
    entries_of,
    failed_entry,
    listener_in,
    owner_of,
    remove_listeners,
)
from ignite_tb_ext.core.order import Place
from ignite_tb_ext.core.settings import is_built_in
from ignite_tb_ext.engine.evaluators import NOT_ENTERED
from ignite_tb_ext.observe.validate import Validate
from ignite_tb_ext.resume.data_position import DataPosition, with_own_state
from ignite_tb_ext.resume.format import keyed
from ignite_tb_ext.state.fingerprints import fingerprint
from ignite_tb_ext.state.walk import find

BEFORE_STEP = (Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED)
_EPOCHS = (Events.EPOCH_STARTED, Events.EPOCH_COMPLETED)
_FETCHING = (Events.GET_BATCH_STARTED, Events.DATALOADER_STOP_ITERATION)
_WAIT_FOR_RANKS = 10.0  # seconds; torchrun kills the job 30 s after its first process has ended


class Mark(NamedTuple):
    """A moment to go back to. It has no RNG state if nothing draws before the next step."""

    iteration: int
    data: dict[str, Any] | None
    random: dict[str, Any] | None


class Interruption:
    """Marks the moments between steps, and works out what to save after an exception."""

    def __init__(self, position: DataPosition) -> None:
        self._position = position
        self._mark: Mark | None = None
        self._marks = 0
        self._draws = self.is_testing = False

    def start_run(self) -> None:
        self._mark, self._marks, self._draws, self.is_testing = None, 0, False, False

    def mark(self, engine: Engine) -> None:
        position = self._position
        self._mark = Mark(engine.state.iteration, position.mark(engine), position.moment(engine))

    def mark_iteration(self, engine: Engine) -> None:
        """Reading the RNG state takes time, so ever more rarely it tests whether that is needed."""
        self._marks += 1
        data = self._position.mark(engine)
        is_new_pass = data is not None and not data["taken"]
        self.is_testing = not (self._draws or is_new_pass or self._marks & (self._marks - 1))
        is_needed = self._draws or self.is_testing or is_new_pass
        rng = self._position.moment(engine, brief=True) if is_needed else None
        self._mark = Mark(engine.state.iteration, data, rng)

    def test_for_draws(self, engine: Engine) -> None:
        """Just before a step, while `is_testing`."""
        self.is_testing = False
        if self._mark is not None and self._position.taken > 1:  # else a new pass has drawn
            now = self._position.moment(engine, brief=True)
            self._draws = fingerprint(now) != fingerprint(self._mark.random)

    def mark_each_handler(self, engine: Engine) -> None:
        """Mark the rest of the handlers that Ignite is calling on an epoch's event."""
        lists, event = handler_lists(engine), engine.last_event_name
        live = lists[event]
        mark: HandlerEntry = self.mark, (engine,), {}
        found = [listener and listener.callback for listener in map(listener_in, live)]
        if self.mark_each_handler in found:
            lists[event], start = list(live), found.index(self.mark_each_handler) + 1
            live[start:] = [part for entry in live[start:] for part in (mark, entry)]

    @contextmanager
    def saveable(self, engine: Engine, failure: Failure) -> Iterator[tuple[str, Any] | None]:
        """Yields the checkpoint's place, and what replaces this rank's own entries in it.

        Yields None if the state is not whole: the step, or a pending update, has broken off.
        """
        state, (event, failed) = engine.state, failed_entry(failure.error)
        entries = entries_of(engine).get(event, [])
        at = next((i for i, entry in enumerate(entries) if entry[0] is failed), len(entries))
        if event is None and failure.event in _FETCHING:
            event = Events.GET_BATCH_STARTED
        elif at == len(entries) or not Stage.WINDOW < _stage_of(entries[at]) < Stage.SAVE:
            event = None
        is_known = event in (*BEFORE_STEP, Events.ITERATION_COMPLETED, *_EPOCHS)
        if self._mark is None or not is_known or not _all_ranks_come(f"{state.iteration} {event}"):
            yield None
            return
        record = _record(engine, event, entries, at)
        if event == Events.ITERATION_COMPLETED:
            frames = traceback.walk_tb(failure.error.__traceback__)
            has_evaluated = any(frame.f_code is Engine.run.__code__ for frame, _ in frames)
            record["has_drawn"] = has_evaluated and not is_built_in(owner_of(entries[at]))
            yield "end_of_epoch" if Run(engine).ends_epoch else "in_epoch", {"interrupted": record}
            return
        iteration, data, rng = self._mark
        own: dict[str, Any] = {
            "random": rng or self._position.rng_before_fetch(engine, data),
            "interrupted": record,
        }
        # A loader's own state has moved on with a fetch. Without it, the pass is replayed.
        own["data"] = data if event in BEFORE_STEP else with_own_state(engine, data)
        reached, state.iteration = state.iteration, iteration
        try:
            yield "end_of_epoch" if event == Events.EPOCH_COMPLETED else "in_epoch", own
        finally:
            state.iteration = reached


def left_from(engine: Engine, handler: Handler, event: Any) -> dict[str, Any] | None:
    """The record of an iteration's or an epoch's end that a signal has cut off in this handler.

    None if the iteration can end as usual, since none of the script's handlers reads an evaluator.
    Otherwise those before the first that does, and Ignite's metrics, run now, with the batch.
    """
    entries = entries_of(engine)[event]
    if event == Events.EPOCH_COMPLETED:
        return _record(engine, event, entries, list(map(owner_of, entries)).index(handler))
    at = [(owner_of(x), _stage_of(x)) for x in entries].index((handler, Stage.MEASURE))
    users = [entry for entry in entries[at:] if listener_in(entry) is None]
    ready = list(
        takewhile(lambda x: {*find(x, kind=Engine, opaque=NOT_ENTERED)} <= {engine}, users)
    )
    if len(ready) == len(users):
        return None
    ready += [entry for entry in users[len(ready) :] if isinstance(owner_of(entry), Metric)]
    waiting = [entry for entry in entries if not any(entry is other for other in ready)]
    _fire_without(engine, event, entries, waiting)
    record, keys = _record(engine, event, entries, at), _keys_of(engine, entries)
    left = {key for key, entry in zip(keys, entries, strict=True) if id(entry) in map(id, waiting)}
    return record | {"remaining": [key for key in record["remaining"] if key in left]}


def finish_epoch(engine: Engine, record: Mapping[str, Any] | None) -> None:
    """Fire `EPOCH_COMPLETED` for the handlers that it had not reached."""
    entries = entries_of(engine)[Events.EPOCH_COMPLETED]
    is_begun = record is not None and record["event"] == Events.EPOCH_COMPLETED.name
    if engine.should_terminate and not is_begun:  # the run has stopped early, inside the epoch
        return
    start = _first_remaining(engine, entries, record) if record and is_begun else 0
    # Listeners up to `Stage.WINDOW` bear repeating.
    done = [entry for entry in entries[:start] if _stage_of(entry) > Stage.WINDOW]
    _fire_without(engine, Events.EPOCH_COMPLETED, entries, done)


def finish_iteration(engine: Engine, record: Mapping[str, Any]) -> Iterator[str]:
    """Call the user's handlers that the last iteration had not reached. Yields what is inexact."""
    if record["has_drawn"]:
        yield "the handler that raised had run an evaluator, which may have drawn random numbers"
    entries = entries_of(engine)[Events.ITERATION_COMPLETED]
    for key, entry in zip(_keys_of(engine, entries), entries, strict=True):
        try:
            if key in record["remaining"]:
                others = [other for other in entries if other is not entry]
                _fire_without(engine, Events.ITERATION_COMPLETED, entries, others)
        except Exception as error:
            if isinstance(owner_of(entry), Validate):
                raise
            yield (
                f"{key.partition('/')[0]} missed iteration {engine.state.iteration}, and without "
                f"that step it raises {type(error).__name__}: {str(error).rstrip('.')}"
            )


def call_on_reaching(engine: Engine, record: Mapping[str, Any], action: Callable[[], None]) -> None:
    """Call `action` once the handlers that had run before the exception have run again."""

    def once(engine: Engine) -> None:
        remove_listeners(engine, once)
        action()

    entries = entries_of(engine)[event := Events[record["event"]]]
    at = min(_first_remaining(engine, entries, record), len(entries) - 1)
    following = listener_in(entries[at])
    place = Place(once) if following is None else following.place._replace(owner=once)
    entries.insert(at, (Listener(once, place), (engine,), {}))
    handler_lists(engine)[event] = entries


def _record(engine: Engine, event: Any, entries: list[HandlerEntry], at: int) -> dict[str, Any]:
    """The handlers that had yet to run, from the one that has broken off.

    At an iteration's end the built-in ones finish now, with the batch. The user's must not run
    after an error, and they wait for any validation, which needs no batch.
    """
    left = dict(list(zip(_keys_of(engine, entries), entries, strict=True))[at:])
    for number, (key, entry) in enumerate(list(left.items())):
        owner, listener = owner_of(entry), listener_in(entry)
        if (
            event == Events.ITERATION_COMPLETED
            and is_built_in(owner)
            and not isinstance(owner, Validate)
        ):
            del left[key]
            if number and listener and listener.place.stage < Stage.SAVE:
                with suppress(Exception):
                    listener(engine)
    return {"event": event.name, "remaining": list(left), "has_drawn": False}


def _all_ranks_come(purpose: str) -> bool:
    """Whether all ranks come.

    If one has not failed here, it is waiting in a collective, and cannot help to save.
    """
    size = world_size()
    return size == 1 or meet("exception", purpose, size, lambda waited: waited > _WAIT_FOR_RANKS)


def _fire_without(engine: Engine, event: Any, entries: list[Any], skipped: list[Any]) -> None:
    """Silent stand-ins keep their places, so that a checkpoint still finds what they hold."""
    lists, silent = handler_lists(engine), {id(entry): _silent(entry) for entry in skipped}
    lists[event] = [silent.get(id(entry), entry) for entry in entries]
    try:
        fire_event(engine, event)
    finally:
        originals = {id(silent[id(entry)]): entry for entry in skipped}
        lists[event] = [originals.get(id(entry), entry) for entry in lists[event]]


def _silent(entry: HandlerEntry) -> HandlerEntry:
    stand_in = partial(do_nothing, entry[0])
    vars(stand_in)["__wrapped__"] = entry[0]
    return stand_in, entry[1], entry[2]


def _first_remaining(engine: Engine, entries: list[Any], record: Mapping[str, Any]) -> int:
    keys = _keys_of(engine, entries)
    return next((at for at, key in enumerate(keys) if key in record["remaining"]), len(keys))


def _stage_of(entry: HandlerEntry) -> Stage:
    listener = listener_in(entry)
    return Stage.USER if listener is None else listener.place.stage


def _keys_of(engine: Engine, entries: list[HandlerEntry]) -> list[str]:
    """Names that a restart gives them too, even if other handlers have been added or removed."""
    handlers = {id(h): key for key, h in keyed(Run(engine).handlers(Handler)).items()}
    seen: Counter[str] = Counter()
    keys = []
    for entry in entries:
        owner = owner_of(entry)
        seen[name := getattr(owner, "__name__", type(owner).__name__)] += 1
        key = handlers.get(id(owner), f"{name}/{seen[name]}")
        keys.append(f"{key} {_stage_of(entry).name}")
    return keys
