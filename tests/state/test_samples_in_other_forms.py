"""Samples that a script keeps in another form than the latest batch's stay out of checkpoints."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn
from torchvision.utils import make_grid

import ignite_tb_ext as tb
from tests.support import sgd

LABELS = torch.arange(8) % 3


def stored(folder, model, data, keep=None, valid=None):
    trainer, kept = tb.create_trainer(model, sgd(model), F.cross_entropy), {}
    keeper = trainer if valid is None else tb.create_evaluator(model)
    if valid is not None:
        tb.Validate(keeper, valid).attach(trainer)
    if keep is not None:
        keeper.add_event_handler(Events.ITERATION_COMPLETED, lambda e: keep(kept, e.state.batch[0]))
    tb.AutoResume(folder).attach(trainer)
    trainer.run(data)
    [file] = folder.glob("*.pt")
    return file.read_bytes(), kept.get("x")


def bytes_of(tensor):
    return tensor.contiguous().numpy().tobytes()


@pytest.mark.parametrize(
    "keep",
    [
        lambda kept, x: kept.update(x=make_grid(x)),
        lambda kept, x: kept.update(x=x.permute(0, 2, 3, 1).contiguous()),
        lambda kept, x: kept.setdefault("x", x.flatten(1)),
    ],
)
def test_pictures(keep, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, 3))
    file, kept = stored(tmp_path, model, [(x, LABELS) for x in torch.rand(3, 8, 3, 6, 6)], keep)
    assert bytes_of(kept) not in file


@pytest.mark.parametrize("in_validation", [False, True])
def test_tokens_of_another_length(in_validation, tmp_path):
    *data, valid = [(torch.randint(100, (8, length)), LABELS) for length in (10, 12, 16)]
    arguments = data, lambda kept, x: kept.setdefault("x", x), [valid] if in_validation else None
    file, kept = stored(tmp_path, nn.EmbeddingBag(100, 3), *arguments)
    assert bytes_of(kept) not in file


def test_the_data_that_a_model_was_built_with(tmp_path):
    model, x, noise = nn.Linear(4, 3), torch.randn(8, 4), torch.randn(5, 7)
    model.train_inputs, model.projection = (x,), noise
    file, _ = stored(tmp_path, model, [(x, LABELS)])
    assert (bytes_of(x) in file, bytes_of(noise) in file) == (False, True)


class Keeping(nn.Linear):
    def __init__(self, keep):
        super().__init__(108, 3)
        self.keep, self.kept = keep, []

    def forward(self, x):
        self.kept = self.keep(self.kept, x)
        return super().forward(x.flatten(1))


@pytest.mark.parametrize(
    "keep",
    [
        lambda kept, x: [x],
        lambda kept, x: [*kept, x],
        lambda kept, x: [x.flatten(1)],
        lambda kept, x: [(x - 0.5) / 0.2],
    ],
)
def test_the_pictures_that_a_layer_keeps_are_left_out_and_named(keep, tmp_path):
    data = [(x, LABELS) for x in torch.rand(3, 8, 3, 6, 6)]
    file, _ = stored(tmp_path, model := Keeping(keep), data)
    assert bytes_of(model.kept[-1]) not in file
    with pytest.warns(UserWarning, match="'model.kept' did not come back"):
        stored(tmp_path, Keeping(keep), data)


@pytest.mark.parametrize("shape", [(108,), (3, 6, 6)])
def test_a_hidden_state_in_the_shape_of_a_batch_is_stored(shape, tmp_path):
    model = Keeping(lambda kept, x: [(sum(kept) + x).tanh()])
    file, _ = stored(tmp_path, model, [(x, LABELS) for x in torch.rand(3, 8, *shape)])
    assert bytes_of(model.kept[-1]) in file


def test_a_mask_for_pruning_is_no_batch_of_tokens(tmp_path):
    class Masked(nn.Linear):
        def forward(self, mask):
            return super().forward(mask.float())

    mask, data = torch.rand(8, 24) > 0.5, [(torch.rand(8, 10) > 0.5, LABELS)]
    file, _ = stored(tmp_path, Masked(10, 3), data, lambda kept, x: kept.update(x=mask.clone()))
    assert bytes_of(mask) in file
