"""The places that hold a run's values, under names that each start of its script gives them."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.optim import Optimizer

from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext.state.walk import CONTAINERS, Node, Scope, has_state_dict, parts_in

MOST_KEYS = 1000  # a longer dict is stored as a whole, as a list is


class Slot(NamedTuple):
    """An attribute, a variable or an item of a dict."""

    holder: Node
    key: Any
    value: Any

    def as_it_is_now(self) -> "Slot":
        holder = self.holder.value
        holder = parts_in(holder) if self.holder.kind == "variable" else holder
        now = holder.get(self.key) if isinstance(holder, dict) else getattr(holder, self.key, None)
        return Slot(self.holder, self.key, now)


def paths_of(nodes: list[Node], first: Mapping[str, Node] | None = None) -> dict[str, Node]:
    """The nodes by names such as `model.1.queue`, which begin at a root or at a variable.

    Variables of one name are numbered. Those among the `first` nodes keep their numbers, since a
    restart has only those.
    """
    names = {n.identity: p[:-1] for p, n in (first or {}).items() if n.kind == "variable"}
    kept = {node: names[node.identity] for node in nodes if node.identity in names}
    taken = set(kept.values())
    paths: dict[Node | None, str] = {}
    counts: Counter[str] = Counter()
    for node in nodes:
        parent = node.parent
        if node in kept or (parent is not None and parent.kind == "variable"):
            paths[node] = kept.get(node) or paths[parent]
            continue
        is_first = parent is None or node.kind == "variable"
        path = f"{node.key}" if is_first else f"{paths[parent]}.{name_of_key(node.key)}"
        while node not in paths or paths[node] in taken:
            counts[path] += 1
            paths[node] = path + f"#{counts[path]}" * (counts[path] > 1)
    return {
        f"{path}=" if node.kind == "variable" else path: node
        for node, path in paths.items()
        if node is not None
    }


def slots_of(nodes: Mapping[str, Node]) -> dict[str, Slot]:
    return {path: slot for at, node in nodes.items() for path, slot in _slots_in(at, node)}


def _slots_in(path: str, node: Node) -> Iterator[tuple[str, Slot]]:
    value = node.value
    if node.kind == "module":
        is_holder = unwrap(value) is value
    elif node.kind == "object":
        is_holder = node.scope is Scope.DATA or not has_state_dict(value)
        is_holder &= not type(value).__module__.startswith("ignite_tb_ext.")
    else:
        is_holder = node.kind in ("class", "variable") or has_slots(value)
        is_holder &= node.kind != "container" or node.scope is not Scope.DATA
    parts = parts_in(value) if is_holder and node.is_own else {}
    if node.kind == "object" and is_holder and not node.is_own:
        parts = _counters_of(value)
    parts |= {"training": value.training} if is_holder and node.kind == "module" else {}
    for at, (key, part) in enumerate(parts.items()):
        name = at if name_of_key(key) is None else key
        if node.kind == "variable":
            yield path.removesuffix("="), Slot(node, key, part)
        elif not str(name).startswith("__"):
            yield f"{path}.{name}", Slot(node, key, part)


def _counters_of(driver: Any) -> dict[str, int]:
    """Those of another package's object that has optimizers, as an `Accelerator` does."""
    parts = parts_in(driver)
    firsts = (part[0] for part in parts.values() if type(part) is list and part)
    is_driver = any(issubclass(type(first), Optimizer) for first in firsts)
    return {name: part for name, part in parts.items() if is_driver and type(part) is int}


def is_drawn_from(slot: Slot) -> bool:
    """Whether it has an iterator that the script draws from. Nothing tells how far that has got."""
    items = slot.value[:MOST_KEYS] if type(slot.value) in (list, tuple) else [slot.value]
    return slot.holder.scope is not Scope.DATA and any(map(is_iterator, items))


def is_iterator(value: Any) -> bool:
    """Whether it is one that cannot save its place, and no file."""
    cls = type(value)
    return hasattr(cls, "__next__") and not (
        issubclass(cls, io.IOBase) or hasattr(cls, "state_dict")
    )


def is_long(value: Any) -> bool:
    """Whether it is a container of so many items that they are data, as a replay buffer's are."""
    return issubclass(type(value), CONTAINERS) and len(value) > MOST_KEYS


def has_slots(value: Any) -> bool:
    return isinstance(value, dict) and len(value) <= MOST_KEYS


def has_value_keys(value: Any) -> bool:
    """Whether it is a dict with keys that make no name, and are stored with its items.

    A long tuple may be a sample.
    """
    keys = [key for key in value if name_of_key(key) is None] if isinstance(value, dict) else []
    return bool(keys) and all(
        len(key) <= 3 if type(key) is tuple else isinstance(key, float | np.number) for key in keys
    )


def name_of_key(key: Any) -> str | int | None:
    return key if type(key) in (str, int) else None
