"""How the script differs from the one that saved a checkpoint."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ignite.engine import Engine, Events
from ignite.handlers import EMAHandler
from ignite.handlers.param_scheduler import ParamGroupScheduler
from torch import Tensor, nn

from ignite_tb_ext._torch.modules import named_parameters
from ignite_tb_ext.control.max_updates import MaxUpdates
from ignite_tb_ext.control.one_cycle import OneCycle
from ignite_tb_ext.control.phases import Phases
from ignite_tb_ext.control.schedule import Schedule
from ignite_tb_ext.control.support.rate_control import RATE, TimmScheduler
from ignite_tb_ext.core import Run
from ignite_tb_ext.core.listeners import owners_of, users_entries
from ignite_tb_ext.core.settings import call_of, is_built_in
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.isolation.preserve import users_state
from ignite_tb_ext.resume.format import UNKNOWN_ARGUMENTS, keyed
from ignite_tb_ext.resume.saveable import as_saveable
from ignite_tb_ext.resume.schedulers import (
    SCHEDULED,
    SCHEDULERS,
    SchedulerReplay,
    can_replay,
    has_other_function,
    replay_all,
    schedulers_in,
)
from ignite_tb_ext.resume.search import saved_networks
from ignite_tb_ext.sinks.json_values import plain
from ignite_tb_ext.state.walk import Scope, public_attributes, walk

CYCLE = "the length of OneCycle"
_RATES, _FROZEN = "what sets the learning rate", "frozen"
_AT_START = "a handler of STARTED has the optimizer"
_PARTS = ("_milestones", "_schedulers")  # the settings of torch's schedulers that hold others
_GROUP = ParamGroupScheduler.__name__  # its members are compared, where a checkpoint has them
_NO_SETTINGS = {"params", "param_names", "initial_lr"}  # the last is compared in place of `lr`


class _Setting(NamedTuple):
    """A setting that loading a checkpoint overwrites.

    Attributes:
        read: Gives its present value, in plain types.
        restore: Gives it the script's value again. It is told the earlier script's.
    """

    read: Callable[[], Any]
    restore: Callable[[Any], None]


class Script:
    """What the script has set up, as it was before anything was loaded or trained.

    Args:
        engine: The trainer.
        objects: By key, the schedulers, losses and handlers of Ignite's that are saved.
        wins: Whether an edited setting replaces the checkpoint's.

    Attributes:
        described: By label, for the checkpoint. Where a checkpoint has won, it has that one's
            value.
    """

    def __init__(self, engine: Engine, objects: Mapping[str, Any], *, wins: bool) -> None:
        self._engine, self._wins = engine, wins
        schedulers = keyed((s.scheduler for s in Run(engine).handlers(Schedule)), named=False)
        objects = {**objects, **{f"Schedule/{key}": s for key, s in schedulers.items()}}
        inner = [part for x in objects.values() for part in schedulers_in(x)]
        objects = {key: x for key, x in objects.items() if not any(x is part for part in inner)}
        for key, group in [item for item in objects.items() if _GROUP in item[0]]:
            objects |= {
                f"{key}/{at}": x for at, x in enumerate(getattr(group, "schedulers", ()), 1)
            }
        self._settings = dict(_settings_of(engine, objects))
        self._replays = {
            key.removesuffix("/0"): SchedulerReplay(x)
            for key, x in objects.items()
            if can_replay(x)
        }
        self._own = dict(_fixed_parts(engine, objects))
        self._own |= {label: setting.read() for label, setting in self._settings.items()}
        self.described = dict(self._own)
        self._restores: list[Callable[[], None]] = []
        # The optimizers' settings, after the handlers of `STARTED`.
        self._begun: dict[str, Any] = {}
        self._is_set_at_start, self._was_set_at_start = _is_set_at_start(engine), False

    def note_length(self) -> None:
        """Note the run's length as each run starts, since it is given to `run`."""
        if any(cycle.total_epochs is None for cycle in Run(self._engine).handlers(OneCycle)):
            self._own[CYCLE] = self.described[CYCLE] = Run(self._engine).plan.limit

    def compare(self, earlier: Mapping[str, Any]) -> list[str]:
        """Call it once the checkpoint is loaded. Returns each difference, with its outcome."""
        edits, edited = [], set()
        rates_are_freed = bool(earlier.get(_RATES)) and not self._own.get(_RATES)
        for label in dict.fromkeys([*earlier, *self._own]):
            before, now = earlier.get(label), self._own.get(label)
            if (setting := self._settings.get(label)) is None:
                # What belongs to a thing that was added or removed is not listed too.
                is_part = " of " in label and None in (before, now)
                is_unknown = before == UNKNOWN_ARGUMENTS and now is not None
                if before != now and label != _RATES and not (is_part or is_unknown):
                    edits.append(_fixed_edit(label, before, now))
                continue
            in_force = setting.read()
            if rates_are_freed and label in earlier:  # they would stay where the schedule left them
                before = in_force
            if label not in earlier or now in (before, in_force):
                continue
            if self._wins:
                self._restores.append(partial(setting.restore, None if rates_are_freed else before))
            else:
                self.described[label] = before
            edits.append(self._outcome(label, before, now))
            edited.add(label.partition(" of ")[2])
        known = {label.partition(" of ")[2] for label in earlier}
        new = [key for key in self._replays if key not in known and not _is_member(key)]
        edits += [f"{key.rpartition('/')[2]} starts from its beginning" for key in new]
        for key, replay in self._replays.items() if self._wins else ():
            if key not in (*new, *edited) and has_other_function(replay.scheduler):
                edits.append(f"the function of {key.rpartition('/')[2]} differs (the script won)")
                edited.add(key)
        optimizers = {
            replay.optimizer
            for key, replay in self._replays.items()
            if key in new or (key in edited and self._wins)
        }
        replays = [r for r in self._replays.values() if r.optimizer in optimizers]
        if replays:
            self._restores.append(partial(replay_all, replays, [r.count for r in replays]))
        return edits

    def unchanged(self) -> dict[str, Any]:
        """The optimizers' settings that are still as the handlers of `STARTED` left them."""
        same = {k: value for k, value in self._begun.items() if self._settings[k].read() == value}
        return same | {_AT_START: self._is_set_at_start}

    def before_start(self, unchanged: Mapping[str, Any]) -> None:
        """Show the handlers of `STARTED` the script's values of a checkpoint's `unchanged`."""
        self._begun = {k: value for k, value in unchanged.items() if k in self._settings}
        self._was_set_at_start = bool(unchanged.get(_AT_START))
        for label in self._begun:
            if self._settings[label].read() != self._own[label]:
                self._settings[label].restore(None)

    def note_start(self) -> None:
        """Call this after those handlers, in a run that has no checkpoint."""
        made = self._unscheduled().items()
        self._begun = {label: setting.read() for label, setting in made if label in self._own}

    def compare_start(self) -> list[str]:
        """Returns how what those handlers have set differs from the checkpoint."""
        made, edits = self._unscheduled(), []
        # A handler that is still there may act only in a run that starts afresh.
        is_removed = self._was_set_at_start and not self._is_set_at_start
        for label, before in self._begun.items():
            if label in made and ((now := made[label].read()) != self._own[label] or is_removed):
                if self._wins:
                    self._restores.append(partial(made[label].restore, None))
                if now != before:
                    edits.append(self._outcome(label, before, now))
        return edits

    def forget_edits(self) -> None:
        self._restores = []

    def apply(self) -> None:
        """Put back the settings in which the script has won, after each loading."""
        for restore in self._restores:
            restore()
        self._begun = {label: self._settings[label].read() for label in self._begun}

    def _unscheduled(self) -> dict[str, _Setting]:
        """The optimizers' settings as they are now. A scheduler may step at `STARTED` too."""
        names = {getattr(replay.scheduler, "param_name", "") for replay in self._replays.values()}
        names.update(SCHEDULED if self._own[_RATES] else ())
        settings = () if Run(self._engine).handlers(Phases) else _group_settings(self._engine)
        return {label: x for label, x in settings if label.partition(" of ")[0] not in names}

    def _outcome(self, label: str, before: Any, now: Any) -> str:
        winner = "script" if self._wins else "checkpoint"
        return f"{_setting_edit(label, before, now)} (the {winner} won)"


def _fixed_parts(engine: Engine, objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What a checkpoint cannot change: classes, and the arguments of handlers."""
    controls = [h for h in Run(engine).handlers(Control) if not isinstance(h, MaxUpdates)]
    shown = [(type(h).__name__, repr(h) if is_built_in(h) else call_of(h)) for h in controls]
    losses = (network.task.loss_fn for network in saved_networks(engine))
    objects = {**objects, **keyed([*losses, *owners_of(engine, EMAHandler)], named=False)}
    own = (x for key, x in objects.items() if not (key.startswith("Schedule/") or _is_member(key)))
    others = list(filter(_is_plain_setup, own))
    shown += [(type(x).__name__, _call_of(x)) for x in others]
    for kind in sorted({kind for kind, _ in shown}):
        yield kind, " and ".join(sorted(text for its, text in shown if its == kind))
    for network in saved_networks(engine):
        kinds = (type(optimizer).__name__ for optimizer in network.optimizers)
        yield f"the optimizer of {network.name!r}", " and ".join(kinds)
    setters = [x for x in objects.values() if isinstance(x, SCHEDULERS) and hasattr(x, "optimizer")]
    yield _RATES, len(setters) + sum(control.decides == RATE for control in controls)


def _is_set_at_start(engine: Engine) -> bool:
    """Whether a handler of `STARTED` can reach an optimizer's settings."""
    entries = users_entries(engine, Events.STARTED)
    held = [public_attributes(engine), users_state(engine)] if entries else []
    reached = {id(node.value) for node in walk({Scope.HANDLER: enumerate([entries, held])})}
    return any(id(group) in reached for net in saved_networks(engine) for group in net.groups)


def _is_member(key: str) -> bool:
    return key.startswith(_GROUP) and key.count("/") > 1


def _is_plain_setup(value: Any) -> bool:
    """Whether a value is mere set-up. In a user's object, an argument's name may hold state."""
    return isinstance(value, SCHEDULERS) or type(value).__module__.startswith(
        ("ignite.h", "torch.nn.modules.loss")
    )


def _call_of(value: Any) -> str:
    """A scheduler's arguments are in its state, and are compared there."""
    names = () if isinstance(value, SCHEDULERS) else inspect.signature(type(value)).parameters
    numbers = {k: v for k, v in vars(value).items() if k in names and isinstance(v, int | float)}
    return f"{type(value).__name__}({', '.join(f'{k}={v}' for k, v in numbers.items())})"


def _group_settings(engine: Engine) -> Iterator[tuple[str, _Setting]]:
    for network in saved_networks(engine):
        # By position, since loading replaces an optimizer's groups.
        places = [(o, at) for o in network.optimizers for at in range(len(o.param_groups))]
        for number, (optimizer, at) in enumerate(places):
            where = repr(network.name) + (f", group {number}" if len(places) > 1 else "")
            for key in sorted(optimizer.param_groups[at].keys() - _NO_SETTINGS):
                yield f"{key} of {where}", _group_setting(optimizer, at, key)


def _settings_of(engine: Engine, objects: Mapping[str, Any]) -> Iterator[tuple[str, _Setting]]:
    yield from _group_settings(engine)
    for network in saved_networks(engine):
        yield f"{_FROZEN} of {network.name!r}", _frozen_setting(network.model)
    for key, value in objects.items():
        is_scheduler = isinstance(value, (*SCHEDULERS, TimmScheduler))
        state = as_saveable(value).state_dict() if is_scheduler else {}
        for name in (name for name in state if not name.startswith("_") or name in _PARTS):
            label = f"{name.lstrip('_')} of {key.removesuffix('/0')}"
            yield label, _state_setting(as_saveable(value), name)


def _group_setting(optimizer: Any, at: int, key: str) -> _Setting:
    own = copy.deepcopy({k: v for k, v in optimizer.param_groups[at].items() if k != "params"})
    base = "initial_lr" if key == "lr" and "initial_lr" in own else key

    def restore(before: Any) -> None:
        group = optimizer.param_groups[at]
        now, is_scheduled = group[key], base != key or (key == "lr" and group[key] != before)
        group[base] = copy.deepcopy(own[base])
        if is_scheduled:  # it goes on from where it was, at another height
            group[key] = now * (own[base] / before) if before else copy.deepcopy(own[key])

    return _Setting(lambda: plain(optimizer.param_groups[at].get(base)), restore)


def _frozen_setting(model: nn.Module) -> _Setting:
    def read() -> list[str]:
        return [name for name, p in named_parameters(model).items() if not p.requires_grad]

    def restore(before: list[str] | None) -> None:
        parameters: dict[str, Tensor] = named_parameters(model)
        for name in own ^ set(read() if before is None else before):
            parameters[name].requires_grad_(name not in own)

    own = set(read())
    return _Setting(read, restore)


def _state_setting(scheduler: Any, name: str) -> _Setting:
    own = copy.deepcopy(scheduler.state_dict()[name])
    return _Setting(
        lambda: plain(scheduler.state_dict().get(name)),
        lambda _: scheduler.load_state_dict({**scheduler.state_dict(), name: copy.deepcopy(own)}),
    )


def _fixed_edit(label: str, before: Any, now: Any) -> str:
    if label == CYCLE:
        return f"{label} was {before} and is {now}, so the rate will jump (the script won)"
    before = label if before == UNKNOWN_ARGUMENTS else before
    if before is None or now is None:
        return f"{before or now} was {'added' if before is None else 'removed'} (the script won)"
    return f"{before} has become {now} (the script won)"


def _setting_edit(label: str, before: Any, now: Any) -> str:
    if label.startswith("schedulers of"):
        return f"the {label} have other settings"
    if isinstance(before, dict):
        return f"the {label} has other settings"
    if not label.startswith(_FROZEN):
        before, now = (f"{x:.4g}" if isinstance(x, float) else x for x in (before, now))
        return f"{label} is {before} in the checkpoint and {now} in the script"
    changes = []
    for verb, one, other in (("unfreezes", before, now), ("freezes", now, before)):
        if names := [name for name in one if name not in other]:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            changes.append(f"{verb} {', '.join(names[:3])}{more}")
    return f"the script {' and '.join(changes)}{label.removeprefix(_FROZEN)}"
