"""Training after a sweep is, bit for bit, training without it."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import ModelCheckpoint
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext.analysis import lr_find
from tests.contracts.scenario import Scenario
from tests.contracts.table import HANDLERS
from tests.support import assert_identical, batches, joined, mlp


def everything(**precision):
    def attach(run):
        for handler in (
            tb.GradientAccumulation(4),
            tb.MixedPrecision(init_scale=2**17, growth_interval=2, **precision),
            tb.GradientClipping(0.5),
            tb.SkipNonFinite(),
            tb.WeightDecay(0.1),
            tb.Regularizer(lambda step: 0.1 * step.output.float().square().mean()),
            tb.FreezeLayers(),
            tb.ResetState(),
            tb.Mixup(),
        ):
            handler.attach(run.trainer)

    return attach


def own_stepper_with_a_scheduler(run):
    stepper = tb.Stepper(run.model, run.optimizer)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(run.optimizer, [2, 7])
    noise = torch.Generator().manual_seed(0)

    def step(engine, batch):
        with stepper.forward():
            loss = run.loss_fn(run.model(batch[0] + torch.rand((), generator=noise)), batch[1])
        loss = stepper.backward(loss)
        scheduler.step()
        return loss

    run.trainer = Engine(step)
    stepper.attach(run.trainer)


def adapter_that_accumulates_and_scales(run):
    """The adapter is not told of the scaler, and the gradients are zeroed in place."""
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    model, optimizer = run.model, run.optimizer

    def step(engine, batch):
        loss = run.loss_fn(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        if engine.state.iteration % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
        return {"loss": loss.item()}

    run.trainer = Engine(step)
    tb.StepEventsAdapter(model, optimizer).attach(run.trainer)


def deterministic_engine(run):
    run.trainer = create_supervised_trainer(
        run.model, run.optimizer, run.loss_fn, deterministic=True
    )
    tb.StepEventsAdapter(run.model, run.optimizer).attach(run.trainer)


SET_UPS = {
    "bare": lambda run: None,
    "autocast": everything(),
    "masters": everything(master_weights=True),
    "flat-masters": everything(master_weights=True, flat_master=True),
    "own-stepper": own_stepper_with_a_scheduler,
    "adapter": adapter_that_accumulates_and_scales,
    "deterministic": deterministic_engine,
}


def sweep(run):
    assert len(lr_find(run.trainer, run.loader, 1e-2, 10, 3, False).lrs) == 3


def interrupted_sweep(run):
    calls = iter(range(4))

    def interrupt(*_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with run.model.head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        lr_find(run.trainer, run.loader, 1e-2, 10, 50, False)


def train(folder, set_up, moment, action):
    """Two epochs with `action` at some moment: at iteration 9 a window of four is open."""
    run = Scenario(folder)
    set_up(run)
    trainer = run.trainer
    if moment == "inside":
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=9), lambda: action(run))
    elif moment == "before":
        action(run)
    else:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=9), getattr(trainer, moment))
        trainer.run(run.loader, max_epochs=2)
        action(run)
    trainer.run(run.loader, max_epochs=2)
    return run.outcome() | {"engine": trainer.state_dict(), "output": trainer.state.output}


@pytest.mark.parametrize("moment", ["before", "inside", "terminate", "interrupt"])
@pytest.mark.parametrize("name", SET_UPS)
@pytest.mark.matrix
def test_training_goes_on_as_without_the_sweep(name, moment, tmp_path):
    expected = train(tmp_path, SET_UPS[name], moment, lambda run: None)
    for action in (sweep, interrupted_sweep):
        assert_identical(train(tmp_path, SET_UPS[name], moment, action), expected)


@pytest.mark.parametrize("row", HANDLERS, ids=str)
@pytest.mark.matrix
def test_no_handler_notices_a_sweep(row, tmp_path):
    def outcome(folder, action):
        folder.mkdir()
        run = Scenario(folder)
        with tb.MemorySink() as sink:
            row.prepare(run)
            row.attach(run, sink)
            files = set(folder.rglob("*"))
            action(run)
            assert sink.records == []
            assert set(folder.rglob("*")) == files
            return run.run(epochs=1).outcome()

    assert_identical(outcome(tmp_path / "a", sweep), outcome(tmp_path / "b", lambda run: None))


def test_none_of_the_users_handlers_fire(tmp_path):
    run, fired = Scenario(tmp_path), []
    for event in {*Events, *tb.StepEvents} - {Events.EXCEPTION_RAISED}:
        run.trainer.add_event_handler(event, lambda *_, **__: fired.append(1))
    checkpoint = ModelCheckpoint(tmp_path, "model")
    run.trainer.add_event_handler(Events.COMPLETED, checkpoint, {"model": run.model})
    state, before = run.trainer.state, copy.deepcopy(vars(run.trainer.state))
    sweep(run)

    assert fired == list(tmp_path.iterdir()) == []
    assert run.trainer.state is state
    assert vars(state) == before


def test_modes_gradients_and_the_identity_of_tensors_come_back(tmp_path):
    run = Scenario(tmp_path).run()
    run.model.body.norm.eval()

    def snapshot():
        state = [value for each in run.optimizer.state.values() for value in each.values()]
        gradients = [each.grad for each in run.model.parameters() if each.grad is not None]
        tensors = [*run.model.parameters(), *run.model.buffers(), *state, *gradients]
        modes = [module.training for module in run.model.modules()]
        return modes, [(each.data_ptr(), each.clone()) for each in tensors]

    before = snapshot()
    sweep(run)
    assert_identical(snapshot(), before)


def test_a_gan_goes_on_as_without_the_sweep():
    def outcome(only):
        torch.manual_seed(0)
        networks = [nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)]
        optimizers = [Adam(network.parameters(), 0.01) for network in networks]
        trainer = tb.create_gan_trainer(*networks, *optimizers, latent_dim=2, critic_steps=2)
        tb.GradientAccumulation(2).attach(trainer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), trainer.terminate)
        trainer.run(batches(), max_epochs=2)
        if only:
            lr_find(trainer, batches(), 1e-2, 1, 3, only=only)
        outputs = []
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda e: outputs.append(e.state.output)
        )
        trainer.run(batches(), max_epochs=2)
        return networks + optimizers + outputs

    for only in ("critic", "generator"):
        assert_identical(outcome(only), outcome(None))


def test_sparse_momentum_comes_back():
    model = nn.Embedding(5, 3, sparse=True)
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    trainer = tb.create_trainer(model, optimizer, nn.CrossEntropyLoss())
    trainer.run([(torch.tensor([0, 1]), torch.tensor([0, 1]))])
    before = optimizer.state[model.weight]["momentum_buffer"].to_dense()
    lr_find(trainer, [(torch.tensor([1, 4]), torch.tensor([0, 1]))], steps=3)
    assert_identical(optimizer.state[model.weight]["momentum_buffer"].to_dense(), before)


def test_extra_objects_go_through_their_state_dict():
    class Counter:
        count = 0

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def counting_loss(prediction, target):
        counter.count += 1
        return nn.functional.cross_entropy(prediction, target)

    model, counter = mlp(), Counter()
    trainer = tb.create_trainer(model, SGD(model.parameters()), counting_loss)
    lr_find(trainer, batches(), steps=3, extra={"counter": counter})
    assert counter.count == 0


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_loader_with_its_own_generator_or_lasting_workers_keeps_its_order(workers):
    def order(context):
        generator = torch.Generator().manual_seed(0)
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        dataset = TensorDataset(*joined(batches()))
        loader = DataLoader(dataset, 8, shuffle=True, generator=generator, **options)
        context(loader)
        return list(loader)

    model = mlp()
    trainer = tb.create_trainer(model, SGD(model.parameters()), nn.CrossEntropyLoss())
    assert_identical(order(lambda loader: lr_find(trainer, loader, steps=6)), order(nullcontext))


@pytest.mark.parametrize("order", [1, -1])
def test_a_monitors_adapter_serves_the_sweep_wherever_phases_stand(order, tmp_path):
    run = Scenario(tmp_path)
    trainer = create_supervised_trainer(run.model, run.optimizer, run.loss_fn)
    monitor = tb.Monitor(tb.MemorySink(), run.model, run.optimizer)
    for handler in [monitor, tb.Phases([tb.Phase(3, run.loader)])][::order]:
        handler.attach(trainer)
    assert len(tb.lr_find(trainer, run.loader, end_lr=0.01, steps=20).lrs) == 20


def test_a_buffer_that_the_step_reads_back_is_not_silenced():
    model, buffer = torch.nn.Linear(4, 3), io.BytesIO()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        buffer.seek(0)
        buffer.write(batch[0].numpy().tobytes())
        x = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.float32).view(-1, 4)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    assert len(lr_find(Engine(step), [(torch.randn(8, 4), 0)], steps=3, end_lr=0.1).losses) == 3
