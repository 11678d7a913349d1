"""Correct programs that look like a mistake to a check that sees only a part of them."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.doctor.support import QUIET, Net, learnable

pytestmark = QUIET


def codes_of(model, loss_fn=F.cross_entropy):
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
    (doctor := tb.Doctor(every=2)).attach(trainer)
    trainer.run(learnable(4))
    return {finding.code for finding in doctor.findings + doctor.notes}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_layer_that_returns_a_tuple_is_an_activation(kind):
    def run(net, x):
        return net.head(net.rnn(net.first(x)[None])[0][0])

    model = Net(run, first=nn.Linear(4, 8), rnn=kind(8, 8), head=nn.Linear(8, 3))
    assert "no_activation" not in codes_of(model)


def test_layers_side_by_side_need_none_between_them():
    model = Net(lambda net, x: net.a(x) * net.b(x), a=nn.Linear(4, 3), b=nn.Linear(4, 3))
    assert "no_activation" not in codes_of(model)


@pytest.mark.parametrize(("rows", "is_found"), [(8, False), (16, True)])
def test_units_are_identical_only_if_all_are(rows, is_found):
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    nn.init.constant_(model[0].weight[:rows], 0.1)
    nn.init.zeros_(model[0].bias)
    nn.init.constant_(model[2].weight, 0.1)
    model[2].weight.data[0] = 0.2
    assert ("identical_units" in codes_of(model)) == is_found


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_partner_drawn_at_random_is_no_augmentation(noise):
    class Pairs(TensorDataset):
        def __getitem__(self, index):
            pictures, labels = self.tensors
            anchor = pictures[index] + noise * torch.rand(1, 4, 4)
            return pictures[torch.randint(len(self), ())], anchor, labels[index]

    train, valid = (
        DataLoader(Pairs(torch.rand(64, 1, 4, 4), torch.arange(64) % 3), 8) for _ in "ab"
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[1]), batch[2]).backward()
        optimizer.step()

    trainer, evaluator = Engine(step), Engine(lambda _, b: (model(b[1]).detach(), b[2]))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(valid))
    (doctor := tb.Doctor(evaluator=evaluator, every=2)).attach(trainer)
    trainer.run(train, max_epochs=4)
    assert ("validation_differs" in {finding.code for finding in doctor.findings}) == bool(noise)
