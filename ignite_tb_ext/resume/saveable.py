"""A `state_dict` for things that have none, or none that a safe load accepts."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ignite.handlers import EMAHandler
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch import Tensor

from ignite_tb_ext._torch.nested import leaves, map_leaves
from ignite_tb_ext._torch.rng import GENERATORS, generator_state, set_generator_state
from ignite_tb_ext.resume.serialization import load_into
from ignite_tb_ext.state.encoding import NotStateError, decoded, encoded
from ignite_tb_ext.state.known import Known, digest

_SCRIPTS = "as in the script"
_STORED = (int, float, type(None), Tensor, np.number, np.bool_, torch.dtype)


def as_saveable(value: Any) -> Any:
    """An object of the user's with a `state_dict`: the value itself, if it needs no help."""
    if isinstance(value, GENERATORS):
        return _Generator(value)
    if isinstance(value, BaseParamScheduler):
        return Numbers(value)
    if type(value) in (list, deque, dict, Tensor, np.ndarray):
        return Container(value)
    return value.ema_model if isinstance(value, EMAHandler) else value


class Numbers:
    """The numbers and tensors in an object's state. The rest stays the script's."""

    def __init__(self, owner: Any, others: Mapping[str, Any] | None = None) -> None:
        """`others` has values to load beside the numbers, by `place_of` their keys."""
        self._owner, self._others = owner, others or {}

    def state_dict(self) -> Any:
        return numbers_of(self._owner.state_dict())

    def load_state_dict(self, saved: Any) -> None:
        present = self._owner.state_dict()
        own = dict(leaves(present))

        def loaded(leaf: Any, keys: tuple[Any, ...]) -> Any:
            if isinstance(leaf, Tensor) and isinstance(own.get(keys), np.ndarray):
                return leaf.numpy().copy()
            is_left = isinstance(leaf, str) and leaf == _SCRIPTS
            return self._others.get(place_of(keys), own.get(keys)) if is_left else leaf

        state = map_leaves(saved, loaded)
        load_into(self._owner, {**present, **state} if isinstance(state, Mapping) else state)


def numbers_of(state: Any) -> Any:
    """A `state_dict` with a mark in place of all but its numbers and tensors."""

    def stored(leaf: Any, _: object) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            return torch.tensor(leaf)
        return leaf if isinstance(leaf, _STORED) else _SCRIPTS

    return map_leaves(state, stored)


def place_of(keys: tuple[Any, ...]) -> str:
    return ".".join(map(str, keys))


class _Generator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"state": generator_state(self._generator)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        set_generator_state(self._generator, state["state"])


class Container:
    """A container or a tensor that the user has asked to have saved, texts and samples too."""

    device: torch.device | None = None  # for the tensors that were not on the CPU

    def __init__(self, items: Any) -> None:
        self._items = items

    def state_dict(self) -> dict[str, Any]:
        def is_original(part: Any) -> bool:
            if type(part) is str:
                texts[digest(part)] = part
            return part is self._items

        texts: dict[str, str] = {}
        try:
            return {"items": encoded(self._items, is_original), "texts": texts}
        except NotStateError:
            raise TypeError(
                "it holds more than numbers, texts, tensors, arrays and containers of those. Keep "
                "it in an object with a state_dict"
            ) from None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        decoded(state["items"], self._items, self.device, Known(state["texts"].values(), {}))
