import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn

from ignite_tb_ext import (
    GradientAccumulation,
    GradientNoiseScale,
    MemorySink,
    MixedPrecision,
    create_trainer,
)
from tests.support import batches, mlp, plain_loop, steps


def standing_still(model, loss_fn, sink, window, **options):
    trainer = create_trainer(model, torch.optim.SGD(model.parameters(), lr=0), loss_fn)
    handlers = GradientAccumulation(window), GradientNoiseScale(sink, **{"every": 1} | options)
    for handler in handlers:
        handler.attach(trainer)
    return trainer, handlers


def latest(sink):
    return {tag.rpartition("/")[2]: series[-1][1] for tag, series in sink.scalars.items()}


def by_hand(data):
    """The estimator of the paper's appendix, on gradients from a plain loop."""
    model = mlp()
    _, found = plain_loop(model, torch.optim.SGD(model.parameters(), 0), F.cross_entropy, data)
    gradients = np.stack([torch.cat([g.flatten() for g in each.values()]) for each in found])
    sizes = np.array([len(target) for _, target in data])
    small, large = sizes.mean(), sizes.sum()
    of_small = np.average((gradients**2).sum(1), weights=sizes)
    of_large = (np.average(gradients, 0, sizes) ** 2).sum()
    return {
        "variance": (of_small - of_large) / (1 / small - 1 / large),
        "squared_norm": (large * of_large - small * of_small) / (large - small),
    }


@pytest.mark.parametrize(("noise", "sizes"), [(1.0, (8, 8, 8, 8)), (3.0, (4, 30, 9, 21))])
def test_it_finds_the_known_noise_scale_of_a_regression(noise, sizes, sink):
    """For x ~ N(0, I) and an error e in the weights, one sample's gradient 2(x·e + ε)x has the
    mean 2e, and the total variance 4((d + 1)‖e‖² + dσ²)."""
    model = nn.Linear(10, 1, bias=False)
    model.weight.data = F.normalize(torch.randn(1, 10))
    data = [(torch.randn(size, 10), noise * torch.randn(size, 1)) for size in sizes * 400]
    standing_still(model, F.mse_loss, sink, 4, decay=0.999)[0].run(data)
    scale = 11 + 10 * noise**2
    expected = {"scale": scale, "squared_norm": 4, "variance": 4 * scale}
    assert latest(sink) == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("window", [4, 6], ids=["full", "short"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_one_estimate_matches_the_formula_on_unequal_batches(reduction, window, sink, device):
    sizes, loss_fn = (3, 12, 5, 20), nn.CrossEntropyLoss(reduction=reduction)
    standing_still(mlp().to(device), loss_fn, sink, window)[0].run(batches(sizes, device=device))
    expected = by_hand(batches(sizes))
    assert {key: latest(sink)[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("masters", [False, True])
def test_a_loss_scale_and_a_dropped_window_leave_no_mark(masters, sink):
    data = batches((8, 16, 4))
    trainer, _ = standing_still(mlp(), F.cross_entropy, sink, 3)
    MixedPrecision(init_scale=1024, master_weights=masters).attach(trainer)
    trainer.run([(torch.full((2, 4), torch.nan), torch.tensor([0, 1]))] * 3 + data)
    assert steps(sink.scalars["model/gradient_noise/variance"]) == [6]
    assert latest(sink)["variance"] == pytest.approx(by_hand(data)["variance"], rel=0.01)


def test_a_batch_with_nothing_to_count_is_passed_over(sink):
    data = batches((8, 6))
    empty = data[0][0], torch.full((8,), -100)
    standing_still(mlp(), F.cross_entropy, sink, 3)[0].run([data[0], empty, data[1]])
    assert latest(sink)["variance"] == pytest.approx(by_hand(data)["variance"], rel=1e-4)


@pytest.mark.parametrize("stop", [3, 5, 6])
def test_a_resumed_run_logs_the_same(stop, sink):
    data, saved = batches([8] * 12), io.BytesIO()
    trainer, handlers = standing_still(mlp(), F.cross_entropy, sink, 3, every=2)
    save = lambda: torch.save([each.state_dict() for each in handlers], saved)  # noqa: E731
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), save)
    trainer.run(data)

    with MemorySink() as later:
        trainer, handlers = standing_still(mlp(), F.cross_entropy, later, 3, every=2)
        for handler, state in zip(handlers, torch.load(io.BytesIO(saved.getvalue())), strict=True):
            handler.load_state_dict(state)
        trainer.load_state_dict({"iteration": stop, "epoch_length": 12, "max_epochs": 1})
        trainer.run(data[stop:])
    rest = {tag: [p for p in series if p[0] > stop] for tag, series in sink.scalars.items()}
    assert later.scalars == {tag: series for tag, series in rest.items() if series} != {}


def test_it_needs_a_window(sink):
    trainer, (accumulation, _) = standing_still(mlp(), F.cross_entropy, sink, 1)
    with pytest.warns(UserWarning, match="nothing to compare"):
        trainer.run(batches())
    accumulation.detach(trainer)
    with pytest.raises(RuntimeError, match=r"GradientAccumulation\(2\)"):
        trainer.run(batches())
    with pytest.raises(ValueError, match="below 1"):
        GradientNoiseScale(sink, decay=1)
