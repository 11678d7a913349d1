"""A loss against two targets, with a weight for each sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext.engine.batches import map_tensors, tensors_in
from ignite_tb_ext.engine.weights import Weight, class_loss_options, reduction_of, unreduced

LossFunction = Callable[[Any, Any], Tensor]


class SampleLosses:
    """Takes a loss apart by sample: its value is the sum of their totals over that of their counts.

    Args:
        loss_fn: `(prediction, target) -> scalar`.
        summed: Whether it is a sum, which has no counts.
    """

    def __init__(self, loss_fn: LossFunction, summed: bool) -> None:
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
        one, other = self._counts(first), self._counts(second)
        return len(share) if one is None or other is None else _blended_sum(one, other, share)

    def counts_classes(self, target: Any) -> bool:
        """Whether the mean goes by class weights and `ignore_index`, and not by samples."""
        indices = isinstance(target, Tensor) and not target.is_floating_point()
        return indices and class_loss_options(self.loss_fn) is not None

    def _counts(self, target: Any) -> Tensor | None:
        options = class_loss_options(self.loss_fn)
        if options is None or not self.counts_classes(target):
            return None
        class_weights, ignore_index = options
        counted: Tensor = target != ignore_index
        if class_weights is not None:
            counted = class_weights.detach()[(target * counted).long()] * counted
        return counted.reshape(len(target), -1).sum(1)

    def _totals(self, prediction: Any, target: Any, size: int) -> Tensor:
        by_item = unreduced(self.loss_fn)
        losses = None if by_item is None else by_item(prediction, target)
        if losses is None or not losses.ndim or len(losses) % size:
            try:
                return self._one_by_one((prediction, target), size, copies=1)
            except (ValueError, RuntimeError, IndexError):  # `squeeze()` takes a batch of one apart
                return self._one_by_one((prediction, target), size, copies=2)
        losses = losses.to(torch.promote_types(losses.dtype, torch.float32)).reshape(size, -1)
        by_sample = reduction_of(self.loss_fn) == "batchmean"
        if self.summed or by_sample or self.counts_classes(target):
            return losses.sum(1)
        return losses.mean(1)

    def _one_by_one(self, batch: Any, size: int, copies: int) -> Tensor:
        pairs = _samples(batch, size, copies)
        losses = torch.stack([self.loss_fn(*pair).reshape(()) for pair in pairs])
        return losses / copies if self.summed else losses


def _blended_sum(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    share = share.to(first.device)
    return (share * first + (1 - share) * second).sum()


def _samples(batch: Any, size: int, copies: int) -> list[Any]:
    """A batch for each sample, of so many copies of it."""
    # One `split` has one backward pass, where each of `size` slices would fill a whole gradient.
    parts = {
        t: (t if copies == 1 else t.repeat_interleave(copies, 0)).split(copies)
        for t in tensors_in(batch)
        if t.ndim and len(t) == size
    }

    def pick(index: int, tensor: Tensor) -> Tensor:
        return parts[tensor][index] if tensor in parts else tensor

    return [map_tensors(batch, partial(pick, index)) for index in range(size)]
