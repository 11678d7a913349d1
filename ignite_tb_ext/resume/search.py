"""Where a trainer's state is, beside its networks and the handlers that save themselves."""

import random
from collections import deque
from collections.abc import Mapping
from inspect import isfunction
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint, EpochOutputStore
from ignite.metrics import Frequency, Metric
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext._compat.ignite_compat import step_function, sums_of
from ignite_tb_ext._torch.loaders import LoaderParts
from ignite_tb_ext._torch.modules import named_modules
from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext.control.phases import Phases
from ignite_tb_ext.control.schedule import Schedule
from ignite_tb_ext.core import Handler, Run
from ignite_tb_ext.core.listeners import listeners_of, owner_of, owners_of, users_entries
from ignite_tb_ext.core.settings import is_built_in
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.evaluators import NOT_ENTERED, engines_of, engines_used_by
from ignite_tb_ext.engine.isolation.preserve import users_state
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.engine.replay import used_by
from ignite_tb_ext.engine.task import ORIGINALS
from ignite_tb_ext.resume.found_objects import has_own_state
from ignite_tb_ext.state.walk import (
    Node,
    Scope,
    find,
    public_attributes,
    texts_of_class,
    walk,
)

_DRAWS: tuple[Any, ...] = (np.random.rand, random.random)
_GLOBAL_GENERATORS = (torch.default_generator, *(draw.__self__ for draw in _DRAWS))


class _Attributes(dict[str, Any]):
    """Some attributes of an object. Setting one sets the object's."""

    def __init__(self, owner: Any, attributes: Mapping[str, Any]) -> None:
        super().__init__(attributes)
        self.owner = owner

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self.owner)[name] = value

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self.owner).get(name, default)


def saved_networks(trainer: Engine) -> list[Network]:
    """The networks that a checkpoint holds under their names."""
    return [network for network in networks(trainer) if not network.is_in_extra]


def state_of(trainer: Engine, extra: Mapping[str, Any]) -> list[Node]:
    """What the networks, the losses, the steps and the user's handlers reach."""
    data = trainer.state.dataloader  # which `Pipeline` has
    elsewhere = set(map(id, (*LoaderParts.of(data), getattr(data, "dataset", None))))
    elsewhere |= set(map(id, _saved_elsewhere(trainer, extra)))

    def is_skipped(value: Any) -> bool:
        is_average = issubclass(type(value), nn.Module) and value in ORIGINALS
        return id(value) in elsewhere or is_average or issubclass(type(value), NOT_ENTERED)

    nodes = walk(_roots(trainer), is_skipped, has_own_state)
    optimizers = [o for network in saved_networks(trainer) for o in network.optimizers]
    optimizers += [node.value for node in nodes if issubclass(type(node.value), Optimizer)]
    # An optimizer's callback may keep a count, as that of Opacus's privacy accountant does.
    callbacks = [part for o in optimizers for part in vars(o).values() if isfunction(part)]
    seen = {node.identity for node in nodes}
    behind = walk({Scope.STEP: enumerate(callbacks)}, is_skipped, has_own_state)
    kept = [n.value for n in behind if has_own_state(n.value) and n.identity not in seen]
    return nodes + walk({Scope.STEP: [("optimizer", x) for x in kept]}, stop=has_own_state)


def covered_in(trainer: Engine) -> set[int]:
    """The ids of the training data, and of the tensors that the networks' state has."""
    found = saved_networks(trainer)
    weights = (p for n in found for p in (*n.model.parameters(), *n.parameters.values()))
    return {id(trainer.state.dataloader), *map(id, weights)}


def all_handlers(engine: Engine) -> list[Handler]:
    """This library's handlers on a trainer, and on the evaluators that those work with."""
    found = (handler for member in engines_of(engine) for handler in Run(member).handlers(Handler))
    return list(dict.fromkeys(found))


def checkpoints_of(trainer: Engine, extra: Mapping[str, Any]) -> list[Checkpoint]:
    """Ignite's, if they go by a score or are in `extra`. A handler may call one itself."""
    entries = chain.from_iterable(map(users_entries, engines_used_by(trainer)))
    found = [x for x in find(*entries, kind=Checkpoint, opaque=(Metric,)) if x.score_function]
    return list(dict.fromkeys([*found, *(x for x in extra.values() if isinstance(x, Checkpoint))]))


def _roots(trainer: Engine) -> dict[Scope, list[tuple[str, Any]]]:
    roots: dict[Scope, list[tuple[str, Any]]] = {scope: [] for scope in Scope}
    for network in saved_networks(trainer):
        modules = named_modules(network.model).items()
        roots[Scope.MODEL] += [(f"{network.name}.{name}".rstrip("."), m) for name, m in modules]
        roots[Scope.MODEL].append((f"loss of {network.name}", network.task.loss_fn))
        roots[Scope.STEP].append((f"task of {network.name}", network.task))
    for engine in engines_used_by(trainer):
        own = roots[Scope.STEP if engine is trainer else Scope.HANDLER]
        attributes = _Attributes(engine, public_attributes(engine))
        own += ("step", step_function(engine)), ("engine", attributes)
        own.append(("state", _Attributes(engine.state, users_state(engine))))
        for entry in users_entries(engine):
            owner = owner_of(entry)
            name = getattr(owner, "__name__", type(owner).__name__)
            if "param_name" in getattr(owner, "__dict__", ()):  # a metric makes up any attribute
                name += f" of {vars(owner)['param_name']}"
            if engine is trainer and isinstance(owner, EpochOutputStore):
                roots[Scope.HANDLER].append(("outputs", _Attributes(owner, {"data": owner.data})))
            roots[Scope.HANDLER] += (name, owner), (f"arguments of {name}", entry[1:])
        listeners = [listener for _, listener in listeners_of(engine)]
        for handler in Run(engine).handlers(Handler):
            own = roots[Scope.STEP if isinstance(handler, Control) else Scope.HANDLER]
            if is_built_in(handler):
                own += [
                    (k, v)
                    for k, v in handler.get_arguments().items()
                    if callable(v) and k != "on_event"
                ]
            elif not hasattr(handler, "state_dict"):
                ours = (one.callback for one in listeners if one.place.owner is handler)
                own.append((name := type(handler).__name__, _Attributes(handler, vars(handler))))
                own.append((f"callbacks of {name}", tuple(ours)))
    for metric in owners_of(trainer, Metric):
        if isinstance(metric, Frequency):  # its clock starts again, and so must its count
            continue
        sums = _Attributes(metric, _undeclared_sums(metric))
        roots[Scope.HANDLER].append((f"sums of {type(metric).__name__}", sums))
    return roots


def unsaved_sums(trainer: Engine) -> dict[str, int]:
    """The sizes of the containers in the trainer's metrics that a checkpoint leaves out."""
    return {
        f"{type(metric).__name__}.{name}": len(value)
        for metric in owners_of(trainer, Metric)
        for name in vars(metric).keys() - {*sums_of(metric)[0], *_undeclared_sums(metric)}
        if isinstance(value := vars(metric)[name], list | dict | set | deque)
    }


def _undeclared_sums(metric: Metric) -> dict[str, Any]:
    """The numbers that Ignite does not save. What goes by other texts may hold the samples'."""
    texts = texts_of_class(type(metric))
    return {
        name: value
        for name, value in vars(metric).items()
        if name not in sums_of(metric)[0]
        and all(
            isinstance(leaf, Real | Tensor | np.ndarray)
            and all(key in texts for key in keys if isinstance(key, str))
            for keys, leaf in leaves(value)
        )
    }


def _saved_elsewhere(trainer: Engine, extra: Mapping[str, Any]) -> list[Any]:
    run = Run(trainer)
    return [
        *extra.values(),
        *(schedule.scheduler for schedule in run.handlers(Schedule)),
        *(optimizer for phases in run.handlers(Phases) for optimizer in phases.all_optimizers()),
        *(x for n in saved_networks(trainer) for x in (*n.optimizers, getattr(n, "scaler", None))),
        *_GLOBAL_GENERATORS,
    ]


def lists_of_incidents(engine: Engine) -> set[int]:
    """What an `on_event` has been told stays true, as a message that it has sent does."""
    told = [getattr(handler, "on_event", None) for handler in Run(engine).handlers(Handler)]
    steps = set(map(id, used_by(step_function(engine))))
    return {id(found) for found in used_by(told) if isinstance(found, list | deque)} - steps
