"""Remedies that have to do better than the run as it is, or than the last remedy."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests.processes import on_ranks
from tests.support import Kill, Log, assert_identical

pytestmark = pytest.mark.filterwarnings("error:A resumed run")

STRETCH, RATE = range(160, 200), 12.0


def batches(change=None, places=STRETCH, seed=0):
    x = torch.randn(300, 32, 4, generator=torch.Generator().manual_seed(seed))
    data = [(rows, rows[:, :3].argmax(1)) for rows in x]
    return [change(*pair) if change and at in places else pair for at, pair in enumerate(data, 1)]


def one_class(x, y):
    return x, torch.zeros_like(y)


def at_random(x, y):
    return x, y.flip(0)


def other_task(x, y):
    return x, (y + 1) % 3


def parts(rate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    return model, torch.optim.SGD(model.parameters(), rate, 0.5)


def plain(data, rate=0.2, without=()):
    model, optimizer = parts(rate)
    for at, (x, y) in enumerate(data, 1):
        if at not in without:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


def healed(folder, data, rate=0.2, make=create_supervised_trainer, crash_at=9999, wrap=None):
    (model, optimizer), incidents = parts(rate), Log()
    trainer = make(wrap(model) if wrap else model, optimizer, F.cross_entropy)
    tb.AutoResume(folder, every=50).attach(trainer)
    (recover := tb.Recover(on_event=incidents.append)).attach(trainer)

    @trainer.on(Events.ITERATION_STARTED(once=crash_at))
    def crash():
        raise Kill

    trainer.run(data)
    return model, [incident.code for incident in incidents], recover.journal.adopted


@pytest.mark.parametrize("make", [create_supervised_trainer, tb.create_trainer])
def test_a_stretch_that_teaches_nothing_is_left_out(make, tmp_path):
    model, codes, _ = healed(tmp_path, data := batches(one_class), make=make)
    assert codes == ["rollback", "recovered"]
    assert_identical(model, plain(data, without=STRETCH))


@pytest.mark.parametrize("crash_at", [190, 280])
def test_a_restart_leaves_out_the_same_stretch(crash_at, tmp_path):
    with pytest.raises(Kill):
        healed(tmp_path, data := batches(one_class), crash_at=crash_at)
    assert_identical(healed(tmp_path, data)[0], plain(data, without=STRETCH))


@pytest.mark.parametrize(
    "data",
    [batches(other_task), batches(other_task, range(160, 301)), batches(one_class, range(60, 110))],
    ids=["another task", "for good", "as long as the rest"],
)
def test_other_changes_of_the_data_are_learnt(data, tmp_path):
    model, codes, _ = healed(tmp_path, data)
    assert codes == []
    assert_identical(model, plain(data))


def test_a_stretch_stays_if_the_run_is_no_better_without_it(tmp_path):
    data = batches(one_class)[:199] + batches(other_task, range(301))[199:]
    model, codes, _ = healed(tmp_path, data)
    assert codes == ["rollback", "no_remedy"]
    assert_identical(model, plain(data))


def test_a_rate_that_diverges_from_the_start_is_halved_until_that_gains_no_more(tmp_path):
    model, codes, [remedy] = healed(tmp_path, data := batches(), rate=RATE)
    assert codes[-1] == "recovered"
    assert_identical(model, plain(data, RATE * remedy.rate))

    def loss(rate):
        return F.cross_entropy(plain(data, rate)(x := torch.randn(999, 4)), x[:, :3].argmax(1))

    assert loss(RATE * remedy.rate) < 0.15 < loss(RATE / 4)


def test_a_model_that_learns_nothing_gets_a_rate_at_which_it_does(tmp_path):
    def train(*handlers):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU())
        model.extend([nn.Linear(8, 3), nn.Tanh()])
        optimizer = torch.optim.Adam(model.parameters(), 1.0)
        trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
        for handler in handlers:
            handler.attach(trainer)
        return trainer.run(batches()).output

    incidents = Log()
    loss = train(tb.AutoResume(tmp_path), tb.Recover(on_event=incidents.append))
    assert "learnt nothing" in incidents[0].message
    assert loss < 0.5 < 1 < train()


def test_a_run_that_no_rate_helps_goes_on_as_it_was(tmp_path):
    model, codes, _ = healed(tmp_path, data := batches(at_random, range(301)))
    assert codes == ["rollback"] * 5 + ["no_remedy"]
    assert_identical(model, plain(data))


def test_early_stopping_in_a_try_does_not_end_the_run_there(tmp_path):
    def train(folder, *handlers):
        model, optimizer = parts(0.2)
        trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
        evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
        # Only the unchanged run keeps getting better at this.
        tb.Validate(evaluator, data[:1], every_updates=10).attach(trainer)
        evaluator.add_event_handler(Events.COMPLETED, score, trainer, handlers)
        for handler in (tb.KeepBest(folder, patience=3), *handlers):
            handler.attach(trainer)
        trainer.run(data)
        return model

    def score(evaluator, trainer, handlers):
        is_tried = handlers and handlers[1].journal.trial
        evaluator.state.metrics["loss"] = 1.0 if is_tried else -trainer.state.iteration

    data = batches(at_random, range(301))
    model = train(tmp_path / "best", tb.AutoResume(tmp_path / "saved"), tb.Recover())
    assert_identical(model, plain(data))
    assert [file.name for file in (tmp_path / "best").iterdir()] == ["best.pt"]


def test_tries_from_the_start_leave_one_run_in_the_logs_and_the_schedule_as_it_was(tmp_path):
    def train(folder, *handlers):
        model, optimizer = parts(0.2)
        trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
        schedule = tb.Schedule(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300), "update")
        with tb.TensorBoardSink(folder) as board, tb.CsvSink(folder / "scalars.csv") as table:
            for handler in (schedule, tb.LossLogger([board, table]), *handlers):
                handler.attach(trainer)
            trainer.run(batches(at_random, range(301)))
        names = sorted(path.name for path in folder.iterdir() if "events" not in path.name)
        return names, tb.read_run(folder).scalars, (folder / "scalars.csv").read_text()

    found = train(tmp_path / "tried", tb.AutoResume(tmp_path / "saved"), tb.Recover())
    assert found == train(tmp_path / "plain")
    assert len(tb.read_run(tmp_path / "tried").texts["recover"]) == 6


def test_a_policy_whose_loss_rises_as_it_learns_is_left_alone(tmp_path):
    def reinforce(logits, best):
        action = (policy := torch.distributions.Categorical(logits=logits)).sample()
        return -(policy.log_prob(action) * ((action == best).float() - 0.5)).mean()

    trainer, incidents = tb.create_trainer(*parts(0.2), reinforce), Log()
    tb.AutoResume(tmp_path).attach(trainer)
    tb.Recover(on_event=incidents.append).attach(trainer)
    trainer.run(batches())
    assert incidents == []


def on_two_ranks(rank, folder):
    data = batches(one_class, seed=rank)
    _, _, [remedy] = healed(folder, data, make=tb.create_trainer, wrap=DistributedDataParallel)
    assert [list(stretch) for stretch in remedy.skipped] == [[160, 199]]


@pytest.mark.slow
def test_all_ranks_leave_out_the_stretch(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]


def test_data_that_become_harder_are_left_alone(tmp_path):
    noisy = [
        (x + min(max(at - 100, 0) / 80, 1) * torch.randn_like(x), y)
        for at, (x, y) in enumerate(batches())
    ]
    model, codes, _ = healed(tmp_path, noisy)
    assert codes == []
    assert_identical(model, plain(noisy))
