"""Faults of one kind, wherever they could occur."""

import tracemalloc

import pytest
import torch.nn.functional as F
from ignite.engine import Events

import ignite_tb_ext as tb
from tests.support import batches, mlp, sgd


def trainer_with(*handlers):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    for handler in handlers:
        handler.attach(trainer)
    return trainer


def test_every_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    home, here = tmp_path / "home", tmp_path / "here"
    here.mkdir()
    monkeypatch.chdir(here)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    with tb.TensorBoardSink("~/logs") as sink:
        trainer_with(tb.LivePlot("~/plots/losses.png"), tb.AutoResume("~/saved")).run(batches())
        tb.predict(mlp(), batches(), out="~/scores.npy")
        sink.file("scores", "~/scores.npy", 1)
    tb.log_dataset("~", exclude=["~/logs", "saved"], sink=(memory := tb.MemorySink()))

    assert list(here.iterdir()) == []
    assert list(memory.files["artifacts/dataset"][0][1].files) == ["plots/losses.png", "scores.npy"]


@pytest.mark.parametrize(
    ("handlers", "length"),
    [
        (lambda: [tb.OneCycle(0.1)], {"max_epochs": 10**12}),
        (lambda: [tb.OneCycle(0.1)], {"max_iters": 10**12}),
        (lambda: [tb.OneCycle(0.1, total_epochs=10**12, start_epoch=10**11)], {}),
        (lambda: [tb.Phases([tb.Phase(0.5), tb.Phase(10**12)]), tb.OneCycle(0.1)], {}),
        (lambda: [tb.Phases([tb.Phase(10**12)]), tb.WeightAveraging(1)], {}),
    ],
)
def test_a_very_long_run_starts_in_little_memory(handlers, length):
    trainer = trainer_with(*handlers())
    trainer.on(Events.ITERATION_COMPLETED(once=3))(lambda: trainer.terminate())
    tracemalloc.start()
    try:
        assert trainer.run(batches(), **length).iteration == 3
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_a_sweep_too_long_to_keep_is_refused():
    with pytest.raises(ValueError, match="steps=2 or more, up to"):
        tb.lr_find(trainer_with(), batches(), steps=10**9)
