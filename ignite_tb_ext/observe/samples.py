"""Whatever a function of the user's makes: images, text or rows."""

import numbers
import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import PIL.Image
import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext import views
from ignite_tb_ext._checks import checked_function, checked_tag
from ignite_tb_ext._distributed.lockstep import any_collective_in_lockstep
from ignite_tb_ext._torch.modules import eval_mode
from ignite_tb_ext._torch.rng import seed_everything
from ignite_tb_ext.engine.isolation.preserve import models_used_by, preserve_state
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.queue import as_tensor
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.state.walk import find
from ignite_tb_ext.views.images import checked_image_view, range_after


class Samples(Observer):
    """Logs what a function returns, such as a diffusion sampler's images or generated text.

    The function runs without gradients and without side effects, from the same seed each time. The
    trainer's models, and those that the function refers to, are in eval mode meanwhile. With
    several ranks it runs on all, and rank 0 logs.

    Args:
        sink: A sink, or a list of them.
        fn: Takes no argument. Returns a picture or a batch of them, as tensors, arrays or PIL
            images; a string or a list of strings; rows, as dicts or a DataFrame; or a number. A
            dict of those is logged as `<tag>/<key>`, pictures of several sizes as `<tag>/<number>`,
            and None not at all.
        every: Iterations between samples.
        every_updates: Updates in place of iterations.
        tag: What to log them as.
        seed: For torch, numpy and `random`.
        view: A `views.Image`, to undo the normalisation of tensors and arrays.

    Examples:
        >>> def guess():
        ...     return f"class {model(torch.randn(4)).argmax()}"
        >>> Samples(sink, guess, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [step for step, _ in sink.texts["samples"]]
        [2, 4]
    """

    def __init__(
        self,
        sink: Sinks,
        fn: Callable[[], Any],
        every: int = 100,
        tag: str = "samples",
        *,
        seed: int = 0,
        every_updates: int | None = None,
        view: views.Image | None = None,
    ) -> None:
        super().__init__(sink, every=every, every_updates=every_updates)
        self.fn = checked_function("fn", fn, "lambda: generator(torch.randn(16, 64))")
        self.tag = self.order_key = checked_tag(tag)
        self.seed = operator.index(seed)
        self.view = checked_image_view(view)

    def observe(self, engine: Engine) -> None:
        models = dict.fromkeys([*models_used_by(engine), *find(self.fn, kind=nn.Module)])
        with preserve_state(engine, *models), ExitStack() as stack:
            for model in models:
                stack.enter_context(eval_mode(model))
            seed_everything(self.seed % 2**32, with_devices=True)
            with torch.no_grad(), any_collective_in_lockstep():
                made = self.fn()
        self._log(self.tag, made, self.iteration(engine))

    def _log(self, tag: str, made: Any, step: int) -> None:
        items = made if isinstance(made, tuple | list) else [made]
        if made is None or not items:
            return
        if isinstance(made, Mapping):
            for key, part in made.items():
                self._log(f"{tag}/{key}", part, step)
        elif isinstance(made, numbers.Real) or getattr(made, "shape", None) == ():
            self.sink.scalar(tag, made, step)
        elif all(isinstance(item, str) for item in items):
            self.sink.text(tag, "\n\n".join(items), step)
        elif hasattr(made, "iloc") or all(isinstance(item, Mapping) for item in items):
            self.sink.table(tag, made, step)
        elif all(isinstance(item, Tensor | np.ndarray | PIL.Image.Image) for item in items):
            self._log_images(tag, list(map(_as_batch, items)), step)
        else:
            raise TypeError(
                f"fn returned a {type(made).__name__} that is no images, text or rows. Return a "
                "batch of images, a list of strings, or a dict for each row"
            )

    def _log_images(self, tag: str, batches: list[Tensor], step: int) -> None:
        if len({batch.shape[1:] for batch in batches}) > 1:  # a grid has cells of one size
            for number, batch in enumerate(batches):
                self._log_images(f"{tag}/{number}", [batch], step)
            return
        images = torch.cat(batches)
        if self.view is None or not images.is_floating_point():
            self.sink.image(tag, images, step)
        else:
            shown = self.view.denormalize(images)
            self.sink.image(tag, shown, step, value_range=range_after(self.view, shown))


def _as_batch(picture: Any) -> Tensor:
    """The picture as `(N, C, H, W)`.

    Channels come last in PIL images, and in a diffusion pipeline's arrays.
    """
    is_pil = isinstance(picture, PIL.Image.Image)
    images = as_tensor(picture.convert("RGB") if is_pil else picture)
    if images.ndim not in (2, 3, 4):
        raise ValueError(f"fn returned shape {list(images.shape)}. Images are (N, C, H, W)")
    if images.ndim > 2 and (is_pil or images.shape[-3] not in (1, 3, 4)):
        has_channels = images.shape[-1] in (1, 3, 4)
        images = images.movedim(-1, -3) if has_channels else images.unsqueeze(-3)
    return images[(None,) * (4 - images.ndim)]
