"""A `state_dict` for things that have none, or none that a safe load accepts."""

import random
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from ignite.engine import Engine
from ignite.handlers import EMAHandler, StateParamScheduler
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch import Tensor, nn

from ignite_tb_ext._torch.modules import bare_state_dict
from ignite_tb_ext._torch.nested import OMIT, map_leaves
from ignite_tb_ext._torch.references import GENERATORS
from ignite_tb_ext.control.resume.fingerprints import fingerprint
from ignite_tb_ext.control.resume.model_state import Carried, load_weights
from ignite_tb_ext.engine.isolation.snapshot import module_state


class Saveable(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def as_saveable(value: Any, engine: Engine | None = None) -> Any:
    """The value itself if it needs no help, or cannot be helped."""
    if isinstance(value, GENERATORS):
        return _Generator(value)
    if isinstance(value, BaseParamScheduler):
        return _IgnitesScheduler(value, engine)
    return value.ema_model if isinstance(value, EMAHandler) else value


class ChangingModule:
    """A module beside the networks. One that stays as the script made it is not saved."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._carried = module, Carried(module)
        self._first = self._fingerprint()

    def state_dict(self) -> dict[str, Any]:
        if self._fingerprint() == self._first:
            return {}
        return {"weights": bare_state_dict(self._module), "carried": self._carried.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            load_weights(self._module, state["weights"], self._carried, state["carried"])

    def _fingerprint(self) -> int:
        modules = list(map(module_state, self._module.modules()))
        return fingerprint([modules, list(self._module.parameters())])


class _Generator:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        generator = self._generator
        if isinstance(generator, torch.Generator):
            state: Any = generator.get_state()
        elif isinstance(generator, np.random.RandomState):
            state = generator.get_state(legacy=False)
        elif isinstance(generator, np.random.Generator):
            state = generator.bit_generator.state
        else:
            state = None if isinstance(generator, random.SystemRandom) else generator.getstate()
        return {"state": map_leaves(state, _listed, skip_builtins=True)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        generator = self._generator
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state["state"]
        elif not isinstance(generator, random.Random):
            generator.set_state(state["state"])
        elif state["state"] is not None:
            generator.setstate(state["state"])


class _IgnitesScheduler:
    """Its own state holds the user's functions, and lacks the value that it gave the engine."""

    def __init__(self, scheduler: Any, engine: Engine | None) -> None:
        self._scheduler = scheduler
        self._engine = engine if isinstance(scheduler, StateParamScheduler) else None

    def state_dict(self) -> dict[str, Any]:
        state = map_leaves(self._scheduler.state_dict(), lambda x, _: OMIT if callable(x) else x)
        if self._engine is not None:
            value = getattr(self._engine.state, self._scheduler.param_name, None)
            state["engine_value"] = value if isinstance(value, int | float | Tensor) else None
        return dict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scheduler.load_state_dict({**self._scheduler.state_dict(), **state})
        if self._engine is not None and state.get("engine_value") is not None:
            setattr(self._engine.state, self._scheduler.param_name, state["engine_value"])


def _listed(leaf: Any, _: object) -> Any:
    return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf
