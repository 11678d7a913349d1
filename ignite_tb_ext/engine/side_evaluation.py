"""An evaluator's step and metrics, without the rest of its handlers."""

import logging
import weakref
from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.attachments import attachments
from ignite_tb_ext.engine.events import SideEvents
from ignite_tb_ext.engine.handler import Handler

_SILENT = logging.Logger("ignite_tb_ext.side", logging.CRITICAL)  # side runs may be very many


class Evaluating(Handler):
    """A handler on a trainer that runs an evaluator. Reporters find the metrics through it."""

    evaluator: Engine | None

    def _own_data(self, trainer: Engine) -> Iterable[Any] | None:
        """What the evaluator's ordinary evaluations run on at present, if they are this one's."""
        return None


def evaluate_aside(
    evaluator: Engine, data: Iterable[Any], *, with_metrics: bool = True
) -> dict[str, Any]:
    """The evaluator's Ignite metrics on `data`. Call it inside `side_run`.

    No other handler of the evaluator's fires, and its state and its metrics' stay as they are.
    """
    attachments(evaluator)
    _compat.fire(evaluator, SideEvents.SIDE_RUN_STARTED)
    twin = _compat.bare_twin(evaluator)
    twin.logger = _SILENT
    kept: dict[int, tuple[Metric, dict[str, Any]]] = {}
    for event, entries in _compat.handler_lists(evaluator).items() if with_metrics else ():
        for function, args, kwargs in entries:
            owner = getattr(function, "__self__", None)
            if owner is None:  # behind an event filter, or a plain function
                owner = getattr(getattr(function, "__wrapped__", None), "__self__", None)
            if isinstance(owner, Metric):
                kept[id(owner)] = owner, dict(vars(owner))  # `reset` makes new accumulators
                args = tuple(weakref.ref(twin) if isinstance(a, weakref.ref) else a for a in args)
                _compat.handler_lists(twin)[event].append((function, args, kwargs))
    try:
        return Engine.run(twin, data).metrics
    finally:
        for metric, attributes in kept.values():
            vars(metric).update(attributes)


def report_aside(evaluator: Engine, trainer: Engine, metrics: dict[str, Any]) -> None:
    """Have the evaluator's `MetricsLogger`s log these, at the trainer's iteration."""
    attached = attachments(evaluator)
    before = evaluator.state.metrics, attached.trainer
    evaluator.state.metrics, attached.trainer = metrics, trainer
    try:
        _compat.fire(evaluator, SideEvents.SIDE_METRICS_READY)
    finally:
        evaluator.state.metrics, attached.trainer = before
