"""A batch's weight: how many items its loss is a mean over."""

import math
import numbers
from functools import cached_property
from typing import Any

from torch import Tensor

from ignite_tb_ext._torch.batches import batch_size
from ignite_tb_ext._torch.devices import widest_float
from ignite_tb_ext._torch.kernels_compat import assert_without_waiting
from ignite_tb_ext._torch.loss_functions import class_counts, class_loss_options

# A count that is made on the device stays there, unread.
Weight = float | Tensor


class LazyWeight:
    """The denominator of torch's cross-entropy and NLL losses; for any other, the batch size.

    It is worked out on first use: that costs tensor work, and a lone batch does not need it.
    """

    def __init__(self, loss_fn: Any, prediction: Any, target: Any) -> None:
        self._loss_fn, self._prediction, self._target = loss_fn, prediction, target

    @cached_property
    def value(self) -> Weight:
        target = self._target
        if class_loss_options(self._loss_fn) is None or not isinstance(target, Tensor):
            return _samples(target, self._prediction)
        counts = class_counts(self._loss_fn, target)
        if counts is None:  # class probabilities: a plain mean over all positions
            return target.numel() // target.shape[min(1, target.ndim - 1)]
        return counts.sum()

    @property
    def safe_when_zero(self) -> bool:
        """Whether the loss is known to give zero gradients, not NaN, with nothing to count."""
        options = class_loss_options(self._loss_fn)
        return options is not None and options[0] is None


def checked_weight(weight: Any) -> Weight:
    """A weight from the user, as a number or a detached scalar tensor."""
    advice = "Pass the number of items that the loss is a mean over."
    if isinstance(weight, Tensor) and weight.numel() == 1:
        count = weight.detach().reshape(()).clone()  # a CUDA graph would overwrite its output
        fine = (count >= 0) & count.isfinite() if count.is_floating_point() else count >= 0
        assert_without_waiting(fine, f"weight must be finite and not negative. {advice}")
        return count
    if not isinstance(weight, numbers.Real):
        got = f"shape {list(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
        raise TypeError(f"weight must be a single number, got {got}. {advice}")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight must be finite and not negative, got {weight}. {advice}")
    return weight if isinstance(weight, int) else float(weight)


def as_precise(weight: Weight) -> Weight:
    """`weight` in the widest floating type that its device has."""
    if not isinstance(weight, Tensor):
        return weight
    return weight.to(widest_float(weight.device))


def _samples(target: Any, prediction: Any) -> int:
    size = batch_size((target, prediction))
    if size is None:
        raise ValueError(
            "Cannot tell how many samples this batch has: neither its target nor the prediction "
            "holds a tensor with a batch dimension. Pass batch_weight=lambda x, y: ..."
        )
    return size
