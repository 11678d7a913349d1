import copy

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.processes import on_ranks
from tests.support import CountOperations, Kill, Log, assert_identical, joined, plain_loop

ENGINES = [tb.create_trainer, create_supervised_trainer]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


def regression(count=40, bad=(), seed=1, size=8):
    x = torch.randn(count, size, 4, generator=torch.Generator().manual_seed(seed))
    y = x[..., :1] - x[..., 1:2]
    for batch, row in bad:
        y[batch, row] += 300
    return list(zip(x, y, strict=True))


def train(make, data, *handlers, optimizer=torch.optim.Adam, device="cpu"):
    model = network().to(device)
    optimizer = optimizer(model.parameters(), 0.01)
    trainer = make(model, optimizer, nn.MSELoss(), device)
    for handler in handlers:
        handler.attach(trainer)
    trainer.run(data)
    return model, optimizer


@pytest.mark.parametrize("place", [0, 20, 31])
def test_a_corrupt_batch_stays_out_of_an_averages_batch_norm(place):
    data = regression(32)
    refit = [(1000 * x if at == place else x, y) for at, (x, y) in enumerate(data)]
    ema = tb.EMA(0.9, refit_data=refit)
    train(tb.create_trainer, data, ema, tb.SkipSpikes())
    expected = copy.deepcopy(ema.model)
    torch.optim.swa_utils.update_bn(data[:place] + data[place + 1 :], expected)
    torch.testing.assert_close(ema.model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("make", ENGINES)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop])
def test_the_run_is_the_one_without_the_bad_batches(make, kind, device):
    data = regression(bad=[(15, 2), (17, 0), (18, 5), (30, 1)])
    model, optimizer = train(make, data, spikes := tb.SkipSpikes(), optimizer=kind, device=device)
    plain = network().to(device)
    rest = [
        (x.to(device), y.to(device)) for at, (x, y) in enumerate(data) if at not in (15, 17, 18, 30)
    ]
    plain_loop(plain, theirs := kind(plain.parameters(), 0.01), F.mse_loss, rest)
    assert_identical([model, optimizer], [plain, theirs])
    assert spikes.counts == {"model": {"spike": 4}}


def test_an_average_and_the_loss_scale_stay_as_they_were():
    def run(data):
        handlers = tb.SkipSpikes(), tb.EMA(0.9), tb.MixedPrecision(init_scale=2.0)
        train(tb.create_trainer, data, *handlers)
        return handlers[1].state_dict()["weights"], handlers[2].scale

    data = regression(bad=[(20, 2)])
    assert_identical(run(data), run(data[:20] + data[21:]))


def test_a_gradient_spike_with_a_usual_loss_is_dropped():
    optimizer, spikes = torch.optim.SGD((model := network()).parameters(), 0.01), tb.SkipSpikes()

    def step(engine, batch):
        optimizer.zero_grad()
        (output := model(batch[0])).register_hook(
            lambda g: g * (1e3 if engine.state.iteration == 25 else 1)
        )
        F.mse_loss(output, batch[1]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    spikes.attach(trainer := Engine(step))
    trainer.run(regression())
    assert spikes.counts == {"model": {"spike": 1}}


def test_a_lasting_change_of_level_is_accepted_after_a_few_updates():
    data = regression(30) + [(x, y + 40) for x, y in regression(30, seed=2)]
    train(tb.create_trainer, data, spikes := tb.SkipSpikes())
    assert spikes.counts == {"model": {"spike": 4}}


@pytest.mark.parametrize("make", ENGINES)
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("value", [300, torch.nan])
def test_a_skip_names_its_samples_by_their_index_in_the_data_set(make, window, value, sink, capsys):
    x, y = joined(regression(60))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).tolist()
    bad, events = {order[8 * 41 + 3], order[8 * 41 + 6]}, []
    y[list(bad)] += value
    handlers = (
        tb.SkipSpikes(on_event=events.append),
        tb.GradientAccumulation(window),
        tb.Monitor(sink),
    )
    train(make, DataLoader(TensorDataset(x, y), 8, sampler=order), *handlers)

    [event] = events
    assert (event.code, event.iteration, set(event.samples)) == ("skip", 42, bad)
    assert sink.texts["skips"] == [(42, str(event))]
    assert sink.scalars[f"model/skips/{'spike' if value == 300 else 'non_finite'}"] == [(42, 1)]
    assert sink.scalars["model/hyperparameters/skipped_updates"][-1] == (50, 1)
    assert f"sample {min(bad)} of the data set" in capsys.readouterr().out


def test_the_skips_of_other_handlers_are_charted_too(sink):
    others = tb.GradientAccumulation(3, drop_last=True), tb.MixedPrecision(init_scale=2**20)
    train(tb.create_trainer, regression(), spikes := tb.SkipSpikes(), tb.LossLogger(sink), *others)
    assert sink.scalars["model/skips/incomplete"] == [(40, 1)]
    assert len(sink.scalars["model/skips/overflow"]) == spikes.counts["model"]["overflow"] > 0


def test_beside_fp16_it_makes_no_further_read():
    def reads(*handlers):
        with CountOperations() as counter:
            train(tb.create_trainer, regression(), tb.MixedPrecision(init_scale=2), *handlers)
        return counter.reads

    assert reads(tb.SkipSpikes()) == reads() > 0


@pytest.mark.parametrize("handler", [tb.SkipSpikes, tb.Doctor])
def test_a_failing_on_event_is_one_warning_and_its_draws_change_nothing(handler):
    def fails(event):
        calls.append(torch.rand(3))
        raise ConnectionError("no chat")

    def run(on_event):
        data = regression(80, bad=[(60, 0), (70, 0)])
        return train(tb.create_trainer, data, handler(on_event=on_event))[0], torch.get_rng_state()

    calls = Log()
    with pytest.warns(UserWarning, match="on_event .* has failed") as caught:
        outcome = run(fails)
    assert len(calls) >= sum("on_event" in str(warning.message) for warning in caught) == 1
    assert_identical(outcome, run(None))


def test_nan_without_end_stops_the_run():
    with pytest.raises(RuntimeError, match="non-finite 100 times in a row"):
        train(tb.create_trainer, [(x * torch.nan, y) for x, y in regression(120)], tb.SkipSpikes())


@pytest.mark.filterwarnings("error:A resumed run")
def test_a_restart_drops_the_same_updates(tmp_path):
    class Crash(tb.Handler):
        def register(self, engine):
            self.listen(engine, Events.ITERATION_STARTED(once=23), self.crash)

        def crash(self, engine):
            raise Kill

    data = regression(20) + [(x, y + 40) for x, y in regression(20, seed=2)]
    with pytest.raises(Kill):
        train(tb.create_trainer, data, tb.SkipSpikes(), tb.AutoResume(tmp_path, every=2), Crash())
    resumed = train(tb.create_trainer, data, tb.SkipSpikes(), tb.AutoResume(tmp_path, every=2))
    assert_identical(resumed, train(tb.create_trainer, data, tb.SkipSpikes()))


def test_a_spike_right_after_a_restart_is_not_put_down_to_the_weights_of_classes(tmp_path):
    data = [(x, x[:, :3].argmax(1)) for x in torch.randn(40, 64, 4)]

    def dropped(epochs, folder):
        torch.manual_seed(0)
        model, incidents = nn.Linear(4, 3), Log()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        trainer = tb.create_trainer(model, optimizer, nn.CrossEntropyLoss(reduction="sum"))
        trainer.on(Events.ITERATION_STARTED(once=41))(
            lambda: setattr(trainer.state, "batch", (-3 * data[0][0], data[0][1]))
        )
        for handler in (tb.SkipSpikes(on_event=incidents.append), tb.AutoResume(folder)):
            handler.attach(trainer)
        trainer.run(data, max_epochs=epochs)
        return [incident.iteration for incident in incidents]

    assert dropped(1, tmp_path / "parts") == []
    assert dropped(2, tmp_path / "parts") == dropped(2, tmp_path / "whole") == [41]


def on_two_ranks(rank, folder):
    def run(data, *handlers):
        model = DistributedDataParallel(network())
        trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.01), F.mse_loss)
        for handler in handlers:
            handler.attach(trainer)
        trainer.run(data)
        return list(model.parameters())

    data, events = regression(bad=[(20, 3)] * rank, seed=rank), []
    assert_identical(run(data, tb.SkipSpikes(on_event=events.append)), run(data[:20] + data[21:]))
    assert ["position 3 in batch 21" in str(event) for event in events] == [True] * (rank == 0)


@pytest.mark.slow
def test_a_spike_on_one_rank_is_dropped_on_all(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]


@pytest.mark.parametrize(
    ("handler", "factor"), [(tb.SkipSpikes, 1e3), (tb.SkipNonFinite, torch.nan)]
)
def test_a_teacher_in_the_step_forgets_the_batch_too(handler, factor):
    def teacher_after(data):
        model, teacher = nn.Linear(4, 1), network().requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step(engine, batch):
            optimizer.zero_grad()
            F.mse_loss(model(batch[0]), teacher(batch[0])).backward()
            optimizer.step()

        handler().attach(trainer := Engine(step))
        trainer.run(data)
        return teacher

    data = regression()
    bad = factor * data[0][0], data[0][1]
    assert_identical(teacher_after([*data[:30], bad, *data[30:]]), teacher_after(data))


@pytest.mark.parametrize(("before", "is_dropped"), [(12, False), (128, True)])
def test_a_modest_rise_is_a_spike_only_once_the_usual_range_is_known(before, is_dropped):
    model = nn.Linear(1, 1)
    trainer = tb.create_trainer(
        model, torch.optim.SGD(model.parameters(), 0.1), lambda output, y: (0 * output + y).mean()
    )
    (handler := tb.SkipSpikes()).attach(trainer)
    trainer.run([(torch.ones(4, 1), torch.full((4, 1), y)) for y in [1.0] * before + [2.0]])
    assert bool(handler.counts) == is_dropped


def one_of_many(rows):
    return torch.where(rows[:, 0] > 2.9, 3, rows[:, 1:].argmax(1))


HEAVY = torch.tensor([1.0, 1, 1, 500])
RARE = {
    "binary": (1, nn.BCEWithLogitsLoss(pos_weight=HEAVY[3]), lambda x: (x[:, :1] > 2.9).float()),
    "many classes": (4, nn.CrossEntropyLoss(HEAVY), one_of_many),
    "summed": (4, nn.CrossEntropyLoss(HEAVY, reduction="sum"), one_of_many),
    "written out": (
        4,
        lambda output, y: (HEAVY[y] * F.cross_entropy(output, y, reduction="none")).mean(),
        one_of_many,
    ),
    "several labels": (
        4,
        nn.BCEWithLogitsLoss(pos_weight=HEAVY),
        lambda x: (x > torch.tensor([0, 0, 0, 2.9])).float(),
    ),
}


@pytest.mark.parametrize("make", ENGINES)
@pytest.mark.parametrize("task", RARE)
def test_a_rare_class_that_weighs_much_is_learnt_and_a_corrupt_batch_is_not(task, make):
    outputs, loss_fn, labels_of = RARE[task]
    data = [(rows, labels_of(rows)) for rows in torch.randn(200, 32, 4)]

    def weights(data, *handlers):
        torch.manual_seed(0)
        model = nn.Linear(4, outputs)
        trainer = make(model, torch.optim.Adam(model.parameters(), 0.01), loss_fn)
        for handler in handlers:
            handler.attach(trainer)
        trainer.run(data)
        return model

    corrupt = 1e4 * torch.randn(32, 4), data[0][1]
    assert_identical(weights([*data[:150], corrupt, *data[150:]], tb.SkipSpikes()), weights(data))


@pytest.mark.parametrize("task", ["binary", "many classes"])
@pytest.mark.parametrize("side", [4, 384], ids=["whole", "thinned"])
@pytest.mark.matrix
def test_so_it_is_with_a_rare_class_of_pixels(task, side):
    outputs, loss_fn, _ = RARE[task]
    x, incidents = torch.randn(8, 1, side, side), Log()
    usual = torch.zeros(8, 1, side, side) if outputs == 1 else torch.zeros(8, side, side).long()
    rare = usual.clone()
    rare[0, ..., : side // 2] = 1 if outputs == 1 else 3
    model = nn.Conv2d(1, outputs, 1)
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.2), loss_fn)
    tb.SkipSpikes(history=10, on_event=incidents.append).attach(trainer)
    trainer.run([(x, usual)] * 14 + [(1e4 * x, usual), (x, rare)])
    assert [incident.iteration for incident in incidents] == [15]


@pytest.mark.parametrize("length", [4, 9])
@pytest.mark.parametrize("shift", [0, 1])
def test_so_it_is_with_a_rare_class_of_tokens(length, shift):
    def loss_fn(scores, y):
        return F.cross_entropy(scores[:, : length - shift].movedim(2, 1), y[:, shift:], HEAVY)

    x, model, incidents = torch.randn(8, length, 4), nn.Linear(4, 4), Log()
    usual = (x[..., 0] > 0).long().roll(shift, 1)
    rare = usual.clone()
    rare[0, 2] = 3
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 1), loss_fn)
    tb.SkipSpikes(history=10, on_event=incidents.append).attach(trainer)
    trainer.run([(x, usual)] * 14 + [(-1e4 * x, usual), (x, rare)])
    assert [incident.iteration for incident in incidents] == [15]


def test_so_it_is_if_the_model_returns_more_than_its_scores():
    class WithFeatures(nn.Linear):
        def forward(self, x):
            return {"features": x, "out": super().forward(x)}

    _, loss_fn, labels_of = RARE["binary"]
    optimizer = torch.optim.Adam((model := WithFeatures(4, 1)).parameters(), 0.01)
    trainer = create_supervised_trainer(model, optimizer, lambda out, y: loss_fn(out["out"], y))
    (handler := tb.SkipSpikes()).attach(trainer)
    trainer.run([(rows, labels_of(rows)) for rows in torch.randn(200, 32, 4)])
    assert not handler.counts


def test_wrong_labels_under_a_steep_loss_are_not_taken_for_heavy_classes():
    x, model, incidents = 3 * torch.randn(200, 32, 4), nn.Linear(4, 1), Log()
    x[..., 0] += 2 * x[..., 0].sign()
    y = (x[..., :1] > 0).float()
    y[180] = 1 - y[180]
    trainer = tb.create_trainer(
        model,
        torch.optim.Adam(model.parameters(), 0.02),
        lambda scores, labels: (1 - scores * (2 * labels - 1)).relu().square().mean(),
    )
    tb.SkipSpikes(on_event=incidents.append).attach(trainer)
    trainer.run(list(zip(x, y, strict=True)))
    assert [incident.iteration for incident in incidents] == [181]


def test_corrupt_inputs_beside_a_rare_class_are_dropped():
    x, model, incidents = torch.randn(60, 32, 4), nn.Linear(4, 1), Log()
    y = torch.zeros(60, 32, 1).index_fill(1, torch.tensor(0), 1)
    x[50] *= 1e4
    trainer = tb.create_trainer(
        model, torch.optim.SGD(model.parameters(), 0.1), nn.BCEWithLogitsLoss()
    )
    tb.SkipSpikes(on_event=incidents.append).attach(trainer)
    trainer.run(list(zip(x, y, strict=True)))
    assert [incident.iteration for incident in incidents] == [51]


@pytest.mark.parametrize("kind", ["uint16", "sparse"])
def test_labels_of_any_type_are_saved(kind, tmp_path):
    def loss_fn(scores, y):
        return nn.functional.binary_cross_entropy_with_logits(scores, y.to_dense().float())

    y = torch.randint(2, (8, 3))
    y = y.to(torch.uint16) if kind == "uint16" else y.float().to_sparse()
    model = nn.Linear(4, 3)
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
    tb.SkipSpikes().attach(trainer)
    tb.AutoResume(tmp_path).attach(trainer)
    trainer.run([(torch.randn(8, 4), y)] * 2)
    assert [path.name for path in tmp_path.glob("*.pt")] == ["checkpoint-000000002.pt"]
