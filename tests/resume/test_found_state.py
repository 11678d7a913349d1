"""What is saved without being asked for, and how what is not shows."""

import random
import struct
from collections import Counter, deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.handlers import EMAHandler, LinearCyclicalScheduler, ProgressBar
from ignite.metrics import Bleu, Metric
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

import ignite_tb_ext as tb
from tests.support import Kill, Log, assert_identical, batches, mlp

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


class Run:
    """`set_up(run)` may replace the model and the loss, and return what to do to the trainer."""

    def __init__(self, folder, set_up, **options):
        torch.manual_seed(0)
        self.model, self.loss_fn, self.also, self.extra, self.shown = (
            mlp(),
            F.cross_entropy,
            [],
            {},
            [],
        )
        later = set_up(self)
        self.optimizer = torch.optim.Adam([*self.model.parameters(), *self.also], 0.05)
        self.trainer = tb.create_trainer(self.model, self.optimizer, self.loss_fn)
        tb.AutoResume(folder, **{"every": 5, "extra": self.extra} | options).attach(self.trainer)
        if later is not None:
            later(self.trainer)

    def go(self, crash_at=None):
        if crash_at is not None:
            self.trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at), crash)
            with pytest.raises(Kill):
                self.go()
            return None
        self.trainer.run(batches(), max_epochs=4)
        return [self.model.state_dict(), self.also, [module.state_dict() for module in self.shown]]


def crash():
    raise Kill


class Centres(nn.Module):
    """A loss with a parameter, a buffer and a counter."""

    def __init__(self):
        super().__init__()
        self.scale, self.calls = nn.Parameter(torch.ones(())), 0
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, logits, y):
        self.centre.lerp_(logits.detach().mean(0).to(self.centre), 0.3)
        self.calls += 1
        return F.cross_entropy((logits - self.centre) * self.scale / (1 + self.calls / 20), y)


def loss_module(run):
    run.loss_fn = Centres()
    run.also += run.loss_fn.parameters()


def bare_tensor(run):
    run.also.append(scale := torch.ones((), requires_grad=True))
    run.loss_fn = lambda logits, y: F.cross_entropy(logits * scale, y)


def head_in_a_closure(run):
    head = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))
    run.also += head.parameters()
    run.shown.append(head)
    run.loss_fn = lambda logits, y: F.cross_entropy(head(logits), y)


def torch_scheduler(run):
    def later(trainer):
        scheduler = ExponentialLR(run.optimizer, 0.8)
        trainer.on(Events.ITERATION_COMPLETED)(lambda: scheduler.step())

    return later


def plateau(run):
    def later(trainer):
        scheduler = ReduceLROnPlateau(run.optimizer, patience=3)
        trainer.on(Events.ITERATION_COMPLETED)(lambda: scheduler.step(1))

    return later


def ignite_scheduler(run):
    return lambda trainer: trainer.add_event_handler(
        Events.ITERATION_STARTED, LinearCyclicalScheduler(run.optimizer, "lr", 0.01, 0.1, 6)
    )


def ema_handler(run):
    def later(trainer):
        ema = EMAHandler(run.model, 0.1, momentum_warmup=0.5, warmup_iters=12)
        ema.attach(trainer)
        run.shown.append(ema.ema_model)

    return later


def old_spectral_norm(run):
    nn.utils.spectral_norm(run.model[0])


def harmless_things(run):
    teacher, losses = mlp(seed=3).requires_grad_(False).eval(), []

    def later(trainer):
        trainer.on(Events.ITERATION_COMPLETED)(lambda e: losses.append(e.state.output))
        ProgressBar(disable=True).attach(trainer)

    run.loss_fn = lambda logits, y: F.cross_entropy(logits + teacher(torch.ones(4)), y)
    return later


def generators_in_extra(run):
    mine = [torch.Generator(), np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
    run.extra |= {str(number): generator for number, generator in enumerate(mine)}

    def loss_fn(logits, y):
        noise = torch.rand((), generator=mine[0]) + sum(one.random() for one in mine[1:])
        return F.cross_entropy(logits * noise, y)

    run.loss_fn = loss_fn


FOUND = (
    *(loss_module, bare_tensor, head_in_a_closure, torch_scheduler, plateau, ignite_scheduler),
    *(ema_handler, old_spectral_norm, harmless_things, generators_in_extra),
)


@pytest.mark.parametrize("set_up", FOUND)
@pytest.mark.matrix
def test_it_resumes_exactly_and_silently(set_up, tmp_path):
    expected = Run(tmp_path / "whole", set_up).go()
    for iteration in (8, 14):
        Run(tmp_path / "parts", set_up).go(crash_at=iteration)
    assert_identical(Run(tmp_path / "parts", set_up).go(), expected)
    assert_identical(Run(tmp_path / "parts", set_up).go(), expected)  # and when it has finished


def changing_module(run):
    norm = nn.BatchNorm1d(3, affine=False)
    run.loss_fn = lambda logits, y: F.cross_entropy(norm(logits), y)


def own_generator(run):
    generator = torch.Generator()
    run.loss_fn = lambda logits, y: F.cross_entropy(logits * torch.rand((), generator=generator), y)


def second_optimizer(run):
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.ones(2)
    optimizer = torch.optim.RMSprop([weight])
    return lambda trainer: trainer.on(Events.ITERATION_COMPLETED)(lambda: optimizer.step())


def counter_in_a_closure(run):
    def loss_fn(logits, y):
        nonlocal calls
        calls += 1
        return F.cross_entropy(logits / (1 + calls / 10), y)

    calls, run.loss_fn = 0, loss_fn


@pytest.mark.parametrize(
    "set_up", [changing_module, own_generator, second_optimizer, counter_in_a_closure]
)
def test_so_does_what_only_a_closure_holds(set_up, tmp_path):
    test_it_resumes_exactly_and_silently(set_up, tmp_path)


def count_out_of_sight(run):
    def loss_fn(logits, y):
        losses.append(F.cross_entropy(logits / (1 + len(losses) / 10), y))
        return losses[-1]

    losses, run.loss_fn = Log(), loss_fn
    run.losses = losses


def test_state_that_nobody_can_find_shows_in_the_losses(tmp_path):
    (first := Run(tmp_path, count_out_of_sight)).go(crash_at=9)
    with pytest.warns(UserWarning, match="Some state was not saved") as caught:
        (second := Run(tmp_path, count_out_of_sight)).go()
    now, before = second.losses[0].item(), first.losses[5].item()
    (said,) = (str(each.message) for each in caught)
    assert (
        f"at iteration 6 the loss is {now:.7g}, and before the restart it was {before:.7g}" in said
    )


class Forgetful(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.bias.data.zero_()


def test_a_tensor_that_does_not_come_back_is_named(tmp_path):
    def set_up(run):
        run.model = nn.Sequential(Forgetful(4, 3))

    Run(tmp_path, set_up).go(crash_at=6)
    with pytest.warns(UserWarning, match=r"model/0\.bias did not come back as it was saved"):
        Run(tmp_path, set_up).go()


class Stage:
    def __init__(self):
        self.name, self.recent, self.seen, self.files = "warm-up", deque(maxlen=20), set(), []

    def __call__(self, engine):
        self.recent.append(engine.state.iteration)
        self.seen.add(engine.state.iteration)
        if engine.state.iteration == 3:
            self.name, self.files = "main", ["first.pt"]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Seen(Metric):
    """Like most that users write, it does not declare its sums to Ignite."""

    def reset(self):
        self.count, self.pairs = 0, Counter()

    def update(self, output):
        self.count += 8
        self.pairs.update([(0, self.count % 16)])

    def compute(self):
        return self.count + self.pairs[0, 0]


def with_texts_and_sets(trainer):
    trainer.add_event_handler(Events.ITERATION_COMPLETED, stage := Stage())
    return stage.state_dict


def with_a_metric(trainer):
    Seen().attach(trainer, "seen")
    totals = []
    trainer.on(Events.EPOCH_COMPLETED)(lambda: totals.append(trainer.state.metrics["seen"]))
    return lambda: totals


def with_ignites_metric_that_declares_no_sums(trainer):
    def sentences(loss):
        return [list(str(float(loss)))], [[list("0.123456789")]]

    Bleu(1, output_transform=sentences).attach(trainer, "bleu")
    scores = []
    trainer.on(Events.EPOCH_COMPLETED)(lambda: scores.append(float(trainer.state.metrics["bleu"])))
    return lambda: scores


def with_dicts(trainer):
    labels, losses, waiting = Counter(), {}, {"a": 1}

    @trainer.on(Events.ITERATION_COMPLETED)
    def note(engine):
        labels.update(engine.state.batch[1].numpy())
        losses[engine.state.epoch, engine.state.iteration] = float(engine.state.output)
        if engine.state.iteration == 2:
            waiting["b"] = waiting.pop("a")

    return lambda: (labels, losses, waiting)


@pytest.mark.parametrize(
    "attach",
    [with_texts_and_sets, with_a_metric, with_ignites_metric_that_declares_no_sums, with_dicts],
)
def test_the_scripts_own_records_come_back_whole(attach, tmp_path):
    def records(folder, crash_at=None):
        run = Run(tmp_path / folder, lambda _: None)
        read = attach(run.trainer)
        run.go(crash_at)
        return read()

    records("parts", crash_at=7)
    assert records("parts") == records("whole")


def test_neither_a_metrics_words_nor_long_keys_are_stored(tmp_path):
    class Words(Seen):
        def update(self, output):
            self.pairs.update([f"patient{len(self.pairs)}"])

    run, rows = Run(tmp_path, lambda _: None), {}
    Words().attach(run.trainer, "words")

    @run.trainer.on(Events.ITERATION_COMPLETED)
    def note(engine):
        rows[(0x1234567, 2, 3, engine.state.iteration)] = 1

    run.go(crash_at=7)
    [stored] = (path.read_bytes() for path in tmp_path.glob("*5.pt"))
    restart = Run(tmp_path, lambda _: None)
    Words().attach(restart.trainer, "words")
    with pytest.warns(UserWarning, match="'Words.pairs' did not come back"):
        restart.go()
    assert b"patient" not in stored
    assert (0x1234567).to_bytes(4, "little") not in stored


def test_rows_of_earlier_batches_are_not_stored_as_lists(tmp_path):
    run, rows = Run(tmp_path, lambda _: None), []

    @run.trainer.on(Events.ITERATION_COMPLETED(once=2))
    def note(engine):
        rows.extend(engine.state.batch[0][:3].tolist())

    run.go(crash_at=7)
    [stored] = (path.read_bytes() for path in tmp_path.glob("*5.pt"))
    assert struct.pack(">d", rows[0][0]) not in stored
