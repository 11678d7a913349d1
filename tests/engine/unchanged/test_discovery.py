"""What is found in a step function, and under which names."""

from itertools import chain
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn

import ignite_tb_ext as tb
from tests.engine.unchanged import scripts
from tests.support import Kill, assert_identical, batches, joined, mlp, plain_loop, sgd, steps


def found_in(engine, data):
    tb.GradientClipping(1e9).attach(engine)
    engine.run(data)
    return {n.name: list(n.parameters)[::4] for n in tb.Run(engine).handlers(tb.Network)}


def stepping(model, *optimizers):
    def step(engine, batch):
        model.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        for optimizer in optimizers:
            optimizer.step()

    return Engine(step)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (scripts.supervised, {"model": ["0.weight"]}),
        (scripts.two_terms, {"model": ["0.weight"]}),
        (scripts.reinforce, {"model": ["0.weight"]}),
        (scripts.vae, {"model": ["decoder.0.weight", "encoder.0.weight"]}),
        (scripts.dcgan, {"critic": ["0.weight"], "generator": ["0.weight"]}),
        (
            scripts.cyclegan,
            {
                "critics": ["judge_a.0.weight", "judge_b.0.weight"],
                "generators": ["back.0.weight", "there.0.weight"],
            },
        ),
    ],
)
def test_networks_are_named_as_the_script_names_them(shape, expected):
    assert found_in(shape(torch.float64).engine, scripts.data([4])) == expected


def test_networks_in_attributes_and_in_a_container_get_those_names():
    class Training:
        def __init__(self):
            self.nets = nn.ModuleDict({"student": mlp(), "peer": mlp(seed=1)})
            self.optimizers = {name: sgd(net) for name, net in self.nets.items()}
            self.teacher = mlp(seed=2)

        def step(self, engine, batch):
            for name, net in self.nets.items():
                self.optimizers[name].zero_grad()
                F.mse_loss(net(batch[0]), self.teacher(batch[0]).detach()).backward()
                self.optimizers[name].step()

    assert sorted(found_in(Engine(Training().step), batches())) == ["peer", "student"]


def test_the_whole_model_is_the_network_when_only_its_head_trains():
    trainer = stepping(model := mlp(), sgd(model[2]))
    assert found_in(trainer, batches()) == {"model": ["2.weight"]}
    assert tb.Run(trainer).handlers(tb.Network)[0].model is model


@pytest.mark.parametrize(
    "handler", [tb.Doctor, lambda: tb.Monitor(tb.MemorySink()), lambda: tb.GradientAccumulation(2)]
)
def test_optimizers_that_share_parameters_are_refused_with_the_fix(handler):
    model = mlp()
    adam, plain = torch.optim.Adam(model.parameters()), sgd(model)

    def step(engine, batch):
        model(batch[0]).sum().backward()
        (adam if engine.state.epoch < 3 else plain).step()

    handler().attach(trainer := Engine(step))
    with pytest.raises(RuntimeError, match=r"adam and plain, which share.*StepEventsAdapter"):
        trainer.run(batches())
    assert trainer.state.iteration == 0
    tb.StepEventsAdapter(model, adam).attach(trainer)
    assert trainer.run(batches()).iteration == 4


def test_one_model_whose_optimizers_take_turns_is_refused_with_the_fix(sink):
    model = mlp()
    optimizers = sgd(model[0]), sgd(model[2])

    def step(engine, batch):
        for optimizer in optimizers:
            model.zero_grad()
            model(batch[0]).sum().backward()
            optimizer.step()

    tb.Monitor(sink).attach(trainer := Engine(step))
    with pytest.raises(ValueError, match=r"after different backward passes.*StepEventsAdapter"):
        trainer.run(batches())


def test_arguments_win_over_what_would_be_found(sink):
    made = scripts.dcgan(torch.float64)
    cells = dict(zip(made.step.__code__.co_freevars, made.step.__closure__, strict=True))
    optimizer = cells["for_critic"].cell_contents
    monitor = tb.Monitor(sink, made.modules.critic, optimizer, loss_every=1, stats_every=1)
    scripts.with_handlers(made, scripts.data([4, 4]), monitor)
    assert [network.name for network in tb.Run(made.engine).handlers(tb.Network)] == ["model"]
    assert sink.scalars["train/loss"] == sink.scalars["train/errD"]


def test_an_evaluator_that_can_reach_an_optimizer_is_left_alone(sink):
    model = mlp()
    both = SimpleNamespace(model=model, optimizer=sgd(model))
    evaluator = Engine(lambda engine, batch: both.model(batch[0]))
    trainer = create_supervised_trainer(model, both.optimizer, F.cross_entropy)
    tb.Validate(evaluator, batches()).attach(trainer)
    tb.Monitor(sink, evaluator=evaluator).attach(trainer)
    trainer.run(batches())
    assert tb.Run(evaluator).handlers(tb.Network) == ()


def test_a_new_optimizer_between_epochs_is_followed(sink):
    model, held = mlp(dtype=torch.float64), SimpleNamespace()
    held.optimizer, data = sgd(model[2]), batches(dtype=torch.float64)

    def step(engine, batch):
        model.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        held.optimizer.step()

    trainer = Engine(step)
    trainer.on(Events.EPOCH_COMPLETED)(lambda: setattr(held, "optimizer", sgd(model)))
    tb.GradientAccumulation(4).attach(trainer)
    tb.GradientStats(sink, every=4).attach(trainer)
    trainer.run(data, max_epochs=2)

    plain = mlp(dtype=torch.float64)
    for trained in (plain[2], plain):
        plain.zero_grad()
        plain_loop(plain, sgd(trained), F.cross_entropy, [joined(data)])
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert steps(sink.scalars["model/gradients/global_norm"]) == [4, 8]


def test_an_optimizer_that_appears_inside_the_step_is_refused_under_control():
    first, second, late = mlp(4, 4), mlp(), []
    optimizer = sgd(first)

    def step(engine, batch):
        late[:] = late or [sgd(second)]
        second(first(batch[0])).sum().backward()
        for one in chain([optimizer], late):
            one.step()

    tb.GradientAccumulation(2).attach(trainer := Engine(step))
    with pytest.raises(RuntimeError, match="steps a SGD that was not there"):
        trainer.run(batches())
    assert_identical(second, mlp())


def test_a_checkpoint_with_the_model_in_extra_opens_beside_handlers_that_find_it(tmp_path):
    def run(folder, *handlers, crash=None):
        model = mlp()
        trainer = create_supervised_trainer(model, optimizer := sgd(model), F.cross_entropy)
        extra = {"model": model, "optimizer": optimizer}
        for handler in (*handlers, tb.AutoResume(folder, every=1, extra=extra)):
            handler.attach(trainer)

        @trainer.on(Events.ITERATION_STARTED)
        def stop():
            if trainer.state.iteration == crash:
                raise Kill

        trainer.run(batches())
        return model

    with pytest.raises(Kill):
        run(tmp_path / "a", crash=3)
    assert torch.load(max((tmp_path / "a").glob("*.pt")))["models"] == {}
    assert_identical(run(tmp_path / "a", tb.Doctor()), run(tmp_path / "b"))
