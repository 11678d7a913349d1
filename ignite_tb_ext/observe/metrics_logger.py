"""Ignite's metrics."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from ignite.engine import Engine, Events
from torch import Tensor

from ignite_tb_ext._checks import checked_tag
from ignite_tb_ext._torch.nested import Keys, leaves, map_leaves
from ignite_tb_ext.core import Run, RunEvents, Stage
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.observe.loss_logger import LossLogger
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks


@dataclass
class _Evaluation:
    """An evaluator's latest run, whose metrics the script may still add to.

    Attributes:
        seen: The metrics at the last look.
        late: The names that the script sets afterwards. Until then they have the last one's value.
        owed: Those that are yet to be logged.
        logged: The names that have been. None until the evaluation has its results.
    """

    seen: dict[str, Any]
    late: set[str]
    owed: dict[str, Any] = field(default_factory=dict)
    logged: set[str] | None = None
    prefix: str = ""
    step: int = 0


class MetricsLogger(Observer):
    """Logs the engine's `state.metrics` after each epoch: `train/<metric>` or `valid/<metric>`.

    A vector gives `…/<metric>/<index>`, and a dict `…/<metric>/<key>`. A metric whose tag a
    `LossLogger` already writes goes to `train/metrics/<metric>`. What your handlers add to an
    evaluator's metrics afterwards is logged at the same step.

    If the script runs an evaluator on several data sets, each has its own prefix: `train_eval` for
    the training data, and `valid`, `valid2` and so on in the order in which they first come.

    Args:
        sink: A sink, or a list of them.
        trainer: On an evaluator, the engine whose iteration is the step. By default it is the
            trainer whose handlers were given the evaluator; without one, the count of evaluations.
        tag: The prefix, in place of `train`, `valid` or the `name` that `Validate` was given.

    Notes:
        - An evaluator logs under `train_eval/` for the trainer's data set, a `Subset` of it, or one
          that lists the same samples. To name a data set yourself, use `evaluate`.
        - `MetricsLogger` logs under `train/` on an engine that has step events, a `LossLogger` or a
          `RunningAverage`, or in whose run an optimizer steps, unless that is a single epoch inside
          another engine's run. Any other engine logs under `valid/`, except one that runs for
          several epochs and has no model in eval mode: that is taken for a trainer, with a warning.
          `MetricsLogger(sink, trainer)` says which it is, and `tag="test"` chooses the prefix.

    Examples:
        >>> MetricsLogger(sink).attach(evaluator)
        >>> Validate(evaluator, loader).attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> [step for step, _ in sink.scalars["valid/loss"]]
        [4, 8]
    """

    shareable = True

    def __init__(
        self, sink: Sinks, trainer: Engine | None = None, *, tag: str | None = None
    ) -> None:
        super().__init__(sink)
        if trainer is not None and not isinstance(trainer, Engine):
            raise TypeError(f"trainer must be an Engine, got {trainer!r}. A prefix goes in tag=.")
        self.trainer = trainer
        self.tag = None if tag is None else checked_tag(tag)
        self._latest: WeakKeyDictionary[Engine, _Evaluation] = WeakKeyDictionary()

    def register(self, engine: Engine) -> None:
        # A dry run, of an averaged model or on one batch, hands its metrics over with this event.
        self.listen(engine, RunEvents.METRICS_REPORTED, self.observe, Stage.REPORT)

    def schedule_observe(self, engine: Engine, event: Any) -> None:
        super().schedule_observe(engine, event)
        if event is None:
            self.listen(engine, Events.EPOCH_STARTED, self._begin, Stage.PREPARE)
            self.listen(
                engine, Events.COMPLETED | RunEvents.RETURNING, self._log_owed, Stage.REPORT
            )

    def iteration(self, engine: Engine) -> int:
        run = Run(engine, self.trainer)
        return (
            Run(engine, engine).iteration if self._prefix(run) == "train" else run.evaluation_step
        )

    def observe(self, engine: Engine) -> None:
        run = Run(engine, self.trainer)
        is_reported = engine.last_event_name == RunEvents.METRICS_REPORTED
        prefix = (
            self.tag or (None if is_reported else run.data_name) or run.name or self._prefix(run)
        )
        metrics, latest = engine.state.metrics, self._latest.get(engine)
        if is_reported or latest is None or run.is_trainer:
            self.log(engine, metrics, prefix)
            return
        stale = {name for name in latest.late if metrics.get(name) is latest.seen.get(name)}
        latest.owed = {name: value for name, value in metrics.items() if name not in stale}
        latest.seen, latest.logged = dict(metrics), set()
        latest.prefix, latest.step = prefix, self.iteration(engine)

    def log(
        self, engine: Engine, metrics: Mapping[str, Any], prefix: str, step: int | None = None
    ) -> None:
        """Log these metrics of the engine's as `<prefix>/<metric>`; by default at its step."""
        taken = self._loss_names(engine) if prefix == "train" else set()
        step, scalars = self.iteration(engine) if step is None else step, {}
        for name, metric in metrics.items():
            root = f"{prefix}/metrics/{name}" if name in taken else f"{prefix}/{name}"
            for tag, value in _flattened(root, metric):
                if isinstance(value, numbers.Real):
                    scalars[tag] = float(value)
                elif isinstance(value, str):
                    self.sink.text(tag, value, step)
                elif value is not None:
                    shape = getattr(value, "shape", None)
                    what = type(value).__name__ if shape is None else f"of shape {list(shape)}"
                    self.warn_once(
                        tag,
                        f"MetricsLogger leaves out {tag}, which is {what}: it logs numbers, "
                        "vectors and dicts of them. Reduce it, or log it yourself.",
                    )
        if scalars:
            self.sink.scalars(scalars, step)

    def _begin(self, engine: Engine) -> None:
        self._log_owed(engine, is_over=True)
        metrics, earlier = dict(engine.state.metrics), self._latest.get(engine)
        restored = metrics if Run(engine, self.trainer).is_mid_training else ()
        late = self._scripts(engine, restored) if earlier is None else earlier.late
        self._latest[engine] = _Evaluation(metrics, late)

    def _log_owed(self, engine: Engine, *, is_over: bool = False) -> None:
        if (latest := self._latest.get(engine)) is None or latest.logged is None:
            return
        metrics, trainer = dict(engine.state.metrics), Run(engine, self.trainer).trainer
        is_over |= trainer is not None and attachments(trainer).returning
        changed = {k: v for k, v in metrics.items() if is_over or v is not latest.seen.get(k)}
        added = self._scripts(engine, changed.keys() - latest.logged)
        latest.late |= added if is_over else set()
        owed = latest.owed | {k: v for k, v in changed.items() if k in added or k in latest.owed}
        latest.seen, latest.owed = metrics, {}
        latest.logged |= owed.keys()
        self.log(engine, owed, latest.prefix, latest.step)

    def _scripts(self, engine: Engine, names: Iterable[str]) -> set[str]:
        """The names that are neither those of Ignite's metrics, nor of an average's."""
        trainer = Run(engine, self.trainer).trainer
        averages = () if trainer is None else Run(trainer).metric_prefixes
        own = {name for name in names if not str(name).startswith(averages)}
        return own and own - Run(engine).named_metrics().keys()

    def _prefix(self, run: Run) -> str:
        return "train" if run.is_trainer else "valid"

    def _loss_names(self, engine: Engine) -> set[str]:
        return {
            name + suffix
            for logger in Run(engine).handlers(LossLogger)
            if set(logger.sink.members) & set(self.sink.members)
            for name in logger.losses
            for suffix in ("", "_smoothed")
        }


def _flattened(tag: str, metric: Any) -> Iterator[tuple[str, Any]]:
    def listed(leaf: Any, _: Keys) -> Any:
        is_vector = isinstance(leaf, Tensor | np.ndarray | np.generic) and leaf.ndim <= 1
        return leaf.tolist() if is_vector else leaf

    for keys, value in leaves(map_leaves(metric, listed, plain=True)):
        yield "/".join([tag, *map(str, keys)]), value
