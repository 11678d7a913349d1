"""A run of an engine that its handlers do not see."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ignite.engine import Engine, Events, State
from ignite.metrics import Metric
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ignite_tb_ext._compat.ignite_compat import HandlerEntry, start_over, step_function
from ignite_tb_ext._compat.torch_compat import all_modules, hooks_of
from ignite_tb_ext._torch.modules import modes_of, set_modes
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.core import RunEvents
from ignite_tb_ext.core.attachments import attachments, forget_attachments, install
from ignite_tb_ext.core.links import announce
from ignite_tb_ext.core.listeners import (
    entries_of,
    listener_in,
    owner_of,
    owners_of,
    prepared_modules,
    users_entries,
)
from ignite_tb_ext.engine.isolation.preserve import models_used_by, users_state
from ignite_tb_ext.engine.preemption import heeding_signals
from ignite_tb_ext.state.slots import is_long
from ignite_tb_ext.state.snapshot import Snapshot, is_too_large
from ignite_tb_ext.state.walk import Scope, public_attributes, walk

AROUND_STEP = {*Events, *RunEvents}
SILENT = logging.Logger("ignite_tb_ext.scratch", logging.CRITICAL)  # there may be very many


@contextmanager
def scratch_engine(
    engine: Engine, handlers: Iterable[object], *, whole_step: bool = False
) -> Iterator[None]:
    """Make the engine one that has never run, and has only these `handlers`, for a block.

    It is the same object, since a step function may refer to it. Its own run, which may be under
    way, goes on afterwards. Start the new one with `Engine.run(engine, ...)`: a subclass's `run`
    may take no data.

    With `whole_step`, the handlers of the events that the step function fires stay too. MONAI
    post-processes its output in those.
    """
    kept = {id(handler) for handler in handlers}
    lists: dict[Any, list[HandlerEntry]] = defaultdict(list)
    for event, entries in entries_of(engine).items():
        for entry in entries:
            # A subclass may run on handlers of its own, as Ignite's DeterministicEngine does.
            is_own = owner_of(entry) is engine and entry[0].__name__.startswith("_")
            is_in_step = whole_step and event not in AROUND_STEP
            if is_own or (is_in_step and listener_in(entry) is None) or id(owner_of(entry)) in kept:
                lists[event].append(entry)

    state = copy.copy(engine.state)  # with the attributes that the step function may expect
    copy_containers(state)
    state.max_epochs = state.max_iters = state.epoch_length = None

    before = dict(vars(engine))
    ours = [handler for handler in attachments(engine).handlers if id(handler) in kept]
    try:
        engine.state, engine.logger = state, SILENT
        start_over(engine, lists)
        forget_attachments(engine)
        for handler in ours:
            install(engine).add(handler)
        yield
    finally:
        vars(engine).clear()
        vars(engine).update(before)


def copy_containers(state: State) -> None:
    """Give the state dicts and lists of its own, in place of those that it may share."""
    for name, value in vars(state).items():
        if type(value) in (dict, list):
            setattr(state, name, value.copy())


def dry_evaluation(
    evaluator: Engine, data: Iterable[Any], *, with_metrics: bool = True, is_asked_for: bool = False
) -> dict[str, Any]:
    """The evaluator's Ignite metrics on `data`. Call it inside `preserve_state`.

    No other handler fires outside its step. Its state and its metrics' stay as they are, and so
    does what its step collects, as in a list or in MONAI's `DiceMetric`. If the pass
    `is_asked_for` by the script, that gets what is collected for none of the evaluator's handlers.
    A module that such a handler refers to before a step has the mode that it had in the latest
    evaluation for a trainer. Before there is one, a model in train mode is put in eval mode.
    """
    announce(evaluator, RunEvents.STATE_PRESERVED)
    metrics = owners_of(evaluator, Metric) if with_metrics else []
    prepared, training = set(prepared_modules(evaluator)), attachments(evaluator).in_train_mode
    models = [model for model in models_used_by(evaluator) if model in prepared] if prepared else []
    collected = _collected_in(evaluator, only_shared=is_asked_for)
    with scratch_engine(evaluator, metrics, whole_step=True), ExitStack() as undo:
        undo.enter_context(collected).copy_state(is_strict=False)
        for metric in metrics:  # `reset` makes new accumulators
            undo.callback(vars(metric).update, dict(vars(metric)))
        for model in (model for model in models if training is not None or model.training):
            undo.callback(set_modes, model, modes_of(model))
            set_modes(model, {module: module in (training or ()) for module in model.modules()})
        evaluator.state.metrics = {}
        with heeding_signals(evaluator):
            try:
                return Engine.run(evaluator, data).metrics
            except AttributeError as error:
                if error.obj is not evaluator.state:
                    raise
                raise AttributeError(
                    f"The evaluator's step reads state.{error.name}, which is not set: an extra "
                    "pass, such as an average's, runs without the evaluator's handlers. Set it in "
                    "the step, when state.iteration is 1."
                ) from error


def _collected_in(evaluator: Engine, *, only_shared: bool) -> Snapshot:
    """A snapshot of what the step refers to, or shares with handlers, but models and data."""

    def is_left_out(value: Any) -> bool:
        is_large = issubclass(type(value), nn.Module | Optimizer | DataLoader | Dataset)
        return is_large or id(value) in attached

    attached = set(map(id, owners_of(evaluator, Metric)))
    hooks = (hook for layer in all_modules(models_used_by(evaluator)) for hook in hooks_of(layer))
    called = [step_function(evaluator), *filter(is_users, hooks)]
    shared = [*walk({Scope.STEP: enumerate(called)}, is_left_out, is_long)]
    if only_shared:
        handlers = walk({Scope.STEP: enumerate(users_entries(evaluator))}, is_left_out, is_long)
        reached = {node.identity for node in handlers}
        shared = [node for node in shared if node.identity in reached]
    # All of a meter is state, as all of a model is. A progress bar has a `reset` too.
    objects = (node.value for node in shared if node.kind == "object")
    meters = [x for x in objects if hasattr(type(x), "reset") and not hasattr(type(x), "__iter__")]
    held = [*public_attributes(evaluator).values(), *users_state(evaluator).values()]
    roots = {Scope.MODEL: enumerate(meters), Scope.STEP: enumerate(held)}
    nodes = (*shared, *walk(roots, is_left_out, is_long))
    return Snapshot(node for node in nodes if node.kind != "leaf" or not is_too_large(node.value))
