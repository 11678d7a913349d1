"""The order of a hand-written step: clearing, backward pass, unscaling, clipping, update."""

import zlib
from collections.abc import Iterator

from torch import nn

from ignite_tb_ext._compat.torch_compat import BatchNorm, Dropout
from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.rng import rng_state
from ignite_tb_ext.doctor.recording import DROPOUTS, LOSSES, Call
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.unchanged.adapter import StepEventsAdapter


@rule("stale_gradients", "order")
def stale_gradients(signals: Signals) -> Iterator[Finding]:
    for network, passes, updates in _hand_written(signals):
        # Beside another network, gradients may wait to be cleared at this one's next turn.
        is_used = bool(updates) or _is_alone(signals, network)
        if network.name not in signals.follows_update or not passes or not is_used:
            continue
        own = _names(network)
        stale = [
            name
            for name in own
            if all(call.before.get(name) for call in (*passes, *updates))
            and passes[0].before[name] != passes[-1].after.get(name)
        ]
        if stale:
            known = signals.networks[network.name]
            groups = known.grouped([name for _, name in stale])
            yield Finding.of(
                known.where(next(iter(groups))) if len(groups) == 1 else network.name,
                f"At the backward pass, {len(stale)} of its {len(own)} parameters still had the "
                "gradients of the last update, so each update adds up all earlier batches.",
                "Call optimizer.zero_grad(), with the parentheses, before the backward pass.",
                passes[0].line,
            )


@rule("gradients_lost", "order")
def gradients_lost(signals: Signals) -> Iterator[Finding]:
    for network, passes, updates in _hand_written(signals):
        own = _names(network)
        made = [call for call in passes if any(map(call.after.get, own))]
        waited = signals.memory.waiting.pop(network.name, None) == signals.iteration - 1
        if updates and not any(call.before.get(name) for call in updates for name in own):
            # A step may do nothing at all, while a replay buffer fills.
            was_skipped = not made and (passes or signals.named("grad"))
            if not was_skipped and (made or signals.named(*LOSSES)):
                yield Finding.of(
                    network.name,
                    "The optimizer steps without any gradient: "
                    + (
                        "they are cleared before it sees them." if made else "no backward pass ran."
                    ),
                    "The order is optimizer.zero_grad(), loss.backward(), optimizer.step().",
                    updates[0].line,
                )
        if not made or not _is_alone(signals, network):
            continue
        if not updates and not _is_scaled(signals):  # an overflow looks the same
            signals.memory.waiting[network.name] = signals.iteration
        if waited and not any(map(made[0].before.get, own)):
            yield Finding.of(
                network.name,
                "The last batch's gradients were cleared, although the optimizer had not stepped.",
                "Call optimizer.step(), with the parentheses, after each backward pass. To "
                "accumulate, call zero_grad() only after a step, or use GradientAccumulation.",
                made[0].line,
            )


@rule("new_optimizer", "order")
def new_optimizer(signals: Signals) -> Iterator[Finding]:
    known = {optimizer for network in signals.trained() for optimizer in network.optimizers}
    stepped = {call.args[0]: call for call in signals.named("step")}
    for network in signals.live_networks:
        for optimizer, call in stepped.items() if known.isdisjoint(stepped) else ():
            counts = [float(state.get("step", 0)) for state in optimizer.state.values()]
            held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            if not counts or not max(counts) or held.isdisjoint(network.parameters.values()):
                continue
            # Its count falls behind the run's each time that it is replaced.
            lags = signals.memory.lags.setdefault(network.name, [])
            lags[:] = sorted({*lags, signals.iteration - int(max(counts))})[-3:]
            if len(lags) > 2 or (len(lags) > 1 and max(counts) == 1):
                yield Finding.of(
                    network.name,
                    f"Its {type(optimizer).__name__} has made only {max(counts):.0f} of the run's "
                    "steps: it is made anew again and again, and loses its running averages.",
                    "Make the optimizer once. To change the rate, use a scheduler.",
                    call.line,
                )


@rule("clipping_order", "order")
def clipping_order(signals: Signals) -> Iterator[Finding]:
    for network, passes, updates in _hand_written(signals):
        clips = [call for call in signals.calls if call.origin.endswith("clip_grad")]
        if not (clips and passes and updates):
            continue
        place = signals.calls.index
        useful = [c for c in clips if place(passes[0]) < place(c) < place(updates[-1])]
        unscaling = [c for c in signals.calls if c.name.endswith("_unscale_")]
        if not useful and _is_alone(signals, network):
            moment = "before backward()" if place(clips[0]) < place(passes[0]) else "after step()"
            yield Finding.of(
                network.name,
                f"The gradients are clipped {moment}, where it has no effect.",
                "Clip between loss.backward() and optimizer.step().",
                clips[0].line,
            )
        elif useful and _is_scaled(signals) and all(place(c) > place(useful[0]) for c in unscaling):
            yield Finding.of(
                network.name,
                "The gradients are clipped while the loss scale is still in them, so they end up "
                "far smaller than the limit.",
                "Call scaler.unscale_(optimizer) before clipping.",
                useful[0].line,
            )


@rule("scaled_gradients", "order")
def scaled_gradients(signals: Signals) -> Iterator[Finding]:
    for network, passes, updates in _hand_written(signals):
        is_unscaled = any(call.name.endswith("_unscale_") for call in signals.calls)
        if not (passes and updates) or updates[0].kwargs["unscales"]:
            continue
        if _is_scaled(signals) != is_unscaled and _is_alone(signals, network):
            yield Finding.of(
                network.name,
                "The gradients are divided by a loss scale that the loss never had."
                if is_unscaled
                else "The optimizer gets gradients that still have the loss scale in them.",
                "Use both scaler.scale(loss).backward() and scaler.step(optimizer).",
                (passes if is_unscaled else updates)[0].line,
            )


@rule("training_in_eval_mode", "order")
def training_in_eval_mode(signals: Signals) -> Iterator[Finding]:
    for network in signals.trained():
        model, has_trained = network.model, network.name in signals.memory.trained
        forward = signals.recording and signals.recording.forwards.get(unwrap(network.model))
        if forward.training if forward and forward.with_grad else model.training:
            signals.memory.trained[network.name] = True
            continue
        layers = [
            signals.modules[m] for m in model.modules() if depends_on_mode(m) and not m.training
        ]
        is_probe = not all(p.requires_grad for p in model.parameters())
        was_updated = network.updated_at == signals.iteration
        is_unsure = signals.dry_run is not None and signals.dry_run.may_set_modes[0]
        if layers and was_updated:
            since = ", as it has since an evaluation" * has_trained
            yield Finding.of(
                network.name,
                f"It trains in eval mode{since}, so dropout and batch statistics are off, first in "
                f"{layers[0]!r}.",
                "Call model.train() at the start of the step.",
                forward.line if forward else None,
                harmless=(is_probe and not has_trained) or is_unsure,
            )


@rule("reseeded", "step")
def reseeded(signals: Signals) -> Iterator[Finding]:
    names = (*DROPOUTS, "rand", "randn", "rand_like", "randn_like", "randint", "randperm")
    draws = [c for c in signals.named(*names) if _draws_from_global_generator(c)]
    if not draws:
        return
    states = tensors_in(rng_state())
    now = zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
    position = (signals.iteration - 1) % (signals.epoch_length or 1 << 62)
    before, signals.memory.rng = signals.memory.rng, (now, position)
    if before and before[0] == now and before[1] != position:
        yield Finding.of(
            signals.where(draws[0], "step"),
            f"Two different steps ended with the same RNG state, so {draws[0].name} draws the same "
            "numbers every time.",
            "Set the seed once, before training, and not in the step or the data set.",
            draws[0].line,
        )


def depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, BatchNorm):
        return bool(module.track_running_stats)
    return isinstance(module, Dropout) and module.p > 0


def is_active_dropout(call: Call) -> bool:
    is_on = call.argument(2, "training", call.kwargs.get("train", True))
    return call.name in DROPOUTS and bool(is_on) and call.argument(1, "p", 0.5) > 0


def _draws_from_global_generator(call: Call) -> bool:
    return is_active_dropout(call) if call.name in DROPOUTS else not call.kwargs.get("generator")


def _hand_written(signals: Signals) -> Iterator[tuple[Network, list[Call], list[Call]]]:
    """Each network whose step is the user's, with all backward passes and its own updates."""
    for network in signals.trained():
        # Under gradient accumulation, say, the order of the script's calls is no longer the run's.
        if isinstance(network, StepEventsAdapter) and not network.follower.is_controlled:
            updates = [c for c in signals.named("step") if c.args[0] in network.optimizers]
            if not any(call.kwargs["closure"] for call in updates):
                yield network, signals.named("backward"), updates


def _names(network: Network) -> list[tuple[str, str]]:
    return [(network.name, name) for name in network.parameters]


def _is_alone(signals: Signals, network: Network) -> bool:
    """Whether no other optimizer has been seen to step."""
    if any(call.args[0] not in network.optimizers for call in signals.named("step")):
        signals.memory.other_optimizers = True
    return len(signals.live_networks) == 1 and not signals.memory.other_optimizers


def _is_scaled(signals: Signals) -> bool:
    scaling = (c for c in signals.named("mul") if c.origin.endswith("grad_scaler"))
    return any(map(signals.trains_on, scaling))
