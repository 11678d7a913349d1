import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import ignite_tb_ext as tb
from ignite_tb_ext.analysis import ClassificationInterpretation
from ignite_tb_ext.analysis.plots import pixels_of
from tests.support import decode_png, read_events, sgd

CLASSES = ["cat", "dog", "bird", "never"]


def interpret(scores, targets, classes=CLASSES, **options):
    interpretation = ClassificationInterpretation(classes, **options)
    evaluator = tb.create_evaluator(nn.Identity())
    interpretation.attach(evaluator)
    evaluator.run(list(zip(scores.split(7), targets.split(7), strict=True)))
    return interpretation


@pytest.fixture
def scores():
    return torch.randn(100, 4) - torch.tensor([0, 0, 0, 100])


@pytest.fixture
def targets():
    return torch.randint(3, (100,))


def test_matches_scikit_learn(scores, targets, device):
    found = interpret(scores.to(device), targets.to(device))
    expected = confusion_matrix(targets, scores.argmax(1), labels=range(4))
    found.confusion_matrix().zero_()
    np.testing.assert_array_equal(found.confusion_matrix(), expected)

    losses = -scores.log_softmax(1)[range(100), targets]
    torch.testing.assert_close(found.top_losses(10), tuple(losses.topk(10)))


@pytest.mark.parametrize("least", [1, 11, 1000])
def test_most_confused_are_the_mistakes_in_descending_order(scores, targets, least):
    matrix = confusion_matrix(targets, scores.argmax(1))
    mistakes = [(CLASSES[a], CLASSES[p], n) for (a, p), n in np.ndenumerate(matrix) if a != p]
    expected = sorted((each for each in mistakes if each[2] >= least), key=lambda each: -each[2])
    assert interpret(scores, targets).most_confused(least) == expected


def test_one_hot_and_column_targets_count_as_indices(scores, targets):
    expected = interpret(scores, targets)
    for form in (F.one_hot(targets, 4), F.one_hot(targets, 4).float(), targets[:, None].int()):
        found = interpret(scores, form)
        assert torch.equal(found.confusion_matrix(), expected.confusion_matrix())
        torch.testing.assert_close(found.top_losses(), expected.top_losses())


@pytest.mark.parametrize("shape", [(40,), (40, 1)])
def test_one_logit_serves_two_classes(shape):
    logits, targets = torch.randn(40), torch.randint(2, (40,))
    found = interpret(logits.view(shape), targets, ["no", "yes"])
    np.testing.assert_array_equal(found.confusion_matrix(), confusion_matrix(targets, logits > 0))
    losses = F.softplus(logits * (1 - 2 * targets))
    torch.testing.assert_close(found.top_losses(5), tuple(losses.topk(5)))


def test_the_loss_and_the_activation_are_the_users(scores, targets):
    distances, weights = -scores, torch.tensor([1.0, 5, 1, 1])
    found = interpret(
        distances,
        targets,
        loss_fn=lambda d, y: F.cross_entropy(-d, y, weights, reduction="none"),
        activation=lambda d: F.softmin(d, 1),
    )
    assert torch.equal(found.confusion_matrix(), interpret(scores, targets).confusion_matrix())
    losses = -scores.log_softmax(1)[range(100), targets] * weights[targets]
    torch.testing.assert_close(found.top_losses(5), tuple(losses.topk(5)))


def test_each_pixel_counts_but_for_ignored_ones():
    scores, targets = torch.randn(9, 4, 3, 3), torch.randint(4, (9, 3, 3))
    targets[:, 0], targets[2] = 255, 255
    found = interpret(scores, targets, loss_fn=nn.CrossEntropyLoss(ignore_index=255))

    counted = targets != 255
    expected = confusion_matrix(targets[counted], scores.argmax(1)[counted])
    np.testing.assert_array_equal(found.confusion_matrix(), expected)
    losses, indices = found.top_losses()
    assert sorted(indices.tolist()) == [0, 1, 3, 4, 5, 6, 7, 8]
    for loss, at in zip(losses, indices, strict=True):
        own = F.cross_entropy(scores[at, None], targets[at, None], ignore_index=255)
        torch.testing.assert_close(loss, own)
    assert "% right" in found.plot_top_losses(1).axes[0].get_title()


def test_a_loss_whose_ignore_index_is_none_counts_every_target(scores, targets):
    def loss_fn(scores, targets, ignore_index):
        return F.cross_entropy(scores, targets)

    found = interpret(scores, targets, loss_fn=partial(loss_fn, ignore_index=None))
    expected = confusion_matrix(targets, scores.argmax(1), labels=range(4))
    np.testing.assert_array_equal(found.confusion_matrix(), expected)


def test_the_normalised_plot_has_no_nan_for_a_class_that_never_occurs(scores, targets):
    figure = interpret(scores, targets).plot_confusion_matrix(
        True, title="Pets", cmap="magma", decimals=3
    )
    expected = confusion_matrix(targets, scores.argmax(1), labels=range(4), normalize="true")
    axes = figure.axes[0]
    np.testing.assert_allclose(axes.images[0].get_array(), expected)
    cells = {text.get_position()[::-1]: text.get_text() for text in axes.texts}
    assert cells == {at: f"{share:.3f}" for at, share in np.ndenumerate(expected)}
    assert (axes.get_title(), axes.images[0].cmap.name) == ("Pets", "magma")
    assert [label.get_text() for label in axes.get_yticklabels()] == CLASSES


def test_cell_text_can_be_turned_on_and_off(scores, targets):
    assert not interpret(scores, targets).plot_confusion_matrix(cell_text=False).axes[0].texts
    many = interpret(torch.eye(40), torch.arange(40), range(40))
    assert not many.plot_confusion_matrix().axes[0].texts
    assert len(many.plot_confusion_matrix(cell_text=True).axes[0].texts) == 40


def test_a_lone_mistake_among_thousands_of_classes_is_drawn_in_little_memory():
    size, (actual, predicted) = 4001, (3210, 700)
    scores = F.one_hot(torch.tensor([0, 0, size - 1, predicted]), size).float()
    found = interpret(scores, torch.tensor([0, 0, size - 1, actual]), range(size))
    tracemalloc.start()
    try:
        figure = found.plot_confusion_matrix(normalize=True)
        picture = pixels_of(figure)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    def darkness(row, column):
        x, y = figure.axes[0].transData.transform((column, row))
        top = picture.shape[1] - round(y)
        return (picture[0, top - 5 : top + 5, round(x) - 5 : round(x) + 5] < 100).sum()

    assert peak < 8 * size**2  # less than one copy of the matrix
    assert darkness(actual, predicted) >= 16
    assert darkness(predicted, actual) == 0


def test_dollar_signs_start_no_formula():
    names = [r"$\nosuch$", "$1 to $_"]
    interpretation = ClassificationInterpretation(names)
    evaluator = tb.create_evaluator(nn.Flatten())
    interpretation.attach(evaluator)
    evaluator.run([(torch.tensor([[[[0.0, 1.0]]]]), torch.tensor([0]))])

    worst = interpretation.plot_top_losses()
    assert worst.axes[0].get_title().splitlines()[:2] == [
        f"actual: {names[0]} (0.27)",
        f"predicted: {names[1]} (0.73)",
    ]
    for figure in (worst, interpretation.plot_confusion_matrix(title=names[0])):
        assert pixels_of(figure).min() == 0  # as formulas, they could not be drawn


def test_both_plots_reach_tensorboard_at_the_trainers_iteration(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 4))
    data = [(torch.rand(2, 1, 4, 4), torch.arange(2))] * 3
    trainer = tb.create_trainer(model, sgd(model), nn.CrossEntropyLoss())
    evaluator = tb.create_evaluator(model)
    tb.Validate(evaluator, data[:1]).attach(trainer)
    with tb.TensorBoardSink(tmp_path) as sink:
        found = ClassificationInterpretation(CLASSES, sink=sink)
        found.attach(evaluator)
        trainer.run(data)
        found.log(sink, step=50)

    plots = {"confusion_matrix": found.plot_confusion_matrix, "top_losses": found.plot_top_losses}
    for name, plot in plots.items():
        events = read_events(tmp_path).Images(f"valid/{name}")
        assert [event.step for event in events] == [3, 50]
        picture = decode_png(events[0].encoded_image_string)
        np.testing.assert_array_equal(picture, pixels_of(plot()).transpose(1, 2, 0))


def test_a_tag_keeps_a_second_evaluators_plots_apart(scores, targets, sink):
    interpret(scores, targets, sink=sink, tag="test")
    assert list(sink.images) == ["test/confusion_matrix"]


def test_mistakes_name_their_fix(scores, targets):
    with pytest.raises(ValueError, match=r"3 classes.*\[7, 4\]"):
        interpret(scores, targets, CLASSES[:3])
    with pytest.raises(ValueError, match="ignore_index"):
        interpret(scores, targets + 4)
    with pytest.raises(ValueError, match="decimals"):
        interpret(scores, targets).plot_confusion_matrix(decimals=-1)
    for classes in (3, "abc", {"cat", "dog"}):
        with pytest.raises(TypeError, match="list of names"):
            ClassificationInterpretation(classes)
    for classes in ([], {"cat": 1}):
        with pytest.raises(ValueError, match="list of names"):
            ClassificationInterpretation(classes)


def test_classes_may_be_a_data_sets_class_to_idx():
    assert ClassificationInterpretation({"dog": 1, "cat": 0}).classes == ["cat", "dog"]


def test_a_softmaxs_scores_get_no_second_one(scores, targets):
    losses = F.cross_entropy(scores, targets, reduction="none")
    found = interpret(scores.softmax(1), targets).top_losses(10)
    torch.testing.assert_close(found, tuple(losses.topk(10)))


@pytest.mark.parametrize("lengths", [(3, 4, 5), (4, 3)])
def test_a_batch_that_is_as_long_as_there_are_classes(lengths):
    tags = [torch.randint(4, (6, length)) for length in lengths]
    data = [(5.0 * F.one_hot(y, 4), y) for y in tags]
    (found := ClassificationInterpretation(CLASSES)).attach(
        evaluator := tb.create_evaluator(nn.Identity())
    )
    if lengths[0] == 4:
        with pytest.raises(ValueError, match="classes second"):
            evaluator.run(data)
        return
    evaluator.run(data)
    assert found.confusion_matrix().equal(torch.cat(tags, 1).flatten().bincount().diag())


def test_a_wrapped_loader_that_shuffles_is_said_not_to_be_followed(scores, targets):
    ClassificationInterpretation(CLASSES).attach(evaluator := tb.create_evaluator(nn.Identity()))
    loader = DataLoader(TensorDataset(scores, targets), 7, shuffle=True)
    with pytest.warns(UserWarning, match="in the order seen"):
        evaluator.run(tqdm(loader, disable=True))


def test_a_sigmoid_that_stays_low_gets_no_second_one():
    scores, targets = 0.2 * torch.rand(20, 1) + 0.01, torch.randint(2, (20, 1)).float()
    with pytest.raises(ValueError, match="between 0 and 1"):
        interpret(scores, targets, ["no", "yes"]).confusion_matrix()
    losses, at = interpret(scores, targets, ["no", "yes"], activation=nn.Identity()).top_losses()
    torch.testing.assert_close(
        losses, F.binary_cross_entropy(scores, targets, reduction="none")[at, 0]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nor_does_a_softmax_in_half_precision(dtype):
    logits, targets = 2 * torch.randn(28, 4), torch.randint(3, (28,))
    losses, at = interpret(logits.softmax(1).to(dtype), targets).top_losses(3)
    expected = F.cross_entropy(logits, targets, reduction="none")[at]
    torch.testing.assert_close(losses.float(), expected, rtol=0.02, atol=0)
