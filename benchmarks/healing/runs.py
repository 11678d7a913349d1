"""One run of a plain step function, under a fault and a protection."""

import contextlib
import io
import math
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events

import ignite_tb_ext as tb

from .tasks import STEPS

FAULTS = ("corrupt batches", "bad stretch", "rate too high", "damaged weight")
PROTECTIONS = ("unprotected", "clipping", "six sigma", "ours")


class Outcome(NamedTuple):
    loss: float  # on the validation data, at the end
    curve: dict[int, float]  # the same along the way, if asked for
    incidents: list[tb.Incident]


@contextlib.contextmanager
def quietly():
    """Yields a folder for checkpoints."""
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        yield Path(folder)


def protect(trainer, folder):
    """Attach ours, at their defaults. Returns the list that their incidents go to."""
    incidents = []
    tb.AutoResume(folder / "saved", every=100).attach(trainer)
    tb.SkipSpikes(on_event=incidents.append).attach(trainer)
    tb.Recover(on_event=incidents.append).attach(trainer)
    return incidents


def batches(task, faults):
    x, y = task.train
    data = [(x[rows], y[rows]) for rows in torch.randint(len(x), (STEPS, task.batch_size))]
    places = torch.randint(STEPS // 6, STEPS * 5 // 6, (5,)).tolist()
    if "corrupt batches" in faults:
        for place in places[:3]:
            data[place] = task.corrupt(*data[place])
    if "bad stretch" in faults:
        for place in range(places[3], places[3] + 40):
            data[place] = task.bad(*data[place])
    return data, places[4]


def is_within_six_sigma(history, row):
    """OLMo-core's rule, on the loss and the gradient norm of the last 128 steps."""
    history.append(row)
    if len(history) <= 64:
        return True
    columns = torch.tensor(history[-129:-1])
    return bool((torch.tensor(row) - columns.mean(0) <= 6 * columns.std(0)).all())


def train(task, seed, faults=(), protection="unprotected", validate_every=STEPS):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, optimizer = task.model_and_optimizer(task.rate * (30 if FAULTS[2] in faults else 1))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / 50, 0.5 + 0.5 * math.cos(math.pi * n / STEPS))
    )
    (data, damaged_at), history, curve = batches(task, faults), [], {}

    def step(engine, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model.train()(batch[0]), batch[1])
        loss.backward()
        if protection == "clipping":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if protection == "six sigma":
            norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
            if not is_within_six_sigma(history, (loss.item(), norm.item())):
                optimizer.zero_grad()
        optimizer.step()
        scheduler.step()
        return loss.item()

    def validate(engine):
        with torch.no_grad():
            loss = F.cross_entropy(model.eval()(task.valid[0]), task.valid[1])
        curve[engine.state.iteration] = loss.item()

    def damage_once(mark):
        """The highest bit of one exponent flips. The file tells that it has happened."""
        if not mark.exists():
            mark.touch()
            list(model.parameters())[2].data.view(-1).view(torch.int32)[7] ^= 1 << 30

    trainer = Engine(step)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=validate_every), validate)
    with quietly() as folder:
        if "damaged weight" in faults:
            when = Events.ITERATION_STARTED(once=damaged_at)
            trainer.add_event_handler(when, damage_once, folder / "damaged")
        incidents = protect(trainer, folder) if protection == "ours" else []
        try:
            trainer.run(data)
        except RuntimeError as error:
            if not incidents:
                raise
            incidents.append(tb.Incident("stopped", trainer.state.iteration, str(error)))
    loss = curve.get(STEPS, math.inf)
    return Outcome(math.inf if math.isnan(loss) else loss, curve, incidents)


def summary(losses):
    """The median, and the worst."""
    return f"{statistics.median(losses):.3g} ({max(losses):.3g})"
