"""`evaluate`, an average's evaluation and a batch's, beside the evaluator's own runs."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn

import ignite_tb_ext as tb
from tests.support import batches, mlp, sgd


@pytest.mark.parametrize("extra", ["evaluate", "EMA", "each_iteration"])
def test_what_the_step_collects_for_a_handler_is_of_the_validation_alone(extra):
    model, collected, counts, valid = mlp(), [], [], batches([3, 2])

    def step(engine, batch):
        collected.extend(batch[1].tolist())
        return model(batch[0]), batch[1]

    trainer, evaluator = tb.create_trainer(model, sgd(model), F.cross_entropy), Engine(step)
    tb.WeightedMean(F.cross_entropy).attach(evaluator, "loss")

    @evaluator.on(Events.EPOCH_COMPLETED)
    def aggregate():
        counts.append(len(collected))
        collected.clear()

    tb.Validate(evaluator, valid, each_iteration=extra == "each_iteration").attach(trainer)
    if extra == "EMA":
        tb.EMA(evaluator=evaluator).attach(trainer)
    if extra == "evaluate":
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: tb.evaluate(evaluator, batches()))
    trainer.run(batches(), 2)
    assert counts == [5, 5]


def test_evaluate_starts_from_a_fresh_hidden_state_as_a_validation_does():
    class Recurrent(nn.GRU):
        hidden = None

        def reset(self):
            self.hidden = None

        def forward(self, x):
            output, hidden = super().forward(x, self.hidden)
            self.hidden = hidden.detach()
            return output

    model, (train, valid) = Recurrent(2, 2), [[(x, x)] for x in torch.randn(2, 4, 5, 2)]
    trainer = tb.create_trainer(model, sgd(model), F.mse_loss)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.mse_loss)})
    tb.ResetState().attach(trainer)
    tb.Validate(evaluator, valid).attach(trainer)
    trainer.run(train)
    hidden, (x, y) = model.hidden, valid[0]
    expected = F.mse_loss(nn.GRU.forward(model, x)[0], y).item()
    assert tb.evaluate(evaluator, valid)["loss"] == pytest.approx(expected)
    assert model.hidden is hidden


def test_predictions_that_no_handler_reads_are_left_to_the_script():
    model, predictions = mlp(), []

    def step(engine, batch):
        predictions.extend(output := model(batch[0]))
        return output, batch[1]

    tb.WeightedMean(F.cross_entropy).attach(evaluator := Engine(step), "loss")
    tb.evaluate(evaluator, batches([3, 2]))
    assert len(predictions) == 5


def test_a_flag_for_the_validation_comes_back_beside_a_scale_that_is_clamped():
    class Scaled(nn.Linear):
        is_noisy = True

        def forward(self, x):
            with torch.no_grad():
                self.bias.clamp_(max=5)
            return super().forward(x)

    with tb.preserve_state(model := Scaled(4, 3), evaluation=True):
        model.is_noisy = False
        model(torch.ones(2, 4))
    assert model.is_noisy
