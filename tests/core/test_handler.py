import ast
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer

import ignite_tb_ext as tb
from tests.contracts.users_handlers import GradientNoise
from tests.support import batches, mlp, sgd

BASES = (tb.Handler, tb.Control, tb.Observer, tb.GradientObserver)


class Counts(tb.Handler):
    def __init__(self, event, **options):
        self.event, self.options, self.calls = event, options, 0

    def register(self, engine):
        self.listen(engine, self.event, self.count, **self.options)

    def count(self, engine):
        self.calls += 1


def trains_nothing():
    return Engine(lambda engine, batch: None)


def private_names(kind):
    nodes = list(ast.walk(ast.parse(inspect.getsource(kind))))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_no_built_in_handler_uses_a_private_name_of_its_base():
    exported = [getattr(tb, name) for name in tb.__all__]
    handlers = [kind for kind in exported if inspect.isclass(kind) and issubclass(kind, tb.Handler)]
    kinds = {kind for handler in handlers for kind in handler.__mro__[:-1]} - set(BASES)
    shared = {
        kind.__name__: private_names(kind) & private_names(base)
        for kind in kinds
        for base in BASES
        if issubclass(kind, base) and private_names(kind) & private_names(base)
    }
    assert len(kinds) > 30
    assert shared == {}


@pytest.mark.parametrize(
    ("event", "fix"),
    [
        (tb.StepEvents.UPDATE_STARTED, "StepEventsAdapter"),
        (tb.StepEvents.LOSS_COMPLETED(every=2), "StepEventsAdapter"),
        (tb.PhaseEvents.PHASE_STARTED, "Phases"),
    ],
)
def test_listening_to_an_event_that_nothing_fires_gives_one_warning(event, fix):
    Counts(event).attach(trainer := trains_nothing())
    with pytest.warns(
        UserWarning, match=f"Counts listens to [A-Z_]+, which nothing.*{fix}"
    ) as caught:
        [trainer.run(batches()) for _ in range(2)]
    assert len(caught) == 1


def test_a_plain_function_gets_that_warning_too():
    Counts(Events.STARTED).attach(trainer := trains_nothing())
    trainer.on(tb.StepEvents.STEP_STARTED)(lambda: None)
    with pytest.warns(UserWarning, match="listens to STEP_STARTED"):
        trainer.run(batches())


def test_there_is_no_warning_if_it_is_optional_or_a_later_handler_brings_the_events(sink):
    trainer = create_supervised_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
    counts = Counts(tb.StepEvents.UPDATE_STARTED)
    optional = Counts(tb.PhaseEvents.PHASE_STARTED, optional=True)
    for handler in (counts, optional, tb.Monitor(sink, model, optimizer)):
        handler.attach(trainer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trainer.run(batches())
    assert (counts.calls, optional.calls) == (4, 0)


def test_a_control_is_refused_by_an_engine_without_step_events():
    GradientNoise(1).attach(trainer := trains_nothing())
    with pytest.raises(RuntimeError, match=r"GradientNoise needs step events.*StepEventsAdapter"):
        trainer.run(batches())


def test_a_control_takes_part_in_lr_find_and_is_restored():
    def sweep(*handlers):
        trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
        for handler in handlers:
            handler.attach(trainer)
        return tb.lr_find(trainer, batches(), 0.1, 1, 5, False).raw_losses

    noise, counts = GradientNoise(10), Counts(tb.StepEvents.UPDATE_STARTED)
    assert sweep(noise)[1:] != sweep()[1:]
    assert sweep(counts) == sweep()
    assert (noise.updates, counts.calls) == (0, 0)


def test_only_keeps_other_networks_events_from_a_controls_listeners():
    class Names(tb.Control):
        def register(self, engine):
            events = tb.StepEvents.UPDATE_STARTED | tb.StepEvents.STEP_STARTED(every=2)
            self.listen(engine, events, lambda engine: seen.append(engine.state.step.name))

    seen, networks = [], [mlp(2, 4), mlp(4, 1)]
    trainer = tb.create_gan_trainer(*networks, *map(sgd, networks), latent_dim=2)
    Names(only="critic").attach(trainer)
    trainer.run([torch.randn(8, 4)] * 2)
    assert seen == ["critic"] * 3


def test_a_released_subclass_may_keep_its_own_attribute_names(sink):
    """The base classes have gained members, and must leave the likely names free."""

    class Old(tb.Observer):
        def register(self, engine):
            self.engine = self.run = self.stage = self.event = self.warnings = self.only = None
            self.fires, self.task = 0, tb.Task()

        def prepare(self, batch):
            raise AssertionError

        def observe(self, engine):
            self.sink.scalar("old", 1, self.iteration(engine))

    engine = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    Old(sink, every=2).attach(engine)
    engine.run(batches())
    assert tb.Task.of(engine).loss_fn is F.cross_entropy
    assert sink.scalars == {"old": [(2, 1), (4, 1)]}


def test_outside_a_notebook_no_handler_replaces_another(sink):
    trainer = Engine(lambda *_: 1.0)
    for _ in range(2):
        tb.LossLogger(sink, every=2).attach(trainer)
    trainer.run(range(2))
    assert sink.scalars["train/loss"] == [(2, 1.0)] * 2
