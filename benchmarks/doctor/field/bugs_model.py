"""Mistakes in the model."""

import torch
import torch.nn.functional as F
from ignite.engine import create_supervised_trainer
from torch import nn

import ignite_tb_ext as tb

from .parts import (
    LanguageModel,
    adam,
    by_hand,
    cnn,
    digits,
    loader,
    mlp,
    next_letter_accuracy,
    script,
    text,
    token_loss,
)
from .script import Script, bug


def language_script(trainer, model, data, loss_fn=token_loss, last_trained=-1):
    def score():
        return next_letter_accuracy(model, last_trained)

    train, valid = loader(data[0], 16), data[1]
    return script(trainer, model, adam(model, 0.01), train, valid, loss_fn, epochs=3, score=score)


@bug("model", "https://github.com/timbmg/Sentence-VAE/issues/15")
def view_for_permute(buggy: bool) -> Script:
    """A two-way RNN's last states, (2, N, H), become (N, 2H) by `view`, which mixes samples."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(8, 24, batch_first=True, bidirectional=True)
            self.head = nn.Linear(48, 10)

        def forward(self, x):
            _, (last, _) = self.rnn(x)
            return self.head(last.view(-1, 48) if buggy else last.permute(1, 0, 2).flatten(1))

    model = Net()
    return script(tb.create_trainer, model, adam(model, 0.01), *digits(8, 8), epochs=5)


@bug("model", "https://github.com/pytorch/pytorch/issues/1538")
def lstm_without_batch_first(buggy: bool) -> Script:
    """An LSTM gets (N, T, C) without `batch_first`, and so runs along the samples of the batch."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(8, 32, batch_first=not buggy)
            self.head = nn.Linear(32, 10)

        def forward(self, x):
            return self.head(self.rnn(x)[0][:, -1])

    model = Net()
    return script(by_hand, model, adam(model, 0.01), *digits(8, 8))


@bug("model", "https://github.com/Exorust/TorchLeet/issues/5")
def transformer_without_batch_first(buggy: bool) -> Script:
    """A transformer gets (N, T, C) without `batch_first`, and so attends to other samples."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Linear(8, 32)
            self.places = nn.Parameter(torch.randn(8, 32) / 4)
            self.block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=not buggy)
            self.head = nn.Linear(32, 10)

        def forward(self, x):
            return self.head(self.block(self.rows(x) + self.places)[:, 0])

    model, (train, valid) = Net(), digits(8, 8)
    return script(create_supervised_trainer, model, adam(model), loader(train, 16), valid, epochs=3)


@bug("model", "https://github.com/pytorch/pytorch/issues/59925")
def layers_in_plain_list(buggy: bool) -> Script:
    """The hidden layers sit in a Python list, so the optimizer never hears of them."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            layers = [nn.Linear(64, 64) for _ in range(3)]
            self.layers = layers if buggy else nn.ModuleList(layers)
            self.head = nn.Linear(64, 10)

        def forward(self, x):
            for layer in self.layers:
                x = layer(x).relu()
            return self.head(x)

    model = Net()
    return script(tb.create_trainer, model, adam(model), *digits())


@bug("model", "https://github.com/pytorch/tutorials/issues/2478")
def future_not_masked(buggy: bool) -> Script:
    """A language model has no causal mask, so it can read the letter that it is to predict."""
    return language_script(tb.create_trainer, LanguageModel(causal=not buggy), text())


@bug("model", "https://github.com/macrocosm-os/pretraining/pull/64")
def labels_not_shifted(buggy: bool) -> Script:
    """A language model's labels are its inputs as they are, so it learns to repeat them."""
    return language_script(by_hand, LanguageModel(), text(shift=0 if buggy else 1))


@bug("model", "https://github.com/huggingface/transformers/pull/44642")
def labels_shifted_twice(buggy: bool) -> Script:
    """The data shift the labels and so does the loss: the target is the letter after the next."""

    def loss_fn(logits, labels):
        return token_loss(logits[:, :-1], labels[:, 1:])

    data = text(shift=1 if buggy else 0)
    return language_script(create_supervised_trainer, LanguageModel(), data, loss_fn, -2)


@bug("model", "https://github.com/workofart/ml-by-hand/pull/85")
def bf16_updates_round_away(buggy: bool) -> Script:
    """The weights themselves are bfloat16, and most updates are too small to change them."""
    dtype = torch.bfloat16 if buggy else torch.float32
    train, valid = (((4 * x - 1).to(dtype), y) for x, y in digits())
    model = mlp().to(dtype)

    def loss_fn(logits, y):
        return F.cross_entropy(logits.float(), y)

    return script(tb.create_trainer, model, adam(model, 1e-4), train, valid, loss_fn, epochs=10)


@bug("model", "https://github.com/rixwew/pytorch-fm/issues/21")
def dropout_ignores_mode(buggy: bool) -> Script:
    """`F.dropout` is not told the model's mode, so it goes on dropping in evaluation."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(64, 32), nn.Linear(32, 10)

        def forward(self, x):
            x = self.hidden(x).relu()
            return self.head(F.dropout(x, 0.5) if buggy else F.dropout(x, 0.5, self.training))

    model = Net()
    return script(create_supervised_trainer, model, adam(model), *digits())


@bug("model", "https://github.com/graykode/nlp-tutorial/issues/29")
def layer_made_in_forward(buggy: bool) -> Script:
    """A layer is created inside `forward`, so it has new random weights on every call."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.head = nn.Linear(64, 32), nn.Linear(32, 10)
            if not buggy:
                self.middle = nn.Linear(32, 32)

        def forward(self, x):
            middle = nn.Linear(32, 32) if buggy else self.middle
            return self.head(middle(self.first(x).relu()).relu())

    model = Net()
    return script(by_hand, model, adam(model), *digits())


@bug("model", "https://github.com/pytorch/tutorials/pull/1644")
def relu_on_logits(buggy: bool) -> Script:
    """A ReLU follows the last layer, so a class whose score turns negative gets no gradient."""
    model = cnn()
    if buggy:
        model.append(nn.ReLU())
    return script(tb.create_trainer, model, adam(model), *digits(1, 8, 8))
