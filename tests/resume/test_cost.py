"""Writing in the background, and leaving out what is frozen."""

import os
import signal
import threading
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn

import ignite_tb_ext as tb
from tests.processes import in_process
from tests.resume.test_files import train
from tests.support import assert_identical, batches, mlp, sgd

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


class Tripwire:
    """State that calls a function as it is pickled, which is when a file is being written."""

    def __init__(self, action):
        self.action, self.is_armed = action, False

    def state_dict(self):
        return {"wire": self if self.is_armed else 0}

    def load_state_dict(self, state):
        pass

    def __reduce__(self):
        self.action()
        return OrderedDict, ()


def run_with(folder, action, prepare, **options):
    model, wire = mlp(), Tripwire(action)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.AutoResume(folder, every=2, keep=9, extra={"wire": wire}, **options).attach(trainer)
    prepare(trainer, model, wire)
    trainer.run(batches(), max_epochs=2)


def test_training_goes_on_meanwhile_and_the_file_has_the_moment_of_the_save(tmp_path):
    went_on, waits, weights = threading.Event(), [], {}

    def prepare(trainer, model, wire):
        @trainer.on(Events.ITERATION_COMPLETED)
        def note():
            wire.is_armed = trainer.state.iteration == 2
            weights[trainer.state.iteration] = {k: v.clone() for k, v in model.state_dict().items()}
            if trainer.state.iteration == 3:
                went_on.set()

    run_with(tmp_path, lambda: waits.append(went_on.wait(30)), prepare)
    assert waits == [True]
    for iteration in (2, 4, 6, 8):
        saved = torch.load(tmp_path / f"checkpoint-{iteration:09}.pt")
        assert_identical(saved["models"]["model"], weights[iteration])
    assert not any("AutoResume" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize(("bound", "waits"), [(100, [True] * 4), (1 << 20, [False] * 3 + [True])])
def test_above_the_bound_and_at_the_end_training_waits(bound, waits, tmp_path):
    def note():
        found.append(threading.current_thread() is threading.main_thread())

    def arm(trainer, model, wire):
        trainer.on(Events.ITERATION_STARTED(once=2))(lambda: setattr(wire, "is_armed", True))

    found = []
    run_with(tmp_path, note, arm, max_background_bytes=bound)
    assert found == waits


def die_in_the_second_write(folder):
    def prepare(trainer, model, wire):
        trainer.on(Events.ITERATION_STARTED(once=4))(lambda: setattr(wire, "is_armed", True))

    run_with(folder, lambda: os.kill(os.getpid(), signal.SIGKILL), prepare)


@pytest.mark.slow
def test_a_crash_in_a_background_write_loses_only_that_checkpoint(tmp_path):
    assert in_process(die_in_the_second_write, tmp_path / "parts") == -signal.SIGKILL
    model, trained = train(tmp_path / "parts", extra={"wire": Tripwire(None)})
    assert trained[0] == 3
    assert_identical(model, train(tmp_path / "whole")[0])


def adapted(seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 4))
    return nn.Sequential(base.requires_grad_(False), nn.BatchNorm1d(4), mlp())


def test_the_frozen_base_is_left_out_and_checked(tmp_path):
    for epochs in (1, 2):
        model, _ = train(tmp_path / "small", epochs, adapted(), trainable_only=True)
    assert_identical(model, train(tmp_path / "all", 2, adapted())[0])
    small, full = (max(tmp_path.glob(f"{name}/*.pt")).stat().st_size for name in ("small", "all"))
    assert full - small >= sum(weight.nbytes for weight in model[0].parameters()) > 10 * small

    other = adapted()
    other[0][1].weight[7, 9] += 1e-6
    with pytest.raises(ValueError, match=r"0\.1\.weight had other values.*same base model"):
        train(tmp_path / "small", 3, other, trainable_only=True)


@pytest.mark.parametrize("change", ["trained", "written"])
def test_a_frozen_weight_that_the_run_has_changed_is_saved(change, tmp_path):
    def go(folder, epochs):
        model = adapted()
        trainer, layer = tb.create_trainer(model, sgd(model), F.cross_entropy), model[0][2]
        tb.AutoResume(folder, trainable_only=True).attach(trainer)
        if change == "trained":
            trainer.on(Events.ITERATION_STARTED)(
                lambda e: layer.requires_grad_(e.state.iteration == 2)
            )
        else:
            trainer.on(Events.ITERATION_STARTED(once=2))(lambda: layer.weight.data.mul_(2))
        trainer.run(batches(), max_epochs=epochs)
        return model

    go(tmp_path / "parts", 1)
    assert_identical(go(tmp_path / "parts", 2), go(tmp_path / "whole", 2))
