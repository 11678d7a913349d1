"""Finding the prediction and the loss in what a model or a loss function returns."""

from collections.abc import Mapping
from typing import Any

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
        is_terms = "logits" not in output and all(map(_is_term, output.values()))
        return output if output and is_terms else None
    scalars = list(filter(_is_scalar, output)) if type(output) is tuple else []
    return scalars[0] if len(scalars) == 1 else None


def total_of(loss: Any) -> Any:
    """The sum of a dict of terms, or the item that is their total.

    Anything else is returned as is.
    """
    if not isinstance(loss, Mapping) or not loss:
        return loss
    return sum(loss.values()) if (key := _key_of_total(loss)) is None else loss[key]


def terms_of(loss: Mapping[Any, Any]) -> dict[str, Any]:
    """The terms that are summed; beside an item that is their total, the other scalars."""
    if (key := _key_of_total(loss)) is None:
        return {str(name): term for name, term in loss.items()}
    return {str(name): v for name, v in loss.items() if name != key and _is_scalar(v)}


def describe_output(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {list(output.shape)}"
    keys = f" with the keys {list(output)}" if isinstance(output, Mapping) else ""
    return f"a {type(output).__name__}{keys}"


def _key_of_total(loss: Mapping[Any, Any]) -> str | None:
    return next((key for key in ("loss", "total", "total_loss", "loss_total") if key in loss), None)


def _named(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim and value.is_floating_point()


def _is_term(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
