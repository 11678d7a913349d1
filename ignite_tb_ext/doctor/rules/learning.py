"""Whether the model comes to do better than a constant, on its own data and on new data."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._distributed.lockstep import refusing_collectives
from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext._torch.loss_functions import is_torchs
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.outputs import total_of
from ignite_tb_ext.doctor.digest import inputs_and_targets
from ignite_tb_ext.doctor.recording import CLASS_LOSSES, Seen
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.rules.loss import is_linear_in
from ignite_tb_ext.doctor.series import BLOCK, remember
from ignite_tb_ext.doctor.signals import LITTLE, Signals
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.loss_buffer import losses_of
from ignite_tb_ext.functional.chance import against_constant, bounds_of
from ignite_tb_ext.functional.fit import Fit, fit_of

PATIENCE = 150  # updates; some tasks begin with a plateau
_BY_CHANCE = ("diverging", "not_generalising", "overfitting", "wrong_sign")  # they read its notes
_REDUCED = ("mean", "sum")
_PICKING = ("Index", "Masked", "Where", "Slice", "Select", "View", "Reshape", "Stack", "Cat")
_LINEAR = ("Sum", "Mean", "Neg", "Sub", "ToCopy", *_PICKING)
_LOGARITHMS = ("LogSoftmax", "LogBackward", "Logsumexp", "NllLoss")


@rule("not_learning", "step", serves=_BY_CHANCE)
def note_fit(signals: Signals) -> None:
    """Note how well the outputs fit, and whether the loss is a policy gradient's."""
    pairs = [(output.values, target.values) for _, output, target in signals.loss_calls]
    fits = [fit for pair in pairs or _written_out(signals) if (fit := fit_of(*pair))]
    if fits:
        remember(signals.fits, signals.iteration, (max(fits).strength, max(fits).samples))
    signals.is_surrogate |= _is_policy_gradient(signals)


@rule("not_learning", "step", serves=_BY_CHANCE)
def note_chance(signals: Signals) -> None:
    """Note what this step's loss would have been for the best constant prediction."""
    for way in (_by_loss_function, _by_loss_calls):
        with suppress(Exception):  # a loss may take more than a tensor for each sample
            ((value, _),) = losses_of(signals.engine, with_others=False).values()
            loss = float(value)
            if 0 < (chance := loss * way(signals)) < math.inf:
                remember(signals.chances, signals.iteration, (loss, chance))
                return


@rule("not_learning", "examination", serves=_BY_CHANCE)
def not_learning(signals: Signals) -> Iterator[Finding]:
    if signals.training_data.is_ordered:  # each batch would have a constant of its own
        signals.chances.clear()
        return
    if not is_stuck(signals):
        return
    curve, chance = signals.main_loss(), signals.chance()
    assert curve is not None
    seen = "its outputs fit their own targets no better than other samples'"
    if chance is not None:
        seen = f"its loss is {curve.level():.3g}, and a constant prediction's is {chance:.3g}"
    advice = (
        "The loss still falls, slowly: raise the learning rate, or train for longer."
        if curve.is_falling()
        else "Try to overfit one batch, with a tenth of the learning rate and with ten times it. "
        "If that fails, look at the model and the step."
    )
    name = next(iter(signals.networks), "model")
    yield Finding.of(name, f"After {signals.iteration} iterations {seen}.", advice)


@rule("not_generalising", "examination")
def not_generalising(signals: Signals) -> Iterator[Finding]:
    if (lowest := failed_validation(signals)) is not None:
        yield Finding.of(
            next(iter(signals.networks), "model"),
            f"The training loss is {signals.removed():.0%} below a constant prediction's, but the "
            f"validation loss has never been under {lowest[0]:.3g}, and a constant's is "
            f"{lowest[1]:.3g}.",
            "See that both sets' inputs and labels are prepared alike, and are of the same kind. "
            "If they are, the model has too few samples to learn from.",
        )


@rule("wrong_sign", "examination")
def wrong_sign(signals: Signals) -> Iterator[Finding]:
    fits, curve = [Fit(*fit) for _, fit in signals.fits[-3:]], signals.main_loss()
    if len(fits) < 3 or curve is None or (signals.removed() or 0) < 0:
        return
    if all(fit.strength < -0.3 and fit.z < -2 for fit in fits) and curve.level() < curve.first:
        yield Finding.of(
            "loss",
            "The loss falls, while the outputs come to fit their own targets worse than other "
            "samples'.",
            "Check its sign, and the range of what it is given: a score, such as Dice's, is to be "
            "subtracted, and takes probabilities.",
        )


def is_stuck(signals: Signals) -> bool:
    """Whether hardly anything has been learnt, and either the loss is flat or the run is over."""
    curve = signals.main_loss()
    rates = [u.learning_rate for n in signals.networks.values() for _, u in n.updates[-3:]]
    updates = max((network.updates for network in signals.live_networks), default=signals.iteration)
    # Later than the symptoms that may have more to say, and not in a warm-up.
    is_due = signals.iteration >= PATIENCE + 2 * BLOCK and rates[-1:] <= rates[:1]
    if curve is None or not (is_due or signals.is_final) or updates < PATIENCE:
        return False
    if (removed := signals.removed()) is None:
        is_flat = not curve.is_falling() and curve.level() > curve.early - abs(curve.early) / 4
        return is_flat and signals.is_struggling()
    # With soft targets, even the best model may be hardly below a constant.
    is_soft = signals.training_data.targets is not None and not signals.training_data.labels
    least = 0 if is_soft and signals.fits_well() else LITTLE
    return removed < least if signals.is_final else removed < least / 2 and not curve.is_falling()


def failed_validation(signals: Signals) -> tuple[float, float] | None:
    """The lowest validation loss and a constant's, if the model has learnt only its own data."""
    for length, series in (signals.validation or {}).items():
        lowest, chance = min(row[1] for row in series), signals.chance_of(length) or 0
        latest = [row[1] for row in series[-3:]]
        is_late = len(series) >= 3 and series[-1][0] >= PATIENCE and latest[-1] > 0.999 * latest[0]
        # A loss whose own constant is not known may be of another kind, so it must have risen too.
        is_late &= length in signals.validation_chance or latest[-1] > (1 + 3 * LITTLE) * lowest
        least = 3 * LITTLE if min(latest) > chance else LITTLE
        if is_late and lowest > (1 - least) * chance > 0 and (signals.removed() or 0) > 0.3:
            return lowest, chance
    return None


def is_settled(signals: Signals) -> bool:
    """Whether the loss has left a constant prediction's behind, and has not risen since."""
    curve = signals.main_loss()
    if curve is None or not (recent := curve.latest(BLOCK)):
        return True
    has_risen = median(recent) - curve.lowest > max(0.4 * abs(curve.lowest), 0.2 * curve.scale)
    watched = len(signals.fits)  # steps
    if has_risen or watched >= 10 or not signals.is_struggling():
        return not has_risen
    return watched >= 4 and curve.is_falling()


def _by_loss_function(signals: Signals) -> float:
    """A constant's loss over the model's, by the whole loss function if that is known."""
    (network,) = signals.live_networks
    step, roots = network.latest_step, {root.args[0].node for root in signals.named("backward")}
    found: list[Any] = [
        (call.module, *(tensor.values for tensor in call.args))
        for call in signals.named("forward")
        if len(call.args) == 2 and getattr(call.result, "node", None) in roots
    ]
    if step is not None and step.loss_fn is not None:
        found = [(step.loss_fn, network.task.prediction_in(step.output, step.inputs), step.target)]
    given, output, target = found[0]
    if is_torchs(given):
        return math.nan

    def loss_fn(output: Tensor, target: Tensor) -> Any:
        with preserve_state(given, lazily=True), refusing_collectives():
            return total_of(given(output, target))

    own, chance = against_constant(loss_fn, output, target)
    if network.task.loss_fn in (None, given):  # and not this batch's own, as under Mixup
        signals.training_data.loss = loss_fn, bounds_of(output)
    return chance / own


def _by_loss_calls(signals: Signals) -> float:
    """The same by torch's losses, each with the weight that the backward pass has given it."""
    whole = sum(float(root.args[0].values) for root in signals.named("backward"))
    rise = 0.0
    for call, output, target in signals.loss_calls:
        if call.after and not is_linear_in(signals, call, _LINEAR):  # as under a root
            return math.nan
        weights, loss_fn = sum(call.after) if call.after else 1.0, call.as_function()
        own, chance = against_constant(loss_fn, output.values, target.values, weights)
        part = float((call.result.values * weights).sum())
        rise += part * (chance / own - 1)
        if math.isclose(part, whole, rel_tol=1e-2) and call.kwargs.get("reduction") in _REDUCED:
            mean = partial(loss_fn, reduction="mean")
            signals.training_data.loss = mean, bounds_of(output.values)
    return 1 + rise / whole if signals.loss_calls else math.nan


def _written_out(signals: Signals) -> list[tuple[Tensor, Tensor]]:
    """The outputs and targets of a loss such as Dice's.

    Only an output that is like the batch's target is judged.
    """
    forwards = signals.recording.forwards.values() if signals.recording else ()
    output = next(tensors_in([forward.output for forward in forwards]), None)
    target = inputs_and_targets(signals.engine.state.batch)[1]
    if output is None or target is None or output.numel() != target.numel():
        return []
    return [(output.detach(), target.to(output.device))]


def _is_policy_gradient(signals: Signals) -> bool:
    """Whether log-probabilities are multiplied by constants that are like returns."""
    if any(
        call.kwargs.get("reduction") != "none"
        for call, *_ in signals.loss_calls
        if call.name in CLASS_LOSSES
    ):
        return False
    calls = (call for call in signals.calls if call.origin.startswith("torch.distributions"))
    densities = {call.result.node for call in calls if isinstance(call.result, Seen)}
    returns: set[float] = set()
    for call in filter(signals.trains_on, signals.named("mul", "__rmul__")):
        if call.module in signals.modules or call.origin.startswith("torch."):
            continue
        learnt, weight = sorted(call.args[:2], key=lambda t: not getattr(t, "requires_grad", False))
        weight = weight.values if isinstance(weight, Seen) else torch.tensor(weight)
        if weight is None:
            continue
        behind = list(nodes_behind([learnt.node], reach=6))
        is_density = not densities.isdisjoint(behind)
        if is_density or any(type(node).__name__.startswith(_LOGARITHMS) for node in behind):
            values = weight.flatten()[:64].tolist()
            low, high = min(values), max(values)
            # The weights of classes or of samples, and soft targets, have one sign and are small.
            if (
                (low < 0 or high > 1.001)
                if is_density
                else (low < 0 < high or max(-low, high) > 10)
            ):
                returns.update(values)
    if len(returns) != 2 or min(returns) >= 0:
        return len(returns) > 2
    # A mask with a minus sign has two values too, but makes a loss that is above zero.
    return max(returns) > 0 or any(root.args[0].values < 0 for root in signals.named("backward"))
