import itertools
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import EarlyStopping
from ignite.metrics import Accuracy, ConfusionMatrix, MetricGroup
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ignite_tb_ext as tb
from tests.contracts.scenario import Augmented, Scenario
from tests.support import Kill, Log, assert_identical, batches, mlp, mostly_slow, sgd

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


def crash(engine):
    raise Kill


def go(folder, set_up, stop=None, every=1, **length):
    """`set_up(run)` changes the scenario, and may return `extra`. `stop` is `(event, action)`."""
    run, seen = Scenario(folder), Log()
    tb.AutoResume(folder, every=every, extra=set_up(run)).attach(run.trainer)
    run.trainer.on(Events.ITERATION_COMPLETED)(
        lambda e: seen.append((e.state.epoch, e.state.iteration))
    )
    run.trainer.on(Events.EPOCH_COMPLETED)(lambda e: seen.append(e.state.epoch))
    if stop is not None:
        run.trainer.add_event_handler(*stop)
    try:
        run.trainer.run(run.loader, **(length or {"max_epochs": 3}))
    except Kill:
        assert stop is not None
    return run.outcome(), list(seen)


def assert_resumes(folder, set_up, iterations=(1, 4, 6, 7, 12, 17), **length):
    expected, events = go(folder / "whole", set_up, every=1000, **length)
    for iteration in iterations:
        stop = Events.ITERATION_STARTED(once=iteration + 1), crash
        _, before = go(folder / str(iteration), set_up, stop, every=iteration, **length)
        outcome, after = go(folder / str(iteration), set_up, every=1000, **length)
        assert_identical(outcome, expected)
        assert after == events[len(events) - len(after) :]
        assert [each for each in before + after if isinstance(each, tuple)] == [
            each for each in events if isinstance(each, tuple)
        ]


def test_state_behind_a_built_in_method_is_restored(tmp_path):
    def set_up(run):
        draw, recent = random.Random(0).random, []
        add, count = recent.append, recent.__len__

        @run.trainer.on(Events.ITERATION_STARTED)
        def change_rate():
            add(0)
            run.optimizer.param_groups[0]["lr"] = 0.1 * draw() / count()

    assert_resumes(tmp_path, set_up, iterations=(4, 7))


def with_loader(make):
    def set_up(run):
        run.loader = make(Augmented(24))

    return set_up


class Stream(IterableDataset):
    """No length, and shuffled by a global stream at the start of each pass."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        order = random.sample(range(len(self.samples)), len(self.samples))
        return (self.samples[index] for index in order)


def own_generator():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True),
    "own generator": lambda data: DataLoader(data, 4, shuffle=True, generator=own_generator()),
    "sampler's generator": lambda data: DataLoader(
        data, 4, sampler=WeightedRandomSampler([1.0] * 24, 24, generator=own_generator())
    ),
    "set_epoch": lambda data: DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0)),
    "list": lambda data: list(DataLoader(data, 4)),
    "unknown length": lambda data: DataLoader(Stream(data), 4),
    "stateful, weighted": lambda data: StatefulDataLoader(
        data, 4, sampler=WeightedRandomSampler([1.0] * 24, 24)
    ),
    "stateful": lambda data: StatefulDataLoader(data, 4, shuffle=True),
}


@pytest.mark.parametrize(
    "length", [{"max_epochs": 3}, {"max_epochs": 5, "epoch_length": 4}], ids=str
)
@pytest.mark.parametrize("kind", mostly_slow(LOADERS, quick=["shuffled"]))
def test_kinds_of_data(kind, length, tmp_path):
    assert_resumes(tmp_path, with_loader(LOADERS[kind]), **length)


def test_an_epoch_that_is_longer_than_the_data(tmp_path):
    assert_resumes(tmp_path, with_loader(LOADERS["shuffled"]), max_epochs=2, epoch_length=10)


def test_an_endless_iterator_and_max_iters(tmp_path):
    set_up = with_loader(lambda data: itertools.cycle(list(DataLoader(data, 4))))
    assert_resumes(tmp_path, set_up, max_iters=19)


@pytest.mark.slow
@pytest.mark.parametrize(
    "length", [{"max_epochs": 3}, {"max_epochs": 4, "epoch_length": 4}], ids=str
)
def test_loader_workers(length, tmp_path):
    set_up = with_loader(lambda data: DataLoader(data, 4, shuffle=True, num_workers=2))
    assert_resumes(tmp_path, set_up, (4, 6, 9), **length)


def test_a_loader_with_its_own_state_is_not_replayed(tmp_path):
    loaded = Log()

    class Counting(Augmented):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    set_up = with_loader(lambda data: StatefulDataLoader(Counting(24), 4))
    go(tmp_path, set_up, (Events.ITERATION_STARTED(once=5), crash), max_epochs=1)
    loaded.clear()
    go(tmp_path, set_up, max_epochs=1)
    assert loaded == [*range(4), *range(16, 24)]  # the first batch tells whether the data fits


@pytest.mark.parametrize("options", [{}, {"flat_master": True}], ids=str)
@pytest.mark.matrix
def test_master_weights_in_mid_window(options, tmp_path):
    def set_up(run):
        tb.MixedPrecision(
            init_scale=2**18, growth_interval=2, master_weights=True, **options
        ).attach(run.trainer)
        tb.GradientAccumulation(4).attach(run.trainer)

    assert_resumes(tmp_path, set_up)


@pytest.mark.slow
def test_phases_with_their_own_data_and_optimizers_under_all_recipes(tmp_path):
    def set_up(run):
        other = DataLoader(Augmented(10), 2, shuffle=True)
        phases = [tb.Phase(0.5), tb.Phase(1.4, other, sgd(run.model)), tb.Phase(1.5)]
        precision = tb.MixedPrecision(init_scale=256, master_weights=True)
        averaging = tb.WeightAveraging(2, run.evaluator, run.valid_loader)
        for handler in (
            tb.Phases(phases),
            precision,
            tb.GradientAccumulation(2),
            tb.Mixup(),
            averaging,
        ):
            handler.attach(run.trainer)

    assert_resumes(tmp_path, set_up, range(1, 19), max_epochs=1)


@pytest.mark.parametrize("event", [Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.STARTED])
@pytest.mark.matrix
def test_a_scheduler_in_extra_steps_once_although_ignite_fires_its_event_again(event, tmp_path):
    def set_up(run):
        schedule = torch.optim.lr_scheduler.MultiStepLR(run.optimizer, [1, 2, 3], 0.5)
        run.trainer.on(event)(lambda: (schedule.step(), torch.rand(1)))
        return {"scheduler": schedule}

    with (
        pytest.warns(UserWarning, match="lr_scheduler.step")
        if event != Events.EPOCH_COMPLETED
        else nullcontext()
    ):
        assert_resumes(tmp_path, set_up)


def test_what_the_run_has_changed_on_the_model_comes_back(tmp_path):
    def set_up(run):
        @run.trainer.on(Events.ITERATION_COMPLETED(once=3))
        def change():
            run.model.body.frozen_norm.requires_grad_()
            run.model.body.dropout.p = 0.6

    assert_resumes(tmp_path, set_up)


def test_an_epoch_that_the_user_cuts_short(tmp_path):
    def set_up(run):
        run.trainer.on(Events.ITERATION_COMPLETED(once=4))(lambda e: e.terminate_epoch())

    assert_resumes(tmp_path, set_up, (3, 4, 5, 10))


def test_ignites_trainer_with_its_own_accumulation(tmp_path):
    def set_up(run):
        run.trainer = create_supervised_trainer(
            run.model, run.optimizer, run.loss_fn, gradient_accumulation_steps=4
        )
        tb.Monitor(tb.MemorySink(), run.model, run.optimizer).attach(run.trainer)

    assert_resumes(tmp_path, set_up)


@pytest.mark.parametrize(
    "event",
    [Events.ITERATION_COMPLETED(once=n) for n in (4, 6, 18)] + [Events.EPOCH_COMPLETED(once=1)],
)
@pytest.mark.matrix
def test_terminate_saves_and_the_next_run_goes_on(event, tmp_path):
    def set_up(run):
        tb.GradientAccumulation(3).attach(run.trainer)
        schedule = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        run.trainer.on(Events.EPOCH_COMPLETED)(lambda: schedule.step())
        return {"scheduler": schedule}

    expected, events = go(tmp_path / "whole", set_up, every=1000)
    _, before = go(tmp_path / "parts", set_up, (event, lambda e: e.terminate()), every=1000)
    outcome, after = go(tmp_path / "parts", set_up, every=1000)
    assert_identical(outcome, expected)
    assert before + after == events


@pytest.mark.parametrize(("unit", "short", "long"), [("max_epochs", 2, 3), ("max_iters", 8, 15)])
def test_a_finished_run_trains_nothing_and_a_longer_one_goes_on(unit, short, long, tmp_path):
    def run(folder, length):
        return go(tmp_path / folder, lambda run: None, every=1000, **{unit: length})

    finished, before = run("parts", short)
    assert_identical(run("parts", short), (finished, []))
    (outcome, after), (expected, events) = run("parts", long), run("whole", long)
    assert_identical(outcome, expected)
    assert before + after == events


def test_a_gan(tmp_path, device):
    def run(folder, crash_at=None):
        torch.manual_seed(0)
        nets = [nn.Sequential(nn.BatchNorm1d(4), mlp(4, n)).to(device) for n in (4, 1)]
        optimizers = [torch.optim.Adam(net.parameters()) for net in nets]
        trainer = tb.create_gan_trainer(
            *nets, *optimizers, device, latent_dim=4, loss="wasserstein", critic_steps=2
        )
        for handler in (tb.GradientAccumulation(2), tb.AutoResume(tmp_path / folder, every=1)):
            handler.attach(trainer)
        if crash_at:
            trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at), crash)
        trainer.run(DataLoader(torch.randn(40, 4), 4, shuffle=True))
        return [*nets, *optimizers]

    with pytest.raises(Kill):
        run("parts", crash_at=4)
    assert_identical(run("parts"), run("whole"))


class MovingAverage:
    """As users write them: it keeps the tensors that it is given."""

    def __init__(self, weight):
        self.weight, self.mean, self.count = weight, weight.detach().clone(), torch.zeros(1)

    def update(self):
        self.mean.lerp_(self.weight.detach(), 0.5)
        self.count += torch.ones(1)

    def state_dict(self):
        return {"tensors": [self.mean, self.count]}

    def load_state_dict(self, state):
        self.mean, self.count = state["tensors"]


@pytest.mark.parametrize("kind", ["metrics", "extra", "user key"])
def test_the_users_tensors_come_back_on_their_device(kind, tmp_path, device):
    def run(folder, crash_at=None):
        model = mlp().to(device)
        trainer = tb.create_trainer(
            model, sgd(model), F.cross_entropy, device, output_transform=lambda x, y, z, _: (z, y)
        )
        state, average = trainer.state, MovingAverage(model[0].bias)
        state.total = torch.zeros(8, device=device)
        if kind == "metrics":
            (1 - Accuracy(device=device)).attach(trainer, "error")
            MetricGroup({"matrix": ConfusionMatrix(3, device=device)}).attach(trainer, "group")
        elif kind == "extra":
            trainer.add_event_handler(Events.ITERATION_COMPLETED, average.update)
        else:
            trainer.state_dict_user_keys.append("total")
            trainer.on(Events.ITERATION_COMPLETED)(lambda: state.total.add_(model[0].bias.detach()))
        tb.AutoResume(tmp_path / folder, every=1, extra={"average": average}).attach(trainer)
        if crash_at:
            trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at), crash)
        trainer.run(batches())
        return [state.metrics, average, state.total]

    with pytest.raises(Kill):
        run("parts", crash_at=3)
    assert_identical(run("parts"), run("whole"))


@pytest.mark.parametrize("penalty", [0, 1])
@pytest.mark.parametrize("crash_at", [5, 7])
def test_a_trainers_weighted_mean_covers_the_whole_of_a_resumed_epoch(penalty, crash_at, tmp_path):
    def loss_fn(scores, y):
        loss = F.cross_entropy(scores, y, ignore_index=0)
        return loss + scores.square().mean() if penalty else loss

    def run(crash_at=99):
        model = mlp()
        trainer = tb.create_trainer(
            model, sgd(model), F.cross_entropy, output_transform=lambda x, y, z, _: (z.detach(), y)
        )
        tb.WeightedMean(loss_fn).attach(trainer, "mean")
        tb.AutoResume(tmp_path, every=1).attach(trainer)
        trainer.on(Events.ITERATION_COMPLETED)(lambda: seen.append(trainer.state.output))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at), crash)
        return trainer.run(batches(), max_epochs=2).metrics["mean"]

    seen = Log()
    with pytest.raises(Kill):
        run(crash_at)
    found = run()
    assert found == pytest.approx(loss_fn(*map(torch.cat, zip(*seen[4:], strict=True))).item())


class Lazy(nn.Module):
    """Its weights get their shape, and its hidden state its tensor, from the first batch."""

    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(3)
        self.register_buffer("hidden", None)

    def forward(self, x):
        output = self.layer(x.flatten(1)) + (0 if self.hidden is None else self.hidden)
        self.hidden = output.detach().mean(0)
        return output


def test_lazy_layers_and_a_buffer_that_starts_empty(tmp_path):
    def set_up(run):
        model = run.model.lazy = Lazy()
        run.trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)

    assert_resumes(tmp_path, set_up, (4,))


def torch_scheduler(run):
    torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)


def adding_a_group(run):
    group = {"params": [nn.Parameter(torch.ones(1))]}
    run.trainer.on(Events.EPOCH_STARTED(once=2))(lambda: run.optimizer.add_param_group(group))


@pytest.mark.parametrize(
    ("set_up", "reason"),
    [
        (adding_a_group, "has come or gone"),
        (torch_scheduler, "extra="),
    ],
)
def test_a_known_limit_is_said_once(set_up, reason, tmp_path):
    with pytest.warns(UserWarning, match=reason) as caught:
        go(tmp_path, set_up)
    assert sum("resumed run" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("every", [1, 1000], ids=["regular", "unforeseen"])
def test_data_with_randomness_of_its_own_is_found_out(every, tmp_path):
    class Unseeded(Augmented):
        def __getitem__(self, index):
            return self.images[index] + random.Random().random(), self.labels[index]

    set_up = with_loader(lambda data: DataLoader(Unseeded(24), 4))
    go(tmp_path, set_up, (Events.ITERATION_COMPLETED(once=3), lambda e: e.terminate()), every)
    with pytest.warns(UserWarning, match="another batch than before"):
        go(tmp_path, set_up)


def test_a_second_run_in_one_script_keeps_what_was_changed_between_them(tmp_path):
    def fine_tune(saving):
        run = Scenario(tmp_path)
        if saving:
            tb.AutoResume(tmp_path).attach(run.trainer)
        run.model.body.requires_grad_(False)
        run.run(epochs=1)
        run.model.body.requires_grad_(True)
        run.optimizer.param_groups[0]["lr"] = 0.1
        return run.run(epochs=2).outcome()

    assert_identical(fine_tune(saving=True), fine_tune(saving=False))


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    def set_up(run):
        stopper = EarlyStopping(1, lambda engine: -engine.state.epoch, run.trainer)
        run.trainer.add_event_handler(Events.EPOCH_COMPLETED, stopper)

    stopped, events = go(tmp_path, set_up, max_epochs=9)
    assert events[-1] == 2
    assert_identical(go(tmp_path, set_up, max_epochs=9), (stopped, []))


@pytest.mark.parametrize("every", [6, 7])
def test_data_that_was_replaced_for_good_is_missed(every, tmp_path):
    def set_up(run):
        other = DataLoader(Augmented(24), 4)
        run.trainer.on(Events.EPOCH_COMPLETED(once=1))(lambda engine: engine.set_data(other))

    go(tmp_path, set_up, (Events.ITERATION_STARTED(once=every + 1), crash), every)
    with pytest.warns(UserWarning, match="set_data had replaced the data"):
        go(tmp_path, set_up)
