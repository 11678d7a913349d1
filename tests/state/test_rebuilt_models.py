"""An observer that rebuilds the model leaves training as a plain loop has it."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn
from torch.nn.utils import parametrizations, prune

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, sgd


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(3 * torch.randn(8, 4))
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 3))
        prune.l1_unstructured(self.body[3], "weight", 0.3)

    def forward(self, x):
        return self.body(x + self.table.sum(0))


def doubled(model):
    return {name: 2 * value for name, value in model.state_dict().items()}


CHANGES = {
    "write, then convert": lambda m: (m.table.mul_(2), m.double(), m.table.mul_(2)),
    "convert, then write": lambda m: (m.double(), m.table.mul_(2)),
    "new parameter": lambda m: setattr(m, "table", nn.Parameter(2 * m.table)),
    "assigned state": lambda m: m.load_state_dict(doubled(m), assign=True),
    "other layer": lambda m: m.body.__setitem__(2, nn.Tanh()),
    "added layer": lambda m: m.body.append(nn.Tanh()),
    "pruned": lambda m: prune.l1_unstructured(m.body[0], "weight", 0.5),
    "pruning made final": lambda m: prune.remove(m.body[3], "weight"),
    "parametrized": lambda m: parametrizations.weight_norm(m.body[0]),
    "renormalised": lambda m: F.embedding(torch.arange(8), m.table, max_norm=1.0),
    "renormalised bag": lambda m: F.embedding_bag(torch.arange(8)[None], m.table, max_norm=1.0),
}


def trained(change):
    class Meddler(tb.Observer):
        def observe(self, engine):
            with torch.no_grad():
                change(model)

    torch.manual_seed(0)
    trainer = tb.create_trainer(model := Net(), sgd(model), F.cross_entropy)
    tb.GradientAccumulation(2).attach(trainer)  # so that some gradients are in use
    if change is not None:
        Meddler(tb.MemorySink(), every=1).attach(trainer)
    trainer.run(batches(), max_epochs=2)
    return dict(model.state_dict()), repr(model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CHANGES)
def test_the_change_is_undone(name):
    assert_identical(trained(CHANGES[name]), trained(None))


def test_a_hook_that_an_observer_registers_stays():
    calls = []
    trained(lambda model: calls or model.register_forward_hook(lambda *_: calls.append(1)))
    assert len(calls) == 2 * len(batches()) - 1


def test_pruning_by_a_handler_of_the_evaluation_stays():
    trainer = tb.create_trainer(model := Net(), sgd(model), F.cross_entropy)
    evaluator, layer = tb.create_evaluator(model), model.body[0]
    tb.Validate(evaluator, batches(), every_epochs=2).attach(trainer)
    evaluator.on(Events.COMPLETED)(lambda: prune.l1_unstructured(layer, "weight", 0.5))
    trainer.run(batches(), max_epochs=3)
    assert (layer.weight == 0).sum() == 8
    assert layer.training
