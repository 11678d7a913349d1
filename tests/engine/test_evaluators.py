"""Evaluators under mixed precision, and several of them."""

import io

import pytest
import torch
import torch.nn.functional as F
from ignite.metrics import Loss

import ignite_tb_ext as tb
from tests.support import batches, mlp, sgd, steps


def evaluator_for(model):
    return tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})


def test_mixed_precision_serves_a_trainer_and_its_evaluator(device):
    model, precision = mlp().to(device), tb.MixedPrecision(torch.bfloat16)
    data, evaluator = batches((8,), device=device), evaluator_for(model)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    for handler, engine in ((precision, evaluator), (precision, trainer)):
        handler.attach(engine)
    tb.Validate(evaluator, data).attach(trainer)
    trainer.run(data)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        halved = model(data[0][0])
    assert halved.dtype == torch.bfloat16
    torch.testing.assert_close(evaluator.state.output[0], halved.float(), rtol=0, atol=0)

    precision.detach(evaluator)
    assert torch.equal(evaluator.run(data).output[0], model(data[0][0]))
    with pytest.raises(ValueError, match="second MixedPrecision"):
        precision.attach(tb.create_trainer(model, sgd(model), F.cross_entropy))


def test_named_evaluators_have_their_own_tags_and_columns(sink):
    model, table = mlp(), tb.EpochTable(file=io.StringIO())
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluators = {name: evaluator_for(model) for name in ("shifted", None, "test")}
    tb.Monitor(sink, evaluator=evaluators[None]).attach(trainer)
    for seed, (name, evaluator) in enumerate(evaluators.items()):
        tb.Validate(evaluator, batches(seed=seed), name=name).attach(trainer)
    tb.PredictionTable(sink, tb.views.Tabular(), tb.views.Label(range(3))).attach(
        evaluators["test"]
    )
    tb.ClassificationInterpretation(range(3), sink=sink).attach(evaluators["shifted"])
    table.attach(trainer)
    trainer.run(batches())

    for name, evaluator in evaluators.items():
        loss = evaluator.state.metrics["loss"]
        assert sink.scalars[f"{name or 'valid'}/loss"] == [(4, loss)]
        assert table.history[0][f"{name or 'valid'}_loss"] == loss
    assert (
        steps(sink.tables["test/predictions"])
        == steps(sink.images["shifted/confusion_matrix"])
        == [4]
    )
    assert list(tb.Run(trainer).evaluators) == ["shifted", "valid", "test"]
    assert tb.Run(trainer).evaluator is evaluators[None]


@pytest.mark.parametrize(
    ("names", "shared"), [(("a", "a"), False), (("a", "b"), True), (("a", None), True)]
)
def test_a_name_belongs_to_one_evaluator(names, shared):
    trainer, first = (
        tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy),
        evaluator_for(model),
    )
    for name, evaluator in zip(
        names, (first, first if shared else evaluator_for(model)), strict=True
    ):
        tb.Validate(evaluator, batches(), name=name).attach(trainer)
    with pytest.raises(ValueError, match="an evaluator for each name"):
        trainer.run(batches())
