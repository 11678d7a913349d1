"""From tensors to pictures."""

import importlib
import math
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from ignite_tb_ext.functional.values import Array

Range = tuple[float, float]

_SMALLEST_SIDE = 64  # pixels; smaller images are enlarged, since viewers would blur them
_GAP, _GAP_GREY = 2, 128  # between the images of a grid
_ROUNDING = 1e-3  # of a range's width
_OVERSHOOT = 0.1  # of the spread of the values inside a range
_STRAY_SHARE = 0.002  # of all values


def is_image_batch(value: object) -> bool:
    """Whether `value` is `(N, H, W)`, or `(N, C, H, W)` with 1, 3 or 4 channels."""
    if not isinstance(value, Tensor) or value.numel() == 0:
        return False
    shaped = value.ndim == 3 or (value.ndim == 4 and value.shape[1] in (1, 3, 4))
    return shaped and value.shape[-2] * value.shape[-1] > 1  # noise is often (N, C, 1, 1)


def brightness_range(images: Tensor) -> Range:
    """The values to show as black and white: a usual range that they fit, else their own."""
    if images.dtype == torch.uint8:
        return 0.0, 255.0
    finite = images[images.isfinite()]
    for usual in ((0.0, 1.0), (-1.0, 1.0)):
        if fits_range(finite, usual):
            return usual
    low, high = float(finite.min()), float(finite.max())
    return (low, high) if low < high else (min(low, 0.0), max(high, 0.0))


def fits_range(values: Tensor, value_range: Range) -> bool:
    """Whether clipping to the range would take away no more than an overshoot, or stray pixels.

    Resizing, noise and undoing a normalisation all overshoot. But a faint map of signed values has
    its content beyond 0, and so has a flat one with a few peaks.
    """
    low, high = value_range
    if not values.numel() or (low <= float(values.min()) and float(values.max()) <= high):
        return True
    width, values = high - low, values.float()
    clipped = values.clamp(low, high)
    overshoot = (values - clipped).abs_()
    is_stray = overshoot > max(_OVERSHOOT * _spread(clipped), _ROUNDING * width)
    if int(is_stray.sum()) > round(_STRAY_SHARE * values.numel()):
        return False
    return float(overshoot.max()) <= _OVERSHOOT * width or _spread(clipped[~is_stray]) >= width / 2


def to_pixels(images: Tensor, value_range: Range | None = None) -> Tensor:
    """uint8 of the same shape. Values beyond the range are clipped, and NaN is black."""
    low, high = value_range or brightness_range(images)
    unit = (images.float() - low) / (high - low)
    return unit.nan_to_num(0.0).clamp(0, 1).mul(255).round().to(torch.uint8)


def grid_maker() -> Any:
    """Torchvision's `make_grid`. It is slow to import, and the worker thread must not do that."""
    return importlib.import_module("torchvision.utils").make_grid


def image_grid(
    images: Tensor, *, value_range: Range | None = None, columns: int | None = None
) -> Tensor:
    """Lay images out as one RGB picture, uint8 of shape `(3, H, W)`. Tiny ones are enlarged.

    Args:
        images: `(N, H, W)`, or `(N, C, H, W)` with 1, 3 or 4 channels; alpha is left out.
        value_range: The values to show as black and white. By default 0 to 255 for uint8; for
            floats 0 to 1, else −1 to 1, else their own extremes, whichever first fits. A range
            still fits if values overshoot it by a tenth of their spread, or if one in 500 strays
            from a picture that spans half of it; those are clipped.
        columns: By default the grid is about square.

    Examples:
        >>> functional.image_grid(torch.rand(4, 1, 8, 8)).shape
        torch.Size([3, 134, 134])
    """
    if not is_image_batch(images):
        shape = list(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise ValueError(
            f"Cannot draw {shape} as images. Give them the shape (N, H, W), or (N, C, H, W) with "
            "1, 3 or 4 channels."
        )
    images = images.detach().cpu()
    pixels = to_pixels(images[:, None] if images.ndim == 3 else images[:, :3], value_range)
    factor = math.ceil(_SMALLEST_SIDE / max(pixels.shape[-2:]))
    if factor > 1:
        pixels = pixels.repeat_interleave(factor, -2).repeat_interleave(factor, -1)
    columns = columns or math.ceil(math.sqrt(len(images)))
    grid: Tensor = grid_maker()(pixels.expand(-1, 3, -1, -1), columns, _GAP, pad_value=_GAP_GREY)
    return grid.contiguous()


def scaled_picture(pixels: Array, smallest: int, largest: int) -> PIL.Image.Image:
    """The picture, with its longer side between these lengths.

    A small one is enlarged without blurring.
    """
    picture = PIL.Image.fromarray(pixels)
    factor = math.ceil(smallest / max(picture.size))
    size = (picture.width * factor, picture.height * factor)
    picture = picture.resize(size, PIL.Image.Resampling.NEAREST)
    picture.thumbnail((largest, largest))
    return picture


def _spread(values: Tensor) -> float:
    return float(values.max() - values.min())
