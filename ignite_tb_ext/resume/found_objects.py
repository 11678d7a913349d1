"""The script's own objects that have a `state_dict`, such as a scheduler or an early stopper."""

from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext.control.support.rate_control import TimmScheduler
from ignite_tb_ext.resume.saveable import Numbers, numbers_of, place_of
from ignite_tb_ext.resume.serialization import load_into, saves_itself
from ignite_tb_ext.state.encoding import NotStateError, decoded, encoded
from ignite_tb_ext.state.fingerprints import fingerprint
from ignite_tb_ext.state.known import Known
from ignite_tb_ext.state.walk import Node, Scope, has_state_dict


class FoundObjects:
    """Gives only what has changed since this was made, so that an edit to the rest takes effect.

    Attributes:
        by_key: As `<class>/0`, or with a path if there are several of a class.
    """

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        states = self.find(nodes)
        # The state of timm's schedulers is their settings, which only an edit changes.
        others = (key for key in states if not isinstance(self.by_key[key], TimmScheduler))
        self._numbers = {key: fingerprint(numbers_of(states[key])) for key in others}
        self._parts = {
            key: {place: fingerprint(part) for place, part in _other_parts(state).items()}
            for key, state in states.items()
        }

    def find(self, nodes: Mapping[str, Node]) -> dict[str, Any]:
        """Take those among these nodes. Returns their states."""
        found = {}
        for path, node in nodes.items():
            value = node.value
            if node.scope is not Scope.DATA and has_own_state(value) and saves_itself(value):
                with suppress(Exception):  # a `state_dict` of another kind may need arguments
                    found[path] = value.state_dict()
        kinds = {path: type(nodes[path].value).__name__ for path in found}
        counts = Counter(kinds.values())
        keys = {path: f"{kind}/{path if counts[kind] > 1 else 0}" for path, kind in kinds.items()}
        self.by_key = {key: nodes[path].value for path, key in keys.items()}
        return {key: found[path] for path, key in keys.items()}

    def changes(self, nodes: Mapping[str, Node]) -> dict[str, Any]:
        """A checkpoint's `found` and `found_parts`."""
        numbers, parts = {}, {}
        for key, state in self.find(nodes).items():
            first, now = self._parts.get(key), _other_parts(state).items()
            if first is not None and (
                new := {p: x for p, x in now if fingerprint(x) != first.get(p)}
            ):
                parts[key] = new
            if self._numbers.get(key) != fingerprint(own := numbers_of(state)) or key in parts:
                numbers[key] = own
        return {"found": numbers, "found_parts": parts}

    def load(self, own: Mapping[str, Any], device: Any, known: Known) -> list[str]:
        """Load what `changes` has given. Returns the places of texts that the script lacks."""
        lost = []
        for key in filter(own["found"].__contains__, self.by_key):
            value, taken = self.by_key[key], {}
            for place, part in own.get("found_parts", {}).get(key, {}).items():
                known.add_texts_of(type(value))
                try:
                    taken[place] = decoded(part, None, device, known)
                except NotStateError:
                    lost.append(f"{type(value).__name__}.{place}")
            load_into(Numbers(value, taken), own["found"][key])
        return lost


def has_own_state(value: Any) -> bool:
    return has_state_dict(value) and not issubclass(type(value), nn.Module)


def _other_parts(state: Any) -> dict[str, Any]:
    """Its texts, sets and deques, encoded, by their places."""
    found = {}
    for keys, leaf in leaves(state):
        if type(leaf) in (str, set, deque):
            with suppress(NotStateError):
                found[place_of(keys)] = encoded(leaf, lambda _: False)
    return found
