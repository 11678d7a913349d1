"""How existing scripts name things, run their evaluators and shape their batches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import ignite_tb_ext as tb
from tests.support import batches, mlp, plain_loop, sgd, steps, values

X = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
TRAIN, VALID, TEST = (
    TensorDataset(X[part], choose(X[part, :3], 1))
    for part, choose in zip(
        torch.arange(48).split([24, 16, 8]), (torch.argmax, torch.argmin, torch.argmax), strict=True
    )
)


def engines(metric="loss", **options):
    model = mlp()
    trainer = create_supervised_trainer(model, optimizer := sgd(model), F.cross_entropy, **options)
    metrics = {"accuracy": Accuracy(), metric: Loss(F.cross_entropy)}
    return trainer, create_supervised_evaluator(model, metrics), model, optimizer


def loss_on(model, dataset):
    return pytest.approx(F.cross_entropy(model(dataset[:][0]), dataset[:][1]).item())


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    "part", [TRAIN, Subset(TRAIN, range(8)), copy.deepcopy(TRAIN)], ids=["whole", "subset", "copy"]
)
def test_each_data_set_of_one_evaluator_has_its_own_prefix(order, part, sink):
    trainer, evaluator, model, _ = engines()

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        for dataset in order([part, VALID]):
            evaluator.run(DataLoader(dataset, 8))

    trainer.add_event_handler(Events.COMPLETED, lambda: evaluator.run(DataLoader(TEST, 8)))
    tb.Monitor(sink, evaluator=evaluator).attach(trainer)
    (table := tb.EpochTable(evaluator)).attach(trainer)
    trainer.run(DataLoader(TRAIN, 8, shuffle=True), max_epochs=2)

    for prefix, dataset, at in (
        ("train_eval", part, [3, 6]),
        ("valid", VALID, [3, 6]),
        ("valid2", TEST, [6]),
    ):
        assert steps(sink.scalars[f"{prefix}/loss"]) == at
        assert values(sink.scalars[f"{prefix}/loss"])[-1] == loss_on(model, dataset)
    assert table.history[-1]["valid_loss"] == loss_on(model, VALID)


def test_a_split_by_samplers_is_no_training_data(sink):
    trainer, evaluator, _, _ = engines()
    train, valid = (
        DataLoader(TRAIN, 4, sampler=SubsetRandomSampler(r)) for r in (range(16), range(16, 24))
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(valid))
    tb.Monitor(sink, evaluator=evaluator).attach(trainer)
    trainer.run(train, max_epochs=2)
    assert steps(sink.scalars["valid/loss"]) == [4, 8]


def test_a_plateau_schedule_goes_by_the_validation_datas_loss_metric():
    trainer, evaluator, model, optimizer = engines("nll")
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    train = DataLoader(TRAIN, 8)
    for data in (train, DataLoader(VALID, 8)):
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda _, d: evaluator.run(d), data)
    tb.Schedule(scheduler, evaluator=evaluator).attach(trainer)
    trainer.run(train)
    assert (scheduler.last_epoch, scheduler.best) == (1, loss_on(model, VALID))


@pytest.mark.parametrize(("key", "metric"), [("batch loss", "Loss"), ("errD", "nll")])
def test_the_doctor_alone_knows_the_losses_whatever_their_names(key, metric):
    trainer, evaluator, _, _ = engines(metric, output_transform=lambda *all_four: {key: 0.0})
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(DataLoader(VALID, 8)))
    (doctor := tb.Doctor(evaluator=evaluator)).attach(trainer)
    trainer.run(DataLoader(TRAIN, 1), max_epochs=3)
    assert not {"overfitting", "tiny_updates", "diverging"} & set(doctor.cannot_run)
    assert min(doctor.signals.losses["loss"].values) > 0
    assert len(doctor.signals.validation[2]) == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "output",
    [lambda *_: None, lambda *_: 0.5, lambda *four: four, lambda *_: {"epoch": 7, "loss": 0}],
)
def test_the_loss_is_what_reaches_backward(output, sink):
    trainer, *_ = engines(output_transform=output)
    tb.Monitor(sink, loss_every=1).attach(trainer)
    trainer.run(batches())
    losses, _ = plain_loop(plain := mlp(), sgd(plain), F.cross_entropy, batches())
    assert values(sink.scalars["train/loss"]) == list(map(float, losses))
    assert values(sink.scalars["train/epoch"]) == [0.25, 0.5, 0.75, 1]


IMAGES = torch.rand(4, 1, 8, 8, generator=torch.Generator().manual_seed(0))
MASKS = (IMAGES > 0.5).float()
FORMS = {
    "dict": {"id": torch.arange(4), "label": MASKS, "image": IMAGES, "name": list("abcd")},
    "other names": {"noisy": IMAGES, "clean": MASKS},
    "a dict for each sample": [
        {"image": x, "label": y} for x, y in zip(IMAGES, MASKS, strict=True)
    ],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "wrap", [lambda batch: batch, lambda batch: [batch]], ids=["batch", "list"]
)
def test_image_grids_take_dict_batches(form, wrap, sink):
    model, expected = nn.Conv2d(1, 1, 1), tb.MemorySink()
    trainer = Engine(lambda engine, batch: None)
    tb.ImageGrids(sink, model, wrap(FORMS[form]), every=1).attach(trainer)
    tb.ImageGrids(expected, model, (IMAGES, MASKS), every=1).attach(trainer)
    trainer.run([0])
    assert len(sink.images) == 3
    torch.testing.assert_close(dict(sink.images), dict(expected.images))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_split", [False, True])
def test_a_prediction_table_takes_dict_batches_and_outputs(is_split, sink):
    logits, labels = torch.eye(3)[[0, 2, 1, 1]], torch.tensor([0, 1, 1, 2])

    def split(batch):
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    form = split if is_split else dict
    evaluator = Engine(lambda engine, batch: form({"label": labels, "pred": logits}))
    tb.PredictionTable(sink, tb.views.Image(), tb.views.Label(list("abc"))).attach(evaluator)
    evaluator.run([form({"image": IMAGES, "label": labels, "name": list("wxyz")})])
    [(_, table)] = sink.tables["valid/predictions"]
    assert table.columns[:3] == ["input", "target", "prediction"]
    assert ["".join(row[1:3]) for row in table.rows] == ["aa", "bc", "bb", "cb"]


def test_a_check_at_the_start_does_not_stay_the_validation_set(sink, tmp_path):
    trainer, evaluator, model, _ = engines()
    trainer.add_event_handler(Events.STARTED, lambda: evaluator.run([VALID[:4]]))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(DataLoader(VALID, 8)))
    tb.Monitor(sink, evaluator=evaluator).attach(trainer)
    (best := tb.KeepBest(tmp_path)).attach(trainer)
    trainer.run(DataLoader(TRAIN, 8), max_epochs=2)
    assert steps(sink.scalars["valid/loss"]) == [0, 3, 6]
    assert values(sink.scalars["valid/loss"])[-1] == loss_on(model, VALID)
    assert best.notes["score"] == pytest.approx(min(values(sink.scalars["valid/loss"])[1:]))


def test_a_baseline_at_the_start_stays_the_validation_set(sink):
    trainer, evaluator, model, _ = engines()
    trainer.add_event_handler(Events.STARTED, lambda: evaluator.run(DataLoader(VALID, 8)))
    trainer.add_event_handler(Events.COMPLETED, lambda: evaluator.run(DataLoader(TEST, 8)))
    tb.Monitor(sink, evaluator=evaluator).attach(trainer)
    trainer.run(DataLoader(TRAIN, 8), max_epochs=2)
    assert steps(sink.scalars["valid/loss"]) == [0]
    assert values(sink.scalars["valid2/loss"]) == [loss_on(model, TEST)]
