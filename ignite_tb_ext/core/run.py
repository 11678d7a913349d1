"""What an engine is, and which other engines it works with."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

from ignite.engine import Engine
from ignite.metrics import Loss, RunningAverage
from torch import nn

from ignite_tb_ext._compat.ignite_compat import is_running, step_function
from ignite_tb_ext.core.attachments import attachments, handlers_of
from ignite_tb_ext.core.events import RunEvents
from ignite_tb_ext.core.links import announce, named_engine
from ignite_tb_ext.core.listeners import owner_of, owners_of, users_entries
from ignite_tb_ext.core.order import rank_of
from ignite_tb_ext.core.plan import Plan
from ignite_tb_ext.state.walk import find

Kind = TypeVar("Kind")


class Run:
    """Answers a handler's questions about its engine. Make one whenever you need it.

    Engines know each other through their handlers. One on a trainer that keeps an engine in
    `self.evaluator` makes that an evaluator of the trainer's. One on an evaluator that keeps an
    engine in `self.trainer` belongs to that trainer, and rests while another runs the evaluator.

    Args:
        engine: A trainer or an evaluator.
        trainer: The engine's trainer, if the user has named it.

    Notes:
        - An evaluator belongs to each trainer that has a handler which was given it, such as
          `Validate` or `Monitor(evaluator=...)`. You may then run it yourself too, and it logs at
          the trainer's iteration.
        - If it serves several trainers, it logs at the iteration of the one that is running it, or
          that last did or was last given it. A logger that belongs to one trainer, through that
          trainer's `Monitor` or `trainer=`, logs only that trainer's evaluations. Any other handler
          on the evaluator acts on all of them.

    Examples:
        >>> Validate(evaluator, loader).attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> list(Run(trainer).evaluators), Run(evaluator).is_trainer, Run(evaluator).iteration
        (['valid'], False, 8)
    """

    def __init__(self, engine: Engine, trainer: Engine | None = None) -> None:
        self.engine = engine
        self._named_trainer = trainer

    def handlers(self, kind: type[Kind]) -> tuple[Kind, ...]:
        """The engine's `Handler`s of this class, in the order of attaching."""
        return handlers_of(self.engine, kind)

    @property
    def is_trainer(self) -> bool:
        """Whether the engine trains. If that has to be assumed, there is one warning."""
        engine, attached = self.engine, attachments(self.engine)
        if self._named_trainer is not None:
            return self._named_trainer is engine
        if attached.task is not None or self.trainer is not None:
            return False
        if any(handler.implies_trainer for handler in attached.handlers):
            return True
        if owners_of(engine, RunningAverage):
            return True
        if (engine.state.max_epochs or 1) == 1:  # an evaluator may train a probe of its own
            return attached.has_updated and not attached.is_nested
        if attached.has_updated:
            return True
        models = [m for m in find(step_function(engine), kind=nn.Module) if list(m.parameters())]
        if models and not any(model.training for model in models):
            return False
        attached.warnings.warn(
            "role",
            "This engine is taken for a trainer, since it runs for several epochs, although no "
            "optimizer was seen to step. To say what it is, pass MetricsLogger(sink, trainer): "
            "the engine itself, or the one that it evaluates for.",
        )
        return True

    @property
    def trainer(self) -> Engine | None:
        """The trainer that is running this evaluator, or that last did. Else None."""
        trainer = self._named_trainer or attachments(self.engine).trainer(self.engine)
        return None if trainer is self.engine else trainer

    @property
    def evaluators(self) -> dict[str, Engine]:
        """A trainer's, by `Validate`'s `name`, or else as `valid`, `valid2` and so on.

        Those of `Validate` come first.
        """
        naming = [h for h in attachments(self.engine).handlers if named_engine(h, "evaluator")]
        handlers = [*self._runners(), *sorted(naming, key=rank_of)]
        named = dict.fromkeys(named_engine(handler, "evaluator") for handler in handlers)
        ordered = [engine for engine in named if engine not in (None, self.engine)]
        given = self._given_names()
        usual = (f"valid{at if at > 1 else ''}" for at in itertools.count(1))
        free = (name for name in usual if name not in given.values())
        return {given.get(engine) or next(free): engine for engine in ordered}

    @property
    def name(self) -> str | None:
        """The `name` of the `Validate` that runs this evaluator, if any."""
        trainer = self.trainer
        return None if trainer is None else Run(trainer)._given_names().get(self.engine)  # noqa: SLF001

    @property
    def data_name(self) -> str | None:
        """The prefix for an evaluator's latest data, unless that is its main validation set.

        It is `train_eval` for the trainer's own data, and `valid2` and so on for any other.
        """
        return attachments(self.engine).data_names.latest

    @property
    def is_validation(self) -> bool:
        """Whether an evaluator's latest run is one that schedules and verdicts should go by."""
        return not attachments(self.engine).data_names.is_aside

    @property
    def validation_metrics(self) -> dict[str, Any]:
        """An evaluator's `state.metrics`, or its earlier ones if it has run on other data."""
        earlier = attachments(self.engine).data_names.main_metrics
        return self.engine.state.metrics if self.data_name is None or earlier is None else earlier

    def named_metrics(self) -> dict[str, Any]:
        """The engine's Ignite metrics, by the names that they were attached under."""
        entries = users_entries(self.engine)
        return {name: owner_of(e) for e in entries for name in e[1] if isinstance(name, str)}

    @property
    def loss_metric(self) -> str:
        """The name of an evaluator's loss: `"loss"`, or failing that, that of a `Loss` metric."""
        named = self.named_metrics()
        losses = (name for name, metric in named.items() if isinstance(metric, Loss))
        has_plain = "loss" in self.engine.state.metrics or "loss" in named
        return "loss" if has_plain else next(losses, "loss")

    @property
    def evaluator(self) -> Engine | None:
        """The main one of a trainer's evaluators. None if there is none, or no telling.

        Of several, it is the one that `Validate` runs. If `Validate` runs several, it is the one
        that other handlers, such as `Monitor`, were given; or else the only one without a name.
        """
        runners = self._runners()
        others = [h for h in attachments(self.engine).handlers if h not in runners]
        run, given = ({named_engine(h, "evaluator") for h in hs} for hs in (runners, others))
        found = run if len(run) == 1 else (run or given) & given - {None, self.engine}
        if len(found) != 1:
            found = run - {
                engine for engine, name in self._given_names().items() if name != "valid"
            }
        return found.pop() if len(found) == 1 else None

    @property
    def latest_evaluator(self) -> Engine | None:
        """The evaluator that `RunEvents.EVALUATION_STARTED` or `EVALUATION_COMPLETED` is about."""
        return attachments(self.engine).latest_evaluator

    def evaluation_data(self, evaluator: Engine) -> Iterable[Any] | None:
        """What this trainer's `Validate` runs `evaluator` on at present, if there is one."""
        runners = (handler for handler in self._runners() if handler.evaluator is evaluator)
        return next((handler.evaluation_data(self.engine) for handler in runners), None)

    @property
    def metric_prefixes(self) -> tuple[str, ...]:
        """The prefixes of the metrics of other weights than the live ones, such as an average.

        A handler that adds such metrics to its evaluator's declares its `metric_prefix`.
        """
        found = (getattr(h, "metric_prefix", None) for h in attachments(self.engine).handlers)
        return tuple(sorted({prefix for prefix in found if isinstance(prefix, str)}))

    def report(self, evaluator: Engine, metrics: dict[str, Any]) -> None:
        """Have an evaluator's `MetricsLogger`s log these metrics, at this trainer's iteration."""
        if attachments(evaluator).caller is not self.engine:
            attachments(evaluator).set_caller(evaluator, self.engine)
        own, evaluator.state.metrics = evaluator.state.metrics, metrics
        try:
            announce(evaluator, RunEvents.METRICS_REPORTED)
        finally:
            evaluator.state.metrics = own

    @property
    def iteration(self) -> int:
        """The step to log at: the trainer's iteration, also on its evaluators.

        If `run` is called again on the weights that the last run left, the count goes on.
        """
        trainer = self.trainer or self.engine
        return attachments(trainer).earlier.iterations + trainer.state.iteration

    @property
    def epoch(self) -> int:
        """The engine's epoch, which goes on from run to run as `iteration` does."""
        return attachments(self.engine).earlier.epochs + self.engine.state.epoch

    @property
    def evaluation_step(self) -> int:
        """The step for a whole evaluation: the trainer's iteration, or without one, `count`."""
        trainer = self._named_trainer or self.trainer
        return self.count if trainer is None else Run(trainer).iteration

    @property
    def evaluated_at(self) -> int | None:
        """The trainer's iteration when this evaluator last started."""
        return attachments(self.engine).called_at

    @property
    def count(self) -> int:
        """How many times the engine's `run` has started."""
        return attachments(self.engine).runs

    @property
    def batches_into_epoch(self) -> int:
        """How many batches of the current epoch have been started."""
        return self.engine.state.iteration - attachments(self.engine).epoch_start

    @property
    def ends_epoch(self) -> bool:
        """Whether the latest batch is known to be the last of its epoch."""
        return self.batches_into_epoch == self.engine.state.epoch_length

    @property
    def plan(self) -> Plan:
        """How long the run is. It is complete once the run has started."""
        attached = attachments(self.engine)
        attached.plan = attached.plan or Plan(self.engine.state)
        return attached.plan

    @property
    def is_running(self) -> bool:
        """Whether the caller is inside the engine's `run`."""
        return is_running(self.engine)

    @property
    def is_mid_training(self) -> bool:
        """Whether this is an evaluator whose trainer's run is under way."""
        if (trainer := self.trainer) is None or not is_running(trainer):
            return False
        return not (attachments(trainer).starting or attachments(trainer).returning)

    def _given_names(self) -> dict[Engine, str]:
        return {h.evaluator: h.name for h in self._runners() if getattr(h, "name", None)}

    def _runners(self) -> list[Any]:
        """The handlers that run their evaluator. They say on what, with `evaluation_data`."""
        return [h for h in attachments(self.engine).handlers if hasattr(h, "evaluation_data")]
