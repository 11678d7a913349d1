"""Whether the labels belong to their inputs, by the model and by each sample's neighbours."""

from collections.abc import Iterator
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from ignite_tb_ext.doctor.digest import Digest
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.rules.learning import failed_validation, is_stuck
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.functional.fit import Fit, fit_of, nearest

_LISTED = 20


@rule("labels_unrelated", "examination")
def labels_unrelated(signals: Signals) -> Iterator[Finding]:
    """By the data alone this cannot be told from a hard task, so the model must have failed too."""
    digest = signals.training_data
    if not (is_stuck(signals) or failed_validation(signals)) or len(set(digest.hashes)) < 128:
        return
    # Neighbours show no weak signal, such as clicks have. Only validation can.
    for length, series in (signals.validation or {}).items():
        if median(row[1] for row in series[-3:]) < 0.99 * signals.validation_chance.get(length, 0):
            return
    is_early = max(map(len, (signals.validation or {}).values()), default=0) < 3
    if signals.validation is not None and is_early and not signals.is_final:
        return
    if (fit := _neighbours_fit(digest)) is not None and fit.z < 3:
        yield Finding.of(
            "data",
            "The model has learnt nothing that holds for new samples, and similar inputs have no "
            "more similar targets than any others.",
            "Look at a few pairs: inputs and labels may have been shuffled, sorted or filtered "
            "apart.",
        )


@rule("wrong_labels", "step", "evaluation")
def note_disputed(signals: Signals) -> None:
    """Note the samples for which the model is sure of another class, as their neighbours are."""
    calls = signals.loss_calls if signals.recording else []
    pairs = [(output.values, target.values) for _, output, target in calls]
    scores, labels = signals.predictions or (pairs[0] if len(pairs) == 1 else (None, None))
    known, own = signals.training_data, signals.validation_data
    if scores is None or labels is None or scores.ndim != 2 or scores.shape[1] < 2:
        return
    if not known.labels or (signals.evaluator is None and signals.is_struggling()):
        return
    if signals.evaluator is None:
        (own := Digest()).add([signals.engine.state.batch])
    near = _nearest(own, known)
    if near is None or own.labels[: len(near)] != labels[: len(near)].tolist():
        return
    if min(own.labels) < 0:  # some are to be ignored
        return
    votes, scores = torch.tensor(known.labels)[near], scores[: len(near)].cpu().float()
    shares = scores if scores.min() >= 0 and scores.max() <= 1 else scores.softmax(1)
    # Where classes merely overlap, a model leaves each of them a fair share.
    own_share = shares.gather(1, torch.tensor(own.labels[: len(near)])[:, None])
    is_disputed = (own_share[:, 0] < 0.1) & ((votes == shares.argmax(1, True)).sum(1) >= 4)
    is_disputed &= (votes != labels[: len(near), None].cpu()).sum(1) >= 4
    split = "training" if signals.evaluator is None else "validation"
    seen, count, indices = signals.memory.disputed.get(split, (0, 0, []))
    if signals.evaluator is not None:  # it has the same samples each time
        seen, count, indices = 0, 0, []
    places = is_disputed.nonzero()[:, 0].tolist()
    indices = sorted({*indices, *(signals.indices[at] for at in places if signals.indices)})
    signals.memory.disputed[split] = seen + len(near), count + len(places), indices[:_LISTED]


@rule("wrong_labels", "examination")
def wrong_labels(signals: Signals) -> Iterator[Finding]:
    for split, (seen, count, indices) in signals.memory.disputed.items():
        are_many = count >= max(10, 0.1 * seen)
        if are_many or (indices and signals.is_final):
            which = f" (in the loader's data set: {', '.join(map(str, indices))})"
            yield Finding.of(
                f"{split} data",
                f"For {count} of {seen} samples, the model and the most similar training samples "
                f"agree on another class than the label{which if indices else ''}.",
                "Look at those labels, and see that the classes are numbered once for all data.",
                harmless=not are_many,
            )


def _nearest(digest: Digest, known: Digest) -> Tensor | None:
    if digest.features is None or known.features is None or len(known.features) < 128:
        return None
    is_alike = digest.features.shape[1] == known.features.shape[1]
    return nearest(digest.features, known.features) if is_alike else None


def _neighbours_fit(digest: Digest) -> Fit | None:
    """The fit of a model that needs no training: the mean target of the nearest samples."""
    near, targets = _nearest(digest, digest), digest.targets
    if near is None or targets is None:
        return None
    if len(digest.labels) >= len(targets):
        classes = torch.tensor(digest.labels[: len(targets)]).unique(return_inverse=True)[1]
        targets = F.one_hot(classes).float()
    return fit_of(targets[near].mean(1), targets[: len(near)])
