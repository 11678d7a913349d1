"""Data, small networks and the three kinds of trainer that the healthy runs share."""

from functools import cache
from itertools import pairwise
from pydoc_data.topics import topics

import torch
from ignite.engine import Engine, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb

from .script import Script

ALPHABET = " abcdefghijklmnopqrstuvwxyz.,"


def split(*tensors, batch_size=32, shuffle=True):
    """Loaders for training, of the first four fifths, and for validation, of the rest."""
    cut = len(tensors[0]) * 4 // 5
    train = TensorDataset(*(t[:cut] for t in tensors))
    valid = TensorDataset(*(t[cut:] for t in tensors))
    return DataLoader(train, batch_size, shuffle=shuffle), DataLoader(valid, 4 * batch_size)


def digits(flat=False):
    """scikit-learn's 8×8 digits, shuffled, with pixels from 0 to 1."""
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(x))
    x, y = torch.tensor(x).float()[order] / 16, torch.tensor(y)[order]
    return (x if flat else x.view(-1, 1, 8, 8)), y


def jitter(images):
    """Each 8×8 image moved by up to a pixel, with its own contrast and noise."""
    n = len(images)
    theta = torch.eye(2, 3).repeat(n, 1, 1)
    theta[:, :, 2] = torch.empty(n, 2).uniform_(-0.25, 0.25)
    grid = F.affine_grid(theta, images.shape, align_corners=False)
    moved = F.grid_sample(images, grid, align_corners=False)
    return moved * torch.empty(n, 1, 1, 1).uniform_(0.7, 1.3) + 0.1 * torch.randn_like(moved)


@cache
def characters():
    """The text of Python's help topics, as indices into `ALPHABET`."""
    text = " ".join(topics[name] for name in sorted(topics)).lower()
    words = "".join(c if c in ALPHABET else " " for c in text).split()
    return torch.tensor([ALPHABET.index(c) for c in " ".join(words)])


def passages(count, length):
    """Pieces of that text, drawn at random, that do not overlap."""
    pieces = characters().unfold(0, length, length)
    return pieces[torch.randperm(len(pieces))[:count]]


def mlp(*sizes, dropout=0.0):
    layers = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def conv(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


def convnet(outputs):
    """For 8×8 images."""
    return nn.Sequential(conv(1, 8), conv(8, 16, 2), nn.Flatten(), nn.Linear(256, outputs))


def pretrain(model, loader, epochs):
    """Stands in for downloading a trained classifier."""
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(epochs):
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def predict(model, *inputs, **named):
    return model.eval()(*inputs, **named)


def hits(logits, labels):
    """The share of labels that are predicted, leaving out those of -100."""
    return (logits.argmax(-1) == labels)[labels != -100].float().mean()


def accuracy(model, loader):
    *inputs, labels = loader.dataset.tensors
    return hits(predict(model, *inputs), labels)


def r_squared(prediction, target):
    return 1 - F.mse_loss(prediction, target) / target.var(0).mean()


def neighbour_accuracy(encoder, train, valid):
    """How often the nearest training sample, by the encoder's features, has the right label."""
    (known, labels), (x, y) = train.dataset.tensors, valid.dataset.tensors
    similarity = F.normalize(predict(encoder, x)) @ F.normalize(predict(encoder, known)).T
    return (labels[similarity.argmax(1)] == y).float().mean()


def loss_evaluator(model, batch_loss):
    """A hand-written evaluator: the mean of `batch_loss(batch)`, by samples."""

    @torch.no_grad()
    def step(engine, batch):
        model.eval()
        return batch_loss(batch), batch[0]

    evaluator = Engine(step)
    Loss(lambda loss, _: loss).attach(evaluator, "loss")
    return evaluator


def with_tb(model, optimizer, loss_fn, loaders, epochs, score=None):
    """A script on `tb.create_trainer`. The score is by default the validation accuracy."""
    train, valid = loaders
    return Script(
        tb.create_trainer(model, optimizer, loss_fn),
        train,
        epochs,
        score or (lambda: accuracy(model, valid)),
        evaluator=tb.create_evaluator(model, {"loss": tb.WeightedMean(loss_fn)}),
        valid_data=valid,
    )


def with_ignite(model, optimizer, loss_fn, loaders, epochs, score=None):
    """The same on Ignite's own trainer and evaluator."""
    train, valid = loaders
    trainer = create_supervised_trainer(model, optimizer, loss_fn)
    evaluator = create_supervised_evaluator(model, {"loss": Loss(loss_fn)})
    score = score or (lambda: accuracy(model, valid))
    return Script(trainer, train, epochs, score, model, optimizer, evaluator, valid)


def by_hand(model, optimizer, batch_loss, loaders, epochs, score=None, valid_loss=None):
    """The same on hand-written steps, which compute `batch_loss(batch)`."""
    train, valid = loaders

    def step(engine, batch):
        model.train()
        return update(optimizer, batch_loss(batch))

    evaluator = loss_evaluator(model, valid_loss or batch_loss)
    score = score or (lambda: accuracy(model, valid))
    return Script(Engine(step), train, epochs, score, model, optimizer, evaluator, valid)
