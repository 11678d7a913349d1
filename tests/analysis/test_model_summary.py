import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_sequence

from ignite_tb_ext.analysis import num_features, predict, summary
from tests.contracts.scenario import Scenario
from tests.support import CUDA, assert_identical, mlp


class Language(nn.Module):
    """An LSTM, tied weights, a reused layer, a parameter of its own and an unused layer."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(6))
        self.embedding = nn.Embedding(10, 6)
        self.lstm = nn.LSTM(6, 3, num_layers=2, bidirectional=True, batch_first=True)
        self.mix = nn.Linear(6, 6).requires_grad_(False)
        self.decoder = nn.Linear(6, 10)
        self.decoder.weight = self.embedding.weight
        self.unused = nn.Linear(2, 2)
        self.unused.bias.requires_grad_(False)

    def forward(self, tokens):
        states, _ = self.lstm(self.embedding(tokens))
        return self.decoder(self.mix(self.mix(states * self.gain)))


def counts(model):
    sizes = [(each.numel(), each.requires_grad) for each in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_table_counts_everything_once(device):
    model = Language().to(device)
    found = summary(model, torch.zeros(4, 5, dtype=torch.int64))
    assert (found.parameters, found.trainable_parameters) == counts(model) == (652, 608)
    assert [" ".join(line.split()) for line in str(found).splitlines() if "--" not in line] == [
        "Layer Type Input Output Parameters Trains",
        "(model) Language [4, 5] [4, 5, 10] 6 yes",
        "embedding Embedding [4, 5] [4, 5, 6] 60 yes",
        "lstm LSTM [4, 5, 6] [4, 5, 6] [4, 4, 3] [4, 4, 3] 528 yes",
        "mix Linear [4, 5, 6] [4, 5, 6] 42 no",
        "mix Linear [4, 5, 6] [4, 5, 6] shared no",
        "decoder Linear [4, 5, 6] [4, 5, 10] 10 + shared yes",
        "unused Linear - - 6 partly",
        "652 parameters: 608 trainable, 44 frozen",
    ]


def test_a_transformer_shows_its_layers_and_takes_keywords():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    padding = torch.tensor([[False, False, True]] * 2)
    found = summary(model, torch.randn(2, 3, 4), src_key_padding_mask=padding)
    layers = {layer.name: layer for layer in found.layers}

    assert found.parameters == counts(model)[0]
    assert layers["layers.0.self_attn"].parameters == 4 * (4 * 4 + 4)
    assert layers["layers.0.linear1"].output_shapes == [(2, 3, 8)]
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_parametrised_layer_is_one_row():
    (layer,) = summary(weight_norm(nn.Linear(4, 3)), torch.randn(2, 4)).layers
    assert (layer.kind, layer.parameters, layer.input_shapes) == ("Linear", 18, [(2, 4)])


def test_a_packed_sequence_shows_its_data():
    (layer,) = summary(nn.GRU(2, 3), pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])).layers
    assert (layer.input_shapes, layer.output_shapes) == ([(4, 2)], [(4, 3), (1, 2, 3)])


def test_a_compiled_model_looks_like_the_plain_one_and_is_not_compiled():
    def backend(graph, inputs):
        raise AssertionError("compiled")

    model, x = mlp(), torch.randn(2, 4)
    expected = summary(model, x)
    model[0] = torch.compile(model[0], backend=backend)
    assert summary(torch.compile(model, backend=backend), x) == expected


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_one_row():
    (layer,) = summary(torch.jit.script(mlp()), torch.randn(2, 4)).layers
    assert (layer.parameters, layer.output_shapes) == (counts(mlp())[0], [(2, 3)])


@pytest.mark.parametrize("look", [summary, num_features, predict])
def test_looking_changes_nothing_even_if_the_model_fails(look, tmp_path):
    run = Scenario(tmp_path).run(epochs=1)
    before, modes = copy.deepcopy(run.outcome()), [each.training for each in run.model.modules()]
    look(run.model, run.images)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        look(run.model, torch.ones(2, 1, 5, 5))

    assert_identical(run.outcome(), before)
    assert [each.training for each in run.model.modules()] == modes
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in run.model.modules())


def test_a_layer_that_works_in_place_does_not_change_the_input():
    x = -torch.ones(2, 2)
    summary(nn.ReLU(inplace=True), x)
    assert (x == -1).all()


@pytest.mark.parametrize("inputs", [(), ((1, 4),), (1, 4)])
def test_a_shape_in_place_of_a_batch_is_refused(inputs):
    with pytest.raises(TypeError, match="not its shape"):
        summary(mlp(), *inputs)
