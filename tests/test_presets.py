import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.metrics import Accuracy
from torch import nn

import ignite_tb_ext as tb
from tests.support import batches, mlp, read_events, read_scalars, sgd, steps


def test_the_default_cadences(tmp_path):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"accuracy": Accuracy()})
    tb.Validate(evaluator, batches()).attach(trainer)
    with tb.TensorBoardSink(tmp_path) as sink:
        tb.Monitor(sink, evaluator=evaluator).attach(trainer)
        trainer.run(batches([2] * 250), max_epochs=2)

    logged = read_scalars(tmp_path)
    for tag in ("train/loss", "model/hyperparameters/lr", "throughput/samples_per_second"):
        assert steps(logged[tag]) == list(range(25, 501, 25))
    assert steps(logged["model/gradients/global_norm"]) == [100, 200, 300, 400, 500]
    assert steps(logged["valid/accuracy"]) == [250, 500]
    assert [e.step for e in read_events(tmp_path).Histograms("model/weights/0.bias")] == [500]


@pytest.mark.parametrize("mid_run", [False, True])
def test_it_brings_the_adapter_to_ignites_trainer(mid_run, sink):
    trainer = create_supervised_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
    monitor = tb.Monitor(sink, model, optimizer, loss_every=4, stats_every=4)
    if mid_run:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), monitor.attach)
    else:
        monitor.attach(trainer)
    loss = trainer.run(batches()).output
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert sink.scalars["train/loss"] == [(4, loss)]
    assert sink.scalars["model/gradients/global_norm"] == [(4, pytest.approx(norm))]


def test_with_a_stepper_there_is_no_second_source_of_events(sink):
    trainer = tb.create_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
    tb.Monitor(sink, model, optimizer, stats_every=2).attach(trainer)
    trainer.run(batches())
    assert steps(sink.scalars["model/gradients/global_norm"]) == [2, 4]


def test_images_are_the_generators(sink):
    generator = nn.Sequential(nn.Linear(2, 4), nn.Unflatten(1, (1, 2, 2)))
    critic = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    trainer = tb.create_gan_trainer(generator, critic, sgd(generator), sgd(critic), latent_dim=2)
    real = torch.rand(4, 1, 2, 2)
    tb.Monitor(sink, images=(torch.randn(4, 2), real), images_every=2).attach(trainer)
    trainer.run([real] * 4)
    assert steps(sink.images["images/valid/generated"]) == [2, 4]


def test_an_engine_without_step_events_is_refused_with_the_fix(sink):
    tb.Monitor(sink).attach(trainer := Engine(lambda engine, batch: None))
    with pytest.raises(RuntimeError, match=r"No optimizer was found.*StepEventsAdapter"):
        trainer.run(batches())


def test_images_go_through_the_trainers_own_functions_and_a_gan_brings_its_noise(sink):
    generator = nn.ConvTranspose2d(2, 1, 2)
    critic = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    trainer = tb.create_gan_trainer(
        *(generator, critic, sgd(generator), sgd(critic)),
        latent_dim=2,
        model_fn=lambda model, noise: {"image": model(noise[..., None, None])},
        model_transform=lambda output: output["image"] * 0 + 1,
    )
    data = [(torch.zeros(1, 1, 2, 2), torch.zeros(1))] * 2
    tb.Monitor(sink, images=data, images_every=2).attach(trainer)
    trainer.run(data)
    shown = {tag: np.unique(series[0][1]).tolist() for tag, series in sink.images.items()}
    assert shown == {"images/valid/generated": [255], "images/valid/target": [0]}


def test_a_failed_attach_leaves_no_part_behind():
    trainer = create_supervised_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
    (closed := tb.MemorySink()).close()

    @trainer.on(Events.ITERATION_COMPLETED(once=1))
    def attach():
        with pytest.raises(RuntimeError, match="is closed"):
            tb.Monitor(closed, model, optimizer).attach(trainer)

    trainer.run(batches())
    assert not optimizer._optimizer_step_pre_hooks


def test_repr_shows_what_differs_from_the_defaults(sink):
    assert repr(tb.Monitor(sink, loss_every=5)) == "Monitor(sink=MemorySink(), loss_every=5)"


def test_an_optimizer_that_the_engine_never_steps_is_mentioned(sink):
    trainer = create_supervised_trainer(model := mlp(), sgd(model), F.cross_entropy)
    tb.Monitor(sink, model, sgd(model), stats_every=1).attach(trainer)
    with pytest.warns(UserWarning, match="GradientStats has logged nothing"):
        trainer.run(batches())


def two_networks_by_hand():
    networks = [mlp(seed=seed) for seed in (0, 1)]
    optimizers = list(map(sgd, networks))

    def step(engine, batch):
        losses = [F.cross_entropy(network(batch[0]), batch[1]) for network in networks]
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return {"first_loss": losses[0].item(), "second_loss": losses[1].item()}

    return Engine(step), *zip(networks, optimizers, strict=True)


def norm_of(model):
    return torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", [None, "generator"])
def test_each_monitor_logs_its_own_network_and_nothing_is_logged_twice(name, order, sink):
    trainer, first, second = two_networks_by_hand()
    often = {"loss_every": 4, "histograms_every": 4}
    monitors = [
        tb.Monitor(sink, *first, name=name, stats_every=4, **often),
        tb.Monitor(sink, *second, name="critic", stats_every=2, **often),
    ]
    for monitor in monitors[::order]:
        monitor.attach(trainer)
    trainer.run(batches())

    norms = [sink.scalars[f"{n}/gradients/global_norm"] for n in (name or "model", "critic")]
    assert list(map(steps, norms)) == [[4], [2, 4]]
    assert [norm[-1][1] for norm in norms] == pytest.approx([norm_of(first[0]), norm_of(second[0])])
    logged = [(record.tag, record.step) for record in sink.records]
    assert len(logged) == len(set(logged))
    assert {"config", "train/epoch", "train/second_loss", "critic/weights/0.bias"} <= set(
        dict(logged)
    )


def test_monitors_with_their_own_sinks_and_losses_keep_apart():
    trainer, first, second = two_networks_by_hand()
    sinks = [tb.MemorySink(), tb.MemorySink()]
    tb.Monitor(sinks[0], *first, loss_every=4).attach(trainer)
    options = {"name": "critic", "output_transform": lambda output: output["second_loss"]}
    tb.Monitor(sinks[1], *second, loss_every=4, **options).attach(trainer)
    loss = trainer.run(batches()).output["second_loss"]

    prefixes = [{tag.partition("/")[0] for tag in sink.scalars} for sink in sinks]
    assert prefixes == [{"train", "throughput", name} for name in ("model", "critic")]
    assert sinks[1].scalars["train/critic_loss"] == [(4, loss)]


def test_a_second_network_without_a_name_is_refused_with_the_fix(sink):
    trainer, first, second = two_networks_by_hand()
    for network in (first, second):
        tb.Monitor(sink, *network).attach(trainer)
    with pytest.raises(ValueError, match="name='critic'"):
        trainer.run(batches())
