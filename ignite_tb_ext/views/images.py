"""Pictures, as they looked before they were normalised."""

from collections.abc import Sequence
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from ignite_tb_ext.functional.images import Range, brightness_range, fits_range, to_pixels
from ignite_tb_ext.functional.values import Array
from ignite_tb_ext.views.view import View, copy_with, first_part, numbers_in

_PerChannel = float | Sequence[float] | Tensor
_DARKEST_BYTES = 64  # an image that stays below this more likely has a scale of its own


class Image(View):
    """An image, shown as it was before `torchvision.transforms.Normalize(mean, std)`.

    Args:
        mean: One number, or one for each channel. Leave both out for images that were not
            normalised.
        std: The standard deviation that goes with `mean`.

    Examples:
        >>> views.Image(0.5, 0.5).denormalize(torch.full((1, 1, 2), -1.0))
        tensor([[[0., 0.]]])
    """

    _range: Range | None = None

    def __init__(self, mean: _PerChannel | None = None, std: _PerChannel | None = None) -> None:
        self.mean = _per_channel(mean, 0.0)
        self.std = _per_channel(std, 1.0)
        if len(self.mean) != len(self.std) and 1 not in (len(self.mean), len(self.std)):
            raise ValueError(
                f"mean has {len(self.mean)} values and std has {len(self.std)}. Give each one "
                "number, or one for each channel."
            )
        if not all(value > 0 for value in self.std):
            raise ValueError(f"std must be positive, got {self.std}. Pass what Normalize got.")

    def denormalize(self, images: Tensor) -> Tensor:
        """Undo the normalisation of `(..., C, H, W)`. Integer images are returned as they are."""
        if not images.is_floating_point():
            return images
        channels = images.shape[-3] if images.ndim >= 3 else 1
        given = max(len(self.mean), len(self.std))
        if given not in (1, channels):
            raise ValueError(
                f"views.Image has mean and std for {given} channels, but the images have shape "
                f"{list(images.shape)}. Give one number, or one for each channel."
            )
        shape = (-1, 1, 1) if images.ndim >= 3 else (1, 1)
        mean, std = (
            torch.tensor(v, device=images.device).view(shape) for v in (self.mean, self.std)
        )
        return images.float() * std + mean

    def show(self, value: Any) -> Array:
        """`(H, W)`, `(C, H, W)`, `(H, W, C)` or a PIL image, as uint8 of shape `(H, W, 3)`."""
        image = self._original(value)
        pixels = to_pixels(image, self._range_of(image))
        return pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()

    def __repr__(self) -> str:
        return f"views.Image(mean={self.mean}, std={self.std})"

    def fitted_to(self, values: Sequence[Any], predictions: Sequence[Any]) -> View:
        """One brightness scale for a whole column, and the targets' for the predictions."""
        ranges = [self._range_of(self._original(value)) for value in values]
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        if values and predictions and self._original(values[0]).dtype == torch.uint8:
            brightest = max(brightness_range(self._original(p))[1] for p in predictions)
            high = 1.0 if brightest <= 2 else high  # floats beside bytes run up to 1, or to 255
        return copy_with(self, _range=(low, high))

    def _range_of(self, image: Tensor) -> Range:
        if image.dtype == torch.uint8:
            return 0.0, 255.0
        if self._range is not None:
            return self._range
        if set(self.mean) == {0.0} and set(self.std) == {1.0}:
            low, high = brightness_range(image)
            were_bytes = high >= _DARKEST_BYTES and fits_range(image[image.isfinite()], (0, 255))
            return (0.0, 255.0) if were_bytes else (low, high)
        return range_after(self, image)

    def _original(self, value: Any) -> Tensor:
        value = first_part(value, "pixel_values", "image")
        given = numbers_in(
            value.convert("RGB") if isinstance(value, PIL.Image.Image) else value, self
        )
        image = given[None] if given.ndim == 2 else given
        if image.ndim == 3 and (isinstance(value, PIL.Image.Image) or len(image) not in (1, 3, 4)):
            image = image.permute(2, 0, 1)
        if image.ndim != 3 or len(image) not in (1, 3, 4) or not image.numel():
            raise ValueError(
                "views.Image shows [H, W] or [C, H, W] with 1, 3 or 4 channels, but a sample has "
                f"shape {list(given.shape)}. Reshape it, or choose another view"
            )
        return self.denormalize(image)[:3]


def range_after(view: Image | None, denormalized: Tensor) -> Range:
    """The brightness range of what a view has denormalised. A mean inside 0 to 1 settles it."""
    is_known = view is not None and all(0 < mean < 1 for mean in view.mean)
    if is_known and denormalized.is_floating_point():
        return 0.0, 1.0
    if view is not None and 1 < (mean := max(view.mean)) < 255:
        is_inside = max(view.std) <= min(mean, 255 - mean)
        if is_inside or fits_range(denormalized[denormalized.isfinite()], (0, 255)):
            return 0.0, 255.0
    return brightness_range(denormalized)


def checked_image_view(view: Any) -> Image | None:
    if view is not None and not isinstance(view, Image):
        raise TypeError(f"view must be a views.Image(mean, std), got {view!r}.")
    return view


def _per_channel(value: _PerChannel | None, default: float) -> list[float]:
    given = default if value is None else value
    return torch.as_tensor(given, dtype=torch.float64).reshape(-1).tolist()
