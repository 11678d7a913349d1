"""Whether the outputs come to fit their targets; and if not, whether any model's could."""

import math
from collections.abc import Iterator
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.doctor.digest import SAMPLED, Digest, inputs_and_targets
from ignite_tb_ext.doctor.recording import CLASS_LOSSES, Call, Seen
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.series import BLOCK, remember
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.doctor.watched_step import CannotRunError
from ignite_tb_ext.functional.fit import Fit, fit_of, neighbours_fit

PATIENCE = 150  # updates; some tasks begin with a plateau
_LOGARITHMS = ("LogSoftmax", "LogBackward", "Logsumexp", "NllLoss")


@rule("not_learning", "step")
def note_fit(signals: Signals) -> None:
    """Note how well the outputs fit, and whether the loss is a policy gradient's."""
    pairs = [(output.values, target.values) for _, output, target in signals.loss_calls]
    fits = [
        fit
        for output, target in pairs or _written_out(signals)
        if output is not None and target is not None and (fit := fit_of(output, target))
    ]
    if fits:
        remember(signals.fits, signals.iteration, (max(fits).strength, max(fits).samples))
        signals.beats_guessing = any(map(_beats_guessing, signals.loss_calls))
    signals.is_surrogate |= _is_policy_gradient(signals)


@rule("not_learning", "examination")
def not_learning(signals: Signals) -> Iterator[Finding]:
    if signals.is_surrogate or not signals.fits:
        raise CannotRunError("no output was seen to be compared with a target")
    # Later than the rules, which may have more to say.
    is_due = signals.is_final or signals.iteration >= PATIENCE + 2 * BLOCK
    if is_due and _is_stuck(signals):
        seen = (
            f"After {signals.iteration} iterations its outputs fit their own targets no better "
            "than other samples', and the loss is flat."
        )
        if (_in_training_set(signals) or Fit(0, 0)).z > 6:
            seen += " A sample's nearest neighbours do predict its target, so it can be learnt."
        yield Finding.of(
            next(iter(signals.networks), "model"),
            seen,
            "Try another learning rate, and try to overfit one batch. If that fails too, look at "
            "the model and the step.",
        )


@rule("labels_unrelated", "examination")
def labels_unrelated(signals: Signals) -> Iterator[Finding]:
    if _are_unrelated(signals):
        yield Finding.of(
            "data",
            "Similar inputs have no more similar targets than any others, and what the model has "
            "learnt does not carry over to new samples.",
            "See whether inputs and labels were shuffled, sorted or filtered apart, and look at a "
            "few pairs.",
        )


@rule("wrong_sign", "examination")
def wrong_sign(signals: Signals) -> Iterator[Finding]:
    fits, curve = [Fit(*fit) for _, fit in signals.fits[-3:]], signals.main_loss()
    if len(fits) < 3 or curve is None or signals.is_surrogate:
        return
    if (
        all(fit.strength < -0.3 and fit.z < -2 for fit in fits)
        and median(curve.latest(BLOCK) or [math.inf]) < curve.first
    ):
        yield Finding.of(
            "loss",
            "The loss falls, while the outputs come to fit their own targets worse than other "
            "samples'.",
            "Check its sign: a score, such as Dice's or a log-likelihood, is to be subtracted.",
        )


@rule("labels_unrelated", "evaluation")
def validation_labels(signals: Signals) -> Iterator[Finding]:
    """Notes how the evaluator's outputs fit, and compares its labels with the training set's."""
    training, validation = signals.training_data, signals.validation_data
    fit = None if signals.predictions is None else fit_of(*signals.predictions)
    if fit is None or validation is None or fit.samples < 64:
        return
    rounds = [row for row in signals.memory.generalises if row[0] == signals.iteration]
    signals.memory.generalises = [*rounds, (signals.iteration, fit.z)]
    if signals.memory.scale_differs:  # then no sample is like a training sample
        return
    own, theirs = _in_training_set(signals), _neighbours(validation)
    across = _neighbours(validation, training) if own and own.z > 6 else None
    learnt = [Fit(*row).strength for _, row in signals.fits[-2:]]
    if own is None or across is None or not learnt or min(learnt) < 0.5:
        return
    if across.strength < 0.5 * own.strength and fit.strength < 0.5 * min(learnt):
        yield Finding.of(
            "data",
            "Validation samples do not have the labels of the training samples that are like them"
            + (", although they agree among themselves." if theirs and theirs.z > 6 else "."),
            "Number the classes once for both sets, and prepare both sets' inputs in the same way.",
        )


def is_settled(signals: Signals) -> bool:
    """Whether another watched step would tell nothing new of the fit."""
    curve = signals.main_loss()
    recent = curve.latest(BLOCK) if curve else []
    if curve is None or not recent or signals.is_surrogate:
        return True
    has_risen = median(recent) - curve.lowest > max(0.4 * abs(curve.lowest), 0.2 * curve.scale)
    is_open = bool(signals.fits) and not signals.fits_well() and len(signals.fits) < 10
    return not has_risen and not is_open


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


def _beats_guessing(loss: tuple[Call, Seen, Seen]) -> bool:
    call, output, target = loss[0], loss[1].values, loss[2].values
    if output is None or target is None:
        return False
    if call.name in CLASS_LOSSES and call.result.values is not None:
        return float(call.result.values.mean()) < 0.75 * math.log(
            output.shape[min(1, output.ndim - 1)]
        )
    if output.shape != target.shape or target.numel() < 2:
        return False
    output = output.sigmoid() if call.name.endswith("logits") else output
    return float((output - target).float().square().mean()) < 0.75 * float(target.float().var())


def _is_stuck(signals: Signals) -> bool:
    curve = signals.main_loss()
    # Not those of a long warm-up, after which the model may have learnt all that there is.
    since = signals.iteration - PATIENCE - BLOCK
    fits = [Fit(*fit) for at, fit in signals.fits[-8:] if at >= since]
    rates = [u.learning_rate for n in signals.networks.values() for _, u in n.updates[-3:]]
    updates = max((network.updates for network in signals.live_networks), default=signals.iteration)
    if curve is None or updates < PATIENCE or sum(fit.samples for fit in fits) < 96:
        return False
    values = curve.latest(PATIENCE - BLOCK)
    if len(values) < 4 * BLOCK or (rates and rates[-1] > rates[0]):
        return False
    before, now = median(values[: 2 * BLOCK]), median(values[-2 * BLOCK :])
    is_flat = before - now < 0.03 * abs(before) and curve.lowest > now - 0.25 * abs(now)
    return is_flat and sum(fit.z for fit in fits) / math.sqrt(len(fits)) < 3


def _are_unrelated(signals: Signals) -> bool:
    """Whether labels and inputs are unrelated.

    By the data alone this cannot be told from a hard task, so the model must have failed too.
    """
    rounds = signals.memory.generalises
    has_failed = bool(rounds) and rounds[0][0] >= PATIENCE and min(z for _, z in rounds) < 3
    if not (has_failed or _is_stuck(signals)):
        return False
    data = _in_training_set(signals)
    return data is not None and len(set(signals.training_data.hashes)) >= 128 and data.z < 3


def _in_training_set(signals: Signals) -> Fit | None:
    """How well neighbours predict its targets. It is kept until the sample grows."""
    size = 0 if signals.training_data.features is None else len(signals.training_data.features)
    if signals.memory.neighbours[:1] != [size]:
        signals.memory.neighbours = [size, *(_neighbours(signals.training_data) or ())]
    return Fit(*fit) if (fit := signals.memory.neighbours[1:]) else None


def _neighbours(digest: Digest, known: Digest | None = None) -> Fit | None:
    classes = sorted({*digest.labels[:SAMPLED], *(known or digest).labels[:SAMPLED]})

    def rows(of: Digest) -> tuple[Tensor, Tensor] | None:
        if of.features is None or of.targets is None:
            return None
        if not of.labels:
            return of.features, of.targets
        indices = torch.searchsorted(
            torch.tensor(classes), torch.tensor(of.labels[: len(of.features)])
        )
        return of.features, F.one_hot(indices, len(classes)).float()

    own, others = rows(digest), rows(known or digest)
    if own is None or others is None or [t.shape[1] for t in own] != [t.shape[1] for t in others]:
        return None
    if len(own[0]) != len(own[1]) or len(others[0]) != len(others[1]):
        return None
    return neighbours_fit(*own, others if known else None)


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
            # The weights of classes or of samples are positive too, and seldom large.
            if min(values) < 0 or max(values) > (1.001 if is_density else 10):
                returns.update(values)
    return len(returns) > 2
