"""Handlers in one line on MONAI's own engines, against a plain loop."""

import pytest
import torch
from torch import nn

import ignite_tb_ext as tb
from tests.support import assert_identical, relative_error, steps

monai = pytest.importorskip("monai")
pytestmark = pytest.mark.slow

IMAGES = torch.randn(14, 1, 8, 8, generator=torch.Generator().manual_seed(0))
LOSS = nn.BCEWithLogitsLoss()


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 1, 1))
    return model, torch.optim.SGD(model.parameters(), 0.5, 0.9)


def loader(images=IMAGES):
    meta = monai.data.MetaTensor
    items = [{"image": meta(x), "label": meta((x > 0).float())} for x in images]
    return monai.data.DataLoader(items, batch_size=3)


def trained(*handlers, images=IMAGES):
    model, optimizer = network()
    trainer = monai.engines.SupervisedTrainer("cpu", 2, loader(images), model, optimizer, LOSS)
    for handler in handlers:
        handler.attach(trainer)
    trainer.run()
    return model.state_dict()


def plain(size, images=IMAGES, amp=False, penalty=0):
    (model, optimizer), scaler = network(), torch.amp.GradScaler("cpu", 256, enabled=amp)
    for x in images.split(size) * 2:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=amp):
            loss = LOSS(output := model(x), (x > 0).float())
        scaler.scale(loss + penalty * output.square().mean() if penalty else loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


@pytest.mark.filterwarnings("error:.*could not log", "error:Doctor")
def test_watching_changes_nothing(sink):
    assert_identical(trained(tb.Monitor(sink, loss_every=5, stats_every=5), tb.Doctor()), plain(3))
    assert steps(sink.scalars["train/loss"]) == [5, 10]
    assert steps(sink.scalars["model/gradients/global_norm"]) == [5, 10]


def test_accumulation_with_a_penalty_is_one_big_batch():
    penalty = tb.Regularizer(lambda step: 0.1 * step.output.square().mean())
    assert (
        relative_error(trained(tb.GradientAccumulation(2), penalty), plain(6, penalty=0.1)) < 1e-6
    )


def test_fp16_is_autocast_with_a_grad_scaler():
    assert_identical(trained(tb.MixedPrecision(init_scale=256)), plain(3, amp=True))


def test_a_batch_with_nan_is_left_out():
    images = torch.cat([IMAGES[:3] * torch.nan, IMAGES])
    assert_identical(trained(tb.SkipNonFinite(), images=images), plain(3))


@pytest.mark.filterwarnings("error:.*could not log")
def test_the_average_the_grids_and_the_table_see_the_post_processed_output(sink):
    model, optimizer = network()
    dice = monai.handlers.MeanDice(output_transform=monai.handlers.from_engine(["pred", "label"]))
    evaluator = monai.engines.SupervisedEvaluator(
        "cpu",
        loader(),
        model,
        postprocessing=monai.transforms.AsDiscreted("pred", threshold=0.0),
        key_val_metric={"dice": dice},
    )
    validation = [monai.handlers.ValidationHandler(1, evaluator)]
    trainer = monai.engines.SupervisedTrainer(
        "cpu", 2, loader(), model, optimizer, LOSS, train_handlers=validation
    )
    tb.Monitor(sink, evaluator=evaluator, images=loader(), images_every=5).attach(trainer)
    tb.EMA(0.0).attach(trainer)
    tb.PredictionTable(sink, tb.views.Image(), tb.views.Image(), n=4).attach(evaluator)
    trainer.run()

    assert evaluator.state.metrics["ema_dice"] == evaluator.state.metrics["dice"] > 0.5
    assert steps(sink.images["images/valid/generated"]) == [5, 10]
    assert len(sink.tables["valid/predictions"][0][1].rows) == 4
