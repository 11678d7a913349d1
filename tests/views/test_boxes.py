import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import ignite_tb_ext as tb
from ignite_tb_ext.views.masks import colour_of
from tests.support import Apply

CLASSES = ["background", "cat", "dog"]
FOUND = {
    "boxes": torch.tensor([[8.0, 16, 40, 48], [0, 0, 60, 60]]),
    "labels": torch.tensor([2, 1]),
    "scores": torch.tensor([0.9, 0.3]),
}


def table_of(sink, images, targets, view):
    evaluator = tb.create_evaluator(Apply(lambda images: [FOUND] * len(images)))
    tb.PredictionTable(sink, view, tb.views.Boxes(CLASSES)).attach(evaluator)
    evaluator.run([(tuple(images), tuple(targets))])
    return sink.tables["valid/predictions"][0][1]


def test_each_images_boxes_are_drawn_on_it_in_their_classs_colour(sink):
    images = [torch.full((3, 64, width), 0.5) for width in (64, 48, 64)]
    none = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}
    cat = {"boxes": torch.tensor([[4.0, 20, 30, 60]]), "labels": torch.tensor([1])}
    table = table_of(sink, images, [none, cat, none], tb.views.Image(0, 1))
    assert table.columns == ["input", "target", "prediction", "index"]
    assert len(np.unique(table["target"][0])) == 1
    for picture, label, (x1, y1, x2, y2) in (
        (table["target"][1], 1, cat["boxes"][0].int() * 4),
        (table["prediction"][0], 2, FOUND["boxes"][0].int() * 4),
    ):
        rows, columns = np.nonzero((picture == colour_of(label)).all(2)[y1:])  # below the caption
        assert (columns.min(), columns.max(), rows.max() + y1) == (x1, x2, y2)
    assert not (table["prediction"][0] == colour_of(1)).all(2).any()  # its score is too low


def test_without_a_picture_they_are_listed(sink):
    table = table_of(sink, [torch.zeros(2)] * 3, [FOUND] * 3, tb.views.Number())
    assert table["prediction"] == ["dog 0.90 [8, 16, 40, 48]"] * 3


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (torch.zeros(2, 4), "dict with 'boxes' and 'labels'"),
        ({**FOUND, "labels": torch.tensor([1, 3])}, "label 3"),
        ({**FOUND, "labels": torch.tensor([1])}, "1 labels"),
        (
            {
                **FOUND,
                "boxes": tv_tensors.BoundingBoxes(
                    FOUND["boxes"], format="XYWH", canvas_size=(9, 9)
                ),
            },
            "XYWH",
        ),
    ],
)
def test_other_forms_are_refused(sample, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tb.views.Boxes(CLASSES).show(sample)
