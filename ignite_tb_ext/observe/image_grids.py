"""Pictures of what a model makes of fixed batches."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext import views
from ignite_tb_ext._checks import checked_module, checked_tag, positive_int
from ignite_tb_ext._compat.torch_compat import unshared_loader
from ignite_tb_ext._distributed.lockstep import any_collective_in_lockstep
from ignite_tb_ext._torch.batches import (
    Keywords,
    collated,
    inputs_and_target,
    main_input,
    split_batch,
    to_device,
)
from ignite_tb_ext._torch.modules import device_of, eval_mode, unwrap
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.rng import seed_everything
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.phase import Phase, current_phase
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.functional.images import grid_maker, is_image_batch
from ignite_tb_ext.observe.support.grids import draw_grids, is_for_source, shown_by
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.views.images import checked_image_view


class ImageGrids(Observer):
    """Logs `images/<split>/input`, `/generated` and `/target`, for one fixed batch of each split.

    The model runs in eval mode, without side effects. An input that is no image, such as
    noise, is left out. Generated images are shown on the target's brightness scale.

    During a `Phase`, its `data` is shown as the split `train`, and its `valid_data` as `valid`.
    A GAN's noise stays as it is, beside the new real images.

    Args:
        sink: A sink, or a list of them.
        model: Any model that makes images: a generator, a denoiser, an autoencoder. The trainer's
            own is called through its `model_fn` and `model_transform`, and a loader's batch goes
            through its `prepare_batch`.
        data: A batch, or a loader whose first batch is fetched once; their split is `valid`. Or a
            dict of those, by split. A batch is `(x, y)`, a dict of tensors, or a list with a dict
            for each sample. For a noise-to-image GAN it is `(noise, real)`; with
            `create_gan_trainer`, its own `(real, label)` batches will do.
        every: Iterations between grids.
        every_updates: Updates in place of iterations.
        view: A `views.Image`, to undo the normalisation.
        max_images: How many of a batch to show.
        tag: The prefix, in place of `images`: to show an `EMA`'s model beside the live one, say.

    Notes:
        - Generated images are drawn on the target's scale, and clipped to it. That scale is 0 to
          255 for `uint8`. For floats it is 0 to 1, else −1 to 1, else the target's own extremes; a
          few pixels that overshoot a range are clipped, and do not change it. A `views.Image` whose
          mean lies between 0 and 1 fixes the scale at 0 to 1.
        - If the `loss_fn` of `create_trainer` is `BCEWithLogitsLoss`, the output gets a sigmoid.
        - A batch that you give `ImageGrids` yourself does not go through the trainer's
          `prepare_batch`, as a loader's does: give it as the model takes it.

    Examples:
        >>> denoiser, clean = torch.nn.Conv2d(1, 1, 1), torch.rand(4, 1, 8, 8)
        >>> ImageGrids(sink, denoiser, (clean + 0.1, clean), every=4).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(sink.images)
        ['images/valid/generated', 'images/valid/input', 'images/valid/target']
    """

    def __init__(
        self,
        sink: Sinks,
        model: nn.Module,
        data: Any,
        *,
        every: int = 100,
        every_updates: int | None = None,
        view: views.Image | None = None,
        max_images: int = 64,
        tag: str = "images",
    ) -> None:
        super().__init__(sink, every=every, every_updates=every_updates)
        self.model = checked_module("model", model)
        self.view = checked_image_view(view)
        self.tag = checked_tag(tag)
        self.max_images = positive_int("max_images", max_images)
        self._batches: dict[str, tuple[Any, Any]] = {}
        self._loaders: dict[str, Iterable[Any]] = {}
        self._phase: Phase | None = None
        self._phase_batches: dict[str, tuple[Any, Any]] = {}
        self.set_data(data)
        grid_maker()

    def set_data(self, data: Any) -> None:
        """Show other batches from now on. `data` is as for the constructor."""
        batches, loaders = {}, {}
        has_splits = isinstance(data, Mapping) and not _is_batch(data)
        for split, source in data.items() if has_splits else [("valid", data)]:
            if _is_batch(source):
                batches[split] = self._fixed(source)
            elif isinstance(source, Iterable) and not isinstance(source, Tensor | Iterator | str):
                loaders[split] = source
            else:
                raise TypeError(
                    f"data must be a batch (x, y), a loader, or a dict of those by split, got "
                    f"{type(source).__name__}. For a GAN, pass (noise, real_images)."
                )
        self._batches, self._loaders = batches, loaders
        self._phase_batches = {}

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._fetch(engine)

    def observe(self, engine: Engine) -> None:
        self._fetch(engine)
        self._follow(engine)
        # Without wrappers: DDP's forward pass is a collective, and a compiled one would recompile.
        model, step = unwrap(self.model), self.iteration(engine)
        task = Task.of(engine, model)
        for split, (inputs, target) in (self._batches | self._phase_batches).items():
            if task.latent_dim and is_image_batch(inputs) and not _is_noise(task, inputs):
                noise = task.noise_for(inputs, torch.Generator().manual_seed(0))
                inputs, target = (noise, target) if task.conditional else noise, inputs
            with preserve_state(engine, model), eval_mode(model), any_collective_in_lockstep():
                given = map_tensors(to_device(inputs, device_of(model)), torch.clone)
                generated = _predicted(task, model, given)
            if not is_image_batch(generated):
                made = list(generated.shape) if isinstance(generated, Tensor) else type(generated)
                raise ValueError(
                    f"The model made {made}, which is no batch of images. It must give (N, H, W), "
                    "or (N, C, H, W) with 1, 3 or 4 channels"
                )
            if _takes_logits(task.loss_fn):
                generated = generated.sigmoid()
            # Noise may have any shape.
            source = None if task.latent_dim else _images_among(inputs)
            target = target if is_image_batch(target) else None
            draw = partial(draw_grids, f"{self.tag}/{split}", step, self.view)
            self.sink.submit_copies(f"{self.tag}/{split}", [source, target, generated], draw)

    def _first_batch(self, engine: Engine, loader: Iterable[Any]) -> Any:
        """The first batch, as the trainer would prepare it, if it trains this model."""
        batch: Any = next(iter(unshared_loader(loader)), None)
        task = Task.of(engine, self.model)
        has_noise = (
            task.latent_dim
            and isinstance(batch, tuple | list)
            and _is_batch(batch)
            and _has_noise(task, *batch)
        )
        if batch is not None and task.prepare_batch is not None and not has_noise:
            batch = task.prepare(batch)
        return (batch, None) if task.latent_dim and isinstance(batch, Tensor) else batch

    def _fetch(self, engine: Engine) -> None:
        for split, loader in list(self._loaders.items()):
            with preserve_state(loader):
                batch = self._first_batch(engine, loader)
            if not _is_batch(batch):
                raise ValueError(
                    f"The loader for {split!r} must give batches (x, y), but gave "
                    f"{'none' if batch is None else type(batch).__name__}. Pass a batch itself."
                )
            self._batches[split] = self._fixed(batch)
            del self._loaders[split]

    def _follow(self, engine: Engine) -> None:
        phase = current_phase(engine)
        if phase is self._phase:
            return
        self._phase, self._phase_batches = phase, {}
        sources = {} if phase is None else {"train": phase.data, "valid": phase.valid_data}
        for split, loader in sources.items():
            if loader is None or isinstance(loader, Iterator):  # its batches are training's
                continue
            with preserve_state(loader):
                # The same samples after a resume, and at each size of one data set.
                seed_everything(0)
                batch = self._first_batch(engine, loader)
            noise, real = self._batches.get(split) or next(iter(self._batches.values()))
            first = next(tensors_in(batch), None)
            if _has_noise(Task.of(engine, self.model), noise, real) and is_image_batch(first):
                batch = noise, first
            self._phase_batches[split] = self._fixed(batch)

    def _fixed(self, batch: Any) -> tuple[Any, Any]:
        batch = map_tensors(collated(batch), self._first_few)
        inputs, target = _split_dict(batch) if isinstance(batch, Mapping) else split_batch(batch)
        source = _images_among(inputs)
        if is_image_batch(target) and not is_for_source(self.view, source, target):
            shown_by(target[:1].cpu(), self.view)  # a view that does not fit is a wrong set-up
        return inputs, target

    def _first_few(self, tensor: Tensor) -> Tensor:
        return (tensor[: self.max_images] if tensor.ndim else tensor).detach().clone()


def _is_batch(value: Any) -> bool:
    """A batch ends in its target, or is a dict of tensors; a list of batches is neither."""
    if isinstance(value, Mapping):
        return any(isinstance(item, Tensor) for item in value.values())
    if isinstance(value, list) and value and isinstance(value[0], Mapping):  # a dict per sample
        return all(tensor.ndim < 4 for tensor in tensors_in(value[0]))
    if not isinstance(value, tuple | list) or len(value) < 2:
        return False
    return isinstance(value[-1], Tensor) or value[-1] is None


def _split_dict(batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """Of two batches of images under other names than the usual ones, the second is the target."""
    images = [item for item in batch.values() if is_image_batch(item)]
    inputs, target = inputs_and_target(batch)
    if target is None and len(images) == 2:
        first = main_input(batch) if isinstance(main_input(batch), Tensor) else images[0]
        return inputs, next(item for item in images if item is not first)
    return inputs, target


def _images_among(inputs: Any, default: Any = None) -> Any:
    """The first batch of images in a model's inputs, apart from their target."""
    given = main_input(inputs.without_target()) if isinstance(inputs, Keywords) else inputs
    return next(filter(is_image_batch, tensors_in(given)), default)


def _predicted(task: Task, model: nn.Module, inputs: Any) -> Any:
    """A script may give its model the whole of a dict batch, or only the images in it."""
    if isinstance(inputs, Keywords):
        with suppress(TypeError, AttributeError, LookupError):
            return task.predict(model, inputs)
        inputs = _images_among(inputs, default=inputs)
    return task.predict(model, inputs)


def _takes_logits(loss_fn: Any) -> bool:
    with_logits = nn.functional.binary_cross_entropy_with_logits
    return isinstance(loss_fn, nn.BCEWithLogitsLoss) or loss_fn is with_logits


def _has_noise(task: Task, *batch: Any) -> bool:
    """Whether images are to be made from something that is no image."""
    inputs = (tensor for tensor in tensors_in(batch[:-1]) if not _is_noise(task, tensor))
    return is_image_batch(batch[-1]) and not any(map(is_image_batch, inputs))


def _is_noise(task: Task, tensor: Tensor) -> bool:
    return tensor.shape[1:] == task.latent_dim
