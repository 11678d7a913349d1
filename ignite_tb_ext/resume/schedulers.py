"""Taking an edited scheduler to where the checkpoint's had got."""

import copy
import math
import warnings
from types import FunctionType
from typing import Any

from ignite import handlers
from ignite.handlers.param_scheduler import BaseParamScheduler, ConcatScheduler, ParamGroupScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ignite_tb_ext._compat.torch_compat import note_optimizer_step
from ignite_tb_ext.state.walk import find

SCHEDULERS = (LRScheduler, BaseParamScheduler)
SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas")


class SchedulerReplay:
    """A scheduler as the script has made it, with its optimizer's settings."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.optimizer = scheduler, scheduler.optimizer
        groups = [{k: g[k] for k in SCHEDULED if k in g} for g in self.optimizer.param_groups]
        self.groups, self.state = copy.deepcopy((groups, scheduler.state_dict()))
        self._start = _steps_of(self.scheduler)

    @property
    def count(self) -> int:
        """How often it has been stepped since."""
        return _steps_of(self.scheduler) - self._start

    def step(self) -> None:
        _ = self.scheduler.step() if hasattr(self.scheduler, "step") else self.scheduler(None)


def replay_all(replays: list[SchedulerReplay], counts: list[int]) -> None:
    """Step the script's schedulers from their beginning, since each rate follows from the last."""
    for replay in replays:
        replay.scheduler.load_state_dict(copy.deepcopy(replay.state))
        for group, settings in zip(replay.optimizer.param_groups, replay.groups, strict=False):
            group.update(copy.deepcopy(settings))
        note_optimizer_step(replay.optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(max(counts)):
            for replay, count in zip(replays, counts, strict=True):
                if step < count:
                    replay.step()


def _steps_of(scheduler: Any) -> int:
    if isinstance(scheduler, handlers.CyclicalScheduler):  # it counts from each cycle's beginning
        steps, sizes = scheduler.event_index, [scheduler.cycle_size, scheduler.warmup_duration]
        for _ in range(scheduler.cycle):
            sizes = [math.ceil(size / scheduler.cycle_mult) for size in sizes]
            steps += sum(sizes)
        return steps
    for name in ("last_epoch", "event_index"):
        if hasattr(scheduler, name) and not isinstance(scheduler, ConcatScheduler):
            return int(getattr(scheduler, name))
    combined = sum if isinstance(scheduler, ConcatScheduler) else max  # in turn, or side by side
    return int(combined(map(_steps_of, schedulers_in(scheduler))))


def can_replay(value: Any) -> bool:
    by_metric = isinstance(value, ReduceLROnPlateau | handlers.ReduceLROnPlateauScheduler)
    return isinstance(value, LRScheduler | handlers.ParamScheduler) and not by_metric


def has_other_function(scheduler: Any) -> bool:
    """A checkpoint has no function, but the rates that it gave last."""
    if not isinstance(scheduler, LambdaLR) or type(scheduler).get_lr is not LambdaLR.get_lr:
        return False
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    return scheduler.get_last_lr() != [
        rate * factor(scheduler.last_epoch) for rate, factor in pairs
    ]


def schedulers_in(value: Any) -> list[Any]:
    kinds = (*SCHEDULERS, ParamGroupScheduler)
    is_scheduler = isinstance(value, kinds)
    return find(vars(value), kind=kinds, opaque=(Optimizer, FunctionType)) if is_scheduler else []
