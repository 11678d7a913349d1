"""Terms that a layer adds to the loss in train mode only."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests.engine.test_checked_weights import hand_written, run
from tests.engine.test_found_weights import padded, tagger, tokens
from tests.processes import on_ranks
from tests.support import assert_identical, gradients_of, joined, relative_error

pytestmark = pytest.mark.filterwarnings("error:.*cannot be combined")


class Auxiliary(nn.Module):
    def __init__(self, term):
        super().__init__()
        self.term = term

    def forward(self, logits):
        return self.term(logits) if self.training else torch.zeros(())


class OwnBatchNorm(nn.Module):
    def forward(self, x):
        return F.batch_norm(
            x, torch.zeros(6).double(), torch.ones(6).double(), training=self.training
        )


class Model(nn.Module):
    def __init__(self, term, norm=None):
        super().__init__()
        self.norm, self.body, self.auxiliary = norm or nn.Identity(), tagger(), Auxiliary(term)

    def forward(self, x, y):
        logits = self.body(self.norm(x))
        return tokens(logits, y) + self.auxiliary(logits)


def batch_entropy(logits):
    usage = (5 * logits).softmax(-1).mean((0, 1))
    return (usage * usage.log()).sum()


def summed(logits):
    return (0.01 * logits.square()).sum() * 2


def trainer_of(model, home, lr=0.0):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    if home == "model":
        return tb.create_trainer(model, optimizer)
    return hand_written(model, model, optimizer)


def error_against(model, reference):
    return relative_error(*(gradients_of(m.named_parameters()) for m in (model, reference)))


@pytest.mark.parametrize("home", ["model", "step"])
def test_a_layers_batch_entropy_is_refused(home):
    model = Model(batch_entropy)
    with pytest.raises(ValueError, match="compares samples"):
        run(trainer_of(model, home, lr=1), padded((4, 3, 5)), tb.GradientAccumulation(3))
    assert_identical(model, Model(batch_entropy))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("home", ["model", "step"])
def test_a_layers_sum_is_added_up(home):
    model, reference, data = Model(summed), Model(summed), padded((4, 3, 5))
    run(trainer_of(model, home), data, tb.GradientAccumulation(3))
    reference(*joined(data)).backward()
    assert error_against(model, reference) < 1e-10


def test_a_layer_that_mixes_samples_and_adds_no_term_stays_out_of_the_experiment():
    model, reference = Model(summed, OwnBatchNorm()), Model(summed, OwnBatchNorm())
    run(trainer_of(model, "model"), data := padded((4, 3, 5)), tb.GradientAccumulation(3))
    logits = torch.cat([reference.body(reference.norm(x)) for x, _ in data])
    (tokens(logits, joined(data)[1]) + summed(logits)).backward()
    assert error_against(model, reference) < 1e-10


def _accumulate_on_a_rank(rank, folder):
    model, reference, data = Model(summed), Model(summed), padded((4, 3, 5, 2))
    trainer = trainer_of(DistributedDataParallel(model), "model")
    run(trainer, data[rank::2], tb.GradientAccumulation(2))
    reference(*joined(data)).backward()
    assert error_against(model, reference) < 1e-10


@pytest.mark.slow
def test_ranks_find_the_same_layers(tmp_path):
    assert on_ranks(_accumulate_on_a_rank, tmp_path) == [0, 0]
