"""How much of a classifier's loss is owed to the weights of its classes."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.functional.chance import bounds_of, class_axis

Scored = tuple[Tensor, Tensor]  # a batch's prediction and its labels
# Their plain cross-entropy, or NaN if the labels are no classes; and the classes that occur.
Summary = tuple[float, Tensor]

_MOST_SCORES = 1 << 20  # two windows are kept, and a language model's would take gigabytes


def scored(output: Any, labels: Any) -> list[Scored]:
    """The first part of a model's output that may be its scores for samples, pixels or tokens."""
    for scores in tensors_in(output) if type(labels) is Tensor else ():
        axis = class_axis(scores, labels)
        fits = axis is not None or labels.numel() == scores.numel() > 0
        if not fits or type(scores) is not Tensor or not scores.ndim:
            continue
        if scores.ndim == 3 and scores.shape[:2] == labels.shape:
            axis = 2  # also if a sequence is as long as there are classes
        scores = scores.movedim(axis, 1) if axis else scores
        step = scores.numel() // _MOST_SCORES + 1
        if step == 1:
            return [(scores.detach(), labels)]
        if scores.ndim > 3 and scores.shape[-1] == labels.shape[-1]:
            return [(scores.detach()[..., ::step].clone(), labels[..., ::step].clone())]
    return []


def summaries_of(window: Sequence[Scored | Summary]) -> list[Summary]:
    """This reads tensors."""
    return [_summary(*own) if isinstance(own[0], Tensor) else own for own in window]


def classes_in(window: Sequence[Summary]) -> set[int]:
    return {found for _, classes in window for found in classes.tolist()}


def unweighted_loss(window: Sequence[Summary]) -> float:
    return fmean(loss for loss, _ in window) if window else torch.nan


def _summary(scores: Tensor, labels: Tensor) -> Summary:
    scores, labels = scores.cpu().float(), labels.cpu().to_dense()
    labels = labels if labels.is_floating_point() else labels.long()
    if math.isnan(loss := _cross_entropy(scores, labels)):
        return loss, torch.empty(0)
    if scores.ndim == 3 and labels.ndim == 2 and labels.shape[1] > 1:  # the loss may shift them
        loss = min(loss, _cross_entropy(scores[..., :-1], labels[:, 1:]))
    if scores.ndim > 1 and labels.numel() == scores.numel():  # each column has two of its own
        columns = labels.reshape(scores.shape).movedim(1, -1)
        labels = columns.int() + 2 * torch.arange(scores.shape[1], dtype=torch.int32)
    return loss, labels.int().unique()


def _cross_entropy(scores: Tensor, labels: Tensor) -> float:
    are_probabilities = bounds_of(scores) == (0, 1)
    if class_axis(scores, labels) is not None:
        is_class = (labels >= 0) & (labels < scores.shape[1])
        logits = scores.log() if are_probabilities else scores
        return float(F.cross_entropy(logits.movedim(1, -1)[is_class], labels[is_class].long()))
    if not ((labels == 0) | (labels == 1)).all():
        return torch.nan
    logits = scores.logit(1e-7) if are_probabilities else scores
    return float(F.binary_cross_entropy_with_logits(logits.flatten(), labels.flatten().float()))
