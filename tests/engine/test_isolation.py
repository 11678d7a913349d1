import random
import types
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.handlers import LinearCyclicalScheduler
from torch import nn

import ignite_tb_ext as tb
from tests.contracts.scenario import Scenario
from tests.support import (
    CountOperations,
    assert_identical,
    batches,
    gradients_of,
    joined,
    mlp,
    sgd,
    steps,
)

pytestmark = pytest.mark.filterwarnings("error:.*could not")


class Calls(tb.Observer):
    def __init__(self, sink, function):
        super().__init__(sink, every=1)
        self.function = function

    def observe(self, engine):
        self.function(engine)


def normalised():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), *mlp())


def trained(watch=None, event=None, wrap=lambda model: model):
    """Under accumulation, so that a stray gradient would reach the weights."""
    model = normalised()
    trainer = tb.create_trainer(wrapped := wrap(model), sgd(model), F.cross_entropy)
    tb.GradientAccumulation(2).attach(trainer)
    if watch is not None:
        Calls(tb.MemorySink(), lambda engine: watch(wrapped)).attach(trainer, event)
    trainer.run(batches())
    modes = [module.training for module in model.modules()]
    return model.state_dict(), modes, torch.get_rng_state(), random.random(), np.random.rand()


def same_as_unwatched(watch, **options):
    outcomes = []
    for function in (None, watch):
        random.seed(0)
        np.random.seed(0)
        outcomes.append(trained(function, **options))
    assert_identical(*outcomes)


def swap_in_an_average(model):
    """A careful observer, which puts all back by itself, and through `.data`."""
    tensors = [*model.parameters(), *model.buffers()]
    kept = [tensor.data.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.data.fill_(1)
    model[1].p, rate = 0.0, model[1].p
    model.eval()(torch.ones(2, 4))
    model[1].p = rate
    for tensor, value in zip(tensors, kept, strict=True):
        tensor.data.copy_(value)


def probe_sharpness(model):
    kept = [parameter.detach().clone() for parameter in model.parameters()]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1
        model(torch.randn(8, 4))
        for parameter, value in zip(model.parameters(), kept, strict=True):
            parameter.copy_(value)


def guarded_inside(model):
    with tb.preserve_state(model):
        model[1].p = 0.0
        model(torch.randn(8, 4))


WATCHES = {
    "draws": lambda model: (torch.rand(1), random.random(), np.random.rand()),
    "eval only": lambda model: model.eval(),
    "forward": lambda model: model(torch.randn(8, 4)),
    "forward by name": lambda model: model.forward(torch.randn(8, 4)),
    "eval, then train": lambda model: [model.train(m)(torch.randn(8, 4)) for m in (False, True)],
    "backward": lambda model: model(torch.randn(8, 4)).sum().backward(),
    "zero_grad": lambda model: (model.zero_grad(), model(torch.randn(8, 4)).sum().backward()),
    "a layer by name": lambda model: model[0].forward(torch.randn(8, 4)),
    "backward alone": lambda model: model[2].weight.square().sum().backward(),
    "frozen": lambda model: model.requires_grad_(False)(torch.randn(8, 4)),
    "sets a rate": lambda model: setattr(model[1], "p", 0.0),
    "loads weights": lambda model: model[2].load_state_dict(mlp(seed=5)[0].state_dict()),
    "writes through .data": lambda model: model[2].weight.data[0].zero_(),
    "initialises": lambda model: nn.init.normal_(model[2].bias),
    "clips gradients": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
    "careful": swap_in_an_average,
    "guarded": guarded_inside,
}


@pytest.mark.parametrize("event", [None, tb.StepEvents.LOSS_COMPLETED])
@pytest.mark.parametrize("name", WATCHES)
def test_a_users_observer_changes_nothing(name, event):
    same_as_unwatched(WATCHES[name], event=event)


@pytest.mark.parametrize("watch", [probe_sharpness, lambda model: model[0].running_mean.add_(1)])
def test_nor_does_one_that_writes_in_place_between_iterations(watch):
    same_as_unwatched(watch)


@pytest.mark.filterwarnings("error:.*global hooks")
def test_nor_does_one_that_runs_a_compiled_model():
    same_as_unwatched(WATCHES["forward"], wrap=lambda model: torch.compile(model, backend="eager"))


def test_nor_one_that_runs_a_module_which_only_the_step_function_knows(sink):
    teacher = nn.BatchNorm1d(4)
    engine = Engine(lambda engine, batch: teacher(batch[0]))
    Calls(sink, lambda engine: teacher(torch.randn(8, 4))).attach(engine)
    engine.run(batches())
    assert teacher.num_batches_tracked == 4


@pytest.mark.parametrize("affine", [True, False])
def test_an_observer_works_before_lazy_layers_have_run_but_may_not_run_them(affine, sink):
    model = nn.Sequential(nn.LazyBatchNorm1d(affine=affine), mlp())
    trainer, seen = tb.create_trainer(model, sgd(model), F.cross_entropy), []
    Calls(sink, seen.append).attach(trainer, Events.STARTED)
    Calls(sink, lambda engine: model(torch.randn(8, 4))).attach(trainer, Events.STARTED)
    with pytest.warns(UserWarning, match="lazy layers"):
        trainer.run(batches())
    assert (seen, model[0].num_batches_tracked) == ([trainer], 4)


@pytest.mark.parametrize("flat", [False, True])
def test_an_observer_that_clears_the_gradients_of_master_weights_changes_nothing(flat, sink):
    def weights(watch):
        trainer = tb.create_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
        tb.MixedPrecision(torch.bfloat16, master_weights=True, flat_master=flat).attach(trainer)
        Calls(sink, lambda _: watch(model, optimizer)).attach(trainer, event)
        return dict(trainer.run(batches()).step.parameters)

    def careless(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).sum().backward()

    event = tb.StepEvents.BACKWARD_COMPLETED
    assert_identical(weights(careless), weights(lambda *_: None))


def test_an_observer_draws_other_numbers_each_time_and_the_same_in_each_run(sink):
    def draws():
        torch.manual_seed(0)
        engine, seen = Engine(lambda engine, batch: None), []
        Calls(
            sink, lambda _: seen.append([random.random(), np.random.rand(), torch.rand(()).item()])
        ).attach(engine)
        engine.run(range(4))
        return seen

    assert len(set(np.ravel(draws()))) == 12
    assert draws() == draws()


def test_what_an_evaluators_handler_freezes_stays_frozen():
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    tb.Validate(evaluator := tb.create_evaluator(model), batches()).attach(trainer)
    evaluator.on(Events.COMPLETED)(lambda: model[0].requires_grad_(False))
    trainer.run(batches())
    assert not model[0].weight.requires_grad


@pytest.mark.filterwarnings("error")
def test_an_observer_may_have_only_callbacks_of_its_own(sink):
    class Listens(tb.Observer):
        def register(self, engine):
            self.listen(engine, Events.COMPLETED, lambda _: self.sink.scalar("end", 1, 2))

    Listens(sink).attach(engine := Engine(lambda engine, batch: None))
    engine.run(range(2))
    assert sink.scalars == {"end": [(2, 1)]}


@pytest.mark.parametrize("own_step", [False, True])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_observer_that_tries_an_update_leaves_the_optimizer_as_it_was(options, own_step, sink):
    def train(is_watched):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.1, **options)

        def descend(engine, batch):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()

        trainer = (
            Engine(descend) if own_step else tb.create_trainer(model, optimizer, F.cross_entropy)
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        tb.Schedule(scheduler).attach(trainer)
        for event in (Events.ITERATION_STARTED, Events.ITERATION_COMPLETED) * is_watched:
            Calls(sink, lambda engine: descend(engine, batches()[0])).attach(trainer, event)
        trainer.run(batches())
        return model.state_dict(), optimizer.state_dict(), scheduler.last_epoch

    assert_identical(train(True), train(False))


def test_one_that_calls_the_step_function_leaves_its_scheduler_and_its_scaler_too(sink):
    def train(is_watched):
        optimizer = sgd(model := mlp())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = torch.amp.GradScaler("cpu", 2.0, growth_interval=3)

        def step(engine, batch):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(batch[0]), batch[1])).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

        tb.Monitor(sink).attach(trainer := Engine(step))
        if is_watched:
            Calls(sink, lambda engine: step(engine, engine.state.batch)).attach(trainer)
        trainer.run(batches())
        return model, scheduler, scaler

    assert_identical(train(True), train(False))


def test_an_observers_own_module_may_learn(sink):
    probe, model = nn.BatchNorm1d(4), mlp()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    Calls(sink, lambda engine: probe(engine.state.batch[0])).attach(trainer)
    trainer.run(batches())
    assert probe.num_batches_tracked == 4


def test_an_observer_sees_the_gradients_before_and_after_it_runs_the_model(sink):
    def look(engine):
        seen.append(gradients_of(model.named_parameters()))
        torch.autograd.grad(model(torch.randn(8, 4)).sum(), list(model.parameters()))
        seen.append(gradients_of(model.named_parameters()))

    model, seen = normalised(), []
    Calls(sink, look).attach(trainer := tb.create_trainer(model, sgd(model), F.cross_entropy))
    trainer.run(batches((8,)))
    assert len(seen[0]) == 6
    assert_identical(seen, [gradients_of(model.named_parameters())] * 2)


def test_no_tensor_is_copied_for_an_observer_that_runs_no_module(sink):
    def copies(*handlers):
        model = normalised()
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        for handler in handlers:
            handler.attach(trainer)
        with CountOperations() as counter:
            trainer.run(batches())
        return [counter.operations[name] for name in ("clone", "copy_", "_to_copy")]

    assert copies(Calls(sink, lambda engine: None)) == copies()


@pytest.mark.parametrize("fails", ["callback", "when"])
def test_an_exception_in_any_callback_of_an_observers_is_one_warning(fails, sink):
    class Twice(tb.Observer):
        def register(self, engine):
            arguments = {"callback": bool, "when": bool, fails: lambda engine: 1 / 0}
            events = Events.ITERATION_STARTED | tb.StepEvents.UPDATE_STARTED
            self.listen(engine, events, **arguments)

        def observe(self, engine):
            self.sink.scalar("fine", 1, self.iteration(engine))

    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    Twice(sink, every=2).attach(trainer)
    with pytest.warns(UserWarning, match="Twice could not log.*ZeroDivisionError") as caught:
        trainer.run(batches())
    assert (len(caught), sink.dropped, steps(sink.scalars["fine"])) == (1, 8, [2, 4])


def test_a_gradient_observer_sees_the_big_batchs_gradient_under_clipping(sink):
    class Norm(tb.GradientObserver):
        def observe_gradients(self, step, iteration):
            gradients = [parameter.grad for parameter in step.parameters.values()]
            self.sink.scalar("norm", nn.utils.get_total_norm(gradients), iteration)

    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    for handler in (Norm(sink, every=1), tb.GradientAccumulation(2), tb.GradientClipping(0.1)):
        handler.attach(trainer)
    trainer.run(batches())

    optimizer, expected = sgd(twin := mlp()), []
    for x, y in map(joined, (batches()[:2], batches()[2:])):
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        expected.append(nn.utils.clip_grad_norm_(twin.parameters(), 0.1).item())
        optimizer.step()
    assert sink.scalars["norm"] == [
        (2, pytest.approx(expected[0])),
        (4, pytest.approx(expected[1])),
    ]


def test_preserve_state_in_a_plain_handler_leaves_the_run_bit_for_bit(tmp_path):
    expected = Scenario(tmp_path).run().outcome()
    run = Scenario(tmp_path)

    @run.trainer.on(Events.ITERATION_COMPLETED)
    def look(engine):
        with tb.preserve_state(engine):
            assert run.model.head.weight.grad is not None
            run.model(next(iter(run.loader))[0]).sum().backward()

    assert_identical(run.run().outcome(), expected)


def test_with_weights_it_undoes_training(tmp_path):
    expected = Scenario(tmp_path).run().outcome()
    run = Scenario(tmp_path)
    with tb.preserve_state(run.trainer, weights=True):
        run.loss_fn(run.model(run.images), torch.arange(4) % 3).backward()
        run.optimizer.step()
    assert_identical(run.run().outcome(), expected)


def test_hidden_state_in_a_dataclass_is_restored():
    @dataclass
    class Memory:
        sums: torch.Tensor

    model = mlp()
    model.memory = Memory(torch.zeros(2))
    with tb.preserve_state(model):
        model.memory.sums += 1
    assert model.memory.sums.tolist() == [0, 0]


class Counting:
    """A scheduler of another library's kind: no base class, but a `state_dict`."""

    def __init__(self, optimizer):
        self.last_epoch = 0

    def step(self):
        self.last_epoch += 1

    def state_dict(self):
        return vars(self)


class Experiment:
    def __init__(self, make_scheduler):
        self.model = mlp()
        self.stepper = tb.Stepper(self.model, optimizer := sgd(self.model))
        self.parts = types.SimpleNamespace(scheduler=make_scheduler(optimizer))

    def step(self, batch):
        with self.stepper.forward():
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.stepper.backward(loss)
        self.parts.scheduler.step()

    def method(self, engine, batch):
        self.step(batch)

    def closure(self):
        return lambda engine, batch: self.step(batch)


class ModuleExperiment(Experiment, nn.Module):
    def __init__(self, make_scheduler):
        nn.Module.__init__(self)
        super().__init__(make_scheduler)


def ignites_scheduler(optimizer):
    scheduler = LinearCyclicalScheduler(optimizer, "momentum", 0.1, 0.9, 10)
    return types.SimpleNamespace(step=lambda: scheduler(None), state_dict=scheduler.state_dict)


@pytest.mark.parametrize("kind", [Experiment, ModuleExperiment])
@pytest.mark.parametrize("step_of", [lambda e: e.method, lambda e: e.closure()])
@pytest.mark.parametrize(
    "make", [lambda o: torch.optim.lr_scheduler.StepLR(o, 3), Counting, ignites_scheduler]
)
def test_lr_find_restores_a_scheduler_that_the_step_reaches_through_self(make, step_of, kind):
    experiment = kind(make)
    experiment.stepper.attach(trainer := Engine(step_of(experiment)))
    before = dict(experiment.parts.scheduler.state_dict())
    assert len(tb.lr_find(trainer, batches(), steps=20, stop_on_divergence=False).lrs) == 20
    assert dict(experiment.parts.scheduler.state_dict()) == before


def on_the_engine(trainer, optimizer, scheduler):
    trainer.scheduler = scheduler
    return lambda engine: engine.scheduler.step()


def in_a_list_on_the_state(trainer, optimizer, scheduler):
    trainer.state.schedulers = [scheduler]
    return lambda engine: engine.state.schedulers[0].step()


def as_a_default(trainer, optimizer, scheduler):
    return lambda engine, *, held=scheduler: held.step()


def on_a_class(trainer, optimizer, scheduler):
    settings = type("Settings", (), {"scheduler": scheduler})
    return lambda engine: settings.scheduler.step()


def in_an_optimizers_hook(trainer, optimizer, scheduler):
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return bool


def in_a_controls_closure(trainer, optimizer, scheduler):
    class Steps(tb.Control):
        def register(self, engine):
            self.on_step(engine, tb.StepEvents.UPDATE_COMPLETED, lambda _: scheduler.step())

    Steps().attach(trainer)
    return bool


@pytest.mark.parametrize(
    "keep",
    [
        on_the_engine,
        in_a_list_on_the_state,
        as_a_default,
        on_a_class,
        in_an_optimizers_hook,
        in_a_controls_closure,
    ],
)
def test_lr_find_restores_a_scheduler_wherever_it_is_kept(keep):
    def step(engine, batch):
        with stepper.forward():
            loss = F.cross_entropy(stepper.model(batch[0]), batch[1])
        stepper.backward(loss)
        advance(engine)

    stepper = tb.Stepper(model := mlp(), optimizer := sgd(model))
    stepper.attach(trainer := Engine(step))
    advance = keep(trainer, optimizer, scheduler := Counting(optimizer))
    tb.lr_find(trainer, batches(), steps=5)
    assert scheduler.last_epoch == 0
    trainer.run(batches())
    assert scheduler.last_epoch == 4


def test_lr_find_restores_a_controls_arrays_through_its_state_dict():
    class Counts(tb.Control):
        counts = np.zeros(1)

        def register(self, engine):
            self.on_step(engine, tb.StepEvents.UPDATE_COMPLETED, lambda _: self.counts.fill(7))

        def state_dict(self):
            return {"counts": self.counts}

        def load_state_dict(self, state):
            self.counts = state["counts"]

    (counts := Counts()).attach(trainer := tb.create_trainer(m := mlp(), sgd(m), F.cross_entropy))
    tb.lr_find(trainer, batches(), steps=5)
    assert counts.counts == 0
