"""Views say how to show a sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["Image"]

_PerChannel = float | Sequence[float] | Tensor


class Image:
    """An image, shown as it was before `torchvision.transforms.Normalize(mean, std)`.

    Args:
        mean: One number, or one for each channel. Leave both out for images that were not
            normalised.
        std: Likewise.

    Example:
        >>> views.Image(0.5, 0.5).denormalise(torch.full((1, 1, 2), -1.0))
        tensor([[[0., 0.]]])
    """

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

    def denormalise(self, images: Tensor) -> Tensor:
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

    def __repr__(self) -> str:
        return f"views.Image(mean={self.mean}, std={self.std})"


def _per_channel(value: _PerChannel | None, default: float) -> list[float]:
    given = default if value is None else value
    return torch.as_tensor(given, dtype=torch.float64).reshape(-1).tolist()
