import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import nn

import ignite_tb_ext as tb
from tests.support import batches, mlp, read_events, sgd


def nodes(folder, trainer, data, **options):
    with tb.TensorBoardSink(folder) as sink:
        tb.ModelGraph(sink, **options).attach(trainer)
        trainer.run(data)
    return read_events(folder).Graph().node


@pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")
def test_the_graph_has_the_models_layers(tmp_path):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    operations = [node.op for node in nodes(tmp_path, trainer, batches())]
    assert (operations.count("aten::linear"), operations.count("aten::tanh")) == (2, 1)
    assert not model._forward_pre_hooks


def test_a_gans_networks_share_one_graph(tmp_path):
    generator, critic = mlp(2, 4), mlp(4, 1)
    trainer = tb.create_gan_trainer(generator, critic, sgd(generator), sgd(critic), latent_dim=2)
    found = nodes(tmp_path, trainer, batches())
    names = {node.name for node in found}
    assert {name.partition("/")[0] for name in names} == {"generator", "critic"}
    sources = [node.input[0] for node in found if node.op == "aten::tanh"]
    assert len(set(sources) & names) == 2


def test_tracing_leaves_a_frozen_layer_in_eval_mode(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Dropout())
    trainer = Engine(lambda engine, batch: None)
    assert nodes(tmp_path, trainer, [0], model=model, inputs=torch.ones(2, 4))
    assert [layer.training for layer in model] == [False, True]


def test_a_model_that_cannot_be_traced_gives_one_warning(sink):
    class Wordy(nn.Module):
        def forward(self, x):
            return "no tensor"

    trainer = Engine(lambda engine, batch: None)
    tb.ModelGraph(sink, Wordy(), torch.ones(1)).attach(trainer)
    with pytest.warns(UserWarning, match="ModelGraph could not log") as caught:
        assert trainer.run(range(3)).iteration == 3
    assert len(caught) == 1
