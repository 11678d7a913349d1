"""`compare_runs`, sweeps, and what the config records for them."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.support import batches, joined, mlp, sgd

DATA = TensorDataset(*joined(batches([8] * 6)))


def train(folder, seed=0, dropout=0.1, shuffle=True, loss=None, rate=0.1, cut_at=99, error=None):
    model = nn.Sequential(nn.Dropout(dropout), mlp())
    torch.manual_seed(seed)
    optimizer = sgd(model, rate)
    trainer = create_supervised_trainer(model, optimizer, loss or nn.CrossEntropyLoss())

    @trainer.on(Events.ITERATION_STARTED(once=cut_at))
    def cut():
        if error:
            raise error
        optimizer.param_groups[0]["lr"] /= 2

    with tb.TensorBoardSink(folder) as sink:
        tb.Monitor(sink, loss_every=1).attach(trainer)
        tb.AutoResume(folder / "saved").attach(trainer)
        trainer.run(DataLoader(DATA, 8, shuffle=shuffle))
    return folder


def test_the_same_run_twice_has_no_difference(tmp_path, capsys):
    found = tb.compare_runs(train(tmp_path / "a"), train(tmp_path / "b"))
    assert (found.settings, found.first_difference, found.points > 30) == ({}, None, True)
    assert "The curves are the same" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({"seed": 1}, "seed"),
        ({"dropout": 0.5}, "networks.model.layers.Dropout"),
        ({"shuffle": False}, "loader.shuffle"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "losses"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "losses"),
        ({"rate": 0.2}, "networks.model.optimizers.0.groups.0.lr"),
    ],
)
def test_it_names_the_setting_that_differs(change, setting, tmp_path, capsys):
    found = tb.compare_runs(train(tmp_path / "a"), train(tmp_path / "b", **change))
    assert set(found.settings) - {"loader.sampler"} == {setting}
    assert found.first_difference == 1
    assert f"  {setting}: " in capsys.readouterr().out


def test_it_finds_the_step_and_the_tag_at_which_the_curves_part(tmp_path):
    a, b = train(tmp_path / "a"), train(tmp_path / "b", cut_at=4)
    found = tb.compare_runs(a, b)
    assert (found.first_difference, found.tag) == (4, "model/hyperparameters/lr")
    assert found.values == pytest.approx((0.1, 0.05))
    assert tb.compare_runs(a, b, tolerance=0.6).first_difference is None


def test_the_options_of_a_partial_loss_are_recorded(sink):
    loss = partial(F.cross_entropy, label_smoothing=0.1)
    tb.RunConfig(sink).attach(trainer := tb.create_trainer(model := mlp(), sgd(model), loss))
    trainer.run(batches())
    assert "label_smoothing=0.1" in sink.configs["config"][0][1]["losses"][0]


@pytest.mark.slow
def test_the_commit_is_that_of_the_scripts_repository(tmp_path):
    script = "from ignite_tb_ext.observe.support.environment import environment as e\n"
    (tmp_path / "train.py").write_text(script + "print(e()['git_commit'])\n")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "first"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]
    with (tmp_path / "train.py").open("a") as file:
        file.write("# edited\n")
    said = subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True, cwd=os.sep)
    assert said.strip() == f"{commit}-dirty"


def test_a_sweeps_folder_is_read_into_one_table(tmp_path):
    for name, rate in (("slow", 0.01), ("group/fast", 0.5)):
        train(tmp_path / name, rate=rate)
    (tmp_path / "notes.txt").write_text("no run")
    sweep = tb.read_run(tmp_path)
    table = sweep.to_dataframe()
    assert list(table.index) == ["group/fast", "slow"]
    assert list(table.columns[:2]) == ["networks.model.optimizers.0.groups.0.lr", "step"]
    assert table.iloc[1, :2].tolist() == [0.01, 6]
    curve = tb.read_run(tmp_path / "slow").scalars["train/loss"]
    assert table.loc["slow", "train/loss"] == curve[-1][1]
    assert list(sweep.to_dataframe(curves=True).loc["slow", "train/loss"].items()) == curve
    with pytest.raises(ValueError, match="holds several runs"):
        tb.compare_runs(tmp_path, tmp_path / "slow")


@pytest.mark.parametrize("numbers", [np.arange(50.0), np.full(4, 2.0)])
def test_kerass_histograms_are_read(numbers, tmp_path):
    writer = EventFileWriter(str(tmp_path / "train"))
    writer.add_event(Event(step=3, summary=histogram_pb("kernel", numbers)))
    writer.close()
    [(step, found)] = tb.read_run(tmp_path).histograms["train/kernel"]
    assert (step, found.count, found.min, found.max) == (
        3,
        len(numbers),
        numbers.min(),
        numbers.max(),
    )
    assert found.sum == pytest.approx(numbers.sum(), rel=0.02)


def test_a_trial_that_optuna_prunes_is_no_crash(tmp_path):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        train(
            tmp_path / str(trial.number),
            cut_at=3,
            error=[optuna.TrialPruned, OSError][trial.number],
        )

    (study := optuna.create_study()).optimize(objective, n_trials=2, catch=[OSError])
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "FAIL"]
    assert ["crash" in run.texts for run in tb.read_run(tmp_path).values()] == [False, True]


def test_class_weights_that_differ_are_named(tmp_path):
    losses = (nn.CrossEntropyLoss(torch.tensor([1.0, weight, 1])) for weight in (1, 5))
    runs = [train(tmp_path / str(at), loss=loss) for at, loss in enumerate(losses)]
    assert "weight=[1, 5, 1]" in str(tb.compare_runs(*runs))


def test_under_a_schedule_the_recorded_rate_is_the_scripts(sink):
    trainer = create_supervised_trainer(model := mlp(), sgd(model, 0.3), F.cross_entropy)
    for handler in (tb.WarmupDecay(warmup=3), tb.RunConfig(sink)):
        handler.attach(trainer)
    trainer.run(batches())
    [optimizer] = sink.configs["config"][0][1]["networks"]["model"]["optimizers"]
    assert optimizer["groups"][0]["lr"] == 0.3
