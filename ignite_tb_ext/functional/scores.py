"""The usual scores of a classifier, in each of the ways in which people take them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ignite_tb_ext.functional.chance import bounds_of, class_axis

_MOST_CLASSES = 256


def accuracies(output: Tensor, target: Tensor) -> Iterator[float]:
    """The plainest comes first. There is none for what is no classifier's output."""
    if (axis := class_axis(output, target)) is not None:
        guess, counted = output.argmax(axis), (target >= 0) & (target < output.shape[axis])
        yield _mean((guess == target)[counted])
        if target.ndim > 1:  # a class may be padding or background, and tokens may be shifted
            yield _mean((guess == target)[counted & (target != target.flatten().mode().values)])
            yield _mean((guess[:, :-1] == target[:, 1:])[counted[:, 1:]])
            yield _mean(((guess == target) | ~counted).flatten(1).all(1))
        return
    for guess, true in _decisions(output, target):
        yield from (_mean(guess == true), _mean((guess == true).flatten(1).all(1)))


def error_rates(output: Tensor, target: Tensor) -> Iterator[float]:
    """The share of wrong classes, if each sample has one. Any other error may be a distance."""
    if target.ndim == 1 and class_axis(output, target) is not None:
        yield from (1 - accuracy for accuracy in accuracies(output, target))


def areas_under_curve(output: Tensor, target: Tensor) -> Iterator[float]:
    """How often a positive sample scores higher than a negative one, if there are two classes."""
    scores = output[:, 1] - output[:, 0] if output.shape[1:] == (2,) else output.flatten()
    if len(scores) == len(target) == target.numel() and target.unique().tolist() == [0, 1]:
        negative, positive = (scores[target.flatten() == label] for label in (0, 1))
        ranks = (torch.searchsorted(negative.sort()[0], positive, right=r) for r in (False, True))
        yield sum(map(_mean, ranks)) / 2 / len(negative)


def overlaps(output: Tensor, target: Tensor, *, extra: float, missed: float) -> Iterator[float]:
    """Hits over the sum of hits, of `extra` times false positives, and of `missed` times misses.

    That is F1 and Dice for a half of each, IoU for all of both, and precision or recall for one.
    It is averaged over classes, with and without the first, and by their sizes; over samples; and
    over all values.
    """
    for guess, true in _decisions(output, target):
        counts = torch.stack([guess & true, guess & ~true, ~guess & true]).sum(-1).double()
        hits, whole = counts[0], counts[0] + extra * counts[1] + missed * counts[2]
        for first in (1, 0) if hits.shape[1] == 2 else (0, 1):
            own, total = hits[:, first:], whole[:, first:]
            ways = [own.sum(0) / total.sum(0), own.sum() / total.sum()]
            ways += [own.sum(1) / total.sum(1), own / total] if guess.shape[2] > 1 else []
            yield from (_mean(ratios.nan_to_num(empty)) for ratios in ways for empty in (0, 1))
        sizes = (counts[0] + counts[2]).sum(0)
        yield float(
            ((hits.sum(0) / whole.sum(0)).nan_to_num() * sizes).sum() / sizes.sum().clamp(1)
        )


def _decisions(output: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each sample, class and place, whether it is predicted and whether it is true."""
    count, axis = len(output), class_axis(output, target)
    if axis is not None and (classes := output.shape[axis]) <= _MOST_CLASSES:
        labels = target.reshape(count, 1, -1)
        counted, each = (labels >= 0) & (labels < classes), torch.arange(classes)[:, None]
        yield (output.argmax(axis).reshape(labels.shape) == each) & counted, labels == each
    elif output.numel() == target.numel() and bool(((target == 0) | (target == 1)).all()):
        shares = output if bounds_of(output) == (0, 1) else output.sigmoid()
        shares = shares.reshape(count, output.shape[1] if output.ndim > 1 else 1, -1)
        true = target.reshape(shares.shape) == 1
        if shares.shape[1] > 1 and bool((true.sum(1) == 1).all()):
            yield F.one_hot(shares.argmax(1), shares.shape[1]).movedim(-1, 1) == 1, true
        for threshold in (0.5, 0.2, 0.35, 0.65, 0.8):
            guess = shares > threshold
            is_single = shares.shape[1] == 1  # then the negatives are a class too
            yield tuple(torch.cat([~x, x], 1) if is_single else x for x in (guess, true))  # type: ignore[misc]


def _mean(values: Tensor) -> float:
    return float(values.double().mean().nan_to_num())
