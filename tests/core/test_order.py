import gc
import weakref

import torch.nn.functional as F
from ignite.engine import Engine, Events

from ignite_tb_ext import Handler, LossLogger, Monitor, Stage, create_trainer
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
