"""Computing an evaluation's figures again, from its outputs and targets."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ignite.metrics import Accuracy
from torch import Tensor

from ignite_tb_ext._compat.ignite_compat import function_of
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.lockstep import refusing_collectives
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.outputs import numbers_among
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.core import Run
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.engine.evaluator import prediction_and_target
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.functional.chance import against_constant, bounds_of
from ignite_tb_ext.functional.scores import accuracies, areas_under_curve, error_rates, overlaps

_PREFIX = re.compile(r"^(val|valid|validation|test|eval|train)[ _/]?")
_BY_LOSS = ("not_generalising", "overfitting")  # they read the validation loss and its constant
_MARGIN = 0.02
_OVERLAPS: dict[str, tuple[float, float]] = {
    "f1": (0.5, 0.5),
    "dice": (0.5, 0.5),
    "iou": (1, 1),
    "precision": (1, 0),
}
_OVERLAPS |= {"recall": (0, 1), "miou": (1, 1)}
_SCORES: dict[str, Callable[[Tensor, Tensor], Iterator[float]]] = {
    **dict.fromkeys(("acc", "accuracy"), accuracies),
    **dict.fromkeys(("err", "error", "error_rate"), error_rates),
    **dict.fromkeys(("auc", "auroc", "roc_auc"), areas_under_curve),
    **{name: partial(overlaps, extra=a, missed=b) for name, (a, b) in _OVERLAPS.items()},
}


@rule("wrong_metric", "evaluation")
def score_differs(signals: Signals) -> Iterator[Finding]:
    assert signals.evaluator is not None
    if signals.predictions is None or not signals.has_all_predictions or world_size() > 1:
        return
    # Ignite's other metrics may be meant under any name, as top-5 accuracy may under "accuracy".
    kinds = {name: type(metric) for name, metric in Run(signals.evaluator).named_metrics().items()}
    ready = {n for n, kind in kinds.items() if kind is not Accuracy and not is_users(kind)}
    for name, value in numbers_among(signals.evaluator.state.metrics).items():
        read = None if name in ready else _SCORES.get(_PREFIX.sub("", name.lower()))
        readings = list(read(*signals.predictions)) if read else []
        shares = value, value / 100 if value > 1 else value
        if readings and not any(
            min(readings) - _MARGIN <= x <= max(readings) + _MARGIN for x in shares
        ):
            yield Finding.of(
                f"evaluator.{name}",
                f"It reports {value:.3g} as {name!r}, but its outputs give {readings[0]:.3g}.",
                "Take it once over all batches, from the positive class's scores."
                if read is areas_under_curve
                else "Start from zero in each evaluation, compare classes and labels of one shape "
                "and type, count over all batches, and divide once, not as integers.",
            )


@rule("wrong_metric", "examination")
def loss_is_not_finite(signals: Signals) -> Iterator[Finding]:
    """If training has NaN or Inf too, that is the finding."""
    curve = signals.main_loss()
    is_sound = curve and signals.origin is None and all(map(math.isfinite, curve.values[-50:]))
    if is_sound and not all(signals.is_finite.values()):
        yield Finding.of(
            "evaluator",
            "The validation loss is NaN or infinite, while the training loss is finite.",
            "Look for NaN in the validation data and in batch norm's statistics, a batch in which "
            "no target counts, and a sum that overflows in half precision.",
        )


@rule("wrong_metric", "evaluated step", serves=_BY_LOSS)
def note_validation_loss(signals: Signals) -> None:
    """Note the one loss of torch's that the evaluator takes of what it returns, if there is one."""
    assert signals.evaluator is not None
    known, calls = signals.training_data, signals.loss_calls
    known.validation_loss = None
    with suppress(TypeError, ValueError, AttributeError):
        ((call, output, target),) = calls
        returned = prediction_and_target(signals.evaluator.state.output)
        if all(map(Tensor.equal, returned, (output.values, target.values))):
            known.validation_loss = partial(call.as_function(), reduction="mean")


@rule("wrong_metric", "evaluated step", serves=_BY_LOSS)
def note_raw_outputs(signals: Signals) -> None:
    """The training loss of rounded or rescaled outputs would be no validation loss."""
    assert signals.evaluator is not None
    state, signals.training_data.has_raw_outputs = signals.evaluator.state, False
    with suppress(TypeError, ValueError, AttributeError):
        output, target = prediction_and_target(state.output)
        forwards = signals.recording.forwards.values() if signals.recording else ()
        made = [*tensors_in([forward.output for forward in forwards])] or [output]
        given = [*tensors_in(state.batch)]
        is_raw = _is_among(output, made) and _is_among(target, given)
        signals.training_data.has_raw_outputs = is_raw and not output.equal(output.round())


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor.flatten().equal(other.flatten().to(tensor)) for other in others)


@rule("not_generalising", "evaluation", serves=_BY_LOSS)
def note_validation_chance(signals: Signals) -> None:
    """Note a constant's loss by the function of Ignite's `Loss`, whatever that does inside."""
    assert signals.evaluator is not None
    run, state = Run(signals.evaluator), signals.evaluator.state
    loss_fn, length = function_of(run.named_metrics().get(run.loss_metric)), state.epoch_length or 0
    if loss_fn and signals.predictions and length not in signals.validation_chance:
        with suppress(Exception), preserve_state(loss_fn), refusing_collectives():
            own, chance = against_constant(loss_fn, *signals.predictions)
            if chance > 0 and 0.8 < (ratio := state.metrics[run.loss_metric] / own) < 1.25:
                signals.validation_chance[length] = chance * ratio


@rule("wrong_metric", "evaluation", serves=_BY_LOSS)
def loss_differs(signals: Signals) -> Iterator[Finding]:
    """Also notes the loss if none is reported, and a constant prediction's if it is comparable."""
    assert signals.evaluator is not None
    state, name = signals.evaluator.state, Run(signals.evaluator).loss_metric
    reported, length = numbers_among(state.metrics).get(name), state.epoch_length or 0
    trained, bounds = signals.training_data.loss or (None, None)
    taken = signals.training_data.validation_loss if reported is not None else None
    if not (signals.predictions and signals.has_all_predictions and (loss_fn := taken or trained)):
        return
    (output, target), own = signals.predictions, 0.0
    is_same = taken is not None and taken.func is getattr(trained, "func", None)
    is_ignites = function_of(Run(signals.evaluator).named_metrics().get(name)) is not None
    # Ignite's resets itself, and may scale the function; another that has once agreed does not.
    is_comparable = not is_ignites if length in signals.validation_chance else is_same
    with suppress(Exception):
        own, chance = against_constant(loss_fn, output, target)
    if not (own > 0 and (taken or bounds_of(output) == bounds)):
        return
    if reported is None and world_size() == 1 and signals.training_data.has_raw_outputs:
        reported = signals.training_data.computed_loss = own
    if not reported:
        return
    # It may be summed over each sample's values, and be a mean of batches of other sizes.
    if any(0.8 < reported / own / n < 1.25 for n in (1, target.numel() / len(target))):
        if chance > 0:
            signals.validation_chance[length] = chance * reported / own
    elif is_comparable and world_size() == 1:
        yield Finding.of(
            f"evaluator.{name}",
            f"It reports {reported:.3g} as {name!r}, but the mean loss of its {len(output)} "
            f"outputs, in {length} batches, is {own:.3g}.",
            "Start from zero in each evaluation, add up each batch's mean loss times its size, and "
            "divide by the number of samples. Ignite's Loss does, if its function takes the mean.",
        )
