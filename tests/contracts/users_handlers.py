"""Handlers as a user would write them: from public names only, and without any precaution."""

import random

import numpy as np
import torch
from ignite.engine import Events

from ignite_tb_ext import Control, GradientObserver, Observer, StepEvents


class Saliency(Observer):
    """Draws from every generator and from the loader, and runs the model forward and backward."""

    def __init__(self, sink, model, *, every):
        super().__init__(sink, every=every)
        self.model = model

    def register(self, engine):
        self.listen(engine, Events.EPOCH_COMPLETED, self.evaluate)

    def observe(self, engine):
        images, _ = next(iter(engine.state.dataloader))
        images = images.to(self.model.head.weight.device)
        noise = random.random() + np.random.rand()
        images = (images + noise * torch.randn_like(images)).requires_grad_()
        self.model.train()(images).sum().backward()
        self.sink.scalar("own/saliency", images.grad.abs().mean(), self.iteration(engine))

    def evaluate(self, engine):
        self.model.zero_grad()
        self.model.body.reset()
        output = self.model.eval()(torch.randn(2, 1, 4, 4, device=self.model.head.weight.device))
        self.sink.scalar("own/output", output.mean(), self.iteration(engine))


class GradientProjection(GradientObserver):
    """The gradient's length along a random direction."""

    def observe_gradients(self, step, iteration):
        gradients = [p.grad for p in step.parameters.values() if p.grad is not None]
        whole = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients]  # FSDP
        gradient = torch.cat([tensor.flatten() for tensor in whole])
        length = gradient @ torch.randn_like(gradient)
        self.sink.scalar(f"own/{step.name}/projection", length, iteration)


class GradientNoise(Control):
    """Noise that fades with the count of updates, which is its state."""

    def __init__(self, deviation, *, only=None):
        super().__init__(only=only)
        self.deviation = deviation
        self.updates = 0

    def register(self, engine):
        self.on_step(engine, StepEvents.UPDATE_STARTED, self.add_noise)

    def reset(self, engine):
        self.updates = 0

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]

    def add_noise(self, step):
        self.updates += 1
        for parameter in step.parameters.values():
            if parameter.grad is not None:
                parameter.grad += self.deviation / self.updates * torch.randn_like(parameter.grad)
