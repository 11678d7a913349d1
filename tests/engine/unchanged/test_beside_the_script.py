"""Handlers beside what a script already has: its average, its scheduler and its evaluations."""

import copy
import io
from itertools import cycle, islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, EMAHandler, PiecewiseLinear
from ignite.metrics import Loss
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import ConcatDataset, DataLoader, SubsetRandomSampler, TensorDataset
from tqdm import tqdm

import ignite_tb_ext as tb
from tests.doctor.support import descend, learnable
from tests.support import assert_identical, joined, values

DATA, VALID = learnable(4, 8), learnable(3, 8, seed=2)


def script(model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, optimizer, create_supervised_trainer(model, optimizer, F.cross_entropy, **options)


def attach(engine, *handlers):
    for handler in handlers:
        handler.attach(engine)
    return handlers[0]


def evaluator_of(model):
    return create_supervised_evaluator(model, {"loss": Loss(F.cross_entropy)})


def loss_of(model, data=VALID):
    x, y = joined(data)
    return pytest.approx(F.cross_entropy(copy.deepcopy(model).eval()(x), y).item(), rel=1e-5)


def ignites_average(model, trainer):
    (handler := EMAHandler(model, 0.1)).attach(trainer)
    return handler.ema_model


def torchs_average(model, trainer):
    average = AveragedModel(model)
    trainer.on(Events.ITERATION_COMPLETED)(lambda: average.update_parameters(model))
    return average


def in_the_step(model, trainer):
    trainer.state.average = average = AveragedModel(model)
    trainer.on(Events.ITERATION_COMPLETED)(lambda: average.update_parameters(model))
    return average


def our_average(model, trainer):
    return attach(trainer, tb.EMA(0.9, evaluate=False)).model


@pytest.mark.parametrize("make", [ignites_average, torchs_average, in_the_step, our_average])
def test_the_best_weights_are_those_of_the_copy_that_was_scored(make, tmp_path):
    model, _, trainer = script()
    average = make(model, trainer)
    other = copy.deepcopy(model)
    best = attach(trainer, tb.KeepBest(tmp_path), tb.Validate(evaluator_of(average), VALID))
    trainer.run(DATA, max_epochs=3)
    other.load_state_dict(torch.load(best.path))
    assert best.score == loss_of(other)
    assert best.score != loss_of(model)


@pytest.mark.parametrize("called", [["ema_model"], ["model"], ["ema_model", "model"]])
def test_of_two_copies_at_hand_the_one_that_is_called_is_kept(called, tmp_path):
    model, _, trainer = script()
    (handler := EMAHandler(model, 0.1)).attach(trainer)

    def step(engine, batch):
        outputs = [getattr(handler, name).eval()(batch[0]).detach() for name in called]
        return outputs[-1], batch[1]

    Loss(F.cross_entropy).attach(evaluator := Engine(step), "loss")
    best = attach(trainer, tb.KeepBest(tmp_path), tb.Validate(evaluator, VALID))
    trainer.run(DATA, max_epochs=2)
    best.load(model)
    assert best.score == loss_of(model)


@pytest.mark.parametrize("event", [Events.STARTED, Events.EPOCH_STARTED])
def test_eval_mode_that_a_handler_sets_holds_for_an_average_and_a_test_set(event):
    model, _, trainer = script()
    evaluator = Engine(lambda _, batch: (model(batch[0]).detach(), batch[1]))
    Loss(F.cross_entropy).attach(evaluator, "loss")
    evaluator.on(event)(lambda: model.eval())
    average = attach(trainer, tb.EMA(0.9), tb.Validate(evaluator, VALID))
    trainer.run(DATA)
    assert evaluator.state.metrics["ema_loss"] == loss_of(average.model)
    assert tb.evaluate(evaluator, DATA)["loss"] == loss_of(model, DATA)
    assert model.training


def test_dropout_that_a_handler_turns_on_holds_for_an_average_and_a_test_set():
    model, _, trainer = script(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Dropout(1.0)))
    evaluator = Engine(lambda _, batch: (model(batch[0]).detach(), batch[1]))
    Loss(F.cross_entropy).attach(evaluator, "loss")
    evaluator.on(Events.STARTED)(lambda: model.eval()[2].train())
    attach(trainer, tb.EMA(0.9), tb.Validate(evaluator, VALID))
    trainer.run(DATA)
    of_zeros = pytest.approx(np.log(3))
    assert evaluator.state.metrics == {"loss": of_zeros, "ema_loss": of_zeros}
    for mode in (True, False):
        model.train(mode)
        assert tb.evaluate(evaluator, DATA)["loss"] == of_zeros
        assert {module.training for module in model.modules()} == {mode}


def first_two(loader):
    yield from islice(loader, 2)


@pytest.mark.parametrize(
    "part_of",
    [
        iter,
        first_two,
        lambda x: islice(x, 2),
        lambda x: (b for _, b in zip(range(2), x, strict=False)),
    ],
)
def test_an_iterator_over_the_training_data_is_no_validation(part_of, sink):
    model, _, trainer = script()
    evaluator = create_supervised_evaluator(model, {"loss": Loss(F.cross_entropy)})
    training, held_out = (DataLoader(TensorDataset(*joined(data)), 4) for data in (DATA, VALID))
    trainer.on(Events.EPOCH_COMPLETED)(
        lambda: [evaluator.run(part_of(x)) for x in (training, held_out)]
    )
    attach(trainer, tb.Monitor(sink, evaluator=evaluator))
    trainer.run(training)
    assert values(sink.scalars["valid/loss"]) == [pytest.approx(evaluator.state.metrics["loss"])]
    assert len(sink.scalars["train_eval/loss"]) == 1


def for_ever(loader):
    while True:
        yield from loader


def with_bar(loader):
    return tqdm(loader, disable=True)


@pytest.mark.parametrize(
    ("trained", "evaluated"), [(cycle, None), (for_ever, None), (with_bar, None), (None, with_bar)]
)
def test_nor_is_a_training_loader_that_is_wrapped(trained, evaluated, sink):
    model, _, trainer = script()
    evaluator, scores = evaluator_of(model), []
    training, held_out = (DataLoader(TensorDataset(*joined(data)), 8) for data in (DATA, VALID))

    @trainer.on(Events.EPOCH_COMPLETED)
    def score():
        for data in (training, held_out):
            evaluator.run(evaluated(data) if evaluated else data)
        scores.append(evaluator.state.metrics["loss"])

    attach(trainer, tb.Monitor(sink, evaluator=evaluator))
    trainer.run(trained(training) if trained else training, max_epochs=3, epoch_length=4)
    assert values(sink.scalars["valid/loss"]) == pytest.approx(scores)
    assert len(sink.scalars["train_eval/loss"]) == 3


def in_turn(first, second):
    for batch, _ in zip(cycle(first), cycle(second)):
        yield batch


@pytest.mark.parametrize("how", ["the rest", "another domain"])
def test_data_that_a_wrapper_only_holds_is_still_validation(how, sink):
    model, _, trainer = script()
    evaluator = evaluator_of(model)
    first, second = (DataLoader(TensorDataset(*joined(data)), 8) for data in (DATA, VALID))
    data, held_out = (
        (islice(first, 2), islice(first, 2, None))
        if how == "the rest"
        else (in_turn(first, second), second)
    )
    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(held_out))
    attach(trainer, tb.Monitor(sink, evaluator=evaluator))
    trainer.run(data, epoch_length=2)
    assert len(sink.scalars["valid/loss"]) == 1


def test_an_averages_earlier_score_is_not_logged_for_data_that_it_has_not_seen(sink):
    model, _, trainer = script()
    evaluator = evaluator_of(model)
    training = DataLoader(TensorDataset(*joined(DATA)), 8)
    trainer.on(Events.EPOCH_COMPLETED)(lambda: [evaluator.run(x) for x in (iter(training), VALID)])
    attach(trainer, tb.Monitor(sink, evaluator=evaluator), tb.EMA(0.9))
    with pytest.warns(UserWarning, match="no metrics on an iterator"):
        trainer.run(training, max_epochs=2)
    assert [len(sink.scalars.get(f"{x}/ema_loss", ())) for x in ("train_eval", "valid")] == [0, 2]


def test_dropout_that_is_on_in_a_model_in_eval_mode_stays_on_for_a_test_set():
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(1.0))
    evaluator = Engine(lambda _, batch: (model(batch[0]).detach(), batch[1]))
    Loss(F.cross_entropy).attach(evaluator, "loss")
    evaluator.on(Events.STARTED)(lambda: model.eval()[1].train())
    assert dict(evaluator.run(VALID).metrics) == tb.evaluate(evaluator, VALID)


@pytest.mark.parametrize("make", [tb.WarmupDecay, lambda: tb.OneCycle(0.1)])
@pytest.mark.parametrize("name", ["torch's", "lr", "momentum"])
def test_the_scripts_own_scheduler_of_the_rate_is_refused(make, name):
    _, optimizer, trainer = script()
    if name == "torch's":
        trainer.on(Events.EPOCH_COMPLETED)(ExponentialLR(optimizer, 0.5).step)
    else:
        trainer.add_event_handler(
            Events.ITERATION_STARTED, PiecewiseLinear(optimizer, name, [(0, 0.1)])
        )
    attach(trainer, make())
    if name == "momentum":
        assert trainer.run(DATA).iteration == len(DATA)
        return
    with pytest.raises(ValueError, match="Leave one of them out"):
        trainer.run(DATA)


def test_a_scheduler_that_the_script_steps_too_is_refused():
    _, optimizer, trainer = script()
    attach(trainer, tb.Schedule(scheduler := ExponentialLR(optimizer, 0.5)))
    trainer.on(Events.ITERATION_COMPLETED)(lambda: scheduler.step())
    with pytest.raises(RuntimeError, match="steps its ExponentialLR too"):
        trainer.run(DATA)


@pytest.mark.parametrize("per", ["update", "epoch"])
def test_so_is_one_that_it_steps_after_each_epoch(per):
    _, optimizer, trainer = script()
    attach(trainer, tb.Schedule(scheduler := ExponentialLR(optimizer, 0.5), per))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: scheduler.step())
    with pytest.raises(RuntimeError, match="steps its ExponentialLR too"):
        trainer.run(DATA, max_epochs=3)


def test_a_schedule_by_epochs_and_an_average_resume_from_ignites_checkpoint(tmp_path):
    def parts():
        model, optimizer, trainer = script()
        scheduler, average = ExponentialLR(optimizer, 0.5), tb.EMA(0.9)
        attach(trainer, tb.Schedule(scheduler, "epoch"), average)
        return {"m": model, "o": optimizer, "t": trainer, "s": scheduler, "a": average}

    whole, resumed = parts(), parts()
    whole["t"].add_event_handler(Events.EPOCH_COMPLETED(once=2), Checkpoint(whole, tmp_path))
    whole["t"].run(DATA, max_epochs=4)
    Checkpoint.load_objects(resumed, tmp_path / "checkpoint_8.pt")
    resumed["t"].run(DATA, max_epochs=4)
    assert_identical(resumed["m"], whole["m"])
    assert_identical(resumed["a"].model, whole["a"].model)


@pytest.mark.parametrize("fix", [None, "eval mode", "model="])
def test_the_best_weights_do_not_leave_out_a_backbones_statistics(fix, tmp_path):
    backbone, head = nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 3)
    optimizer, whole = torch.optim.SGD(head.parameters(), 0.1), nn.Sequential(backbone, head)
    trainer = Engine(lambda _, b: descend(F.cross_entropy(head(backbone(b[0])), b[1]), optimizer))
    best = tb.KeepBest(tmp_path, model=whole if fix == "model=" else None)
    attach(trainer, best, tb.Validate(evaluator_of(whole), VALID))
    backbone.train(fix != "eval mode")
    if fix is None:
        with pytest.raises(ValueError, match="outside the model"):
            trainer.run(DATA)
        return
    trainer.run(DATA)
    head(backbone(100 * VALID[0][0]))
    best.load()
    assert best.score == loss_of(whole)


def test_nor_do_they_if_the_first_validation_comes_after_a_restart(tmp_path):
    def start(**options):
        backbone, head = nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 3)
        optimizer, whole = torch.optim.SGD(head.parameters(), 0.1), nn.Sequential(backbone, head)
        trainer = Engine(
            lambda _, b: descend(F.cross_entropy(head(backbone(b[0])), b[1]), optimizer)
        )
        validate = tb.Validate(evaluator_of(whole), VALID, every_epochs=2)
        attach(trainer, tb.KeepBest(tmp_path / "best"), validate, tb.AutoResume(tmp_path / "saved"))
        trainer.run(DATA, **options)

    start(max_epochs=1)
    with pytest.raises(ValueError, match="outside the model"):
        start(max_epochs=2)


def test_a_frozen_backbone_that_no_optimizer_has_keeps_its_statistics():
    backbone, head = nn.BatchNorm1d(4).requires_grad_(False), nn.Linear(4, 3)
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    trainer = Engine(lambda _, b: descend(F.cross_entropy(head(backbone(b[0])), b[1]), optimizer))
    attach(trainer, tb.FreezeLayers())
    trainer.run(DATA)
    assert not backbone.running_mean.any()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_is_averaged():
    _, _, trainer = script(torch.jit.script(nn.Linear(4, 3)))
    average = attach(trainer, tb.EMA())
    trainer.run(DATA)
    assert average.state_dict()["count"] == len(DATA)


def test_mixed_precision_on_ignites_evaluator_names_the_fix():
    attach(evaluator := evaluator_of(nn.Linear(4, 3)), tb.MixedPrecision(torch.bfloat16))
    with pytest.raises(RuntimeError, match="create_evaluator"):
        evaluator.run(VALID)


def test_the_division_of_a_step_that_accumulates_is_undone(sink):
    _, _, trainer = script(
        gradient_accumulation_steps=2, output_transform=lambda x, y, p, _: (p, y)
    )
    attach(trainer, tb.LossLogger(sink, every=1))
    losses = []
    trainer.on(Events.ITERATION_COMPLETED)(
        lambda e: losses.append(F.cross_entropy(*e.state.output).item())
    )
    trainer.run(DATA)
    assert values(sink.scalars["train/loss"]) == pytest.approx(losses)


@pytest.mark.parametrize(
    ("loss_of", "prepare"),
    [
        (F.cross_entropy, lambda loss: loss * (1 / 4)),
        (lambda p, y: F.cross_entropy(p, y, reduction="sum") / len(y), lambda loss: loss),
        (lambda p, y: (F.cross_entropy(p, y) + p.square().mean()) / 2, lambda loss: loss),
    ],
)
def test_only_a_division_by_the_windows_length_is_undone(loss_of, prepare, sink):
    (model, optimizer, _), losses = script(), []

    def step(engine, batch):
        prepare(loss := loss_of(model(batch[0]), batch[1])).backward()
        losses.append(loss.item())
        if engine.state.iteration % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()

    attach(trainer := Engine(step), tb.LossLogger(sink, every=1))
    trainer.run(DATA, max_epochs=3)
    assert values(sink.scalars["train/loss"]) == pytest.approx(losses)


def test_it_is_undone_also_if_the_step_returns_the_divided_loss(sink):
    (model, optimizer, _), losses = script(), []

    def step(engine, batch):
        losses.append((loss := F.cross_entropy(model(batch[0]), batch[1])).item())
        (loss / 4).backward()
        if engine.state.iteration % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
        return losses[-1] / 4

    attach(trainer := Engine(step), tb.LossLogger(sink, every=1))
    trainer.run(DATA, max_epochs=3)
    assert values(sink.scalars["train/loss"]) == pytest.approx(losses)


def test_a_returned_loss_is_logged_if_none_reaches_backward(sink):
    model, optimizer, _ = script(nn.Linear(4, 3))

    def step(engine, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        model.weight.grad, model.bias.grad = torch.autograd.grad(loss, [model.weight, model.bias])
        optimizer.step()
        return loss.item()

    attach(trainer := Engine(step), tb.LossLogger(sink, every=1))
    assert trainer.run(DATA).output == values(sink.scalars["train/loss"])[-1]


def by_samplers(train, valid):
    both = TensorDataset(*joined([train.tensors, valid.tensors]))
    rows = range(32), range(32), range(32, len(both))
    return [DataLoader(both, 8, sampler=SubsetRandomSampler(own)) for own in rows]


def by_parts(train, valid):
    more = TensorDataset(*joined(learnable(1, 8, seed=3)))
    return [DataLoader(own, 8) for own in (ConcatDataset([train, more]), train, valid)]


@pytest.mark.parametrize("loaders", [by_samplers, by_parts, lambda *_: (DATA, DATA[:2], VALID)])
def test_a_part_of_the_training_data_is_no_validation(loaders, sink):
    model, _, trainer = script()
    train, part, valid = loaders(*(TensorDataset(*joined(own)) for own in (DATA, VALID)))
    attach(trainer, tb.Monitor(sink, evaluator=(evaluator := evaluator_of(model))))
    attach(evaluator, tb.ClassificationInterpretation(["a", "b", "c"], sink=sink))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: (evaluator.run(part), evaluator.run(valid)))
    trainer.run(train)
    assert values(sink.scalars["valid/loss"]) == [loss_of(model)]
    assert [len(sink.images[f"{tag}/confusion_matrix"]) for tag in ("train_eval", "valid")] == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    "option",
    [
        {"prepare_batch": lambda batch, **_: (batch[0] / 2, batch[1])},
        {"model_fn": lambda model, x: model(x) / 2},
        {"model_transform": lambda output: output / 2},
    ],
)
def test_image_grids_call_the_model_as_ignites_trainer_does(option, sink):
    model, x = nn.Conv2d(1, 1, 1, bias=False), torch.ones(4, 1, 40, 40)
    nn.init.ones_(model.weight)
    optimizer, data = torch.optim.SGD(model.parameters(), 0), DataLoader(TensorDataset(x, x / 2), 4)
    trainer = create_supervised_trainer(model, optimizer, F.mse_loss, **option)
    attach(trainer, tb.Monitor(sink, images=data, images_every=1))
    trainer.run(data)
    assert np.median(np.asarray(sink.images["images/valid/generated"][0][1])) == 128


def test_a_sigmoids_outputs_are_not_taken_for_logits():
    scores = torch.linspace(0.05, 0.95, 10)[:, None]
    plain, told = (
        tb.ClassificationInterpretation(["no", "yes"], loss_fn=f) for f in (None, nn.BCELoss())
    )
    attach(evaluator := Engine(lambda _, batch: batch), plain, told)
    evaluator.run([(scores, scores.round())])
    assert told.confusion_matrix().tolist() == [[5, 0], [0, 5]]
    with pytest.raises(ValueError, match="BCELoss"):
        plain.confusion_matrix()


def test_progress_and_the_config_take_a_lazy_model_and_no_rate(sink):
    transformers = pytest.importorskip("transformers")
    optimizer = transformers.Adafactor((model := nn.LazyLinear(3)).parameters())
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    attach(trainer, tb.Progress(file=(shown := io.StringIO())), tb.RunConfig(sink))
    trainer.run(DATA)
    [described] = sink.configs["config"][0][1]["networks"]["model"]["optimizers"]
    assert described["groups"][0]["parameters"] == 15
    assert "4/4" in shown.getvalue()


def test_a_penalty_counts_once_in_a_window_of_ignites():
    model, _, trainer = script(nn.Linear(4, 3), gradient_accumulation_steps=4)
    plain = copy.deepcopy(model)
    attach(trainer, tb.Regularizer(lambda step: step.model.weight.square().sum()))
    trainer.run(DATA)
    x, y = joined(DATA)
    loss = F.cross_entropy(plain(x), y) + plain.weight.square().sum()
    descend(loss, torch.optim.SGD(plain.parameters(), 0.1))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_penalty_is_refused_in_a_window_that_the_script_fills_by_hand():
    model, optimizer, _ = script()

    def step(engine, batch):
        (F.cross_entropy(model(batch[0]), batch[1]) / 2).backward()
        if engine.state.iteration % 2 == 0:
            optimizer.step()

    attach(trainer := Engine(step), tb.Regularizer(lambda step: step.output.square().mean()))
    with pytest.raises(RuntimeError, match="Add it to your loss"):
        trainer.run(DATA)
    assert trainer.state.iteration == 2
