"""Whether validation measures the model that is being trained, on data that are like its own."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, pstdev

import torch
from torch import Tensor

from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.torch_compat import Dropout
from ignite_tb_ext.core import Run
from ignite_tb_ext.observe.doctor.checks.step import depends_on_mode, is_active_dropout
from ignite_tb_ext.observe.doctor.digest import Digest, inputs_and_targets
from ignite_tb_ext.observe.doctor.evidence import CannotRunError, Check, Evidence, Sign


def validating_in_train_mode(evidence: Evidence) -> Iterator[Sign]:
    """Monte Carlo dropout calls the model several times, or on a batch that it has repeated."""
    assert evidence.evaluator is not None
    samples = inputs_and_targets(evidence.evaluator.state.batch)[0][:1]
    for network, forward in evidence.forwards():
        given = next(tensors_in((forward.args, forward.kwargs)), None)
        is_repeated = given is not None and any(len(given) >= 2 * len(x) for x in samples)
        is_meant = forward.count > 1 or is_repeated or network.name == "generator"
        called = (call.module for call in forward.calls if call.name == "forward")
        active = next((m for m in called if m and m.training and depends_on_mode(m)), None)
        dropouts = [call for call in forward.calls if is_active_dropout(call)]
        if forward.training and (active or dropouts):
            yield Sign(
                network.name,
                "It is validated in train mode, so dropout is on, and batch norm goes by each "
                "validation batch, and learns from it.",
                "Call model.eval() at the start of the evaluator's step.",
                forward.line,
                harmless=is_meant or bool(evidence.dry_run and evidence.dry_run.may_set_modes[1]),
            )
        elif dropouts and dropouts[0].module not in evidence.modules:
            yield Sign(
                network.name,
                "A dropout layer that is not among its modules stays on in eval mode.",
                "Make it in __init__, as an attribute of the model.",
                dropouts[0].line,
                harmless=is_meant,
            )
        elif dropouts and not isinstance(dropouts[0].module, Dropout):
            yield Sign(
                evidence.where(dropouts[0]),
                f"F.{dropouts[0].name} stays on in eval mode.",
                "Pass training=self.training, or use an nn.Dropout.",
                dropouts[0].line,
                harmless=is_meant,
            )


def trains_on_validation(evidence: Evidence) -> Iterator[Sign]:
    for network in evidence.trained():
        for call in evidence.named("step"):
            if call.args[0] in network.optimizers and not _is_training_data(evidence):
                yield Sign(
                    network.name,
                    "Its optimizer steps during validation, so it learns the validation data.",
                    "Take backward() and step() out of the evaluator's step.",
                    call.line,
                )


def other_model(evidence: Evidence) -> Iterator[Sign]:
    curve = evidence.signals.main_loss()
    for series in (evidence.signals.validation or {}).values() if curve else ():
        _, losses, training = zip(*series[-3:], strict=True)
        if len(series) >= 3 and len(set(losses)) == 1 and _keeps_falling(training):
            yield Sign(
                next(iter(evidence.signals.networks), "model"),
                f"The validation loss has been exactly {losses[0]:.4g} three times, while the "
                f"training loss fell from {training[0]:.3g} to {training[-1]:.3g}.",
                "The evaluator has another model than the trainer, or loads old weights into it.",
            )


def _keeps_falling(losses: tuple[float, ...]) -> bool:
    return losses[-1] < 0.8 * losses[0] and all(new < 0.97 * old for old, new in pairwise(losses))


def note_overlap(evidence: Evidence) -> Iterator[Sign]:
    """Scripts evaluate on their training set too, so `leak` waits for all of a round's data."""
    training, validation = _digests(evidence)
    known, length = set(training.hashes), evidence.epoch_length or training.batches
    hits = sum(sample in known for sample in validation.hashes)
    share = min(hits / len(validation.hashes) * max(length / training.batches, 1), 1)
    # Few tokens or categories are often equal by chance, which shows within the training set too.
    is_telling = training.is_continuous or len(known) > 0.95 * len(training.hashes)
    # A graph that is one batch has all its nodes in both.
    is_telling &= len(known) > len(training.hashes) / training.batches
    is_leak = is_telling and hits >= 5 and share > (0.1 if training.is_continuous else 0.5)
    iteration, rounds = evidence.iteration, evidence.memory.get("overlaps", [])
    rounds = [row for row in rounds if row[0] == iteration]
    row = iteration, is_leak, _is_training_data(evidence), hits, len(validation.hashes)
    evidence.memory["overlaps"] = [*rounds, row]
    return iter(())


def leak(evidence: Evidence) -> Iterator[Sign]:
    rounds = evidence.memory.get("overlaps", [])
    if rounds and all(is_leak for _, is_leak, *_ in rounds):
        _, _, is_meant, hits, count = min(rounds, key=lambda row: row[2])
        yield Sign(
            "data",
            f"{hits} of the first {count} validation samples are also training samples, so the "
            "validation figures are too good.",
            "Split the data before you copy, oversample or augment them, and check both loaders.",
            harmless=is_meant,
        )


def note_preparation(evidence: Evidence) -> Iterator[Sign]:
    """The factor and the offset by which a step has made the model's input of the batch's."""
    forwards = evidence.recording.forwards.values() if evidence.recording else ()
    given = next(tensors_in([(forward.args, forward.kwargs) for forward in forwards]), None)
    batch = (evidence.evaluator or evidence.engine).state.batch
    raw, found = next(iter(inputs_and_targets(batch)[0]), None), None
    if given is not None and raw is not None and given.numel() == raw.numel() > 1:
        (size, mean), (raw_size, raw_mean) = map(_std_mean, (given, raw))
        if raw_size and math.isfinite(size + raw_size):
            found = size / raw_size, mean - raw_mean * size / raw_size
    evidence.memory.setdefault("preparation", [None, None])[bool(evidence.evaluator)] = found
    return iter(())


def scale_differs(evidence: Evidence) -> Iterator[Sign]:
    digests, maps = _digests(evidence), evidence.memory.get("preparation", [None, None])
    if not all(digest.moments for digest in digests) or len(digests[1].hashes) < 16:
        return
    (mean, size, wobble), (other_mean, other_size, _) = (
        _moments(digest, *((1, 0) if None in maps else affine))
        for digest, affine in zip(digests, maps, strict=True)
    )
    low, high = sorted((size, other_size))
    # Batches of the training set that differ among themselves allow for as much.
    is_shifted = abs(mean - other_mean) > 0.7 * high + 3 * wobble
    sizes = [std for _, std in digests[0].moments]
    if low and (is_shifted or high / low > 1.6 * (1 + 2 * pstdev(sizes) / (fmean(sizes) or 1))):
        evidence.memory["scale differs"] = True
        yield Sign(
            "input",
            f"The model's inputs are {mean:.3g} ± {size:.3g} in training, and {other_mean:.3g} ± "
            f"{other_size:.3g} in validation.",
            "Scale and normalise both in the same way, with the training set's statistics. If "
            "they are, the data have drifted: model their differences, or scale each window.",
        )


def augmented(evidence: Evidence) -> Iterator[Sign]:
    validation = _digests(evidence)[1]
    if len(set(validation.labels)) < 2 or validation.dimensions != 4:
        return
    earlier = evidence.training.validation_hashes
    before = earlier.setdefault(tuple(validation.labels), validation.hashes[:256])
    changed = fmean(old != new for old, new in zip(before, validation.hashes, strict=False))
    if changed > 0.25 and not _is_training_data(evidence) and not _is_part_of_training(evidence):
        yield Sign(
            "data",
            f"{changed:.0%} of the validation pictures differ from one evaluation to the next.",
            "Give the validation set a transform with no random augmentation. Subsets share "
            "their data set's.",
        )


def _is_part_of_training(evidence: Evidence) -> bool:
    """Whether its samples are among the trainer's, by their indices."""
    assert evidence.evaluator is not None
    own, trainers = (
        getattr(e.state.dataloader, "dataset", None) for e in (evidence.evaluator, evidence.engine)
    )
    return own is not None and (own is trainers or getattr(own, "dataset", own) is trainers)


def _digests(evidence: Evidence) -> tuple[Digest, Digest]:
    if evidence.validation is None or not (
        evidence.validation.batches and evidence.training.batches
    ):
        raise CannotRunError("the batches hold no tensors")
    return evidence.training, evidence.validation


def _is_training_data(evidence: Evidence) -> bool:
    """Whether the user has asked for figures on the training set."""
    assert evidence.evaluator is not None
    if evidence.dry_run is not None:
        return evidence.dry_run.evaluates_training_data
    is_same = evidence.evaluator.state.dataloader is evidence.loader
    return is_same or "train" in (Run(evidence.evaluator).name or "")


def _std_mean(tensor: Tensor) -> list[float]:
    return torch.stack(torch.std_mean(tensor.detach().float())).tolist()


def _moments(digest: Digest, factor: float, offset: float) -> tuple[float, float, float]:
    """The mean, the standard deviation, and that of the batches' means."""
    means, sizes = zip(*digest.moments, strict=True)
    size = math.hypot(math.sqrt(fmean(size**2 for size in sizes)), pstdev(means))
    return fmean(means) * factor + offset, size * factor, pstdev(means) * factor


CHECKS = (
    Check("validating_in_train_mode", "evaluated step", validating_in_train_mode),
    Check("validation_leak", "evaluated step", trains_on_validation),
    Check("validation_leak", "evaluation", note_overlap),
    Check("validation_leak", "examination", leak),
    Check("validation_differs", "step", note_preparation),
    Check("validation_differs", "evaluated step", note_preparation),
    Check("validation_differs", "evaluation", scale_differs),
    Check("validation_differs", "evaluation", augmented),
    Check("validating_other_model", "examination", other_model),
)
