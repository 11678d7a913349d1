"""Optimizers that swap the weights, wrap another one, or keep state behind a callback."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, joined, mlp, sgd


def by_hand(model, optimizer, loss_fn=F.cross_entropy):
    def step(engine, batch):
        optimizer.zero_grad()
        loss_fn(model(batch[0]), batch[1]).backward()
        optimizer.step()

    return Engine(step)


class Accountant:
    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Wrapper(torch.optim.Optimizer):
    """Its `state_dict` has a layout of its own, and it reports each step to a callback."""

    def __init__(self, inner, accountant):
        def count():
            accountant.steps += 1

        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.callback = inner, inner.param_groups, count

    def step(self, closure=None):
        self.inner.step()
        self.callback()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups = self.inner.param_groups


@pytest.mark.filterwarnings("error:A resumed run")
@pytest.mark.parametrize(
    "make", [by_hand, lambda *parts: tb.create_trainer(*parts, F.cross_entropy)]
)
def test_a_wrapper_is_resumed_with_the_count_behind_its_callback(make, tmp_path):
    def trained(folder, epochs):
        model, accountant = mlp(), Accountant()
        trainer = make(model, Wrapper(torch.optim.Adam(model.parameters()), accountant))
        tb.AutoResume(tmp_path / folder).attach(trainer)
        trainer.run(batches([4] * 3), epochs)
        return model.state_dict(), accountant.steps

    trained("resumed", 1)
    assert_identical(trained("resumed", 2), (trained("whole", 2)[0], 6))


def test_the_best_weights_are_those_that_were_scored(tmp_path):
    model, data = mlp(), batches()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    evaluator.add_event_handler(Events.STARTED, lambda: model[0].weight.data.mul_(2))
    evaluator.add_event_handler(Events.COMPLETED, lambda: model[0].weight.data.div_(2))
    tb.Validate(evaluator, data).attach(trainer)
    (best := tb.KeepBest(tmp_path)).attach(trainer)
    trainer.run(data, 2)
    (kept := mlp()).load_state_dict(torch.load(best.path))
    x, y = joined(data)
    assert F.cross_entropy(kept(x), y).item() == pytest.approx(best.score)


def test_the_best_weights_have_what_a_handler_has_fitted_for_its_own_score(tmp_path):
    model = mlp()
    trainer, evaluator = by_hand(model, sgd(model)), tb.create_evaluator(model)

    @evaluator.on(Events.EPOCH_COMPLETED)
    def calibrate():
        model[0].bias.data.fill_(0.5)
        evaluator.state.metrics["loss"] = 1.0

    tb.Validate(evaluator, batches()).attach(trainer)
    (best := tb.KeepBest(tmp_path)).attach(trainer)
    trainer.run(batches())
    assert torch.load(best.path)["0.bias"].unique() == 0.5


def test_a_validation_leaves_nothing_in_the_memory_of_the_steps_loss():
    class Remembering(nn.CrossEntropyLoss):
        seen = 0

        def forward(self, prediction, target):
            self.seen += len(target)
            return super().forward(prediction, target)

    model, loss_fn = mlp(), Remembering()
    trainer = by_hand(model, sgd(model), loss_fn)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(loss_fn)})
    tb.Validate(evaluator, batches([3])).attach(trainer)
    trainer.run(batches([4]), 2)
    tb.evaluate(evaluator, batches([5]))
    assert loss_fn.seen == 8


def test_accumulation_refuses_gradients_for_each_sample():
    model = mlp()
    model[0].weight.grad_sample = None  # as Opacus marks it
    tb.GradientAccumulation(2).attach(trainer := by_hand(model, sgd(model)))
    with pytest.raises(RuntimeError, match="BatchMemoryManager"):
        trainer.run(batches())


def test_accumulation_refuses_gradients_that_the_step_combines_itself():
    optimizer = sgd(model := mlp())

    def step(engine, batch):
        output, kept = model(batch[0]), []
        for loss in F.cross_entropy(output, batch[1]), output.square().mean():
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            kept.append([parameter.grad.clone() for parameter in model.parameters()])
        for parameter, first, second in zip(model.parameters(), *kept, strict=True):
            parameter.grad = first + second
        optimizer.step()

    tb.GradientAccumulation(2).attach(trainer := Engine(step))
    with pytest.raises(RuntimeError, match="combine the gradients of several passes"):
        trainer.run(batches())


@pytest.mark.filterwarnings("ignore:A resumed run")
def test_a_closure_that_the_run_makes_does_not_shift_others_of_its_kind(tmp_path):
    def scaled(factor):
        return lambda x: factor * x

    class Late(nn.Module):
        def forward(self, x):
            return vars(self).setdefault("function", scaled(1.0))(x)

    for epochs in (1, 2):
        model, half, twice = nn.Sequential(Late(), mlp()), scaled(0.5), scaled(2.0)
        trainer = by_hand(model, sgd(model), lambda p, y, a=half, b=twice: b(a(p).mean()))
        tb.AutoResume(tmp_path).attach(trainer)
        trainer.run(batches(), epochs)
    assert (half(1), twice(1)) == (0.5, 2)
