"""Finding the prediction and the loss in what a model or a loss function returns."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ignite_tb_ext._torch.nested import parts_of


def first_item(output: Any) -> Any:
    """The default `model_transform`: of a tuple, the first item is the prediction."""
    is_several = isinstance(output, tuple) and not isinstance(output, PackedSequence)
    return output[0] if is_several else output


def logits_in(output: Any) -> Any:
    """The output's `.logits` or `["logits"]`, if it has them; else the output itself."""
    logits = _named(output, "logits")
    return output if logits is None else logits


def prediction_beside_loss(output: Any) -> Any:
    """The `first_item` of the output of a model that may return its loss too."""
    if _named(output, "logits") is None and type(output) is tuple:
        return next((item for item in output if not _is_scalar(item)), first_item(output))
    return first_item(logits_in(output))


def without_cache(output: Any) -> Any:
    """Language models return their key-value cache, which is an object that has no samples."""
    if not isinstance(output, Mapping) or _named(output, "logits") is None:
        return output
    kept = {k: v for k, v in output.items() if isinstance(v, Tensor) or parts_of(v) is not None}
    return output if len(kept) == len(output) else type(output)(kept)  # type: ignore[call-arg]


def loss_in(output: Any) -> Any:
    """The loss that a model has returned, as a scalar or a dict for `total_of`. None if none."""
    if isinstance(output, Tensor):
        return output if output.numel() == 1 else None
    if (loss := _named(output, "loss")) is not None:
        return output if isinstance(output, Mapping) and isinstance(loss, Tensor) else loss
    if isinstance(output, Mapping):
        is_terms = "logits" not in output and all(map(is_number, output.values()))
        return output if output and is_terms else None
    items = enumerate(output) if type(output) is tuple else ()
    scalars = {f"output_{at}": item for at, item in items if _is_scalar(item)}
    if len(scalars) == 1:
        return next(iter(scalars.values()))
    trained = list(_with_gradient(scalars))
    return {"loss": scalars.pop(trained[0]), **scalars} if len(trained) == 1 else None


def has_several_classes(targets: Tensor) -> bool:
    """Whether these are zeros and ones, with more than one 1 somewhere along the second axis."""
    return bool(((targets == 0) | (targets == 1)).all() and (targets.sum(1) > 1).any())


def shifts_labels(output: Any, logits: Tensor, labels: Tensor) -> bool | None:
    """Whether a model's own loss pairs each position with the next label, as a causal LM's does.

    None if a later batch may tell: a language model's loss may have further terms.
    """
    loss = _named(output, "loss")
    is_text = logits.ndim == 3 and logits.shape[:2] == labels.shape and labels.dtype == torch.int64
    if not (is_text and _is_scalar(loss)) or labels.max() >= logits.shape[2]:
        return False
    scores, known = logits.movedim(2, 1), labels.where(labels >= 0, -100)
    plain = F.cross_entropy(scores, known)
    shifted = F.cross_entropy(scores[:, :, :-1], known[:, 1:])
    is_nearer = bool((shifted - loss).abs() < 0.1 * (plain - loss).abs())
    if "CausalLM" in type(output).__name__:
        return is_nearer or None
    return is_nearer and bool(shifted.isclose(loss.to(shifted), rtol=1e-4))


def is_pair(value: Any) -> bool:
    """Whether it is two numbers, of which the second has no gradient: maybe `(total, count)`."""
    is_two = isinstance(value, tuple | list) and len(value) == 2 and all(map(is_number, value))
    return is_two and not getattr(value[1], "requires_grad", False)


def total_of(loss: Any) -> Any:
    """The sum of a dict's terms, or the item that is their total. Anything else is returned as is.

    An item without a gradient, beside one that has a gradient, is a metric and no term.
    """
    if not isinstance(loss, Mapping) or not loss:
        return loss
    key = _key_of_total(loss)
    return sum((_with_gradient(loss) or loss).values()) if key is None else loss[key]


def summands_of(loss: Any) -> dict[str, Tensor]:
    """By name, what `total_of` adds up and has a gradient."""
    return _with_gradient(loss if is_summed(loss) else {"loss": total_of(loss)})


def is_summed(loss: Any) -> bool:
    """Whether it is a dict that does not hold its own total."""
    return isinstance(loss, Mapping) and _key_of_total(loss) is None


def terms_of(loss: Mapping[Any, Any]) -> dict[str, Any]:
    """A dict's terms and metrics; beside an item that is their total, the other scalars."""
    if (key := _key_of_total(loss)) is None:
        return {str(name): term for name, term in loss.items()}
    return {str(name): v for name, v in loss.items() if name != key and is_bare_number(v)}


def describe_output(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {list(output.shape)}"
    keys = f" with the keys {list(output)}" if isinstance(output, Mapping) else ""
    return f"a {type(output).__name__}{keys}"


def _key_of_total(loss: Mapping[Any, Any]) -> str | None:
    return next((key for key in ("loss", "total", "total_loss", "loss_total") if key in loss), None)


def _with_gradient(items: Mapping[Any, Any]) -> dict[str, Tensor]:
    return {str(name): v for name, v in items.items() if getattr(v, "requires_grad", False)}


def _named(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim and value.is_floating_point()


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)


def is_bare_number(value: Any) -> bool:
    """Whether it is a number without dimensions, and so is no batch of one sample."""
    return is_number(value) and not getattr(value, "ndim", 0)


def numbers_among(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {str(name): float(value) for name, value in metrics.items() if is_number(value)}
