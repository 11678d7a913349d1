"""Batches of torch_geometric's, which are objects and no containers."""

import pytest
import torch
from torch import nn

import ignite_tb_ext as tb
from ignite_tb_ext._torch.batches import to_device
from ignite_tb_ext._torch.samples import samples_seen

geometric = pytest.importorskip("torch_geometric")


@pytest.fixture
def graphs():
    each = [geometric.data.Data(x=x) for x in torch.randn(8, 3, 4)]
    return geometric.data.Batch.from_data_list(each)


def test_one_batch_is_predicted(graphs):
    class OfNodes(nn.Linear):
        def forward(self, batch):
            return super().forward(batch.x)

    model = OfNodes(4, 2)
    assert torch.equal(tb.predict(model, graphs), model(graphs))


def test_a_batch_is_moved_and_the_original_stays(graphs):
    moved, _ = to_device((graphs, torch.ones(8)), "meta")
    assert (moved.x.is_meta, moved.batch.is_meta, graphs.x.is_cpu) == (True, True, True)


def test_graphs_and_texts_are_counted(graphs):
    assert samples_seen(graphs) == samples_seen({"text": ["a b"] * 8}) == 8
