"""Classes, by name."""

import numbers
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ignite_tb_ext.functional.values import SOFTMAX_SLACK
from ignite_tb_ext.views.view import ClassView, numbers_in


class Label(ClassView):
    """One class for each sample. A prediction also gives the column `confidence`.

    A target is an index, a name, or one weight for each class; a negative index or NaN is an empty
    cell. A prediction is one score for each class, one score for the second of two, or an index.

    Args:
        classes: The names, in the order of their indices.
        logits: Whether scores are logits (or log-probabilities). By default they are, unless
            those of every row look like probabilities.

    Examples:
        >>> view = views.Label(["cat", "dog"])
        >>> view.show(torch.tensor(0))
        'cat'
        >>> view.show_prediction(torch.tensor([0.25, 0.75]))
        {'prediction': 'dog', 'confidence': 0.75}
    """

    def show(self, value: Any) -> str | None:
        if isinstance(value, str):
            return value
        target = numbers_in(value, self)
        if target.numel() != 1:
            weights = _one_for_each(self, "target", target)
            return self.classes[int(weights.float().argmax())]
        if target.isnan():
            return None
        index = round(float(target))
        if index >= len(self.classes):
            raise ValueError(
                f"views.Label has {len(self.classes)} class names, but a sample has the index "
                f"{index}. Pass one name for each class"
            )
        return self.classes[index] if index >= 0 else None

    def show_prediction(self, value: Any) -> dict[str, Any]:
        if self._is_decided(value):
            return {"prediction": self.show(value), "confidence": None}
        scores = numbers_in(value, self).double()
        logits = self._are_logits([scores])
        if scores.numel() == 1 and len(self.classes) == 2:
            second = float(scores.sigmoid() if logits else scores)
            chances = scores.new_tensor([1 - second, second])
        else:
            scores = _one_for_each(self, "prediction", scores)
            chances = scores.softmax(0) if logits else scores
        confidence, index = chances.max(0)
        name = None if scores.isnan().any() else self.classes[int(index)]
        return {"prediction": name, "confidence": float(confidence)}

    def __repr__(self) -> str:
        return f"views.Label({len(self.classes)} classes)"

    def _is_decided(self, value: Any) -> bool:
        if isinstance(value, str):
            return True
        tensor = numbers_in(value, self)
        return tensor.numel() == 1 and self._are_indices(tensor)

    def _may_be_probabilities(self, prediction: Any) -> bool:
        if self._is_decided(prediction):
            return True
        scores = numbers_in(prediction, self)
        is_off = scores.numel() > 1 and abs(float(scores.sum()) - 1) > SOFTMAX_SLACK
        return not is_off and super()._may_be_probabilities(scores)


class MultiLabel(ClassView):
    """Any number of classes for each sample, as a list of names.

    A target has a 0 or a 1 for each class, or is a list of names. A prediction has a score for
    each class.

    Args:
        classes: The names, in order.
        threshold: A class is predicted if its probability is above this.
        logits: Whether scores are logits. By default they are, unless those of every row lie
            between 0 and 1.

    Examples:
        >>> views.MultiLabel(["sea", "sky", "road"]).show_prediction(torch.tensor([2.0, 0, -3]))
        ['sea', 'sky']
    """

    def __init__(
        self, classes: Iterable[Any], threshold: float = 0.3, *, logits: bool | None = None
    ) -> None:
        super().__init__(classes, logits=logits)
        self.threshold: float = checked_threshold(threshold)

    def show(self, value: Any) -> list[str]:
        if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
            return list(value)
        target = _one_for_each(self, "target", numbers_in(value, self))
        if (target > 1).any():
            raise ValueError(
                f"views.MultiLabel needs a 0 or a 1 for each class, but a target holds "
                f"{target.max().item()}. Turn indices into that form, or into lists of names"
            )
        return self._names(target >= 0.5)

    def show_prediction(self, value: Any) -> list[str]:
        scores = _one_for_each(self, "prediction", numbers_in(value, self))
        chances = scores.sigmoid() if self._are_logits([scores]) else scores
        return self._names(chances > self.threshold)

    def __repr__(self) -> str:
        return f"views.MultiLabel({len(self.classes)} classes, threshold={self.threshold})"

    def _names(self, chosen: Tensor) -> list[str]:
        return [name for name, has in zip(self.classes, chosen.tolist(), strict=True) if has]


def checked_threshold(threshold: float) -> float:
    if not isinstance(threshold, numbers.Real) or not 0 <= threshold <= 1:
        raise ValueError(f"threshold is a probability, from 0 to 1, got {threshold!r}.")
    return float(threshold)


def _one_for_each(view: ClassView, role: str, values: Tensor) -> Tensor:
    count = len(view.classes)
    if values.numel() != count or values.squeeze().ndim > 1:
        raise ValueError(
            f"views.{type(view).__name__} has {count} class names, so it needs shape [{count}], "
            f"but a {role} has shape {list(values.shape)}. Pass one name for each class"
        )
    return values.reshape(-1)
