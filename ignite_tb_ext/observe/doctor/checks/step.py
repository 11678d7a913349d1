"""The order of a hand-written step: clearing, backward pass, unscaling, clipping, update."""

import zlib
from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.recording import DROPOUTS, LOSSES, Call
from ignite_tb_ext._torch.rng import rng_state
from ignite_tb_ext._torch.torch_compat import BatchNorm, Dropout
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.observe.doctor.evidence import Check, Evidence, Sign


def stale_gradients(evidence: Evidence) -> Iterator[Sign]:
    for network, passes, updates in _hand_written(evidence):
        # Beside another network, gradients may wait to be cleared at this one's next turn.
        is_used = bool(updates) or _is_alone(evidence, network)
        if network.name not in evidence.follows_update or not passes or not is_used:
            continue
        own = _names(network)
        stale = [
            name
            for name in own
            if all(call.before.get(name) for call in (*passes, *updates))
            and passes[0].before[name] != passes[-1].after.get(name)
        ]
        if stale:
            signals = evidence.signals.networks[network.name]
            groups = signals.grouped([name for _, name in stale])
            yield Sign(
                signals.where(next(iter(groups))) if len(groups) == 1 else network.name,
                f"At the backward pass, {len(stale)} of its {len(own)} parameters still had the "
                "gradients of the last update, so each update adds up all earlier batches.",
                "Call optimizer.zero_grad(), with the parentheses, before the backward pass.",
                passes[0].line,
            )


def gradients_lost(evidence: Evidence) -> Iterator[Sign]:
    for network, passes, updates in _hand_written(evidence):
        own, key = _names(network), f"waiting {network.name}"
        made = [call for call in passes if any(map(call.after.get, own))]
        waited = evidence.memory.pop(key, None) == evidence.iteration - 1
        if updates and not any(call.before.get(name) for call in updates for name in own):
            # A step may do nothing at all, while a replay buffer fills.
            was_skipped = not made and (passes or evidence.named("grad"))
            if not was_skipped and (made or evidence.named(*LOSSES)):
                yield Sign(
                    network.name,
                    "The optimizer steps without any gradient: "
                    + (
                        "they are cleared before it sees them." if made else "no backward pass ran."
                    ),
                    "The order is optimizer.zero_grad(), loss.backward(), optimizer.step().",
                    updates[0].line,
                )
        if not made or not _is_alone(evidence, network):
            continue
        if not updates and not _is_scaled(evidence):  # an overflow looks the same
            evidence.memory[key] = evidence.iteration
        if waited and not any(map(made[0].before.get, own)):
            yield Sign(
                network.name,
                "The last batch's gradients were cleared, although the optimizer had not stepped.",
                "Call optimizer.step(), with the parentheses, after each backward pass. To "
                "accumulate, call zero_grad() only after a step, or use GradientAccumulation.",
                made[0].line,
            )


def new_optimizer(evidence: Evidence) -> Iterator[Sign]:
    known = {optimizer for network in evidence.trained() for optimizer in network.optimizers}
    stepped = {call.args[0]: call for call in evidence.named("step")}
    for network in evidence.networks:
        for optimizer, call in stepped.items() if known.isdisjoint(stepped) else ():
            counts = [float(state.get("step", 0)) for state in optimizer.state.values()]
            held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            if not counts or not max(counts) or held.isdisjoint(network.parameters.values()):
                continue
            # Its count falls behind the run's each time that it is replaced.
            lags = evidence.memory.setdefault(f"lags {network.name}", [])
            lags[:] = sorted({*lags, evidence.iteration - int(max(counts))})[-3:]
            if len(lags) > 2 or (len(lags) > 1 and max(counts) == 1):
                yield Sign(
                    network.name,
                    f"Its {type(optimizer).__name__} has made only {max(counts):.0f} of the run's "
                    "steps: it is made anew again and again, and loses its running averages.",
                    "Make the optimizer once. To change the rate, use a scheduler.",
                    call.line,
                )


def clipping_order(evidence: Evidence) -> Iterator[Sign]:
    for network, passes, updates in _hand_written(evidence):
        clips = [call for call in evidence.calls if call.origin.endswith("clip_grad")]
        if not (clips and passes and updates):
            continue
        place = evidence.calls.index
        useful = [c for c in clips if place(passes[0]) < place(c) < place(updates[-1])]
        unscaling = [c for c in evidence.calls if c.name.endswith("_unscale_")]
        if not useful and _is_alone(evidence, network):
            moment = "before backward()" if place(clips[0]) < place(passes[0]) else "after step()"
            yield Sign(
                network.name,
                f"The gradients are clipped {moment}, where it has no effect.",
                "Clip between loss.backward() and optimizer.step().",
                clips[0].line,
            )
        elif (
            useful and _is_scaled(evidence) and all(place(c) > place(useful[0]) for c in unscaling)
        ):
            yield Sign(
                network.name,
                "The gradients are clipped while the loss scale is still in them, so they end up "
                "far smaller than the limit.",
                "Call scaler.unscale_(optimizer) before clipping.",
                useful[0].line,
            )


def scaled_gradients(evidence: Evidence) -> Iterator[Sign]:
    for network, passes, updates in _hand_written(evidence):
        is_unscaled = any(call.name.endswith("_unscale_") for call in evidence.calls)
        if not (passes and updates) or updates[0].kwargs["unscales"]:
            continue
        if _is_scaled(evidence) != is_unscaled and _is_alone(evidence, network):
            yield Sign(
                network.name,
                "The gradients are divided by a loss scale that the loss never had."
                if is_unscaled
                else "The optimizer gets gradients that still have the loss scale in them.",
                "Use both scaler.scale(loss).backward() and scaler.step(optimizer).",
                (passes if is_unscaled else updates)[0].line,
            )


def training_in_eval_mode(evidence: Evidence) -> Iterator[Sign]:
    for network in evidence.trained():
        model, key = network.model, f"trained {network.name}"
        forward = evidence.recording and evidence.recording.forwards.get(unwrap(network.model))
        if forward.training if forward and forward.with_grad else model.training:
            evidence.memory[key] = True
            continue
        layers = [
            evidence.modules[m] for m in model.modules() if depends_on_mode(m) and not m.training
        ]
        is_probe = not all(p.requires_grad for p in model.parameters())
        was_updated = network.latest_step and network.latest_step.iteration == evidence.iteration
        is_unsure = evidence.dry_run is not None and evidence.dry_run.may_set_modes[0]
        if layers and was_updated and not isinstance(network, Stepper):
            since = ", as it has since an evaluation" * (key in evidence.memory)
            yield Sign(
                network.name,
                f"It trains in eval mode{since}, so dropout and batch statistics are off, first in "
                f"{layers[0]!r}.",
                "Call model.train() at the start of the step.",
                forward.line if forward else None,
                harmless=(is_probe and key not in evidence.memory) or is_unsure,
            )


def bypassed_ddp(evidence: Evidence) -> Iterator[Sign]:
    for network, forward in evidence.forwards():
        is_through = any(isinstance(m, DistributedDataParallel) for m in forward.callers)
        by_hand = any(call.name.startswith("all_reduce") for call in evidence.calls)
        is_outermost = unwrap(network.model) is not network.model
        is_only_pass = (
            forward.with_grad
            and forward.count == 1
            and network.replicas.count > 1
            and not network.replicas.sharded
        )
        is_users = evidence.recording is not None and not evidence.recording.is_replay
        if is_users and is_outermost and is_only_pass and not is_through and not by_hand:
            yield Sign(
                network.name,
                "The step calls the model inside DistributedDataParallel, so the ranks never "
                "average their gradients, and each trains a model of its own.",
                "Call the wrapper, and not its .module.",
                forward.line,
            )


def reseeded(evidence: Evidence) -> Iterator[Sign]:
    names = (*DROPOUTS, "rand", "randn", "rand_like", "randn_like", "randint", "randperm")
    draws = [c for c in evidence.named(*names) if _draws_from_global_generator(c)]
    if not draws:
        return
    states = tensors_in(rng_state())
    now = zlib.crc32(b"".join(state.numpy().tobytes() for state in states))
    position = (evidence.iteration - 1) % (evidence.epoch_length or 1 << 62)
    before, evidence.memory["rng"] = evidence.memory.get("rng"), (now, position)
    if before and before[0] == now and before[1] != position:
        yield Sign(
            evidence.where(draws[0], "step"),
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


def _hand_written(evidence: Evidence) -> Iterator[tuple[Network, list[Call], list[Call]]]:
    """Each network whose step is the user's, with all backward passes and its own updates."""
    for network in evidence.trained():
        if not isinstance(network, Stepper):
            updates = [c for c in evidence.named("step") if c.args[0] in network.optimizers]
            if not any(call.kwargs["closure"] for call in updates):
                yield network, evidence.named("backward"), updates


def _names(network: Network) -> list[tuple[str, str]]:
    return [(network.name, name) for name in network.parameters]


def _is_alone(evidence: Evidence, network: Network) -> bool:
    """Whether no other optimizer has been seen to step."""
    if any(call.args[0] not in network.optimizers for call in evidence.named("step")):
        evidence.memory["other optimizers"] = True
    return len(evidence.networks) == 1 and "other optimizers" not in evidence.memory


def _is_scaled(evidence: Evidence) -> bool:
    scaling = (c for c in evidence.named("mul") if c.origin.endswith("grad_scaler"))
    return any(map(evidence.trains_on, scaling))


CHECKS = (
    Check("stale_gradients", "order", stale_gradients),
    Check("gradients_lost", "order", gradients_lost),
    Check("new_optimizer", "order", new_optimizer),
    Check("clipping_order", "order", clipping_order),
    Check("scaled_gradients", "order", scaled_gradients),
    Check("training_in_eval_mode", "order", training_in_eval_mode),
    Check("replicas_differ", "step", bypassed_ddp),
    Check("reseeded", "step", reseeded),
)
