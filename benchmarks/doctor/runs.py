"""A seeded run, and the measurements by which it is judged without the doctor."""

import copy
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Loss
from torch import nn

import ignite_tb_ext as tb

from .models import MODELS, gan, load

EPOCH = 50
RATES = {"sgd": 0.05, "adam": 3e-3}


class Run:
    """A classifier with its batches. A case changes what it likes before `train`."""

    def __init__(
        self,
        setting,
        model,
        optimizer="adam",
        *,
        lr=1.0,
        steps=400,
        batch=None,
        edit=None,
        adapter=False,
    ):
        """`lr` multiplies the optimizer's usual rate. `edit(model)` comes before the optimizer."""
        torch.manual_seed(setting.seed)
        self.setting, self.steps = setting, steps
        self.training, self.validation = load(setting.data)
        self.model = MODELS[model](setting)
        if edit is not None:
            edit(self.model)
        parameters, lr = self.model.parameters(), lr * RATES[optimizer]
        if optimizer == "sgd":
            self.optimizer = torch.optim.SGD(parameters, lr, momentum=0.9)
        else:
            self.optimizer = torch.optim.AdamW(parameters, lr)
        loss_fn = nn.CrossEntropyLoss()
        create = create_supervised_trainer if adapter else tb.create_trainer
        self.trainer = create(self.model, self.optimizer, loss_fn)
        if adapter:
            tb.StepEventsAdapter(self.model, self.optimizer).attach(self.trainer)
        self.evaluator = tb.create_evaluator(self.model, {"loss": Loss(loss_fn)})
        self.draw(batch or setting.batch)
        self.losses, self.validation_losses = [], []

    def draw(self, batch):
        rows = torch.randint(len(self.training[1]), (self.steps, batch))
        self.batches = [tuple(each[row] for each in self.training) for row in rows]

    def at(self, iteration, action):
        self.trainer.add_event_handler(Events.ITERATION_STARTED(once=iteration), action)

    def schedule(self, scheduler):
        self.trainer.add_event_handler(tb.StepEvents.UPDATE_COMPLETED, lambda: scheduler.step())

    def train(self, doctor):
        self.initial = copy.deepcopy(self.model.state_dict())
        tb.Validate(self.evaluator, [self.validation]).attach(self.trainer)
        self.trainer.on(Events.ITERATION_COMPLETED)(lambda e: self.losses.append(e.state.output))
        self.evaluator.on(Events.COMPLETED)(
            lambda engine: self.validation_losses.append(engine.state.metrics["loss"])
        )
        doctor.attach(self.trainer)
        self.trainer.run(self.batches, max_epochs=self.steps // EPOCH, epoch_length=EPOCH)
        self.losses = torch.tensor([float(each) for each in self.losses])

    @torch.no_grad()
    def accuracy(self):
        images, labels = self.validation
        return float((self.model.eval()(images).argmax(1) == labels).float().mean())

    @torch.no_grad()
    def output_of(self, name):
        """Of one layer, over a thousand training samples."""
        seen = []
        layer = self.model.get_submodule(name)
        with layer.register_forward_hook(lambda *arguments: seen.append(arguments[2].clone())):
            self.model.eval()(self.training[0][:1000])
        return seen[0]

    def moved(self, name):
        """How far a module's weights have gone, relative to their size."""
        now = {k: v for k, v in self.model.named_parameters() if k.startswith(f"{name}.weight")}
        return max(
            float((v.detach() - self.initial[k]).norm() / v.detach().norm()) for k, v in now.items()
        )

    def is_healthy(self):
        """It classifies well, and its validation loss ends near its best."""
        enough = 0.85 if self.setting.data == "digits" else 0.65
        best, last = min(self.validation_losses), self.validation_losses[-1]
        return self.accuracy() >= enough and last <= max(1.25 * best, best + 0.1)


class GanRun:
    evaluator = None

    def __init__(self, setting, *, rates=(1e-3, 1e-3), steps=700, norm=True, **options):
        torch.manual_seed(setting.seed)
        self.real = load(setting.data)[0][0].flatten(1) * 2 - 1
        self.generator, self.critic = gan(setting, norm=norm)
        optimizers = [
            torch.optim.Adam(network.parameters(), rate, betas=(0.5, 0.999))
            for network, rate in zip((self.generator, self.critic), rates, strict=True)
        ]
        self.trainer = tb.create_gan_trainer(
            self.generator, self.critic, *optimizers, latent_dim=16, **options
        )
        self.batches = list(self.real[torch.randint(len(self.real), (steps, 2 * setting.batch))])

    at = Run.at

    def train(self, doctor):
        self.first_distance = self.distance()
        doctor.attach(self.trainer)
        self.trainer.run(self.batches)

    @torch.no_grad()
    def fakes(self):
        return copy.deepcopy(self.generator)(torch.randn(500, 16))

    def distance(self):
        """Between the means and deviations of real and generated pixels."""
        moments = [torch.cat(torch.std_mean(each, 0)) for each in (self.real, self.fakes())]
        return float((moments[0] - moments[1]).norm())

    def spread(self):
        return float(self.fakes().std(0).norm() / self.real.std(0).norm())

    @torch.no_grad()
    def critic_accuracy(self):
        right = torch.cat([self.critic(self.real[:500]) > 0, self.critic(self.fakes()) < 0])
        return float(right.float().mean())

    def is_healthy(self):
        return self.distance() < 0.7 * self.first_distance and self.spread() > 0.5


class Case(NamedTuple):
    """A run, and for a sick one what the doctor must say.

    is_confirmed: After training: whether the run really is sick, or healthy, as it was meant to be.
    start: The iteration at which the fault begins, or a function that says so after training.
    exact: Whether the finding must name that very iteration.
    """

    run: Run | GanRun
    is_confirmed: Callable[[], bool]
    code: str | None = None
    where: str | None = None
    start: int | Callable[[], int] = 1
    exact: bool = False


class Outcome(NamedTuple):
    code: str | None
    confirmed: bool
    correct: bool
    delay: int | None
    findings: list


def judge(case, **options):
    """Train under a doctor. A finding counts by when it was given, not by when it is dated."""
    doctor, given_at = tb.Doctor(evaluator=case.run.evaluator, **options), {}

    @case.run.trainer.on(Events.ITERATION_COMPLETED | Events.COMPLETED)
    def note(engine):
        for finding in doctor.findings:
            given_at.setdefault(finding, engine.state.iteration)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Doctor: |Updates of")
        case.run.train(doctor)
    confirmed = bool(case.is_confirmed())
    if case.code is None:
        return Outcome(None, confirmed, not doctor.findings, None, doctor.findings)
    start = case.start() if callable(case.start) else case.start
    delays = [
        at - start
        for finding, at in given_at.items()
        if (finding.code, finding.where) == (case.code, case.where)
        and (finding.iteration == start or not case.exact)
    ]
    delay = min(delays, default=None)
    return Outcome(
        case.code, confirmed, delay is not None and 0 <= delay <= 300, delay, doctor.findings
    )
