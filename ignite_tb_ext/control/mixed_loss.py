"""A loss against two targets, with a weight for each sample."""

from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._torch.batch_weights import Weight
from ignite_tb_ext._torch.loss_functions import (
    LossFn,
    class_counts,
    class_loss_options,
    one_by_one,
    reduction_of,
    unreduced,
)


class MixedLoss:
    """Takes a loss apart by sample: its value is the sum of their totals over that of their counts.

    Args:
        loss_fn: `(prediction, target) -> scalar`.
        summed: Whether it is a sum, which has no counts.
    """

    def __init__(self, loss_fn: LossFn, summed: bool) -> None:
        self.loss_fn, self.summed = loss_fn, summed

    def mixed(self, prediction: Any, first: Any, second: Any, share: Tensor) -> Tensor:
        """The loss in which each sample's first target counts `share`, and its second the rest."""
        totals = [self._totals(prediction, target, len(share)) for target in (first, second)]
        total = _blended_sum(totals[0], totals[1], share)
        if self.summed:
            return total
        count = self.count(first, second, share)
        return total / (torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count)

    def count(self, first: Any, second: Any, share: Tensor) -> Weight:
        """What `mixed` is a mean over."""
        one, other = (class_counts(self.loss_fn, target) for target in (first, second))
        if one is None or other is None:
            return len(share)
        size = len(share)
        return _blended_sum(one.reshape(size, -1).sum(1), other.reshape(size, -1).sum(1), share)

    def counts_classes(self, target: Any) -> bool:
        """Whether the mean goes by class weights and `ignore_index`, and not by samples."""
        indices = isinstance(target, Tensor) and not target.is_floating_point()
        return indices and class_loss_options(self.loss_fn) is not None

    def _totals(self, prediction: Any, target: Any, size: int) -> Tensor:
        by_item = unreduced(self.loss_fn)
        losses = None if by_item is None else by_item(prediction, target)
        if losses is None or not losses.ndim or len(losses) % size:
            return one_by_one(self.loss_fn, (prediction, target), size, summed=self.summed)
        losses = losses.to(torch.promote_types(losses.dtype, torch.float32)).reshape(size, -1)
        by_sample = reduction_of(self.loss_fn) == "batchmean"
        if self.summed or by_sample or self.counts_classes(target):
            return losses.sum(1)
        return losses.mean(1)


def _blended_sum(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    share = share.to(first.device)
    return (share * first + (1 - share) * second).sum()
