import random

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ignite_tb_ext as tb
from tests.support import batches, mlp, sgd, values


def run(sink, fn, model=None, device="cpu", **options):
    model = model or mlp()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy, device)
    tb.Samples(sink, fn, every=2, **options).attach(trainer)
    trainer.run(batches())
    return sink


def test_it_runs_in_eval_mode_from_one_seed(sink, device):
    model, other, seen = nn.Sequential(mlp(), nn.Dropout()).to(device), nn.Dropout(), []

    def sample():
        seen.append((model[1].training, other.training, torch.is_grad_enabled()))
        return {
            "torch": torch.rand((), device=device),
            "others": np.random.rand() + random.random(),
        }

    run(sink, sample, model, device, seed=7)
    assert seen == [(False, False, False)] * 2
    assert (model.training, other.training) == (True, True)
    torch.manual_seed(7)
    assert values(sink.scalars["samples/torch"]) == [torch.rand((), device=device).item()] * 2
    expected = np.random.RandomState(7).rand() + random.Random(7).random()
    assert values(sink.scalars["samples/others"]) == [expected] * 2


PIXELS = torch.randint(
    256, (2, 3, 5, 6), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


@pytest.mark.parametrize(
    ("made", "options"),
    [
        (PIXELS, {}),
        (list(PIXELS), {}),
        (PIXELS.permute(0, 2, 3, 1).numpy(), {}),
        ([PIL.Image.fromarray(image.permute(1, 2, 0).numpy()) for image in PIXELS], {}),
        (PIXELS / 127.5 - 1, {"view": tb.views.Image(0.5, 0.5)}),
    ],
    ids=["batch", "list", "channels last", "PIL", "normalised"],
)
def test_images_of_any_form_make_the_same_grid(made, options, sink):
    sink.image("expected", PIXELS, 0)
    run(sink, lambda: made, tag="pictures", **options)
    np.testing.assert_array_equal(sink.images["pictures"][0][1], sink.images["expected"][0][1])


def test_text_and_rows(sink):
    rows = [{"prompt": "<b>2+2</b>", "answer": 4}]
    made = {
        "one": "a",
        "several": ["a", "b"],
        "rows": rows,
        "frame": pd.DataFrame(rows),
        "none": None,
    }
    run(sink, lambda: made)
    assert {tag: series[0] for tag, series in sink.texts.items()} == {
        "samples/one": (2, "a"),
        "samples/several": (2, "a\n\nb"),
    }
    assert [series[0][1].rows for series in sink.tables.values()] == [[["<b>2+2</b>", 4]]] * 2


@pytest.mark.parametrize("fn", [object, lambda: torch.zeros(3), lambda: 1 / 0])
def test_a_failure_is_one_warning_and_training_goes_on(fn, sink):
    with pytest.warns(UserWarning, match="Samples could not log at step 2") as caught:
        run(sink, fn)
    assert (len(caught), sink.dropped) == (1, 2)


def test_pictures_of_several_sizes_are_logged_one_by_one(sink):
    run(sink, lambda: {"found": [torch.rand(3, 4, 5), torch.rand(3, 6, 5)], "words": "two"})
    assert list(sink.images) == ["samples/found/0", "samples/found/1"]
    assert values(sink.texts["samples/words"]) == ["two"] * 2
