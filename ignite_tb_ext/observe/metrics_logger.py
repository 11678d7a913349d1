"""Ignite's metrics."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ignite.engine import Engine
from ignite.metrics import RunningAverage
from torch import Tensor

from ignite_tb_ext._checks import checked_tag
from ignite_tb_ext.engine.attachments import attachments, handlers_of
from ignite_tb_ext.engine.evaluator import evaluation_step_number
from ignite_tb_ext.engine.events import SideEvents
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.order import Stage, users_objects
from ignite_tb_ext.observe.loss_logger import LossLogger
from ignite_tb_ext.observe.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks


class MetricsLogger(Observer):
    """Logs the engine's `state.metrics` after each epoch: `train/<metric>` or `valid/<metric>`.

    A vector gives `…/<metric>/<index>`, and a dict `…/<metric>/<key>`. A metric whose tag a
    `LossLogger` already writes goes to `train/metrics/<metric>`.

    Args:
        sink: A sink, or a list of them.
        trainer: On an evaluator, the engine whose iteration is the step. By default it is the
            trainer whose `Validate` runs the evaluator; without one, the count of evaluations.
        tag: The prefix, in place of `train` or `valid`.

    Examples:
        >>> MetricsLogger(sink).attach(evaluator)
        >>> Validate(evaluator, loader).attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> [step for step, _ in sink.scalars["valid/loss"]]
        [4, 8]
    """

    _shareable = True

    def __init__(
        self, sink: Sinks, trainer: Engine | None = None, *, tag: str | None = None
    ) -> None:
        super().__init__(sink)
        if trainer is not None and not isinstance(trainer, Engine):
            raise TypeError(f"trainer must be an Engine, got {trainer!r}. A prefix goes in tag=.")
        self.trainer = trainer
        self.tag = None if tag is None else checked_tag(tag)

    def register(self, engine: Engine) -> None:
        # A run on the side (an averaged model, one batch) hands its metrics over with this event.
        observe = self._contained(self.observe)
        self.listen(engine, SideEvents.SIDE_METRICS_READY, observe, Stage.REPORT)

    def iteration(self, engine: Engine) -> int:
        if self._trains(engine):
            return engine.state.iteration
        return evaluation_step_number(engine, self.trainer)

    def observe(self, engine: Engine) -> None:
        prefix = self.tag or ("train" if self._trains(engine) else "valid")
        taken = self._loss_names(engine) if prefix == "train" else set()
        step, scalars = self.iteration(engine), {}
        for name, metric in engine.state.metrics.items():
            root = f"{prefix}/metrics/{name}" if name in taken else f"{prefix}/{name}"
            for tag, value in _flattened(root, metric):
                if isinstance(value, numbers.Real):
                    scalars[tag] = float(value)
                elif isinstance(value, str):
                    self.sink.text(tag, value, step)
                elif value is not None:
                    shape = getattr(value, "shape", None)
                    what = type(value).__name__ if shape is None else f"of shape {list(shape)}"
                    self._faults.warn(
                        tag,
                        f"MetricsLogger leaves out {tag}, which is {what}: it logs numbers, "
                        "vectors and dicts of them. Reduce it, or log it yourself.",
                    )
        if scalars:
            self.sink._scalars(scalars, step)

    def _trains(self, engine: Engine) -> bool:
        attached = attachments(engine)
        if self.trainer is not None:
            return self.trainer is engine
        if attached.trainer is not None or attached.model is not None:
            return False
        if any(isinstance(each, Network | LossLogger) for each in attached.handlers):
            return True
        # Somebody else's engine: only trainers run for long, or keep running averages.
        return bool(users_objects(engine, RunningAverage)) or (engine.state.max_epochs or 1) > 1

    def _loss_names(self, engine: Engine) -> set[str]:
        return {
            name + suffix
            for logger in handlers_of(engine, LossLogger)
            if set(logger.sink.members) & set(self.sink.members)
            for name in logger._curves
            for suffix in ("", "_smoothed")
        }


def _flattened(tag: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim <= 1:
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{tag}/{key}", item)
    else:
        yield tag, value
