from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, create_supervised_trainer
from torch import nn

from ignite_tb_ext import Doctor, StepEventsAdapter, create_trainer
from tests.support import Apply

# Findings are expected, and a fault inside the doctor must not pass for silence.
QUIET = pytest.mark.filterwarnings(
    "ignore:Doctor. ", "ignore:Updates of", "error:.*(could not log|rule .* failed)"
)


def network(middle=None, seed=0):
    torch.manual_seed(seed)
    middle = Apply() if middle is None else Apply(middle)
    layers = {"body": nn.Linear(4, 16), "act": nn.ReLU(), "middle": middle}
    return nn.Sequential(OrderedDict(layers | {"head": nn.Linear(16, 3)}))


def learnable(count, size=32, seed=1):
    """The class is the largest of the first three inputs."""
    inputs = torch.randn(count, size, 4, generator=torch.Generator().manual_seed(seed))
    return [(x.clone(), x[:, :3].argmax(1)) for x in inputs]


def trainer_for(model, *handlers, lr=0.1, adapter=False, loss_fn=F.cross_entropy, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    create = create_supervised_trainer if adapter else create_trainer
    trainer = create(model, optimizer, loss_fn, **options)
    for handler in [StepEventsAdapter(model, optimizer)] * adapter + list(handlers):
        handler.attach(trainer)
    return trainer


def examined(trainer, data, **options):
    doctor = Doctor(**options)
    doctor.attach(trainer)
    trainer.run(data)
    return doctor


def said(doctor):
    return [(finding.code, finding.where) for finding in doctor.findings]


def by_hand(model, step, *handlers, optimizer=None):
    """A trainer whose step is `step(x, y, optimizer)`, with an adapter."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    trainer = Engine(lambda engine, batch: step(*batch, optimizer))
    for handler in (StepEventsAdapter(model, optimizer), *handlers):
        handler.attach(trainer)
    return trainer


def descend(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def codes(trainer, data, epochs=1, every=2, **options):
    """Those of the findings. No check may have failed on the way."""
    doctor = Doctor(every=every, **options)
    doctor.attach(trainer)
    trainer.run(data, max_epochs=epochs)
    assert not [why for why in doctor.cannot_run.values() if "raised" in why]
    return [finding.code for finding in doctor.findings]


class Net(nn.Module):
    """Its layers are the keywords, and its forward pass is `run(self, ...)`."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.run(self, *inputs)
