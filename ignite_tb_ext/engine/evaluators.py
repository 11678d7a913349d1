"""Finding the evaluators that work for a trainer, also those that only its own handlers run."""

from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint
from ignite.handlers.base_logger import BaseLogger
from ignite.metrics import Metric
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext.core import Handler, Run
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.listeners import users_entries
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.state.walk import find

NOT_ENTERED = (Metric, BaseLogger, Checkpoint)


def evaluators_in_handlers(trainer: Engine) -> list[Engine]:
    """The other engines that the user's own handlers on a trainer refer to, unless they train."""
    found = find(*users_entries(trainer), kind=Engine, opaque=NOT_ENTERED)
    return [engine for engine in found if engine is not trainer and not networks(engine)]


def engines_of(trainer: Engine) -> list[Engine]:
    """The trainer and all that evaluate for it, in the order that a checkpoint's lists have."""
    return [trainer, *attachments(trainer).evaluators(trainer, with_followers=True)]


def engines_used_by(trainer: Engine) -> list[Engine]:
    """The trainer's engines, and the evaluators that the user's own handlers on it refer to."""
    return list(dict.fromkeys([*engines_of(trainer), *evaluators_in_handlers(trainer)]))


def script_of(trainer: Engine) -> list[Any]:
    """The user's code that a run calls: the step function, and the handlers on all its engines."""
    handlers = (entry for engine in engines_used_by(trainer) for entry in users_entries(engine))
    return [step_function(trainer), *handlers]


def steppers_of(trainer: Engine) -> list[Any]:
    """What may step a scheduler: the script, and the handlers that have one."""
    ours = [getattr(handler, "scheduler", None) for handler in Run(trainer).handlers(Handler)]
    return [*script_of(trainer), *ours]


def schedulers_of(trainer: Engine) -> list[Any]:
    """The schedulers that the step function and the handlers refer to, an evaluator's included."""
    return schedulers_held_by(*steppers_of(trainer))


def schedulers_held_by(*roots: Any) -> list[Any]:
    return find(*roots, kind=LRScheduler, opaque=(Handler, Metric, Optimizer, nn.Module))


def adopt_evaluator(handler: Any, trainer: Engine) -> None:
    """Give a handler without an `evaluator` the script's only one, if no handler names one."""
    if handler.evaluator is None and not Run(trainer).evaluators:
        found = evaluators_in_handlers(trainer)
        handler.evaluator = found[0] if len(found) == 1 else None
        attachments(trainer).link(trainer, handler)


def validating_evaluator(handler: Any, trainer: Engine) -> Engine | None:
    """The handler's evaluator, if the trainer's latest evaluation event is about its validation."""
    run = Run(trainer)
    evaluator = run.latest_evaluator
    if evaluator is None or evaluator is not (handler.evaluator or run.evaluator):
        return None
    return evaluator if Run(evaluator).is_validation else None
