import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.metrics import Loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, joined, mlp, sgd


def test_the_users_handlers_see_this_epochs_metrics_on_the_epochs_asked_for():
    model, seen = mlp(), []
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    x, y = joined(batches())

    @trainer.on(Events.EPOCH_COMPLETED)
    def compare():
        now = F.cross_entropy(model(x), y).item()
        seen.append(evaluator.state.metrics.get("loss") == pytest.approx(now))

    tb.Validate(evaluator, batches(), every_epochs=2).attach(trainer)
    trainer.run(batches(), max_epochs=4)
    assert seen == [False, True, False, True]


@pytest.mark.parametrize("named", [True, False])
def test_ignites_evaluator_does_not_leave_the_model_in_eval_mode(named):
    model, trainer = mlp(), Engine(lambda engine, batch: None)
    model[1].eval()
    tb.Validate(create_supervised_evaluator(model), batches(), model if named else None).attach(
        trainer
    )
    trainer.run([0])
    assert [module.training for module in model.modules()] == [True, True, False, True]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_trains_and_is_watched_like_any_other(sink, tmp_path):
    def train(wrap, watched):
        model = wrap(nn.Sequential(nn.BatchNorm1d(4), mlp()))
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        if watched:
            tb.Validate(create_supervised_evaluator(model), batches()).attach(trainer)
            tb.Monitor(sink, histograms_every=1, stats_every=1).attach(trainer)
            tb.AutoResume(tmp_path).attach(trainer)
        trainer.run(batches(), max_epochs=2)
        assert model.training
        return model

    train(torch.jit.script, watched=False)  # TorchScript's very first calls round differently
    expected = train(torch.jit.script, watched=False)
    for _ in range(2):  # the second time from its checkpoint
        assert_identical(train(torch.jit.script, watched=True), expected)
    assert "model/weights/1.0.weight" in sink.histograms
    assert sink.dropped == 0


class Meddling(nn.Module):
    """Changes, in eval mode too, every kind of state that a module can have."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4, max_norm=0.1)
        self.gain = nn.Parameter(-torch.ones(()))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("memory", None)
        self.states, self.position = [torch.zeros(())], 0

    def forward(self, x, ids):
        self.gain.data = self.gain.data.clamp(min=0)
        self.calls += 1
        self.position += 1
        self.memory = x.detach().mean()
        self.states[0] = self.states[0] + 1
        return x + self.table(ids) + self.calls + self.position + self.states[0]


def test_buffers_attributes_and_renormalised_weights_come_back():
    model, trainer = Meddling(), Engine(lambda engine, batch: None)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    tb.Validate(tb.create_evaluator(model), [(x, y, y) for x, y in batches()]).attach(trainer)
    trainer.run([0])
    assert_identical(model, before)
    assert (model.position, model.states, model.memory) == (0, [0], None)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow)],
)
def test_validating_on_the_training_loader_in_mid_epoch_leaves_its_order(options):
    def order(validated):
        torch.manual_seed(0)
        data = TensorDataset(torch.arange(8.0)[:, None], torch.zeros(8))
        own = torch.Generator().manual_seed(1)
        loader, seen = DataLoader(data, 2, shuffle=True, generator=own, **options), []
        trainer = Engine(lambda engine, batch: seen.append(batch[0].tolist()))
        if validated:
            validate = tb.Validate(tb.create_evaluator(nn.Identity()), loader)
            validate.attach(trainer, Events.ITERATION_COMPLETED(every=3))
        trainer.run(loader, max_epochs=3)
        return seen

    assert order(validated=True) == order(validated=False)


def test_a_state_that_the_evaluators_handler_loads_stays_whole():
    model, best = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    best(batches()[0][0])
    trainer, evaluator = Engine(lambda engine, batch: None), tb.create_evaluator(model)
    evaluator.on(Events.COMPLETED)(lambda: model.load_state_dict(best.state_dict()))
    tb.Validate(evaluator, batches()).attach(trainer)
    trainer.run([0])
    assert_identical(model, best)


def test_an_evaluators_exception_ends_the_run():
    trainer = Engine(lambda engine, batch: None)
    tb.Validate(Engine(lambda engine, batch: 1 / 0), [0]).attach(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.run([0])


def test_data_that_runs_out_after_one_evaluation_is_refused():
    with pytest.raises(TypeError, match="DataLoader"):
        tb.Validate(tb.create_evaluator(mlp()), iter(batches()))


def test_an_evaluator_that_takes_no_data_is_refused():
    class WithItsOwnData(Engine):
        def run(self, global_epoch=1):
            return super().run([0])

    with pytest.raises(TypeError, match=r"takes no data.*Monitor"):
        tb.Validate(WithItsOwnData(lambda engine, batch: None), batches())


def test_it_cannot_be_named_like_the_training_curves():
    with pytest.raises(ValueError, match="train_eval"):
        tb.Validate(tb.create_evaluator(mlp()), batches(), name="train")


def test_two_data_sets_need_two_evaluators():
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model)
    for seed in (2, 3):
        tb.Validate(evaluator, batches(seed=seed)).attach(trainer)
    with pytest.raises(ValueError, match="metrics would mix"):
        trainer.run(batches())


@pytest.mark.parametrize("by", ["Validate", "the script"])
def test_a_test_set_as_large_as_the_validation_set_is_not_taken_for_it(by, sink):
    valid, test = (DataLoader(TensorDataset(*joined(batches(seed=seed))), 8) for seed in (2, 3))
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    if by == "Validate":
        tb.Validate(evaluator, valid, every_epochs=2).attach(trainer)
    else:
        trainer.on(Events.EPOCH_COMPLETED(every=2))(lambda: evaluator.run(valid))
    trainer.on(Events.COMPLETED)(lambda: evaluator.run(test))
    tb.MetricsLogger(sink, trainer).attach(evaluator)
    trainer.run(batches(), max_epochs=5)
    logged = {tag: [step for step, _ in points] for tag, points in sink.scalars.items()}
    assert logged == {"valid/loss": [8, 16], "valid2/loss": [20]}


def test_evaluate_refuses_an_evaluator_whose_metrics_only_a_handler_computes():
    evaluator = Engine(lambda engine, batch: None)
    evaluator.on(Events.COMPLETED)(lambda engine: engine.state.metrics.update(error=0.5))
    with pytest.raises(ValueError, match="attach yours as a Metric"):
        tb.evaluate(evaluator, batches())
