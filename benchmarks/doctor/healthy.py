"""Runs on which the doctor must say nothing. `HEALTHY[name](setting)` makes a `Case`."""

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb

from .runs import Case, GanRun, Run


def healthy(model, optimizer="adam", change=None, **options):
    def make(setting):
        run = Run(setting, model, optimizer, **{"steps": 500} | options)
        if change is not None:
            change(run)
        return Case(run, run.is_healthy)

    return make


def healthy_gan(**options):
    def make(setting):
        run = GanRun(setting, **options)
        return Case(run, run.is_healthy)

    return make


def warm_up(run):
    run.schedule(lr_scheduler.LambdaLR(run.optimizer, lambda step: min(1, 1e-5 + step / 200)))


def slow_warm_up(run):
    """For its first 200 iterations, nothing but the rising rate sets it apart from a sick run."""
    run.schedule(lr_scheduler.LambdaLR(run.optimizer, lambda step: min(1, 10 ** (step / 50 - 7))))


def one_cycle(run):
    peak = 3 * run.optimizer.param_groups[0]["lr"]
    run.schedule(lr_scheduler.OneCycleLR(run.optimizer, peak, total_steps=run.steps + 1))


def long_tail(run):
    run.schedule(lr_scheduler.MultiStepLR(run.optimizer, [300, 320, 340, 360], 0.05))


def restarts(run):
    run.schedule(lr_scheduler.CosineAnnealingWarmRestarts(run.optimizer, 150))


def frozen_backbone(run):
    """Trained first; then frozen under a new head, and thawed late."""
    tb.create_trainer(run.model, run.optimizer, torch.nn.CrossEntropyLoss()).run(run.batches[:200])
    run.model.requires_grad_(False).head.requires_grad_().reset_parameters()
    tb.FreezeLayers().attach(run.trainer)
    run.at(350, lambda: run.model.requires_grad_())


def fine_tuning(run):
    """Trained first; then on in tiny batches, from a loss that is already low."""
    tb.create_trainer(run.model, run.optimizer, torch.nn.CrossEntropyLoss()).run(run.batches)
    run.optimizer.param_groups[0]["lr"] /= 10
    run.draw(4)


def near_zero_loss(run):
    """Digits are learnt by heart. Of other data, the easy classes are."""
    if run.setting.data != "digits":
        easy = torch.tensor([1, 8, 9])
        run.training, run.validation = (
            (x[torch.isin(y, easy)], y[torch.isin(y, easy)])
            for x, y in (run.training, run.validation)
        )
    run.draw(2 * run.setting.batch)


def data_loader(run):
    """In memory, and yet the larger share of so short a step. Its last batch has one sample."""
    size = 10 * 128 + 1
    run.batches = DataLoader(TensorDataset(*(t[:size] for t in run.training)), 128, shuffle=True)


def accumulation(run):
    tb.GradientAccumulation(4).attach(run.trainer)
    tb.GradientClipping(1.0).attach(run.trainer)


def half_precision(run):
    """The scale starts far too high, and keeps trying to grow."""
    tb.MixedPrecision(init_scale=2**24, growth_interval=20).attach(run.trainer)


HEALTHY = {
    **{
        f"{model}, {optimizer}": healthy(model, optimizer)
        for model in ("mlp", "tanh_mlp", "convnet", "convnet_bn", "recurrent", "transformer")
        for optimizer in ("sgd", "adam")
    },
    "sigmoid_mlp": healthy("sigmoid_mlp", lr=3),
    "gelu_mlp": healthy("gelu_mlp"),
    "functional_mlp": healthy("functional_mlp"),
    "brisk mlp": healthy("mlp", lr=3),
    "timid mlp": healthy("mlp", lr=0.1, steps=1500),
    "adapter": healthy("convnet", adapter=True),
    "warm-up": healthy("transformer", change=warm_up),
    "slow warm-up": healthy("mlp", change=slow_warm_up, steps=800),
    "one-cycle, sgd": healthy("convnet_bn", "sgd", one_cycle),
    "one-cycle, adam": healthy("mlp", change=one_cycle),
    "end of a schedule": healthy("mlp", change=long_tail, steps=700),
    "warm restarts": healthy("mlp", "sgd", restarts),
    "frozen backbone": healthy("convnet_bn", change=frozen_backbone),
    "fine-tuning": healthy("mlp", change=fine_tuning),
    "batches of 2": healthy("mlp", lr=0.5, batch=2, steps=2000),
    "batches of 4": healthy("convnet", "sgd", lr=0.2, batch=4, steps=1200),
    "near-zero loss, sgd": healthy("mlp", "sgd", near_zero_loss, steps=1500),
    "near-zero loss, adam": healthy("convnet_bn", change=near_zero_loss, steps=600),
    "data loader": healthy("mlp", change=data_loader, steps=300),
    "accumulation": healthy("mlp", change=accumulation, batch=8, lr=2, steps=1000),
    "fp16": healthy("mlp", change=half_precision, steps=400),
    "gan": healthy_gan(),
    "gan without batch norm": healthy_gan(norm=False, steps=1200),
    "gan, hinge": healthy_gan(loss="hinge"),
    "gan, wasserstein": healthy_gan(loss="wasserstein"),
}
