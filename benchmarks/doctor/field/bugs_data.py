"""Mistakes in the data, and in how they are loaded."""

import torch
import torch.nn.functional as F
from ignite.engine import create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb

from .parts import (
    accuracy,
    adam,
    by_hand,
    cnn,
    diabetes,
    digits,
    loader,
    mlp,
    predict,
    r2,
    script,
    sgd,
)
from .script import Script, bug


@bug("data", "https://github.com/Deci-AI/super-gradients/issues/416")
def sorted_and_not_shuffled(buggy: bool) -> Script:
    """The samples are stored class by class, and the loader does not shuffle them."""
    (x, y), valid = digits()
    order = y.argsort(stable=True)
    train = loader((x[order], y[order]), shuffle=not buggy)
    model = mlp()
    return script(tb.create_trainer, model, sgd(model), train, valid)


@bug("data", "https://github.com/nttcslab/byol-a/issues/5")
def validation_not_standardized(buggy: bool) -> Script:
    """Training inputs are standardized, and validation inputs are left as they came."""
    (x, y), (valid_x, valid_y) = ((16 * x, y) for x, y in digits())
    mean, std = x.mean(0), x.std(0) + 1
    valid = (valid_x if buggy else (valid_x - mean) / std), valid_y
    model = mlp()
    return script(create_supervised_trainer, model, adam(model), ((x - mean) / std, y), valid)


@bug("data", "https://github.com/Belval/CRNN/issues/62")
def raw_pixel_values(buggy: bool) -> Script:
    """Pixels reach the model as 0 to 255, and not as 0 to 1."""
    train, valid = (((255 * x).round() / (1 if buggy else 255), y) for x, y in digits(1, 8, 8))
    model = cnn()
    return script(by_hand, model, sgd(model), train, valid)


@bug("data", "https://github.com/ratschlab/aestetik/issues/8")
def validation_in_training_set(buggy: bool) -> Script:
    """The training loader gets the whole set and not its part, which flatters the validation loss.
    The score is on a third set, and does not show it."""
    (x, y), test = digits()
    x, y = x[:480], y[:480]
    train, valid = (x, y) if buggy else (x[:320], y[:320]), (x[320:], y[320:])
    model = mlp()

    def score():
        return accuracy(model, *test)

    return script(tb.create_trainer, model, adam(model), train, valid, epochs=24, score=score)


@bug("data", "https://github.com/chuanyangjin/fast-DiT/issues/4")
def labels_in_another_order(buggy: bool) -> Script:
    """Inputs and labels come from two unsorted listings of files, and are paired by position."""

    def paired(x, y):
        inputs, labels = torch.randperm(len(x)).tolist(), torch.randperm(len(y)).tolist()
        return (x[inputs], y[labels]) if buggy else (x[sorted(inputs)], y[sorted(labels)])

    train, valid = (paired(*part) for part in digits())
    model = mlp()
    return script(create_supervised_trainer, model, adam(model), train, valid)


@bug("data", "https://github.com/pytorch/vision/issues/6753")
def mask_flipped_apart(buggy: bool) -> Script:
    """An image and its mask are flipped by separate draws, so half the pairs do not match."""

    class Flipped(TensorDataset):
        def __getitem__(self, index):
            image, mask = super().__getitem__(index)
            flip_image, flip_mask = (torch.rand(2) < 0.5).tolist()
            if not buggy:
                flip_mask = flip_image
            return image.flip(-1) if flip_image else image, mask.flip(-1) if flip_mask else mask

    train, valid = ((x + torch.randn_like(x) / 10, (x > 0.5).float()) for x, _ in digits(1, 8, 8))
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))

    def overlap():
        found, wanted = predict(model, valid[0]) > 0, valid[1].bool()
        return (found & wanted).sum() / (found | wanted).sum()

    train, loss_fn = DataLoader(Flipped(*train), 32, shuffle=True), nn.BCEWithLogitsLoss()
    return script(by_hand, model, adam(model, 0.01), train, valid, loss_fn, score=overlap)


@bug("data", "https://github.com/4uiiurz1/pytorch-nested-unet/issues/62")
def divided_by_255_twice(buggy: bool) -> Script:
    """Pixels that already lie between 0 and 1 are divided by 255, which leaves almost no signal."""
    train, valid = ((x / 255 if buggy else x, y) for x, y in digits(1, 8, 8))
    model = cnn()
    return script(tb.create_trainer, model, sgd(model), train, valid)


@bug("data", "https://github.com/weecology/DeepForest/pull/1147")
def classes_numbered_per_split(buggy: bool) -> Script:
    """Each split numbers the classes that it holds. Validation lacks one, so later ones slip."""
    train, (x, y) = digits()
    x, y = x[y != 3], y[y != 3]
    classes = (y if buggy else train[1]).unique()
    model = mlp()
    return script(by_hand, model, adam(model), train, (x, torch.searchsorted(classes, y)))


@bug("data", "https://github.com/pytorch/vision/issues/680")
def stored_samples_normalized_in_place(buggy: bool) -> Script:
    """The dataset normalizes its own tensors in place, so each epoch does it once more."""

    class Normalized(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x.sub_(0.3).div_(0.4) if buggy else (x - 0.3) / 0.4, y

    train, (x, y) = digits()
    train = DataLoader(Normalized(*train), 32, shuffle=True)
    model = mlp()
    return script(create_supervised_trainer, model, adam(model), train, ((x - 0.3) / 0.4, y))


@bug("data", "https://github.com/pytorch-tabular/pytorch_tabular/issues/21")
def target_among_features(buggy: bool) -> Script:
    """The target's column is also among the inputs, so validation looks perfect. The score is on
    rows where that column is unknown, and is filled with its mean."""

    def features(x, known):
        return torch.cat([x, known[:, None]], 1) if buggy else x

    train, (x, y) = diabetes()
    train, valid = ((features(x, y), y[:, None]) for x, y in (train, (x, y)))
    model = mlp(train[0].shape[1], 1, width=16)

    def score():
        return r2(model, features(x, torch.zeros_like(y)), y)

    trainer = tb.create_trainer
    return script(trainer, model, adam(model), train, valid, F.mse_loss, epochs=24, score=score)
