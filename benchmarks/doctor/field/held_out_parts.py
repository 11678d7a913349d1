"""Data, networks and loops that the held-out cases share."""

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

LETTERS = " abcdefghijklmnopqrstuvwxyz.,"


def split(*tensors, share=0.8):
    """The rows in a random order, as a training part and a validation part."""
    order = torch.randperm(len(tensors[0]))
    cut = int(share * len(order))
    return tuple(t[order[:cut]] for t in tensors), tuple(t[order[cut:]] for t in tensors)


def digits(size=8):
    """Training and validation digits, as one-channel images between 0 and 1."""
    bunch = load_digits()
    images = torch.tensor(bunch.images, dtype=torch.float32)[:, None] / 16
    if size != 8:
        images = F.interpolate(images, size, mode="bilinear")
    return split(images, torch.tensor(bunch.target))


def text(length, rows):
    """Training and validation passages of Python's manual, as indices into `LETTERS`."""
    manual = " ".join(" ".join(sorted(set(topics.values()))).lower().split())
    ids = [LETTERS.index(letter) for letter in manual if letter in LETTERS]
    ids = torch.tensor(ids[: length * rows]).view(rows, length)
    cut = int(0.9 * rows)
    return ids[:cut], ids[cut:]


def discs(rows, size=16):
    """Noisy images of one disc each, and their masks."""
    centre = 3 + (size - 6) * torch.rand(2, rows, 1, 1, 1)
    radius = 2 + 2 * torch.rand(rows, 1, 1, 1)
    axis = torch.arange(size)
    masks = ((axis[:, None] - centre[0]) ** 2 + (axis - centre[1]) ** 2 < radius**2).float()
    return masks + 0.5 * torch.randn_like(masks), masks


def loader(tensors, batch_size=32, shuffle=True):
    return DataLoader(TensorDataset(*tensors), batch_size, shuffle=shuffle)


def valid_loader(tensors):
    return loader(tensors, 128, shuffle=False)


def dict_loader(batch_size, shuffle=True, **columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return DataLoader(rows, batch_size, shuffle=shuffle)


def mlp(*widths, activation=nn.ReLU):
    layers = [nn.Flatten(), nn.Linear(*widths[:2])]
    for index in range(1, len(widths) - 1):
        layers += [activation(), nn.Linear(widths[index], widths[index + 1])]
    return nn.Sequential(*layers)


def conv_block(before, after):
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU())


def convnet(dropout=0.1):
    """A classifier of 8 × 8 digits."""
    return nn.Sequential(
        conv_block(1, 8),
        conv_block(8, 16),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(256, 10),
    )


class UNet(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.down = conv_block(1, width)
        self.middle = conv_block(width, 2 * width)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.head = nn.Sequential(conv_block(2 * width, width), nn.Conv2d(width, 1, 1))

    def forward(self, images):
        fine = self.down(images)
        coarse = self.middle(F.max_pool2d(fine, 2))
        return self.head(torch.cat([fine, self.up(coarse)], 1))


@torch.no_grad()
def infer(model, *inputs, **named):
    return model.eval()(*inputs, **named)


def hits(scores, labels):
    """The accuracy, over the labels that are not padding."""
    return (scores.argmax(-1) == labels)[labels >= 0].float().mean()


def accuracy(model, x, y):
    return hits(infer(model, x), y)


def r_squared(predicted, true):
    return 1 - F.mse_loss(predicted, true) / true.var()


def overlap(model, images, masks):
    """The intersection over union of the predicted masks and the true ones."""
    found, true = infer(model, images) > 0, masks > 0
    return (found & true).sum() / (found | true).sum()


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def supervised(kind, model, optimizer, loss_fn, data, valid, epochs, score=None):
    """A script with the trainer of this "library", "ignite"'s, or a step written by "hand".

    `kind` may also be a step function. `valid` is `(x, y)`; the default score is its accuracy.
    """

    def step(engine, batch):
        model.train()
        return update(optimizer, loss_fn(model(batch[0]), batch[1]))

    if kind == "library":
        trainer, adapted = tb.create_trainer(model, optimizer, loss_fn), (None, None)
        evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(loss_fn)})
    else:
        adapted = model, optimizer
        evaluator = create_supervised_evaluator(model, {"loss": Loss(loss_fn)})
        if kind == "ignite":
            trainer = create_supervised_trainer(model, optimizer, loss_fn)
        else:
            trainer = Engine(step if kind == "hand" else kind)
    score = score or (lambda: accuracy(model, *valid))
    return Script(trainer, data, epochs, score, *adapted, evaluator, valid_loader(valid))


def with_own_loss(model, optimizer, data, valid_data, epochs, score):
    """A script for a model that is given a dict and returns its loss."""
    trainer = tb.create_trainer(model, optimizer)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean()})
    return Script(trainer, data, epochs, score, evaluator=evaluator, valid_data=valid_data)


def by_hand(model, optimizer, batch_loss, data, valid_data, epochs, score, after_update=None):
    """A script whose two engines are written around `batch_loss(*batch)`."""

    def train_step(engine, batch):
        model.train()
        loss = update(optimizer, batch_loss(*batch))
        if after_update:
            after_update()
        return loss

    @torch.no_grad()
    def valid_step(engine, batch):
        model.eval()
        return batch_loss(*batch) * len(batch[0]), len(batch[0])

    evaluator = Engine(valid_step)
    tb.WeightedMean().attach(evaluator, "loss")
    return Script(Engine(train_step), data, epochs, score, model, optimizer, evaluator, valid_data)
