"""Checkpoints that released versions wrote. They must always load; never write them again."""

import io
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import RunningAverage
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.support import batches, joined, mlp, relative_error

FIXTURES = Path(__file__).parent / "fixtures"
SAVED_AT = 9  # in the second epoch, and in the middle of a window


def train(folder, stop_at=None):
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
    if stop_at:
        trainer.on(Events.ITERATION_COMPLETED(once=stop_at))(lambda: trainer.terminate(True))
    trainer.run(DataLoader(TensorDataset(*joined(batches([8] * 6))), 8, shuffle=True))
    return trainer.state.step.parameters, sink.scalars


@pytest.mark.filterwarnings("error:A resumed run", "error:Skipping", "error:.*could not")
@pytest.mark.parametrize("version", ["version-1"])
def test_it_resumes_into_the_uninterrupted_run(version, tmp_path):
    weights, curves = train(shutil.copytree(FIXTURES / version, tmp_path / "old"))
    expected_weights, expected = train(tmp_path / "new")

    # Not bit for bit: the file comes from another machine.
    assert relative_error(weights, expected_weights) < 1e-2
    for tag in ("train/loss_smoothed", "train/running", "model/gradients/global_norm"):
        later = [(step, pytest.approx(v, rel=1e-2)) for step, v in expected[tag] if step > SAVED_AT]
        assert curves[tag] == later


def test_a_model_that_was_pickled_with_our_hooks_on_it_still_opens():
    """Saved in mid-step, under `FreezeLayers`, master weights and `ActivationStats`."""
    saved = torch.load(FIXTURES / "pickled-model.pt", weights_only=False)
    model, x = saved["model"], saved["x"]
    plain = nn.Sequential(
        nn.BatchNorm1d(4), nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 3)
    )
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(model.eval()(x), plain.eval()(x), rtol=1e-2, atol=1e-2)
