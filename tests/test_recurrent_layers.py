"""Torch's recurrent layers, which on a GPU run through cuDNN and under its rules."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ignite_tb_ext as tb
from tests.support import CUDA, assert_identical, batches, joined, sgd

pytestmark = pytest.mark.filterwarnings("error:RNN module weights are not part of single")


@pytest.fixture(params=["cpu", CUDA])  # the simulated device has no recurrent kernels
def device(request):
    return request.param


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(1, 3, num_layers=2, dropout=dropout, batch_first=True)

    def forward(self, x):
        return self.lstm(x[..., None])[0][:, -1]


def trainer_of(model, device):
    return tb.create_trainer(model.to(device), sgd(model), F.cross_entropy, device)


def test_validation_leaves_their_dropout_as_it_was(device):
    def run(validating):
        model = Recurrent(dropout=0.5)
        trainer = trainer_of(model, device)
        if validating:
            tb.Validate(tb.create_evaluator(model, device=device), batches()).attach(trainer)
        trainer.run(batches(), max_epochs=2)
        return model

    assert_identical(run(validating=True), run(validating=False))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_auto_resume_warns_of_the_dropout_that_cudnn_keeps_to_itself(dropout, tmp_path, device):
    trainer = trainer_of(Recurrent(dropout), device)
    tb.AutoResume(tmp_path).attach(trainer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.run(batches())
    assert sum("cuDNN" in str(each.message) for each in caught) == (
        device == "cuda" and dropout > 0
    )


def test_an_evaluation_can_differentiate_through_them(device):
    def saliency(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)[0]

    model, (x, y) = Recurrent(dropout=0.5).to(device), joined(batches())
    expected = saliency(Recurrent(), x)
    evaluator = tb.create_evaluator(model, device=device, grad=True, model_fn=saliency)

    torch.testing.assert_close(evaluator.run([(x, y)]).output[0].cpu(), expected)
    torch.testing.assert_close(tb.predict(model, x, grad=True, model_fn=saliency), expected)
    assert torch.backends.cudnn.enabled


def test_their_weights_stay_in_one_block_after_master_weights(device):
    model, data = Recurrent(), batches()
    trainer, precision = trainer_of(model, device), tb.MixedPrecision(master_weights=True)
    precision.attach(trainer)
    trainer.run(data)
    precision.detach(trainer)
    assert tb.predict(model, data).isfinite().all()


def test_their_averaged_weights_are_in_one_block(device):
    model, data = Recurrent(), batches()
    trainer, averaging = trainer_of(model, device), tb.WeightAveraging(1)
    averaging.attach(trainer)
    before = tb.predict(averaging.model, data)
    torch.testing.assert_close(before, tb.predict(model, data))
    trainer.run(data)
    torch.testing.assert_close(tb.predict(averaging.model, data), tb.predict(model, data))
