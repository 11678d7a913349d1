"""Calling the rules, and keeping what they have found and what they lack."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from ignite.engine import Engine

from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._distributed.lockstep import refusing_collectives
from ignite_tb_ext._torch.nested import parts_of
from ignite_tb_ext.core.settings import is_built_in
from ignite_tb_ext.doctor.digest import Digest
from ignite_tb_ext.doctor.live_signals import DryRun, Occasion
from ignite_tb_ext.doctor.memory import Memory
from ignite_tb_ext.doctor.rule import Finding, FunctionRule, Rule
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.doctor.watched_step import CannotRunError
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.state.fields import Stateful, saved, unsaved

_STEPS = ("step", "order", "probe")


class Rulebook(Stateful):
    """One doctor's rules.

    Args:
        rules: In the order of calling.
        signals: Gives the doctor's.
        report: Is told if a rule of the user's raises.

    Attributes:
        found: The findings that are yet to be given.
        training_data: The digest of the early batches. It holds samples, so it is not saved.
        failures: By code, what has kept a rule from running, and will not pass.
        dry_run: Under `preflight`, what it knows of the real run.
    """

    found: list[Finding] = saved([])
    memory: Memory = saved(Memory())
    _obstacles: dict[str, str] = saved({})
    training_data: Digest = unsaved(Digest())
    failures: dict[str, str] = unsaved({})
    dry_run: DryRun | None = None

    def __init__(
        self, rules: list[Rule], signals: Callable[[], Signals], report: Callable[..., None]
    ) -> None:
        self.signals, self._report = signals, report
        self._rules = {
            f"{_name_of(rule)} {rule.code} {occasion}": (rule, occasion)
            for rule in rules
            for occasion in rule.occasions
        }
        self._built_in = {key for key, (rule, _) in self._rules.items() if is_built_in(rule)}
        self.watches = any(occasion != "examination" for _, occasion in self._rules.values())

    @property
    def cannot_run(self) -> dict[str, str]:
        reasons = {}
        for key, (rule, occasion) in self._rules.items():
            if isinstance(rule, FunctionRule) and rule.is_silent:
                continue
            waits = occasion in _STEPS and len(rule.occasions) == 1
            lacking = self._obstacles.get(key, "no step has been watched yet" * waits)
            if why := self.failures.get(rule.code) or rule.obstacle(self.signals()) or lacking:
                reasons[rule.code] = why
        return reasons

    def apply(self, engine: Engine, *occasions: Occasion, **live: Any) -> None:
        """Call the rules of these occasions. `live` has what else the `LiveSignals` are to hold."""
        self.signals().iteration = engine.state.iteration
        # A copy, so that the doctor's own keep no tensor and no graph alive.
        signals = copy.copy(self.signals())
        vars(signals).update(live, engine=engine, memory=self.memory, dry_run=self.dry_run)
        signals.training_data, blamed = self.training_data, set[str]()
        # Even a slice of a sharded tensor is a collective, which the other ranks may not come to.
        is_sharded = any(network.replicas.sharded for network in signals.live_networks)
        with torch.no_grad(), refusing_collectives() if is_sharded else nullcontext():
            for signals.occasion in occasions:
                for key, (rule, occasion) in self._rules.items():
                    if occasion == signals.occasion and (new := self._examined(key, rule, signals)):
                        self.found += (f for f in new if _is_first(f, rule, signals, blamed))
        vars(self.signals()).update(parts_of(signals) or {})

    def _examined(self, key: str, rule: Rule, signals: Signals) -> list[Finding]:
        is_ours = key in self._built_in
        try:
            with nullcontext() if is_ours else preserve_state(*signals.live_networks, lazily=True):
                found = list(rule.examine(signals) or ())
            if not all(isinstance(finding, Finding) for finding in found):
                raise TypeError("examine must yield Finding(code, iteration, where, message)")
            if not is_ours:
                signals.memory.require_plain()
        except CannotRunError as obstacle:
            has_step = is_ours or signals.occasion not in ("examination", "data", "evaluation")
            other = f"no step is watched at {signals.occasion!r}; set occasions = ('step',)"
            self._obstacles[key] = str(obstacle) if has_step else other
            return []
        except Exception as error:
            detail = f"{type(error).__name__}: {error}".partition("\n")[0]
            self.failures[rule.code] = f"it raised {detail.rstrip('. :')}"
            if rank() == 0 and not isinstance(rule, FunctionRule):  # an odd model may defeat those
                self._report(f"The Doctor's rule {rule.code!r} failed", error, key=rule.code)
            return []
        self._obstacles[key] = ""
        now = signals.iteration
        return [replace(f, code=f.code or rule.code, iteration=f.iteration or now) for f in found]


def _name_of(rule: Rule) -> str:
    return rule.function.__name__ if isinstance(rule, FunctionRule) else type(rule).__name__


def _is_first(finding: Finding, rule: Rule, signals: Signals, blamed: set[str]) -> bool:
    """Whether a finding is the first for its place.

    One line of the user's gets one cause, and so does a layer without a line.
    """
    if finding.harmless or not isinstance(rule, FunctionRule):
        return True
    is_layer = finding.where in signals.modules.values() and finding.where not in signals.networks
    place = finding.line or (finding.where if is_layer else "")
    is_first = not place or place not in blamed
    blamed.add(place)
    return is_first
