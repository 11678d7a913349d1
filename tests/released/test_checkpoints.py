"""Checkpoints that released versions wrote. They must always load; never write them again."""

import io
import shutil
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.handlers import EMAHandler
from ignite.metrics import RunningAverage
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext.resume import format
from tests.contracts.scenario import Scenario
from tests.contracts.table import RIVALS, TOGETHER
from tests.contracts.test_nothing_leaks import Gate
from tests.released.keys import OBSERVER_STATE, TABLE, TRAINING_STATE
from tests.resume.test_found_state import Centres, crash
from tests.support import assert_identical, batches, joined, mlp, relative_error, sgd

FIXTURES = Path(__file__).parent / "fixtures"
SAVED_AT = 9  # in the second epoch, and in the middle of a window


def train(folder, stop_at=None, prepare=lambda trainer: None):
    """A run with every handler that has state. With `stop_at=SAVED_AT`, it wrote the fixtures."""
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1), *mlp())
    trainer = tb.create_trainer(model, torch.optim.Adam(model.parameters()), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    sink, valid = tb.MemorySink(), batches((8,))
    RunningAverage(output_transform=lambda loss: loss).attach(trainer, "running")
    tb.PredictionTable(sink, tb.views.Number(), tb.views.Label(["a", "b", "c"]), n=2).attach(
        evaluator
    )
    for handler in (
        tb.AutoResume(folder),
        tb.Phases([tb.Phase(1), tb.Phase(2)]),
        tb.GradientAccumulation(2),
        tb.MixedPrecision(init_scale=256, growth_interval=3, master_weights=True),
        tb.SkipNonFinite(),
        tb.OneCycle(0.05),
        tb.WeightAveraging(1),
        tb.Validate(evaluator, valid, each_iteration=True),
        tb.Monitor(sink, evaluator=evaluator, loss_every=6, stats_every=9),
        tb.GradientNoiseScale(sink, every=4),
        tb.ModelGraph(sink),
        tb.ModelArtifact(sink),
        tb.EpochTable(file=io.StringIO()),
        tb.Doctor(),
    ):
        handler.attach(trainer)
    prepare(trainer)
    if stop_at:
        trainer.on(Events.ITERATION_COMPLETED(once=stop_at))(lambda: trainer.terminate(True))
    trainer.run(DataLoader(TensorDataset(*joined(batches([8] * 6))), 8, shuffle=True))
    return trainer.state.step.parameters, sink.scalars


def train_watched(folder, crash_at=99):
    """With the doctor's and the maps' histories, and a control of the user's that has a key.

    With `crash_at=13`, it wrote the fixtures.
    """
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator, sink = tb.create_evaluator(model), tb.MemorySink()
    for handler in (
        tb.AutoResume(folder, every=SAVED_AT),
        tb.Validate(evaluator, batches(seed=2)),
        tb.LayerMaps(sink, every=2),
        doctor := tb.Doctor(every=2),
        tb.GradientClipping(1.0),
        Gate("MADEUP-KEY"),
    ):
        handler.attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at), crash)
    trainer.run(batches(), max_epochs=5)
    return model.state_dict(), doctor.signals.main_loss().values, sink.images


def train_with_more(folder, crash_at=99):
    """What version 2 has added. With `crash_at=13`, it wrote the fixture."""
    model, loss_fn = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), mlp()), Centres()
    nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
    optimizer = torch.optim.Adam([*model.parameters(), loss_fn.scale], 0.05)
    # The centres mix samples, and the fixture's run averaged its micro-batches.
    trainer = tb.create_trainer(model, optimizer, loss_fn, batch_weight=lambda x, y: len(y))
    (theirs := EMAHandler(model, 0.1, momentum_warmup=0.5, warmup_iters=12)).attach(trainer)
    for handler in (
        tb.AutoResume(folder, every=SAVED_AT, trainable_only=True),
        tb.MaxUpdates(20),
        tb.Microbatches(3),
        tb.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)),
        ema := tb.EMA(0.9),
    ):
        handler.attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=crash_at), crash)
    trainer.run(batches())
    parts = nn.ModuleList([model, loss_fn, ema.model, theirs.ema_model])
    return parts.state_dict()


@pytest.mark.filterwarnings("error:A resumed run", "error:Skipping", "error:.*could not")
def test_what_version_2_has_added_resumes_too(tmp_path, capsys):
    found = train_with_more(shutil.copytree(FIXTURES / "version-2-more", tmp_path / "old"))
    assert f"going on after iteration {SAVED_AT}" in capsys.readouterr().out
    assert relative_error(found, train_with_more(tmp_path / "new")) < 1e-4


@pytest.mark.filterwarnings("error:A resumed run", "error:Skipping", "error:.*could not")
@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_it_resumes_into_the_uninterrupted_run(version, tmp_path):
    weights, curves = train(shutil.copytree(FIXTURES / version, tmp_path / "old"))
    if torch.__version__ < "2.14":
        pytest.skip("it resumes, but this torch may drop other units than the fixture's did")
    expected_weights, expected = train(tmp_path / "new")

    # Not bit for bit: the file comes from another machine.
    assert relative_error(weights, expected_weights) < 1e-2
    for tag in ("train/loss_smoothed", "train/running", "model/gradients/global_norm"):
        later = [(step, pytest.approx(v, rel=1e-2)) for step, v in expected[tag] if step > SAVED_AT]
        assert curves[tag] == later


@pytest.mark.filterwarnings("error:A resumed run", "error:Skipping", "error:.*could not")
@pytest.mark.parametrize("version", ["version-2-watched", "version-3-watched"])
def test_histories_go_on_and_no_sample_or_key_passes_into_later_checkpoints(version, tmp_path):
    folder = shutil.copytree(FIXTURES / version, tmp_path / "old")
    needles = b"MADEUP-KEY", batches()[0][0][0].numpy().tobytes()
    first = max(folder.glob("*.pt")).read_bytes()
    assert [needle in first for needle in needles] == [version.startswith("version-2")] * 2
    (weights, losses, maps), expected = train_watched(folder), train_watched(tmp_path / "new")
    assert relative_error(weights, expected[0]) < 1e-5
    assert losses == pytest.approx(expected[1], rel=1e-4)
    for tag, series in expected[2].items():
        assert (maps[tag][-1][1] != series[-1][1]).mean() < 0.01
    assert not any(needle in max(folder.glob("*.pt")).read_bytes() for needle in needles)


def test_a_model_that_was_pickled_with_our_hooks_on_it_still_opens():
    """Saved in mid-step, under `FreezeLayers`, master weights and `ActivationStats`."""
    saved = torch.load(FIXTURES / "pickled-model.pt", weights_only=False)
    model, x = saved["model"], saved["x"]
    plain = nn.Sequential(
        nn.BatchNorm1d(4), nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 3)
    )
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(model.eval()(x), plain.eval()(x), rtol=1e-2, atol=1e-2)


def saved_in(folder):
    return torch.load(max(folder.glob("checkpoint-*.pt")), weights_only=True)


def test_every_key_and_value_of_the_fixture_is_consumed(tmp_path):
    """What is loaded is saved again at once, and must all be there, unchanged."""

    def save_at_once(trainer):
        @trainer.on(Events.GET_BATCH_STARTED)
        def stop_before_fetching():
            (resume,) = tb.Run(trainer).handlers(tb.AutoResume)
            resume._save(trainer, "in_epoch")
            raise KeyboardInterrupt

    folder = shutil.copytree(FIXTURES / "version-1", tmp_path / "old")
    old = saved_in(folder)
    with pytest.raises(KeyboardInterrupt):
        train(folder, prepare=save_at_once)
    new = dict(leaves(saved_in(folder)))

    handlers = old["ranks"][0]["handlers"]
    assert (old.pop("format_version"), new[("format_version",)]) == (1, format.FORMAT_VERSION)
    for second in ("ModelArtifact", "PredictionTable valid/predictions"):
        key = f"{second.split()[0]}/0"
        assert_identical(handlers.pop(f"EndOfTraining/{second}/0"), handlers[key])
    assert len(handlers) == 15
    del handlers["Doctor/0"]["signals"]["validation"]  # None, until the doctor finds its evaluator
    # Later versions have no use for the first, and do not save the second, which are samples.
    del handlers["MixedPrecision/0"]["scales"]["model"]["warned"]
    handlers["PredictionTable/0"]["waiting"][1].clear()
    # These tuples are now dicts, in the same order.
    for part in ("due", "suspicions"):
        now = saved_in(folder)["ranks"][0]["handlers"]["Doctor/0"][part]
        assert tuple(now.values()) == handlers["Doctor/0"].pop(part)
    # Each buffer is now under its path.
    for name, buffer in old["ranks"][0]["carried"]["model"].pop("modules")["0"].items():
        assert_identical(new["ranks", 0, "changes", f"model.0.{name}", 1, 1], buffer)
    old["ranks"][0]["flags"] = old["ranks"][0].pop("carried")
    lost = []
    for keys, value in leaves(old):
        if keys not in new or repr(new[keys]) != repr(value):
            lost.append(keys)
        elif isinstance(value, torch.Tensor):
            assert_identical(new[keys], value)
    assert lost == []


def names_in(handlers):
    """By the rows of the table, the keys that these saved states have."""
    found = defaultdict(set)
    for key, state in handlers.items():
        for keys, _ in leaves(state):
            path = [key.partition("/")[0], *map(str, keys)]
            for row in TABLE:
                pattern = row.split()
                if len(pattern) < len(path) and all(map(fnmatch, path, pattern)):
                    found[row].add(path[len(pattern)])
    return found


def test_the_table_has_every_name_in_the_fixture():
    handlers = saved_in(FIXTURES / "version-1")["ranks"][0]["handlers"]
    assert {key.partition("/")[0] for key in handlers} - TABLE.keys() == {"EndOfTraining"}
    for row, names in names_in(handlers).items():
        assert {n for n in names if not n.isdigit()} - {"warned"} <= set(TABLE[row].split()), row


def test_the_handlers_save_no_name_that_the_table_lacks(tmp_path):
    run, seen = Scenario(tmp_path), defaultdict(set)
    for row in (row for row in TOGETHER if not row.users and row.name != "OneCycle"):
        handler, engine = row.build(run, tb.MemorySink())
        handler.attach(engine)
    RIVALS["OneCycle"].attach(run, None)
    tb.Recover().attach(run.trainer)

    @run.trainer.on(Events.ITERATION_COMPLETED)
    def note():
        handlers = [h for e in (run.trainer, run.evaluator) for h in tb.Run(e).handlers(tb.Handler)]
        states = {type(h).__name__: h.state_dict() for h in handlers if hasattr(h, "state_dict")}
        for kind, state in states.items():
            assert set(state) == set(TABLE[kind].split())
        for row, names in names_in(states).items():
            seen[row] |= names

    run.run()
    assert TABLE.keys() - seen.keys() <= {"StepEventsAdapter", "ActivationStats"}
    for row, names in seen.items():
        assert names <= set(TABLE[row].split()), row


def edited_fixture(folder, edit):
    folder = shutil.copytree(FIXTURES / "version-1", folder / "old")
    saved = saved_in(folder)
    edit(saved["ranks"][0]["handlers"])
    torch.save(saved, max(folder.glob("checkpoint-*.pt")))
    return folder


def test_state_that_nothing_takes_is_named(tmp_path):
    with pytest.warns(UserWarning, match="holds the state 'GradientNoise/0'"):
        train(edited_fixture(tmp_path, lambda handlers: handlers.update({"GradientNoise/0": {}})))


def test_only_an_observers_state_may_go_unused():
    saved = {f"{kind}/0": {} for kind in TRAINING_STATE | OBSERVER_STATE}
    assert list(format.unused_keys({}, saved)) == [f"{kind}/0" for kind in TRAINING_STATE]


def test_a_table_that_was_saved_only_under_its_second_key_comes_back(tmp_path):
    """As it was for a `PredictionTable` with `trainer=`, on an evaluator that the user ran."""

    def look(trainer):
        @trainer.on(Events.GET_BATCH_STARTED(once=SAVED_AT))
        def note():
            (table,) = tb.Run(tb.Run(trainer).evaluator).handlers(tb.PredictionTable)
            seen.append({"waiting": table._waiting})

    seen, expected = [], saved_in(FIXTURES / "version-1")["ranks"][0]["handlers"]
    train(
        edited_fixture(tmp_path, lambda handlers: handlers.pop("PredictionTable/0")), prepare=look
    )
    assert_identical(seen, [expected["PredictionTable/0"]])
