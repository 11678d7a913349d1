"""The doctor's checks, in a few steps before training."""

import inspect
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ignite_tb_ext._checks import checked_data, checked_engine, optional_engine, positive_int
from ignite_tb_ext._compat.torch_compat import unshared_loader
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._torch.optimizers import Optimizers
from ignite_tb_ext.analysis.dry_run import dry_run, prepare_step
from ignite_tb_ext.core import Handler, Run, Stage, StepEvents
from ignite_tb_ext.core.listeners import STARTS, owner_of, users_entries
from ignite_tb_ext.doctor.doctor import Doctor
from ignite_tb_ext.doctor.live_signals import DryRun
from ignite_tb_ext.doctor.report import FindingList, show_report
from ignite_tb_ext.doctor.rule import Finding, Rule
from ignite_tb_ext.doctor.rules import CODES, SYMPTOMS
from ignite_tb_ext.doctor.rules.gradients import NoGradientRule, NotInOptimizerRule
from ignite_tb_ext.doctor.watch import EVALUATED
from ignite_tb_ext.engine.evaluators import schedulers_held_by, schedulers_of
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.isolation.scratch import scratch_engine
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.ranks import require_even_evaluation
from ignite_tb_ext.engine.unchanged.adapter import StepEventsAdapter
from ignite_tb_ext.engine.unchanged.discovery import with_networks

_LONGEST_WINDOW = 128  # batches that may go by with no update


def preflight(
    trainer: Engine,
    data: Iterable[Any],
    *,
    model: nn.Module | None = None,
    optimizer: Optimizers | None = None,
    evaluator: Engine | None = None,
    valid_data: Iterable[Any] | None = None,
    steps: int = 6,
    batches: int = 100,
    ignore: str | Iterable[str] = (),
    verbose: bool = True,
) -> list[Finding]:
    """Train for a few steps under the `Doctor`'s checks, undo it all, and return the findings.

    The checks include your own rules in the trainer's `Doctor`, unless their only occasion is
    `"examination"`.

    As in `lr_find`, only the handlers that shape the step take part, with those of yours that refer
    to nothing but a scheduler. Afterwards training goes bit for bit as it would have without
    this, though what the step prints, or writes to a file that it opens, stays. Compiled code is
    run eagerly. With several ranks, call it on all of them.

    Args:
        trainer: Any engine.
        data: The training batches: a loader or a list, not an iterator.
        model: With `optimizer`, the network, in place of those that would be found.
        optimizer: The one that its step function steps.
        evaluator: By default the trainer's main one, if it has one.
        valid_data: What to run it on. By default what `Validate` does.
        steps: How many updates to make.
        batches: How many to draw, with no training, for the checks of the data.
        ignore: Codes not to look for, besides those that the trainer's own `Doctor` ignores.
        verbose: Whether to print the report, or in a notebook to display it.

    Notes:
        - It cannot see what takes an epoch or a trend: `training_in_eval_mode` after a validation,
          a schedule that is not spent within the first epoch, `wrong_sign`, `labels_unrelated`,
          `not_learning` and most symptoms.
        - `preflight` restores what `lr_find` does, the numbers and lists that your step function
          refers to, and a dataset's generators. Call a model with lazy layers once before it.

    Examples:
        >>> ends_in_softmax = torch.nn.Sequential(model, torch.nn.Softmax(dim=1))
        >>> trainer = create_trainer(ends_in_softmax, optimizer, torch.nn.CrossEntropyLoss())
        >>> [finding.code for finding in preflight(trainer, loader, verbose=False)]
        ['activation_before_loss']
    """
    checked_engine("trainer", trainer)
    checked_data("data", data)
    if (model is None) != (optimizer is None):
        raise TypeError("Pass both model= and optimizer=, or neither.")
    if optional_engine("evaluator", evaluator) is None:
        evaluator = Run(trainer).evaluator
    if valid_data is not None and evaluator is None:
        raise ValueError("valid_data needs an engine to run on it. Pass evaluator= too.")
    if valid_data is None and evaluator is not None:
        valid_data = Run(trainer).evaluation_data(evaluator)
    checked_data("valid_data", () if valid_data is None else valid_data)
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    doctors = [doctor for doctor in Run(trainer).handlers(Doctor) if doctor.part_of is None]
    rules = [rule for d in doctors for rule in d.rules if set(rule.occasions) != {"examination"}]
    codes = {*CODES, *(rule.code for rule in rules)}
    ignored += [code for doctor in doctors for code in doctor.ignore if code in codes]

    stepping = _stepping_schedulers(trainer)
    name = "" if evaluator is None else Run(evaluator).name or ""
    known = DryRun(
        data,
        may_set_modes=(
            _may_set_modes(trainer),
            evaluator is not None and _may_set_modes(evaluator),
        ),
        may_step_schedulers=len(schedulers_of(trainer)) > len(schedulers_held_by(*stepping)),
        evaluates_training_data=valid_data is data or "train" in name,
    )
    counts = positive_int("steps", steps), positive_int("batches", batches)
    flight = Preflight(known, evaluator, valid_data, *counts, rules, ignored)
    with ExitStack() as stack:
        is_named = any(not network.is_found for network in networks(trainer))
        if model is not None and optimizer is not None and not is_named:
            (adapter := StepEventsAdapter(model, optimizer)).attach(trainer)
            stack.callback(adapter.detach, trainer)
        stack.enter_context(with_networks(trainer))
        prepare_step(trainer, "preflight")
        require_networks(trainer, "preflight")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        dry_run(trainer, data, flight, (), also=stepping)
    findings = FindingList(flight.findings)
    if verbose and rank() == 0:
        show_report("Preflight", flight.report())
        findings.note_shown()
    return findings


class Preflight(Doctor):
    """A doctor that watches every step, then the evaluator, and ends the run."""

    def __init__(
        self,
        known: DryRun,
        evaluator: Engine | None,
        valid_data: Iterable[Any] | None,
        steps: int,
        batches: int,
        own_rules: list[Rule],
        ignore: list[str],
    ) -> None:
        rules = [NoGradientRule(updates=steps), NotInOptimizerRule(iterations=1)]
        quick = {"non_finite", *(rule.code for rule in rules)}
        trends = {"not_learning", "not_generalising", "wrong_sign", "wrong_labels"}
        slow = {kind.code for kind in SYMPTOMS} - quick | trends
        rules += [rule for rule in own_rules if rule.code not in quick]
        super().__init__(every=1, rules=rules, ignore=[*ignore, *slow])
        self._inspector.dry_run = self._known = known
        self._validation = evaluator, valid_data
        self._steps, self._batches = steps, batches

    def register(self, engine: Engine) -> None:
        super().register(engine)
        self.listen(engine, Events.STARTED, self._draw_batches, Stage.REPORT)
        self.listen(engine, Events.ITERATION_STARTED, self._probe_last_step, Stage.MEASURE)
        self.listen(engine, Events.ITERATION_COMPLETED, self._end_if_done, Stage.REPORT)

    def _add_listener(self, engine: Engine, event: Any, listener: Any) -> None:
        """What the user's loader or evaluator raises is theirs to see."""
        is_users = listener.callback in (self._draw_batches, self._end_if_done)
        (Handler if is_users else Doctor)._add_listener(self, engine, event, listener)  # noqa: SLF001

    def _draw_batches(self, engine: Engine) -> None:
        for batch in islice(unshared_loader(self._known.data), self._batches):
            self._inspector.digest([batch])

    def _probe_last_step(self, engine: Engine) -> None:
        """Probe the last step. By then, layers that begin as zeros have moved."""
        if engine.state.iteration == self._steps:
            self._inspector.probe_this_step()

    def _end_if_done(self, engine: Engine) -> None:
        updates = max(network.attempted_updates for network in networks(engine))
        never_updates = any(finding.code == "gradients_lost" for finding in self.findings)
        last = self._steps if never_updates else max(_LONGEST_WINDOW, self._steps)
        if updates < self._steps and engine.state.iteration < last:
            return
        evaluator, data = self._validation
        if evaluator is not None and data is not None:
            require_even_evaluation(self, evaluator, data)
            with (
                preserve_state(engine, evaluator, data, evaluation=True),
                scratch_engine(evaluator, (), whole_step=True),
            ):
                self._inspector.watch_evaluation(engine, evaluator)
                Engine.run(evaluator, list(islice(unshared_loader(data), EVALUATED)))
                self._inspector.judge_evaluation(engine, evaluator)
        engine.terminate()

    def _warn(self, cause: Any, message: str) -> None:
        """The findings are returned."""


def _users_handlers(engine: Engine, *events: Any) -> list[Any]:
    owners = map(owner_of, users_entries(engine, *events))
    return [owner for owner in owners if not isinstance(owner, Metric)]


def _may_set_modes(engine: Engine) -> bool:
    functions = _users_handlers(engine, *STARTS)
    return any(not str(getattr(f, "__module__", "")).startswith("ignite") for f in functions)


def _stepping_schedulers(trainer: Engine) -> list[Any]:
    """The user's handlers of each iteration that refer to schedulers, and to nothing else."""
    events = Events.ITERATION_STARTED, Events.ITERATION_COMPLETED, StepEvents.UPDATE_COMPLETED
    found = []
    for handler in filter(inspect.isfunction, _users_handlers(trainer, *events)):
        names = inspect.getclosurevars(handler)
        held = [*names.nonlocals.values(), *names.globals.values(), *names.builtins.values()]
        if held and all(isinstance(value, LRScheduler | ReduceLROnPlateau) for value in held):
            found.append(handler)
    return found
