import gc
import warnings
import weakref
from contextlib import suppress

import pytest
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy

import ignite_tb_ext as tb
from tests.support import batches, mlp, sgd, steps

pytestmark = pytest.mark.filterwarnings("error")


def trainer_of(model):
    return tb.create_trainer(model, sgd(model), F.cross_entropy)


def logged_tags(engine, sink, epochs):
    engine.on(Events.ITERATION_COMPLETED)(lambda: engine.state.metrics.update(score=1))
    tb.MetricsLogger(sink).attach(engine)
    engine.run(batches(), max_epochs=epochs)
    return list(sink.scalars)


@pytest.mark.parametrize("epochs", [1, 2])
def test_ignites_engines_are_known_by_what_they_do_and_not_by_their_length(epochs):
    trainer = create_supervised_trainer(model := mlp(), sgd(model), F.cross_entropy)
    assert logged_tags(trainer, tb.MemorySink(), epochs) == ["train/score"]
    evaluator = create_supervised_evaluator(model)
    assert logged_tags(evaluator, tb.MemorySink(), epochs) == ["valid/score"]


def test_an_update_by_another_engine_does_not_make_this_one_a_trainer(sink):
    inner = create_supervised_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = Engine(lambda engine, batch: inner.run([batch]))
    assert logged_tags(evaluator, sink, 1) == ["valid/score"]


def test_an_evaluator_that_trains_a_probe_is_no_trainer_and_does_not_keep_one_alive(sink):
    evaluator = create_supervised_trainer(probe := mlp(), sgd(probe), F.cross_entropy)
    trainer, tags = trainer_of(mlp()), []
    trainer.on(Events.COMPLETED)(lambda: tags.extend(logged_tags(evaluator, sink, 1)))
    trainer.run(batches())
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert (tags, reference()) == (["valid/score"], None)


def test_an_evaluator_that_another_evaluator_runs_after_training_still_logs(sink):
    trainer = trainer_of(model := mlp())
    valid, test = (tb.create_evaluator(model, {"accuracy": Accuracy()}) for _ in range(2))
    tb.MetricsLogger(sink, trainer, tag="test").attach(test)
    valid.on(Events.COMPLETED)(lambda: test.run(batches()))
    for engine in (trainer, valid, test):
        engine.run(batches())
    assert steps(sink.scalars["test/accuracy"]) == [4, 4]


def test_a_trainer_that_does_not_know_its_evaluator_gets_a_warning_and_no_stale_step(sink):
    first, second = trainer_of(model := mlp()), trainer_of(model)
    evaluator = tb.create_evaluator(model, {"accuracy": Accuracy()})
    tb.Monitor(sink, evaluator=evaluator).attach(first)
    for trainer in (first, second):
        trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(batches()))
    first.run(batches())
    with pytest.warns(UserWarning, match=r"does not know this evaluator.*Monitor\(") as caught:
        second.run(batches(), max_epochs=2)
    evaluator.run(batches())
    assert (len(caught), steps(sink.scalars["valid/accuracy"])) == (1, [4, 4])


def test_a_role_that_has_to_be_assumed_is_said_once(sink):
    with pytest.warns(UserWarning, match=r"taken for a trainer.*MetricsLogger") as caught:
        assert logged_tags(Engine(lambda engine, batch: None), sink, 3) == ["train/score"]
    assert len(caught) == 1


@pytest.mark.parametrize("runs_it", ["Validate", "the user"])
@pytest.mark.parametrize("first_is_closed", [True, False])
@pytest.mark.parametrize("made_ahead", [True, False])
def test_a_reused_evaluator_follows_the_trainer_that_runs_it(made_ahead, first_is_closed, runs_it):
    model = mlp()
    evaluator = tb.create_evaluator(model, {"accuracy": Accuracy()})

    def stage():
        trainer, sink = trainer_of(model), tb.MemorySink()
        tb.Monitor(sink, evaluator=evaluator).attach(trainer)
        if runs_it == "Validate":
            tb.Validate(evaluator, batches()).attach(trainer)
        else:
            trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(batches()))
        return trainer, sink

    (first, first_sink), second = stage(), stage() if made_ahead else None
    first.run(batches(), max_epochs=2)
    if first_is_closed:
        first_sink.close()
    second, second_sink = second or stage()
    second.run(batches([8] * 3), max_epochs=2)
    evaluator.run(batches())

    assert steps(first_sink.scalars["valid/accuracy"]) == [4, 8]
    assert steps(second_sink.scalars["valid/accuracy"]) == [3, 6, 6]


def test_an_evaluators_own_handlers_serve_each_trainer_in_turn(sink):
    model = mlp()
    evaluator = tb.create_evaluator(model, {"accuracy": Accuracy()})
    tb.MetricsLogger(sink).attach(evaluator)
    tb.PredictionTable(sink, tb.views.Tabular(), tb.views.Label(list("abc"))).attach(evaluator)
    trainers = [trainer_of(model) for _ in range(2)]
    for trainer in trainers:
        tb.Validate(evaluator, batches()).attach(trainer)
    for trainer, length in zip([*trainers, trainers[0]], (4, 3, 2), strict=True):
        trainer.run(batches([8] * length))
    assert steps(sink.scalars["valid/accuracy"]) == [4, 3, 2]
    assert steps(sink.tables["valid/predictions"]) == [4, 3, 2]


def test_the_closed_sink_of_an_earlier_trainer_is_a_warning_and_no_error():
    model = mlp()
    evaluator, sinks = tb.create_evaluator(model, {"accuracy": Accuracy()}), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            tb.Validate(evaluator, batches()).attach(trainer := trainer_of(model))
            with tb.MemorySink() as sink:
                tb.MetricsLogger(sink).attach(evaluator)
                trainer.run(batches(), max_epochs=2)
            sinks.append(sink)
    assert ["is closed" in str(warning.message) for warning in caught] == [True]
    assert [steps(sink.scalars["valid/accuracy"]) for sink in sinks] == [[4, 8], [4, 8]]


def test_a_resume_does_not_rewind_the_sink_of_the_evaluators_other_trainer(tmp_path):
    class Rewinds(tb.MemorySink):
        def rewind(self, step):
            rewound.append(self)

    model, rewound, sinks = mlp(), [], [Rewinds(), Rewinds()]
    evaluator = tb.create_evaluator(model, {"accuracy": Accuracy()})
    for sink in sinks:
        tb.Monitor(sink, evaluator=evaluator).attach(trainer := trainer_of(model))
    tb.AutoResume(tmp_path).attach(trainer)
    trainer.run(batches())
    assert rewound == sinks[1:]


def test_evaluators_have_names_and_a_main_one(sink):
    trainer = trainer_of(model := mlp())
    test, valid, other = (tb.create_evaluator(model) for _ in range(3))
    run = tb.Run(trainer)
    assert (run.evaluators, run.evaluator) == ({}, None)
    tb.Monitor(sink, evaluator=test).attach(trainer)
    assert run.evaluator is test
    tb.Validate(valid, batches()).attach(trainer)
    assert (run.evaluators, run.evaluator) == ({"valid": valid, "valid2": test}, valid)
    tb.Validate(other, batches()).attach(trainer)
    assert run.evaluator is None
    tb.Doctor(evaluator=other).attach(trainer)
    assert run.evaluator is other


def test_a_metric_of_the_users_that_is_named_like_an_averages_is_not_taken_for_one():
    trainer = trainer_of(model := mlp())
    evaluator = tb.create_evaluator(model, {"swa_like": Accuracy()})
    tb.Validate(evaluator, batches(), every_epochs=2).attach(trainer)
    (table := tb.EpochTable()).attach(trainer)
    trainer.run(batches(), max_epochs=3)
    assert ["swa_like" in row for row in table.history] == [False, True, False]


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (lambda trainer: None, ["TRAINING_COMPLETED", "RETURNING"]),
        (lambda trainer: trainer.terminate(), ["TRAINING_COMPLETED", "RETURNING"]),
        (lambda trainer: trainer.terminate(True), ["TRAINING_COMPLETED", "RETURNING"]),
        (lambda trainer: trainer.interrupt(), ["RETURNING"]),
        (lambda trainer: 1 / 0, ["RETURNING"]),
    ],
)
def test_however_a_run_ends_each_event_fires_once_on_both_engines(stop, expected):
    trainer = trainer_of(model := mlp())
    tb.Validate(evaluator := tb.create_evaluator(model), batches()).attach(trainer, Events.STARTED)
    seen = {trainer: [], evaluator: []}

    @trainer.on(Events.ITERATION_COMPLETED(once=2))
    def listen_and_stop():
        for engine, names in seen.items():
            for name in ("TRAINING_COMPLETED", "RETURNING"):
                engine.add_event_handler(tb.RunEvents[name], names.append, name)
        stop(trainer)

    with suppress(ZeroDivisionError):
        trainer.run(batches())
    assert list(seen.values()) == [expected, expected]
