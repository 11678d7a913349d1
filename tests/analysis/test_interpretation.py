"""Top losses, for any task."""

import pickle
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator
from torch import nn
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import ignite_tb_ext as tb
from ignite_tb_ext.analysis import ClassificationInterpretation, Interpretation
from tests.support import assert_identical, batches, mlp, sgd


@pytest.fixture
def task():
    """Regression from 50 pictures, with each one's loss."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    x, y = torch.rand(50, 3, 4, 4), torch.randn(50, 2)
    return model, TensorDataset(x, y), (model(x) - y).square().mean(1).detach()


def interpret(model, data, loss_fn=F.mse_loss, make=tb.create_evaluator, **options):
    interpretation, evaluator = Interpretation(loss_fn, **options), make(model)
    interpretation.attach(evaluator)
    evaluator.run(data)
    return interpretation


def assert_ranked(found, losses, k=None, largest=True):
    expected = losses.sort(descending=largest)
    torch.testing.assert_close(found[0], expected.values[:k])
    assert found[1].tolist() == expected.indices[:k].tolist()


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.MSELoss(),
        nn.MSELoss(reduction="sum"),
        F.mse_loss,
        partial(F.mse_loss, reduction="mean"),
        lambda prediction, target: (prediction - target).square().mean(1),
        lambda prediction, target: (prediction - target).square().mean(),
    ],
)
def test_any_form_of_loss_gives_each_samples_own(task, loss_fn, device):
    model, dataset, losses = task
    make = partial(tb.create_evaluator, device=device)
    found = interpret(model.to(device), DataLoader(dataset, 7), loss_fn, make)

    assert_ranked(found.top_losses(), losses)
    assert_ranked(found.top_losses(5, largest=False), losses, 5, largest=False)
    assert getattr(loss_fn, "reduction", None) != "none"


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator()},
        {"sampler": SubsetRandomSampler(range(20, 50)), "drop_last": True},
        {"sampler": WeightedRandomSampler(torch.ones(50), 50)},
        {"sampler": [9, 3, 40]},
        pytest.param({"shuffle": True, "num_workers": 1}, marks=pytest.mark.slow),
        pytest.param(
            {"shuffle": True, "num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_indices_are_the_datasets_whatever_the_order(task, options):
    model, dataset, losses = task
    loader = DataLoader(dataset, 7, **options)
    interpretation, evaluator = Interpretation(F.mse_loss), tb.create_evaluator(model)
    interpretation.attach(evaluator)
    for epochs in (1, 1, 2, 4):
        evaluator.run(loader, max_epochs=epochs)
        found, indices = interpretation.top_losses()
        assert len(found) == sum(map(len, loader.batch_sampler))
        torch.testing.assert_close(found, losses[indices])


def test_a_sampler_with_state_is_followed_and_not_consumed(task):
    class Alternating(Sampler):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(range(50)[:: (-1) ** self.passes])

    model, dataset, losses = task
    loader = DataLoader(dataset, 7, sampler=Alternating())
    evaluator, interpretation = tb.create_evaluator(model), Interpretation(F.mse_loss)
    interpretation.attach(evaluator)
    evaluator.run(loader, epoch_length=8)
    assert_ranked(interpretation.top_losses(), losses)


def test_samples_are_counted_if_collation_drops_some(task):
    model, dataset, losses = task
    loader = DataLoader(dataset, 10, collate_fn=lambda samples: default_collate(samples[1:]))
    with pytest.warns(UserWarning, match="count samples in the order seen"):
        found = interpret(model, loader)
    assert_ranked(found.top_losses(), losses.view(5, 10)[:, 1:].flatten())


@pytest.mark.parametrize("make", [tb.create_evaluator, create_supervised_evaluator])
@pytest.mark.parametrize("largest", [True, False])
def test_the_plot_shows_the_right_images_of_a_shuffled_loader(task, largest, make):
    model, dataset, losses = task
    loader, view = DataLoader(dataset, 7, shuffle=True), tb.views.Image(0.25, 0.5)
    figure = interpret(model, loader, make=make, keep=5, view=view).plot_top_losses(5, largest)

    for axes, index in zip(figure.axes, losses.argsort(descending=largest)[:5], strict=True):
        expected = (dataset[index][0] * 0.5 + 0.25).permute(1, 2, 0) * 255
        np.testing.assert_allclose(axes.images[0].get_array(), expected, atol=0.51)
        assert f"#{index}, loss {losses[index]:.3g}" in axes.get_title()


def test_nan_is_the_largest_loss_and_ties_go_by_order():
    targets = torch.tensor([1, 2, torch.nan, 2, 0, 2])[:, None]
    data = [(torch.zeros(2, 1, 2, 2), pair) for pair in targets.split(2)]
    found = interpret(nn.Sequential(nn.MaxPool2d(2), nn.Flatten()), data, keep=3)
    assert found.top_losses(3)[1].tolist() == [2, 1, 3]
    shown = [axes.get_title().splitlines()[-1] for axes in found.plot_top_losses(3).axes]
    assert shown == ["#2, loss nan", "#1, loss 4", "#3, loss 4"]


def test_what_is_kept_does_not_grow_with_the_images_or_the_scores():
    def kept_bytes(count):
        found = ClassificationInterpretation(range(100), keep=4)
        evaluator = tb.create_evaluator(nn.Flatten())
        found.attach(evaluator)
        evaluator.run([(torch.randn(100, 1, 10, 10), torch.arange(100)) for _ in range(count)])
        return len(pickle.dumps(found._results()))  # a view would bring its whole batch

    assert kept_bytes(1) < 100 * 100 * 8 + 15_000
    assert kept_bytes(51) - kept_bytes(1) <= 5000 * 16


def test_a_run_that_is_cut_short_has_results(task):
    model, dataset, losses = task
    evaluator, interpretation = tb.create_evaluator(model), Interpretation(F.mse_loss)
    interpretation.attach(evaluator)
    evaluator.run(DataLoader(dataset, 7), max_iters=2)
    assert_ranked(interpretation.top_losses(), losses[:14])


def test_a_dict_output_and_half_precision_are_understood():
    prediction, target = torch.randn(6, 2).bfloat16(), torch.randn(6, 2)
    found = interpret(
        None, [0], make=lambda _: Engine(lambda *_: {"y_pred": prediction, "y": target})
    )
    assert_ranked(found.top_losses(), (prediction.float() - target).square().mean(1))


def test_a_fault_during_training_is_one_warning_and_an_error_when_asked():
    model = mlp()
    trainer = tb.create_trainer(model, sgd(model), nn.CrossEntropyLoss())
    evaluator, interpretation = tb.create_evaluator(model), ClassificationInterpretation(["a", "b"])
    interpretation.attach(evaluator)
    tb.Validate(evaluator, batches()).attach(trainer)
    with pytest.warns(UserWarning, match="There are 2 classes") as caught:
        assert trainer.run(batches(), max_epochs=2).iteration == 8
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="There are 2 classes"):
        interpretation.confusion_matrix()


def test_following_the_order_leaves_the_random_stream_alone(task):
    model, dataset, _ = task
    torch.manual_seed(1)
    list(DataLoader(dataset, 7, shuffle=True))
    expected = torch.get_rng_state()
    torch.manual_seed(1)
    interpret(model, DataLoader(dataset, 7, shuffle=True))
    assert_identical(torch.get_rng_state(), expected)


def test_mistakes_name_their_fix(task):
    model, dataset, _ = task
    with pytest.raises(RuntimeError, match="Attach it to an evaluator"):
        Interpretation(F.mse_loss).top_losses()
    with pytest.raises(ValueError, match="keep=9"):
        interpret(model, DataLoader(dataset, 7), keep=4).plot_top_losses(9)
    with pytest.raises(ValueError, match="indices from top_losses"):
        interpret(mlp(), batches(), F.cross_entropy).plot_top_losses()
    with pytest.raises(TypeError, match="output_transform"):
        interpret(None, [0], make=lambda _: Engine(lambda *_: 1.0))
    with pytest.raises(TypeError, match=r"MSELoss\(\)"):
        Interpretation(nn.MSELoss)


@pytest.mark.slow
def test_numbers_need_no_matplotlib_and_plots_no_pyplot():
    script = """
import sys, torch
from ignite_tb_ext import analysis, create_evaluator
evaluator = create_evaluator(torch.nn.Identity())
found = analysis.ClassificationInterpretation(range(3))
found.attach(evaluator)
evaluator.run([(torch.eye(3), torch.arange(3))])
found.most_confused()
assert "matplotlib" not in sys.modules
assert found.plot_confusion_matrix()._repr_png_().startswith(b"\\x89PNG")
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("epochs", [1, 2])
def test_indices_are_right_though_handlers_draw_before_a_batch(task, workers, epochs):
    model, dataset, losses = task
    evaluator, interpretation = tb.create_evaluator(model), Interpretation(F.mse_loss)
    interpretation.attach(evaluator)
    evaluator.add_event_handler(Events.GET_BATCH_STARTED, lambda: torch.rand(3))
    evaluator.run(DataLoader(dataset, 7, shuffle=True, num_workers=workers), max_epochs=epochs)
    assert_ranked(interpretation.top_losses(), losses)


@pytest.mark.parametrize("restart", [Engine.terminate_epoch, Engine.set_data])
def test_indices_are_right_after_a_handler_begins_another_pass(task, restart):
    model, dataset, losses = task
    loader = DataLoader(dataset, 10, shuffle=True)
    evaluator, interpretation = tb.create_evaluator(model), Interpretation(F.mse_loss)
    interpretation.attach(evaluator)
    arguments = [loader] if restart is Engine.set_data else []
    evaluator.on(Events.ITERATION_COMPLETED(once=2))(lambda: restart(evaluator, *arguments))
    evaluator.run(loader, max_epochs=1 if arguments else 2)
    found, indices = interpretation.top_losses()
    assert len(found) == 50
    torch.testing.assert_close(found, losses[indices])


class Unrepeatable(Sampler):
    """Nothing that could be saved and restored decides its order."""

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(50), 50))

    def __len__(self):
        return 50


def reused_list():
    batch = []
    for start in range(49, -1, -5):
        batch[:] = range(start, start - 5, -1)
        yield batch


class Buckets:
    __iter__ = staticmethod(reused_list)


SAMPLERS = {
    "a subclass": lambda data: {"batch_size": 7, "sampler": Unrepeatable()},
    "lists": lambda data: {"batch_sampler": [[9, 3], [40, 2, 7], [1]]},
    "a batch sampler that reuses its list": lambda data: {"batch_sampler": Buckets()},
    "whole batches": lambda data: {"batch_size": None, "sampler": [[9, 3], [40, 2, 7]]},
    "drawn as it goes": lambda data: {
        "batch_size": 7,
        "sampler": RandomSampler(data, replacement=True, generator=torch.default_generator),
    },
}
WORKERS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


@pytest.mark.filterwarnings("error:Interpretation")
@pytest.mark.parametrize(
    "workers", [pytest.param(w, marks=[pytest.mark.slow] * bool(w)) for w in WORKERS], ids=str
)
@pytest.mark.parametrize("kind", SAMPLERS)
def test_indices_are_the_datasets_under_any_sampler(task, kind, workers):
    model, dataset, losses = task
    if workers and "reuses" in kind:
        pytest.skip("torch's own queue would send the list after it has changed")
    loader = DataLoader(dataset, **SAMPLERS[kind](dataset), **workers)
    samplers = loader.sampler, loader.batch_sampler
    evaluator, interpretation = tb.create_evaluator(model), Interpretation(F.mse_loss)
    interpretation.attach(evaluator)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: torch.rand(3))
    for _ in range(2):
        evaluator.run(loader)
        found, indices = interpretation.top_losses()
        torch.testing.assert_close(found, losses[indices])
    assert (loader.sampler, loader.batch_sampler) == samplers


def test_a_loss_that_squeezes_gives_each_samples_own():
    logits, labels = torch.randn(6, 1), torch.rand(6).round()
    bce = F.binary_cross_entropy_with_logits
    found = interpret(nn.Identity(), [(logits, labels)], lambda p, y: bce(p.squeeze(), y))
    assert_ranked(found.top_losses(), bce(logits[:, 0], labels, reduction="none"))


def test_a_samples_loss_leaves_its_padding_out():
    scores, y = torch.randn(4, 3, 10), torch.randint(3, (4, 10))
    y[0, 1:], y[1, 5:] = -100, -100
    evaluator, found = tb.create_evaluator(nn.Identity()), Interpretation(nn.CrossEntropyLoss())
    found.attach(evaluator)
    evaluator.run([(scores, y)])
    losses, indices = found.top_losses()
    expected = [F.cross_entropy(scores[[at]], y[[at]]) for at in indices.tolist()]
    torch.testing.assert_close(losses, torch.stack(expected))
