import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ignite_tb_ext.analysis import predict
from tests.support import assert_identical, batches, joined, mlp

DATA = batches((8, 8, 3))
X, Y = joined(DATA)
Pair = namedtuple("Pair", "double missing")


class Accumulator(nn.Module):
    total = 100.0

    def reset(self):
        self.total = 0.0

    def forward(self, x):
        self.total = self.total + x
        return self.total


@pytest.mark.parametrize(
    "data",
    [
        X,
        (X,),
        (X, Y),
        [X, Y],
        DATA,
        tuple(DATA),
        list(X.split(8)),
        X.split(8),
        X.chunk(2),
        (X[:9].clone(), X[9:].clone()),
        (X, X.clone()),
        DataLoader(X, 8),
        DataLoader(TensorDataset(X), 8),
        DataLoader(TensorDataset(X, Y), 8),
    ],
)
def test_a_batch_or_a_loader_gives_the_outputs_in_eval_mode(data, device):
    model = nn.Sequential(mlp(), nn.Dropout(), nn.BatchNorm1d(3)).to(device)
    found = predict(model, data)
    assert not found.requires_grad
    torch.testing.assert_close(found, model.eval()(X.to(device)).cpu())


def test_targets_stay_with_their_outputs_in_a_shuffled_loader():
    loader = DataLoader(TensorDataset(X, 2 * X), 8, shuffle=True)
    before = torch.get_rng_state()
    outputs, targets = predict(nn.Identity(), loader, with_targets=True)
    assert len(outputs) == 19
    assert torch.equal(2 * outputs, targets)
    assert_identical(torch.get_rng_state(), before)


def test_several_inputs_with_or_without_a_target():
    model, other = nn.Bilinear(4, 2, 3), torch.randn(19, 2)
    for tensors in ((X, other), (X, other, Y)):
        found = predict(model, DataLoader(TensorDataset(*tensors), 8))
        torch.testing.assert_close(found, model(X, other))


def test_dict_batches_go_through_prepare_batch():
    data = [{"x": x, "y": y} for x, y in DATA]
    found = predict(
        nn.Identity(), data, with_targets=True, prepare_batch=lambda b, **_: (b["x"], b["y"])
    )
    assert_identical(found, (X, Y))


def test_nested_outputs_keep_their_form():
    found = predict(nn.Identity(), DATA, model_transform=lambda x: {"x": x, "p": Pair(2 * x, None)})
    assert_identical(found, {"x": X, "p": (2 * X, None)})
    assert isinstance(found["p"], Pair)


def test_state_is_reset_first_carried_over_batches_and_put_back():
    model = nn.Sequential(Accumulator())
    assert predict(model, DataLoader(torch.ones(3, 1))).flatten().tolist() == [1, 2, 3]
    assert model[0].total == 100


def test_a_function_of_ones_own_forecasts_several_steps():
    def forecast(model, x):
        return torch.stack([model(x) for _ in range(3)], dim=1)

    assert predict(Accumulator(), torch.ones(1), model_fn=forecast).tolist() == [[1, 2, 3]]


def test_a_model_may_reuse_its_output_tensor():
    output = torch.empty(8, 4)
    found = predict(nn.Identity(), DATA[:2], model_transform=output.copy_)
    assert torch.equal(found, X[:16])


def test_a_model_may_differentiate():
    def slope(model, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x)[0]

    found = predict(nn.Tanh(), DATA, model_fn=slope, grad=True)
    torch.testing.assert_close(found, 1 - X.tanh() ** 2)


def test_data_of_unknown_length_streams_to_a_file_and_is_not_held(tmp_path):
    path, sizes = tmp_path / "new" / "scores.npy", []

    def stream():
        for index in range(120):  # the header must make room for more digits
            sizes.append(sum(each.stat().st_size for each in path.parent.glob("*")))
            yield torch.full((10, 1000), float(index))

    def watch(output):
        assert sum(each() is not None for each in outputs) <= 1
        outputs.append(weakref.ref(output))
        return output

    outputs = []
    found = predict(nn.Identity(), stream(), out=path, model_transform=watch)
    assert isinstance(found, np.memmap)
    assert sizes[-1] >= 118 * 40_000
    np.testing.assert_array_equal(np.load(path), np.arange(120.0).repeat(10_000).reshape(-1, 1000))


def test_parts_and_targets_get_files_of_their_own(tmp_path):
    def parts(x):
        return {"../up": x.T.contiguous().T, "low": (x.bfloat16(),)}

    out = tmp_path / "p.npy"
    found, targets = predict(nn.Identity(), DATA, with_targets=True, out=out, model_transform=parts)
    names = sorted(each.name for each in tmp_path.iterdir())
    assert names == ["p.___up.npy", "p.low.0.npy", "p.targets.npy"]
    np.testing.assert_array_equal(found["../up"], X)
    np.testing.assert_array_equal(found["low"][0], X.bfloat16().float())
    np.testing.assert_array_equal(targets, Y)


def test_a_failure_leaves_an_earlier_file_as_it_was(tmp_path):
    path = tmp_path / "p.npy"
    np.save(path, [1])
    with pytest.raises(ValueError, match="cannot be joined"):
        predict(nn.Identity(), [(X, Y), (X[:, :2], Y)], out=path)
    with pytest.raises(ValueError, match="Two arrays"):
        predict(mlp(), DATA, with_targets=True, out=path, model_transform=lambda x: {"targets": x})
    assert list(tmp_path.iterdir()) == [path]
    assert np.load(path).tolist() == [1]


def test_a_hidden_state_is_not_joined_along_its_layers():
    model, x = nn.LSTM(2, 3, batch_first=True), torch.randn(8, 5, 2)
    torch.testing.assert_close(predict(model, x), model(x))
    with pytest.raises(ValueError, match="model_transform"):
        predict(model, DataLoader(x, 4))
    found = predict(model, DataLoader(x, 4), model_transform=lambda output: output[0])
    torch.testing.assert_close(found, model(x)[0])


@pytest.mark.parametrize("count", [3, 11])
def test_a_short_batch_of_sequences_as_long_as_a_full_batch_has_its_samples_first(count):
    x, model = torch.randn(count, 4, 2), nn.Linear(2, 3)
    torch.testing.assert_close(predict(model, DataLoader(x, 4)), model(x))


def test_what_may_be_an_optional_mask_is_not_dropped():
    class Masked(nn.Module):
        def forward(self, x, mask=None):
            return x if mask is None else x * mask

    with pytest.raises(ValueError, match="pass_targets=True"):
        predict(Masked(), (X, X > 0))
    assert predict(Masked(), (X, X > 0), pass_targets=True).equal(X * (X > 0))
    for target in (Y, X[:, :3] > 0):
        assert predict(Masked(), (X, target)).equal(X)


def test_the_halves_of_a_tensor_are_two_batches():
    torch.testing.assert_close(predict(mlp(), X[:16].chunk(2)), mlp()(X[:16]))


@pytest.mark.parametrize("turns_in_model", [False, True])
def test_an_output_with_time_first_is_not_joined_along_time(turns_in_model):
    x, model = torch.randn(8, 5, 2), nn.GRU(2, 3)
    loader = DataLoader(x, 4, collate_fn=lambda samples: torch.stack(samples, 1 - turns_in_model))
    options = {"model_fn": lambda model, x: model(x.transpose(0, 1) if turns_in_model else x)[0]}
    with pytest.raises(ValueError, match="second dimension"):
        predict(model, loader, **options)
    found = predict(model, loader, model_transform=lambda output: output.transpose(0, 1), **options)
    torch.testing.assert_close(found, model(x.transpose(0, 1))[0].transpose(0, 1))


def test_nor_is_one_with_a_single_number_for_each_step():
    loader = DataLoader(torch.randn(8, 5, 2), 4)
    with pytest.raises(ValueError, match="second dimension"):
        predict(nn.Linear(2, 1), loader, model_fn=lambda model, x: model(x)[..., 0].T)


def test_several_patches_of_each_sample_are_joined():
    x, model = torch.randn(4, 3, 1, 5, 5), nn.Conv2d(1, 2, 1)
    found = predict(model, DataLoader(x, 2, collate_fn=torch.cat))
    torch.testing.assert_close(found, model(x.flatten(0, 1)))


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ([], {}, ValueError, "no batches"),
        (TensorDataset(X), {}, TypeError, "DataLoader"),
        (X.numpy(), {}, TypeError, "from_numpy"),
        ([X, X], {}, ValueError, r"iter\(data\)"),
        (X, {"with_targets": True}, ValueError, "no target"),
        (X, {"model_transform": str}, TypeError, "joins tensors"),
    ],
)
def test_mistakes_name_their_fix(data, options, error, message):
    with pytest.raises(error, match=message):
        predict(mlp(), data, **options)


def test_boxes_and_flat_tokens_are_not_taken_for_time_first_in_batches_of_four():
    images = [[torch.rand(3, 4, 4)] * 4] * 2
    found = predict(
        nn.Identity(),
        iter(images),
        prepare_batch=lambda batch, **_: (batch, None),
        model_fn=lambda _, x: [{"boxes": torch.ones(3, 4)} for _ in x],
    )
    assert len(found) == 8
    flat = nn.Sequential(nn.Linear(2, 4), nn.Flatten(0, 1))
    assert predict(flat, DataLoader(torch.randn(8, 5, 2), 4)).shape == (40, 4)


@pytest.mark.parametrize("shapes", [[(2, 5, 4), (2, 7, 4)], [(1, 3, 8, 8), (1, 3, 9, 9)]])
def test_two_batches_of_different_sizes_are_not_taken_for_inputs_and_a_target(shapes):
    with pytest.raises(ValueError, match="may be one batch, or several"):
        predict(nn.Flatten(), [torch.randn(shape) for shape in shapes])


def test_pictures_and_their_float_masks_are_one_batch():
    x = torch.randn(2, 3, 8, 8)
    assert predict(nn.Identity(), [x, torch.ones(2, 1, 8, 8)]).equal(x)
