"""All of a trainer's state but its place in the data: finding it, saving it and loading it."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from ignite.metrics import Metric
from torch import Tensor

from ignite_tb_ext.control.phases import Phases
from ignite_tb_ext.control.resume.model_state import (
    Carried,
    load_weights,
    require_match,
    weights_of,
)
from ignite_tb_ext.control.resume.store import require_plain
from ignite_tb_ext.engine.adapter import StepEventsAdapter
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.handler import Handler, attachments, handlers_of
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.order import users_objects


class RunState:
    """Splits the state in two: what all ranks share, and what is each rank's own."""

    def __init__(self, engine: Engine, extra: Mapping[str, Any]) -> None:
        self._engine = engine
        self._extra = extra
        self._carried = {each.name: Carried(each.model) for each in networks(engine)}

    def shared(self) -> dict[str, Any]:
        found = networks(self._engine)
        return {
            "models": {each.name: weights_of(each.model) for each in found},
            "optimizers": {n.name: [plain(o.state_dict()) for o in n.optimizers] for n in found},
        }

    def own(self) -> dict[str, Any]:
        engine = self._engine
        state = {
            "handlers": {key: each.state_dict() for key, each in self._handlers().items()},
            "extra": {key: each.state_dict() for key, each in self._extra.items()},
            "carried": {name: each.state_dict() for name, each in self._carried.items()},
            "adapters": {a.name: _adapter_state(a) for a in handlers_of(engine, StepEventsAdapter)},
            "metrics": dict(_metric_states(self._metrics())),
            "metric_values": [_metric_values(each) for each in _engines(engine)],
            "user_keys": {key: getattr(engine.state, key) for key in engine.state_dict_user_keys},
        }
        return {key: plain(value) for key, value in state.items()}

    def require_match(self, shared: Mapping[str, Any]) -> None:
        """Raise `ValueError` if this is another run's state, before anything is changed."""
        found = {each.name: each.model for each in networks(self._engine)}
        if found.keys() != shared["models"].keys():
            raise ValueError(f"it has the networks {list(shared['models'])}, not {list(found)}")
        for name, model in found.items():
            require_match(name, model, shared["models"][name])

    def differences(self, own: Mapping[str, Any]) -> Iterator[str]:
        """What keeps the loaded run from being the saved one."""
        for key in sorted(self._extra.keys() ^ own["extra"].keys()):
            yield f"extra[{key!r}] is in only one of the script and the checkpoint"
        for key, handler in self._handlers().items():
            if isinstance(handler, Control) and key not in own["handlers"]:
                yield f"{type(handler).__name__} was not in the saved run"

    def load(self, shared: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        engine = self._engine
        handlers = {key: each for key, each in self._handlers().items() if key in own["handlers"]}
        for key, handler in handlers.items():
            if isinstance(handler, Phases):  # which decides what optimizers there are
                handler.load_state_dict(own["handlers"][key])
        for network in networks(engine):
            self._carried[network.name].load_state_dict(own["carried"][network.name])
            load_weights(network.model, shared["models"][network.name])
            _load_optimizers(network.name, network.optimizers, shared["optimizers"][network.name])
        for key, handler in handlers.items():
            if not isinstance(handler, Phases):
                handler.load_state_dict(own["handlers"][key])
        for adapter in handlers_of(engine, StepEventsAdapter):
            _load_adapter(adapter, own["adapters"].get(adapter.name, {}))
        for kind, objects in (("extra", self._extra), ("metrics", self._metrics())):
            for key in filter(own[kind].__contains__, objects):
                objects[key].load_state_dict(own[kind][key])
        for each, values in zip(_engines(engine), own["metric_values"], strict=False):
            each.state.metrics.update(values)
        vars(engine.state).update(own["user_keys"])

    def _handlers(self) -> dict[str, Any]:
        """Those with state, on the trainer and on its evaluators, under stable keys."""
        found = [each for each in all_handlers(self._engine) if hasattr(each, "state_dict")]
        names = [(getattr(each, "name", None) or getattr(each, "only", None)) for each in found]
        return _numbered(found, names)

    def _metrics(self) -> dict[str, Any]:
        """Ignite's metrics on the trainer, whose sums so far belong to the curves."""
        found = users_objects(self._engine, Metric)
        return _numbered(found, [None] * len(found))


def all_handlers(engine: Engine) -> list[Handler]:
    """This library's handlers on a trainer, and on the evaluators that those work with."""
    return list(dict.fromkeys(h for each in _engines(engine) for h in attachments(each).handlers))


def _engines(trainer: Engine) -> list[Engine]:
    evaluators = (getattr(each, "evaluator", None) for each in attachments(trainer).handlers)
    return list(dict.fromkeys([trainer, *(e for e in evaluators if isinstance(e, Engine))]))


def _metric_values(engine: Engine) -> dict[str, Any]:
    return {k: v for k, v in engine.state.metrics.items() if isinstance(v, int | float | Tensor)}


def require_saveable(name: str, value: Any) -> None:
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise TypeError(
            f"extra[{name!r}] is a {type(value).__name__}, which has no state_dict() and "
            "load_state_dict(). Pass objects that have both, such as a scheduler."
        )
    if not isinstance(value, torch.nn.Module | torch.optim.Optimizer | Metric):
        file = io.BytesIO()
        try:
            torch.save(plain(value.state_dict()), file)
            file.seek(0)
            require_plain(file)
        except Exception as error:
            raise TypeError(f"The state of extra[{name!r}] cannot be saved: {error}.") from error


def plain(value: Any) -> Any:
    """`value` with Python's numbers for numpy's, which a safe load refuses."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, dict) and not any(isinstance(item, Tensor) for item in value.values()):
        value = value.copy()  # keeps its kind, such as a scheduler's Counter
        for key, item in value.items():
            value[key] = plain(item)
    elif type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return value


def _numbered(objects: list[Any], names: list[Any]) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    keyed = {}
    for each, name in zip(objects, names, strict=True):
        kind = type(each).__name__ + (f"/{name}" if isinstance(name, str) else "")
        keyed[f"{kind}/{seen[kind]}"] = each
        seen[kind] += 1
    return keyed


def _metric_states(metrics: Mapping[str, Metric]) -> Iterator[tuple[str, Any]]:
    for key, metric in metrics.items():
        # One that Ignite cannot save starts its sums again, which is no reason to lose the run.
        with suppress(TypeError, ValueError):
            yield key, metric.state_dict()


def _load_optimizers(name: str, optimizers: list[Any], saved: list[dict[str, Any]]) -> None:
    def layout(groups: list[list[dict[str, Any]]]) -> list[list[int]]:
        return [[len(group["params"]) for group in each] for each in groups]

    here = layout([each.param_groups for each in optimizers])
    there = layout([each["param_groups"] for each in saved])
    if here != there:
        raise ValueError(
            f"the optimizers of {name!r} had groups of {there} parameters, and have {here}; give "
            "them all their groups before the run"
        )
    for optimizer, state in zip(optimizers, saved, strict=True):
        if missing := optimizer.defaults.keys() - state["param_groups"][0].keys() - _LATER_OPTIONS:
            raise ValueError(
                f"its optimizer of {name!r} is no {type(optimizer).__name__}: it has no setting "
                f"{min(missing)!r}"
            )
        optimizer.load_state_dict(state)


# Options that torch has added to its optimizers over time, and fills in when it loads.
_LATER_OPTIONS = {
    "capturable",
    "decoupled_weight_decay",
    "differentiable",
    "foreach",
    "fused",
    "maximize",
}


def _adapter_state(adapter: StepEventsAdapter) -> dict[str, Any]:
    """The step function's scaler, and the gradients that it is accumulating by itself."""
    state: dict[str, Any] = {}
    if adapter.scaler is not None:
        state["scaler"] = adapter.scaler.state_dict()
    if (
        adapter._step is None
        or adapter._step.iteration != adapter._require_engine().state.iteration
    ):
        state["gradients"] = {
            n: p.grad for n, p in adapter.parameters.items() if p.grad is not None
        }
    return state


def _load_adapter(adapter: StepEventsAdapter, state: Mapping[str, Any]) -> None:
    if adapter.scaler is not None and state.get("scaler"):
        adapter.scaler.load_state_dict(state["scaler"])
    for name, gradient in state.get("gradients", {}).items():
        parameter = adapter.parameters[name]
        parameter.grad = gradient.to(parameter.device, copy=True)
