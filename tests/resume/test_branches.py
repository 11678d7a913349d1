"""Branches from another run's checkpoint, and milestones to begin them from."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.support import Kill, assert_identical, batches, joined, mlp, sgd, steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def train(folder, updates=24, decay=0, crash_at=None, logs=None, **options):
    model = mlp()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    sink = tb.MemorySink() if logs is None else tb.TensorBoardSink(logs)
    resume = tb.AutoResume(folder, every=3, keep=1, **options)
    schedule = tb.MaxUpdates(updates), tb.WarmupDecay(warmup=2, decay=decay)
    for handler in (*schedule, resume, tb.LossLogger(sink, every=1)):
        handler.attach(trainer)

    @trainer.on(Events.ITERATION_STARTED)
    def crash():
        if trainer.state.iteration == crash_at:
            raise Kill

    with sink:
        trainer.run(DataLoader(TensorDataset(*joined(batches([8] * 5))), 8, shuffle=True))
    return model


def contents(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


def saved_in(folder):
    return sorted(int(path.stem.partition("-")[2]) for path in folder.glob("*.pt"))


def test_milestones_are_kept_for_good(tmp_path):
    train(tmp_path, 17, keep_every=5)
    assert saved_in(tmp_path) == [5, 10, 15, 17]
    train(tmp_path, 24)
    assert saved_in(tmp_path) == [5, 10, 15, 24]


@pytest.mark.parametrize("crash_at", [None, 10, 11])
def test_a_cooldown_from_a_milestone_is_the_run_that_had_planned_it(crash_at, tmp_path, capsys):
    train(source := tmp_path / "source", keep_every=8)
    before, options = contents(source), {"start_from": source / "checkpoint-000000008.pt"}
    if crash_at:
        with pytest.raises(Kill):
            train(tmp_path / "branch", 12, 4, crash_at, **options)
    branch = train(tmp_path / "branch", 12, 4, **options)

    assert_identical(branch, train(tmp_path / "planned", 12, 4))
    assert contents(source) == before
    assert capsys.readouterr().out.count("a branch after iteration 8") == 1


def test_a_branch_that_logs_to_the_sources_folder_leaves_its_curves_alone(tmp_path):
    logs = tmp_path / "logs"
    train(f"memory://{tmp_path.name}", 6, logs=logs)
    train(tmp_path / "branch", 9, logs=logs, start_from=f"memory://{tmp_path.name}")
    assert steps(tb.read_run(logs, number=1).scalars["train/loss"]) == [1, 2, 3, 4, 5, 6]
    assert steps(tb.read_run(logs).scalars["train/loss"]) == [7, 8, 9]


def test_wrong_sources_name_the_fix(tmp_path):
    train(source := tmp_path / "source", 6)
    with pytest.raises(ValueError, match="write into its source"):
        tb.AutoResume(source, start_from=source / "checkpoint-000000006.pt")
    with pytest.raises(FileNotFoundError, match=r"folder has those of \[6\].*keep_every"):
        train(tmp_path / "a", start_from=source / "checkpoint-000000003.pt")
    torch.save(mlp().state_dict(), tmp_path / "model.pt")
    with pytest.raises(FileNotFoundError, match="no checkpoint of AutoResume's"):
        train(tmp_path / "b", start_from=tmp_path / "model.pt")
    with pytest.raises(ValueError, match="would train nothing"):
        train(tmp_path / "c", 4, start_from=source)


def test_the_schedule_needs_nothing_saved(tmp_path, recwarn):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    for handler in (tb.WarmupDecay(), tb.AutoResume(tmp_path)):
        handler.attach(trainer)
    trainer.run(batches())
    assert not recwarn.list
