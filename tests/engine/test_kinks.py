"""Losses that bend at a mean over their batch, and those that only look so."""

import pytest
import torch
import torch.nn.functional as F

import ignite_tb_ext as tb
from tests.engine.test_checked_weights import HOMES, run, trainer_with
from tests.engine.test_found_weights import big_batch, padded, tagger, tokens
from tests.support import assert_identical, gradients_of, relative_error

pytestmark = pytest.mark.filterwarnings("error:.*cannot be combined")

BENT = {
    "flooding": lambda p, y: (tokens(p, y) - 0.3).abs() + 0.3,
    "flooding by where": lambda p, y: (loss := tokens(p, y)).where(loss > 0.3, 0.6 - loss),
    "flooding by its sign": lambda p, y: (loss := tokens(p, y)) * (loss - 0.3).sign(),
    "a floor": lambda p, y: tokens(p, y).clamp(min=0.3),
    "a tensor as the floor": lambda p, y: torch.max(tokens(p, y), torch.tensor(0.3)),
    "a hinge that is not yet active": lambda p, y: tokens(p, y) + F.relu(p.square().mean() - 50),
    "free bits": lambda p, y: tokens(p, y) + p.square().mean((0, 1)).clamp(min=1e-3).sum(),
    "a target for a term": lambda p, y: tokens(p, y) + 2 * (25 - p.square().sum() / len(p)).abs(),
}
STRAIGHT = {
    "a guard at zero": lambda p, y: tokens(p, y).clamp(min=1e-8),
    "a score's range": lambda p, y: ((1 - p.tanh().mean()) / 2).clamp(0, 1),
    "zero if nothing counts": lambda p, y: (1 - p.tanh().mean()).where((y != 9).any(), 0),
    "a hinge for each item": lambda p, y: F.relu(1 - p).mean(),
    "a hinge for each sample": lambda p, y: F.relu(5 - p.mean((1, 2))).mean(),
    "free bits for each sample": lambda p, y: p.square().mean(1).clamp(min=0.1).sum(1).mean(),
    "a loop of hinges": lambda p, y: sum(F.relu(5 - row.mean()) for row in p) / len(p),
}


def assert_exact(loss_fn, home, handler, data):
    trainer, model = trainer_with(home, loss_fn)
    run(trainer, data, handler)
    expected = big_batch(loss_fn, data)[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-10


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("loss_fn", BENT.values(), ids=BENT)
@pytest.mark.matrix
def test_a_bent_mean_is_refused_before_the_first_update(loss_fn, home):
    trainer, model = trainer_with(home, loss_fn, lr=1)
    with pytest.raises(ValueError, match="flooding and free bits"):
        run(trainer, padded((4, 3, 5)), tb.GradientAccumulation(3))
    assert_identical(model, tagger())


def test_microbatches_are_exact_with_parts_on_both_sides_of_the_kink():
    [(x, y)] = data = padded((12,))
    with torch.no_grad():
        first, second = (tokens(tagger()(x[rows]), y[rows]) for rows in (slice(6), slice(6, 12)))
    level = float(0.1 * first + 0.9 * second)
    assert_exact(lambda p, y: (tokens(p, y) - level).abs(), "loss_fn", tb.Microbatches(6), data)


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("loss_fn", STRAIGHT.values(), ids=STRAIGHT)
@pytest.mark.matrix
def test_a_kink_within_each_sample_is_exact(loss_fn, home):
    assert_exact(loss_fn, home, tb.GradientAccumulation(3), padded((4, 3, 5)))
