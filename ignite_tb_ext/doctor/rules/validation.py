"""Whether validation measures the model that is being trained, on data that are like its own."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, pstdev

import torch
from torch import Tensor

from ignite_tb_ext._compat.torch_compat import Dropout
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.core import Run
from ignite_tb_ext.doctor.digest import Digest, inputs_and_targets
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.rules.learning import failed_validation
from ignite_tb_ext.doctor.rules.step import depends_on_mode, is_active_dropout
from ignite_tb_ext.doctor.signals import Signals


@rule("validating_in_train_mode", "evaluated step")
def validating_in_train_mode(signals: Signals) -> Iterator[Finding]:
    """Monte Carlo dropout calls the model several times, or on a batch that it has repeated."""
    assert signals.evaluator is not None
    samples = inputs_and_targets(signals.evaluator.state.batch)[0][:1]
    for network, forward in signals.forwards():
        given = next(tensors_in((forward.args, forward.kwargs)), None)
        is_repeated = given is not None and any(len(given) >= 2 * len(x) for x in samples)
        is_meant = forward.count > 1 or is_repeated or network.name == "generator"
        called = (call.module for call in forward.calls if call.name == "forward")
        active = next((m for m in called if m and m.training and depends_on_mode(m)), None)
        dropouts = [call for call in forward.calls if is_active_dropout(call)]
        if forward.training and (active or dropouts):
            yield Finding.of(
                network.name,
                "It is validated in train mode, so dropout is on, and batch norm goes by each "
                "validation batch, and learns from it.",
                "Call model.eval() at the start of the evaluator's step.",
                forward.line,
                harmless=is_meant or bool(signals.dry_run and signals.dry_run.may_set_modes[1]),
            )
        elif dropouts and dropouts[0].module not in signals.modules:
            yield Finding.of(
                network.name,
                "A dropout layer that is not among its modules stays on in eval mode.",
                "Make it in __init__, as an attribute of the model.",
                dropouts[0].line,
                harmless=is_meant,
            )
        elif dropouts and not isinstance(dropouts[0].module, Dropout):
            yield Finding.of(
                signals.where(dropouts[0]),
                f"F.{dropouts[0].name} stays on in eval mode.",
                "Pass training=self.training, or use an nn.Dropout.",
                dropouts[0].line,
                harmless=is_meant,
            )


@rule("validation_leak", "evaluated step")
def trains_on_validation(signals: Signals) -> Iterator[Finding]:
    for network in signals.trained():
        for call in signals.named("step"):
            if call.args[0] in network.optimizers and not _is_training_data(signals):
                yield Finding.of(
                    network.name,
                    "Its optimizer steps during validation, so it learns the validation data.",
                    "Take backward() and step() out of the evaluator's step.",
                    call.line,
                )


@rule("validating_other_model", "examination")
def other_model(signals: Signals) -> Iterator[Finding]:
    curve = signals.main_loss()
    for series in (signals.validation or {}).values() if curve else ():
        _, losses, training = zip(*series[-3:], strict=True)
        if len(series) >= 3 and len(set(losses)) == 1 and _keeps_falling(training):
            yield Finding.of(
                next(iter(signals.networks), "model"),
                f"The validation loss has been exactly {losses[0]:.4g} three times, while the "
                f"training loss fell from {training[0]:.3g} to {training[-1]:.3g}.",
                "The evaluator has another model than the trainer, or loads old weights into it.",
            )


@rule("validating_other_model", "evaluated step", "examination")
def calls_other_model(signals: Signals) -> Iterator[Finding]:
    """A copy or an average may be meant, so it must have failed where the trained one has not."""
    if signals.evaluator is not None:
        called = {call.module for call in signals.named("forward")}
        signals.memory.other_model = bool(called) and called.isdisjoint(signals.modules)
    elif signals.memory.other_model and failed_validation(signals):
        yield Finding.of(
            next(iter(signals.networks), "model"),
            "The evaluator calls another model than the one that is trained, and that one does no "
            "better than a constant prediction.",
            "Load the trained weights into it, with load_state_dict. If it is an average, see "
            "that it is updated, and lower its decay.",
        )


def _keeps_falling(losses: tuple[float, ...]) -> bool:
    return losses[-1] < 0.8 * losses[0] and all(new < 0.97 * old for old, new in pairwise(losses))


@rule("validation_leak", "evaluation")
def note_overlap(signals: Signals) -> None:
    """Scripts evaluate on their training set too, so `leak` waits for all of a round's data."""
    training, validation = signals.training_data, signals.validation_data
    if not (training.batches and validation.batches):
        return
    known, length = set(training.hashes), signals.epoch_length or training.batches
    hits = sum(sample in known for sample in validation.hashes if sample)  # 0: all seen were 0
    share = min(hits / len(validation.hashes) * max(length / training.batches, 1), 1)
    # Few tokens or categories are often equal by chance, which shows within the training set too.
    is_telling = training.is_continuous or len(known) > 0.95 * len(training.hashes)
    # A graph that is one batch has all its nodes in both.
    is_telling &= len(known) > len(training.hashes) / training.batches
    is_leak = is_telling and hits >= 5 and share > (0.1 if training.is_continuous else 0.5)
    rounds = [row for row in signals.memory.overlaps if row[0] == signals.iteration]
    row = signals.iteration, is_leak, _is_training_data(signals), hits, len(validation.hashes)
    signals.memory.overlaps = [*rounds, row]


@rule("validation_leak", "examination")
def leak(signals: Signals) -> Iterator[Finding]:
    rounds = signals.memory.overlaps
    if rounds and all(is_leak for _, is_leak, *_ in rounds):
        _, _, is_meant, hits, count = min(rounds, key=lambda row: row[2])
        yield Finding.of(
            "data",
            f"{hits} of the first {count} validation samples are also training samples, so the "
            "validation figures are too good.",
            "Split the data before you copy, oversample or augment them, and check both loaders.",
            harmless=is_meant,
        )


@rule("validation_differs", "step", "evaluated step", serves=("target_in_inputs",))
def note_preparation(signals: Signals) -> None:
    """The factor and the offset by which a step has made the model's input of the batch's."""
    forwards = signals.recording.forwards.values() if signals.recording else ()
    given = next(tensors_in([(forward.args, forward.kwargs) for forward in forwards]), None)
    batch = (signals.evaluator or signals.engine).state.batch
    raw, found = next(iter(inputs_and_targets(batch)[0]), None), None
    if given is not None and raw is not None and given.numel() == raw.numel() > 1:
        (size, mean), (raw_size, raw_mean) = map(_std_mean, (given, raw))
        if raw_size and math.isfinite(size + raw_size):
            found = size / raw_size, mean - raw_mean * size / raw_size
    signals.memory.preparation[bool(signals.evaluator)] = found


@rule("validation_differs", "evaluation")
def scale_differs(signals: Signals) -> Iterator[Finding]:
    digests, maps = (signals.training_data, signals.validation_data), signals.memory.preparation
    if not all(digest.moments for digest in digests) or len(digests[1].hashes) < 16:
        return
    (mean, size, wobble), (other_mean, other_size, _) = (
        _moments(digest, *((1, 0) if affine is None or None in maps else affine))
        for digest, affine in zip(digests, maps, strict=True)
    )
    low, high = sorted((size, other_size))
    # Batches of the training set that differ among themselves allow for as much.
    is_shifted = abs(mean - other_mean) > 0.7 * high + 3 * wobble
    sizes = [std for _, std in digests[0].moments]
    if low and (is_shifted or high / low > 1.6 * (1 + 2 * pstdev(sizes) / (fmean(sizes) or 1))):
        yield Finding.of(
            "input",
            f"The model's inputs are {mean:.3g} ± {size:.3g} in training, and {other_mean:.3g} ± "
            f"{other_size:.3g} in validation.",
            "Scale and normalise both in the same way, with the training set's statistics. If "
            "they are, the data have drifted: model their differences, or scale each window.",
        )


@rule("validation_differs", "evaluation")
def augmented(signals: Signals) -> Iterator[Finding]:
    validation = signals.validation_data
    if len(set(validation.labels)) < 2 or validation.dimensions != 4:
        return
    earlier = signals.training_data.validation_hashes
    before = earlier.setdefault(tuple(validation.labels), validation.views)
    # A partner that is drawn at random changes, but not its anchor.
    pairs = zip(before, validation.views, strict=False)
    changed = fmean(set(old).isdisjoint(new) for old, new in pairs)
    if changed > 0.25 and not _is_training_data(signals) and not _is_part_of_training(signals):
        yield Finding.of(
            "data",
            f"{changed:.0%} of the validation pictures differ from one evaluation to the next.",
            "Give the validation set a transform with no random augmentation. Subsets share "
            "their data set's.",
        )


def _is_part_of_training(signals: Signals) -> bool:
    """Whether its samples are among the trainer's, by their indices."""
    assert signals.evaluator is not None
    own, trainers = (
        getattr(e.state.dataloader, "dataset", None) for e in (signals.evaluator, signals.engine)
    )
    return own is not None and (own is trainers or getattr(own, "dataset", own) is trainers)


def _is_training_data(signals: Signals) -> bool:
    """Whether the user has asked for figures on the training set."""
    assert signals.evaluator is not None
    if signals.dry_run is not None:
        return signals.dry_run.evaluates_training_data
    is_same = signals.evaluator.state.dataloader is signals.loader
    return is_same or "train" in (Run(signals.evaluator).name or "")


def _std_mean(tensor: Tensor) -> list[float]:
    return torch.stack(torch.std_mean(tensor.detach().float())).tolist()


def _moments(digest: Digest, factor: float, offset: float) -> tuple[float, float, float]:
    """The mean, the standard deviation, and that of the batches' means."""
    means, sizes = zip(*digest.moments, strict=True)
    size = math.hypot(math.sqrt(fmean(size**2 for size in sizes)), pstdev(means))
    return fmean(means) * factor + offset, size * factor, pstdev(means) * factor
