"""Losses that bend or curve at a mean over their batch, and those that only look so."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import ignite_tb_ext as tb
from tests.engine.test_checked_weights import HOMES, hand_written, run, trainer_with
from tests.engine.test_found_weights import big_batch, padded, tagger, tokens
from tests.support import assert_identical, gradients_of, joined, relative_error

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
    "an if on the loss": lambda p, y: 0.1 * loss if (loss := tokens(p, y)) > 1 else loss,
    "flooding by an if": lambda p, y: loss if (loss := tokens(p, y)).item() > 0.3 else 0.6 - loss,
    "a mask on the loss": lambda p, y: (loss := tokens(p, y)) * (loss.detach() > 0.3),
    "an if on one term": lambda p, y: tokens(p, y) + (t if (t := p.square().mean()) > 0.01 else 0),
}
STRAIGHT = {
    "an if against spikes": lambda p, y: 0 * loss if (loss := tokens(p, y)) > 100 else loss,
    "an if on a term at zero": lambda p, y: loss if (loss := tokens(p, y)) > 0 else 0 * p.sum(),
    "an if against NaN": lambda p, y: loss if (loss := tokens(p, y)).isfinite() else 0 * p.sum(),
    "a loss that is read": lambda p, y: (loss := tokens(p, y)) + 0 * loss.item(),
    "an if for each sample": lambda p, y: sum(damped(row.square().mean()) for row in p) / len(p),
    "a guard at zero": lambda p, y: tokens(p, y).clamp(min=1e-8),
    "a score's range": lambda p, y: ((1 - p.tanh().mean()) / 2).clamp(0, 1),
    "zero if nothing counts": lambda p, y: (1 - p.tanh().mean()).where((y != 9).any(), 0),
    "a hinge for each item": lambda p, y: F.relu(1 - p).mean(),
    "a hinge for each sample": lambda p, y: F.relu(5 - p.mean((1, 2))).mean(),
    "free bits for each sample": lambda p, y: p.square().mean(1).clamp(min=0.1).sum(1).mean(),
    "a loop of hinges": lambda p, y: sum(F.relu(5 - row.mean()) for row in p) / len(p),
    "a Dice for each sample": lambda p, y: tokens(p, y) + dice(p, y, (1,)),
    "a norm for each sample": lambda p, y: p.flatten(1).norm(dim=1).mean(),
    "a span of each sample": lambda p, y: torch.stack(spans(p, y, torch.mean)).square().mean(),
    "the top of each sample": lambda p, y: (
        torch.stack([r.topk(2, 0)[0] for r in p]).square().mean()
    ),
    "samples without padding": lambda p, y: torch.cat(spans(p, y, lambda x, _: x)).square().mean(),
    "the size of a positive mean": lambda p, y: tokens(p, y).abs(),
}
CURVED = {
    "Dice": lambda p, y: dice(p, y, (0, 1)),
    "Dice, class by class": lambda p, y: sum(dice(p[..., [c]], y, (0, 1, 2)) for c in range(3)),
    "a root": lambda p, y: (p + 3).square().mean().sqrt(),
    "a norm": lambda p, y: (p + 3).norm() / p.numel() ** 0.5,
    "a logarithm": lambda p, y: (p + 3).square().mean().log(),
    "matched features": lambda p, y: (p.mean((0, 1)) - 3).square().mean(),
}


def damped(loss):
    return 0.1 * loss if loss > 0.1 else loss


def dice(p, y, dims):
    scores, wanted = p.sigmoid(), (y[..., None] % 2).to(p).expand_as(p)
    return 1 - (2 * (scores * wanted).sum(dims) / (scores + wanted).sum(dims)).mean()


def spans(p, y, pool):
    return [pool(p[at, :length], 0) for at, length in enumerate((y >= 0).sum(1))]


def alike(sizes):
    """Batches for which an untrained model's outputs hardly differ."""
    return [(1e-3 * x, torch.arange(6).expand_as(y) % 5) for x, y in padded(sizes)]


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


def test_an_if_on_the_loss_of_an_unchanged_step_is_refused():
    model = tagger()
    optimizer = torch.optim.SGD(model.parameters(), 1)

    def step(engine, batch):
        optimizer.zero_grad()
        damped(tokens(model(batch[0]), batch[1])).backward()
        optimizer.step()

    with pytest.raises(ValueError, match="if loss > 1"):
        run(Engine(step), padded((4, 3, 5)), tb.GradientAccumulation(3))
    assert_identical(model, tagger())


def test_an_if_on_the_losss_item_is_refused_and_sees_no_false_value():
    read = []

    def loss_fn(p, y):
        read.append(value := (loss := tokens(p, y)).item())
        assert not loss < 0.01
        return 0.1 * loss if value > 0.1 else loss

    trainer, _ = trainer_with(HOMES[0], loss_fn)
    with pytest.raises(ValueError, match="if loss > 1"):
        run(trainer, padded((4, 3, 5)), tb.GradientAccumulation(3))
    assert not any(value < 0.01 for value in read)


def test_an_if_on_a_term_of_the_weights_alone_is_exact():
    def loss_of(model, x, y):
        return tokens(model(x), y) + damped(model[0].weight.square().mean() * 10)

    model, reference, data = tagger(), tagger(), padded((4, 3, 5))
    run(hand_written(model, partial(loss_of, model)), data, tb.GradientAccumulation(3))
    loss_of(reference, *joined(data)).backward()
    found, expected = (gradients_of(m.named_parameters()) for m in (model, reference))
    assert relative_error(found, expected) < 1e-10


def test_microbatches_are_exact_under_an_if_that_only_later_parts_meet():
    def loss_fn(p, y):
        return 0.1 * loss if (loss := tokens(p, y)) > 1.55 else loss

    [(x, _)] = padded((12,))
    hard, easy = tagger()(x).argmin(-1), tagger()(x).argmax(-1)
    later = x, torch.cat([easy[:6], hard[6:]])
    trainer, model = trainer_with("loss_fn", loss_fn)
    run(trainer, [(x, hard), later], tb.Microbatches(6))
    expected = big_batch(loss_fn, [later])[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-10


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


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("term", CURVED.values(), ids=CURVED)
@pytest.mark.matrix
def test_a_curved_term_is_refused_although_its_parts_agree_as_yet(term, home):
    trainer, model = trainer_with(home, lambda p, y: tokens(p, y) + 0.3 * term(p, y), lr=1)
    with pytest.raises(ValueError, match="compares samples"):
        run(trainer, alike((4, 3, 5)), tb.GradientAccumulation(3))
    assert_identical(model, tagger())


@pytest.mark.parametrize("term", CURVED.values(), ids=CURVED)
@pytest.mark.matrix
def test_microbatches_are_exact_when_a_curved_terms_parts_come_to_differ(term):
    def loss_fn(p, y):
        return tokens(p, y) + 0.3 * term(p, y)

    trainer, model = trainer_with("loss_fn", loss_fn)
    run(trainer, [*alike((12,)), *(later := padded((12,)))], tb.Microbatches(5))
    expected = big_batch(loss_fn, later)[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-10


def test_a_curved_term_that_is_tiny_beside_the_rest_is_let_through():
    def loss_fn(p, y):
        return tokens(p, y) + 1e-3 * dice(p, y, (0, 1))

    trainer, model = trainer_with("loss_fn", loss_fn)
    run(trainer, data := padded((4, 3, 5)), tb.GradientAccumulation(3))
    expected = big_batch(loss_fn, data)[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_a_recurrent_layer_on_packed_sequences_compares_no_samples(seed):
    class Reader(nn.GRU):
        def forward(self, x, lengths):
            return super().forward(pack_padded_sequence(x, lengths, True, False))[1].square().mean()

    torch.manual_seed(seed)
    model, x, lengths = (
        Reader(3, 4).double(),
        torch.randn(8, 9, 3).double(),
        torch.randint(2, 10, (8,)),
    )
    expected = torch.autograd.grad(model(x, lengths), [*model.parameters()])
    trainer = tb.create_trainer(
        model, torch.optim.SGD(model.parameters(), 0), model_fn=lambda m, batch: m(*batch)
    )
    run(trainer, list(zip(x.split(2), lengths.split(2), strict=True)), tb.GradientAccumulation(4))
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))
