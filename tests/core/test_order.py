import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Engine, Events

from ignite_tb_ext import (
    Control,
    GradientClipping,
    Handler,
    LossLogger,
    Monitor,
    Stage,
    StepEvents,
    WeightDecay,
    create_trainer,
)
from tests.support import batches, mlp, sgd, steps


class Note(Handler):
    def __init__(self, seen, event, stage):
        self.seen, self.event, self.stage = seen, event, stage

    def register(self, engine):
        self.listen(engine, self.event, lambda _: self.seen.append(self.stage.name), self.stage)


def test_stages_surround_the_users_handlers_whenever_those_were_added():
    engine, seen = Engine(lambda engine, batch: None), []
    event = Events.EPOCH_COMPLETED
    Note(seen, event(every=1), Stage.SAVE).attach(engine)
    engine.add_event_handler(event, seen.append, "first")
    Note(seen, event(once=1), Stage.WINDOW).attach(engine)
    engine.add_event_handler(event, seen.append, "second")
    engine.on(Events.STARTED)(lambda: engine.add_event_handler(event, seen.append, "third"))
    engine.run([0])
    assert seen == ["WINDOW", "first", "second", "third", "SAVE"]


def test_handlers_can_come_and_go_in_the_middle_of_a_run(sink):
    model = mlp()
    trainer, logger = create_trainer(model, sgd(model), F.cross_entropy), LossLogger(sink, every=1)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), logger.attach)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=4), logger.detach)
    trainer.run(batches())
    assert steps(sink.scalars["train/loss"]) == [2, 3]


def test_handlers_do_not_keep_an_engine_or_its_model_alive(sink):
    model = mlp()
    trainer = create_trainer(model, sgd(model), F.cross_entropy)
    Monitor(sink, loss_every=1, histograms_every=1, stats_every=1).attach(trainer)
    trainer.run(batches())
    references = weakref.ref(trainer), weakref.ref(model)
    del trainer, model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


class Noise(Control):
    """Large beside a clipped gradient."""

    def __init__(self, **place):
        self.place = place

    def register(self, engine):
        self.on_step(engine, StepEvents.UPDATE_STARTED, self.add_noise, **self.place)

    def add_noise(self, step):
        for parameter in step.parameters.values():
            parameter.grad += torch.randn_like(parameter.grad)


def final_norm(*handlers):
    model = mlp()
    trainer = create_trainer(model, sgd(model), F.cross_entropy)
    for handler in handlers:
        handler.attach(trainer)
    trainer.run(batches())
    return torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ["AddGradientNoise", "GradientNoise", "GradientClipping"])
def test_a_users_handler_runs_after_the_built_in_ones_whatever_its_name(name, order):
    noise = type(name, (Noise,), {})()
    assert final_norm(*[noise, GradientClipping(0.1)][::order]) > 5


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stage", [Stage.CONTROL, Stage.REPORT])
def test_before_puts_it_ahead_of_a_built_in_one_whatever_the_stage(stage, order):
    handlers = [Noise(before=GradientClipping, stage=stage), GradientClipping(0.1)]
    assert final_norm(*handlers[::order]) == pytest.approx(0.1)


def test_a_subclass_of_a_built_in_handler_keeps_its_place():
    assert final_norm(Noise(), type("Zebra", (GradientClipping,), {})(0.1)) > 5


class Named(Handler):
    def __init__(self, seen, label, **place):
        self.seen, self.label, self.place = seen, label, place

    def register(self, engine):
        event = Events.ITERATION_COMPLETED
        self.listen(engine, event, lambda _: self.seen.append(self.label), **self.place)


def order_of(handlers):
    engine = Engine(lambda engine, batch: None)
    for handler in handlers:
        handler.attach(engine)
    engine.run([0])
    return "".join(handlers[0].seen)


def test_users_handlers_go_by_the_order_of_attaching():
    seen = []
    kinds = {label: type(label, (Named,), {}) for label in "bca"}
    assert order_of([kind(seen, label) for label, kind in kinds.items()]) == "bca"


def test_only_the_handler_that_asks_is_moved():
    seen = []
    a, b, c, d = (Named(seen, label) for label in "abcd")
    a.place, d.place = {"after": c}, {"before": (b, c)}
    assert order_of([a, b, c, d]) == "dbca"


@given(st.permutations(range(6)), st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_any_constraints_that_can_be_met_are(attach_order, pairs):
    seen = []
    handlers = [Named(seen, str(index), before=[], after=[]) for index in range(6)]
    for one, other in pairs:  # all agree with the order of the indices
        if one != other:
            handlers[one].place["before" if one < other else "after"].append(handlers[other])
    found = order_of([handlers[index] for index in attach_order])
    assert sorted(found) == list("012345")
    for low, high in map(sorted, pairs):
        assert found.index(str(low)) <= found.index(str(high))


def test_constraints_that_contradict_the_built_in_order_are_refused():
    noise = Noise(before=GradientClipping, after=WeightDecay)
    with pytest.raises(ValueError, match="before= and after= of Noise"):
        final_norm(GradientClipping(0.1), WeightDecay(0.1), noise)


def test_a_monitor_stands_for_its_parts(sink):
    class Looks(Handler):
        def register(self, engine):
            event, look = Events.ITERATION_COMPLETED, lambda _: seen.append(set(sink.scalars))
            self.listen(engine, event, look, after=Monitor)

    seen = []
    final_norm(Looks(), Monitor(sink, loss_every=1))
    assert {"train/loss", "train/epoch"} <= seen[0]


def test_a_name_is_no_anchor():
    with pytest.raises(TypeError, match="before=GradientClipping"):
        final_norm(Noise(before="GradientClipping"))
