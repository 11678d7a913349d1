"""Which changed values are left out of a checkpoint, and which of those a restart names."""

from collections.abc import Callable, Collection
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Sampler

from ignite_tb_ext._compat.torch_compat import RECURRENT_CACHES
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.state.encoding import NUMBERS
from ignite_tb_ext.state.known import is_object
from ignite_tb_ext.state.own_changes import has_hooked_itself
from ignite_tb_ext.state.samples import SampleTest
from ignite_tb_ext.state.slots import MOST_KEYS, Slot, has_slots, has_value_keys
from ignite_tb_ext.state.walk import CONTAINERS, Node, Scope, has_state_dict

_FEWEST_INDICES = 16  # fewer tokens may all differ


class Initial(NamedTuple):
    """A slot as the run began."""

    mark: Any
    objects: dict[int, Callable[[], Any]]  # the tensors and containers in it, by their ids
    size: int | None = None
    held: Callable[[], Any] | None = None  # the value, if it is known only by which one it is
    keys: frozenset[Any] = frozenset()  # of a dict, those that make names


def outcome_of(slot: Slot, initial: Initial | None, stored: Any, samples: SampleTest) -> str:
    """Whether a changed value is `"stored"`, or holds samples and is `"lost"` or `"passing"`."""
    if type(stored) is not tuple:
        return "stored"
    verdict = None
    is_transform = slot.holder.kind == "module" and not [*islice(slot.holder.value.parameters(), 1)]
    if slot.holder.scope in (Scope.STEP, Scope.HANDLER):
        verdict = samples.verdict(stored)
    elif slot.holder.scope is Scope.MODEL and not _is_part(slot, initial):
        # A hidden state often has a batch's shape.
        verdict = samples.verdict(stored, by_shape=is_transform and samples.has_pictures(stored))
    had_a_tensor = initial and initial.objects and initial.size is None
    if verdict is None or (verdict == "shape" and had_a_tensor):
        return "stored"
    is_filled = initial and initial.size is not None and id(slot.value) in initial.objects
    is_lost = is_filled or verdict == "pool" or (verdict == "shape" and is_needed(slot.holder))
    if slot.holder.scope is Scope.MODEL:  # only a package's transform is sure not to read it again
        is_lost = verdict == "pool" or not (is_transform and fills_blank(slot, initial))
    return "lost" if is_lost else "passing"


def _is_part(slot: Slot, initial: Initial | None) -> bool:
    """Whether it is a module's buffer or layer, or a tensor that the module was built with."""
    is_first = isinstance(slot.value, Tensor) and initial and id(slot.value) in initial.objects
    is_registered = slot.holder.kind == "module" and slot.key not in vars(slot.holder.value)
    return bool(is_first) or is_registered


def is_missed(slot: Slot, initial: Initial | None) -> bool:
    """Whether to name a value that has changed, and cannot be stored."""
    if slot.key in RECURRENT_CACHES or fills_blank(slot, initial):
        return False
    if isinstance(slot.value, str):
        return True
    is_container = isinstance(slot.value, CONTAINERS) and not has_slots(slot.value)
    return is_container or has_value_keys(slot.value) or is_table(slot.value)


def is_table(value: Any) -> bool:
    """Whether it is a data frame."""
    return hasattr(type(value), "iloc")


def acts_otherwise(slot: Slot, initial: Initial | None) -> bool:
    """Whether it is another function, or an object whose state would not fit the first one."""
    kind = type(slot.value)
    if not is_object(slot.value) or not (callable(slot.value) or has_state_dict(slot.value)):
        return False
    return kind is FunctionType or initial is None or initial.mark != (kind, None)


def fills_blank(slot: Slot, initial: Initial | None) -> bool:
    """Whether a package's part of a model has filled a cache, and would do so again."""
    owner = slot.holder
    while owner.kind == "container" and owner.parent is not None:
        owner = owner.parent
    kinds = type(slot.value), type(owner.value)
    is_packages = not any(map(is_users, kinds)) and FunctionType not in kinds
    was_blank = initial is None or initial.mark is None
    was_blank |= bool(initial and initial.size == 0) and not has_slots(slot.value)
    is_in_model = owner.scope is Scope.MODEL and owner.kind in ("module", "object")
    return is_packages and was_blank and is_in_model and not has_state_dict(slot.value)


def notes_hooks(slot: Slot, initial: Initial | None, first_hooks: Collection[int]) -> bool:
    """Whether it is a new flag for a package's new hooks, which a restart must register again."""
    is_new_flag = initial is None and slot.value is True and slot.holder.kind == "module"
    return is_new_flag and has_hooked_itself(slot.holder.value, first_hooks)


def holds_data(slot: Slot, initial: Initial | None, samples: SampleTest) -> bool:
    """Whether a model was built with the training data, and still has it."""
    is_first = initial is not None and id(slot.value) in initial.objects
    return is_first and slot.holder.kind == "module" and samples.is_batch(slot.value)


def is_content(slot: Slot) -> bool:
    """Whether a slot may hold samples.

    In a data pipeline, only indices and a sampler's containers are sure to hold no sample.
    """
    is_data = slot.holder.scope is Scope.DATA and not isinstance(slot.holder.value, Sampler)
    is_plain = type(slot.value) in NUMBERS or callable(slot.value)
    return is_data and not (is_plain or _are_indices(slot.value))


def _are_indices(value: Any) -> bool:
    """Whether it begins with whole numbers that all differ, as neither tokens nor labels do."""
    is_row = type(value) is list or (type(value) in (Tensor, np.ndarray) and value.ndim == 1)
    first: Any = value[:MOST_KEYS] if is_row else []
    first = first if isinstance(first, list) else first.tolist()
    return {*map(type, first)} == {int} and len(set(first)) == len(first) >= _FEWEST_INDICES


def is_needed(node: Node) -> bool:
    return node.scope is not Scope.HANDLER
