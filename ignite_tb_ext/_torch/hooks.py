"""Hooks on a user's modules that never show in a copy or a pickle of them."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.utils.hooks import RemovableHandle

_silences = 0  # not for each thread: the backward pass has threads of its own


@contextmanager
def unobserved() -> Iterator[None]:
    """The passes inside are not the training's, so hooks that only watch ignore them."""
    global _silences
    _silences += 1
    try:
        yield
    finally:
        _silences -= 1


def is_observed() -> bool:
    return not _silences


class Hooks(list[RemovableHandle]):
    """A set of hooks that are removed together. A context manager, which removes them."""

    def add(self, handle: RemovableHandle) -> None:
        """Take what a module's `register_*_hook` returned."""
        self.append(handle)
        for table in _tables_of(handle):
            # pickle and deepcopy look this method up on the instance.
            vars(table).setdefault("__reduce_ex__", _WithoutHooks(table)).ids.add(handle.id)

    def remove_all(self) -> None:
        while self:
            handle = self.pop()
            handle.remove()
            for table in _tables_of(handle):
                if (reducer := vars(table).get("__reduce_ex__")) is not None:
                    reducer.ids.discard(handle.id)
                    if not reducer.ids:
                        del vars(table)["__reduce_ex__"]

    def __enter__(self) -> "Hooks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove_all()


@dataclass(eq=False)
class _WithoutHooks:
    """Copies one of a module's tables of hooks, without those that have these `ids`."""

    table: dict[int, Any]
    ids: set[int] = field(default_factory=set)

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        others = [(key, hook) for key, hook in self.table.items() if key not in self.ids]
        return OrderedDict, (), None, None, iter(others)


def _tables_of(handle: RemovableHandle) -> list[Any]:
    tables = (reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref))
    return [table for table in tables if table is not None]
