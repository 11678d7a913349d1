import copy

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, EventEnum, Events
from ignite.handlers import Checkpoint, EarlyStopping, ProgressBar
from ignite.metrics import Accuracy, Loss, RunningAverage
from sklearn.metrics import accuracy_score
from torch import nn

from ignite_tb_ext import (
    GradientStats,
    StepEvents,
    Stepper,
    Validate,
    create_evaluator,
    create_trainer,
)
from tests.support import assert_identical, batches, joined, mlp, plain_loop, sgd


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Bilinear(4, 4, 3)

    def forward(self, a, b):
        return self.layer(a, b)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_no_handlers_gives_the_plain_loops_weights_bit_for_bit(kind, device):
    ours = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    theirs, data = copy.deepcopy(ours.to(device)), batches((8, 5, 7))
    optimizers = [kind(model.parameters(), lr=0.1) for model in (ours, theirs)]
    torch.manual_seed(1)
    state = create_trainer(ours, optimizers[0], F.cross_entropy, device).run(data, max_epochs=2)
    torch.manual_seed(1)
    on_device = batches((8, 5, 7), device=device)
    losses, _ = plain_loop(theirs, optimizers[1], F.cross_entropy, on_device * 2)

    assert_identical(ours, theirs)
    assert_identical(*optimizers)
    assert not state.output.requires_grad
    assert state.output.item() == losses[-1]


def test_several_inputs_are_several_arguments():
    ours = TwoInputs()
    theirs, data = copy.deepcopy(ours), [[x, x + 1, y] for x, y in batches()]
    create_trainer(ours, sgd(ours), F.cross_entropy).run(data)
    plain_loop(theirs, sgd(theirs), F.cross_entropy, data)
    assert_identical(ours, theirs)


def test_a_dict_that_names_the_arguments_is_keywords():
    model, (x, y) = TwoInputs(), batches()[0]
    expected = F.cross_entropy(model(x, -x), y)
    trainer = create_trainer(model, sgd(model), F.cross_entropy)
    assert trainer.run([({"b": -x, "a": x}, y)]).output == expected


def test_three_inputs_are_three_arguments():
    class ThreeInputs(TwoInputs):
        def forward(self, a, b, c):
            return self.layer(a, b - c)

    model, (x, y) = ThreeInputs(), batches()[0]
    expected = F.cross_entropy(model(x, 2 * x, -x), y)
    assert (
        create_trainer(model, sgd(model), F.cross_entropy).run([(x, 2 * x, -x, y)]).output
        == expected
    )


def test_a_tuple_goes_whole_to_a_model_of_one_argument():
    class Pair(TwoInputs):
        def forward(self, pair):
            return self.layer(*pair)

    ours = Pair()
    theirs, data = copy.deepcopy(ours), [((x, x + 1), y) for x, y in batches()]
    create_trainer(ours, sgd(ours), F.cross_entropy).run(data)
    plain_loop(theirs, sgd(theirs), F.cross_entropy, data)
    assert_identical(ours, theirs)


def test_the_first_of_a_tuple_is_the_prediction():
    lstm = nn.LSTM(4, 3)
    x, y = batches()[0]
    expected = F.cross_entropy(lstm(x)[0], y)
    assert create_trainer(lstm, sgd(lstm), F.cross_entropy).run([(x, y)]).output == expected


def test_ignites_four_functions_are_taken():
    ours, theirs, data = mlp(), mlp(), batches()
    trainer = create_trainer(
        ours,
        sgd(ours),
        F.cross_entropy,
        prepare_batch=lambda batch, device, non_blocking: (batch["x"], batch["y"]),
        model_fn=lambda model, x: {"logits": model(x)},
        model_transform=lambda output: output["logits"],
        output_transform=lambda x, y, y_pred, loss: (len(x), y, y_pred.shape, loss.item()),
    )
    state = trainer.run([{"x": x, "y": y} for x, y in data])
    losses, _ = plain_loop(theirs, sgd(theirs), F.cross_entropy, data)
    assert_identical(state.output, (8, data[-1][1], (8, 3), losses[-1]))
    assert_identical(ours, theirs)


def test_a_list_of_optimizers_shares_the_parameters_out():
    ours, theirs = mlp(), mlp()
    create_trainer(ours, [sgd(ours[0]), sgd(ours[2])], F.cross_entropy).run(batches())
    plain_loop(theirs, sgd(theirs), F.cross_entropy, batches())
    assert_identical(ours, theirs)


def test_ignites_own_handlers_work_as_usual(tmp_path, capsys):
    model, data = mlp(), batches()
    optimizer = sgd(model, lr=0.0)
    trainer = create_trainer(model, optimizer, F.cross_entropy)
    evaluator = create_evaluator(model, {"loss": Loss(F.cross_entropy), "accuracy": Accuracy()})
    RunningAverage(output_transform=lambda loss: loss).attach(trainer, "running")
    ProgressBar(persist=True).attach(trainer, ["running"])
    Validate(evaluator, data).attach(trainer)
    stopper = EarlyStopping(2, lambda engine: -engine.state.metrics["loss"], trainer)
    evaluator.add_event_handler(Events.COMPLETED, stopper)
    checkpoint = Checkpoint({"model": model, "trainer": trainer}, str(tmp_path))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)
    trainer.run(data, max_epochs=10)

    x, y = joined(data)
    assert trainer.state.epoch == 3
    assert evaluator.state.metrics["accuracy"] == accuracy_score(y, model(x).argmax(1))
    assert evaluator.state.metrics["loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
    assert torch.load(checkpoint.last_checkpoint)["trainer"]["iteration"] == 12
    assert "running=" in capsys.readouterr().err


def test_the_evaluator_runs_in_eval_mode_without_a_graph_and_gives_modes_back():
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(), nn.Dropout().eval())
    x, y = batches()[0]
    prediction, target = create_evaluator(model).run([(x, y)]).output
    assert_identical((prediction, target), (model[0](x), y))
    assert not prediction.requires_grad
    assert [layer.training for layer in model] == [True, True, False]


def test_events_fire_in_the_order_of_the_table():
    model, seen = mlp(), []
    trainer = create_trainer(model, sgd(model), F.cross_entropy)
    for event in StepEvents:
        trainer.add_event_handler(event, seen.append, event)
    trainer.run(batches((8,)))
    assert seen == list(StepEvents)[:6]


def test_the_record_describes_the_step():
    model, (x, y) = mlp(), batches()[0]
    optimizer, expected = sgd(model), F.cross_entropy(model(x), y)
    step = create_trainer(model, optimizer, F.cross_entropy).run([(x, y)]).step
    assert (step.name, step.model, step.optimizers) == ("model", model, [optimizer])
    assert (step.loss, step.weight) == (expected, 8)
    assert step.parameters == dict(model.named_parameters())


def test_parameters_outside_the_model_and_groups_added_later_are_in_the_record():
    model, temperature = mlp(), nn.Parameter(torch.ones(()))
    optimizer = sgd(model[2])
    trainer = create_trainer(model, optimizer, lambda p, y: F.cross_entropy(p / temperature, y))
    assert list(trainer.run(batches()).step.parameters) == ["2.weight", "2.bias"]
    optimizer.add_param_group({"params": [temperature, model[0].bias]})
    names = list(trainer.run(batches()).step.parameters)
    assert names == ["0.bias", "2.weight", "2.bias", "outside_model.0"]


def test_handlers_may_rewrite_the_batch():
    ours, theirs = mlp(), mlp()
    trainer = create_trainer(ours, sgd(ours), F.cross_entropy)

    @trainer.on(StepEvents.STEP_STARTED)
    def rewrite(engine):
        step = engine.state.step
        step.inputs, step.target = -step.inputs, 2 - step.target

    trainer.run(batches())
    plain_loop(theirs, sgd(theirs), F.cross_entropy, [(-x, 2 - y) for x, y in batches()])
    assert_identical(ours, theirs)


def test_another_librarys_events_of_the_same_names_stay_apart():
    class Theirs(EventEnum):
        BACKWARD_COMPLETED = "backward_completed"

    model, seen = mlp(), []
    trainer = create_trainer(model, sgd(model), F.cross_entropy)
    trainer.register_events(*Theirs)
    trainer.add_event_handler(Theirs.BACKWARD_COMPLETED, seen.append, "theirs")
    trainer.add_event_handler(StepEvents.BACKWARD_COMPLETED, seen.append, "ours")
    trainer.run(batches((8,)))
    trainer.fire_event(Theirs.BACKWARD_COMPLETED)
    assert seen == ["ours", "theirs"]


def test_a_run_that_was_refused_works_once_the_set_up_is_mended(sink):
    model = mlp()
    stepper = Stepper(model, sgd(model))

    def step(engine, batch):
        with stepper.forward():
            loss = F.cross_entropy(model(batch[0]), batch[1])
        return stepper.backward(loss)

    trainer = Engine(step)
    GradientStats(sink, every=4).attach(trainer)
    with pytest.raises(RuntimeError, match=r"GradientStats needs step events.*StepEventsAdapter"):
        trainer.run(batches())
    stepper.attach(trainer)
    assert trainer.run(batches()).iteration == 4
    assert len(sink.scalars["model/gradients/global_norm"]) == 1


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda m: (m, torch.optim.LBFGS(m.parameters()), F.cross_entropy), TypeError, "closure"),
        (lambda m: (m, sgd(m), nn.CrossEntropyLoss(reduction="none")), ValueError, "scalar"),
        (lambda m: (m, sgd(m), nn.CrossEntropyLoss), TypeError, "instance"),
        (lambda m: (m, F.cross_entropy, sgd(m)), TypeError, "loss_fn"),
        (lambda m: (sgd(m), m, F.cross_entropy), TypeError, "torch.nn.Module"),
        (lambda m: (m, [], F.cross_entropy), TypeError, "optimizer"),
    ],
)
def test_bad_arguments_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        create_trainer(*build(mlp()))


@pytest.mark.parametrize(
    ("loss_fn", "options", "batch", "message"),
    [
        (lambda p, y: p.sum(1), {}, None, r"must be a scalar, got shape \[8\].*mean"),
        (lambda p, y: p.sum().item(), {}, None, r"without \.item"),
        (F.cross_entropy, {"batch_weight": lambda x, y: -1}, None, "negative"),
        (F.cross_entropy, {"batch_weight": lambda x, y: torch.tensor(-1)}, None, "negative"),
        (F.cross_entropy, {"batch_weight": lambda x, y: y}, None, "single number"),
        (F.cross_entropy, {}, {"x": 1}, "prepare_batch"),
    ],
)
def test_a_bad_step_is_refused_before_any_update(loss_fn, options, batch, message):
    model = mlp()
    trainer = create_trainer(model, sgd(model), loss_fn, **options)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        trainer.run([batch] if batch else batches())
    assert_identical(model, mlp())


def test_a_stepper_says_how_it_is_used():
    model = mlp()
    stepper = Stepper(model, sgd(model))
    with pytest.raises(RuntimeError, match=r"attach\(trainer\)"), stepper.forward():
        pass
    trainer = Engine(lambda engine, batch: stepper.backward(model(batch[0]).sum()))
    stepper.attach(trainer)
    with pytest.raises(RuntimeError, match=r"stepper\.forward"):
        trainer.run(batches())
    with pytest.raises(ValueError, match="own name"):
        Stepper(model, sgd(model)).attach(trainer)


def test_another_models_optimizer_is_mentioned():
    with pytest.warns(UserWarning, match=r"holds none.*model\.parameters"):
        create_trainer(mlp(), sgd(mlp()), F.cross_entropy).run(batches())
