"""The run that all contracts are tried on. It has everything that a handler could disturb."""

import random

import numpy as np
import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ignite_tb_ext import create_evaluator, create_trainer

EPOCH_LENGTH = 6
EPOCHS = 2


class Augmented(Dataset):
    """4×4 pictures of three classes, with noise from all three global generators."""

    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.labels = torch.arange(size) % 3
        self.images = torch.rand(size, 1, 4, 4, generator=generator)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(())
        return self.images[index] + 0.01 * noise, self.labels[index]


class Body(nn.Module):
    """Image to image, with running statistics, dropout, noise in eval mode, and a hidden state."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, padding=1)
        self.norm = nn.BatchNorm2d(1)
        self.frozen_norm = nn.BatchNorm2d(1).requires_grad_(False)
        self.dropout = nn.Dropout(0.2)
        self.reset()

    def reset(self):
        self.hidden = torch.zeros((), device=self.conv.weight.device)

    def forward(self, x):
        x = self.dropout(self.frozen_norm(self.norm(self.conv(x))))
        x = x + 0.1 * self.hidden + 0.01 * torch.randn_like(x)
        self.hidden = x.detach().float().mean()
        return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Body()
        self.activation = nn.ReLU()
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.activation(self.body(x)).flatten(1))


class Scenario:
    """`engine` is `"stepper"` for `create_trainer`, or `"adapter"` for Ignite's own trainer."""

    device = "cpu"  # set by the fixture `on_each_device`
    engine = "stepper"  # and by `on_each_engine`

    def __init__(self, folder, engine=None):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        self.folder = folder
        self.model = Net().to(self.device)
        self.model.body.reset()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.loss_fn = nn.CrossEntropyLoss()
        self.loader = DataLoader(Augmented(4 * EPOCH_LENGTH - 1), batch_size=4, shuffle=True)
        self.valid_loader = DataLoader(Augmented(10), batch_size=4)
        self.images = self.loader.dataset.images[:4]
        metrics = {"loss": Loss(self.loss_fn), "accuracy": Accuracy()}
        self.evaluator = create_evaluator(self.model, metrics, self.device)
        if (engine or self.engine) == "stepper":
            self.trainer = create_trainer(self.model, self.optimizer, self.loss_fn, self.device)
        else:
            self.trainer = create_supervised_trainer(
                self.model, self.optimizer, self.loss_fn, self.device
            )
        self.modes = []
        self.trainer.add_event_handler(Events.ITERATION_STARTED, self._note_modes)

    def _note_modes(self):
        self.modes.append([module.training for module in self.model.modules()])

    def run(self, epochs=EPOCHS):
        # Between iterations one layer is in another mode than the rest, as users sometimes have it.
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED, self.model.body.dropout.eval)
        self.trainer.run(self.loader, max_epochs=epochs)
        return self

    def outcome(self):
        """All that must not depend on who was watching."""
        return {
            "model": self.model.state_dict(),
            "hidden": self.model.body.hidden,
            "optimizer": self.optimizer.state_dict(),
            "torch": torch.get_rng_state(),
            "device": getattr(getattr(torch, self.device), "get_rng_state", list)(),
            "numpy": np.random.get_state(),
            "random": random.getstate(),
        }
