"""The verdict and the metrics that are computed again, against scikit-learn and closed forms."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.metrics import Accuracy, Average, Loss, TopKCategoricalAccuracy
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext.doctor.findings import add_findings
from ignite_tb_ext.doctor.rules.learning import not_generalising
from ignite_tb_ext.doctor.series import LossCurve
from ignite_tb_ext.doctor.verdict import verdict
from ignite_tb_ext.functional import scores
from ignite_tb_ext.functional.chance import against_constant
from tests.doctor.support import (
    QUIET,
    Net,
    by_hand,
    codes,
    descend,
    examined,
    learnable,
    network,
    said,
    trainer_for,
)
from tests.support import joined

pytestmark = QUIET

SHARES = torch.tensor([0.7, 0.2, 0.1])
ENTROPY = float(-(SHARES * SHARES.log()).sum())
OF_A_FIFTH = -0.2 * math.log(0.2) - 0.8 * math.log(0.8)


def classes(*shape):
    return torch.multinomial(SHARES, math.prod(shape), replacement=True).view(shape)


def flags(*shape):
    return (torch.rand(shape) < 0.2).float()


@pytest.mark.parametrize(
    ("loss_fn", "draw", "expected"),
    [
        (F.cross_entropy, lambda: (torch.randn(4000, 3), classes(4000)), ENTROPY),
        (F.nll_loss, lambda: (torch.randn(4000, 3).log_softmax(1), classes(4000)), ENTROPY),
        (F.cross_entropy, lambda: (torch.randn(1, 3, 64, 64), classes(1, 64, 64)), ENTROPY),
        (F.binary_cross_entropy, lambda: (torch.rand(4000), flags(4000)), OF_A_FIFTH),
        (
            F.binary_cross_entropy_with_logits,
            lambda: (torch.randn(4, 1, 32, 32), flags(4, 1, 32, 32)),
            OF_A_FIFTH,
        ),
        (F.mse_loss, lambda: (torch.randn(4000, 2), 5 + 3 * torch.randn(4000, 2)), 9),
    ],
)
def test_a_constants_loss_is_the_entropy_or_the_variance(loss_fn, draw, expected):
    output, target = draw()
    own, chance = against_constant(loss_fn, output, target)
    assert own == pytest.approx(float(loss_fn(output, target)))
    assert chance == pytest.approx(expected, rel=0.05)


def test_a_batch_with_few_of_many_classes_does_not_flatter_the_constant():
    _, chance = against_constant(F.cross_entropy, torch.randn(8, 1000), torch.randperm(1000)[:8])
    assert chance == pytest.approx(math.log(1000), rel=0.01)


def figures(report):
    return [
        tuple(map(float, row)) for row in re.findall(r"is (\S+), (\d+)% below the (\S+)", report)
    ]


@pytest.mark.parametrize("adapter", [False, True])
def test_a_clean_report_is_the_verdict_alone(adapter):
    model, losses = network(), []
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy), "accuracy": Accuracy()})
    validate = tb.Validate(evaluator, learnable(8, seed=2))
    trainer = trainer_for(model, validate, adapter=adapter)
    trainer.on(Events.ITERATION_COMPLETED)(lambda e: losses.append(float(e.state.output)))
    (doctor := tb.Doctor()).attach(trainer)
    trainer.run(learnable(100), max_epochs=3)

    assert re.fullmatch(
        r"No findings in 300 iterations\.( The [^\n]*falling\.){2}", doctor.report()
    )
    expected = np.mean(losses[-31:]), evaluator.state.metrics["loss"]
    for (loss, share, chance), true in zip(figures(doctor.report()), expected, strict=True):
        assert loss == pytest.approx(true, rel=0.01)
        assert chance == pytest.approx(math.log(3), rel=0.03)
        assert share == pytest.approx(100 * (1 - true / math.log(3)), abs=1.5)


def test_the_validation_loss_is_computed_for_an_evaluator_that_reports_none():
    model, valid = network(), learnable(8, seed=2)
    evaluator = tb.create_evaluator(model, {"accuracy": Accuracy()})
    trainer = trainer_for(model, tb.Validate(evaluator, valid))
    (doctor := tb.Doctor()).attach(trainer)
    trainer.run(learnable(100), max_epochs=3)
    x, y = joined(valid)
    loss, _, chance = figures(doctor.report())[1]
    assert loss == pytest.approx(F.cross_entropy(model(x), y).item(), rel=0.01)
    assert chance == pytest.approx(math.log(3), rel=0.03)
    assert not doctor.cannot_run


def test_no_loss_is_computed_of_outputs_that_are_decisions():
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    data = [(x, (x[:, :1] + torch.randn(32, 1) > 0).float()) for x, _ in learnable(100)]
    evaluator = Engine(lambda engine, batch: (model(batch[0]).detach().round(), batch[1]))
    valid = [(x + 0.01, y) for x, y in data[:8]]
    trainer = trainer_for(model, tb.Validate(evaluator, valid), loss_fn=F.binary_cross_entropy)
    (doctor := tb.Doctor()).attach(trainer)
    trainer.run(data, max_epochs=4)
    assert "validation" not in doctor.report()


@pytest.mark.parametrize("scale", [1, 50])
def test_no_loss_is_computed_of_outputs_that_are_scaled_back(scale):
    model, data = nn.Linear(4, 1), [(x, x[:, :1]) for x, _ in learnable(60)]
    evaluator = Engine(lambda _, batch: (model.eval()(batch[0]).detach() * scale, batch[1] * scale))
    valid = [(x, x[:, :1]) for x, _ in learnable(4, seed=2)]
    trainer = trainer_for(model, tb.Validate(evaluator, valid), lr=0.01, loss_fn=F.mse_loss)
    assert ("validation" in examined(trainer, data).report()) == (scale == 1)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_copy_is_blamed_only_if_it_has_not_got_the_trained_weights(is_loaded):
    model, copy = network(), network(seed=1)
    evaluator = tb.create_evaluator(copy, {"accuracy": Accuracy()})
    if is_loaded:
        evaluator.on(Events.STARTED)(lambda: copy.load_state_dict(model.state_dict()))
    trainer = trainer_for(model, tb.Validate(evaluator, learnable(8, seed=2)))
    found = codes(trainer, learnable(60), 4, every=None)
    assert found == ([] if is_loaded else ["validating_other_model", "not_generalising"])


@pytest.mark.parametrize(("share", "expected"), [(0.005, ["constant_targets"]), (0.5, [])])
def test_batches_that_mostly_have_nothing_to_count(share, expected):
    def loss_fn(scores, y):
        counted = torch.rand(len(y)) < share
        return F.cross_entropy(scores[counted], y[counted], reduction="sum") / len(y)

    found = codes(trainer_for(network(), loss_fn=loss_fn), learnable(75), every=None)
    assert found == expected


def test_targets_that_are_the_same_row_for_each_pair_are_no_series():
    pairs = [(x, torch.tensor([0, 1]).repeat(16, 1)) for x in torch.randn(250, 16, 2, 4)]
    model = network()
    trainer = by_hand(
        model, lambda x, y, o: descend(F.cross_entropy(model(x.flatten(0, 1)), y.flatten()), o)
    )
    assert "not_learning" in codes(trainer, pairs, every=None)


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_steps_of_a_lone_sequence_are_not_taken_for_samples(batch_first):
    def run(self, x):
        x = x if batch_first else x.transpose(0, 1)
        return self.head(self.rnn(x)[0]).reshape(-1, 3)

    model = Net(run, rnn=nn.GRU(4, 8, batch_first=batch_first), head=nn.Linear(8, 3))
    trainer = trainer_for(model, loss_fn=lambda scores, y: F.cross_entropy(scores, y[0]))
    assert codes(trainer, [(x[None], y[None]) for x, y in learnable(4)]) == []


def test_a_rise_after_infinite_inputs_is_put_down_to_them():
    known = [tb.Finding("non_finite", 1, "input", "It is in the batch.")]
    rise = replace(tb.Finding.of("model", "It has risen.", "Lower the rate."), code="diverging")
    assert "may follow from non_finite" in add_findings(known, [rise])[0].message
    assert "may follow" not in add_findings([replace(known[0], where="head")], [rise])[0].message


class Squared(nn.Module):
    def forward(self, scores, y):
        return (scores - F.one_hot(y, 3)).square().mean()


@pytest.mark.parametrize(
    ("loss_fn", "expected"),
    [
        (lambda s, y: 3 * F.cross_entropy(s, y) + 0.5, 3 * math.log(3) + 0.5),
        (lambda s, y: F.cross_entropy(s, y, reduction="none")[:16].mean(), math.log(3)),
        (Squared(), 2 / 9),
        (lambda s, y: F.cross_entropy(s, y).div_(8), math.log(3) / 8),
    ],
    ids=["weighted", "masked", "module", "in place"],
)
def test_the_constant_is_judged_by_the_loss_as_the_script_has_it(loss_fn, expected):
    model = network()
    trainer = by_hand(model, lambda x, y, o: descend(loss_fn(model(x), y), o))
    assert examined(trainer, learnable(200)).signals.chance() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("lr", "expected"), [(3e-4, ["not_learning"]), (0.01, [])])
def test_a_small_effect_is_a_finding_however_certain_it_is(lr, expected):
    model = nn.Linear(4, 3)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    assert codes(trainer_for(model, lr=lr), learnable(300, 128), every=None) == expected


def test_a_series_in_order_is_not_held_against_each_batchs_own_mean():
    time = torch.linspace(0, 20, 300 * 32)[:, None]
    x = time.sin() + 0.3 * torch.randn_like(time)
    data = list(zip(x.split(32), time.sin().split(32), strict=True))
    doctor = examined(trainer_for(nn.Linear(1, 1), lr=0.01, loss_fn=F.mse_loss), data)
    assert "not_learning" not in [finding.code for finding in doctor.findings]
    assert "constant" not in doctor.report()


def test_a_validation_loss_that_never_beat_a_constant_is_no_overfitting():
    def noise(count):
        return [(torch.randn(32, 64), torch.randint(3, (32,))) for _ in range(count)]

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    trainer = trainer_for(model, tb.Validate(evaluator, noise(4)))
    assert codes(trainer, noise(8), 30, every=None) == ["labels_unrelated", "not_generalising"]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([2.04, 2.40, 2.3570, 2.3569, 2.3565], ["not_generalising"]),
        ([1.00, 2.40, 2.3570, 2.3569, 2.3565], ["overfitting"]),
        ([2.90, 2.70, 2.5000, 2.4000, 2.3565], []),
    ],
)
def test_a_validation_loss_that_has_settled_above_a_constants(losses, expected):
    curve, ends = LossCurve(), range(100, 501, 100)
    for iteration in range(1, 501):
        curve.add(iteration, 2.3 / iteration, 32)
    series = [(end, loss, 2.3 / end) for end, loss in zip(ends, losses, strict=True)]
    signals = tb.Signals(500, {"loss": curve}, validation={1: series}, validation_chance={1: 2.3})
    signals.chances = [(500, (0.005, 2.3))]
    rules = not_generalising, tb.OverfittingRule()
    assert [rule.code for rule in rules if list(rule.examine(signals))] == expected


def with_own_metric(name, compute, valid=None, loss_fn=F.cross_entropy):
    """`compute` is given each batch's scores, labels and loss, of this evaluation and earlier."""
    model, rows = network(), []

    def step(engine, batch):
        rows.append((out := model(batch[0]).detach(), batch[1], float(loss_fn(out, batch[1]))))
        return rows[-1][:2]

    evaluator, valid = Engine(step), valid or learnable(4, seed=2)
    evaluator.on(Events.EPOCH_COMPLETED)(
        lambda e: e.state.metrics.update({name: float(compute(rows[-len(valid) :], rows))})
    )
    (doctor := tb.Doctor()).attach(trainer := trainer_for(model, tb.Validate(evaluator, valid)))
    trainer.run(learnable(30), max_epochs=4)
    return said(doctor)


def guesses(rows):
    return torch.cat([y for _, y, _ in rows]), torch.cat([s.argmax(1) for s, _, _ in rows])


@pytest.mark.parametrize(
    ("name", "compute", "is_right"),
    [
        ("accuracy", lambda rows, _: metrics.accuracy_score(*guesses(rows)), True),
        ("val_acc", lambda rows, _: 100 * metrics.accuracy_score(*guesses(rows)), True),
        ("error", lambda rows, _: metrics.zero_one_loss(*guesses(rows)), True),
        ("error", lambda rows, _: metrics.accuracy_score(*guesses(rows)), False),
        ("top2_accuracy", lambda rows, _: 1, True),
        ("f1", lambda rows, _: metrics.f1_score(*guesses(rows), average="weighted"), True),
        ("loss", lambda rows, _: np.mean([loss for *_, loss in rows]), True),
        ("accuracy", lambda rows, _: torch.eq(*guesses(rows)).sum() // 128, False),
        (
            "accuracy",
            lambda rows, _: (guesses(rows)[0][:, None] == guesses(rows)[1]).float().mean(),
            False,
        ),
        ("iou", lambda rows, _: metrics.f1_score(*guesses(rows), average="macro") + 0.05, False),
        ("loss", lambda rows, _: sum(loss for *_, loss in rows) / 128, False),
        ("loss", lambda _, rows: np.mean([loss for *_, loss in rows]), False),
    ],
)
def test_a_metric_is_computed_again(name, compute, is_right):
    expected = [] if is_right else [("wrong_metric", f"evaluator.{name}")]
    assert with_own_metric(name, compute) == expected


def test_a_metric_that_is_meant_to_be_of_something_else_is_no_finding():
    model, losses = nn.Linear(4, 3), []

    def in_original_units(engine, batch):
        losses.append(F.mse_loss(output := model(batch[0]).detach(), batch[1]))
        engine.state.metrics["loss"] = float(np.mean(losses[-engine.state.iteration :]))
        return 50 * output, 50 * batch[1]

    data = [(x, x[:, :3].square()) for x, _ in learnable(34)]
    validate = tb.Validate(Engine(in_original_units), data[30:])
    trainer = trainer_for(model, validate, loss_fn=F.mse_loss)
    assert codes(trainer, data[:30], 2, every=None) == []

    evaluator = tb.create_evaluator(model := network(), {"accuracy": TopKCategoricalAccuracy(2)})
    trainer = trainer_for(model, tb.Validate(evaluator, learnable(4, seed=2)), lr=0.02)
    assert codes(trainer, learnable(30), 2, every=None) == []


def test_validation_gets_the_checks_of_the_loss_and_the_data():
    found = with_own_metric("nll", lambda *_: 0, loss_fn=F.nll_loss)
    assert found == [("not_log_probabilities", "validation loss")]
    found = with_own_metric(
        "bce",
        lambda *_: 0,
        loss_fn=lambda s, y: F.binary_cross_entropy_with_logits(s.sigmoid(), F.one_hot(y).float()),
    )
    assert found == [("activation_before_loss", "validation loss")]
    x, y = joined(learnable(8, seed=2))
    one_class = DataLoader(TensorDataset(x[y == 0], y[y == 0]), 32)
    found = with_own_metric("other", lambda *_: 0, one_class)
    assert found == [("constant_targets", "validation data")]


@pytest.mark.parametrize("seed", range(20))
def test_every_average_of_scikit_learns_is_among_the_readings(seed):
    torch.manual_seed(seed)
    count = 2 + seed % 4
    target = torch.multinomial(torch.rand(count) + 0.1, 200, replacement=True)
    output = torch.randn(200, count) + 3 * torch.rand(()) * F.one_hot(target, count)
    pair = target, output.argmax(1)
    assert next(scores.accuracies(output, target)) == pytest.approx(metrics.accuracy_score(*pair))
    kinds = {metrics.f1_score: (0.5, 0.5), metrics.jaccard_score: (1, 1)}
    kinds |= {metrics.precision_score: (1, 0), metrics.recall_score: (0, 1)}
    for score, (extra, missed) in kinds.items():
        readings = list(scores.overlaps(output, target, extra=extra, missed=missed))
        for average in ("micro", "macro", "weighted", *["binary"] * (count == 2)):
            value = score(*pair, average=average, zero_division=0)
            assert min(abs(value - reading) for reading in readings) < 1e-9
    if count == 2:
        rounded = output.round()  # with ties
        expected = metrics.roc_auc_score(target, rounded[:, 1] - rounded[:, 0])
        assert list(scores.areas_under_curve(rounded, target)) == pytest.approx([expected])


def test_the_samples_that_are_listed_are_those_with_wrong_labels():
    (x, y), model = joined(learnable(8, seed=2)), network()
    margins = x[:, :3].topk(2).values.diff().abs()[:, 0]
    wrong = sorted(margins.topk(5).indices.tolist())
    y[wrong] = (y[wrong] + 1) % 3
    valid = DataLoader(TensorDataset(x, y), 32, shuffle=True)
    trainer = trainer_for(model, tb.Validate(tb.create_evaluator(model), valid), lr=0.5)
    (doctor := tb.Doctor()).attach(trainer)
    trainer.run(learnable(50), max_epochs=4)
    (note,) = (note for note in doctor.notes if note.where == "validation data")
    assert f"data set: {', '.join(map(str, wrong))})" in note.message


class Counted(tb.Rule):
    code = "counted"

    def __init__(self, doubts_at=None):
        self.seen, self.doubts_at = [], doubts_at

    def examine(self, signals):
        self.seen.append(signals.iteration)
        if signals.iteration == self.doubts_at:
            signals.look_closer()
        return ()


def test_examinations_grow_rarer_until_there_is_a_sign_of_trouble():
    def gaps(doubts_at=None, **options):
        rule = Counted(doubts_at)
        examined(trainer_for(network()), learnable(1001), rules=[rule], **options)
        return dict(zip(rule.seen[:-2], np.diff(rule.seen[:-1]).tolist(), strict=True))

    assert gaps() == {25: 25, 50: 25, 75: 25, 100: 50, 150: 50, 200: 100, 300: 100} | dict.fromkeys(
        (400, 600, 800), 200
    )
    assert gaps(doubts_at=600)[600] == 25
    assert set(gaps(every=25).values()) == set(gaps(stop_on="non_finite").values()) == {25}


def test_a_loop_of_runs_is_examined_in_each():
    (doctor := tb.Doctor(rules=[rule := Counted()])).attach(trainer := trainer_for(network()))
    for _ in range(2):
        trainer.run(learnable(40))
    assert (rule.seen, doctor.findings) == ([25, 40, 10, 35, 40], [])


def validated(model, loss_fn, evaluator, x, y, epochs=8, size=32):
    """The doctor of a run under Adam, which validates on the last fifth."""
    data, cut = list(zip(x.split(size), y.split(size), strict=True)), len(x) * 4 // 5 // size
    trainer = tb.create_trainer(model, torch.optim.Adam(model.parameters(), 3e-3), loss_fn)
    for handler in (tb.Validate(evaluator, data[cut:]), doctor := tb.Doctor()):
        handler.attach(trainer)
    trainer.run(data[:cut], max_epochs=epochs)
    return doctor


def wide(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def test_a_validation_loss_of_another_kind_has_its_own_constant_which_may_be_the_median():
    model, x = wide(4, 1), torch.randn(1600, 4)
    y = 5 * (x[:, :1] - 0.5).relu()
    evaluator = tb.create_evaluator(model, {"loss": Loss(nn.L1Loss())})
    doctor, held_out = validated(model, F.mse_loss, evaluator, x, y, epochs=4), y[1280:]
    best = (held_out - held_out.median()).abs().mean()
    assert figures(doctor.report())[1][2] == pytest.approx(float(best), rel=0.01)
    assert not doctor.findings


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_failed_validation_is_found_whatever_the_evaluator_returns(reduction):
    model = wide(40, 4)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    if reduction == "mean":
        evaluator = Engine(lambda _, batch: F.cross_entropy(model(batch[0]), batch[1]).item())
        Average().attach(evaluator, "loss")
    data, loss_fn = (
        (torch.randn(480, 40), torch.randint(4, (480,))),
        nn.CrossEntropyLoss(reduction=reduction),
    )
    doctor = validated(model, loss_fn, evaluator, *data, epochs=30)
    assert "not_generalising" in [finding.code for finding in doctor.findings]


@pytest.mark.parametrize("is_alike", [True, False])
def test_a_loss_that_reshapes_its_arguments_has_a_constant_in_validation(is_alike):
    def token_loss(scores, tags):
        return F.cross_entropy(scores.flatten(0, 1), tags.flatten())

    def sequences(seed):
        return [(x.view(8, 4, 4), y.view(8, 4)) for x, y in learnable(20, seed=seed)]

    trainer = trainer_for(model := network(), adapter=True, loss_fn=token_loss)
    valid = [(x, y if is_alike else (y + 1) % 3) for x, y in sequences(2)]
    tb.Validate(create_supervised_evaluator(model, {"nll": Loss(token_loss)}), valid).attach(
        trainer
    )
    (doctor := tb.Doctor()).attach(trainer)
    trainer.run(sequences(1), max_epochs=10)
    assert doctor.signals.validation_chance == {20: pytest.approx(math.log(3), rel=0.02)}
    assert ("not_generalising" in [finding.code for finding in doctor.findings]) != is_alike


def test_a_loss_metric_of_another_kind_than_trainings_is_not_wrong():
    def halved(scores, labels):
        return -scores.log_softmax(1).gather(1, labels[:, None]).mean() / 2

    trainer = trainer_for(model := network(), adapter=True)
    evaluator = create_supervised_evaluator(model, {"loss": Loss(halved)})
    tb.Validate(evaluator, learnable(4, seed=2)).attach(trainer)
    assert codes(trainer, learnable(20), epochs=4, every=25) == []


def test_a_weak_signal_is_not_taken_for_unrelated_labels():
    model, x, loss_fn = nn.Linear(10, 1), torch.randn(40_000, 10), nn.BCEWithLogitsLoss()
    y = torch.bernoulli((0.35 * x[:, :3].sum(1, keepdim=True) - 2.5).sigmoid())
    model.bias.data.fill_(-2.5)
    evaluator = tb.create_evaluator(model, {"loss": Loss(loss_fn)})
    doctor = validated(model, loss_fn, evaluator, x, y, epochs=3, size=128)
    assert [finding.code for finding in doctor.findings] == ["not_learning"]


def test_a_loss_below_zero_gets_no_percentage():
    curve = LossCurve()
    curve.add(1, -0.9, 32)
    said = verdict(tb.Signals(1, {"loss": curve}, chances=[(1, (0.2, 0.1))]))
    assert said == "The training loss is -0.9, below the 0.1 of the best constant prediction."


@pytest.mark.parametrize("code", ["not_learning", "wrong_metric", "not_generalising"])
def test_ignoring_a_code_leaves_the_verdict_as_it_is(code):
    def report(**options):
        trainer = trainer_for(model := network())
        tb.Validate(create_supervised_evaluator(model), learnable(4, seed=2)).attach(trainer)
        return examined(trainer, learnable(60), **options).report()

    assert report().count("the best constant") == 2
    assert report(ignore=code) == report()


def test_nor_does_it_blind_another_check():
    data = [(x, 2 * x[:, 2:3]) for x in torch.randn(30, 32, 4)]
    trainer = trainer_for(nn.Linear(4, 1), loss_fn=F.mse_loss)
    assert codes(trainer, data, ignore="validation_differs") == ["target_in_inputs"]


def test_an_evaluation_with_a_graph_may_give_a_sigmoid_to_a_loss_of_probabilities():
    model, data = (
        nn.Linear(4, 1),
        [(x, (x[:, :1] > x[:, 1:2]).float()) for x in torch.randn(34, 32, 4)],
    )

    def loss_fn(output, target):
        return F.binary_cross_entropy(output.sigmoid(), target)

    trainer = trainer_for(model, loss_fn=loss_fn)
    evaluator = Engine(lambda _, batch: loss_fn(model(batch[0]), batch[1]).item())
    tb.Validate(evaluator, data[30:]).attach(trainer)
    assert codes(trainer, data[:30]) == []


def test_the_constant_may_lie_outside_the_range_of_the_outputs():
    target = 5 + torch.rand(4000)
    chance = against_constant(F.mse_loss, torch.rand(4000), target)[1]
    assert chance == pytest.approx(float(target.var()), rel=0.01)


def test_a_root_of_torchs_loss_gets_no_wrong_constant():
    model = nn.Linear(4, 1)
    trainer = by_hand(model, lambda x, y, o: descend(F.mse_loss(model(x), y).sqrt(), o))
    data = [(x, x[:, :1] + 0.1 * torch.randn(32, 1)) for x in torch.randn(100, 32, 4)]
    assert examined(trainer, data).signals.chance() in (None, pytest.approx(1, rel=0.2))


def test_soft_targets_with_a_minus_sign_are_no_returns():
    def loss_fn(scores, y):
        return (
            -(0.9 * F.one_hot(y, 3) + 0.1 * torch.rand(len(y), 3)) * scores.log_softmax(1)
        ).mean()

    assert not examined(trainer_for(network(), loss_fn=loss_fn), learnable(9)).signals.is_surrogate


def doctor_of(model, loss_fn, valid, data, epochs=1, metric=None):
    trainer = by_hand(model, lambda x, y, o: descend(loss_fn(model(x), y), o))
    evaluator = create_supervised_evaluator(model, {"loss": Loss(metric or loss_fn)})
    tb.Validate(evaluator, valid).attach(trainer)
    (doctor := tb.Doctor()).attach(trainer)
    trainer.run(data, max_epochs=epochs)
    return doctor


def test_a_validation_loss_that_turns_nan_is_not_passed_over():
    valid, model = learnable(2, seed=2), network()

    def metric(scores, y):
        return F.cross_entropy(scores, y) * (1 if scores.abs().max() < 2 else math.nan)

    doctor = doctor_of(model, F.cross_entropy, valid, learnable(10), 8, metric)
    assert doctor.signals.validation
    assert verdict(doctor.signals).endswith("falling. The validation loss is not finite.")
    assert ("wrong_metric", "evaluator") in said(doctor)


def test_a_validation_loss_that_is_nan_with_the_training_loss_is_no_second_finding():
    data = [*learnable(30), (torch.full((32, 4), math.nan), torch.zeros(32).long())]
    doctor = doctor_of(network(), F.cross_entropy, learnable(2, seed=2), data, 2)
    assert list(dict(said(doctor))) == ["non_finite"]


def test_a_loss_that_is_halved_in_both_splits_is_no_wrong_metric():
    def halved(output, y):
        return 0.5 * F.mse_loss(output, y)

    data = [(x, x.sum(1, keepdim=True)) for x in torch.randn(24, 32, 4)]
    assert said(doctor_of(nn.Linear(4, 1), halved, data[20:], data[:20])) == []


def test_rows_that_are_nearly_empty_are_no_leak():
    x = torch.zeros(640, 10_000).scatter_(1, torch.randint(10_000, (640, 5)), torch.rand(640, 5))
    x[0] = torch.rand(10_000)
    data = list(zip(x.split(16), torch.randint(2, (640,)).split(16), strict=True))
    doctor = doctor_of(nn.Linear(10_000, 2), F.cross_entropy, data[30:], data[:30])
    assert "validation_leak" not in dict(said(doctor))


def test_logits_that_stay_between_0_and_1_are_no_sigmoids():
    model = nn.Linear(4, 1)
    nn.init.constant_(model.weight, 0.02), nn.init.constant_(model.bias, 0.5)
    data = [(x, (torch.rand(64, 1) < 0.62).float()) for x in torch.randn(8, 64, 4)]
    doctor = doctor_of(model, F.binary_cross_entropy_with_logits, data[4:], data[:4])
    assert "activation_before_loss" not in dict(said(doctor))


def test_one_batch_of_all_the_data_needs_no_shuffling():
    y = torch.arange(200) // 100
    assert codes(trainer_for(network()), [(torch.randn(200, 4) + 2 * y[:, None], y)], 30) == []
