"""The built-in rules, by topic."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import get_args

from ignite_tb_ext.doctor.live_signals import Occasion
from ignite_tb_ext.doctor.rule import FunctionRule, Rule
from ignite_tb_ext.doctor.rules import (
    curves,
    data,
    gan,
    gradients,
    graph,
    labels,
    learning,
    loss,
    metrics,
    model,
    samples,
    schedule,
    sequences,
    speed,
    step,
    units,
    validation,
)

# In this order, since of several findings on one line of the user's only the first is given.
_CAUSES = loss, step, model, samples, graph, sequences, data, validation, metrics, schedule
_MEMBERS = [
    member
    for topic in (*_CAUSES, labels, learning, curves, gradients, units, speed, gan)
    for member in vars(topic).values()
]
CAUSES = [member for member in _MEMBERS if isinstance(member, FunctionRule)]
SYMPTOMS: list[type[Rule]] = [kind for kind in _MEMBERS if Rule in getattr(kind, "__bases__", ())]
CODES = tuple(dict.fromkeys([*(kind.code for kind in SYMPTOMS), *(rule.code for rule in CAUSES)]))


def checked_rules(own: Iterable[Rule]) -> list[Rule]:
    given: dict[str, Rule] = {}
    for rule in own:
        if not isinstance(rule, Rule) or not isinstance(getattr(rule, "code", None), str):
            raise TypeError(
                f"rules must be instances of Rule that have a code, got {rule!r}. Pass a list "
                "such as [DeadUnitsRule(share=0.9)]."
            )
        if given.setdefault(rule.code, rule) is not rule:
            raise ValueError(f"Two rules have the code {rule.code!r}. Give each its own.")
        if not rule.occasions or not {*rule.occasions} <= {*get_args(Occasion)}:
            raise ValueError(
                f"The occasions of {rule!r} are {rule.occasions!r}. Give it a tuple with one or "
                f"more of {get_args(Occasion)}."
            )
    return list(given.values())


def chosen_rules(own: list[Rule], ignore: Collection[str]) -> list[Rule]:
    """The user's rules, and the built-in ones whose codes those do not take; unless ignored."""
    unwanted = {*ignore, *(rule.code for rule in own)}
    causes = [
        replace(rule, is_silent=rule.code in unwanted)
        for rule in CAUSES
        if rule.code not in unwanted or {*rule.serves} - {*ignore}
    ]
    symptoms = [kind() for kind in SYMPTOMS if kind.code not in unwanted]
    return [*causes, *symptoms, *(rule for rule in own if rule.code not in ignore)]


def checked_codes(name: str, codes: str | Iterable[str], known: Collection[str]) -> list[str]:
    chosen = [codes] if isinstance(codes, str) else list(codes)
    for code in chosen:
        if code not in known:
            raise ValueError(
                f"{name} has {code!r}, which no rule looks for. Choose from {', '.join(known)}."
            )
    return sorted(set(chosen))
