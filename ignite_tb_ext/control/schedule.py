"""Stepping a learning rate scheduler."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

from ignite.engine import Engine, Events
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ignite_tb_ext._checks import optional_engine
from ignite_tb_ext._compat.torch_compat import note_optimizer_step
from ignite_tb_ext.control.phases import Phases
from ignite_tb_ext.control.support.rate_control import RATE, TimmScheduler
from ignite_tb_ext.core import Run, RunEvents, Stage, StepEvents
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.evaluators import validating_evaluator
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.engine.ranks import require_evaluation_on_all, with_all_ranks
from ignite_tb_ext.engine.step import Step

_OWED = "_ignite_tb_ext_owes_step"


class Schedule(Control):
    """Steps a torch, transformers or timm scheduler once for each update of its own optimizer.

    A skipped update does not step it, and neither does another network's. `AutoResume` saves it.

    Args:
        scheduler: Any `LRScheduler`. One of timm's is told both the epoch and the update, as timm
            does, and goes by its own `t_in_epochs`.
        per: `"update"` or `"epoch"`. A `ReduceLROnPlateau` is stepped after each evaluation.
        metric: The evaluator's metric that a `ReduceLROnPlateau` is given; by default its loss.
            With several ranks all must evaluate, or it raises. Rank 0's value counts.
        evaluator: Whose metric that is. By default the trainer's, if it has only one.

    Notes:
        - With several networks, each step event fires for each of them. Step a scheduler with
          `Schedule`, which follows its own optimizer, and not on `UPDATE_COMPLETED`.

    Examples:
        >>> GradientAccumulation(2).attach(trainer)
        >>> Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> optimizer.param_groups[0]["lr"]
        0.025
    """

    shapes_step = False

    def __init__(
        self,
        scheduler: Any,
        per: Literal["update", "epoch"] = "update",
        *,
        metric: str | None = None,
        evaluator: Engine | None = None,
    ) -> None:
        super().__init__()
        if not all(hasattr(scheduler, name) for name in ("optimizer", "step", "state_dict")):
            raise TypeError(
                f"scheduler must be a torch LRScheduler, got {type(scheduler).__name__}. One of "
                "Ignite's is a handler itself: add it to StepEvents.UPDATE_COMPLETED. Of "
                "Accelerate's, pass its .scheduler."
            )
        if per not in ("update", "epoch"):
            raise ValueError(f"per must be 'update' or 'epoch', got {per!r}.")
        self._is_timms = isinstance(scheduler, TimmScheduler)
        if isinstance(scheduler, ReduceLROnPlateau):
            if metric is None and scheduler.mode == "max":
                raise ValueError(
                    "This ReduceLROnPlateau waits for a value to rise, and would be given the "
                    "loss. Name the evaluator's metric, as in metric='accuracy'."
                )
            metric = metric or "loss"
        arguments = inspect.signature(scheduler.step).parameters.values()
        needed = [a.name for a in arguments if a.default is a.empty and a.kind < a.VAR_POSITIONAL]
        if self._is_timms:  # its plateau scheduler wraps torch's
            is_plateau = any(isinstance(v, ReduceLROnPlateau) for v in vars(scheduler).values())
            needed = ["metric"] * is_plateau
        if needed and any(word in needed[0] for word in ("epoch", "step", "iter")):
            raise TypeError(
                f"{type(scheduler).__name__}.step needs {needed[0]}, which Schedule does not pass. "
                "Call it from a function of your own, on StepEvents.UPDATE_COMPLETED."
            )
        if (metric is None and needed) or (metric is not None and not needed):
            raise TypeError(
                f"{type(scheduler).__name__}.step needs {needed[0] if needed else 'no metric'}. "
                "Schedule calls step(), or with metric=, as for ReduceLROnPlateau, step(value)."
            )
        self.scheduler = scheduler
        self.per = per
        self._updates = 0  # like a torch scheduler's own count, it goes on from run to run
        self._count: int | None = None  # the scheduler's own, after the latest step from here
        self.metric = metric
        self.evaluator = optional_engine("evaluator", evaluator)

    def register(self, engine: Engine) -> None:
        by_epoch = self.per == "epoch" or self._is_timms
        if self.metric is not None:
            self.listen(engine, RunEvents.EVALUATION_STARTED, self._before_evaluation)
            self.listen(engine, RunEvents.EVALUATION_COMPLETED, self._after_evaluation)
        elif by_epoch:
            # Last, so that an `EPOCH_COMPLETED` handler sees the rate that the epoch had.
            self.listen(engine, Events.EPOCH_COMPLETED, self._after_epoch, Stage.REPORT)
            self.listen(engine, Events.EPOCH_COMPLETED, self._owe_step, Stage.PREPARE)
            self.listen(
                engine, Events.EPOCH_STARTED, self._after_epoch, Stage.CONTROL, when=self._owes
            )
        if self._is_timms or not (by_epoch or self.metric):
            self.on_step(engine, StepEvents.UPDATE_COMPLETED, self._after_update)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._count = None
        run, network = Run(engine), self._network(engine)
        if network is None and not run.handlers(Phases):
            raise ValueError(
                "The scheduler's optimizer is not one of this trainer's. Make the scheduler from "
                "the optimizer that the trainer was given."
            )
        for rival in (control for control in run.handlers(Control) if control.decides == RATE):
            if network and rival.acts_on(network.name):
                raise ValueError(
                    f"{type(rival).__name__} already decides the learning rate of "
                    f"{network.name!r}, so Schedule cannot. Attach one of them, or give it another "
                    "network with only=."
                )
        if sum(other.scheduler is self.scheduler for other in run.handlers(Schedule)) > 1:
            raise ValueError("Two Schedules would step this scheduler twice. Attach one.")
        if self.metric is not None and (self.evaluator or run.evaluator) is None:
            raise ValueError(
                f"Schedule cannot tell whose {self.metric!r} to go by. Attach Validate(evaluator, "
                "data), and if there are several, pass evaluator= to Schedule."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "scheduler": self.scheduler.state_dict(),
            "kind": type(self.scheduler).__name__,
            "updates": self._updates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The state of a scheduler of another class is not taken."""
        self._count = None
        if state.get("kind") in (None, type(self.scheduler).__name__):
            self.scheduler.load_state_dict(dict(state["scheduler"]))
            self._updates = state.get("updates", 0)

    def _network(self, engine: Engine) -> Network | None:
        """The scheduler's network, or None while another phase's optimizer is in use."""
        return next((n for n in networks(engine) if self.scheduler.optimizer in n.optimizers), None)

    def _after_update(self, step: Step) -> None:
        if self.scheduler.optimizer in step.optimizers:
            self._updates += 1
            if self._is_timms:
                self.scheduler.step_update(self._updates)
            else:
                self._step()

    def _step(self, *arguments: Any) -> None:
        if self._count is not None and self.scheduler.last_epoch > self._count:
            raise RuntimeError(
                f"The script steps its {type(self.scheduler).__name__} too, so the schedule would "
                "run too fast. Take that call out, or leave Schedule out."
            )
        self.scheduler.step(*arguments)
        self._count = getattr(self.scheduler, "last_epoch", None)

    def _owe_step(self, engine: Engine) -> None:
        """A handler of the user's may save the scheduler first. The mark is then in its state."""
        vars(self.scheduler)[_OWED] = Run(engine).epoch

    def _owes(self, engine: Engine) -> bool:
        return _OWED in vars(self.scheduler)

    def _after_epoch(self, engine: Engine) -> None:
        epoch = vars(self.scheduler).pop(_OWED, Run(engine).epoch)
        if (network := self._network(engine)) is not None:
            if network.updates or engine.state.iteration:
                note_optimizer_step(self.scheduler.optimizer)
            self._step(*[epoch] * self._is_timms)

    def _before_evaluation(self, engine: Engine) -> None:
        if validating_evaluator(self, engine) and (network := self._network(engine)):
            require_evaluation_on_all(self, network.replicas.everyone)

    def _after_evaluation(self, engine: Engine) -> None:
        run, evaluator = Run(engine), validating_evaluator(self, engine)
        if evaluator is None or not (network := self._network(engine)):
            return
        metric = Run(evaluator).loss_metric if self.metric == "loss" else self.metric
        if metric not in evaluator.state.metrics:
            raise ValueError(
                f"Schedule goes by the metric {metric!r}, but the evaluator has only "
                f"{list(evaluator.state.metrics)}. Pass one of those as metric=."
            )
        # Each rank may have scored only its own data, and all need the same rate.
        with with_all_ranks(self, engine, run.iteration):
            value = network.replicas.everyone.gathered(float(evaluator.state.metrics[metric]))[0]
        self._step(*[run.epoch] * self._is_timms, value)
