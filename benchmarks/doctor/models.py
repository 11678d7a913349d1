"""Data and small models for the doctor's benchmark. Faults find their places by name."""

import gzip
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Setting(NamedTuple):
    """One draw of every case. `variant` swaps in a GRU, pre-norm attention and residual blocks."""

    data: str  # "digits", or a folder with Fashion-MNIST's IDX files
    width: int
    depth: int
    batch: int
    seed: int
    variant: bool = False

    @property
    def side(self):
        return 8 if self.data == "digits" else 14


@cache
def load(data):
    """Training and validation pairs, with pixels from 0 to 1."""
    if data == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels = torch.tensor(digits.images).float()[:, None] / 16, digits.target
    else:
        raw = [
            np.frombuffer(gzip.decompress((Path(data) / name).read_bytes()), np.uint8, offset=skip)
            for name, skip in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
        ]
        images, labels = F.avg_pool2d(torch.tensor(raw[0]).view(-1, 1, 28, 28) / 255, 2), raw[1]
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    images, labels = images[order], torch.tensor(labels).long()[order]
    return (images[400:], labels[400:]), (images[:400], labels[:400])


class Apply(nn.Module):
    """A function as a layer, which a fault may replace in mid-run."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def classifier(layers, features):
    """Every model has a `layer0`, then a `middle` that does nothing yet, and a `head`."""
    tail = {"middle": Apply(), "head": nn.Linear(features, 10)}
    return nn.Sequential(OrderedDict(layers | tail))


def mlp(setting, activation=nn.ReLU, depth=None):
    layers, size = {"flat": nn.Flatten()}, setting.side**2
    for index in range(depth or setting.depth):
        layers |= {f"layer{index}": nn.Linear(size, setting.width), f"act{index}": activation()}
        size = setting.width
    return classifier(layers, size)


class FunctionalMlp(nn.Module):
    def __init__(self, setting):
        super().__init__()
        self.layer0 = nn.Linear(setting.side**2, setting.width)
        self.layer1 = nn.Linear(setting.width, setting.width)
        self.head = nn.Linear(setting.width, 10)

    def forward(self, x):
        x = F.dropout(F.relu(self.layer0(x.flatten(1))), 0.1, self.training)
        return self.head(F.relu(self.layer1(x)))


class Residual(nn.Module):
    """As in torchvision: one in-place ReLU, used twice."""

    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.norm1, self.norm2 = (nn.BatchNorm2d(channels) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(x + self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))


def convnet(setting, norm=False):
    layers, channels, side = {}, 1, setting.side
    for index, out in enumerate((setting.width // 4, setting.width // 3)):
        stride = 2 if side > 4 and (index or side > 8) else 1
        layers[f"layer{index}"] = nn.Conv2d(channels, out, 3, stride, padding=1)
        layers |= {f"norm{index}": nn.BatchNorm2d(out)} if norm else {}
        layers[f"act{index}"] = nn.ReLU(inplace=True)
        channels, side = out, -(-side // stride)
    layers |= {"block": Residual(channels)} if norm and setting.variant else {}
    return classifier(layers | {"flat": nn.Flatten()}, channels * side**2)


def recurrent(setting):
    kind = nn.GRU if setting.variant else nn.LSTM
    layers = {
        "rows": nn.Flatten(1, 2),
        "layer0": kind(setting.side, setting.width, batch_first=True),
        "last": Apply(lambda output: output[0][:, -1]),
    }
    return classifier(layers, setting.width)


def transformer(setting):
    size = setting.width // 8 * 4
    positions = 0.5 * torch.randn(setting.side // 2, size)
    block = nn.TransformerEncoderLayer(
        size, 2, 2 * size, dropout=0.0, batch_first=True, norm_first=setting.variant
    )
    layers = {
        "tokens": Apply(lambda x: x.reshape(len(x), setting.side // 2, -1)),
        "layer0": nn.Linear(2 * setting.side, size),
        "place": Apply(lambda x: x + positions),
        "encoder": block,
        "pool": Apply(lambda x: x.mean(1)),
    }
    return classifier(layers, size)


MODELS = {
    "mlp": mlp,
    "tanh_mlp": lambda setting: mlp(setting, nn.Tanh),
    "sigmoid_mlp": lambda setting: mlp(setting, nn.Sigmoid, 1),
    "gelu_mlp": lambda setting: mlp(setting, nn.GELU),
    "deep_sigmoid_mlp": lambda setting: mlp(setting, nn.Sigmoid, setting.depth + 5),
    "deep_mlp": lambda setting: mlp(setting, nn.ReLU, setting.depth + 5),
    "functional_mlp": FunctionalMlp,
    "convnet": convnet,
    "convnet_bn": lambda setting: convnet(setting, norm=True),
    "recurrent": recurrent,
    "transformer": transformer,
}


def gan(setting, latent=16, norm=True):
    pixels, width = setting.side**2, 2 * setting.width
    generator = nn.Sequential(
        *(Apply(), nn.Linear(latent, width), nn.BatchNorm1d(width) if norm else Apply(), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, pixels), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(nn.Linear(pixels, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)),
        nn.Linear(width, 1),
    )
    return generator, critic
