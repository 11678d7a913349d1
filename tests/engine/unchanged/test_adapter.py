import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, create_supervised_trainer

from ignite_tb_ext import (
    GradientClipping,
    GradientStats,
    HyperparameterLogger,
    StepEvents,
    StepEventsAdapter,
)
from tests.support import (
    CountOperations,
    assert_identical,
    batches,
    gradients_of,
    mlp,
    plain_loop,
    sgd,
    steps,
)

BATCH = ["STEP_STARTED", "LOSS_COMPLETED", "BATCH_ACCUMULATED"]
UPDATE = [*BATCH, "BACKWARD_COMPLETED", "UPDATE_STARTED", "UPDATE_COMPLETED"]


def watch(trainer):
    """Returns the events as `(iteration, network, name)`, and each update's gradients."""
    events, gradients = [], []

    def note(engine, event):
        step = engine.state.step
        events.append((engine.state.iteration, step.name, event.name.removeprefix("TB_EXT_")))
        if event == StepEvents.BACKWARD_COMPLETED:
            gradients.append(gradients_of(step.parameters.items()))

    for event in StepEvents:
        trainer.add_event_handler(event, note, event)
    return events, gradients


def test_on_ignites_trainer_it_shows_the_plain_loops_gradients():
    ours, theirs = mlp(), mlp()
    trainer = create_supervised_trainer(ours, optimizer := sgd(ours), F.cross_entropy)
    StepEventsAdapter(ours, optimizer).attach(trainer)
    events, gradients = watch(trainer)
    trainer.run(batches((8, 8)))

    assert events == [(i, "model", name) for i in (1, 2) for name in UPDATE]
    assert_identical(
        gradients, plain_loop(theirs, sgd(theirs), F.cross_entropy, batches((8, 8)))[1]
    )
    assert_identical(ours, theirs)


def test_with_ignites_accumulation_statistics_wait_for_the_update(sink):
    model = mlp()
    trainer = create_supervised_trainer(
        model, optimizer := sgd(model), F.cross_entropy, gradient_accumulation_steps=3
    )
    StepEventsAdapter(model, optimizer).attach(trainer)
    GradientStats(sink, every=4).attach(trainer)
    trainer.run(batches([8] * 9))
    assert steps(sink.scalars["model/gradients/global_norm"]) == [6, 9]


def test_on_a_hand_written_gan_each_network_shows_its_own_gradients():
    generator, critic, truth = mlp(4, 4), mlp(4, 1), []
    optimizers = {generator: sgd(generator), critic: sgd(critic)}

    def update(network, loss):
        optimizers[network].zero_grad()
        loss.backward()
        truth.append(gradients_of(network.named_parameters()))
        optimizers[network].step()

    def step(engine, batch):
        fake = generator(torch.randn(8, 4))
        update(critic, critic(fake.detach()).mean() - critic(batch[0]).mean())
        update(generator, -critic(fake).mean())

    trainer = Engine(step)
    StepEventsAdapter(generator, optimizers[generator], "generator").attach(trainer)
    StepEventsAdapter(critic, optimizers[critic], "critic").attach(trainer)
    events, gradients = watch(trainer)
    trainer.run(batches((8,)))

    both = ("critic", "generator")
    assert events[:2] == [(1, network, "STEP_STARTED") for network in both]
    assert events[2:] == [(1, network, name) for network in both for name in UPDATE[1:]]
    assert_identical(gradients, truth)


def scaled_run(fused, device="cpu", *, unscales=False):
    """Four iterations with a GradScaler, of which the second overflows."""
    model = mlp().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=fused)
    scaler, truth = torch.amp.GradScaler(device, init_scale=1024), []

    def step(engine, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0].to(device)), batch[1].to(device))
        if engine.state.iteration == 2:
            loss = loss * torch.inf
        else:
            true = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            truth.append(dict(zip(dict(model.named_parameters()), true, strict=True)))
        scaler.scale(loss).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    return Engine(step), model, optimizer, scaler, truth


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_with_a_grad_scaler_gradients_are_unscaled_and_overflows_skipped(fused, unscales, device):
    trainer, model, optimizer, scaler, truth = scaled_run(fused, device, unscales=unscales)
    StepEventsAdapter(model, optimizer, scaler=scaler).attach(trainer)
    events, gradients = watch(trainer)
    trainer.run(batches())
    unwatched, expected, *_ = scaled_run(fused, device, unscales=unscales)
    unwatched.run(batches())

    names = [name for _, _, name in events]
    assert names == [*UPDATE, *BATCH, "UPDATE_SKIPPED", *UPDATE, *UPDATE]
    assert_identical(gradients, truth)
    assert_identical(model, expected)


def test_a_fused_optimizer_is_not_stalled_while_nothing_is_due(sink):
    counters = []
    for watched in (False, True):
        trainer, model, optimizer, scaler, _ = scaled_run(fused=True)
        if watched:
            StepEventsAdapter(model, optimizer, scaler=scaler).attach(trainer)
            GradientStats(sink, every=100).attach(trainer)
        with CountOperations() as counter:
            trainer.run(batches())
        counters.append(counter)
    assert counters[0].reads == counters[1].reads
    assert counters[0].operations["div_"] == counters[1].operations["div_"]


@pytest.mark.parametrize("fused", [False, True])
def test_the_scalers_scale_and_skips_are_logged(fused, sink):
    trainer, model, optimizer, scaler, _ = scaled_run(fused)
    StepEventsAdapter(model, optimizer, scaler=scaler).attach(trainer)
    HyperparameterLogger(sink, every=4).attach(trainer)
    trainer.run(batches())
    assert sink.scalars["model/hyperparameters/loss_scale"] == [(4, 512)]
    assert sink.scalars["model/hyperparameters/skipped_updates"] == [(4, 1)]


def test_clipping_through_the_adapter_acts_on_unscaled_gradients():
    trainer, model, optimizer, scaler, truth = scaled_run(fused=True)
    StepEventsAdapter(model, optimizer, scaler=scaler).attach(trainer)
    GradientClipping(max_value=0.01, only="model").attach(trainer)
    trainer.run(batches((8,)))
    clipped = {name: gradient.clamp(-0.01, 0.01) for name, gradient in truth[0].items()}
    assert_identical(gradients_of(model.named_parameters()), clipped)


def test_with_a_closure_it_waits_for_the_backward_pass():
    model, (x, y) = mlp(), batches()[0]
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    trainer = Engine(lambda engine, batch: optimizer.step(closure))
    StepEventsAdapter(model, optimizer).attach(trainer)
    events, gradients = watch(trainer)
    trainer.run([None])
    assert [name for _, _, name in events] == UPDATE
    assert_identical(gradients, plain_loop(m := mlp(), sgd(m), F.cross_entropy, [(x, y)])[1])


def test_a_list_of_optimizers_is_one_update():
    model = mlp()
    optimizers = [sgd(model[0]), sgd(model[2])]

    def step(engine, batch):
        model(batch[0]).sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    trainer = Engine(step)
    StepEventsAdapter(model, optimizers).attach(trainer)
    events, _ = watch(trainer)
    trainer.run(batches((8, 8)))
    assert [name for _, _, name in events] == UPDATE * 2


def test_nothing_fires_outside_the_run_and_detach_removes_the_hooks():
    trainer, model, optimizer, scaler, _ = scaled_run(fused=False)
    adapter = StepEventsAdapter(model, optimizer, scaler=scaler)
    adapter.attach(trainer)
    events, _ = watch(trainer)
    optimizer.step()
    adapter.detach(trainer)
    trainer.run(batches())
    assert events == []
    assert "step" not in vars(scaler)
    assert not optimizer._optimizer_step_pre_hooks


def test_an_optimizer_that_calls_its_parents_step_is_one_update():
    class Derived(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    sgd(model := mlp())  # torch hooks each class when its first instance is made
    trainer = create_supervised_trainer(
        model, optimizer := Derived(model.parameters()), F.cross_entropy
    )
    StepEventsAdapter(model, optimizer).attach(trainer)
    events, _ = watch(trainer)
    trainer.run(batches((8, 8)))
    assert [name for _, _, name in events] == UPDATE * 2
