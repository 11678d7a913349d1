"""Bounding boxes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
from PIL import ImageDraw, ImageFont

from ignite_tb_ext.functional.values import Array
from ignite_tb_ext.views.labels import checked_threshold
from ignite_tb_ext.views.masks import colour_of
from ignite_tb_ext.views.view import View, names_of, numbers_in

_SMALLEST_SIDE, _FONT_SIZE = 256, 12  # in pixels; a small picture is enlarged to hold the captions


@dataclass(frozen=True, eq=False)
class Detections:
    """One sample's boxes, until they are drawn on its picture.

    Attributes:
        boxes: For each, `x1, y1, x2, y2` in pixels.
        labels: Their classes' indices, which decide the colours.
        captions: What is written on them.
    """

    boxes: Sequence[Sequence[float]]
    labels: Sequence[int]
    captions: Sequence[str]

    def drawn_on(self, picture: Array) -> Array:
        factor = math.ceil(_SMALLEST_SIDE / max(picture.shape[:2]))
        image = PIL.Image.fromarray(picture.repeat(factor, 0).repeat(factor, 1))
        zoom = max(max(image.size) / (1.5 * _SMALLEST_SIDE), 1)  # a large one is shown smaller
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(round(_FONT_SIZE * zoom))
        rows = list(zip(self.boxes, self.labels, self.captions, strict=True))
        for box, label, caption in reversed(rows):  # the likeliest on top
            x1, y1, x2, y2 = (factor * value for value in box)
            (left, right), (top, bottom), colour = (
                sorted((x1, x2)),
                sorted((y1, y2)),
                colour_of(label),
            )
            draw.rectangle((left, top, right, bottom), outline=colour, width=round(2 * zoom))
            *_, width, height = draw.textbbox((0, 0), f" {caption} ", font)
            x, y = max(min(left, image.width - width), 0), max(top - height - 1, 0)
            draw.rectangle((x, y, x + width, y + height + 1), colour)
            is_light = np.dot(colour, (0.3, 0.6, 0.1)) > 128
            draw.text((x, y), f" {caption}", "black" if is_light else "white", font)
        return np.array(image)

    def __str__(self) -> str:
        rows = zip(self.captions, self.boxes, strict=True)
        return "\n".join(f"{caption} {[round(value) for value in box]}" for caption, box in rows)


class Boxes(View):
    """Bounding boxes with their classes, drawn on the input if that is an image, and else listed.

    A target is a dict with `"boxes"`, as `x1, y1, x2, y2` in pixels, and `"labels"`. A prediction
    also has `"scores"`. This is the form of torchvision's detectors.

    Args:
        classes: The names, in the order of their indices. For torchvision, the background is first.
        threshold: A predicted box is shown if its score is at least this.

    Examples:
        >>> found = {"boxes": [[1, 2, 8, 9], [0, 0, 4, 4]], "labels": [1, 1], "scores": [0.9, 0.2]}
        >>> print(views.Boxes(["background", "cat"]).show_prediction(found))
        cat 0.90 [1, 2, 8, 9]
    """

    def __init__(self, classes: Iterable[Any], threshold: float = 0.5) -> None:
        self.classes: list[str] = names_of("classes", classes)
        self.threshold: float = checked_threshold(threshold)

    def show(self, value: Any) -> Detections:
        if not isinstance(value, Mapping) or not {"boxes", "labels"} <= value.keys():
            got = f"the keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
            raise TypeError(
                f"views.Boxes needs a dict with 'boxes' and 'labels' for each sample, got {got}. "
                "Bring it into that form with output_transform="
            )
        layout = getattr(getattr(value["boxes"], "format", None), "name", "XYXY")
        boxes, labels = (numbers_in(value[key], self) for key in ("boxes", "labels"))
        if layout != "XYXY" or boxes.numel() != 4 * labels.numel():
            raise ValueError(
                f"views.Boxes needs x1, y1, x2, y2 for each label, but a sample has {layout} boxes "
                f"of shape {list(boxes.shape)} and {labels.numel()} labels. Convert them with "
                "torchvision.ops.box_convert"
            )
        boxes, labels = boxes.reshape(-1, 4), labels.reshape(-1).long()
        if len(unknown := labels[(labels < 0) | (labels >= len(self.classes))]):
            raise ValueError(
                f"views.Boxes has {len(self.classes)} class names, but a box has the label "
                f"{int(unknown[0])}. Pass one name for each class, the background too"
            )
        shown, captions = boxes.isfinite().all(1), [self.classes[at] for at in labels.tolist()]
        if "scores" in value:
            scores = numbers_in(value["scores"], self).reshape(-1)
            shown &= scores >= self.threshold
            captions = [
                f"{name} {s:.2f}" for name, s in zip(captions, scores.tolist(), strict=True)
            ]
        kept = torch.nonzero(shown).flatten().tolist()
        return Detections(
            boxes[kept].tolist(), labels[kept].tolist(), [captions[at] for at in kept]
        )

    def compact_prediction(self, prediction: Any) -> Any:
        if type(self) is not Boxes or not isinstance(prediction, Mapping):
            return prediction
        return {key: value for key, value in prediction.items() if key != "masks"}

    def __repr__(self) -> str:
        return f"views.Boxes({len(self.classes)} classes, threshold={self.threshold})"
