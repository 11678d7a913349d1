"""When a notebook's cell is run again, its handlers take the place of those from the last time.

The engine outlives the cell, and would have two of each. Nothing here acts in a script, nor among
the handlers that one run of a cell attaches.
"""

import numbers
import os
from typing import Any, NamedTuple

from ignite.engine import Engine

from ignite_tb_ext._compat.ignite_compat import enclosing_engines
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.notebook import Cell, running_cell, running_statement

_KEY = "_attached_by"


class _Origin(NamedTuple):
    """Where in a notebook a handler was attached."""

    cell: Cell
    statement: str | None


def make_way_for(handler: Any, engine: Engine) -> None:
    """Detach what `handler` repeats, which may be the handler itself, and note where it is from."""
    cell = running_cell()
    # One that a handler attaches, as its part or during a run, is that handler's to detach.
    if cell is None or handler.part_of is not None or next(enclosing_engines(), None) is not None:
        return
    origin = _Origin(cell, running_statement())
    for other in list(attachments(engine).handlers):
        if _repeats(handler, origin, other):
            other.detach(engine)
            attachments(engine).left = None  # the cell's next run is no continuation of its last
    before = handler.attached_engine  # the cell may have built its engine afresh
    if before is not None and not handler.shareable and _repeats(handler, origin, handler):
        handler.detach(before)
    if handler.attached_engine is None or handler.shareable:
        vars(handler)[_KEY] = origin


def _repeats(handler: Any, origin: _Origin, other: Any) -> bool:
    earlier: _Origin | None = vars(other).get(_KEY)
    if earlier is None or earlier.cell.execution == origin.cell.execution:
        return False
    if _class_of(handler) != _class_of(other):
        return False
    if origin.cell.is_same_cell(earlier.cell):
        return True
    # A copy of the cell, or an edit of it in a front end that does not say which cell it runs.
    is_same_statement = origin.statement is not None and origin.statement == earlier.statement
    return is_same_statement and _is_alike(handler.get_arguments(), other.get_arguments())


def _is_alike(new: Any, old: Any) -> bool:
    """Whether settings are equal and sinks write to one place. Other objects may be built anew."""
    new, old = (getattr(value, "members", value) for value in (new, old))  # of a group of sinks
    if new is old:
        return True
    if isinstance(new, dict) and isinstance(old, dict):
        return new.keys() == old.keys() and all(_is_alike(new[key], old[key]) for key in new)
    if isinstance(new, list | tuple) and isinstance(old, list | tuple):
        return len(new) == len(old) and all(map(_is_alike, new, old))
    if _class_of(new) != _class_of(old):
        return False
    if hasattr(old, "delivery"):  # a sink, whose `repr` names its folder or run if it has one
        return bool(old.closed) or (repr(new) == repr(old) and not repr(old).endswith("()"))
    return not isinstance(new, str | numbers.Number | os.PathLike | set) or bool(new == old)


def _class_of(value: object) -> tuple[str, str]:
    """A value's class, by name, since the cell may define it again."""
    return type(value).__module__, type(value).__qualname__
