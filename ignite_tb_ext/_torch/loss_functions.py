"""Looking into a loss function: how it reduces, what it counts, and each sample's part in it."""

import copy
import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ignite_tb_ext._torch.autograd import light_graph
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import is_summed, total_of

LossFn = Callable[[Any, Any], Any]  # gives a tensor, or a dict of terms

_CLASS_FUNCTIONS = (F.cross_entropy, F.nll_loss)
_CLASS_FORWARDS = (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)


def reduction_of(loss_fn: Any) -> str:
    """The `reduction` that a loss was made with; `"mean"` if it does not say."""
    if isinstance(loss_fn, partial):
        return str(loss_fn.keywords.get("reduction", "mean"))
    return str(getattr(loss_fn, "reduction", "mean"))


def known_reduction(loss_fn: Any) -> str:
    """That of one of torch's losses. Another may go on from what its `reduction` gives."""
    return reduction_of(loss_fn) if is_torchs(loss_fn) else "mean"


def with_graph(loss: Any, prediction: Any) -> Any:
    """A `sum` over no tasks is the number 0, which a part of a batch may well give."""
    if type(loss) is not int or loss:
        return loss
    return sum(tensor.sum() * 0 for tensor in tensors_in(prediction) if tensor.requires_grad)


def checked_reduction(reduction: str) -> str:
    if reduction not in ("mean", "sum"):
        raise ValueError(
            f"reduction must be 'mean' or 'sum', got {reduction!r}. The loss has to be a "
            "scalar: make it with one of these two."
        )
    return reduction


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


def class_loss_options(loss_fn: Any) -> tuple[Tensor | None, int] | None:
    """The class weights and `ignore_index`, if it is torch's cross-entropy or NLL loss."""
    if isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss):
        return loss_fn.weight, loss_fn.ignore_index
    keywords = loss_fn.keywords if isinstance(loss_fn, partial) else {}
    if getattr(loss_fn, "func", loss_fn) in _CLASS_FUNCTIONS:
        return keywords.get("weight"), keywords.get("ignore_index", -100)
    return None


def is_plain_class_loss(loss_fn: Any) -> bool:
    """Whether it is torch's cross-entropy or NLL loss, and no subclass that computes otherwise."""
    if isinstance(loss_fn, nn.Module):
        return type(loss_fn).forward in _CLASS_FORWARDS
    return getattr(loss_fn, "func", loss_fn) in _CLASS_FUNCTIONS


def ignored_class(loss_fn: LossFn | None) -> int:
    """The target that the loss passes over."""
    keywords = loss_fn.keywords if isinstance(loss_fn, partial) else {}
    index = keywords.get("ignore_index", getattr(loss_fn, "ignore_index", None))
    return -100 if index is None else int(index)


def class_counts(loss_fn: Any, target: Any) -> Tensor | None:
    """What each class index adds to the denominator of torch's cross-entropy or NLL loss."""
    options = class_loss_options(loss_fn)
    if options is None or not isinstance(target, Tensor) or target.is_floating_point():
        return None
    return counted_classes(target, *options)


def counted_classes(target: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    counted: Tensor = target != ignore_index
    if class_weights is None:
        return counted
    weights = class_weights.detach().to(torch.promote_types(class_weights.dtype, torch.float32))
    return weights[(target * counted).long()] * counted


def is_torchs(loss_fn: Any) -> bool:
    """Whether it is one of torch's own losses, which take tensors only."""
    function = type(loss_fn).forward if isinstance(loss_fn, nn.Module) else loss_fn
    module = getattr(getattr(function, "func", function), "__module__", None)
    return module in ("torch.nn.modules.loss", "torch.nn.functional")


def call_with_graph(loss_fn: Callable[..., Any], prediction: Any, *others: Any) -> Any:
    """The loss, with a graph that shows its terms and keeps no activation, if it can have one."""

    def as_leaf(tensor: Tensor) -> Tensor:
        is_graded = tensor.is_floating_point() or tensor.is_complex()
        return tensor.detach().requires_grad_(is_graded)

    if not is_plain_class_loss(loss_fn):
        # Raised if it goes through numpy, or works in place.
        with suppress(RuntimeError), light_graph(keeps_constants=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
            return loss_fn(map_tensors(prediction, as_leaf), *others)
    return loss_fn(prediction, *others)


def losses_by_sample(loss_fn: LossFn, prediction: Any, target: Any, count: int) -> Tensor:
    """The losses of `count` samples, of shape `(count, values for each)`."""
    loss_fn = unreduced(loss_fn) or loss_fn
    loss_fn = loss_fn if torch.is_grad_enabled() else partial(_without_metrics, loss_fn)
    losses = total_of(loss_fn(prediction, target))
    if not isinstance(losses, Tensor):
        raise TypeError(f"loss_fn must return a tensor, got {type(losses).__name__}.")
    if losses.ndim == 0 and count > 1:
        losses = one_by_one(loss_fn, (prediction, target), count)
    if losses.numel() == 0 or losses.numel() % count:
        raise ValueError(
            f"loss_fn gave shape {list(losses.shape)} for {count} samples. Have it return one "
            "loss for each sample, with the samples along the first dimension."
        )
    return losses.reshape(count, -1)


def _without_metrics(loss_fn: LossFn, prediction: Any, target: Any) -> Any:
    """Only a graph tells a dict's terms from its metrics."""
    loss = loss_fn(prediction, target)
    if is_summed(loss):
        loss = call_with_graph(loss_fn, prediction, target)
    return total_of(loss)


def one_by_one(loss_fn: LossFn, pair: Any, count: int, *, summed: bool = False) -> Tensor:
    """Each sample's loss, from a function that always reduces: to a mean, or if `summed` a sum."""

    def with_copies(copies: int) -> Tensor:
        # One `split` has one backward pass, where each slice would fill a whole gradient.
        parts = {
            tensor: (tensor if copies == 1 else tensor.repeat_interleave(copies, 0)).split(copies)
            for tensor in tensors_in(pair)
            if tensor.ndim and len(tensor) == count
        }

        def loss_at(index: int) -> Tensor:
            sample = map_tensors(pair, lambda x: parts[x][index] if x in parts else x)
            loss: Tensor = total_of(loss_fn(*sample))
            return loss

        losses = torch.stack([loss_at(index).reshape(()) for index in range(count)])
        return losses / copies if summed else losses

    try:
        return with_copies(1)
    except (ValueError, RuntimeError, IndexError):  # `squeeze()` takes a batch of one apart
        return with_copies(2)
