import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import Normalize

from ignite_tb_ext import ImageGrids, TensorBoardSink, create_trainer, views
from tests.support import Apply, decode_png, read_events, steps


def drawn(sink, model, data, iterations=1, **options):
    engine = Engine(lambda engine, batch: None)
    ImageGrids(sink, model, data, every=1, **options).attach(engine)
    engine.run(range(iterations))


def tiles(grid, size, count=4):
    """The images of a 2×2 grid, back at their own size, as `(N, 3, size, size)`."""
    side = (grid.shape[0] - 6) // 2
    corners = [(2 + (side + 2) * (i // 2), 2 + (side + 2) * (i % 2)) for i in range(count)]
    stride = side // size
    cut = [grid[top : top + side : stride, left : left + side : stride] for top, left in corners]
    return np.stack(cut).transpose(0, 3, 1, 2).astype(int)


def random_bytes(channels, size=8):
    return torch.randint(256, (4, channels, size, size), dtype=torch.uint8)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", ["uint8", "float", "signed", "normalised"])
def test_pixels_in_the_event_file_are_the_originals(form, channels, tmp_path, device):
    original, view = random_bytes(channels), None
    images = {"uint8": original, "signed": original / 127.5 - 1}.get(form, original / 255)
    if form == "normalised":
        mean, std = [0.4, 0.5, 0.6][:channels], [0.2, 0.1, 0.3][:channels]
        images, view = Normalize(mean, std)(images), views.Image(mean, std)
    with TensorBoardSink(tmp_path) as sink:
        pair = images.flip(0).to(device), images.to(device)
        drawn(sink, Apply(lambda x: x.flip(-1)), pair, view=view)

    shown = original.expand(-1, 3, -1, -1)
    expected = {"input": shown.flip(0), "generated": shown.flip(0, -1), "target": shown}
    for kind, pixels in expected.items():
        (event,) = read_events(tmp_path).Images(f"images/valid/{kind}")
        assert event.width > 128  # enlarged
        assert (tiles(decode_png(event.encoded_image_string), 8) == pixels.numpy()).all()


@pytest.mark.parametrize("brightest", [1, 40])
def test_generated_and_target_share_one_brightness_scale(brightest, sink):
    target = torch.linspace(0, brightest, 256).view(4, 1, 8, 8)
    drawn(sink, Apply(lambda x: x / 2), (target, target))
    generated, shown = (
        tiles(sink.images[f"images/valid/{kind}"][0][1], 8) for kind in ("generated", "target")
    )
    assert shown.max() == 255
    assert np.abs(generated - shown / 2).max() <= 1


@pytest.mark.parametrize("shape", [(4, 64), (4, 64, 1, 1)])
def test_noise_is_left_out(shape, sink):
    model = Apply(lambda noise: noise.view(4, 1, 8, 8).tanh())
    drawn(sink, model, {"train": (torch.randn(shape), torch.rand(4, 1, 8, 8))})
    assert sorted(sink.images) == ["images/train/generated", "images/train/target"]


def test_a_loaders_batch_is_fetched_once_and_can_be_replaced(sink):
    images, fetched = torch.rand(16, 1, 8, 8), []

    def collate(samples):
        fetched.append(len(samples))
        return torch.utils.data.default_collate(samples)

    loader = DataLoader(TensorDataset(images, images), 4, shuffle=True, collate_fn=collate)
    engine, grids = Engine(lambda e, b: None), ImageGrids(sink, nn.Identity(), loader, every=1)
    grids.attach(engine)
    white = torch.ones(4, 1, 8, 8)
    engine.add_event_handler(Events.ITERATION_STARTED(once=3), grids.set_data, (white, white))
    engine.run(range(3))

    first, second, third = (tiles(grid, 8) for _, grid in sink.images["images/valid/generated"])
    assert fetched == [4]
    assert (first == second).all()
    assert (third == 255).all()


def test_a_model_that_works_in_place_does_not_change_the_fixed_batch(sink):
    images = torch.ones(4, 1, 8, 8)
    drawn(sink, Apply(lambda x: x.mul_(0.5)), (images, images), iterations=2)
    assert [tiles(g, 8).max() for _, g in sink.images["images/valid/generated"]] == [128, 128]


def test_super_resolution_shows_each_at_its_own_size(sink):
    small, large = torch.rand(4, 3, 40, 40), torch.rand(4, 3, 160, 160)
    drawn(sink, nn.Upsample(scale_factor=4), (small, large))
    sides = {tag.rpartition("/")[2]: len(series[0][1]) for tag, series in sink.images.items()}
    assert sides == {"input": 166, "generated": 326, "target": 326}


def test_an_output_that_is_no_image_gives_one_warning(sink):
    images = torch.rand(4, 1, 8, 8)
    with pytest.warns(UserWarning, match=r"made \[4, 64\]") as caught:
        drawn(sink, nn.Flatten(), (images, images), iterations=3)
    assert len(caught) == 1


def test_nan_is_drawn_black(sink):
    images = torch.rand(4, 1, 8, 8)
    drawn(sink, Apply(lambda x: x * torch.nan), (images, images))
    assert steps(series := sink.images["images/valid/generated"]) == [1]
    assert tiles(series[0][1], 8).max() == 0


def test_bad_data_and_views_are_refused_before_training(sink):
    images = torch.rand(4, 1, 8, 8)
    with pytest.raises(TypeError, match=r"\(noise, real_images\)"):
        drawn(sink, nn.Identity(), images)
    with pytest.raises(ValueError, match="gave none"):
        drawn(sink, nn.Identity(), [])
    with pytest.raises(ValueError, match=r"3 channels.*\[1, 1, 8, 8\]"):
        drawn(sink, nn.Identity(), (images, images), view=views.Image([0, 0, 0], [1, 1, 1]))


def test_a_loaders_batch_is_prepared_as_the_trainer_prepares_it(sink):
    def prepare(batch, device, non_blocking):
        return batch["bytes"] / 255, batch["bytes"] / 255

    model, pixels = nn.Conv2d(3, 3, 1), random_bytes(3)
    model.weight.data, model.bias.data = torch.eye(3)[..., None, None], torch.zeros(3)
    optimizer, data = torch.optim.SGD(model.parameters(), 0.0), [{"bytes": pixels}]
    trainer = create_trainer(model, optimizer, nn.MSELoss(), prepare_batch=prepare)
    ImageGrids(sink, model, data, every=1).attach(trainer)
    trainer.run(data)
    [(_, grid)] = sink.images["images/valid/generated"]
    np.testing.assert_array_equal(tiles(np.asarray(grid), 8), pixels)


def test_the_logits_of_pixels_are_shown_as_the_pixels_that_they_stand_for(sink):
    original, model = random_bytes(1), nn.Conv2d(1, 1, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    batch = (original / 255).logit(1e-4), original / 255
    trainer = create_trainer(model, torch.optim.SGD(model.parameters(), 0), nn.BCEWithLogitsLoss())
    ImageGrids(sink, model, batch, every=1).attach(trainer)
    trainer.run([batch])
    ((_, grid),) = sink.images["images/valid/generated"]
    np.testing.assert_allclose(tiles(grid, 8), original.expand(-1, 3, -1, -1), atol=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("mean", [[0.4, 0.5, 0.6], [0.5]])
def test_the_view_of_the_inputs_is_not_applied_to_masks(mean, dtype, sink):
    original, masks = random_bytes(3), (random_bytes(1) > 127).to(dtype)
    pair = Normalize(mean, [0.5])(original / 255), masks
    drawn(sink, Apply(lambda x: masks.float()), pair, view=views.Image(mean, 0.5))
    white = 255 * masks.expand(-1, 3, -1, -1)
    for kind, pixels in {"input": original, "generated": white, "target": white}.items():
        np.testing.assert_array_equal(tiles(sink.images[f"images/valid/{kind}"][0][1], 8), pixels)


def test_a_standardised_input_is_not_clipped_to_its_masks_range(sink):
    x = torch.randn(4, 1, 8, 8)
    drawn(sink, Apply(torch.sigmoid), (x, (x > 1).float()))
    shown = tiles(sink.images["images/valid/input"][0][1], 8)[:, :1]
    np.testing.assert_allclose(shown, 255 * (x - x.min()) / (x.max() - x.min()), atol=0.51)
