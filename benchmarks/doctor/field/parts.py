"""Data, models and wiring that the scripts with bugs share."""

from functools import cache
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from ignite.engine import Engine, create_supervised_evaluator
from ignite.metrics import Loss
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb

from .script import Script

EPOCHS = 6
CONTEXT = 12
ALPHABET = " abcdefghijklmnopqrstuvwxyz"

_digits = cache(load_digits)


def split(x, y, size):
    """`size` pairs for training and the rest for validation, the same ones each time."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    first, rest = order[:size], order[size:]
    return (x[first], y[first]), (x[rest], y[rest])


def digits(*shape):
    """Pixels from 0 to 1, flat unless a shape is given. An epoch is 40 batches of 32."""
    x = torch.tensor(_digits().data, dtype=torch.float32) / 16
    return split(x.view(-1, *shape or (64,)), torch.tensor(_digits().target), 1280)


def diabetes():
    """Ten features and a target, all standardized. An epoch is 10 batches of 32."""
    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    return split((x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std(), 320)


def text(shift=1):
    """Windows of letters from Python's help, and as targets the letters `shift` places later."""
    words = " ".join(topics[name] for name in sorted(topics)).lower().split()
    letters = " ".join(word for word in words if word.isascii() and word.isalpha())
    size = CONTEXT + 2
    rows = torch.tensor([ALPHABET.index(c) for c in letters[: 1800 * size]]).view(-1, size)
    return split(rows[:, :CONTEXT], rows[:, shift : shift + CONTEXT], 1280)


def loader(pair, batch_size=32, shuffle=True):
    return DataLoader(TensorDataset(*pair), batch_size, shuffle)


def mlp(inputs=64, outputs=10, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


class LanguageModel(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.letters = nn.Embedding(len(ALPHABET), 32)
        self.places = nn.Parameter(torch.randn(CONTEXT, 32))
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, len(ALPHABET))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        self.register_buffer("mask", mask if causal else None)

    def forward(self, x):
        return self.head(self.block(self.letters(x) + self.places, self.mask))


def token_loss(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def adam(model, lr=3e-3):
    return torch.optim.Adam(model.parameters(), lr)


def sgd(model, lr=0.05, momentum=0.9):
    return torch.optim.SGD(model.parameters(), lr, momentum)


@torch.no_grad()
def predict(model, x):
    return model.eval()(x)


def accuracy(model, x, y):
    return (predict(model, x).argmax(-1) == y).float().mean()


def explained(prediction, y):
    """The share of the targets' variance that the predictions account for."""
    return 1 - F.mse_loss(prediction.view_as(y), y) / y.var(0).mean()


def r2(model, x, y):
    return explained(predict(model, x), y)


def next_letter_accuracy(model, place):
    """At one place of each window. At the last, there is no later letter to look at."""
    _, (x, y) = text()
    return (predict(model, x)[:, place].argmax(-1) == y[:, place]).float().mean()


def by_hand(model, optimizer, loss_fn):
    """The usual step, written out."""

    def step(engine, batch):
        x, y = batch
        model.train()
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return Engine(step)


def script(
    trainer, model, optimizer, train, valid, loss_fn=F.cross_entropy, *, epochs=EPOCHS, score=None
):
    """A script that validates after each epoch.

    Args:
        trainer: An engine, or what makes one: `tb.create_trainer`, `create_supervised_trainer` or
            `by_hand`.
        train: A loader, or a pair of tensors to shuffle into batches of 32.
        valid: A pair of tensors.
        score: By default, the accuracy on `valid`.
    """
    has_events = trainer is tb.create_trainer
    create_evaluator = tb.create_evaluator if has_events else create_supervised_evaluator
    return Script(
        trainer if isinstance(trainer, Engine) else trainer(model, optimizer, loss_fn),
        train if isinstance(train, DataLoader) else loader(train),
        epochs,
        score or (lambda: accuracy(model, *valid)),
        model=None if has_events else model,
        optimizer=None if has_events else optimizer,
        evaluator=create_evaluator(model, {"loss": Loss(loss_fn)}),
        valid_data=loader(valid, 128, shuffle=False),
    )
