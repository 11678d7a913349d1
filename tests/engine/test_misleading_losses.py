"""Losses and steps whose looks mislead, against one big batch at every update."""

import copy
import io
import queue
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import nn
from torch.nn.utils import parameters_to_vector as flat
from tqdm import tqdm

import ignite_tb_ext as tb
from tests.support import joined

pytestmark = pytest.mark.filterwarnings("error:.*cannot be combined")
SIZES, WINDOW = (6, 3, 8, 5, 7, 2, 4, 4, 9, 5, 3, 6), 3


def ragged(seed=0, times=1):
    torch.manual_seed(seed)
    return [tuple(torch.randn(2, size, 4, dtype=torch.float64)) for size in SIZES * times]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()


def own_trainer(model, loss_of, also=()):
    optimizer = torch.optim.SGD([*model.parameters(), *also], 0.02)

    def step(engine, batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()

    return Engine(step)


def errors_of(trainer, weights, loss_of, data, *, splits=False, join=joined):
    """Each update's relative error. `loss_of` is given the joined batches."""
    windows = [join(data[at : at + WINDOW]) for at in range(0, len(data), WINDOW)]
    (tb.Microbatches(4) if splits else tb.GradientAccumulation(WINDOW)).attach(trainer)
    errors = []

    @trainer.on(tb.StepEvents.BACKWARD_COMPLETED)
    def compare():
        with torch.enable_grad():
            wanted = flat(torch.autograd.grad(loss_of(windows[len(errors)]), weights))
        errors.append(float((flat(p.grad for p in weights) - wanted).norm() / wanted.norm()))

    trainer.run(windows if splits else data)
    assert len(errors) == len(windows)
    return errors


def worst_of_ready(loss_fn, data, *, splits):
    model = network()
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.02), loss_fn)
    weights = list(model.parameters())
    return max(
        errors_of(trainer, weights, lambda b: loss_fn(model(b[0]), b[1]), data, splits=splits)
    )


class MeanOfSum(nn.MSELoss):
    def forward(self, p, y):
        return super().forward(p, y) / len(y)


class Focal(nn.MSELoss):
    def forward(self, p, y):
        return super().forward(p, y).pow(1.5).mean()


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("loss_fn", [MeanOfSum(reduction="sum"), Focal(reduction="none")], ids=repr)
def test_the_reduction_of_a_loss_that_is_not_torchs_is_not_believed(loss_fn, splits):
    data = ragged()
    assert worst_of_ready(loss_fn, data, splits=splits) < 1e-12
    model, (x, y) = network(), joined(data)
    found = tb.create_evaluator(model, {"loss": tb.WeightedMean(loss_fn)}).run(data).metrics
    assert found["loss"] == pytest.approx(loss_fn(model(x), y).item())


def known_tasks(p, y):
    """With no label at all it is the number 0. As many tasks as samples look like a loop."""
    known = (y > 0).unbind(1)
    return sum(F.mse_loss(p[k, at], y[k, at]) for at, k in enumerate(known) if k.any())


@pytest.mark.parametrize("seed", [3, 5, 7, 11])
@pytest.mark.matrix
def test_micro_batches_that_lack_some_tasks_or_all(seed):
    torch.manual_seed(seed)
    data = [(torch.randn(n, 5).double()[:, :4], torch.randn(n, 4).double()) for n in SIZES]
    data[2][1][-1] = -1
    assert worst_of_ready(known_tasks, data, splits=True) < 1e-12


@pytest.mark.slow
def test_weightings_whose_buffers_stand_in_another_order_share_no_window():
    assert max(worst_of_ready(known_tasks, ragged(seed), splits=True) for seed in range(12)) < 1e-12


def masked(p, y):
    return ((p - y).abs() * (y > 0.5)).sum() / (y > 0.5).sum().clamp(min=1)


LATE_TERMS = {
    "masked": lambda p, y, model: masked(p, y),
    "sum": lambda p, y, model: p.square().sum() / 100,
    "sum over a constant": lambda p, y, model: p.square().sum() / 9,
    "penalty": lambda p, y, model: model[0].weight.square().sum() / 9,
}


@pytest.mark.parametrize("term", LATE_TERMS.values(), ids=LATE_TERMS)
def test_a_term_that_starts_between_two_checks(term):
    model, data = network(), ragged(times=6)

    def loss_of(batch):
        p, is_late = model(batch[0]), trainer.state.iteration > 17 * WINDOW
        return F.mse_loss(p, batch[1]) + (term(p, batch[1], model) if is_late else 0)

    trainer = own_trainer(model, loss_of)
    errors = errors_of(trainer, list(model.parameters()), loss_of, data)
    assert [at for at, error in enumerate(errors) if error > 1e-12] == []


def test_a_sum_over_a_length_that_equals_the_batch_size_is_refused_and_each_fix_is_exact():
    data = [tuple(torch.randn(2, 4, 4, dtype=torch.float64)) for _ in range(6)]

    def summed(p, y):
        return (p - y).square().sum()

    with pytest.raises(ValueError, match="both the number of samples and the length"):
        worst_of_ready(lambda p, y: summed(p, y) / y.shape[1], data, splits=False)
    assert worst_of_ready(lambda p, y: summed(p, y) / len(y), data, splits=False) < 1e-12
    assert worst_of_ready(lambda p, y: summed(p, y) * (1 / 4), data, splits=False) < 1e-12


TOTALS = {
    "a mean times its count": lambda p, y, n: F.cross_entropy(p, y) * n,
    "a mean times a number": lambda p, y, n: int(n) * F.cross_entropy(p, y),
    "beside a sum": lambda p, y, n: F.cross_entropy(p, y, reduction="sum") + n * p.square().mean(),
}


@pytest.mark.parametrize("total_of", TOTALS.values(), ids=TOTALS)
def test_a_total_that_is_made_of_a_mean_is_divided_by_its_count(total_of):
    model, x, y = network(), torch.randn(40, 4, dtype=torch.float64), torch.randint(4, (40,))
    y[:7] = -100

    def loss_fn(p, y):
        return total_of(p, y, n := (y != -100).sum()), n

    wanted = pytest.approx(loss_fn(model(x), y)[0].item() / 33)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(loss_fn)})
    assert evaluator.run([(x, y)]).metrics["loss"] == wanted
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 1), loss_fn)
    assert trainer.run([(x, y)]).output.item() == wanted


SECOND_NUMBERS = {
    "samples": (lambda p, y: len(y), True),
    "targets": (lambda p, y: (y != -100).sum(), True),
    "scores": (lambda p, y: p.numel(), True),
    "hits": (lambda p, y: (p.argmax(1) == y).sum(), False),
    "accuracy": (lambda p, y: (p.argmax(1) == y).double().mean(), False),
    "positives": (lambda p, y: (y > 1).sum(), True),
    "small weights": (lambda p, y: (y.clamp(min=0) / 1000).double().sum(), True),
}


@pytest.mark.parametrize(("second", "is_count"), SECOND_NUMBERS.values(), ids=SECOND_NUMBERS)
def test_a_sum_is_divided_only_by_a_second_number_that_counts_items(second, is_count):
    model, x, y = network(), torch.randn(40, 4, dtype=torch.float64), torch.randint(4, (40,))
    y[:3], before = -100, flat(model.parameters()).detach()

    def loss_fn(p, y):
        return F.cross_entropy(p, y, reduction="sum"), second(p, y)

    total, count = loss_fn(model(x), y)
    gradient = flat(torch.autograd.grad(total, list(model.parameters())))
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 1), loss_fn)
    with nullcontext() if is_count else pytest.raises(ValueError, match="If it is a metric"):
        trainer.run([(x, y)])
    wanted = before - gradient / count if is_count else before
    torch.testing.assert_close(flat(model.parameters()), wanted)


@pytest.mark.parametrize("first", [F.mse_loss, masked])
@pytest.mark.parametrize("wrap", [nn.Parameter, torch.Tensor.requires_grad_])
def test_learned_weights_of_the_tasks(wrap, first):
    model, scales = network(), wrap(torch.zeros(2, dtype=torch.float64))

    def loss_of(batch):
        terms = first(p := model(batch[0]), batch[1]), F.l1_loss(p, batch[0])
        return sum(term * (-s).exp() + s for term, s in zip(terms, scales, strict=True))

    trainer = own_trainer(model, loss_of, [scales])
    assert max(errors_of(trainer, [*model.parameters(), scales], loss_of, ragged())) < 1e-12


@pytest.mark.parametrize(
    "count", [lambda y: int((y > 0).sum()), lambda y: 7 * len(y) + int(y.gt(0).sum())]
)
def test_a_divisor_that_the_collate_function_has_counted(count):
    model = network()

    def with_count(x, y):
        return {"x": x, "y": y.clamp(min=0), "items": count(y)}

    def loss_of(batch):
        return (model(batch["x"]) - batch["y"]).square().sum() / batch["items"]

    def join(batches):
        return with_count(*joined([(batch["x"], batch["y"]) for batch in batches]))

    data, trainer = [with_count(*batch) for batch in ragged()], own_trainer(model, loss_of)
    assert max(errors_of(trainer, list(model.parameters()), loss_of, data, join=join)) < 1e-12


def test_a_step_that_reports_elsewhere_is_checked_and_reports_each_batch_once(tmp_path):
    meter = pytest.importorskip("timm.utils").AverageMeter()
    model, bar, items = network(), tqdm(file=io.StringIO()), queue.Queue()
    history, data = torch.zeros(17 << 20), ragged()

    def loss_of(batch):
        return F.mse_loss(p := model(batch[0]), batch[1]) + p.square().sum() / 10

    def reporting(batch):
        bar.update(), items.put(1), meter.update(1, len(batch[0])), print(1, file=file)
        history[0] += 1
        return loss_of(batch)

    with (tmp_path / "log").open("w") as file:
        errors = errors_of(own_trainer(model, reporting), list(model.parameters()), loss_of, data)
    assert max(errors) < 1e-12
    lines = (tmp_path / "log").read_text().split()
    assert (bar.n, items.qsize(), len(lines), history[0]) == (len(data),) * 4
    assert meter.count == sum(SIZES)


def test_an_update_by_hand_is_refused():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        optimizer.zero_grad()
        F.mse_loss(model(batch[0]), batch[1]).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad

    tb.GradientAccumulation(WINDOW).attach(trainer := Engine(step))
    with pytest.raises(RuntimeError, match="updates the weights without its optimizer"):
        trainer.run(ragged())


@pytest.mark.parametrize("beside", [0, 1])
@pytest.mark.parametrize("seed", range(4))
def test_a_loss_of_pairs_is_refused_though_a_few_samples_hold_none(seed, beside):
    torch.manual_seed(seed)
    model = network()
    data = [(torch.randn(32, 4).double(), torch.randint(100, (32,))) for _ in range(WINDOW)]

    def loss_of(batch):
        z, y = model(batch[0]), batch[1]
        pairs = (y[:, None] == y).fill_diagonal_(False)
        loss = -((z @ z.T).log_softmax(1) * pairs).sum() / pairs.sum().clamp(min=1)
        return loss + z.square().mean() if beside else loss

    tb.GradientAccumulation(WINDOW).attach(trainer := own_trainer(model, loss_of))
    with pytest.raises(ValueError, match="cannot be combined"):
        trainer.run(data)


def test_a_step_that_makes_a_pass_for_each_chunk_of_its_batch():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)

    def step(engine, batch):
        optimizer.zero_grad()
        for x, y in zip(batch[0].split(4), batch[1].split(4), strict=True):
            (F.mse_loss(model(x), y) * len(x) / len(batch[0])).backward()
        optimizer.step()

    def loss_of(batch):
        return F.mse_loss(model(batch[0]), batch[1])

    assert max(errors_of(Engine(step), list(model.parameters()), loss_of, ragged())) < 1e-12


@pytest.mark.parametrize("seed", [7, 22])  # with these, the pool does not look random
def test_a_pool_of_earlier_samples_is_no_reason_to_refuse_two_critics(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    first, second, pool = network(), network(), list(torch.randn(6, 4).double())
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.02)

    def swapped(sample):
        if random.random() > 0.5:
            at = random.randrange(len(pool))
            pool[at], sample = sample, pool[at]
        return sample

    def step(engine, batch):
        optimizer.zero_grad()
        for critic, samples in zip((first, second), batch, strict=True):
            fakes = torch.stack([swapped(sample) for sample in samples])
            (critic(fakes).square().mean() + (critic(samples) - 1).square().mean()).backward()
        optimizer.step()

    tb.GradientAccumulation(WINDOW).attach(trainer := Engine(step))
    updates = []
    trainer.on(tb.StepEvents.UPDATE_COMPLETED)(lambda: updates.append(trainer.state.iteration))
    trainer.run(ragged(seed, times=3))
    assert updates == list(range(WINDOW, 3 * len(SIZES) + 1, WINDOW))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("factor", [None, 0.5])
def test_a_penalty_that_begins_at_zero_counts_once(factor, reduction):
    def loss(model, x, y):
        pairs = zip(model.parameters(), anchors, strict=True)
        distances = ((p - first).square().sum() for p, first in pairs)
        penalty = sum(distances) if factor is None else factor * sum(distances)
        return F.mse_loss(model(x), y, reduction=reduction) + penalty

    model, data = network(), ragged()[: 4 * WINDOW]
    twin, anchors = copy.deepcopy(model), [p.detach().clone() for p in model.parameters()]
    trainer = own_trainer(model, lambda batch: loss(model, *batch))
    tb.GradientAccumulation(WINDOW).attach(trainer)
    trainer.run(data)
    for start in range(0, len(data), WINDOW):
        twin.zero_grad()
        loss(twin, *joined(data[start : start + WINDOW])).backward()
        torch.optim.SGD(twin.parameters(), 0.02).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("factor", [1e-5, 1e-4, 1e-3])
@pytest.mark.parametrize("is_own", [False, True])
def test_a_sum_that_is_small_beside_a_mean_in_a_few_samples(factor, is_own):
    def loss_fn(output, y):
        return F.mse_loss(output, y) + factor * output.abs().sum()

    def loss_of(batch):
        return loss_fn(model(batch[0]), batch[1])

    model = network()
    data = [tuple(torch.randn(2, 256, 4, dtype=torch.float64)) for _ in range(3 * WINDOW)]
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.02), loss_fn)
    trainer = own_trainer(model, loss_of) if is_own else trainer
    assert max(errors_of(trainer, [*model.parameters()], loss_of, data)) < 1e-9


def over_positives(output, y):
    return F.binary_cross_entropy_with_logits(output, y, reduction="sum") / y.sum().clamp(min=1)


def with_ignored(output, y):
    losses = F.binary_cross_entropy_with_logits(output[y >= 0], y[y >= 0], reduction="sum")
    return losses / (y > 0).sum().clamp(min=1)


def with_boxes(output, y):
    chosen = y[:, 0] > 0
    boxes = F.l1_loss(output[chosen], y[chosen] / 2, reduction="sum")
    return over_positives(output[:, 0], y[:, 0]) + boxes / chosen.sum().clamp(min=1)


def with_late_penalty(output, y):
    return F.mse_loss(output, y + 3) + 0.01 * (output - 1).relu().sum()


def rare_positives(seed, size, share, updates):
    torch.manual_seed(seed)
    labels = (torch.rand(updates * WINDOW, size, 1) < share) * torch.tensor([1.0, 0, 0, 0])
    return list(zip(torch.randn(len(labels), size, 4).double(), labels.double(), strict=True))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize(
    ("loss_fn", "size", "share", "updates"),
    [
        (over_positives, 256, 0.05, 3),
        (over_positives, 32, 0.03, 12),
        (with_ignored, 32, 0.03, 12),
        (with_boxes, 64, 0.03, 6),
        (with_late_penalty, 32, 0, 40),
    ],
)
def test_what_a_few_samples_of_a_large_batch_hardly_show(
    loss_fn, size, share, updates, is_own, seed
):
    def loss_of(batch):
        return loss_fn(model(batch[0]), batch[1])

    data, model = rare_positives(seed, size, share, updates), network()
    for _, y in data if loss_fn is with_ignored else ():
        y[torch.rand(len(y)) < 0.3, 3] = -1
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.02), loss_fn)
    trainer = own_trainer(model, loss_of) if is_own else trainer
    assert max(errors_of(trainer, [*model.parameters()], loss_of, data)) < 1e-9


def test_the_hardest_of_more_samples_than_an_experiment_begins_with_are_refused():
    def loss_of(batch):
        losses = (model(batch[0]) - batch[1]).square().mean(1)
        return losses.topk(min(32, len(losses))).values.mean()

    tb.GradientAccumulation(WINDOW).attach(trainer := own_trainer(model := network(), loss_of))
    with pytest.raises(ValueError, match="cannot be combined"):
        trainer.run(rare_positives(0, 64, 0.5, 1))
