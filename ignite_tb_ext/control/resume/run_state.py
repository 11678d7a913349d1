"""All of a trainer's state but its place in the data: finding it, saving it and loading it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric
from torch import Tensor
from torch.nn.parameter import is_lazy

from ignite_tb_ext._torch.distributed import local_part, rank, world_size
from ignite_tb_ext._torch.modules import bare_state_dict
from ignite_tb_ext._torch.pieces import pieces
from ignite_tb_ext.control.phases import Phases
from ignite_tb_ext.control.resume.format import keyed, states_for, unused_keys
from ignite_tb_ext.control.resume.model_state import Carried, load_weights, require_match
from ignite_tb_ext.control.resume.optimizer_state import (
    adapter_state,
    load_adapter,
    load_optimizers,
    optimizer_state,
)
from ignite_tb_ext.control.resume.serialization import as_plain, load_into, placed_like
from ignite_tb_ext.core import Handler, Run
from ignite_tb_ext.core.attachments import attachments, named_engine
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.engine.adapter import StepEventsAdapter
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.sinks.sink import SinkGroup


class RunState:
    """Splits the state in two: what all ranks share, and what is each rank's own."""

    def __init__(self, engine: Engine, extra: Mapping[str, Any]) -> None:
        self._engine = engine
        self._extra = extra
        self._carried = {network.name: Carried(network.model) for network in networks(engine)}
        self._first_group_counts = self._group_counts()

    def has_gained_groups(self) -> bool:
        first, now = self._first_group_counts, self._group_counts()
        return any(first[optimizer] != now[optimizer] for optimizer in first.keys() & now.keys())

    def moved_scalars(self) -> list[str]:
        return [name for carried in self._carried.values() for name in carried.moved_scalars()]

    def shared(self) -> dict[str, Any]:
        for network in networks(self._engine):
            for name, parameter in network.parameters.items():
                # Saving would push the last valid checkpoints out, one by one.
                parts = () if is_lazy(parameter) else pieces(local_part(parameter))
                if any(part.isnan().any() for part in parts):
                    raise ValueError(f"{name} of {network.name!r} contains NaN")
        return _trained_state(networks(self._engine))

    def own(self) -> dict[str, Any]:
        engine = self._engine
        state = {
            "handlers": {key: handler.state_dict() for key, handler in self._handlers().items()},
            "extra": {key: value.state_dict() for key, value in self._extra.items()},
            "unreplicated": _trained_state(list(filter(_is_this_ranks_own, networks(engine)))),
            "carried": {name: carried.state_dict() for name, carried in self._carried.items()},
            "adapters": {a.name: adapter_state(a) for a in Run(engine).handlers(StepEventsAdapter)},
            "metrics": dict(_metric_states(self._metrics())),
            "metric_values": list(map(_metric_values, engines_of(engine))),
            "user_keys": {key: getattr(engine.state, key) for key in engine.state_dict_user_keys},
        }
        return {key: as_plain(value) for key, value in state.items()}

    def require_match(self, shared: Mapping[str, Any]) -> None:
        """Raise `ValueError` if this is another run's state, before anything is changed."""
        found = {network.name: network.model for network in networks(self._engine)}
        if found.keys() != shared["models"].keys():
            raise ValueError(f"it has the networks {list(shared['models'])}, not {list(found)}")
        for name, model in found.items():
            require_match(name, model, shared["models"][name])

    def differences(self, own: Mapping[str, Any]) -> Iterator[str]:
        """The reasons why the loaded run is not exactly the saved one."""
        for key in sorted(self._extra.keys() ^ own["extra"].keys()):
            yield f"extra[{key!r}] is in only one of the script and the checkpoint"
        for key, handler in self._handlers().items():
            if isinstance(handler, Control) and key not in own["handlers"]:
                yield f"{type(handler).__name__} was not in the saved run"
        for key in unused_keys(self._handlers(), own["handlers"]):
            yield f"the checkpoint holds the state {key!r}, and no handler here takes it"

    def load(self, saved: Mapping[str, Any]) -> None:
        engine, own = self._engine, saved["own"]
        handlers = self._handlers()
        states = states_for(handlers, own["handlers"])
        for key in [key for key in states if isinstance(handlers[key], Phases)]:
            handlers[key].load_state_dict(states.pop(key))  # it decides what optimizers there are
        for network in networks(engine):
            name, carried = network.name, self._carried[network.name]
            trained = own["unreplicated"] if name in own["unreplicated"]["models"] else saved
            carried.load_state_dict(own["carried"][name])  # gives buffers their shapes
            load_weights(network.model, trained["models"][name])
            carried.load_state_dict(own["carried"][name])  # this rank's values, not rank 0's
            load_optimizers(name, network.optimizers, trained["optimizers"][name])
        for key, state in states.items():
            handlers[key].load_state_dict(state)
        for adapter in Run(engine).handlers(StepEventsAdapter):
            load_adapter(adapter, own["adapters"].get(adapter.name, {}))
        for kind, objects in (("extra", self._extra), ("metrics", self._metrics())):
            for key in filter(own[kind].__contains__, objects):
                load_into(objects[key], own[kind][key])
        for member, values in zip(engines_of(engine), own["metric_values"], strict=False):
            member.state.metrics.update(values)
        vars(engine.state).update(placed_like(own["user_keys"], vars(engine.state)))

    def _group_counts(self) -> dict[Any, int]:
        return {o: len(o.param_groups) for net in networks(self._engine) for o in net.optimizers}

    def _handlers(self) -> dict[str, Any]:
        """Those with state, on the trainer and on its evaluators, under stable keys."""
        return keyed(h for h in all_handlers(self._engine) if hasattr(h, "state_dict"))

    def _metrics(self) -> dict[str, Any]:
        """Ignite's metrics on the trainer, whose running sums must go on after resuming."""
        return keyed(owners_of(self._engine, Metric), named=False)


def all_handlers(engine: Engine) -> list[Handler]:
    """This library's handlers on a trainer, and on the evaluators that those work with."""
    found = (handler for member in engines_of(engine) for handler in Run(member).handlers(Handler))
    return list(dict.fromkeys(found))


def sinks_of(engine: Engine) -> SinkGroup:
    """Those that this run logs to. A shared evaluator may have another trainer's too."""
    ours = (h for h in all_handlers(engine) if named_engine(h, "trainer") in (None, engine))
    groups = (getattr(handler, "sink", None) for handler in ours)
    found = [sink for group in groups if isinstance(group, SinkGroup) for sink in group.members]
    return SinkGroup(found, optional=True)


def _trained_state(found: list[Network]) -> dict[str, Any]:
    return {
        "models": {network.name: bare_state_dict(network.model) for network in found},
        "optimizers": {net.name: list(map(optimizer_state, net.optimizers)) for net in found},
    }


def _is_this_ranks_own(network: Network) -> bool:
    return rank() > 0 and network.replicas.everyone.size < world_size()


def engines_of(trainer: Engine) -> list[Engine]:
    """The trainer and all that evaluate for it, in the order that a checkpoint's lists have."""
    return [trainer, *attachments(trainer).evaluators(trainer, with_followers=True)]


def _metric_values(engine: Engine) -> dict[str, Any]:
    return {k: v for k, v in engine.state.metrics.items() if isinstance(v, int | float | Tensor)}


def _metric_states(metrics: Mapping[str, Metric]) -> Iterator[tuple[str, Any]]:
    for key, metric in metrics.items():
        # One that Ignite cannot save starts its sums again, which is no reason to lose the run.
        with suppress(TypeError, ValueError):
            yield key, metric.state_dict()
