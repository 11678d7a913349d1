"""Putting the changes that `TrackedState` has found into the objects of another start."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from ignite_tb_ext._torch.rng import GENERATORS, set_generator_state
from ignite_tb_ext.state.encoding import NotStateError, decoded
from ignite_tb_ext.state.fingerprints import fingerprint
from ignite_tb_ext.state.known import Known
from ignite_tb_ext.state.slots import Slot, slots_of
from ignite_tb_ext.state.walk import Node, assign


def put_back(
    changes: Mapping[str, Any],
    nodes: Mapping[str, Node],
    *,
    known: Known,
    orders: Mapping[str, tuple[list[Any], list[Any]]],
    has_changed: Callable[[str, Slot], bool],
    device: torch.device | None,
    variables: bool,
) -> list[str]:
    """Returns the paths that are needed, and were left out or have no place.

    Args:
        changes: As `TrackedState.changes` has given them.
        nodes: This start's objects, by their paths.
        known: Those that are stored by name.
        orders: The data's lists, each with a copy in its first order.
        has_changed: Whether this start has given a slot another value by itself.
        device: For a tensor that replaces none.
        variables: Whether to set those of functions too.
    """
    slots, missing = slots_of(nodes), []
    for path, (key, saved, is_needed) in changes.items():
        kind = saved[0] if type(saved) is tuple else None
        if kind == "replaced":  # a handler of `EPOCH_STARTED` may have replaced it again
            if path in slots and has_changed(path, slots[path]):
                continue
        elif kind == "computed":
            if path not in slots or fingerprint(slots[path].value) == saved[1]:
                continue
        elif kind == "order":
            items, first = orders.get(path.removesuffix("[]"), ([], []))
            if len(first) == len(saved[1]):
                items[:] = [first[at] for at in saved[1].tolist()]
                continue
        elif kind in ("generator", "left out"):
            if path in nodes and isinstance(nodes[path].value, GENERATORS):
                set_generator_state(nodes[path].value, saved[1])
                continue
        elif path in slots or (key is not None and path.removesuffix(f".{key}") in nodes):
            new = Slot(nodes.get(path.removesuffix(f".{key}")), key, None)  # type: ignore[arg-type]
            holder, key, present = slots.get(path, new)
            if holder.kind == "variable" and not variables:
                continue
            with suppress(NotStateError):  # it had something that the script has no longer
                value = decoded(saved, present, device, known)
                if value is not present or path not in slots:
                    assign(holder.value, key, value)
                continue
        missing += [path] * is_needed
    known.forget_made()
    return missing


def has_objects(saved: Any) -> bool:
    if type(saved) is not tuple:
        return False
    kind, contents, _ = saved
    parts = contents.values() if isinstance(contents, dict) else contents
    has_parts = kind != "generator" and isinstance(contents, list | dict)
    return (
        kind == "known"
        or kind.startswith("object ")
        or (has_parts and any(map(has_objects, parts)))
    )
