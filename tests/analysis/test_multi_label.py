from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import multilabel_confusion_matrix
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext.analysis import MultiLabelInterpretation

CLASSES = ["sea", "sky", "road", "never"]


def interpret(scores, targets, classes=CLASSES, device=None, **options):
    """The scores go in as 2×2 pictures."""
    interpretation = MultiLabelInterpretation(classes, **options)
    evaluator = tb.create_evaluator(nn.Flatten(), device=device)
    interpretation.attach(evaluator)
    evaluator.run(DataLoader(TensorDataset(scores.view(-1, 2, 2), targets), 7, shuffle=True))
    return interpretation


@pytest.fixture
def scores():
    return 2 * torch.randn(100, 4)


@pytest.fixture
def targets():
    return torch.randint(2, (100, 4)) * torch.tensor([1, 1, 1, 0])


@pytest.mark.parametrize("options", [{}, {"threshold": 0.8}])
def test_matches_scikit_learn(scores, targets, options, device):
    expected = multilabel_confusion_matrix(
        targets, scores.sigmoid() > options.get("threshold", 0.3)
    )
    found = interpret(scores, targets, device=device, **options)
    np.testing.assert_array_equal(found.confusion_matrix(), expected)


@pytest.mark.parametrize("largest", [True, False])
def test_top_losses_overall_and_for_each_class(scores, targets, largest):
    found = interpret(scores, targets.bool(), keep=10)
    losses = F.softplus(scores * (1 - 2 * targets))
    overall = losses.mean(1).topk(20, largest=largest)
    torch.testing.assert_close(found.top_losses(20, largest), tuple(overall))
    for name, own in zip(CLASSES, losses.T, strict=True):
        expected = own.topk(10, largest=largest)
        torch.testing.assert_close(found.top_losses(10, largest, label=name), tuple(expected))


def test_a_model_that_gives_probabilities(scores, targets):
    found = interpret(scores.sigmoid(), targets, loss_fn=nn.BCELoss(), activation=nn.Identity())
    expected = interpret(scores, targets)
    assert torch.equal(found.confusion_matrix(), expected.confusion_matrix())
    torch.testing.assert_close(found.top_losses(5), expected.top_losses(5), rtol=1e-4, atol=0)


def test_most_confused_pairs_a_missed_label_with_a_wrong_one(scores, targets):
    expected = Counter()
    for actual, predicted in zip(targets.bool(), scores.sigmoid() > 0.3, strict=True):
        for a, p in product(range(4), repeat=2):
            if actual[a] and not predicted[a] and predicted[p] and not actual[p]:
                expected[CLASSES[a], CLASSES[p]] += 1
    found = interpret(scores, targets).most_confused(4)
    assert {(a, p): n for a, p, n in found} == {k: n for k, n in expected.items() if n >= 4}
    assert [n for *_, n in found] == sorted((n for *_, n in found), reverse=True)


def test_the_plot_has_a_row_for_each_class_and_no_nan(scores, targets):
    found = interpret(scores, targets)
    matrices = multilabel_confusion_matrix(targets, scores.sigmoid() > 0.3)
    counts = [[tp, fn, fp, tn] for (tn, fp), (fn, tp) in matrices]
    written = [int(text.get_text()) for text in found.plot_confusion_matrix().axes[0].texts]
    assert written == np.ravel(counts).tolist()

    texts = [text.get_text() for text in found.plot_confusion_matrix(True).axes[0].texts]
    assert texts[0] == f"{counts[0][0] / targets[:, 0].sum():.2f}"
    assert texts[12:14] == ["0.00", "0.00"]


def test_captions_say_which_labels_were_found_missed_and_wrong():
    found = interpret(torch.tensor([[9.0, -9, 9, 9]]), torch.tensor([[1, 1, 0, 0]]))
    lines = found.plot_top_losses().axes[0].get_title().splitlines()
    assert lines[:3] == ["found: sea", "missed: sky", "wrong: road, never"]


def test_mistakes_name_their_fix(scores, targets):
    with pytest.raises(ValueError, match="use ClassificationInterpretation"):
        interpret(scores, targets[:, 0])
    with pytest.raises(ValueError, match="from 0 to 1"):
        MultiLabelInterpretation(CLASSES, 30)
    with pytest.raises(ValueError, match="one of the classes"):
        interpret(scores, targets).top_losses(label="moon")
    with pytest.raises(ValueError, match="keep=80"):
        interpret(scores, targets).top_losses(80, label="sea")
    with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
        interpret(scores, targets, loss_fn=nn.MultiLabelSoftMarginLoss()).top_losses(label="sea")


@pytest.mark.parametrize("share", [0.03, 0.5], ids=["few labels", "many labels"])
def test_many_classes_in_large_batches_match_the_whole_table(share):
    scores, targets = torch.randn(900, 40) + 5 * (share - 0.5), torch.rand(900, 40) < share
    scores[500, 3] = torch.nan
    found, evaluator = (
        MultiLabelInterpretation(range(40), keep=5),
        tb.create_evaluator(nn.Identity()),
    )
    found.attach(evaluator)
    evaluator.run(DataLoader(TensorDataset(scores, targets), 300))

    predicted = scores.sigmoid() > 0.3
    pairs = (targets & ~predicted).double().T @ (predicted & ~targets).double()
    expected = {(a, p): pairs[a, p] for a, p in pairs.nonzero().tolist()}
    assert {(a, p): count for a, p, count in found.most_confused()} == expected
    losses = F.softplus(scores.double() * (1 - 2 * targets.double()))
    for label, largest in product(range(40), (True, False)):
        values, indices = found.top_losses(5, largest, label=label)
        expected = losses[:, label].topk(5, largest=largest).values
        torch.testing.assert_close(values, expected.float(), equal_nan=True)
        torch.testing.assert_close(values, losses[indices, label].float(), equal_nan=True)


def test_of_a_classs_equal_losses_the_earliest_are_kept():
    found, evaluator = MultiLabelInterpretation(CLASSES, keep=3), tb.create_evaluator(nn.Identity())
    found.attach(evaluator)
    evaluator.run([(torch.zeros(2, 4), torch.zeros(2, 4))] * 10)
    assert found.top_losses(label="sky")[1].tolist() == [0, 1, 2]


def test_the_default_loss_is_torchs_for_soft_targets_and_extreme_scores():
    scores, targets = 30 * torch.randn(100, 4), torch.rand(100, 4)
    losses, indices = interpret(scores, targets).top_losses()
    expected = F.binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1)
    torch.testing.assert_close(losses, expected[indices])


def test_a_sigmoids_scores_get_no_second_one(scores, targets):
    found = interpret(scores.sigmoid(), targets, loss_fn=nn.BCELoss())
    expected = multilabel_confusion_matrix(targets, scores.sigmoid() > 0.3)
    np.testing.assert_array_equal(found.confusion_matrix(), expected)
    unsure = interpret(scores.sigmoid(), targets)
    for result in (unsure.confusion_matrix, unsure.top_losses):
        with pytest.raises(ValueError, match="BCELoss"):
            result()


def test_the_default_loss_goes_by_the_activation():
    scores, targets = torch.randn(20, 4).sigmoid(), torch.randint(2, (20, 4)).float()
    losses, indices = interpret(scores, targets, activation=nn.Identity()).top_losses()
    expected = F.binary_cross_entropy(scores, targets, reduction="none").mean(1)
    torch.testing.assert_close(losses, expected[indices])
