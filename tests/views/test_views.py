import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from scipy.special import expit, softmax
from torchvision.transforms import Normalize
from torchvision.transforms.functional import to_tensor

from ignite_tb_ext import views
from ignite_tb_ext.views.table import prediction_table

ABC = ["a", "b", "c"]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo(height=5, width=7):
    return np.random.randint(40, 200, (height, width, 3), np.uint8)


def table(target, targets, predictions, input=None, inputs=None):
    inputs = [0] * len(targets) if inputs is None else inputs
    samples = dict(enumerate(zip(inputs, targets, predictions, strict=True)))
    return prediction_table(input or views.Number(), target, samples)


def test_a_normalised_image_comes_back_pixel_for_pixel():
    pixels = photo()
    shown = views.Image(MEAN, STD).show(Normalize(MEAN, STD)(to_tensor(pixels)))
    np.testing.assert_array_equal(shown, pixels)


@pytest.mark.parametrize(
    "form",
    [
        lambda pixels: pixels,
        to_tensor,
        PIL.Image.fromarray,
        lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1),
        lambda pixels: (to_tensor(pixels).half(), "another input"),
        lambda pixels: torch.cat([to_tensor(pixels), torch.ones(1, 5, 7)]),
    ],
)
def test_an_image_may_come_in_any_usual_form(form):
    pixels = photo()
    np.testing.assert_array_equal(views.Image().show(form(pixels)), pixels)


def test_statistics_in_units_of_255_are_understood():
    pixels = photo()
    normalised = (torch.from_numpy(pixels).permute(2, 0, 1) - 120.0) / 60
    np.testing.assert_array_equal(views.Image(120, 60).show(normalised), pixels)


def test_a_column_of_images_shares_a_scale_and_predictions_take_the_targets():
    targets = [torch.tensor([[-1.0, 1.0]]), torch.tensor([[0.0, 0.6]])]
    shown = table(views.Image(), targets, [torch.tensor([[0.0, 9.0]])] * 2)
    assert [cell[0, :, 0].tolist() for cell in shown["target"]] == [[0, 255], [128, 204]]
    assert shown["prediction"][0][0, :, 0].tolist() == [128, 255]


@pytest.mark.parametrize("form", [torch.clone, lambda x: x.softmax(1), lambda x: x.log_softmax(1)])
def test_confidence_is_the_probability_whatever_the_model_gives(form):
    logits = torch.randn(6, 3)
    shown = table(views.Label(ABC), torch.arange(6) % 3, form(logits))
    chances = softmax(logits.numpy(), axis=1)
    assert shown["target"] == ABC * 2
    assert shown["prediction"] == [ABC[index] for index in chances.argmax(1)]
    assert shown["confidence"] == pytest.approx(chances.max(1), rel=1e-5)


def test_one_row_of_logits_that_looks_like_probabilities_does_not_mislead():
    logits = torch.tensor([[0.25, 0.75, 0.0], [-2.0, 0.0, 1.0]])
    shown = table(views.Label(ABC), [0, 0], logits)
    assert shown["confidence"] == pytest.approx(softmax(logits.numpy(), axis=1).max(1))


def test_a_single_score_decides_between_two_classes():
    shown = table(views.Label(["no", "yes"]), torch.tensor([0.0, 1]), torch.tensor([[-2.0], [0.3]]))
    assert shown["target"] == shown["prediction"] == ["no", "yes"]
    assert shown["confidence"] == pytest.approx(expit([2.0, 0.3]))
    told = views.Label(["no", "yes"], logits=True).show_prediction(torch.tensor(0.3))
    assert told["prediction"] == "yes"


def test_labels_may_be_ignored_soft_decided_or_nan():
    view = views.Label({"c": 2, "a": 0, "b": 1})
    targets = [-100, torch.tensor([0.1, 0.2, 0.7]), "b"]
    assert [view.show(target) for target in targets] == [None, "c", "b"]
    assert view.show_prediction(torch.tensor(1)) == {"prediction": "b", "confidence": None}
    assert view.show_prediction(torch.full((3,), torch.nan))["prediction"] is None


@pytest.mark.parametrize("form", [torch.clone, torch.logit])
def test_several_labels_are_a_list_of_any_length(form):
    chances = torch.tensor([[0.1, 0.29, 0.2], [0.31, 0.1, 0.1], [0.9, 0.5, 0.6]])
    shown = table(views.MultiLabel(ABC), chances > 0.3, form(chances))
    assert shown["target"] == shown["prediction"] == [[], ["a"], ABC]


def test_masks_lie_on_the_input_and_ignored_pixels_keep_their_colour():
    pixels, scores = photo(2, 2), torch.randn(3, 2, 2)
    target = torch.tensor([[0, 7], [2, 1]])
    shown = table(views.Mask(ABC, ignore_index=7), [target], [scores], views.Image(), [pixels])
    (wanted,), (made,) = shown["target"], shown["prediction"]
    assert wanted.mask.tolist() == [[0, -1], [2, 1]]
    assert made.mask.tolist() == scores.numpy().argmax(0).tolist()
    np.testing.assert_array_equal(made.picture, pixels)
    assert (wanted.drawn() == pixels).all(-1).tolist() == [[False, True], [False, False]]


def test_a_coarse_mask_is_stretched_and_one_of_other_proportions_refused():
    coarse = torch.tensor([[0, 1]])
    shown = table(views.Mask(ABC), [coarse], [coarse], views.Image(), [torch.rand(2, 4)])
    assert shown["prediction"][0].mask.tolist() == [[0, 0, 1, 1]] * 2
    with pytest.raises(ValueError, match=r"\[1, 2\].*\[4, 2\]"):
        table(views.Mask(ABC), [coarse], [coarse], views.Image(), [torch.rand(4, 2)])


@pytest.mark.parametrize("form", [torch.clone, torch.logit])
def test_one_plane_of_scores_decides_between_two_classes(form):
    chances = torch.tensor([[[0.4, 0.6]]])
    shown = table(views.Mask(["sea", "ship"]), [chances.round()], [form(chances)])
    assert shown["target"][0].mask.tolist() == shown["prediction"][0].mask.tolist() == [[0, 1]]


@pytest.mark.parametrize(("other", "shown"), [(0, 1), (1, -1)])
def test_white_is_a_binary_masks_second_class_unless_that_has_its_own_index(other, shown):
    targets = [torch.tensor([[0, 255]]), torch.tensor([[0, other]])]
    masks = table(views.Mask(["sea", "ship"]), targets, [torch.zeros(1, 2)] * 2)["target"]
    assert masks[0].mask.tolist() == [[0, shown]]


@pytest.mark.parametrize(("classes", "planes"), [(2, 1), (2, 2), (3, 3)])
def test_a_pixel_whose_scores_contain_nan_has_no_class(classes, planes):
    view, scores = views.Mask(ABC[:classes]), torch.full((planes, 1, 3), -2.0)
    scores[-1, 0, 0], scores[0, 0, 1] = 3, torch.nan
    for given in (scores, view.compact_prediction(scores)):
        (shown,) = table(view, [torch.zeros(1, 3)], [given])["prediction"]
        assert shown.mask.tolist() == [[classes - 1, -1, 0]]


def test_a_thousand_classes_have_a_thousand_colours():
    overlay = views.Mask(range(1000)).show(torch.arange(1000)[None])
    assert overlay.mask[0, 255] == 255
    assert len(np.unique(overlay.drawn()[0], axis=0)) == 1000


def test_text_is_decoded_from_ids_or_from_scores():
    view = views.Text(lambda ids: "".join(ABC[index] for index in ids))
    shown = table(view, [torch.tensor([2, 0, -100])], [torch.eye(3)], views.Text(), ["x | y"])
    assert shown.rows == [["x | y", "ca", "abc", 0]]


def test_features_get_a_column_each_and_never_displace_another():
    features = views.Tabular(["age", "target", "index"])
    shown = table(views.Number(), [1], [2], features, [(torch.tensor([30]), torch.ones(2))])
    assert dict(zip(shown.columns, shown.rows[0], strict=True)) == {
        "age": 30,
        "input_target": 1.0,
        "input_index": 1.0,
        "target": 1,
        "prediction": 2,
        "index": 0,
    }


def test_columns_are_picked_from_a_dataframes_row():
    frame = pd.DataFrame({"a": [1], "b": ["x"], "c": [2.5]})
    assert views.Tabular(["c", "b"]).show(frame.iloc[0]) == {"c": 2.5, "b": "x"}
    assert views.Tabular(frame).show(torch.arange(3)) == {"a": 0, "b": 1, "c": 2}


def test_several_numbers_are_a_list_or_named_columns():
    pair = [torch.tensor([1.0, 2.0])], [torch.tensor([3.0, 4.0])]
    assert table(views.Number(), *pair).rows == [[0, [1.0, 2.0], [3.0, 4.0], 0]]
    named = table(views.Number(["x", "y"]), *pair)
    assert named.columns[1:5] == ["target_x", "target_y", "prediction_x", "prediction_y"]
    assert named.rows[0][1:5] == [1.0, 2.0, 3.0, 4.0]


@pytest.mark.parametrize(
    ("view", "target", "prediction", "message"),
    [
        (views.Label(range(9)), 0, torch.zeros(10), r"\[9\].*\[10\]"),
        (views.Label(ABC), 3, torch.zeros(3), "3 class names.*index 3"),
        (views.MultiLabel(ABC), torch.zeros(4), torch.zeros(3), r"\[3\].*target.*\[4\]"),
        (views.Mask(ABC), torch.zeros(2, 5), torch.zeros(4, 2, 5), r"\[3, 2, 5\].*\[4, 2, 5\]"),
        (views.Mask(ABC), torch.full((2, 2), 9), torch.zeros(3, 2, 2), "index 9.*ignore_index"),
        (views.Number(), 1, torch.zeros(10), r"\[\].*\[10\]"),
        (views.Tabular(ABC), torch.zeros(4), torch.zeros(4), r"\[3\].*\[4\]"),
        (views.Image(), torch.zeros(7), torch.zeros(7), r"\[C, H, W\].*\[7\]"),
        (views.Image(MEAN, STD), torch.zeros(1, 2, 2), torch.zeros(1), r"3 channels.*\[1, 2, 2\]"),
        (views.Text(), torch.zeros(2, 3), "", r"\[length\].*\[2, 3\]"),
    ],
)
def test_a_view_that_does_not_fit_names_both_shapes(view, target, prediction, message):
    with pytest.raises(ValueError, match=message):
        table(view, [target], [prediction])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: views.Label(10), "list of names"),
        (lambda: views.Label("cat"), "list of names"),
        (lambda: views.Label([]), "empty"),
        (lambda: views.Mask({0: "a", 2: "b"}), "numbered from 0 to 1"),
        (lambda: views.Mask(ABC, "void"), "whole number"),
        (lambda: views.MultiLabel(ABC, 30), "probability"),
        (lambda: views.Tabular(["a", "a"]), "must all differ"),
        (lambda: views.Text(ABC), "tokenizer.decode"),
        (lambda: views.Image(0.5, 0), "positive"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_misspelled_column_is_refused_and_does_not_shift_the_others():
    row = {"age": 30, "pay": 1.5}
    with pytest.raises(ValueError, match=r"\['Age'\].*\['age', 'pay'\]"):
        views.Tabular(["pay", "Age"]).show(row)
    assert views.Tabular(["years", "wage"]).show(row) == {"years": 30, "wage": 1.5}


def test_a_dict_of_vectors_has_a_column_for_each_feature():
    sample = {"age": torch.tensor([30]), "place": torch.tensor([1.5, 2.5])}
    assert views.Tabular().show(sample) == {"age": 30, "place[0]": 1.5, "place[1]": 2.5}
    assert views.Tabular(["age", "x", "y"]).show(sample) == {"age": 30, "x": 1.5, "y": 2.5}


def test_missing_values_are_empty_cells():
    inputs = [{"day": pd.NaT, "count": pd.NA}]
    shown = table(views.Label(ABC), [torch.tensor(torch.nan)], [1], views.Tabular(), inputs)
    assert shown["day"] == shown["count"] == shown["target"] == [None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_bytes_in_a_wider_type_keep_their_contrast(dtype):
    pixels = photo()
    np.testing.assert_array_equal(views.Image().show(torch.from_numpy(pixels).to(dtype)), pixels)
    assert views.Image().show(torch.tensor([[0, 16]], dtype=dtype)).max() == 255


def test_predicted_indices_may_be_floats():
    assert table(views.Label(ABC), [0, 0], torch.tensor([2.0, 0]))["prediction"] == ["c", "a"]
    mask = torch.tensor([[[2.0, 0.0]]])
    assert table(views.Mask(ABC), [mask], [mask])["prediction"][0].mask.tolist() == [[2, 0]]
    with pytest.raises(ValueError, match="3 class names"):
        views.Mask(ABC).show_prediction(mask + 0.5)


def test_a_mask_of_one_class_is_refused():
    with pytest.raises(ValueError, match=r"\['background', 'ship'\]"):
        views.Mask(["ship"])


def test_several_labels_may_be_names_but_not_indices():
    view = views.MultiLabel(ABC)
    assert [view.show(names) for names in ([], ["c"])] == [[], ["c"]]
    with pytest.raises(ValueError, match="a 0 or a 1 for each class"):
        view.show([0, 1, 2])


def test_the_usual_keys_of_a_dict_are_found_wherever_they_stand():
    pixels, text = photo(), views.Text(lambda ids: [ABC[index] for index in ids])
    sample = {"attention_mask": torch.ones(2), "input_ids": [2, 0], "pixel_values": pixels}
    assert text.show(sample) == "c a"
    np.testing.assert_array_equal(views.Image().show(sample), pixels)
    output = {"loss": torch.tensor(0.5), "logits": torch.tensor([[0.0, 3.0, 1.0]])}
    assert views.Label(ABC).show_prediction(output)["prediction"] == "b"
    assert text.show_prediction(output) == "b"


def test_a_mask_that_was_scaled_like_a_picture_is_refused():
    mask = to_tensor(PIL.Image.fromarray(np.array([[0, 1], [2, 1]], np.uint8)))
    with pytest.raises(ValueError, match="divided by 255"):
        views.Mask(ABC).show(mask)


@pytest.mark.parametrize(("low", "high"), [(200, 4000), (-1000, 400), (-160, 240), (0, 255)])
def test_an_image_in_other_units_has_all_its_grey_levels(low, high):
    raw = torch.linspace(low, high, 256).view(1, 16, 16)
    view = views.Image(raw.mean(), raw.std())
    assert view.show((raw - raw.mean()) / raw.std())[..., 0].flatten().tolist() == list(range(256))
