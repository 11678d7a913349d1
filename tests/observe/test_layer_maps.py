import copy
import math

import matplotlib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn

import ignite_tb_ext as tb
from ignite_tb_ext.functional.heat_map import _rows_to_name, heat_map
from ignite_tb_ext.observe.support.layer_history import LayerHistory
from ignite_tb_ext.state.fields import rebuilt
from tests.support import assert_identical, batches, joined, mlp, sgd, steps

GREY, BLACK, RED = (200, 200, 200), (0, 0, 0), (235, 40, 40)
TAG = "model/layer_maps/gradient_norm"


def history_of(maps, network="model"):
    return rebuilt(LayerHistory, maps.state_dict()["histories"][network])


def watched(model, *others, every=1, device=None):
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy, device)
    maps = tb.LayerMaps(sink := tb.MemorySink(), every=every)
    for handler in (maps, *others):
        handler.attach(trainer)
    return trainer, maps, sink


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def share_of(picture, colour):
    return (picture == colour).all(-1).mean()


def test_the_cells_are_a_plain_loops_values_on_the_big_batch(device):
    model, data = mlp(), batches()
    plain, expected = copy.deepcopy(model), []
    optimizer = sgd(plain)
    for x, y in joined(data[:2]), joined(data[2:]):
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        layers = [list(plain[at].parameters()) for at in (0, 2)]
        before = [flat(layer) for layer in layers]
        gradients = [flat(p.grad for p in layer).norm() for layer in layers]
        nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
        optimizer.step()
        ratios = [(flat(now) - w).norm() / w.norm() for now, w in zip(layers, before, strict=True)]
        expected.append([gradients, ratios, [w.square().mean().sqrt() for w in before]])

    controls = tb.GradientAccumulation(2), tb.GradientClipping(0.05)
    trainer, maps, sink = watched(model.to(device), *controls, device=device)
    trainer.run(data)

    history = history_of(maps)
    assert (history.layers, history.ends) == (["0 Linear", "2 Linear"], [2, 4])
    np.testing.assert_allclose(10 ** history.logs(), np.moveaxis(expected, 0, -1), rtol=1e-3)
    assert steps(sink.images[TAG]) == [2, 4]


def test_colours_are_those_of_viridis_on_a_log_scale():
    picture = heat_map(
        np.array([[-6.0], [-4.5], [-3], [0]]), list("abcd"), [10], title="", absent=""
    )
    for row, share in enumerate([0, 0.25, 0.5, 1]):
        expected = matplotlib.colormaps["viridis"](float(share), bytes=True)[:3]
        np.testing.assert_allclose(picture[36 + 24 * row, 200], expected, atol=10)


def test_time_runs_evenly_across_uneven_columns():
    picture = heat_map(np.array([[math.inf, math.nan]]), ["a"], [10, 40], title="", absent="")
    assert share_of(picture[36], GREY) == pytest.approx(3 * share_of(picture[36], RED), rel=0.02)


def test_a_layer_turns_grey_when_it_is_frozen_and_keeps_its_weight_scale():
    model = mlp()
    trainer, maps, sink = watched(model)
    trainer.on(Events.ITERATION_COMPLETED(once=2))(lambda: model[0].requires_grad_(False))
    trainer.run(batches())

    is_absent = np.isnan(history_of(maps).logs())
    assert is_absent[:2, 0].tolist() == [[False, False, True, True]] * 2
    assert is_absent.sum() == 4
    assert share_of(sink.images[TAG][1][1][36], GREY) == 0
    assert share_of(sink.images[TAG][3][1][36], GREY) > 0.3


def test_a_bias_that_trains_does_not_hide_a_frozen_weight():
    model = mlp()
    model[0].weight.requires_grad_(False)
    trainer, maps, _ = watched(model, every=4)
    trainer.run(batches())
    assert history_of(maps).layers == ["0.weight", "0.bias", "2 Linear"]
    assert np.isnan(history_of(maps).logs()[0, :, 0]).tolist() == [True, False, False]


def test_a_layer_that_no_optimizer_holds_is_shown():
    model = mlp()
    trainer = tb.create_trainer(model, sgd(model[2]), F.cross_entropy)
    (maps := tb.LayerMaps(tb.MemorySink(), every=4)).attach(trainer)
    trainer.run(batches())
    assert np.isnan(history_of(maps).logs()[..., 0]).tolist() == [[1, 0], [1, 0], [0, 0]]


@pytest.mark.parametrize(("factor", "colour"), [(0.0, BLACK), (math.nan, RED), (math.inf, RED)])
def test_zero_and_non_finite_gradients_have_colours_of_their_own(factor, colour):
    model = mlp()
    for parameter in model[0].parameters():
        parameter.register_hook(lambda gradient: gradient * factor)
    trainer, _, sink = watched(model)
    trainer.run(batches((8,)))
    [(_, picture)] = sink.images[TAG]
    assert tuple(picture[36, 200]) == colour != tuple(picture[60, 200])


def test_weights_and_biases_are_paired_under_any_name():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.token = nn.Parameter(torch.ones(4))
            self.rnn = nn.GRU(4, 4)
            self.attention = nn.MultiheadAttention(4, 1)
            self.old = nn.utils.spectral_norm(nn.Linear(4, 4))
            self.new = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
            self.codes = nn.Parameter(torch.ones(4, dtype=torch.int8), requires_grad=False)

        def forward(self, x):
            x = self.rnn(x + self.token)[0]
            return self.new(self.old(self.attention(x, x, x)[0]))

    trainer, maps, _ = watched(Model(), every=4)
    trainer.run(batches())
    inner = ["rnn.ih_l0", "rnn.hh_l0", "attention.in_proj", "attention.out_proj"]
    assert history_of(maps).layers == ["token", *inner, "old", "new"]


def test_a_long_history_keeps_its_size_its_means_and_a_single_nan():
    values, history = 10 ** np.random.default_rng(0).normal(size=1000), LayerHistory()
    for at, value in enumerate(values, start=1):
        history.add(at, ["a", "b"], [{"a": value, "b": math.nan if at == 300 else 0}])
        assert len(history.columns) <= 128

    assert history.ends == list(range(8, 1001, 8))
    [(a, b)] = history.logs()
    np.testing.assert_allclose(a, np.log10(values).reshape(-1, 8).mean(1), atol=1e-5)
    assert b.tolist() == [math.inf if at == 299 // 8 else -math.inf for at in range(125)]


def test_a_layer_that_comes_later_takes_its_place():
    history = LayerHistory()
    history.add(1, ["a", "c"], [{"a": 1, "c": 100}])
    history.add(2, ["a", "b", "c"], [{"a": 1, "b": 10, "c": 100}])
    np.testing.assert_equal(history.logs()[0], [[0, 0], [math.nan, 1], [2, 2]])


def test_a_long_run_draws_less_often_and_last_at_its_end(monkeypatch):
    monkeypatch.setattr("ignite_tb_ext.observe.support.layer_history.MOST_COLUMNS", 4)
    trainer, _, sink = watched(mlp())
    trainer.run(batches((8,) * 19))
    assert steps(sink.images[TAG]) == [1, 2, 3, 4, 6, 8, 12, 16, 19]


def test_a_resumed_run_draws_the_same_picture(tmp_path):
    def last_picture(folder, epochs):
        trainer, _, sink = watched(mlp(), tb.AutoResume(tmp_path / folder))
        trainer.run(batches(), max_epochs=epochs)
        return sink.images[TAG][-1]

    last_picture("parts", 1)
    assert_identical(last_picture("parts", 2), last_picture("whole", 2))


def test_of_hundreds_of_layers_the_marked_ones_are_named():
    kinds = np.zeros((300, 4), int)
    kinds[187], kinds[41, 2] = 1, 3
    named = _rows_to_name(kinds, 3)
    assert {0, 41, 187, 299} <= set(named)
    assert 5 <= np.diff(named).min() <= np.diff(named).max() < 10
