"""Finding the evaluator that a script's own handlers run."""

from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint
from ignite.handlers.base_logger import BaseLogger
from ignite.metrics import Metric

from ignite_tb_ext.core import Run
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.listeners import users_entries
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.state.walk import find

NOT_ENTERED = (Metric, BaseLogger, Checkpoint)


def evaluators_in_handlers(trainer: Engine) -> list[Engine]:
    """The other engines that the user's own handlers on a trainer refer to, unless they train."""
    found = find(*users_entries(trainer), kind=Engine, opaque=NOT_ENTERED)
    return [engine for engine in found if engine is not trainer and not networks(engine)]


def adopt_evaluator(handler: Any, trainer: Engine) -> None:
    """Give a handler without an `evaluator` the script's only one, if no handler names one."""
    if handler.evaluator is None and not Run(trainer).evaluators:
        found = evaluators_in_handlers(trainer)
        handler.evaluator = found[0] if len(found) == 1 else None
        attachments(trainer).link(trainer, handler)
