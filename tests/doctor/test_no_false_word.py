"""Correct programs that look like a mistake to a check that sees only a part of them."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext.doctor.series import LossCurve
from tests.doctor.support import (
    QUIET,
    Net,
    by_hand,
    codes,
    descend,
    learnable,
    network,
    trainer_for,
)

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


@pytest.mark.parametrize(("place", "expected"), [("gate", []), ("trunk", ["dead_units"])])
def test_dead_units_in_a_small_gate_are_no_finding(place, expected):
    def run(net, x):
        wide = net.first(x)
        return net.head(wide * net.gate(wide))

    first = nn.Sequential(nn.Linear(4, 64), nn.ReLU())
    gate = nn.Sequential(nn.Linear(64, 4), nn.ReLU(), nn.Linear(4, 64), nn.Sigmoid())
    dying = gate[0].bias if place == "gate" else first[0].bias
    dying.data[len(dying) // 4 :] = -100
    trainer = trainer_for(Net(run, first=first, gate=gate, head=nn.Linear(64, 3)), lr=0.3)
    assert codes(trainer, learnable(200), every=None) == expected


def test_a_jump_where_tasks_alternate_is_no_spike():
    data = [(x, (y + at // 150 % 2) % 3) for at, (x, y) in enumerate(learnable(600))]
    assert codes(trainer_for(network(), lr=0.5), data, every=None) == []


def test_a_column_that_the_step_leaves_out_is_not_among_the_inputs():
    def found(columns):
        model = nn.Linear(columns, 1)
        trainer = by_hand(model, lambda x, y, o: descend(F.mse_loss(model(x[:, :columns]), y), o))
        return codes(trainer, [(x, x[:, 3:].clone()) for x, _ in learnable(8)])

    assert (found(3), found(4)) == ([], ["target_in_inputs"])


def test_pairs_that_all_have_one_of_each_class_are_not_of_one_class():
    data = DataLoader(TensorDataset(torch.randn(128, 2, 4), torch.arange(2).repeat(128, 1)), 16)
    trainer = trainer_for(
        network(), loss_fn=lambda s, y: F.cross_entropy(s.flatten(0, 1), y.flatten())
    )
    assert codes(trainer, data) == []


@pytest.mark.parametrize(
    ("scored", "expected"), [(slice(1, None), []), (slice(-1), ["sees_future"])]
)
def test_an_autoencoder_may_read_all_of_its_input(scored, expected):
    layers = {
        "embed": nn.Embedding(20, 8),
        "rnn": nn.GRU(8, 10, batch_first=True, bidirectional=True),
    }
    model = Net(lambda net, x: net.rnn(net.embed(x))[0], **layers)
    trainer = trainer_for(model, loss_fn=lambda s, y: F.cross_entropy(s[:, scored].mT, y))
    assert codes(trainer, [(x, x[:, 1:]) for x in torch.randint(20, (6, 16, 10))]) == expected


def trained_by(loss_of, batches, epochs, outputs=4):
    """The codes for an MLP with 8 inputs, under Adam, at the doctor's own intervals."""
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, outputs))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    trainer = Engine(lambda _, batch: descend(loss_of(model, batch), optimizer))
    return codes(trainer, batches, epochs, every=None)


def test_a_policy_that_is_only_ever_punished_is_not_diverging():
    def reinforce(model, x):
        action = (policy := torch.distributions.Categorical(logits=model(x))).sample((4,))
        return -(policy.log_prob(action) * -(action != x[:, :4].argmax(1)).float()).mean()

    torch.manual_seed(0)
    assert trained_by(reinforce, list(torch.randn(150, 16, 8)), 1) == []


def test_one_hard_triplet_among_easy_ones_is_no_spike():
    def mined(model, batch):
        anchor, near, far = map(model, batch)
        losses = F.relu((anchor - near).norm(dim=1) - (anchor - far).norm(dim=1) + 1)
        return losses.sum() / (losses > 0).sum().clamp(min=1)

    torch.manual_seed(1)
    centres, own = 1.5 * torch.randn(10, 8), torch.randint(10, (400, 16))
    classes = torch.stack([own, own, (own + torch.randint_like(own, 1, 10)) % 10], 1)
    batches = centres[classes] + 0.4 * torch.randn(400, 3, 16, 8)
    assert trained_by(mined, [list(batch) for batch in batches], 1) == []


@pytest.mark.parametrize(("chance", "is_found"), [(7.0, False), (2.0, True)])
def test_targets_that_have_grown_are_no_divergence_though_no_step_was_watched(chance, is_found):
    curve = LossCurve()
    for iteration, loss in enumerate([0.8] * 25 + [0.4] * 375 + [1.2] * 100, 1):
        curve.add(iteration, loss, 96)
    signals = tb.Signals(500, {"loss": curve}, fits=[(400, (0.9, 96))])
    signals.chances = [(400, (0.4, chance))]
    assert bool(list(tb.DivergingRule().examine(signals))) == is_found


def test_two_schedulers_that_take_turns_are_not_forecast_alone():
    optimizer = torch.optim.AdamW((model := network()).parameters(), 0.02)
    first = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    later = torch.optim.swa_utils.SWALR(optimizer, 0.005, 2)
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    trainer.on(Events.EPOCH_COMPLETED)(lambda e: (first if e.state.epoch < 2 else later).step())
    assert codes(trainer, learnable(6), 5, every=None) == []


def test_a_deterministic_engine_trains_as_it_does_unwatched():
    def weights(*handlers):
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        trainer = create_supervised_trainer(model, optimizer, F.cross_entropy, deterministic=True)
        for handler in handlers:
            handler.attach(trainer)
        trainer.run(DataLoader(TensorDataset(*learnable(1, 64)[0]), 8, shuffle=True), max_epochs=4)
        return model.state_dict()

    torch.testing.assert_close(weights(tb.Doctor()), weights(), rtol=0, atol=0)
