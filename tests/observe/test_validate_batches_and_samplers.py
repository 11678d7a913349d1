import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, joined, mlp, plain_loop, steps, values

VALID = batches((8, 5, 2), seed=2)


def engines(make_trainer=tb.create_trainer, **metrics):
    model = mlp()
    trainer = make_trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), F.cross_entropy)
    return model, trainer, tb.create_evaluator(model, {"loss": Loss(F.cross_entropy), **metrics})


def test_one_batch_after_each_iteration_cycles_through_the_data(sink):
    expected, losses = mlp(), []
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for index, batch in enumerate(batches() * 2):
        plain_loop(expected, optimizer, F.cross_entropy, [batch])
        x, y = VALID[index % 3]
        losses.append(F.cross_entropy(expected(x), y).item())
    _, trainer, evaluator = engines()
    validate = tb.Validate(evaluator, VALID, each_iteration=True)
    validate.attach(trainer)
    tb.MetricsLogger(sink).attach(evaluator)
    trainer.run(batches(), max_epochs=2)

    assert validate.batch_metrics == {"loss": pytest.approx(losses[-1])}
    assert steps(sink.scalars["valid/batch_loss"]) == list(range(1, 9))
    assert values(sink.scalars["valid/batch_loss"]) == pytest.approx(losses)
    assert steps(sink.scalars["valid/loss"]) == [4, 8]


def test_batches_fire_no_handler_and_leave_the_whole_evaluation_standing():
    accuracy, fired = Accuracy(), []
    _, trainer, evaluator = engines(accuracy=accuracy)
    evaluator.on(Events.COMPLETED)(lambda engine: fired.append(dict(engine.state.metrics)))
    tb.Validate(evaluator, VALID, each_iteration=True).attach(trainer)
    trainer.on(Events.ITERATION_COMPLETED(once=7))(lambda: trainer.terminate())
    trainer.run(batches(), max_epochs=2)
    assert fired == [evaluator.state.metrics]
    assert (evaluator.state.iteration, accuracy.compute()) == (3, fired[0]["accuracy"])


def test_shuffled_batches_go_on_alike_from_a_saved_state():
    def seen(state=None):
        _, trainer, evaluator = engines(first=tb.WeightedMean(lambda _, y: (y[0], 1)))
        loader = DataLoader(TensorDataset(*joined(VALID)), batch_size=2, shuffle=True)
        validate, found = tb.Validate(evaluator, loader, each_iteration=True), []
        validate.attach(trainer)
        trainer.on(Events.ITERATION_COMPLETED)(
            lambda: found.append((validate.batch_metrics["first"], validate.state_dict()))
        )
        if state is not None:
            trainer.on(Events.STARTED)(lambda: validate.load_state_dict(state))
        trainer.run(batches(), max_epochs=6)
        return found

    whole = seen()
    for done in (3, 8, 11):
        assert seen(whole[done - 1][1])[:-done] == whole[done:]


def test_a_metric_that_fails_on_one_batch_gives_one_warning():
    _, trainer, evaluator = engines(big=tb.WeightedMean(lambda _, y: (1, int(len(y) > 2))))
    tb.Validate(evaluator, VALID, each_iteration=True).attach(trainer)
    with pytest.warns(UserWarning, match="no batch metrics") as caught:
        assert trainer.run(batches(), max_epochs=2).iteration == 8
    assert len(caught) == 1


def sampled(batched=False):
    dataset = TensorDataset(*joined(batches()))
    sampler = DistributedSampler(dataset, num_replicas=2, rank=0)
    if batched:
        return sampler, DataLoader(dataset, batch_sampler=BatchSampler(sampler, 4, False))
    return sampler, DataLoader(dataset, batch_size=4, sampler=sampler)


@pytest.mark.parametrize("batched", [False, True])
def test_a_validation_sampler_is_told_the_epoch(batched):
    (sampler, loader), told = sampled(batched), []
    _, trainer, evaluator = engines()
    evaluator.on(Events.STARTED)(lambda: told.append(sampler.epoch))
    tb.Validate(evaluator, loader).attach(trainer)
    trainer.run(batches(), max_epochs=3)
    assert told == [0, 1, 2]


def test_the_trainer_tells_its_sampler_the_epoch():
    (sampler, loader), expected = sampled(), mlp()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        plain_loop(expected, optimizer, F.cross_entropy, loader)
    model, trainer, _ = engines()
    trainer.run(sampled()[1], max_epochs=3)
    assert_identical(model, expected)


def test_validating_on_the_training_data_leaves_its_sampler_alone():
    sampler, loader = sampled()
    _, trainer, evaluator = engines(create_supervised_trainer)
    tb.Validate(evaluator, loader, each_iteration=True).attach(trainer)
    trainer.run(loader, max_epochs=3)
    assert sampler.epoch == 0


@pytest.mark.parametrize(("iterations", "evaluated_at"), [(7, [4, 7]), (8, [4, 8])])
def test_max_iters_ends_with_an_evaluation_of_the_final_weights(iterations, evaluated_at, sink):
    model, trainer, evaluator = engines()
    tb.Validate(evaluator, VALID).attach(trainer)
    tb.MetricsLogger(sink).attach(evaluator)
    trainer.run(batches(), max_iters=iterations)
    x, y = joined(VALID)
    assert steps(sink.scalars["valid/loss"]) == evaluated_at
    assert evaluator.state.metrics["loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
