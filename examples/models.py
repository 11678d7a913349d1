"""The examples' networks. `shape` is one image's (channels, side, side), as `Data.shape` is."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


def conv_classifier(shape, classes, width=32, features=128):
    """Two convolutions. `model[:-3]` ends in the hidden layer, and gives its `features`."""
    channels, side, _ = shape

    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())

    layers = OrderedDict(
        block1=block(channels, width),
        block2=block(width, 2 * width),
        flatten=nn.Flatten(),
        hidden=nn.Linear(2 * width * (side // 4) ** 2, features),
        activation=nn.ReLU(),
        dropout=nn.Dropout(0.25),
        head=nn.Linear(features, classes),
    )
    return nn.Sequential(layers).to(memory_format=torch.channels_last)  # pooling is faster so


class RowReader(nn.Module):
    """A recurrent classifier that reads an image row by row.

    Like a language model it carries state from batch to batch, until `reset()`: each image starts
    from the mean of the states that the batch before ended on.
    """

    def __init__(self, shape, classes, width=64):
        super().__init__()
        channels, side, _ = shape
        self.rnn = nn.GRU(channels * side, width, batch_first=True)
        self.head = nn.Linear(width, classes)
        self.reset()

    def reset(self):
        self.state = None

    def forward(self, images):
        rows = images.transpose(1, 2).flatten(2)
        start = None if self.state is None else self.state.repeat(1, len(rows), 1).to(rows.dtype)
        _, end = self.rnn(rows, start)
        self.state = end.detach().mean(1, keepdim=True)
        return self.head(end[0])


class Generator(nn.Module):
    """From noise to an image.

    Most of the noise only picks one of many learned starting points, and the last few numbers vary
    it. From noise alone, a generator has to draw all that lies between one digit and the next.
    """

    def __init__(self, shape, latent_dim, width=24, variations=4):
        super().__init__()
        channels, side, _ = shape
        self.starts = nn.Embedding(latent_dim - variations, 32)
        self.project = nn.Sequential(
            nn.Linear(32 + variations, 2 * width * (side // 4) ** 2, bias=False),
            nn.Unflatten(1, (2 * width, side // 4, side // 4)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
        )
        self.enlarge = nn.Sequential(
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, channels, 4, stride=2, padding=1),
            nn.Tanh(),
        )

    def forward(self, noise):
        count = self.starts.num_embeddings
        start, variation = self.starts(noise[:, :count].argmax(1)), 0.3 * noise[:, count:]
        return self.enlarge(self.project(torch.cat([start, variation], dim=1)))


class Critic(nn.Module):
    """From an image to one logit. Without spectral norm it wins, and whole classes go missing."""

    def __init__(self, shape, width=24):
        super().__init__()
        channels, side, _ = shape
        self.shrink = nn.Sequential(
            spectral_norm(nn.Conv2d(channels, width, 4, stride=2, padding=1)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Conv2d(width, 2 * width, 4, stride=2, padding=1)),
            nn.LeakyReLU(0.2),
        )
        self.score = nn.Sequential(
            spectral_norm(nn.Linear(2 * width * (side // 4) ** 2, 128)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Linear(128, 1)),
        )

    def forward(self, images):
        return 4 * self.score(self.shrink(images).flatten(1))  # spectral norm keeps the slope low


class UNet(nn.Module):
    """From an image to `outputs` channels of the same size, by default as many as came in."""

    def __init__(self, shape, outputs=None, width=16):
        super().__init__()
        channels = shape[0]
        self.first = nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.ReLU())
        self.coarse = nn.Sequential(
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(2 * width, 2 * width, 3, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),
            nn.ReLU(),
        )
        self.last = nn.Conv2d(2 * width, outputs or channels, 3, padding=1)

    def forward(self, images):
        fine = self.first(images)
        return self.last(torch.cat([fine, self.coarse(fine)], dim=1))
