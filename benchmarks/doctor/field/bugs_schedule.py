"""Mistakes in the schedule of the learning rate."""

from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Accuracy
from torch.optim import lr_scheduler

import ignite_tb_ext as tb

from .parts import EPOCHS, adam, by_hand, cnn, digits, loader, mlp, script, sgd
from .script import Script, bug

BATCHES = 40
EACH_BATCH, EACH_EPOCH = Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED


def stepped(run: Script, event, scheduler) -> Script:
    run.trainer.add_event_handler(event, lambda: scheduler.step())
    return run


@bug("schedule", "https://github.com/Lornatang/SRGAN-PyTorch/issues/1")
def epoch_scheduler_stepped_each_batch(buggy: bool) -> Script:
    """A decay that is counted in epochs is stepped after each batch, and soon reaches nothing."""
    model = cnn()
    optimizer = adam(model)
    scheduler = lr_scheduler.StepLR(optimizer, step_size=EPOCHS // 2, gamma=0.1)
    run = script(by_hand, model, optimizer, *digits(1, 8, 8))
    return stepped(run, EACH_BATCH if buggy else EACH_EPOCH, scheduler)


@bug(
    "schedule",
    "https://runebook.dev/en/docs/pytorch/generated/torch.optim.lr_scheduler.steplr/"
    "torch.optim.lr_scheduler.StepLR",
)
def warm_up_never_stepped(buggy: bool) -> Script:
    """Nothing steps the scheduler. It is a warm-up, so the rate stays at its low first value."""
    model = mlp()
    optimizer = adam(model)
    scheduler = lr_scheduler.LinearLR(optimizer, start_factor=1e-3, total_iters=BATCHES)
    run = script(tb.create_trainer, model, optimizer, *digits())
    return run if buggy else stepped(run, EACH_BATCH, scheduler)


@bug("schedule", "https://github.com/ageron/handson-mlp/issues/28")
def one_cycle_stepped_each_epoch(buggy: bool) -> Script:
    """A one-cycle schedule, counted in batches, is stepped once an epoch, and hardly rises."""
    model = mlp()
    optimizer = sgd(model)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=EPOCHS, steps_per_epoch=BATCHES)
    run = script(create_supervised_trainer, model, optimizer, *digits())
    return stepped(run, EACH_EPOCH if buggy else EACH_BATCH, scheduler)


@bug("schedule", "https://github.com/md-mohaiminul/ViS4mer/issues/4")
def plateau_in_wrong_mode(buggy: bool) -> Script:
    """`ReduceLROnPlateau` watches accuracy in its default mode, "min", and cuts as it improves."""
    train, valid = digits()
    model = mlp()
    optimizer = adam(model, 1e-3)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "min" if buggy else "max", patience=2)
    run = script(tb.create_trainer, model, optimizer, loader(train, 64), valid, epochs=16)
    Accuracy().attach(run.evaluator, "accuracy")

    @run.evaluator.on(Events.COMPLETED)
    def adjust(evaluator):
        scheduler.step(evaluator.state.metrics["accuracy"])

    return run


@bug("schedule", "https://github.com/lhoyer/MIC/issues/60")
def lambda_returns_rate(buggy: bool) -> Script:
    """`LambdaLR`'s function returns the rate and not a factor, so the rate is squared."""
    model, rate = cnn(), 0.03
    optimizer = sgd(model, rate)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: (rate if buggy else 1) / (1 + n / 200))
    run = script(create_supervised_trainer, model, optimizer, *digits(1, 8, 8))
    return stepped(run, EACH_BATCH, scheduler)


@bug("schedule", "https://github.com/FGA-DIKU/BONSAI/issues/156")
def decay_ends_too_soon(buggy: bool) -> Script:
    """A linear decay is laid out for fewer epochs than are run, and the rest have a rate of 0."""
    model = mlp()
    optimizer = adam(model)
    length = BATCHES * (2 if buggy else EPOCHS)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: max(0, 1 - n / length))
    return stepped(script(by_hand, model, optimizer, *digits()), EACH_BATCH, scheduler)


@bug("schedule", "https://github.com/ScrollPrize/villa/pull/1495")
def cosine_length_in_epochs(buggy: bool) -> Script:
    """A cosine that is stepped each batch is given its length in epochs, so the rate swings up and
    down to the end, and never settles."""
    model = mlp()
    optimizer = adam(model, 0.04)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS if buggy else EPOCHS * BATCHES)
    return stepped(script(tb.create_trainer, model, optimizer, *digits()), EACH_BATCH, scheduler)


@bug("schedule", "https://github.com/Tony-Y/pytorch_warmup/issues/26")
def decay_starts_from_warm_up_rate(buggy: bool) -> Script:
    """The decay is created after the warm-up has lowered the rate, and takes that for its peak."""
    model = mlp()
    optimizer = adam(model)
    (group,) = optimizer.param_groups

    def warm_up(done):
        group["lr"] *= min(1, (done + 1) / BATCHES)

    if buggy:
        warm_up(0)
    decay = lr_scheduler.LambdaLR(optimizer, lambda n: 0.995**n)
    if not buggy:
        warm_up(0)
    run = script(create_supervised_trainer, model, optimizer, *digits())

    @run.trainer.on(EACH_BATCH)
    def adjust(trainer):
        decay.step()
        warm_up(trainer.state.iteration)

    return run
