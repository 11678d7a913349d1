"""What reaches the loss function."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ignite_tb_ext._torch.autograd import leaf_of
from ignite_tb_ext.doctor.digest import inputs_and_targets
from ignite_tb_ext.doctor.recording import BINARY_LOSSES, REGRESSION_LOSSES, Call, Seen
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.signals import Signals

_RANGES = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1), "Relu": (0, math.inf)}
# The calls that want raw scores, since they squash them by themselves.
_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits", "log_softmax")


@rule("activation_before_loss", "step", "evaluated step")
def activation_before_loss(signals: Signals) -> Iterator[Finding]:
    calls = list(filter(signals.trains_on, signals.named(*_TAKE_LOGITS)))
    calls += [c for c, *_ in signals.loss_calls if signals.evaluator and c.name in _TAKE_LOGITS]
    for call, scores, _ in signals.loss_calls:  # or by way of a sigmoid of the user's own
        kind, last = signals.producer(scores)
        calls += [last] if last and kind == "Sigmoid" and call.name in BINARY_LOSSES else []
    for call in filter(signals.trains_on, signals.named("sigmoid", "softmax")):
        is_second = signals.producer(call.args[0])[0] in ("Sigmoid", "Softmax")
        calls += [call] if is_second and call.module not in signals.modules else []
    for call in calls:
        scores = call.argument(0, "input")
        kind, last = signals.producer(scores)
        if kind not in _RANGES and _are_probabilities(scores) and call.name == "cross_entropy":
            kind, last = "Softmax", None  # such as a mean of several, or one written out
        is_large = scores.values is not None and scores.values.numel() >= 32
        if (
            call.name.endswith("logits")
            and is_large
            and signals.evaluator
            and 0 <= scores.values.min() < 0.1 < 0.9 < scores.values.max() <= 1
        ):
            kind = "Sigmoid"  # an evaluation has no graph
        if kind in _RANGES:
            yield Finding.of(
                signals.where(last),
                f"{call.name} takes logits, but is given the output of a {kind.lower()}, which "
                "limits how sure the model can become, and weakens its gradient.",
                f"Remove that {kind.lower()}, and apply it only where you predict.",
                (last or call).line,
            )


@rule("not_log_probabilities", "step", "evaluated step")
def not_log_probabilities(signals: Signals) -> Iterator[Finding]:
    for call, scores, _ in signals.loss_calls:
        is_lookup = call.kwargs.get("reduction") == "none" and call.name == "nll_loss"
        if call.name not in ("nll_loss", "kl_div", "ctc_loss") or is_lookup:
            continue
        is_output = scores.requires_grad or signals.evaluator is not None
        if not is_output or not (top := float(scores.values.amax())) > 1e-2:
            continue
        kind = "probabilities" if 0 <= float(scores.values.amin()) <= top <= 1 else "raw scores"
        instead = ", or use cross_entropy on the logits" * (call.name == "nll_loss")
        yield Finding.of(
            signals.where(call),
            f"{call.name} takes log-probabilities, but is given {kind}, up to {top:.3g}.",
            f"Apply log_softmax to the logits{instead}.",
            call.line,
        )


@rule("softmax_axis", "step")
def softmax_axis(signals: Signals) -> Iterator[Finding]:
    for call in filter(signals.trains_on, signals.named("softmax", "log_softmax")):
        scores, axis = call.args[0], call.argument(1, "dim")
        is_scored = signals.producer(scores)[0] in ("Addmm", "Mm", "Convolution", "Tanh")
        if isinstance(axis, int) and scores.shape and scores.shape[axis] == 1 and is_scored:
            yield Finding.of(
                signals.where(call),
                f"{call.name} runs over a dimension of size 1, of {list(scores.shape)}, so its "
                "result is constant, and nothing before it learns.",
                "Choose the dimension that has the alternatives. For one score, use a sigmoid.",
                call.line,
            )
    for call, scores, _ in signals.loss_calls:
        if call.name == "cross_entropy" and scores.shape[1:2] == (1,):
            yield Finding.of(
                signals.where(call),
                f"cross_entropy is given one class, in {list(scores.shape)}, so it is always 0.",
                "Give the model an output for each class, or use binary_cross_entropy_with_logits.",
                call.line,
            )
        kind, last = signals.producer(scores)
        if call.name not in ("nll_loss", "ctc_loss") or kind != "LogSoftmax" or last is None:
            continue
        axis = 1 if call.name == "nll_loss" else 2
        if len(scores.shape) > axis and scores.values.logsumexp(axis).abs().amax() > 0.1:
            yield Finding.of(
                signals.where(last),
                f"log_softmax runs over dimension {last.argument(1, 'dim')}, and not over the "
                f"classes: the probabilities that {call.name} gets do not add up to 1.",
                "Pass the dimension that has the classes.",
                last.line,
            )


@rule("broadcast_loss", "step", "evaluated step")
def broadcast_loss(signals: Signals) -> Iterator[Finding]:
    pairs = [row for row in signals.loss_calls if row[0].name in REGRESSION_LOSSES]
    for call in filter(signals.trains_on, signals.named("sub", "mul")):
        one, other = (*call.args, None)[:2]
        if (
            not (isinstance(one, Seen) and isinstance(other, Seen))
            or call.module in signals.modules
        ):
            continue
        # Pairwise losses compare outputs with outputs, or are written with two new dimensions.
        sizes = math.prod(one.shape), math.prod(other.shape)
        is_pairwise = one.requires_grad == other.requires_grad or len(one.shape) == len(other.shape)
        pairs += [] if is_pairwise or sizes[0] != sizes[1] else [(call, one, other)]
    for call, one, other in pairs:
        shape = torch.broadcast_shapes(one.shape, other.shape)
        smaller, larger = sorted((math.prod(one.shape), math.prod(other.shape)))
        is_square = len(shape) == 2 and shape[0] == shape[1] == smaller < larger
        if math.prod(shape) > larger or is_square:
            yield Finding.of(
                signals.where(call),
                f"{call.name} is given shapes {list(one.shape)} and {list(other.shape)}, which "
                f"broadcast to {list(shape)}: each output meets every sample's target.",
                "Give both the same shape, with squeeze or unsqueeze.",
                call.line,
            )


@rule("swapped_arguments", "step")
def swapped_arguments(signals: Signals) -> Iterator[Finding]:
    for call, scores, target in signals.loss_calls:
        is_asymmetric = call.name in BINARY_LOSSES or call.name == "cross_entropy"
        if is_asymmetric and target.requires_grad and not scores.requires_grad:
            yield Finding.of(
                signals.where(call),
                f"{call.name} has the model's output as its target, and a constant as its input.",
                "Swap the two: the output comes first.",
                call.line,
            )


@rule("target_range", "step")
def target_range(signals: Signals) -> Iterator[Finding]:
    for call, scores, target in signals.loss_calls:
        if not target.dtype.is_floating_point or not scores.requires_grad or 0 in target.shape:
            continue
        if trouble := _bad_distribution(call, target.values):
            yield Finding.of(signals.where(call), *trouble, call.line)
        kind, last = signals.producer(scores)
        if call.name in BINARY_LOSSES and kind == "Softmax" and len(target.shape) == 2:
            if float((target.values.sum(1) > 1.5).float().mean()) > 0.1:
                seen = "A sample can have several labels, but a softmax makes them compete."
                yield Finding.of(signals.where(last), seen, "Use a sigmoid.", (last or call).line)
        elif call.name in REGRESSION_LOSSES and kind in _RANGES:
            (low, high), values = _RANGES[kind], target.values
            margin = 0.2 * float(values.std()) if values.numel() > 1 else math.inf
            share = float(((values < low - margin) | (values > high + margin)).float().mean())
            if share > 0.1:
                yield Finding.of(
                    signals.where(last),
                    f"The model ends in a {kind.lower()}, which cannot reach {share:.0%} of the "
                    f"targets: they lie between {values.amin():.3g} and {values.amax():.3g}.",
                    f"Remove that {kind.lower()}, or scale the targets to its range.",
                    (last or call).line,
                )


def _bad_distribution(call: Call, target: Tensor) -> tuple[str, str] | None:
    low, high = float(target.amin()), float(target.amax())
    # Targets that are to be ignored are masked after a loss that is not reduced.
    is_masked = call.kwargs.get("reduction") == "none" or call.kwargs.get("weight") is not None
    wants_shares = call.name in BINARY_LOSSES or call.name in ("cross_entropy", "kl_div")
    if not wants_shares or call.kwargs.get("log_target"):
        return None
    if (low < -0.01 or high > 1.3) and (call.name == "kl_div" or not is_masked):
        return (
            f"{call.name} takes targets from 0 to 1, but they run from {low:.3g} to {high:.3g}.",
            "Make them probabilities"
            + (", or pass log_target=True." if call.name == "kl_div" else ", such as 0 and 1."),
        )
    if call.name != "cross_entropy":
        return None
    sums = target.sum(min(1, target.ndim - 1))
    if float(((sums - 1).abs() > 0.05).float().mean()) < 0.25 or is_masked:
        return None
    return (
        f"cross_entropy takes float targets as probabilities along dimension 1 of "
        f"{list(target.shape)}, but they add up to {sums.amin():.3g} to {sums.amax():.3g}.",
        "Put the classes on dimension 1. If a sample can have several, or there is one output, use "
        "binary_cross_entropy_with_logits.",
    )


@rule("ignored_class", "step")
def ignored_class(signals: Signals) -> Iterator[Finding]:
    """Find an `ignore_index` that is a class.

    In a sequence or a mask, a low index may stand for padding. One label for a sample cannot.
    """
    labels = inputs_and_targets(signals.engine.state.batch)[1]
    if labels is None or labels.ndim != 1:
        return
    for call, scores, target in signals.loss_calls:
        index = call.kwargs.get("ignore_index", -1)
        is_class = len(scores.shape) == 2 and 0 <= index < scores.shape[1]
        if is_class and target.shape == labels.shape and bool((target.values == index).any()):
            yield Finding.of(
                signals.where(call),
                f"{call.name} has ignore_index={index}, so the model never learns class {index}.",
                "Leave ignore_index out, and label the samples that are to be ignored -100.",
                call.line,
            )


@rule("detached_loss", "step")
def detached_loss(signals: Signals) -> Iterator[Finding]:
    passes, leaves = signals.named("backward"), set(map(leaf_of, signals.reached))
    trained = (p for network in signals.trained() for p in network.parameters.values())
    is_cut = leaves.isdisjoint(trained) and not any(isinstance(p, nn.Parameter) for p in leaves)
    # Reentrant checkpointing makes its part of the graph only during the backward pass.
    if passes and is_cut and not any("Checkpoint" in type(n).__name__ for n in signals.reached):
        yield Finding.of(
            "loss",
            "The backward pass reaches no parameter: the loss is cut off from the model, by an "
            "argmax, a rounding to integers, .item(), .data, numpy or a new tensor.",
            "Compute it from the model's output with differentiable torch operations only, and do "
            "not set requires_grad on it.",
            passes[0].line,
        )


@rule("detached_term", "step")
def detached_term(signals: Signals) -> Iterator[Finding]:
    """A constant that is added to the loss, and is another at each step."""
    before = signals.memory.terms
    now: dict[str, float] = {}
    for call in filter(signals.trains_on, signals.named("add", "add_", "__radd__")):
        if call.line and not call.result.shape and is_linear_in(signals, call):
            constants = [t.values if isinstance(t, Seen) else t for t in call.args[:2]]
            for value in (value for value in constants if value is not None):
                now[call.line] = now.get(call.line, 0) + float(value)
    signals.memory.terms = now
    for line, value in now.items():
        if math.isfinite(value) and before.get(line, value) != value:
            yield Finding.of(
                "loss",
                f"A term of the loss ({before[line]:.3g}, and now {value:.3g}) has no "
                "gradient, so it changes the figure and not the training.",
                "Compute it without .item(), .data, detach(), numpy or torch.tensor().",
                line,
            )


def is_linear_in(signals: Signals, call: Call, others: tuple[str, ...] = ()) -> bool:
    """Whether only sums, scalings and these `others` lie between the call and a backward pass."""
    waiting, seen = [root.args[0].node for root in signals.named("backward")], set()
    for node in waiting:  # the list grows
        if node is call.result.node:
            return True
        if node in seen:
            continue
        seen.add(node)
        if type(node).__name__.startswith(("Add", "Mul", *others)):
            waiting += [earlier for earlier, _ in node.next_functions]
        elif type(node).__name__.startswith("Div"):
            waiting.append(node.next_functions[0][0])
    return False


def _are_probabilities(scores: Seen) -> bool:
    if scores.values is None or len(scores.shape) < 2 or scores.shape[1] < 2 or 0 in scores.shape:
        return False
    return bool(scores.values.amin() >= 0 and (scores.values.sum(1) - 1).abs().amax() < 1e-2)
