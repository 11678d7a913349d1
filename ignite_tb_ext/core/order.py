"""The order in which the listeners of one event run."""

import math
import sys
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

Rank = tuple[float, str]
FIRST: Rank = (-math.inf, "")
USERS: Rank = (sys.maxsize, "")
LAST: Rank = (math.inf, "")


class Stage(IntEnum):
    """When a handler runs, among all those on one event.

    Within a stage the built-in handlers come first, in a fixed order. Yours follow in the order
    of attaching, unless `before=` or `after=` of `Handler.listen` says otherwise.

    Attributes:
        PREPARE: The library's own bookkeeping.
        RESTORE: Load a checkpoint.
        WINDOW: Close a gradient accumulation window, so that later stages see the updated model.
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


class Place(NamedTuple):
    """Where something belongs. `before` and `after` hold handlers, and classes of them."""

    owner: object
    stage: Stage = Stage.USER
    rank: Rank = USERS
    before: tuple[object, ...] = ()
    after: tuple[object, ...] = ()

    def is_among(self, anchors: tuple[object, ...]) -> bool:
        kinds = tuple(anchor for anchor in anchors if isinstance(anchor, type))
        owners = self.owner, getattr(self.owner, "part_of", None)
        return any(isinstance(o, kinds) or any(o is anchor for anchor in anchors) for o in owners)


def rank_of(handler: Any) -> Rank:
    """Within a stage no built-in handler depends on another, so they go by their names.

    A subclass of one takes its place. Several of one class go by their `order_key`.
    """
    for kind in type(handler).__mro__:
        if kind.__module__.startswith("ignite_tb_ext.") and not vars(kind).get("is_base"):
            return 0, f"{kind.__name__} {getattr(handler, 'order_key', '')}"
    return USERS


def in_order(places: Sequence[Place]) -> list[int]:
    """The indices of `places` in the order of running. Ties keep the order that they have."""
    waiting = sorted(range(len(places)), key=lambda at: (places[at].stage, places[at].rank))
    movers = [at for at in waiting if places[at].before or places[at].after]
    if not movers:
        return waiting
    # What each must come after. The library's own keep their order among themselves.
    needs: dict[int, set[int]] = {at: set() for at in waiting}
    for earlier, later in pairwise(at for at in waiting if places[at].rank != USERS):
        needs[later].add(earlier)
    for mover in movers:
        for other in (at for at in waiting if places[at].owner is not places[mover].owner):
            if places[other].is_among(places[mover].after):
                needs[mover].add(other)
            if places[other].is_among(places[mover].before):
                needs[other].add(mover)

    def ready_group(at: int, path: tuple[int, ...] = ()) -> list[int] | None:
        """`at`, after those that have asked to come before it; or None if it has to wait."""
        pulled: list[int] = []
        for other in (other for other in waiting if other in needs[at]):
            has_asked = places[at].is_among(places[other].before) and other not in path
            if not has_asked or (found := ready_group(other, (*path, at))) is None:
                return None
            pulled += found
        return list(dict.fromkeys([*pulled, at]))

    ordered: list[int] = []
    while waiting:
        ready = next(filter(None, map(ready_group, waiting)), None)
        if ready is None:
            names = dict.fromkeys(type(places[at].owner).__name__ for at in movers if at in waiting)
            raise ValueError(
                f"No order of handlers satisfies before= and after= of {', '.join(names)}. They "
                "contradict each other, or the order of the built-in handlers. Leave one out."
            )
        ordered += ready
        waiting = [at for at in waiting if at not in ready]
    return ordered
