"""A summed loss beside a second number, which is its count or a metric."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ignite_tb_ext as tb
from tests.engine.test_checked_weights import hand_written

METRICS = {
    "hits": lambda p, y: (p.argmax(1) == y).sum(),
    "hits as a number": lambda p, y: (p.argmax(1) == y).sum().item(),
    "a share": lambda p, y: (p.argmax(1) == y).double().mean(),
    "no hits": lambda p, y: (p.argmax(1) == y + 10).sum(),
}
COUNTS = {
    "samples": lambda p, y: len(y),
    "one that nothing shows": lambda p, y: (y * 1.7 + 0.4).sum(),
}


class Classifier(nn.Module):
    def __init__(self, second_of):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
        self.second_of = second_of
        self.body[-1].bias.data[0] = 9  # its hits are then as many as the labels of one class

    def loss(self, p, y):
        return F.cross_entropy(p, y, reduction="sum"), self.second_of(p, y)

    def forward(self, x, y):
        return self.loss(self.body(x), y)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), 1)


def validating(metric, model, **options):
    return tb.create_evaluator(model, {"loss": metric}, **options)


TRAINERS = {
    "loss_fn": lambda m: tb.create_trainer(m.body, optimizer_of(m), m.loss),
    "model": lambda m: tb.create_trainer(m, optimizer_of(m)),
    "stepper": lambda m: hand_written(m, m, optimizer_of(m)),
}
EVALUATORS = {
    "fn's mean": lambda m: validating(tb.WeightedMean(m.loss), m.body),
    "model's mean": lambda m: validating(tb.WeightedMean(), m, pass_targets=True),
}


def batch(device="cpu"):
    torch.manual_seed(1)
    return torch.randn(40, 4).to(device), (torch.rand(40) < 0.3).long().to(device)


@pytest.mark.parametrize("make", (TRAINERS | EVALUATORS).values(), ids=TRAINERS | EVALUATORS)
@pytest.mark.parametrize("second_of", METRICS.values(), ids=METRICS)
def test_a_metric_is_refused(second_of, make):
    with pytest.raises(ValueError, match="If it is a metric"):
        make(Classifier(second_of)).run([batch()])


@pytest.mark.parametrize("make", TRAINERS.values(), ids=TRAINERS)
@pytest.mark.parametrize("second_of", COUNTS.values(), ids=COUNTS)
def test_a_count_divides_the_total_and_the_experiment_leaves_no_trace(second_of, make, device):
    model, data = Classifier(second_of).to(device), batch(device)
    twin = copy.deepcopy(model)
    make(model).run([data])
    total, count = twin(*data)
    (total / count).backward()
    optimizer_of(twin).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("make", EVALUATORS.values(), ids=EVALUATORS)
@pytest.mark.parametrize("second_of", COUNTS.values(), ids=COUNTS)
def test_a_count_divides_the_validation_loss(second_of, make):
    total, count = (model := Classifier(second_of).eval())(*batch())
    assert make(model).run([batch()]).metrics["loss"] == pytest.approx((total / count).item())


def test_no_shuffled_weight_stays_in_autocasts_cache():
    model = Classifier(COUNTS["one that nothing shows"])
    trainer, twin = tb.create_trainer(model, optimizer_of(model)), copy.deepcopy(model)
    tb.GradientAccumulation(2).attach(trainer)
    with torch.autocast("cpu"):
        found, (total, count) = trainer.run([batch()] * 2).output, twin(*batch())
    assert found.item() == pytest.approx((total / count).item())


def test_hits_beside_a_mean_times_the_batch_size_are_refused():
    def pair(p, y):
        return F.cross_entropy(p, y) * len(y), METRICS["hits"](p, y)

    with pytest.raises(ValueError, match="If it is a metric"):
        validating(tb.WeightedMean(pair), nn.Linear(4, 2)).run([batch()] * 2)


@pytest.mark.parametrize("make", TRAINERS.values(), ids=TRAINERS)
def test_hits_are_refused_in_batches_of_four(make):
    for seed in range(20):
        model = Classifier(METRICS["hits"])
        torch.manual_seed(seed)
        model.body = nn.Linear(4, 2)
        with pytest.raises(ValueError, match="If it is a metric"):
            make(model).run([(torch.randn(4, 4), torch.randint(2, (4,)))])
