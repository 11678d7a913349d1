"""Histograms and gradient statistics, read back from real event files."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn

import ignite_tb_ext as tb
from tests.functional.test_statistics import in_plain_torch
from tests.support import (
    batches,
    joined,
    mlp,
    plain_loop,
    quantile_from_buckets,
    read_events,
    read_scalars,
    sgd,
    steps,
)


def assert_describes(event, tensor):
    stored, exact = event.histogram_value, tensor.detach().double().flatten().cpu().numpy()
    assert (stored.num, stored.min, stored.max) == (len(exact), exact.min(), exact.max())
    assert stored.sum == pytest.approx(exact.sum(), abs=1e-12 * np.abs(exact).sum())
    assert stored.bucket == np.histogram(exact, [stored.min, *stored.bucket_limit])[0].tolist()


class Held(tb.TensorBoardSink):
    """Keeps the worker waiting until it is told to go on."""

    def __init__(self, folder):
        super().__init__(folder)
        self.go = threading.Event()

    def write(self, record):
        assert self.go.wait(60)
        super().write(record)


def test_histograms_are_of_that_iterations_values_however_late_the_worker_runs(tmp_path, device):
    model, weights, gradients = mlp().to(device), [], []
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy, device)

    @trainer.on(Events.ITERATION_COMPLETED)
    def note():
        weights.append({name: p.clone() for name, p in model.named_parameters()})
        gradients.append({name: p.grad.clone() for name, p in model.named_parameters()})

    with Held(tmp_path) as sink:
        tb.WeightHistograms(sink, every=2).attach(trainer)
        tb.GradientHistograms(sink, every=2).attach(trainer)
        trainer.add_event_handler(Events.COMPLETED, sink.go.set)
        trainer.run(batches([8] * 6))

    events = read_events(tmp_path)
    assert len(events.Tags()["histograms"]) == 8
    for kind, truth in (("weights", weights), ("gradient_histograms", gradients)):
        for name, _ in model.named_parameters():
            series = events.Histograms(f"model/{kind}/{name}")
            assert [event.step for event in series] == [2, 4, 6]
            for event in series:
                assert_describes(event, truth[event.step - 1][name])


def test_quartiles_survive_an_outlier_and_a_narrow_range_in_the_event_file(tmp_path):
    tensors = {"outlier": torch.randn(50_000), "narrow": 1 + 0.01 * torch.randn(500)}
    tensors["outlier"][0] = 1e6
    engine = Engine(lambda engine, batch: None)
    with tb.TensorBoardSink(tmp_path) as sink:
        tb.WeightHistograms(sink, {"net": nn.ParameterDict(tensors)}, every=1).attach(engine)
        engine.run([0])
    for name, tensor in tensors.items():
        stored = read_events(tmp_path).Histograms(f"net/weights/{name}")[0].histogram_value
        truth = np.quantile(tensor.numpy(), [0.25, 0.75])
        edges = [stored.min, *stored.bucket_limit]
        read = [quantile_from_buckets(edges, stored.bucket, share) for share in (0.25, 0.75)]
        assert np.abs(read - truth).max() < 0.1 * (truth[1] - truth[0])


def test_odd_weights_are_all_logged(tmp_path):
    odd = {
        "in_fp16": torch.randn(9).half(),
        "in_bf16": torch.randn(9).bfloat16(),
        "in_fp64": torch.randn(3).double(),
        "scalar": torch.tensor(3.0),
        "constant": torch.ones(5),
        "empty": torch.empty(0),
        "some_nan": torch.tensor([1.0, torch.nan, torch.inf]),
        "all_nan": torch.full((3,), torch.nan),
    }
    engine = Engine(lambda engine, batch: None)
    with tb.TensorBoardSink(tmp_path) as sink:
        tb.WeightHistograms(sink, nn.ParameterDict(odd), every=1).attach(engine)
        with pytest.warns(UserWarning, match="all_nan has no finite value"):
            engine.run([0])
    events = read_events(tmp_path)
    for name, tensor in odd.items():
        if tensor.isfinite().any():
            (event,) = events.Histograms(f"model/weights/{name}")
            assert_describes(event, tensor[tensor.isfinite()])
        else:  # TensorBoard would draw it as all zeros
            assert f"model/weights/{name}" not in events.Tags()["histograms"]


def test_tied_weights_are_logged_once_and_frozen_ones_too(sink):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    for kind in (tb.WeightHistograms, tb.GradientHistograms):
        kind(sink, every=4).attach(trainer)
    trainer.run(batches())
    names = ["gradient_histograms/0.weight", "weights/0.weight", "weights/2.weight"]
    assert sorted(sink.histograms) == [f"model/{name}" for name in names]


def test_statistics_are_the_big_batchs_under_accumulation_and_clipping(tmp_path):
    data, model = batches((8, 3, 5, 1), torch.float64), mlp(dtype=torch.float64)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    with tb.TensorBoardSink(tmp_path) as sink:
        tb.GradientClipping(1e-3).attach(trainer)
        tb.GradientStats(sink, every=3, per_layer=True).attach(trainer)
        tb.GradientAccumulation(4).attach(trainer)
        trainer.run(data)

    _, (truth,) = plain_loop(m := mlp(dtype=torch.float64), sgd(m), F.cross_entropy, [joined(data)])
    expected = {f"gradients/{key}": value for key, value in in_plain_torch(truth.values()).items()}
    expected |= {f"gradient_norms/{name}": each.norm().item() for name, each in truth.items()}
    assert read_scalars(tmp_path) == {
        f"model/{tag}": [(4, pytest.approx(value, rel=1e-6))] for tag, value in expected.items()
    }


def test_statistics_of_sparse_gradients_leave_them_as_they_are(sink):
    model = nn.Embedding(50, 3, sparse=True)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.GradientStats(sink, every=1).attach(trainer)
    trainer.run([(y, y) for _, y in batches((8,))])
    assert not model.weight.grad.is_coalesced()
    for name, value in in_plain_torch([model.weight.grad]).items():
        assert sink.scalars[f"model/gradients/{name}"] == [(1, pytest.approx(value, abs=1e-7))]


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (Events.EPOCH_COMPLETED, [5]),
        (Events.EPOCH_STARTED | Events.ITERATION_STARTED(once=3), [1, 3, 5]),
        (tb.StepEvents.BACKWARD_COMPLETED(every=3), [3, 6]),
    ],
)
def test_an_event_takes_the_place_of_every(event, expected, sink):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    tb.GradientStats(sink, every=1).attach(trainer, event=event)
    trainer.run(batches(), max_epochs=2)
    assert steps(sink.scalars["model/gradients/num_zeros"]) == expected


@pytest.mark.parametrize("kind", [tb.GradientStats, tb.GradientHistograms, tb.WeightHistograms])
def test_an_engine_without_step_events_is_refused_with_the_fix(kind, sink):
    kind(sink).attach(trainer := Engine(lambda engine, batch: None))
    with pytest.raises(RuntimeError, match="StepEventsAdapter"):
        trainer.run(batches())


def test_bad_events_are_refused_and_leave_the_handler_unattached(sink):
    trainer, stats = Engine(lambda engine, batch: None), tb.GradientStats(sink)
    with pytest.raises(TypeError, match="Ignite event"):
        stats.attach(trainer, 10)
    with pytest.raises(ValueError, match="swallows"):
        stats.attach(trainer, Events.EXCEPTION_RAISED)
    assert not stats.is_attached(trainer)
