"""Accelerate's `device_map`, which keeps some weights on disk and leaves meta tensors behind."""

import pytest
import torch
import torch.nn.functional as F

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, mlp, plain_loop, sgd

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow


def with_frozen_first_layer():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def test_a_model_whose_first_layer_is_offloaded_trains_and_is_watched(sink, tmp_path):
    places = {"0": "disk", "1": "cpu", "2": "cpu"}
    model = accelerate.dispatch_model(with_frozen_first_layer(), places, offload_dir=tmp_path)
    assert model[0].weight.is_meta
    trainer, data = tb.create_trainer(model, sgd(model[2]), F.cross_entropy), batches()
    tb.MixedPrecision(dtype=torch.bfloat16).attach(trainer)
    tb.Monitor(sink, histograms_every=2, stats_every=2).attach(trainer)
    tb.Doctor(sink, every=2).attach(trainer)
    with pytest.warns(UserWarning, match="leaves out 2 .*model/weights/0.weight") as caught:
        trainer.run(data)
    assert (len(caught), sink.dropped) == (1, 0)
    assert sorted(sink.histograms) == ["model/weights/2.bias", "model/weights/2.weight"]

    plain = with_frozen_first_layer()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        plain_loop(plain, sgd(plain[2]), F.cross_entropy, data)
    assert_identical(model[2], plain[2])
    assert_identical(tb.predict(model, data[0][0]), plain(data[0][0]))
