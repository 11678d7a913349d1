"""Whether a scheduler is stepped as often as its settings assume."""

import copy
import gc
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from ignite.engine import Engine
from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    LambdaLR,
    LRScheduler,
    ReduceLROnPlateau,
)

from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.engine.evaluators import schedulers_held_by, schedulers_of, steppers_of
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.replay import used_by
from ignite_tb_ext.state.walk import find

_SCHEDULERS = LRScheduler, ReduceLROnPlateau
_FORECAST = 2000  # steps of a scheduler that are worked out ahead
_SPENT = 0.01  # of the peak, a rate at which little is learnt
_EACH_EPOCH = "If its settings count epochs, step it once an epoch; else count them in updates."
_EACH_UPDATE = "Call scheduler.step() after each optimizer.step(), or attach Schedule(scheduler)."


@rule("wrong_schedule", "examination")
def scheduler_cadence(signals: Signals) -> Iterator[Finding]:
    state = signals.engine.state
    epochs_done = max(state.epoch - 1, 0)
    for network in signals.trained():
        # As soon as it can be told how often it is stepped, and again when an epoch has ended.
        turn = min(epochs_done, 2)
        if network.updates < 4 or signals.memory.schedule.get(network.name, -1) >= turn:
            continue
        signals.memory.schedule[network.name] = turn
        own = [s for s in schedulers_of(signals.engine) if s.optimizer in network.optimizers]
        if _has_other_scheduler(signals, network):
            continue
        own = own or _unreachable(network)
        is_stepped = any(s.last_epoch for s in own)
        troubles = [] if is_stepped else [_never_stepped(signals, network, own, epochs_done)]
        inner = {id(part) for s in own for part in find(*vars(s).values(), kind=LRScheduler)}
        outer = [s for s in own if id(s) not in inner]
        # Two that share an optimizer take turns or multiply, so neither's rates can be forecast.
        shared = Counter(s.optimizer for s in outer if not isinstance(s, ReduceLROnPlateau))
        judged = (s for s in outer if isinstance(s, ReduceLROnPlateau) or shared[s.optimizer] == 1)
        troubles += [_of_scheduler(signals, network, s) for s in judged if s.last_epoch]
        for trouble in filter(None, troubles):
            yield Finding.of(network.name, *trouble)


@rule("wrong_schedule", "examination")
def other_optimizer(signals: Signals) -> Iterator[Finding]:
    if signals.engine.state.epoch < 2 or signals.memory.paired:
        return
    signals.memory.paired = signals.iteration
    known = {optimizer for network in signals.trained() for optimizer in network.optimizers}
    for scheduler in (s for s in schedulers_of(signals.engine) if s.optimizer not in known):
        held = {p for group in scheduler.optimizer.param_groups for p in group["params"]}
        is_idle = scheduler.last_epoch and not any(scheduler.optimizer.state.values())
        for network in signals.live_networks if is_idle else ():
            if not held.isdisjoint(network.parameters.values()) and network.updates:
                yield Finding.of(
                    network.name,
                    f"{type(scheduler).__name__} changes the rate of another optimizer than the "
                    "one that trains.",
                    "Make the scheduler anew whenever you make a new optimizer.",
                )


@rule("wrong_schedule", "examination")
def rate_spent(signals: Signals) -> Iterator[Finding]:
    """Whatever sets the rate, by the rates that have been sampled."""
    now, planned = signals.iteration, signals.planned
    for network in signals.live_networks if planned else ():
        known = signals.networks[network.name]
        peak = max([known.peak_learning_rate, *(g.get("initial_lr", 0) for g in network.groups)])
        floor = peak * _SPENT / 10
        since = next((at for at, u in reversed(known.updates) if u.learning_rate > floor), 0)
        if known.updates and known.updates[-1][0] > since:
            signals.look_closer()
        if len(known.updates) < 3 or known.updates[-3][0] <= since or not planned:
            continue
        low = [update.learning_rate for at, update in known.updates if at > since]
        has_ended = not any(low) and planned / 10 < now - since and now < 0.95 * planned
        if has_ended or (low[-1] < low[0] and 2 * since < min(now, planned / 2)):
            yield Finding.of(
                network.name,
                f"The learning rate has been {'0' if has_ended else f'under {floor:.1g}'} since "
                f"about iteration {since} of {planned}, so the rest of the run learns nothing.",
                "Make the schedule as long as the run, in the unit in which it is stepped.",
            )


def _has_other_scheduler(signals: Signals, network: Network) -> bool:
    """Whether it has one of timm's or Ignite's, say, whose steps cannot be counted."""
    others = (
        x
        for x in used_by(steppers_of(signals.engine))
        if not issubclass(type(x), (*_SCHEDULERS, Optimizer))
    )
    stepping = (x for x in others if hasattr(type(x), "step") or hasattr(type(x), "get_param"))
    held = (getattr(x, "optimizer", None) for x in stepping)
    groups = [getattr(optimizer, "param_groups", None) for optimizer in held]
    return any(own is optimizer.param_groups for own in groups for optimizer in network.optimizers)


def _unreachable(network: Network) -> list[Any]:
    """A scheduler that is never stepped need not be referred to. This search takes some 50 ms."""
    if not any("initial_lr" in group for group in network.groups):
        return []
    holders = gc.get_referrers(*network.optimizers)
    holders += gc.get_referrers(*(h for h in holders if type(h) is dict and "last_epoch" in h))
    return [holder for holder in holders if issubclass(type(holder), LRScheduler)]


def _never_stepped(
    signals: Signals, network: Network, own: list[Any], epochs_done: int
) -> tuple[str, str] | None:
    groups = [group for group in network.groups if "initial_lr" in group]
    rates = {update.learning_rate for _, update in signals.networks[network.name].updates}
    if not groups or len(rates) > 1 or (signals.dry_run and signals.dry_run.may_step_schedulers):
        return None
    rate, base = (max(float(group[key]) for group in groups) for key in ("lr", "initial_lr"))
    is_warm_up = rate < base / 2
    # It may be stepped at the end of an epoch, if anything refers to it.
    is_out_of_reach = not own or signals.dry_run is not None
    if epochs_done < 2 and not (is_warm_up and (epochs_done or not rate or is_out_of_reach)):
        return None
    return (
        f"A scheduler has been made and not stepped, so the learning rate stays at {rate:.3g}"
        + (f", where its warm-up to {base:.3g} begins." if is_warm_up else "."),
        _EACH_UPDATE if is_warm_up else "Call scheduler.step(), or attach Schedule(scheduler).",
    )


def _of_scheduler(signals: Signals, network: Network, scheduler: Any) -> tuple[str, str] | None:
    kind, count, length = type(scheduler).__name__, scheduler.last_epoch, signals.epoch_length
    if not isinstance(count, int) and not isinstance(scheduler, CosineAnnealingWarmRestarts):
        return (
            f"{kind}.step() is given {float(count):.3g}, which it takes for the epoch's number.",
            "Call it with no argument. Only ReduceLROnPlateau takes a metric.",
        )
    if count > 2 * signals.iteration:  # an earlier run has stepped it
        return None
    is_frequent = count >= network.updates - 1 and (length or 4) >= 4
    if isinstance(scheduler, ReduceLROnPlateau):
        return _of_plateau(signals, scheduler, is_frequent)
    if not isinstance(count, int) or not length:
        return None
    # The steps that it will have made in the end. Where the run's length is not known, in 2 epochs.
    planned, epoch = signals.planned or 2 * length, signals.engine.state.epoch
    if not is_frequent and count > epoch:
        return None
    # The handler that steps it may be yet to come in this iteration.
    per_batch = max(count, network.updates) / signals.iteration
    total = round(planned * (per_batch if is_frequent else 1 / length))
    cadence = f"{kind} is stepped {'at each batch' if is_frequent else 'once an epoch'}"
    sampled = [u.learning_rate for _, u in signals.networks[network.name].updates]
    rates = _forecast(scheduler)
    base = max(float(group.get("initial_lr", 0)) for group in scheduler.optimizer.param_groups)
    peak = max(base, *rates)
    if isinstance(scheduler, LambdaLR):
        with preserve_state():
            steps = range(0, count, count // 8 + 1)
            factors = [function(step) for function in scheduler.lr_lambdas for step in steps]
        peak = max(*rates, *sampled, base * max(factors))
        is_rate = base**2 / 3 < peak < 3 * base**2 or (base <= 0.01 and len(set(rates)) > 2)
        if 0 < peak < 0.06 * base and is_rate and rates[-1] <= rates[len(rates) // 2]:
            return (
                f"{kind} multiplies the rate, {base:.3g}, by its function's value, so it never "
                f"passes {peak:.3g}.",
                "Have the function return a factor, and not a rate.",
            )
    if isinstance(scheduler, CosineAnnealingLR) and total > 2 * scheduler.T_max:
        return (
            f"{cadence}, {total} times or more, and has T_max={scheduler.T_max}: after that the "
            "rate goes up again, and swings.",
            _EACH_EPOCH if is_frequent else "Make T_max the number of epochs.",
        )
    trouble = _too_fast(rates, peak, count, total) if is_frequent else None
    if trouble is not None:
        return f"{cadence}, so {trouble}.", _EACH_EPOCH
    trouble = _too_slow(scheduler, rates, sampled, total, is_frequent) if signals.planned else None
    if trouble is not None:
        advice = "Shorten it to fit the run." if is_frequent else _EACH_UPDATE
        return f"{cadence}, {total} times in all, so {trouble}.", advice
    return None


def _too_fast(rates: list[float], peak: float, count: int, total: int) -> str | None:
    floor = 1.001 * _SPENT * peak  # two cuts to a tenth, whatever their rounding
    alive = max((at + 1 for at, rate in enumerate(rates) if rate > floor), default=0)
    stays_down = alive < len(rates) / 2 and rates[-1] <= rates[len(rates) // 2]
    if not stays_down or count + alive >= total / 3:
        return None
    return f"by step {count + alive} of {total} or more the rate is down to 1% of its peak for good"


def _too_slow(
    scheduler: Any, rates: list[float], sampled: list[float], total: int, is_frequent: bool
) -> str | None:
    left = rates[: max(total - scheduler.last_epoch, 1)]
    # Not a short trial of a long run's settings, whose warm-up has no end in sight.
    is_in_sight = rates[-1] <= rates[-2:][0] or not is_frequent
    is_rising = left[-1] >= max(*left, *sampled, 0)  # a cosine rises again after its end
    if len(left) < len(rates) and is_in_sight and is_rising and left[-1] < 0.5 * max(rates):
        return f"the run ends in the warm-up, at a rate of {left[-1]:.3g}"
    horizon = getattr(scheduler, "total_steps", getattr(scheduler, "T_max", 0))
    if horizon >= 5 * total and not is_frequent:
        return f"the run ends early in its {horizon} steps, at a rate of {left[-1]:.3g}"
    return None


def _of_plateau(signals: Signals, scheduler: Any, is_frequent: bool) -> tuple[str, str] | None:
    if is_frequent and scheduler.patience < 50:
        return (
            f"ReduceLROnPlateau is stepped at each batch, so {scheduler.patience + 1} noisy "
            "losses pass for a plateau.",
            "Step it once an epoch, with the validation loss.",
        )
    for name, value in signals.memory.metrics:
        is_loss = "loss" in name.lower() or "nll" in name.lower()
        is_score = any(word in name.lower() for word in ("acc", "f1", "auc", "iou"))
        if value == scheduler.best and (
            is_loss if scheduler.mode == "max" else is_score and not is_loss
        ):
            return (
                f"ReduceLROnPlateau has mode={scheduler.mode!r}, and is given {name!r}, so it "
                "cuts the rate while the model improves.",
                f"Pass mode={'min' if is_loss else 'max'!r}.",
            )
    return None


def _forecast(scheduler: Any) -> list[float]:
    """The largest rate at each step from now on, by a copy whose optimizer has no weights."""
    stand_in = Optimizer([torch.zeros(())], {})
    stand_in.param_groups = [
        copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        for group in scheduler.optimizer.param_groups
    ]
    # A function of the user's may be a method of something that holds the model.
    inner = schedulers_held_by(vars(scheduler))
    parts = (leaf for s in (scheduler, *inner) for _, leaf in leaves(vars(s)))
    shared = {id(part): part for part in parts if callable(part) or isinstance(part, Engine)}
    twin, rates = copy.deepcopy(scheduler, shared | {id(scheduler.optimizer): stand_in}), []
    with preserve_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it has not seen its optimizer step
        for _ in range(_FORECAST):
            rates.append(max(float(group["lr"]) for group in stand_in.param_groups))
            try:
                twin.step()
            except (ValueError, IndexError, ArithmeticError):  # beyond its end
                break
    return rates
