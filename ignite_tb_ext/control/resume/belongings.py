"""What a run holds beside its networks and this library's handlers."""

import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint, EarlyStopping, EMAHandler
from ignite.handlers.base_logger import BaseLogger
from ignite.handlers.param_scheduler import BaseParamScheduler
from ignite.metrics import Metric
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ignite_tb_ext._torch.ignite_compat import step_function
from ignite_tb_ext._torch.loaders import generators_of
from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext._torch.references import GENERATORS, held_by, reached_from
from ignite_tb_ext.control.phases import Phases
from ignite_tb_ext.control.resume.fingerprints import fingerprint
from ignite_tb_ext.control.resume.format import keyed
from ignite_tb_ext.control.resume.saveable import ChangingModule, Saveable, as_saveable
from ignite_tb_ext.control.resume.serialization import require_saveable
from ignite_tb_ext.control.schedule import Schedule
from ignite_tb_ext.core import Handler, Run
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.listeners import Listener, entries_of, listener_in, owners_of
from ignite_tb_ext.core.order import USERS, rank_of
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.task import ORIGINALS
from ignite_tb_ext.sinks.outlet import Outlet

SCHEDULERS = (LRScheduler, BaseParamScheduler)
_NOT_ENTERED = (Handler, Listener, Outlet, Metric, BaseLogger, Checkpoint)
_DRAWS: tuple[Any, ...] = (np.random.rand, random.random)
_GLOBAL_GENERATORS = (torch.default_generator, *(draw.__self__ for draw in _DRAWS))


class Belongings:
    """Finds what the step function and the handlers hold, saves some of it, and watches the rest.

    Attributes:
        objects: By key, what plainly belongs to the run: schedulers, `EarlyStopping`, `EMAHandler`,
            loss modules, and other modules that the optimizers train.
        saved: The same, each with a `state_dict`.
    """

    def __init__(self, engine: Engine, extra: Mapping[str, Any]) -> None:
        self._engine, self._extra = engine, extra
        self.objects: dict[str, Any] = {}
        self.saved: dict[str, Saveable] = {}
        self._wrapped: dict[int, tuple[Any, Any]] = {}
        self._first: dict[int, tuple[Any, int]] = {}  # the fingerprint of each that is watched

    def find(self) -> None:
        """As a run starts, before anything is loaded."""
        held, elsewhere = self._held(), self._saved_elsewhere()
        attached = [(e, o) for e in engines_used_by(self._engine) for o in owners_of(e)]
        engines = {id(owner): engine for engine, owner in attached}
        losses = [network.task.loss_fn for network in networks(self._engine)]
        candidates = {id(x): x for x in (*losses, *(owner for _, owner in attached), *held)}
        found = [
            x for x in candidates.values() if id(x) not in elsewhere and self._belongs(x, losses)
        ]
        inner = {id(part) for x in found if isinstance(x, SCHEDULERS) for part in _parts_of(x)}
        for value in (x for x in found if id(x) not in self._wrapped and id(x) not in inner):
            with suppress(TypeError):  # then it is watched, and named if it changes
                self._wrapped[id(value)] = value, _wrap(value, engines.get(id(value)))
        self.objects = keyed((x for x in found if id(x) in self._wrapped), named=False)
        self.saved = {key: self._wrapped[id(value)][1] for key, value in self.objects.items()}

    def changed_and_unsaved(self) -> list[str]:
        """Compares each with how it was when this first saw it."""
        saved = [*self.objects.values(), *self._extra.values()]
        covered = self._saved_elsewhere() | {id(x) for one in saved for x in (one, *_parts_of(one))}
        models = [network.model for network in networks(self._engine)]
        modules = [x for one in saved for x in (one, *_parts_of(one)) if isinstance(x, nn.Module)]
        tensors = chain(*(chain(m.parameters(), m.buffers()) for m in (*models, *modules)))
        ignored = {*map(id, tensors), *map(id, _trained(self._engine))}
        names = []
        for value in (x for x in self._held() if id(x) not in covered):
            with suppress(Exception):  # a `state_dict` of any other kind may need arguments
                now = fingerprint(_state_of(value), ignored)
                if self._first.setdefault(id(value), (value, now))[1] != now:
                    names.append(type(value).__name__)
        return names

    def _belongs(self, value: Any, losses: list[Any]) -> bool:
        found = networks(self._engine)
        if isinstance(value, nn.Module):
            own = set(value.parameters())
            in_models = {p for network in found for p in network.model.parameters()}
            is_trained = own.isdisjoint(in_models) and not own.isdisjoint(_trained(self._engine))
            return is_trained or any(value is loss for loss in losses)
        if isinstance(value, LRScheduler):
            return value.optimizer in _optimizers(self._engine)
        if isinstance(value, EarlyStopping):
            return value.trainer is self._engine
        return isinstance(value, BaseParamScheduler | EMAHandler)

    def _held(self) -> list[Any]:
        roots: list[Any] = [network.task for network in networks(self._engine)]
        for engine in engines_used_by(self._engine):
            roots += [step_function(engine), *_users_entries(engine)]
            roots += [x for x in vars(engine.state).values() if isinstance(x, nn.Module)]
            for handler in Run(engine).handlers(Handler):
                if rank_of(handler) != USERS:
                    roots += filter(callable, handler.get_arguments().values())
                elif not hasattr(handler, "state_dict"):
                    roots += vars(handler).values()
        found = held_by(*roots, opaque=_NOT_ENTERED)
        # The handlers save the parts and the averaged models that are this library's.
        found = [x for x in found if not type(x).__module__.startswith("ignite_tb_ext.")]
        return [x for x in found if not (isinstance(x, nn.Module) and x in ORIGINALS)]

    def _saved_elsewhere(self) -> set[int]:
        """The ids of what the user's `extra` or another part of the checkpoint has."""
        engine, run = self._engine, Run(self._engine)
        schedulers = [schedule.scheduler for schedule in run.handlers(Schedule)]
        owners = [*self._extra.values(), *schedulers]
        owners += [
            h for h in run.handlers(Handler) if rank_of(h) == USERS and hasattr(h, "state_dict")
        ]
        found = [
            *(x for owner in (*owners, *_optimizers(engine)) for x in (owner, *_parts_of(owner))),
            *(getattr(network, "scaler", None) for network in networks(engine)),
            *generators_of(engine.state.dataloader),
            *_GLOBAL_GENERATORS,
        ]
        return set(map(id, found))


def engines_of(trainer: Engine) -> list[Engine]:
    """The trainer and all that evaluate for it, in the order that a checkpoint's lists have."""
    return [trainer, *attachments(trainer).evaluators(trainer, with_followers=True)]


def engines_used_by(trainer: Engine) -> list[Engine]:
    """Those, and the evaluators that the user's own handlers on the trainer refer to."""
    reached = reached_from(_users_entries(trainer), _NOT_ENTERED)
    others = (x for x in reached if issubclass(type(x), Engine) and not networks(x))
    return list(dict.fromkeys([*engines_of(trainer), *others]))


def checkpoints_of(trainer: Engine, extra: Mapping[str, Any]) -> list[Checkpoint]:
    """Ignite's, if they go by a score or are in `extra`. A handler may call one itself."""
    entries = [entry for engine in engines_used_by(trainer) for entry in _users_entries(engine)]
    reached = reached_from(entries, (Handler, Listener, Outlet, Metric, BaseLogger))
    scoring = (x for x in reached if issubclass(type(x), Checkpoint) and x.score_function)
    return list(
        dict.fromkeys([*scoring, *(x for x in extra.values() if isinstance(x, Checkpoint))])
    )


def _users_entries(engine: Engine) -> list[Any]:
    entries = chain.from_iterable(entries_of(engine).values())
    return [entry for entry in entries if listener_in(entry) is None]


def _wrap(value: Any, engine: Engine | None) -> Saveable:
    if isinstance(value, nn.Module):
        return ChangingModule(value)
    require_saveable("", saveable := as_saveable(value, engine))
    return saveable  # type: ignore[no-any-return]


def _state_of(value: Any) -> Any:
    if isinstance(value, nn.Module):
        return value.state_dict(keep_vars=True)
    return (as_saveable(value) if isinstance(value, GENERATORS) else value).state_dict()


def _parts_of(owner: Any) -> Iterator[Any]:
    """What an object's own `state_dict` is taken to cover. A scheduler's has no optimizer."""
    is_scheduler = isinstance(owner, SCHEDULERS)
    attributes = dict(getattr(owner, "__dict__", {}))
    for _, part in leaves(attributes, lambda x: isinstance(x, list | dict) and len(x) > 100):
        if is_scheduler and isinstance(part, SCHEDULERS):
            yield from (part, *_parts_of(part))
        elif not (is_scheduler and isinstance(part, Optimizer)):
            yield part


def _optimizers(engine: Engine) -> list[Any]:
    in_phases = (o for phases in Run(engine).handlers(Phases) for o in phases.all_optimizers())
    return [*(o for network in networks(engine) for o in network.optimizers), *in_phases]


def _trained(engine: Engine) -> list[Any]:
    return [tensor for network in networks(engine) for tensor in network.parameters.values()]
