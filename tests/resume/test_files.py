from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.metrics import Average
from torch import nn

import ignite_tb_ext as tb
from tests.support import Log, assert_identical, batches, mlp, sgd


def train(folder, epochs=2, model=None, make_optimizer=sgd, data=None, **options):
    """Returns the model, and the iterations that were trained."""
    model, trained = model or mlp(), Log()
    trainer = tb.create_trainer(model, make_optimizer(model), F.cross_entropy)
    tb.AutoResume(folder, **{"every": 2} | options).attach(trainer)
    trainer.on(Events.ITERATION_COMPLETED)(lambda engine: trained.append(engine.state.iteration))
    trainer.run(data or batches(), max_epochs=epochs)
    return model, trained


def contents(folder):
    return {
        path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix != ".json"
    }


def test_the_last_few_are_kept_and_the_weights_are_easy_to_take_out(tmp_path):
    (tmp_path / "notes.txt").touch()
    model, _ = train(tmp_path)
    names = [f"checkpoint-00000000{i}.pt" for i in (4, 6, 8)]
    assert list(contents(tmp_path)) == [*names, "notes.txt"]
    saved = torch.load(tmp_path / names[-1], weights_only=True)
    assert (saved["format_version"], saved["iteration"]) == (3, 8)
    assert_identical(saved["models"]["model"], model)


def flip_a_weight(data):
    at = data.index(mlp()[0].weight.detach().numpy().tobytes()) + 1
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("damage", [lambda data: data[:-99], lambda data: b"", flip_a_weight])
def test_a_damaged_newest_file_is_skipped_and_never_deleted(damage, tmp_path):
    def frozen(model):
        return sgd(model[2])

    train(tmp_path / "parts", make_optimizer=frozen)
    newest = tmp_path / "parts" / "checkpoint-000000008.pt"
    newest.write_bytes(damaged := damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=r"damaged checkpoint .*008\.pt"):
        model, trained = train(tmp_path / "parts", 5, make_optimizer=frozen)

    assert trained[0] == 7
    assert_identical(model, train(tmp_path / "whole", 5, make_optimizer=frozen)[0])
    assert damaged in contents(tmp_path / "parts").values()


def test_if_none_can_be_read_it_raises_and_touches_nothing(tmp_path):
    train(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:500])
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(RuntimeError, match="None of"):
        train(tmp_path)
    assert contents(tmp_path) == before


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    train(tmp_path)
    torch.save({"format_version": 4}, tmp_path / "checkpoint-000000009.pt")
    with pytest.raises(RuntimeError, match=r"format version 4.*Upgrade"):
        train(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": mlp(outputs=5)}, r"2\.weight has shape \[3, 8\] in the checkpoint and \[5, 8\]"),
        ({"model": nn.Linear(4, 3)}, "weight is not in the checkpoint"),
        ({"make_optimizer": lambda m: torch.optim.Adam(m.parameters())}, "is no Adam"),
        ({"make_optimizer": lambda m: sgd(m[0])}, r"groups of \[\[4\]\].*\[\[2\]\]"),
        ({"data": batches((8, 8))}, "had 4 batches, and these have 2"),
    ],
)
def test_another_runs_checkpoint_is_refused_with_the_mismatch(change, message, tmp_path):
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message + ".*new directory"):
        train(tmp_path, **change)
    assert contents(tmp_path) == before


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value()}

    def load_state_dict(self, state):
        self.loaded = state["value"]


def test_numpy_numbers_in_extra_are_saved(tmp_path):
    holder = Holder(lambda: [np.float64(0.5)])
    for _ in range(2):
        train(tmp_path, extra={"mine": holder})
    assert holder.loaded == [0.5]


def test_a_state_that_turns_unloadable_is_a_failed_save_and_older_files_stay(tmp_path):
    values = iter([1] * 4 + [Path()] * 9)
    with pytest.warns(UserWarning, match=r"could not save iteration 4.*pathlib") as caught:
        _, trained = train(tmp_path, extra={"mine": Holder(lambda: next(values))})
    assert (len(caught), trained[-1]) == (1, 8)
    assert list(contents(tmp_path)) == ["checkpoint-000000002.pt"]


def test_wrong_set_ups_are_refused_before_training(tmp_path):
    with pytest.raises(TypeError, match="no state_dict"):
        tb.AutoResume(tmp_path, extra={"count": 3})
    with pytest.raises(TypeError, match=r"extra\['mine'\] cannot be saved.*pathlib"):
        tb.AutoResume(tmp_path, extra={"mine": Holder(Path)})
    with pytest.raises(ValueError, match="every=1"):
        tb.AutoResume(tmp_path, every=0)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write checkpoints"):
        train(tmp_path / "file" / "saved")
    tb.AutoResume(tmp_path).attach(engine := Engine(lambda engine, batch: None))
    with pytest.raises(ValueError, match="only one"):
        tb.AutoResume(tmp_path).attach(engine)
    with pytest.raises(RuntimeError, match="nothing to save"):
        engine.run([0])


def test_weights_that_turn_nan_do_not_push_the_sound_checkpoints_out(tmp_path):
    data = batches()
    data[2] = data[2][0] * torch.nan, data[2][1]
    with pytest.warns(UserWarning, match=r"could not save iteration 4.*0\.weight.*NaN"):
        train(tmp_path, epochs=3, data=data)
    assert list(contents(tmp_path)) == ["checkpoint-000000002.pt"]


@pytest.mark.parametrize(("good_calls", "iterations"), [(1, 0), (2, 1)])
def test_what_cannot_be_saved_is_refused_as_the_run_starts(good_calls, iterations, tmp_path):
    model, values = mlp(), iter([1] * good_calls + [Path()] * 9)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.AutoResume(tmp_path, extra={"mine": Holder(lambda: next(values))}).attach(trainer)
    with pytest.raises(TypeError, match=r"cannot be saved \(at extra/mine/value\).*pathlib"):
        trainer.run(batches())
    assert trainer.state.iteration == iterations


class Annotated(torch.Tensor):
    """As MONAI's `MetaTensor`, which all that is computed from a batch becomes."""


def test_a_metric_of_annotated_tensors_is_saved(tmp_path):
    def go(folder, stop_at):
        model = mlp()
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        Average(lambda loss: loss.as_subclass(Annotated)).attach(trainer, "mean")
        tb.AutoResume(folder).attach(trainer)
        trainer.on(Events.ITERATION_COMPLETED(once=stop_at))(lambda: trainer.terminate())
        return trainer.run(batches()).metrics

    go(tmp_path / "parts", 2)
    assert list(contents(tmp_path / "parts")) == ["checkpoint-000000002.pt"]
    assert go(tmp_path / "parts", 9) == go(tmp_path / "whole", 9)


def test_files_of_the_users_own_are_left_alone_and_a_killed_jobs_remains_are_not(tmp_path):
    own = {"checkpoint-2.pt": b"a", "checkpoint-0000000002.pt": b"b", ".partial-events-1": b"c"}
    for name, content in {**own, ".partial-checkpoint-1": b"d"}.items():
        (tmp_path / name).write_bytes(content)
    assert train(tmp_path, keep=1)[1][0] == 1
    assert contents(tmp_path) == own | {"checkpoint-000000008.pt": ANY}
