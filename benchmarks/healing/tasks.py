"""Two small training jobs, and what bad data looks like in each."""

from pydoc_data.topics import topics

import torch
from torch import nn

from benchmarks.doctor.models import load

STEPS = 600


class Transformer(nn.Module):
    def __init__(self, width=48, length=32):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True)
        self.body, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, 128)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        hidden = self.body(self.tokens(x) + self.places.weight, mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


class Text:
    """The next character of Python's language reference, which comes with Python."""

    rate, batch_size = 5e-3, 12

    def __init__(self, _):
        text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
        characters = torch.tensor(list(text.encode("ascii", "ignore")))
        rows = characters.unfold(0, 33, 33)
        self.train, self.valid = ((r[:, :-1], r[:, 1:]) for r in (rows[:-1000], rows[-1000:]))

    def model_and_optimizer(self, rate):
        return (model := Transformer()), torch.optim.AdamW(model.parameters(), rate)

    def corrupt(self, x, y):
        """Random bytes."""
        return torch.randint_like(x, 128), torch.randint_like(y, 128)

    def bad(self, x, y):
        """A file of one repeated rule, `~^~^~^`."""
        rule = torch.tensor([ord("~"), ord("^")]).repeat(len(x), x.shape[1] // 2)
        return rule, rule.roll(1, 1)


class Fashion:
    """Fashion-MNIST (Zalando Research) at 14×14 pixels."""

    rate, batch_size = 0.05, 32

    def __init__(self, folder):
        (x, y), _ = load(folder)
        self.train, self.valid = (x[:-2000], y[:-2000]), (x[-2000:], y[-2000:])

    def model_and_optimizer(self, rate):
        model = nn.Sequential(
            nn.Conv2d(1, 16, 3),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(800, 10),
        )
        return model, torch.optim.SGD(model.parameters(), rate, momentum=0.9)

    def corrupt(self, x, y):
        """Pixels that were not divided by 255."""
        return 255 * x, y

    def bad(self, x, y):
        """A shard of bright noise, all of one class."""
        return 10 * torch.rand_like(x), torch.zeros_like(y)


TASKS = {"transformer": Text, "convolutional": Fashion}
