import pytest
import torch
from torch import nn
from torchvision.models import SwinTransformer, resnet18, shufflenet_v2_x0_5

from ignite_tb_ext.analysis import cut_model, num_features
from tests.support import mlp


def test_a_resnet_is_cut_before_its_pooling():
    model, x = resnet18().eval(), torch.randn(1, 3, 32, 32)
    body = cut_model(model)
    assert list(body) == list(cut_model(model, -2)) == list(cut_model(model, "avgpool"))
    assert body.layer4 is model.layer4
    assert num_features(body) == model.fc.in_features
    assert torch.equal(model.fc(model.avgpool(body(x)).flatten(1)), model(x))


def test_a_model_is_not_cut_at_its_stems_pooling():
    with pytest.raises(ValueError, match="no pooling layer after its body"):
        cut_model(shufflenet_v2_x0_5())


def test_a_reused_child_is_kept_each_time():
    relu = nn.ReLU()
    model = nn.Sequential(nn.Linear(2, 2), relu, nn.Linear(2, 2), relu, nn.Linear(2, 1))
    assert list(cut_model(model, 4)) == list(model)[:4]


@pytest.mark.parametrize("cut", [None, 0, 4, -3, "head", 1.5])
def test_a_cut_that_leaves_no_body_is_refused(cut):
    with pytest.raises(ValueError, match="1, 2"):
        cut_model(mlp(), cut)


@pytest.mark.parametrize(
    "model",
    [
        nn.Linear(4, 7),
        nn.Conv1d(2, 7, 3),
        nn.Conv2d(1, 7, 100).double(),
        nn.Sequential(nn.Embedding(5, 3), nn.LSTM(3, 7)),
        nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(28 * 28, 7)),
    ],
)
def test_the_width_is_found_without_an_example(model):
    assert num_features(model) == 7


def test_an_example_and_a_dimension_can_be_given():
    with pytest.raises(ValueError, match=r"num_features\(model, x\)"):
        num_features(nn.Flatten())
    assert num_features(nn.Flatten(), torch.ones(2, 3, 4)) == 12
    assert num_features(nn.Linear(4, 7), torch.ones(2, 3, 3, 4), dim=-1) == 7


def test_channels_may_come_last():
    swin = SwinTransformer([4, 4], 6, [1, 1], [1, 1], [2, 2])
    assert num_features(swin.features) == swin.head.in_features


def test_a_single_parameter_at_the_end_is_no_width():
    assert (
        num_features(nn.Sequential(nn.Conv2d(3, 16, 3), nn.PReLU(), nn.AdaptiveAvgPool2d(1))) == 16
    )
