"""Segmentation masks."""

import colorsys
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._torch.outputs import has_several_classes
from ignite_tb_ext.functional.values import Array
from ignite_tb_ext.views.view import ClassView, View, copy_with, first_part, numbers_in

IGNORED = -1
_OPACITY = 0.55


@dataclass(frozen=True, eq=False)
class Overlay:
    """A table's cell that holds a mask, and the picture that it lies on.

    Attributes:
        mask: Class indices, of shape `(H, W)`; −1 where a pixel is ignored.
        classes: Their names.
        picture: uint8 of shape `(H, W, 3)`, or None if the input is no image.
    """

    mask: Array
    classes: Sequence[str]
    picture: Array | None = None

    def drawn(self) -> Array:
        """The picture with a colour for each class; ignored pixels keep their own."""
        present, places = np.unique(self.mask, return_inverse=True)
        palette = np.array([colour_of(index) for index in present.tolist()], np.uint8)
        colours: Array = palette[places.reshape(self.mask.shape)]
        if self.picture is None:
            return colours
        mixed = np.rint(_OPACITY * colours + (1 - _OPACITY) * self.picture).astype(np.uint8)
        return np.where((self.mask == IGNORED)[..., None], self.picture, mixed)

    def laid_over(self, picture: Array) -> "Overlay":
        """Models often predict at a fraction of their input's size, so the mask is stretched."""
        (height, width), (rows, columns) = picture.shape[:2], self.mask.shape
        if abs(rows * width - columns * height) > max(height, width):  # more than rounding
            raise ValueError(
                f"A mask of shape {[rows, columns]} does not fit on its image, of shape "
                f"{[height, width]}. Give them the same proportions"
            )
        down = (2 * np.arange(height) + 1) * rows // (2 * height)
        across = (2 * np.arange(width) + 1) * columns // (2 * width)
        return replace(self, mask=self.mask[np.ix_(down, across)], picture=picture)


def colour_of(index: int) -> tuple[int, int, int]:
    """A class's colour. Steps of the golden ratio keep neighbours apart, and never come round."""
    if index == IGNORED:
        return 0, 0, 0
    hue = (0.6 + index * 0.6180339887) % 1
    saturation, brightness = 0.95 - index * 0.7548776662 % 1 * 0.4, 1 - index * 0.569840 % 1 * 0.35
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, brightness)
    return round(255 * red), round(255 * green), round(255 * blue)


class Mask(ClassView):
    """A class for each pixel, laid over the input if that is an image.

    A target is `(H, W)` indices, or one-hot. A prediction is `(classes, H, W)` scores, one plane
    of scores for the second of two classes, or indices.

    Args:
        classes: The names, in the order of their indices.
        ignore_index: The target's value for pixels that have no class. By default −100, and 255
            if there is no such class. Of two classes, 255 is the second if the targets hold only 0
            and 255, as the files of binary masks do.
        logits: Whether a single plane holds logits. By default it does, unless those of every
            row lie between 0 and 1.

    Notes:
        - A mask of another size than its image is stretched. A binary mask needs two names, the
          background's first. In W&B, ignored pixels are the class 255, `ignored`, and a mask with
          more than 255 classes is drawn in colour. A pixel whose scores contain NaN has no class.

    Examples:
        >>> views.Mask(["sky", "road"]).show(torch.tensor([[0, 1, 255]])).mask.tolist()
        [[0, 1, -1]]
    """

    _is_white = False  # whether 255 stands for the second class

    def __init__(
        self, classes: Iterable[Any], ignore_index: int | None = None, *, logits: bool | None = None
    ) -> None:
        if not isinstance(ignore_index, int | np.integer | None):
            raise TypeError(f"ignore_index must be a whole number, got {ignore_index!r}.")
        super().__init__(classes, logits=logits)
        if len(self.classes) == 1:
            raise ValueError(
                f"A mask has two classes or more, got {self.classes}. Name index 0 too, as in "
                f"{['background', *self.classes]}."
            )
        self.ignore_index = ignore_index

    def fitted_to(self, values: Sequence[Any], predictions: Sequence[Any]) -> View:
        is_white = len(self.classes) == 2 and self.ignore_index is None and bool(values)
        targets = (numbers_in(value, self) for value in values)
        is_white = is_white and all(((x == 0) | (x == 255)).all() for x in targets)
        return copy_with(super().fitted_to(values, predictions), _is_white=is_white)

    def show(self, value: Any) -> Overlay:
        planes = numbers_in(value, self)
        plane = self._plane("target", planes)
        is_blank = torch.tensor(False)
        if len(planes) > 1 and self._has_a_plane_for_each_class(planes):
            if has_several_classes(planes[None]):
                raise ValueError(
                    "views.Mask shows one class at each pixel, but a target's planes overlap. "
                    "Make indices of them, or show one plane"
                )
            is_blank = ~planes.any(0)
        plane = plane == 255 if self._is_white else plane
        indices = (plane.round() if plane.is_floating_point() else plane).long()
        if plane.any() and not indices.any() and (plane * 255).round().allclose(plane * 255):
            raise ValueError(
                "A mask holds its indices divided by 255, as ToTensor leaves them. Load it with "
                "PILToTensor"
            )
        usual = [-100, 255] if len(self.classes) <= 255 else [-100]
        ignored = usual if self.ignore_index is None else [int(self.ignore_index)]
        return self._overlay(indices, torch.isin(indices, torch.tensor(ignored)) | is_blank)

    def show_prediction(self, value: Any) -> Overlay:
        scores = numbers_in(value, self)
        plane = self._plane("prediction", scores)
        unknown = scores.isnan().reshape(-1, *plane.shape).any(0)
        if not self._are_indices(plane[~unknown]):
            if len(self.classes) != 2:
                raise self._misfit("prediction", scores)
            plane = plane > (0 if self._are_logits([plane]) else 0.5)
        return self._overlay(plane.long(), unknown)

    def __repr__(self) -> str:
        return f"views.Mask({len(self.classes)} classes, ignore_index={self.ignore_index})"

    def compact_prediction(self, prediction: Any) -> Any:
        if type(self).show_prediction is not Mask.show_prediction:  # a subclass may want it all
            return prediction
        prediction = first_part(prediction, "logits")
        if isinstance(prediction, Tensor) and self._has_a_plane_for_each_class(prediction):
            scores = prediction.byte() if prediction.dtype == torch.bool else prediction
            highest, indices = scores.max(0)
            return torch.where(highest.isnan(), math.nan, indices)
        return prediction

    def _has_a_plane_for_each_class(self, values: Tensor) -> bool:
        return values.ndim == 3 and len(values) == len(self.classes)

    def _plane(self, role: str, values: Tensor) -> Tensor:
        if values.ndim == 3 and len(values) == 1:
            return values[0]
        if self._has_a_plane_for_each_class(values):
            return values.double().argmax(0)
        if values.ndim != 2:
            raise self._misfit(role, values)
        return values

    def _misfit(self, role: str, values: Tensor) -> ValueError:
        count = len(self.classes)
        size = ", ".join(map(str, values.shape[-2:] if values.ndim >= 2 else "HW"))
        return ValueError(
            f"views.Mask has {count} class names, so it needs scores of shape [{count}, {size}] or "
            f"indices of shape [{size}], but a {role} has shape {list(values.shape)}. Pass one "
            "name for each class"
        )

    def _overlay(self, indices: Tensor, ignored: Tensor) -> Overlay:
        unknown = indices[((indices < 0) | (indices >= len(self.classes))) & ~ignored]
        if len(unknown):
            raise ValueError(
                f"views.Mask has {len(self.classes)} class names, but a mask holds the index "
                f"{int(unknown[0])}. Pass one name for each class, or that as ignore_index"
            )
        return Overlay(indices.masked_fill(ignored, IGNORED).int().numpy(), self.classes)
