"""All of a trainer's state but its place in the data: finding it, saving it and loading it."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from ignite.engine import Engine
from ignite.handlers import EarlyStopping
from ignite.metrics import Metric
from torch import Tensor

from ignite_tb_ext._compat.ignite_compat import own_state_of
from ignite_tb_ext._compat.torch_compat import note_scheduler
from ignite_tb_ext._distributed.groups import rank, world_size
from ignite_tb_ext._torch.methods import Replaced
from ignite_tb_ext._torch.modules import (
    bare_state_dict,
    compute_device,
    named_modules,
    named_parameters,
)
from ignite_tb_ext._torch.nested import map_tensors
from ignite_tb_ext.control.phases import Phases
from ignite_tb_ext.core import Run
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.evaluators import engines_of, engines_used_by
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.unchanged.adapter import StepEventsAdapter
from ignite_tb_ext.resume.added_handlers import AddedHandlers
from ignite_tb_ext.resume.edits import CYCLE, Script
from ignite_tb_ext.resume.format import keyed, unused_keys
from ignite_tb_ext.resume.found_objects import FoundObjects
from ignite_tb_ext.resume.frozen_base import FrozenBase, require_same_base
from ignite_tb_ext.resume.keep_best import KeepBest
from ignite_tb_ext.resume.model_state import (
    flags_of,
    load_weights,
    require_match,
    set_flags,
)
from ignite_tb_ext.resume.optimizer_layout import Layout, layout_of, rearrange
from ignite_tb_ext.resume.optimizer_state import (
    adapter_state,
    load_adapter,
    load_optimizers,
    load_outside,
    optimizer_state,
    outside_of,
)
from ignite_tb_ext.resume.output import load_output, stored_output
from ignite_tb_ext.resume.saveable import Container, as_saveable
from ignite_tb_ext.resume.search import (
    all_handlers,
    covered_in,
    lists_of_incidents,
    saved_networks,
    state_of,
    unsaved_sums,
)
from ignite_tb_ext.resume.serialization import as_plain, load_into, placed_like
from ignite_tb_ext.state.fingerprints import fingerprint, first_difference
from ignite_tb_ext.state.slots import paths_of
from ignite_tb_ext.state.tracked import TrackedState
from ignite_tb_ext.state.walk import Node, Scope, walk


class RunState:
    """Splits the state in two: what all ranks share, and what is each rank's own."""

    def __init__(
        self, engine: Engine, extra: Mapping[str, Any], prefer: str | None, trainable_only: bool
    ) -> None:
        self._engine, self._given, self._prefer = engine, extra, prefer
        self._extra = {name: as_saveable(value) for name, value in extra.items()}
        models = {network.name: network.model for network in saved_networks(engine)}
        self._bases = {name: FrozenBase(model) for name, model in models.items() if trainable_only}
        self._first_layouts, self._first_weights = self._layouts(), self._weight_names()
        modules = [module for model in models.values() for module in named_modules(model).values()]
        self._tracked = TrackedState(
            self.search, lambda: covered_in(engine) | set(map(id, extra.values())), modules
        )
        self._flags = self._tracked.flags()
        self.added = AddedHandlers(engine)
        self.on_signals: list[Any] = []  # the script's own handlers of signals
        self._found = FoundObjects(self._tracked.nodes)
        self._lost_parts: list[str] = []
        self._first_sums = unsaved_sums(engine).items()
        self._script = Script(engine, self.objects(), wins=prefer != "checkpoint")
        self._max_epochs: int | None = None  # as `run` was given it
        self._fresh_optimizers: list[str] = []  # the networks whose saved ones do not fit
        self._stand_ins = ExitStack()

    def search(self) -> list[Node]:
        return state_of(self._engine, self._given)

    def start_run(self) -> None:
        self._script.note_length()
        self._max_epochs = self._engine.state.max_epochs

    def load_length(self, saved: Mapping[str, Any]) -> None:
        """A handler may have changed `max_epochs`. That stands unless the script's is edited."""
        given, reached = saved["own"].get("max_epochs", (None, None))
        plan, state = Run(self._engine).plan, self._engine.state
        if (
            given
            and reached
            and given == state.max_epochs
            and not (plan.phases or plan.max_updates)
        ):
            state.max_epochs = reached

    def end_start(self, saved: Mapping[str, Any] | None) -> list[str]:
        """What the first run's handlers of `STARTED` have set is part of the script.

        Returns the reasons why that is not the checkpoint's script.
        """
        if Run(self._engine).count == 1:
            self._tracked.begin_anew()
            self.added.begin()
            self._flags = self._tracked.flags()
            if saved is None:
                self._script.note_start()
        return _edited(self._script.compare_start()) if saved and not saved["is_live"] else []

    def note_flags(self) -> None:
        """Note the flags, after each iteration that does not end the run."""
        for path, slot in self._flags.items():
            self._flags[path] = slot.as_it_is_now()

    def objects(self) -> dict[str, Any]:
        """The objects with a `state_dict`, beside the networks and this library's handlers."""
        return self._found.by_key | {f"extra[{k!r}]": v for k, v in self._given.items()}

    def has_stopped_early(self) -> bool:
        stoppers = (value for value in self.objects().values() if isinstance(value, EarlyStopping))
        if any(best.has_stopped for best in Run(self._engine).handlers(KeepBest)):
            return True
        return any(s.counter >= s.patience for s in stoppers if s.trainer is self._engine)

    def holds_graph(self) -> bool:
        """Whether the script keeps a tensor that has an autograd graph."""
        return any(type(node.value) is Tensor and node.value.grad_fn for node in self.search())

    def new_weight(self) -> str | None:
        """The name of one that a network has gained or lost since the run began."""
        return min(self._weight_names() ^ self._first_weights, default=None)

    def gather(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The shared state, and this rank's own. Tensors are not copied."""
        engine = self._engine
        left_out = {name: base.checksums() for name, base in self._bases.items()}
        unreplicated = list(filter(_is_this_ranks_own, saved_networks(engine)))
        layouts = ((k, self._first_layouts.get(k), now) for k, now in self._layouts().items())
        sums = {} if Run(engine).ends_epoch else unsaved_sums(engine)
        own = {
            **self._of_handlers(),
            **self._beside_handlers(),
            "unreplicated": _trained_state(unreplicated, left_out),
            "adapters": {a.name: adapter_state(a) for a in _adapters(engine)},
            "lost_sums": sorted(name for name, _ in sums.items() - self._first_sums),
            "user_keys": {key: getattr(engine.state, key) for key in engine.state_dict_user_keys},
            "last_output": stored_output(engine.state),
            "frozen_base": left_out,
            "script": self._script.described,
            "unchanged": self._script.unchanged(),
            "added": self.added.counts(),
            "max_epochs": (self._max_epochs, engine.state.max_epochs),
            "layouts": {name: (first, now) for name, first, now in layouts if first != now},
        }
        return _trained_state(saved_networks(engine), left_out), {
            k: as_plain(v) for k, v in own.items()
        }

    def copy_of_handlers(self) -> dict[str, Any]:
        """Their part of this rank's state, with that of the metrics, on the CPU."""
        parts = {key: as_plain(part) for key, part in self._of_handlers().items()}
        return map_tensors(parts, lambda tensor: tensor.to("cpu", copy=True))  # type: ignore[no-any-return]

    def require_match(self, saved: dict[str, Any]) -> None:
        """Raise `ValueError` if this is another run's state, before anything is changed."""
        found = {network.name: network.model for network in saved_networks(self._engine)}
        if found.keys() != saved["models"].keys():
            raise ValueError(f"it has the networks {list(saved['models'])}, not {list(found)}")
        for name, model in found.items():
            left_out = saved["own"]["frozen_base"].get(name, {})
            require_match(name, model, saved["models"][name], left_out)
            require_same_base(name, model, {k: c for k, c in left_out.items() if c is not None})

    def load_and_compare(self, saved: Mapping[str, Any], *, skip_script: bool) -> list[str]:
        """Load it. Returns the reasons why the loaded run is not exactly the saved one."""
        own, edits = saved["own"], []
        self._script.forget_edits()
        self.load(saved)
        # Until the next `load`: the handler that has added a group may run again.
        for network in (
            n for n in saved_networks(self._engine) if n.name in own.get("layouts", ())
        ):
            for optimizer in network.optimizers:
                self._stand_ins.enter_context(Replaced(optimizer, "add_param_group"))
        if own["script"] is not None and not skip_script:
            # `OneCycle` itself speaks up if a finished cycle is prolonged.
            earlier = {
                k: v for k, v in own["script"].items() if k != CYCLE or not saved["finished"]
            }
            edits = self._script.compare(earlier)
            self._script.apply()
            self._script.before_start({} if own.get("layouts") else own.get("unchanged", {}))
        edits += [f"the optimizer of {name!r} starts afresh" for name in self._fresh_optimizers]
        return _edited(edits) or list(self._differences(saved))

    def load(self, saved: Mapping[str, Any]) -> None:
        engine, own = self._engine, saved["own"]
        handlers = self._handlers()
        self._found.find(paths_of(self.search()))
        states = {key: own["handlers"][key] for key in handlers if key in own["handlers"]}
        for key in [key for key in states if isinstance(handlers[key], Phases)]:
            handlers[key].load_state_dict(states.pop(key))  # it decides what optimizers there are
        self._fresh_optimizers = []
        self._stand_ins.close()
        for network in saved_networks(engine):
            name, trained = network.name, _trained_part(saved, network.name)
            load_weights(network.model, trained["models"][name])
            set_flags(network.model, own["flags"][name])
            first, reached = own.get("layouts", {}).get(name, (None, None))
            if (
                first
                and first == self._first_layouts.get(name)
                and not Run(engine).handlers(Phases)
            ):
                rearrange(network, reached, trained["optimizers"][name])
            load_outside(network, trained["outside"].get(name, {}))
            if not load_optimizers(network, trained["optimizers"][name], self._prefer == "script"):
                self._fresh_optimizers.append(name)
        for key, state in states.items():
            handlers[key].load_state_dict(state)
        for adapter in _adapters(engine):
            load_adapter(adapter, own["adapters"].get(adapter.name, {}))
        lost = self._found.load(own, self._device(), self._tracked.known)
        self._lost_parts = own.get("lost_sums", []) + lost
        for container in (x for x in self._extra.values() if isinstance(x, Container)):
            container.device = self._device()
        for kind, objects in {"extra": self._extra, "metrics": self._metrics()}.items():
            for key in filter(own[kind].__contains__, objects):
                if saved["world_size"] == world_size() or not isinstance(objects[key], Metric):
                    load_into(objects[key], own[kind][key])
        for member, values in zip(engines_used_by(engine), own["metric_values"], strict=False):
            member.state.metrics.update(values)
        if not saved["is_live"]:  # the script's handlers of the epoch's or the run's end read it
            load_output(engine.state, own.get("last_output"))
        self.load_changes(saved)
        for node in self.search():
            note_scheduler(node.value)
        vars(engine.state).update(placed_like(own["user_keys"], vars(engine.state)))
        self._script.apply()

    def load_changes(self, saved: Mapping[str, Any]) -> list[str]:
        """Part of `load`. Returns the paths of the values for which this script has no place."""
        self._name_optimizers()
        # A `run` that is skipped must leave the counter of the script's loop alone.
        missing = self._tracked.load(
            saved["own"]["changes"], self._device(), variables=not saved["is_ahead"]
        )
        missing += self._lost_parts
        self.note_flags()
        told, lists = lists_of_incidents(self._engine), self._tracked.flags((list, deque))
        return [path for path in missing if path not in lists or id(lists[path].value) not in told]

    def verify(self, saved: Mapping[str, Any]) -> tuple[str | None, int | None]:
        """The first tensor that is not as it was saved, and a fingerprint of DDP's weights."""
        own, replicated = saved["own"], []
        controls: Any = {k: h for k, h in self._handlers().items() if isinstance(h, Control)}
        present = self._beside_handlers() | {k: h.state_dict() for k, h in controls.items()}
        # What has no place is named by `load_changes`.
        placed = {path: x for path, x in own["changes"].items() if path in present["changes"]}
        expected = {"changes": placed, "extra": own["extra"]}
        expected |= {key: own["handlers"].get(key) for key in controls}
        for network in saved_networks(self._engine):
            name, trained = network.name, _trained_part(saved, network.name)
            weights = named_parameters(network.model) | outside_of(network)
            before = {**trained["models"][name], **trained["outside"].get(name, {})}
            present[name] = weights
            expected[name] = {key: before[key] for key in weights if key in before}
            for at, optimizer in enumerate(network.optimizers):
                if not hasattr(optimizer, "consolidate_state_dict"):  # ZeRO has only its share
                    present[f"optimizer of {name}/{at}"] = optimizer.state_dict()
                    expected[f"optimizer of {name}/{at}"] = trained["optimizers"][name][at]
            if network.replicas.count == world_size() > 1 and not network.replicas.sharded:
                replicated.append(named_parameters(network.model))
        return first_difference(expected, present), fingerprint(replicated) if replicated else None

    def _of_handlers(self) -> dict[str, Any]:
        return {
            "handlers": {key: handler.state_dict() for key, handler in self._handlers().items()},
            "metrics": dict(_metric_states(self._metrics())),
            "metric_values": list(map(_metric_values, engines_used_by(self._engine))),
        }

    def _beside_handlers(self) -> dict[str, Any]:
        self._name_optimizers()
        batches = [engine.state.batch for engine in engines_of(self._engine)]
        changes = self._tracked.changes(*batches)
        return {
            "extra": {key: value.state_dict() for key, value in self._extra.items()},
            **self._found.changes(self._tracked.nodes),
            "changes": self._without_stop_flags(changes),
            "flags": {
                network.name: flags_of(network.model) for network in saved_networks(self._engine)
            },
        }

    def _without_stop_flags(self, changes: dict[str, Any]) -> dict[str, Any]:
        """A flag that has asked the run to stop must not stop the restart too."""
        now = self._tracked.flags((bool, str))
        of_signals = {node.identity for node in walk({Scope.HANDLER: enumerate(self.on_signals)})}
        for path, slot in now.items():
            is_news = path in self._flags and self._flags[path].value != slot.value
            if slot.holder.identity in of_signals or (is_news and self._engine.should_terminate):
                changes.pop(path, None)
        return changes

    def _differences(self, saved: Mapping[str, Any]) -> Iterator[str]:
        own = saved["own"]
        for key in sorted(self._extra.keys() ^ own["extra"].keys()):
            yield f"extra[{key!r}] is in only one of the script and the checkpoint"
        for key, handler in self._handlers().items():
            if isinstance(handler, Control) and key not in own["handlers"]:
                yield f"{type(handler).__name__} was not in the saved run"
        for key in unused_keys(self._handlers(), own["handlers"]):
            yield f"the checkpoint holds the state {key!r}, and no handler here takes it"
        for key in self._found.by_key if own["script"] is None else ():
            if key not in own["found"]:
                yield f"the checkpoint lacks the state of {key.partition('/')[0]}"
        for network in saved_networks(self._engine):
            if outside_of(network) and network.name not in saved["outside"]:
                yield f"the checkpoint lacks what is trained beside the model {network.name!r}"

    def _device(self) -> Any:
        return next((compute_device(net.model) for net in saved_networks(self._engine)), None)

    def _layouts(self) -> dict[str, Layout]:
        return {network.name: layout_of(network) for network in saved_networks(self._engine)}

    def _weight_names(self) -> set[str]:
        found = saved_networks(self._engine)
        outside = [] if Run(self._engine).handlers(Phases) else map(outside_of, found)
        return set().union(*(named_parameters(network.model) for network in found), *outside)

    def _name_optimizers(self) -> None:
        """One that the run has made has no name yet, and its scheduler refers to it."""
        for network in saved_networks(self._engine):
            for at, optimizer in enumerate(network.optimizers):
                self._tracked.known.add(f"optimizer of {network.name}/{at}", optimizer)

    def _handlers(self) -> dict[str, Any]:
        """The handlers with state, on the trainer and on its evaluators, under stable keys."""
        return keyed(h for h in all_handlers(self._engine) if hasattr(h, "state_dict"))

    def _metrics(self) -> dict[str, Any]:
        """Ignite's metrics on the trainer, whose running sums must go on after resuming."""
        return keyed(owners_of(self._engine, Metric), named=False)


def _edited(edits: list[str]) -> list[str]:
    return [f"the script has been edited: {'; '.join(edits)}"] if edits else []


def _adapters(engine: Engine) -> list[StepEventsAdapter]:
    return [network for network in saved_networks(engine) if isinstance(network, StepEventsAdapter)]


def _trained_state(found: list[Network], left_out: Mapping[str, Any]) -> dict[str, Any]:
    models = {network.name: as_plain(bare_state_dict(network.model)) for network in found}
    for name, state in models.items():
        for key in left_out.get(name, ()):
            del state[key]
    return {
        "models": models,
        "optimizers": {net.name: list(map(optimizer_state, net.optimizers)) for net in found},
        "outside": {net.name: {k: t.detach() for k, t in outside_of(net).items()} for net in found},
    }


def _trained_part(saved: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    own: Mapping[str, Any] = saved["own"]["unreplicated"]
    return own if name in own["models"] else saved


def _is_this_ranks_own(network: Network) -> bool:
    return rank() > 0 and network.replicas.everyone.size < world_size()


def _metric_values(engine: Engine) -> dict[str, Any]:
    return {k: v for k, v in engine.state.metrics.items() if isinstance(v, int | float | Tensor)}


def _metric_states(metrics: Mapping[str, Metric]) -> Iterator[tuple[str, Any]]:
    for key, metric in metrics.items():
        # One that Ignite cannot save starts its sums again, which is no reason to lose the run.
        with suppress(TypeError, ValueError):
            yield key, own_state_of(metric)
