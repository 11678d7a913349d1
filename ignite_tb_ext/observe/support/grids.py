"""Drawing a model's inputs, outputs and targets on scales that let them be compared."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ignite_tb_ext import views
from ignite_tb_ext.functional.images import brightness_range
from ignite_tb_ext.sinks.queue import grid_record
from ignite_tb_ext.sinks.records import Record
from ignite_tb_ext.views.images import range_after


def shown_by(images: Tensor, view: views.Image | None) -> Tensor:
    images = images if images.ndim == 4 else images[:, None]
    return images if view is None else view.denormalize(images)


def is_for_source(view: views.Image | None, source: Tensor | None, target: Tensor | None) -> bool:
    """Whether the view is that of the inputs alone, since the targets are masks or maps."""
    if view is None or source is None or target is None:
        return False
    channels = max(len(view.mean), len(view.std))
    fits, fits_target = (channels in (1, shown_by(x, None).shape[1]) for x in (source, target))
    return fits and (not fits_target or bool(((target == 0) | (target == 1)).all()))


def draw_grids(
    prefix: str,
    step: int,
    view: views.Image | None,
    source: Tensor | None,
    target: Tensor | None,
    generated: Tensor,
) -> Iterator[Record]:
    if target is not None and target.dtype == torch.uint8 and int(target.max()) == 1:
        target = target.float()  # a mask, which would be black as bytes
    if source is not None and is_for_source(view, source, target):
        shown = shown_by(source, view)
        yield grid_record(f"{prefix}/input", step, shown, range_after(view, shown))
        source = view = None
    generated = shown_by(generated, view)
    target = None if target is None else shown_by(target, view)
    reference = generated if target is None else target
    scale = range_after(view, reference)

    def on_scale(images: Tensor) -> tuple[float, float]:
        if images.dtype == torch.uint8:
            return 0.0, 255.0
        if reference.dtype == torch.uint8:  # floats beside bytes run up to 1, or up to 255
            return (0.0, 1.0) if brightness_range(images)[1] <= 2 else scale
        return scale

    if source is not None:
        alike = shown_by(source, None).shape[1] == generated.shape[1]  # else the view is not for it
        source = shown_by(source, view if alike else None)
        # A noisy input overshoots the target's range a little; one in other units, by far.
        low, high = on_scale(source)
        is_far = (source.float() < 2 * low - high) | (source.float() > 2 * high - low)
        fits = alike and float(is_far.float().mean()) < 0.05
        yield grid_record(f"{prefix}/input", step, source, (low, high) if fits else None)
    yield grid_record(f"{prefix}/generated", step, generated, on_scale(generated))
    if target is not None:
        yield grid_record(f"{prefix}/target", step, target, scale)
