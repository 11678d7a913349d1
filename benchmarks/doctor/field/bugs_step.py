"""Mistakes in the training step, and in what surrounds it."""

import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ignite_tb_ext as tb

from .parts import EPOCHS, accuracy, adam, cnn, digits, loader, mlp, script, sgd
from .script import Script, bug


def regularized():
    """A network whose two modes differ."""
    layers = []
    for _ in range(3):
        layers += [nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*layers, nn.Linear(64, 10))


@bug("step", "https://github.com/pytorch/pytorch/issues/47175")
def zero_grad_forgotten(buggy: bool) -> Script:
    """Gradients are never cleared, so each update follows the sum of all earlier ones."""
    model = mlp()
    optimizer = adam(model)

    def step(engine, batch):
        x, y = batch
        model.train()
        if not buggy:
            optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return script(Engine(step), model, optimizer, *digits())


@bug("step", "https://github.com/lyakaap/VAT-pytorch/issues/7")
def training_in_eval_mode(buggy: bool) -> Script:
    """`train()` is called once at the start, so the first validation leaves eval mode on.
    Dropout and batch statistics are lost, but the score falls only a little."""
    train, valid = digits()
    model = regularized()
    optimizer = sgd(model, 0.2)

    def step(engine, batch):
        x, y = batch
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    trainer = Engine(step)
    evaluator = create_supervised_evaluator(model, {"loss": Loss(F.cross_entropy)})
    trainer.add_event_handler(
        Events.STARTED if buggy else Events.EPOCH_STARTED, lambda: model.train()
    )
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: evaluator.run(loader(valid, 128, False))
    )
    return Script(
        trainer, loader(train), EPOCHS, lambda: accuracy(model, *valid), model, optimizer, evaluator
    )


@bug("step", "https://github.com/udacity/deep-learning-v2-pytorch/issues/3")
def validating_in_train_mode(buggy: bool) -> Script:
    """Validation runs without `eval()`, with dropout on. The score is the accuracy it reports."""
    train, valid = digits()
    model = regularized()

    @torch.no_grad()
    def validate(engine, batch):
        x, y = batch
        if not buggy:
            model.eval()
        return model(x), y

    trainer, evaluator = tb.create_trainer(model, adam(model), F.cross_entropy), Engine(validate)
    Loss(F.cross_entropy).attach(evaluator, "loss")
    Accuracy().attach(evaluator, "accuracy")
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: evaluator.run(loader(valid, 128, False))
    )

    def score():
        return evaluator.state.metrics["accuracy"]

    return Script(trainer, loader(train), EPOCHS, score, evaluator=evaluator)


@bug("step", "https://github.com/jingyaogong/minimind/pull/854", ranks=2)
def ddp_bypassed(buggy: bool) -> Script:
    """The forward pass goes through `.module`, so gradients are not averaged and the replicas
    drift apart. Each still learns from its half, so the score falls only a little."""
    train, valid = digits()
    model = DistributedDataParallel(mlp())
    optimizer = sgd(model)

    def step(engine, batch):
        x, y = batch
        model.train()
        optimizer.zero_grad()
        loss = F.cross_entropy((model.module if buggy else model)(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    trainer, dataset = Engine(step), TensorDataset(*train)
    sampler = DistributedSampler(dataset)
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(trainer.state.epoch))
    return script(trainer, model, optimizer, DataLoader(dataset, 16, sampler=sampler), valid)


@bug("step", "https://github.com/Tony-Y/pytorch_warmup/issues/12")
def zero_grad_before_update(buggy: bool) -> Script:
    """Gradients are cleared between the backward pass and the update, so no weight moves."""
    model = cnn()
    optimizer = adam(model)

    def step(engine, batch):
        x, y = batch
        model.train()
        loss = F.cross_entropy(model(x), y)
        if buggy:
            loss.backward()
            optimizer.zero_grad()
        else:
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        return loss.item()

    return script(Engine(step), model, optimizer, *digits(1, 8, 8))


@bug("step", "https://github.com/rwth-i6/returnn/issues/1590")
def scaled_gradients_clipped(buggy: bool) -> Script:
    """Gradients are clipped while they carry the loss scale, and are tiny once it is removed."""
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")

    def step(engine, batch):
        x, y = batch
        model.train()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        if not buggy:
            scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return script(Engine(step), model, optimizer, *digits())


@bug("step", "https://github.com/bytetriper/RAE/issues/67")
def accumulated_gradients_cleared(buggy: bool) -> Script:
    """Gradients are cleared before every micro-batch, so an update sees only the last of four."""
    model = mlp()
    optimizer = sgd(model, 0.1)

    def step(engine, batch):
        x, y = batch
        model.train()
        if buggy or engine.state.iteration % 4 == 1:
            optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        (loss / 4).backward()
        if engine.state.iteration % 4 == 0:
            optimizer.step()
        return loss.item()

    return script(Engine(step), model, optimizer, *digits(), epochs=8)


@bug("step", "https://github.com/awslabs/graphstorm/issues/1366")
def clipping_after_update(buggy: bool) -> Script:
    """Gradients are clipped after the optimizer has used them, at a rate that needs clipping."""
    model = mlp()
    optimizer = sgd(model, 0.4)

    def step(engine, batch):
        x, y = batch
        model.train()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if buggy:
            optimizer.step()
            clip_grad_norm_(model.parameters(), 0.25)
        else:
            clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
        return loss.item()

    return script(Engine(step), model, optimizer, *digits())


@bug("step", "https://github.com/huggingface/pytorch-openai-transformer-lm/pull/6")
def head_left_out_of_optimizer(buggy: bool) -> Script:
    """The optimizer is made for the body alone, so the new head keeps its random weights."""
    body = nn.Sequential(nn.Linear(64, 32), nn.Tanh())
    model = nn.Sequential(body, nn.Linear(32, 10))
    optimizer = sgd(body if buggy else model, 0.01)
    return script(create_supervised_trainer, model, optimizer, *digits())
