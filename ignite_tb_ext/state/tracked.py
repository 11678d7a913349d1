"""What has changed in a run's objects since it began."""

import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.torch_compat import hooks_of, own_parameters, tensor_version
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.rng import GENERATORS, generator_state
from ignite_tb_ext.state.encoding import NUMBERS, NotStateError, encoded
from ignite_tb_ext.state.fingerprints import fingerprint
from ignite_tb_ext.state.known import Known, digest, is_object, reference
from ignite_tb_ext.state.left_out import (
    Initial,
    acts_otherwise,
    fills_blank,
    holds_data,
    is_content,
    is_missed,
    is_needed,
    is_table,
    notes_hooks,
    outcome_of,
)
from ignite_tb_ext.state.loading import has_objects, put_back
from ignite_tb_ext.state.samples import SampleTest
from ignite_tb_ext.state.slots import (
    Slot,
    has_slots,
    has_value_keys,
    is_drawn_from,
    name_of_key,
    paths_of,
    slots_of,
)
from ignite_tb_ext.state.walk import (
    ATOMS,
    CONTAINERS,
    Node,
    Scope,
    assign,
    texts_in,
)

# By path: the key in its holder, the encoded value, and whether more than handlers reach it.
Changes = dict[str, tuple[Any, Any, bool]]
_LEFT_OUT = None, ("left out", None, False), True


class TrackedState:
    """Compares numbers, tensors and containers of those with how they were when this was made.

    Things that have not changed are not stored, so an edit to them takes effect. Generators always
    are, since a script may not seed them. What has changed and cannot be stored is named.

    Args:
        search: Gives the objects. It must not enter those that have a `state_dict`.
        covered: Gives the ids of tensors and containers that are stored in another way, or are
            data. Whatever holds one of them is left alone.
        models: The modules whose tensors are stored even if they are unchanged.

    Attributes:
        nodes: By their paths, as of the latest `changes`.
        known: The objects that are stored by name.
    """

    def __init__(
        self,
        search: Callable[[], list[Node]],
        covered: Callable[[], Collection[int]] = tuple,
        models: Collection[nn.Module] = (),
    ) -> None:
        self._search, self._covered, self._models = search, covered, set(models)
        self._weights = {
            tuple(p.shape)
            for m in models
            for p in own_parameters(m).values()
            if not is_lazy(p) and p.ndim > 1
        }
        self._loaded: set[str] = set()
        self._started: dict[str, bool] = {}  # of what was set at the start, whether it is weights
        self._keyed: set[str] = set()  # of the dicts that have gone by samples
        self._torn: set[Node] = set()
        self.nodes = paths_of(search())
        self._variables = {p: n for p, n in self.nodes.items() if n.kind == "variable"}
        layers = (node.value for node in self.nodes.values() if node.kind == "module")
        self._first_hooks = {id(hook): hook for layer in layers for hook in hooks_of(layer)}
        self._slots, ids = slots_of(self.nodes), covered()
        objects = {path: part.value for path, part in (self.nodes | self._slots).items()}
        self._orders = {
            p: (n.value, list(n.value)) for p, n in self.nodes.items() if _is_data_list(n)
        }
        self.known = Known(texts_in(self.nodes.values()), objects)
        self._initial = {path: self._as_it_is(slot, ids) for path, slot in self._slots.items()}

    def begin_anew(self) -> None:
        """Take the script's own values as they are now for the initial ones: a start time, say.

        The step's new tensors may come from the first weights, which a restart does not have.
        Copies of those, such as a penalty's anchors, are stored. Any others are compared.
        """
        self._slots, covered = slots_of(self._present()), self._covered()
        weights = [p for module in self._models for p in own_parameters(module).values()]
        for path, slot in self._slots.items():
            if slot.holder.scope in (Scope.STEP, Scope.HANDLER):
                is_new = not self._is_unchanged(slot, self._initial.get(path), covered)
                is_own = is_new and slot.holder.scope is Scope.STEP and not has_slots(slot.value)
                is_own &= path not in self._loaded
                if tensors := [*tensors_in(slot.value)] if is_own else []:
                    self._started[path] = all(_is_among(tensor, weights) for tensor in tensors)
                self._initial[path] = self._as_it_is(slot, covered)

    def flags(self, kinds: Collection[type] = (bool,)) -> dict[str, Slot]:
        """The slots of the script's own that hold values of these types."""
        slots = self._slots.items()
        own = ((p, s) for p, s in slots if s.holder.scope in (Scope.STEP, Scope.HANDLER))
        return {path: slot for path, slot in own if type(slot.value) in kinds}

    def changes(self, batch: Any = None, *others: Any, only_numbers: bool = False) -> Changes:
        """Tensors are not copied. What looks like a part of these batches is left out.

        With `only_numbers`, and generators, it looks only at the objects that it found last time.
        """
        self.nodes = nodes = self.nodes if only_numbers else self._present()
        covered = self._covered()
        found: Changes = {
            path: (None, ("generator", generator_state(node.value), True), is_needed(node))
            for path, node in nodes.items()
            if isinstance(node.value, GENERATORS)
        }
        if only_numbers:
            numbers = ((p, s) for p, s in self._slots.items() if type(s.value) in NUMBERS)
            slots = {path: slot.as_it_is_now() for path, slot in numbers}
        else:
            self._slots = slots = slots_of(nodes)
            found |= dict(self._new_orders())
        samples, lost, known = SampleTest(batch, self._weights, *others), [], self.known
        keyed = self._keyed_by_samples(samples)
        refused = {*covered, *keyed.values()}
        torn = self._torn = self._torn if only_numbers else set()
        own = {id(node.value) for node in nodes.values() if node.is_own}
        moved, caches = self._moved(nodes), []
        for path, slot in slots.items():
            initial = None if slot.holder in moved else self._initial.get(path)
            if only_numbers and type(slot.value) not in NUMBERS:
                continue
            if id(slot.value) in covered or isinstance(slot.value, GENERATORS):
                continue
            if notes_hooks(slot, initial, self._first_hooks) or holds_data(slot, initial, samples):
                continue
            if is_drawn_from(slot):
                lost.append(path)
            is_same = path not in self._loaded and self._is_unchanged(slot, initial, covered)
            if is_same and not self._started.get(path):
                if path in self._started:
                    found[path] = None, ("computed", fingerprint(slot.value), False), True
                continue
            made = len(known.made)
            try:
                stored = self._stored(slot, initial, refused, own)
            except NotStateError:
                caches += [f"{path}."] * fills_blank(slot, initial)
                if slot.holder.scope is Scope.DATA:
                    torn.add(slot.holder)
                elif is_missed(slot, initial):
                    lost.append(path)
                elif id(slot.value) in own and acts_otherwise(slot, initial):
                    found[path] = None, ("replaced", None, False), not fills_blank(slot, initial)
            else:
                outcome = "stored" if is_same else outcome_of(slot, initial, stored, samples)
                lost += [path] * (outcome == "lost")
                if outcome == "stored":
                    found[path] = name_of_key(slot.key), stored, is_needed(slot.holder)
                    continue
            known.forget_made(keep=made)
        known.forget_made()
        # A data set's numbers may describe its contents, as that of the shard that it has loaded.
        # A pool's may count its items, which start afresh.
        pools = (slots[path] for path in lost if type(slots[path].value) in CONTAINERS)
        counts = {(pool.holder, len(pool.value)) for pool in pools}
        for path in found.keys() & slots.keys():
            holder, _, value = slots[path]
            describes = holder in torn and not isinstance(value, GENERATORS)
            if describes or (type(value) is int and (holder, value) in counts):
                del found[path]
        found |= dict.fromkeys(lost, _LEFT_OUT)
        for top in keyed:  # the paths of its items hold the samples' texts
            for path in [path for path in found if path.startswith(f"{top}.")]:
                del found[path]
                found[top] = _LEFT_OUT
        return {path: x for path, x in found.items() if not path.startswith(tuple(caches))}

    def load(
        self,
        changes: Mapping[str, Any],
        device: torch.device | None = None,
        *,
        variables: bool = True,
    ) -> list[str]:
        """Returns the paths that were left out or have no place, unless only handlers had them."""
        kinds = (
            (path, type(saved) is tuple and saved[0]) for path, (_, saved, _) in changes.items()
        )
        self._loaded |= {path for path, kind in kinds if kind != "computed"}
        load = partial(
            put_back,
            known=self.known,
            orders=self._orders,
            has_changed=lambda path, slot: not self._is_unchanged(slot, self._initial.get(path)),
            device=device,
            variables=variables,
        )
        # Objects first, since the other paths may lead through them.
        if objects := {path: change for path, change in changes.items() if has_objects(change[1])}:
            load(objects, self._present())
        missing = load(changes, self._present())
        return [p for p in missing if not any(p.startswith(f"{other}.") for other in changes)]

    def rewind(self, changes: Mapping[str, Any]) -> None:
        """Load `changes`, and set the numbers that had not changed by then back to their start."""
        for path, slot in slots_of(self._present()).items():
            initial = self._initial.get(path)
            is_number = initial and {type(slot.value), type(initial.mark)} <= NUMBERS
            if initial and is_number and initial.mark != slot.value:
                assign(slot.holder.value, slot.key, initial.mark)
        self.load(changes)

    def _present(self) -> dict[str, Node]:
        return paths_of(self._search(), self._variables)

    def _keyed_by_samples(self, samples: SampleTest) -> dict[str, int]:
        """By path, the ids of the dicts that go by samples' texts, now or at an earlier time."""
        dicts = {p: n.value for p, n in self.nodes.items() if issubclass(type(n.value), dict)}
        self._keyed |= {p for p, d in dicts.items() if samples.names_samples(d, self.known.texts)}
        return {path: id(value) for path, value in dicts.items() if path in self._keyed}

    def _new_orders(self) -> Iterator[tuple[str, Any]]:
        """The lists that have been shuffled. Their items may be samples, which are not stored."""
        for path, (items, first) in self._orders.items():
            if len(items) == len(first) and not all(map(operator.is_, items, first)):
                places = {id(item): at for at, item in enumerate(first)}
                with suppress(KeyError):  # it has other items
                    order = torch.tensor([places[id(item)] for item in items])
                    yield f"{path}[]", (None, ("order", order, True), True)

    def _moved(self, nodes: Mapping[str, Node]) -> set[Node]:
        """The objects that the run began with under another path, and what they hold."""
        moved: set[Node] = set()
        for path, node in nodes.items():
            is_known = self.known.name_of(node.value) is not None
            if self.known.get(path) is not node.value if is_known else node.parent in moved:
                moved.add(node)
        return moved

    def _stored(
        self, slot: Slot, initial: Initial | None, covered: Collection[int], own: Collection[int]
    ) -> Any:
        """The encoded value of a slot that has changed."""
        earlier = initial.objects if initial else {}
        is_foreign = is_object(slot.value) and id(slot.value) not in own
        is_opaque = is_table(slot.value) or (is_foreign and hasattr(slot.value, "state_dict"))
        if is_content(slot) or is_opaque:
            raise NotStateError

        def is_original(part: Any) -> bool:
            if id(part) in covered or (type(part) is str and digest(part) not in self.known.texts):
                raise NotStateError
            return id(part) in earlier and earlier[id(part)]() is part

        return encoded(slot.value, is_original, self.known)

    def _as_it_is(self, slot: Slot, covered: Collection[int]) -> Initial:
        value, objects = slot.value, {}
        if type(value) in NUMBERS:
            return Initial(value, {})
        if type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value))):
            return Initial((value,), {})
        is_sized = isinstance(value, list | dict | set | deque) or is_table(value)
        size = len(value) if is_sized else None
        if is_content(slot) or has_slots(value):
            keys = frozenset(map(name_of_key, value) if has_slots(value) else ())
            return Initial((id(value),), {id(value): reference(value)}, size, keys=keys)
        tensors: list[Tensor] = []

        def note(part: Any) -> bool:
            if id(part) in covered:
                raise NotStateError
            if type(part) is not str:
                objects[id(part)] = reference(part)
            tensors.extend([part] if isinstance(part, Tensor) else ())
            return True

        try:
            state = encoded(value, note)
            is_models = slot.holder.kind == "module" and slot.holder.value in self._models
            # Ranks must agree on what is stored, and one may hold no part of a sharded tensor.
            if (tensors and is_models) or any(map(is_sharded, tensors)):
                return Initial(object(), objects, size)
            return Initial((fingerprint(state), *map(tensor_version, tensors)), objects, size)
        except (NotStateError, RuntimeError):  # the second for a type of tensor without kernels
            return Initial((type(value), size), {}, size, reference(value))

    def _is_unchanged(
        self, slot: Slot, initial: Initial | None, covered: Collection[int] = ()
    ) -> bool:
        if initial is None:
            return False
        if type(initial.mark) is object:  # it is always stored
            return False
        if type(slot.value) in NUMBERS:
            return type(slot.value) is type(initial.mark) and bool(slot.value == initial.mark)
        if initial.held is not None and initial.held() is not slot.value:
            return False
        now = self._as_it_is(slot, covered)
        is_same = type(now.mark) is type(initial.mark) and now.mark == initial.mark
        if not (is_same and has_slots(slot.value)):
            return is_same
        # A dict's items are slots themselves, unless it has lost some, or new ones have no name.
        gained = len(slot.value) - (initial.size or 0)
        return (
            gained >= 0 and initial.keys <= now.keys and not (gained and has_value_keys(slot.value))
        )


def _is_among(tensor: Tensor, weights: list[Any]) -> bool:
    alike = (w for w in weights if not is_lazy(w) and w.shape == tensor.shape)
    return any(fingerprint(weight) == fingerprint(tensor) for weight in alike)


def _is_data_list(node: Node) -> bool:
    return node.scope is Scope.DATA and type(node.value) is list
