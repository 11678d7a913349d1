"""Batches and losses as they come: dicts, models that return their loss, and lists of samples."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from ignite.metrics import Accuracy, Average, Loss, RunningAverage
from torch import nn

import ignite_tb_ext as tb
from ignite_tb_ext._torch.samples import batch_size
from tests.support import assert_identical, batches, joined, mlp, sgd, values

OUTPUTS = {
    "a scalar": lambda logits, a, b: a + b,
    "an attribute": lambda logits, a, b: SimpleNamespace(logits=logits, loss=a + b),
    "an item": lambda logits, a, b: {"logits": logits, "loss": a + b, "a": a, "b": b},
    "terms": lambda logits, a, b: {"a": a, "b": b},
    "loss first": lambda logits, a, b: (a + b, logits),
    "loss last": lambda logits, a, b: (logits, a + b),
}


def terms(logits, labels):
    return {"a": F.cross_entropy(logits, labels), "b": 0.1 * logits.square().mean()}


class WithLoss(nn.Module):
    def __init__(self, kind="an item"):
        super().__init__()
        self.body, self.kind = mlp(), kind

    def forward(self, x, labels=None):
        logits = self.body(x)
        if labels is None:
            return SimpleNamespace(logits=logits)
        return OUTPUTS[self.kind](logits, *terms(logits, labels).values())


def as_dicts(data):
    return [{"x": x, "labels": y} for x, y in data]


def by_hand(data):
    """The weights, and each step's terms."""
    model, seen = mlp(), []
    optimizer = sgd(model)
    for x, y in data:
        optimizer.zero_grad()
        found = terms(model(x), y)
        sum(found.values()).backward()
        optimizer.step()
        seen.append({name: term.item() for name, term in found.items()})
    return model, seen


@pytest.mark.parametrize("form", [list, as_dicts])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_model_that_returns_its_loss_trains_as_in_a_plain_loop(kind, form):
    model, data = WithLoss(kind), batches((8, 3, 1))
    tb.create_trainer(model, sgd(model)).run(form(data))
    assert_identical(model.body, by_hand(data)[0])

    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean()}, pass_targets=form is list)
    x, y = joined(data)
    expected = sum(terms(model.body(x), y).values()).item()
    assert evaluator.run(form(data)).metrics["loss"] == pytest.approx(expected)


def test_a_batch_without_a_target_goes_to_the_model_as_it_is():
    class Autoencoder(nn.Linear):
        def forward(self, x):
            return F.mse_loss(super().forward(x), x)

    x, model = torch.randn(5, 4), Autoencoder(4, 4)
    expected, optimizer = model(x).item(), torch.optim.SGD(model.parameters(), 0)
    for batch in (x, [x], {"x": x}):
        assert tb.create_trainer(model, optimizer).run([batch]).output == expected
        metrics = tb.create_evaluator(model, {"loss": tb.WeightedMean()}).run([batch]).metrics
        assert metrics["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("form", [lambda n: n, lambda n: n.item(), lambda n: n.numpy()[()]])
def test_a_metric_beside_the_loss_is_charted_whatever_kind_of_number_it_is(form, sink):
    def loss_fn(logits, y):
        return {"loss": F.cross_entropy(logits, y), "zeros": form((y == 0).sum())}

    trainer = tb.create_trainer(model := mlp(), sgd(model), loss_fn)
    tb.LossLogger(sink, every=1).attach(trainer)
    trainer.run(data := batches())
    assert values(sink.scalars["train/loss_terms/zeros"]) == [y.tolist().count(0) for _, y in data]


@pytest.mark.parametrize("with_loss_fn", [False, True])
def test_each_term_and_each_named_penalty_is_charted(with_loss_fn, sink):
    model, data = (mlp() if with_loss_fn else WithLoss("terms")), batches()
    trainer = tb.create_trainer(model, sgd(model), terms if with_loss_fn else None)
    tb.Regularizer(lambda step: torch.tensor(0.25) if step.iteration == 2 else None, "c").attach(
        trainer
    )
    tb.LossLogger(sink, every=2).attach(trainer)
    trainer.run(data)
    expected = by_hand(data)[1][1::2]
    for name in "ab":
        assert values(sink.scalars[f"train/loss_terms/{name}"]) == [row[name] for row in expected]
    assert sink.scalars["train/loss_terms/c"] == [(2, 0.25), (4, 0)]
    assert values(sink.scalars["train/loss"]) == pytest.approx([sum(r.values()) for r in expected])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("every", "closes"), [(3, [3]), (2, [3, 5]), (4, [5]), (1, [3, 5])])
@pytest.mark.parametrize("sized", [True, False])
def test_update_loss_is_the_big_batchs_loss(every, closes, reduction, sized, sink):
    model, data = mlp(dtype=torch.float64), batches((8, 1, 5, 2, 7), torch.float64)
    loss_fn = nn.CrossEntropyLoss(reduction=reduction)
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0), loss_fn)
    tb.GradientAccumulation(3).attach(trainer)
    tb.LossLogger(sink, every=every).attach(trainer)
    trainer.run(data if sized else iter(data))
    windows = {3: joined(data[:3]), 5: joined(data[3:])}
    expected = [(at, loss_fn(model(windows[at][0]), windows[at][1]).item()) for at in closes]
    assert sink.scalars["train/update_loss"] == [(at, pytest.approx(v)) for at, v in expected]


def test_without_accumulation_there_is_no_update_loss(sink):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    tb.LossLogger(sink, every=1).attach(trainer)
    trainer.run(batches())
    assert sorted(sink.scalars) == ["train/loss", "train/loss_smoothed"]


class Plain(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("make", [WithLoss, lambda: Plain(*mlp())], ids=["labels", "no labels"])
def test_a_dict_batch_with_a_loss_fn_finds_the_logits_and_the_labels(make):
    model, reference, data = make(), mlp(), batches()
    tb.create_trainer(model, sgd(model), F.cross_entropy).run(as_dicts(data))
    tb.create_trainer(reference, sgd(reference), F.cross_entropy).run(data)
    assert_identical(list(model.parameters()), list(reference.parameters()))

    x, y = joined(data)
    metrics = {"accuracy": Accuracy(), "loss": Loss(F.cross_entropy)}
    evaluator, found = (
        tb.create_evaluator(model, metrics),
        tb.ClassificationInterpretation(range(3)),
    )
    found.attach(evaluator)
    state = evaluator.run(as_dicts(data))
    assert state.metrics["accuracy"] == (reference(x).argmax(1) == y).double().mean()
    assert found.top_losses(1)[1] == F.cross_entropy(reference(x), y, reduction="none").argmax()
    assert tb.summary(model, as_dicts(data)[0]).parameters == 67
    assert torch.equal(tb.predict(model, as_dicts(data), with_targets=True)[1], y)


def test_a_tuple_calls_the_model_without_its_target_and_a_users_loss_gets_all_of_the_output():
    model, (x, y) = WithLoss(), batches()[0]
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(nn.CrossEntropyLoss())})
    state = evaluator.run([(x, y)])
    assert vars(state.output[0]).keys() == {"logits"}
    trainer = tb.create_trainer(model, sgd(model), lambda out, y: F.cross_entropy(out.logits, y))
    assert trainer.run([(x, y)]).output.item() == pytest.approx(state.metrics["loss"])


def test_a_missing_loss_names_the_fixes():
    model = WithLoss()
    with pytest.raises(TypeError, match=r"returned a SimpleNamespace.*labels.*pass loss_fn"):
        tb.create_trainer(model, sgd(model)).run([{"x": torch.randn(2, 4)}])
    with pytest.raises(TypeError, match="pass_targets=True"):
        tb.create_evaluator(model, {"loss": tb.WeightedMean()}).run(batches())
    with pytest.raises(TypeError, match=r"keys \['x', 'mask'\].*prepare_batch"):
        tb.create_trainer(model, sgd(model), F.mse_loss).run([{"x": 1, "mask": 2}])
    with pytest.raises(ValueError, match="The loss term 'a' must be a scalar"):
        tb.create_trainer(model.body, sgd(model), lambda p, y: {"a": p}).run(batches())


def boxes(*counts):
    return [{"boxes": torch.rand(n, 4), "labels": torch.ones(n).long()} for n in counts]


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (([torch.rand(3, 5, 6), torch.rand(3, 4, 4)], boxes(0, 7)), 2),
        (([torch.rand(3, 5, 5)] * 4, boxes(3, 3, 3, 3)), 4),
        ((boxes(5), None), 1),
        (([torch.rand(3, 5, 5)] * 2,), 2),
        (([torch.rand(7, 4), torch.rand(2, 4), torch.rand(5, 4)], torch.zeros(3)), 3),
        (([torch.rand(8, 5), torch.rand(8, 5)], torch.zeros(8)), 8),
        (([torch.rand(3, 5, 5), torch.rand(3, 5, 5)], torch.zeros(3)), 3),
        (([{"ids": torch.ones(8, 5)}, {"ids": torch.ones(8, 9)}],), 8),
        ({"text": ["a", "b"], "ids": torch.ones(2, 5)}, 2),
        (("a", 3), None),
    ],
)
def test_a_list_of_samples_counts_as_its_length_and_a_list_of_parts_does_not(batch, size):
    assert batch_size(batch) == size


@pytest.mark.parametrize("splitter", [tb.Microbatches, tb.GradientAccumulation])
def test_three_sequence_inputs_of_three_samples_are_not_three_images(splitter):
    class Triplets(nn.Linear):
        def forward(self, a, b, c):
            return super().forward((a + 2 * b - c).mean(1))

    *inputs, y = *torch.randn(3, 6, 5, 4), torch.randint(3, (6,))
    reference = copy.deepcopy(model := Triplets(4, 3))
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    splitter(2).attach(trainer)
    size = 3 if splitter is tb.Microbatches else 6
    trainer.run([[x[at : at + 3] for x in (*inputs, y)] for at in range(0, size, 3)])
    F.cross_entropy(reference(*(x[:size] for x in inputs)), y[:size]).backward()
    sgd(reference).step()
    torch.testing.assert_close(model.weight, reference.weight)


def test_a_detection_batch_whose_first_image_has_no_box_is_not_dropped():
    def loss_fn(found, targets):
        losses = [(box - t["boxes"]).square().sum() for box, t in zip(found, targets, strict=True)]
        return torch.stack(losses).sum() * (1 / len(targets))

    x, targets, model = torch.randn(7, 4), boxes(0, 3, 2, 2, 12, 1, 3), mlp(outputs=4)
    reference = copy.deepcopy(model)
    trainer = tb.create_trainer(model, sgd(model), loss_fn)
    tb.GradientAccumulation(2).attach(trainer)
    trainer.run([(x[:4], targets[:4]), (x[4:], targets[4:])])
    loss_fn(reference(x), targets).backward()
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)


class Detector(nn.Module):
    def forward(self, images, targets=None):
        assert isinstance(images, list)
        return [
            {"boxes": image.flatten()[: 4 * (len(image[0]) - 2)].view(-1, 4)} for image in images
        ]


@pytest.mark.parametrize("sizes", [(3, 3), (2, 1, 3), (1, 1)], ids=str)
def test_predict_keeps_each_images_boxes_apart(sizes, tmp_path):
    images = [torch.rand(3, 2 + at % 3, 4) for at in range(sum(sizes))]
    targets, waiting = boxes(*range(len(images))), iter(range(len(images)))
    parts = [[next(waiting) for _ in range(size)] for size in sizes]
    data = [tuple(zip(*[(images[at], targets[at]) for at in part], strict=True)) for part in parts]
    assert_identical(tb.predict(Detector(), data, with_targets=True), (Detector()(images), targets))
    assert_identical(tb.predict(Detector(), data[0]), Detector()(images[: sizes[0]]))
    with pytest.raises(TypeError, match="model_transform"):
        tb.predict(Detector(), data, out=tmp_path / "boxes.npy")


@pytest.mark.parametrize(
    "make", [Accuracy, lambda: RunningAverage(Accuracy()), lambda: 1 - Accuracy()]
)
def test_a_metric_of_predictions_on_the_trainer_says_what_to_pass(make):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    make().attach(trainer, "accuracy")
    with pytest.raises(
        TypeError, match=r"output_transform=lambda x, y, y_pred, loss: \(y_pred, y\)"
    ):
        trainer.run(batches())
    assert trainer.state.iteration == 0


def test_what_it_says_works_and_a_metric_of_the_loss_needs_nothing(sink):
    model, (x, y) = mlp(), joined(data := batches())
    optimizer = torch.optim.SGD(model.parameters(), 0)
    trainer = tb.create_trainer(
        model, optimizer, F.cross_entropy, output_transform=lambda x, y, y_pred, loss: (y_pred, y)
    )
    Accuracy().attach(trainer, "accuracy")
    tb.LossLogger(sink, every=4).attach(trainer)
    assert trainer.run(data).metrics["accuracy"] == (model(x).argmax(1) == y).double().mean()
    Average().attach(plain := tb.create_trainer(model, optimizer, F.cross_entropy), "loss")
    assert plain.run(data[-1:]).metrics["loss"] == pytest.approx(sink.scalars["train/loss"][0][1])


class Regressor(nn.Linear):
    def forward(self, x, y):
        self.seen = y
        return F.mse_loss(super().forward(x)[:, 0], y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_leave_the_targets_of_a_model_with_a_loss_unrounded(dtype):
    model, y = Regressor(4, 1), torch.tensor([1001.0, 1003, 70_000])
    trainer = tb.create_trainer(model, sgd(model))
    tb.MixedPrecision(dtype, master_weights=True).attach(trainer)
    assert trainer.run([(torch.ones(3, 4), y)]).output.isfinite()
    assert model.seen.tolist() == y.tolist()


def test_a_loss_of_the_users_needs_no_target_in_a_dict_batch():
    model, x = nn.Linear(4, 2), torch.ones(3, 4)
    expected = model(x).square().mean().item()
    trainer = tb.create_trainer(model, sgd(model), lambda p, y: p.square().mean() + (y is not None))
    assert trainer.run([{"input": x}]).output == expected
    with pytest.raises(TypeError, match="a dict with one of"):
        tb.create_trainer(model, sgd(model), F.mse_loss).run([{"input": x}])


def test_a_forgotten_loss_function_is_named():
    with pytest.raises(TypeError, match="pass loss_fn to create_trainer"):
        tb.create_trainer(model := mlp(), sgd(model)).run(batches())
