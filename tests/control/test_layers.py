"""Frozen layers, and hidden state."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn
from torchvision.ops import StochasticDepth

from ignite_tb_ext import (
    FreezeLayers,
    ResetState,
    StepEventsAdapter,
    Validate,
    create_evaluator,
    create_gan_trainer,
    create_trainer,
)
from tests.control.test_mixed_precision import trainer_with
from tests.support import Log, assert_identical, batches, mlp, plain_loop, sgd


def layered():
    torch.manual_seed(0)
    frozen = nn.BatchNorm1d(4).requires_grad_(False)
    block = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    return nn.Sequential(frozen, block, nn.BatchNorm1d(4, affine=False), nn.Linear(4, 3))


@pytest.mark.parametrize("engine", ["stepper", "adapter"])
@pytest.mark.parametrize(
    ("layers", "in_eval"),
    [
        (lambda model: (), ["0"]),
        (lambda model: "1", ["0", "1"]),
        (lambda model: [model[2], nn.Dropout], ["0", "1.1", "2"]),
    ],
)
def test_matches_a_loop_with_those_layers_in_eval_mode(layers, in_eval, engine):
    ours, theirs = layered(), layered()
    optimizer = sgd(ours)
    ours.register_forward_pre_hook(lambda model, _: model.train() and None)
    if engine == "stepper":
        trainer = trainer_with(ours, optimizer)
    else:
        trainer = create_supervised_trainer(ours, optimizer, F.cross_entropy)
        StepEventsAdapter(ours, optimizer).attach(trainer)
    FreezeLayers(layers(ours)).attach(trainer)
    torch.manual_seed(1)
    trainer.run(batches())

    for name in in_eval:
        theirs.get_submodule(name).eval()
    torch.manual_seed(1)
    plain_loop(theirs, sgd(theirs), F.cross_entropy, batches())
    assert_identical(ours, theirs)


def test_a_layer_that_is_unfrozen_trains_again():
    model = layered()
    trainer = trainer_with(model, sgd(model), FreezeLayers())
    trainer.on(Events.EPOCH_STARTED(once=2))(lambda: model[0].requires_grad_())
    trainer.run(batches(), max_epochs=2)
    assert model[0].num_batches_tracked == 4


@pytest.mark.parametrize(("name", "message"), [("9", "not in the model"), ("3", "holds no norm")])
def test_a_name_that_freezes_nothing_is_refused(name, message):
    model = layered()
    with pytest.raises(ValueError, match=message):
        trainer_with(model, sgd(model), FreezeLayers(name)).run(batches())


class Recurrent(nn.Linear):
    """Its state counts the batches since the last reset."""

    def __init__(self):
        super().__init__(4, 3)
        self.hidden, self.seen = torch.full((), 99), Log()

    def reset(self):
        self.hidden.zero_()

    def forward(self, x):
        self.seen.append(("train" if self.training else "eval", int(self.hidden)))
        self.hidden += 1
        return super().forward(x)


def test_state_is_fresh_for_each_epoch_and_evaluation_and_survives_one_in_mid_epoch():
    model = nn.Sequential(layer := Recurrent())
    trainer = trainer_with(model, sgd(model), ResetState())
    validate = Validate(create_evaluator(model), batches((8,)))
    validate.attach(trainer, Events.ITERATION_COMPLETED(once=2))
    trainer.run(batches([8] * 3), max_epochs=2)
    first = [("train", 0), ("train", 1), ("eval", 0), ("train", 2)]
    assert layer.seen == [*first, ("train", 0), ("train", 1), ("train", 2)]


def test_on_an_evaluator_each_run_starts_fresh():
    evaluator = create_evaluator(model := Recurrent())
    ResetState().attach(evaluator)
    for _ in range(2):
        evaluator.run(batches((8, 8)))
    assert [count for _, count in model.seen] == [0, 1, 0, 1]


def test_a_model_without_reset_is_refused():
    model = layered()
    with pytest.raises(RuntimeError, match=r"reset\(\) method"):
        trainer_with(model, sgd(model), ResetState()).run(batches())


def test_a_gans_passing_freeze_of_its_critic_is_not_taken_for_the_users():
    def train(*handlers):
        torch.manual_seed(0)
        nets = [nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, n)) for n in (4, 1)]
        trainer = create_gan_trainer(*nets, *map(sgd, nets), latent_dim=4)
        for handler in handlers:
            handler.attach(trainer)
        trainer.run(batches())
        return nets

    assert_identical(train(FreezeLayers()), train())


def test_batch_norm_without_parameters_goes_by_its_block():
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)).requires_grad_(False)
    model = nn.Sequential(block, nn.Linear(4, 3))
    trainer_with(model, sgd(model), FreezeLayers()).run(batches())
    assert block[1].num_batches_tracked == 0


class Noisy(nn.Module):
    """Like timm's `DropPath`, of no class that torch knows."""

    def forward(self, x):
        return x + self.training * torch.randn_like(x)


def test_a_named_module_without_trainable_parameters_is_in_eval_mode_until_it_has_one():
    backbone = nn.Sequential(nn.Linear(4, 4), Noisy(), StochasticDepth(0.5, "row"))
    model, seen = nn.Sequential(backbone.requires_grad_(False), Noisy(), mlp()), []
    for module in (backbone, *backbone, model[1]):
        module.register_forward_hook(lambda module, *_: seen.append(module.training))
    trainer = create_trainer(model, sgd(model), nn.CrossEntropyLoss())
    FreezeLayers("0").attach(trainer)
    trainer.on(Events.ITERATION_COMPLETED(once=1))(lambda: backbone.requires_grad_())
    trainer.run(batches((8, 8)))
    assert seen == [False] * 4 + [True] * 6


@pytest.mark.parametrize(("set_by_hand", "expected"), [(False, 6), (True, 0)])
def test_a_layer_that_thaws_has_the_mode_that_the_script_gave_it(set_by_hand, expected):
    model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), mlp())
    model[0].train(not set_by_hand)
    optimizer = sgd(model)

    def step(engine, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    FreezeLayers().attach(trainer := Engine(step))
    trainer.on(Events.ITERATION_COMPLETED(once=2))(lambda: model.requires_grad_(True))
    trainer.run(batches(), max_epochs=2)
    assert model[0].num_batches_tracked == expected


def test_a_teacher_that_the_step_puts_in_eval_mode_stays_so():
    model, teacher = mlp(), nn.Sequential(nn.BatchNorm1d(4)).requires_grad_(False)
    optimizer = sgd(model)

    def step(engine, batch):
        F.cross_entropy(model(teacher.eval()(batch[0])), batch[1]).backward()
        optimizer.step()

    FreezeLayers().attach(trainer := Engine(step))
    trainer.run(batches())
    assert not teacher[0].training
