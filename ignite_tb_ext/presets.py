"""Several handlers in one line."""

from collections.abc import Callable
from typing import Any

from ignite.engine import Engine
from torch import nn
from torch.amp.grad_scaler import GradScaler

from ignite_tb_ext import _compat, views
from ignite_tb_ext._checks import positive_int, require_engine
from ignite_tb_ext.engine.adapter import StepEventsAdapter
from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.modules import require_module
from ignite_tb_ext.engine.network import Optimizers, models_of, networks
from ignite_tb_ext.observe.gradient_stats import GradientStats
from ignite_tb_ext.observe.hyperparameter_logger import HyperparameterLogger
from ignite_tb_ext.observe.image_grids import ImageGrids
from ignite_tb_ext.observe.loss_logger import LossLogger
from ignite_tb_ext.observe.metrics_logger import MetricsLogger
from ignite_tb_ext.observe.run_config import RunConfig
from ignite_tb_ext.observe.throughput import Throughput
from ignite_tb_ext.observe.weight_histograms import WeightHistograms
from ignite_tb_ext.sinks.sink import SinkGroup, Sinks


class Monitor(Handler):
    """Logs losses, metrics, weight histograms, gradient statistics, hyperparameters and throughput.

    It logs the `config` too, except to sinks that a `RunConfig` of your own logs to.

    Args:
        sink: A sink, or a list of them.
        model: With `optimizer`, brings a `StepEventsAdapter` to an engine that has no stepper.
        optimizer: See `model`.
        evaluator: An engine whose metrics to log too. Running it is for `Validate`.
        images: The `data` of `ImageGrids`, for the generator or the only network.
        view: The `view` of `ImageGrids`.
        loss_every: Iterations between losses, hyperparameters and throughput.
        histograms_every: Iterations between weight histograms.
        stats_every: Iterations between gradient statistics.
        images_every: Iterations between image grids.
        scaler: The adapter's `scaler`.
        output_transform: That of `LossLogger`, for an engine whose output is more than the loss.

    Examples:
        >>> Monitor(sink, loss_every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [step for step, _ in sink.scalars["train/loss"]]
        [2, 4]
    """

    _brings_network = True

    def __init__(
        self,
        sink: Sinks,
        model: nn.Module | None = None,
        optimizer: Optimizers | None = None,
        evaluator: Engine | None = None,
        *,
        images: Any = None,
        view: views.Image | None = None,
        loss_every: int = 25,
        histograms_every: int = 500,
        stats_every: int = 100,
        images_every: int = 100,
        scaler: GradScaler | None = None,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        SinkGroup(sink)
        if model is not None:
            require_module("model", model)
        if optimizer is not None and model is None:
            raise ValueError("Monitor was given an optimizer without its model. Pass model= too.")
        if evaluator is not None:
            require_engine("evaluator", evaluator)
        self.sink = sink
        self.model = model
        self.optimizer = optimizer
        self.evaluator = evaluator
        self.images = images
        self.view = view
        self.loss_every = positive_int("loss_every", loss_every)
        self.histograms_every = positive_int("histograms_every", histograms_every)
        self.stats_every = positive_int("stats_every", stats_every)
        self.images_every = positive_int("images_every", images_every)
        self.scaler = scaler
        self.output_transform = output_transform
        self._parts: list[tuple[Handler, Engine]] = []

    def register(self, engine: Engine) -> None:
        if _compat.is_running(engine):  # then parts are checked at once, and need the adapter
            self._prepare(engine)
        transform = self.output_transform
        self._add(LossLogger(self.sink, every=self.loss_every, output_transform=transform), engine)
        self._add(MetricsLogger(self.sink, engine), engine)
        self._add(WeightHistograms(self.sink, every=self.histograms_every), engine)
        self._add(GradientStats(self.sink, every=self.stats_every), engine)
        self._add(HyperparameterLogger(self.sink, every=self.loss_every), engine)
        self._add(Throughput(self.sink, every=self.loss_every), engine)
        config = RunConfig(self.sink)
        config._gives_way = True
        self._add(config, engine)
        if self.evaluator is not None:
            self._add(MetricsLogger(self.sink, engine), self.evaluator)

    def unregister(self, engine: Engine) -> None:
        while self._parts:
            part, its_engine = self._parts.pop()
            part.detach(its_engine)

    def _prepare(self, engine: Engine) -> None:
        """These wait for the run, because a stepper may be attached after the monitor."""
        if not networks(engine):
            if self.model is None or self.optimizer is None:
                raise RuntimeError(
                    "Monitor needs step events. Build the trainer with create_trainer(), or pass "
                    "Monitor(sink, model, optimizer), which attaches a StepEventsAdapter."
                )
            self._add(StepEventsAdapter(self.model, self.optimizer, scaler=self.scaler), engine)
        if self.images is not None and not any(isinstance(p, ImageGrids) for p, _ in self._parts):
            model = self._image_model(engine)
            every, view = self.images_every, self.view
            self._add(ImageGrids(self.sink, model, self.images, every=every, view=view), engine)

    def _image_model(self, engine: Engine) -> nn.Module:
        models = models_of(engine)
        if "generator" in models or len(models) == 1:
            return models.get("generator", next(iter(models.values())))
        if self.model is None:
            raise ValueError(
                f"Monitor cannot tell which of {', '.join(models)} makes the images. Pass model=, "
                "or name that network 'generator'."
            )
        return self.model

    def _add(self, part: Handler, engine: Engine) -> None:
        part.attach(engine)
        self._parts.append((part, engine))
