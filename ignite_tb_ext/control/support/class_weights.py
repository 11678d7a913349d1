"""How much of a classifier's loss is owed to the weights of its classes."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.functional.chance import bounds_of, class_axis

Scored = tuple[Tensor, Tensor]  # a batch's prediction and its labels

_MOST_SCORES = 1 << 20  # two windows are kept, and a language model's would take gigabytes


def scored(output: Any, labels: Any) -> list[Scored]:
    """The first part of a model's output that may be a classifier's scores for these labels."""
    for scores in tensors_in(output) if type(labels) is Tensor else ():
        fits = labels.numel() == scores.numel() or class_axis(scores, labels) is not None
        is_small = scores.ndim in (1, 2) and 0 < scores.numel() <= _MOST_SCORES
        if fits and is_small and type(scores) is Tensor:
            return [(scores.detach(), labels)]
    return []


def classes_in(window: Sequence[Scored]) -> set[tuple[int, float]]:
    """Each column of the labels, with each value that it has."""
    columns = (enumerate(y.reshape(len(scores), -1).T.tolist()) for scores, y in window)
    return {(at, value) for at, values in chain(*columns) for value in values}


def unweighted_loss(window: Sequence[Scored]) -> float:
    """The mean of the batches' plain cross-entropies. NaN unless all labels are classes."""
    losses = [_cross_entropy(scores.cpu().float(), labels.cpu()) for scores, labels in window]
    return sum(losses) / len(losses) if losses else torch.nan


def _cross_entropy(scores: Tensor, labels: Tensor) -> float:
    are_probabilities = bounds_of(scores) == (0, 1)
    if class_axis(scores, labels) is not None:
        is_class = (labels >= 0) & (labels < scores.shape[1])
        logits = scores.log() if are_probabilities else scores
        return float(F.cross_entropy(logits[is_class], labels[is_class].long()))
    if not ((labels == 0) | (labels == 1)).all():
        return torch.nan
    logits = scores.logit(1e-7) if are_probabilities else scores
    return float(F.binary_cross_entropy_with_logits(logits.flatten(), labels.flatten().float()))
