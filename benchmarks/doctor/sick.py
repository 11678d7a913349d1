"""Runs with one fault each. `SICK[name](setting)` makes a `Case`."""

import time
from functools import partial

import torch

import ignite_tb_ext as tb

from .models import Apply
from .runs import EPOCH, Case, GanRun, Run

SICK = {}


def fault(*variants):
    """Enter a fault once for each set of further arguments."""

    def enter(make):
        for variant in variants or [()]:
            arguments = variant if isinstance(variant, tuple) else (variant,)
            name = ", ".join(map(str, (make.__name__, *arguments)))
            SICK[name] = partial(lambda arguments, setting: make(setting, *arguments), arguments)
        return make

    return enter


def onset(setting):
    return 105 + 7 * (setting.seed % 11)


def non_finite(run, where, start):
    def is_confirmed():
        return run.losses[: start - 1].isfinite().all() and not run.losses.isfinite().all()

    return Case(run, is_confirmed, "non_finite", where, start, exact=True)


@fault("convnet_bn", "recurrent", ("mlp", "adapter"))
def nan_in_input(setting, model, adapter=False):
    run, start = Run(setting, model, steps=200, adapter=bool(adapter)), onset(setting)
    run.batches[start - 1][0][1, 0, 2, 3] = torch.nan
    return non_finite(run, "input", start)


@fault("mlp", "transformer", ("convnet", "skipped"))
def log_of_a_negative(setting, model, skipped=False):
    run, start = Run(setting, model, steps=200), onset(setting)
    run.at(start, lambda: setattr(run.model.middle, "function", lambda x: (x - 0.1).log()))
    if skipped:
        tb.SkipNonFinite(patience=200).attach(run.trainer)
    return non_finite(run, "middle", start)


@fault("tanh_mlp", "recurrent")
def nan_in_an_unused_branch(setting, model):
    run, start = Run(setting, model, steps=200), onset(setting)

    def root_where_positive(x):
        return torch.where(x > 0, x.sqrt(), x)

    run.at(start, lambda: setattr(run.model.middle, "function", root_where_positive))
    return non_finite(run, "middle", start)


def diverging(run, start):
    def is_confirmed():
        before = run.losses[max(start - 20, 0) : start].mean()
        return not run.losses[-100:].median() < 2 * before

    return Case(run, is_confirmed, "diverging", "model", start)


@fault(("gelu_mlp", "sgd", 1000), ("tanh_mlp", "sgd", 200), ("recurrent", "adam", 1000))
def rate_too_high(setting, model, optimizer, factor):
    return diverging(Run(setting, model, optimizer, lr=factor, steps=300), 1)


@fault(("mlp", "sgd", 50), ("convnet", "adam", 300), ("transformer", "adam", 200))
def rate_jumps(setting, model, optimizer, factor):
    run, start = Run(setting, model, optimizer, steps=450), onset(setting) + 40
    group = run.optimizer.param_groups[0]
    run.at(start, lambda: group.update(lr=factor * group["lr"]))
    return diverging(run, start)


@fault(("mlp", 20), ("convnet_bn", 1), ("recurrent", 1), ("transformer", 1))
def batch_with_wrong_labels(setting, model, brightness):
    run, start = Run(setting, model, steps=300), onset(setting) + 100
    images, labels = run.batches[start - 1]
    run.batches[start - 1] = brightness * images, (labels + 3) % 10

    def is_confirmed():
        return run.losses[start - 1] > 2 * run.losses[start - 21 : start - 1].max()

    return Case(run, is_confirmed, "loss_spike", "model", start, exact=True)


@fault(
    ("mlp", "sgd", 1e-3),
    ("convnet_bn", "adam", 1e-4),
    ("recurrent", "adam", 1e-3),
    ("transformer", "sgd", 1e-4),
)
def rate_too_low(setting, model, optimizer, factor):
    run = Run(setting, model, optimizer, lr=factor, steps=300)
    return Case(run, lambda: run.accuracy() < 0.3, "tiny_updates", "model")


@fault(("deep_sigmoid_mlp", 1), ("deep_mlp", 0.3))
def too_deep(setting, model, gain):
    def shrink(model):
        for name, parameter in model.named_parameters():
            parameter.data *= gain if name.endswith("weight") else 1

    run = Run(setting, model, "sgd", steps=300, edit=shrink)

    def is_confirmed():
        return run.moved("layer0") < 1e-3 < run.moved("head") and run.accuracy() < 0.3

    return Case(run, is_confirmed, "vanishing_gradients", "layer0")


@fault(
    ("mlp", "layer1", "act1", 1.0),
    ("mlp", "layer0", "act0", 0.8),
    ("convnet", "layer1", "act1", 0.9),
    ("convnet_bn", "norm0", "act0", 0.85),
    ("functional_mlp", "layer1", "layer1", 0.9),
)
def negative_bias(setting, model, layer, where, share):
    run, start = Run(setting, model, steps=350), onset(setting) - 60
    bias = run.model.get_submodule(layer).bias.data
    run.at(start, lambda: bias[: round(share * len(bias))].fill_(-30))

    def is_confirmed():
        return (run.output_of(layer).transpose(0, 1).flatten(1).amax(1) <= 0).float().mean() >= 0.75

    return Case(run, is_confirmed, "dead_units", where, start)


def saturated(run, where, low):
    def is_confirmed():
        centred = (2 * run.output_of(where) - 1 - low) / (1 - low)
        return (1 - centred.square()).mean() < 0.1  # the mean slope, against the steepest

    return Case(run, is_confirmed, "saturated_units", where)


@fault()
def pixels_up_to_255(setting):
    run = Run(setting, "tanh_mlp", steps=300)
    run.training = 255 * run.training[0], run.training[1]
    run.draw(setting.batch)
    return saturated(run, "act0", low=-1)


@fault(("tanh_mlp", 1, -1), ("sigmoid_mlp", 0, 0))
def huge_weights(setting, model, index, low):
    def blow_up(model):
        model.get_submodule(f"layer{index}").weight.data.normal_(std=6)

    return saturated(Run(setting, model, steps=300, edit=blow_up), f"act{index}", low)


@fault(("recurrent", "middle"), ("transformer", "place"), ("convnet", "act0"))
def stray_detach(setting, model, after):
    def cut(model):
        model.get_submodule(after).register_forward_hook(lambda *arguments: arguments[2].detach())

    run = Run(setting, model, "sgd", steps=150, edit=cut)
    return Case(run, lambda: run.moved("layer0") == 0, "no_gradient", "layer0")


@fault("mlp", ("convnet_bn", "adapter"))
def head_replaced_too_late(setting, model, adapter=False):
    run = Run(setting, model, steps=150, adapter=bool(adapter))
    run.model.head = torch.nn.Linear(run.model.head.in_features, 10)
    return Case(run, lambda: run.moved("head") == 0, "not_in_optimizer", "head")


@fault("static scale", "huge activations")
def fp16_overflows(setting, cause):
    run, start, skips = Run(setting, "mlp", steps=250), 1, []
    if cause == "static scale":
        tb.MixedPrecision(loss_scale=2**28).attach(run.trainer)
    else:
        tb.MixedPrecision().attach(run.trainer)
        start = onset(setting) - 60
        run.at(start, lambda: setattr(run.model, "middle", Apply(lambda x: 1e5 * x)))
    tb.SkipNonFinite(patience=run.steps + 1).attach(run.trainer)  # or the run would raise
    run.trainer.on(tb.StepEvents.UPDATE_SKIPPED)(lambda: skips.append(1))
    return Case(run, lambda: len(skips) > run.steps / 2, "scale_collapse", "model", start)


@fault(("mlp", 1), ("convnet", 4))
def slow_loader(setting, model, burst):
    """With a `burst`, the wait comes as it does from so many workers: all at once."""
    run, slept = Run(setting, model, steps=150), []

    def slowly(batches):
        for index, batch in enumerate(batches):
            slept.append(0.015 * burst * (index % burst == 0))
            time.sleep(slept[-1])
            yield batch

    run.batches = slowly(run.batches)
    return Case(
        run, lambda: sum(slept) > 0.6 * run.trainer.state.times["COMPLETED"], "data_starved", "data"
    )


@fault("mlp", "convnet_bn")
def few_noisy_labels(setting, model):
    run = Run(setting, model, steps=600)
    images, labels = (each[:150].clone() for each in run.training)
    labels[:40] = torch.randint(10, (40,))
    run.training = images, labels
    run.draw(setting.batch)
    losses = run.validation_losses

    def best():
        return EPOCH * (1 + losses.index(min(losses)))

    return Case(run, lambda: losses[-1] > 1.3 * min(losses), "overfitting", "model", best)


@fault("non_saturating", "hinge")
def slow_generator(setting, loss):
    run = GanRun(setting, rates=(1e-5, 2e-3), steps=300, loss=loss)

    def is_confirmed():
        return run.critic_accuracy() > 0.99 and run.distance() > 0.7 * run.first_distance

    return Case(run, is_confirmed, "critic_dominates", "critic")


@fault()
def noise_is_lost(setting):
    run, start = GanRun(setting, steps=450, norm=False), onset(setting)
    run.at(start, lambda: setattr(run.generator[0], "function", lambda noise: 0.001 * noise))
    return Case(run, lambda: run.spread() < 0.1, "mode_collapse", "generator", start)


@fault()
def generator_outruns_critic(setting):
    run = GanRun(setting, rates=(3e-2, 1e-4), steps=300, norm=False)
    return Case(run, lambda: run.spread() < 0.1, "mode_collapse", "generator")
