"""A batch's weight: how many items its loss is a mean over."""

import copy
import inspect
import math
import numbers
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.batches import batch_size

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
        options, target = class_loss_options(self._loss_fn), self._target
        if options is None or not isinstance(target, Tensor):
            return _samples(target, self._prediction)
        if target.is_floating_point():  # class probabilities: a plain mean over all positions
            return target.numel() // target.shape[min(1, target.ndim - 1)]
        class_weights, ignore_index = options
        counted: Tensor = target != ignore_index
        if class_weights is None:
            return counted.sum()
        return (class_weights.detach()[(target * counted).long()] * counted).sum()

    @property
    def safe_when_zero(self) -> bool:
        """Whether the loss is known to give zero gradients, not NaN, with nothing to count."""
        options = class_loss_options(self._loss_fn)
        return options is not None and options[0] is None


def checked_weight(weight: Any) -> Weight:
    """A weight from the user, as a number or a detached scalar tensor."""
    advice = "Pass the number of items that the loss is a mean over."
    if isinstance(weight, Tensor) and weight.numel() == 1:
        count = weight.detach().reshape(())
        fine = (count >= 0) & count.isfinite() if count.is_floating_point() else count >= 0
        _compat.assert_without_waiting(fine, f"weight must be finite and not negative. {advice}")
        return count
    if not isinstance(weight, numbers.Real):
        got = f"shape {list(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
        raise TypeError(f"weight must be a single number, got {got}. {advice}")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight must be finite and not negative, got {weight}. {advice}")
    return weight if isinstance(weight, int) else float(weight)


def reduction_of(loss_fn: Any) -> str:
    """The `reduction` that a loss was made with; `"mean"` if it does not say."""
    if isinstance(loss_fn, partial):
        return str(loss_fn.keywords.get("reduction", "mean"))
    return str(getattr(loss_fn, "reduction", "mean"))


def unreduced(loss_fn: Any) -> Callable[[Any, Any], Tensor] | None:
    """The loss with `reduction="none"`, if it has such a setting. The user's own is not changed."""
    if isinstance(inspect.getattr_static(loss_fn, "reduction", None), str):
        twin: Any = copy.copy(loss_fn)
        twin.reduction = "none"
        return twin  # type: ignore[no-any-return]
    try:
        signature = inspect.signature(
            loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn
        )
    except ValueError:  # a built-in
        return None
    return partial(loss_fn, reduction="none") if "reduction" in signature.parameters else None


def as_precise(weight: Weight) -> Weight:
    """`weight` in the widest floating type that its device has."""
    if not isinstance(weight, Tensor):
        return weight
    return weight.to(torch.float32 if weight.is_mps else torch.float64)


def class_loss_options(loss_fn: Any) -> tuple[Tensor | None, int] | None:
    """The class weights and `ignore_index`, if it is torch's cross-entropy or NLL loss."""
    if isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss):
        return loss_fn.weight, loss_fn.ignore_index
    keywords = loss_fn.keywords if isinstance(loss_fn, partial) else {}
    if getattr(loss_fn, "func", loss_fn) in (F.cross_entropy, F.nll_loss):
        return keywords.get("weight"), keywords.get("ignore_index", -100)
    return None


def _samples(target: Any, prediction: Any) -> int:
    size = batch_size((target, prediction))
    if size is None:
        raise ValueError(
            "Cannot tell how many samples this batch has: neither its target nor the prediction "
            "holds a tensor with a batch dimension. Pass batch_weight=lambda x, y: ..."
        )
    return size
