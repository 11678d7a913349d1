"""Keeping NaN and Inf out of the model."""

from collections.abc import Mapping
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext._torch.kernels_compat import copy_all
from ignite_tb_ext._torch.modules import reset_hidden_state
from ignite_tb_ext._torch.torch_compat import NormWithStatistics
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.step import Step


class SkipNonFinite(Control):
    """Skips an update whose gradients contain NaN or Inf, with or without mixed precision.

    Weights and optimizer state stay as they were, and the running statistics of normalisation
    layers go back to before the update's first micro-batch. A recurrent model's `reset()` is
    called.

    Args:
        patience: After this many skips in a row the run stops with a `RuntimeError`. An fp16
            overflow does not count while the loss is finite and its scale can still be lowered.
        only: The name of the one network to act on.

    Examples:
        >>> SkipNonFinite().attach(trainer)
        >>> _ = trainer.run([(torch.full((2, 4), torch.nan), torch.tensor([0, 1])), *loader])
        >>> bool(model.weight.isfinite().all())
        True
    """

    decides = "what happens to non-finite gradients"

    def __init__(self, *, patience: int = 10, only: str | None = None) -> None:
        super().__init__(only=only)
        self.patience = positive_int("patience", patience)
        self._in_a_row: dict[str, int] = {}
        self._layers: list[torch.nn.Module] = []
        # For each open window, oldest first: the running statistics when it opened.
        self._before: dict[str, list[Tensor]] = {}

    def register(self, engine: Engine) -> None:
        self.on_step(engine, StepEvents.STEP_STARTED, self._remember)
        self.on_step(engine, StepEvents.UPDATE_COMPLETED, self._updated)
        self.on_step(engine, StepEvents.UPDATE_SKIPPED, self._skipped)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        # Of every network: the critic's step also runs the generator, and the other way round.
        modules = dict.fromkeys(m for network in networks(engine) for m in network.model.modules())
        self._layers = [m for m in modules if getattr(m, "track_running_stats", False)]

    def reset(self, engine: Engine) -> None:
        self._in_a_row.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": dict(self._in_a_row), "before": dict(self._before)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_a_row = dict(state["in_a_row"])
        self._before = dict(state["before"])

    def _statistics(self) -> list[Tensor]:
        return [buffer for layer in self._layers for buffer in layer.buffers(recurse=False)]

    def _remember(self, step: Step) -> None:
        step.check_finite, statistics = True, self._statistics()
        # A huge input can make a running variance infinite, and leave the gradients finite.
        step.also_checked = [buffer for buffer in statistics if buffer.is_floating_point()]
        if step.opens_window:
            self._before.pop(step.name, None)
            if not any(map(torch.nn.parameter.is_lazy, statistics)):
                self._before[step.name] = [torch.empty_like(buffer) for buffer in statistics]
                copy_all(self._before[step.name], statistics)

    def _updated(self, step: Step) -> None:
        self._in_a_row[step.name] = 0
        self._before.pop(step.name, None)

    def _skipped(self, step: Step) -> None:
        statistics = (buffer for buffer in self._statistics() if buffer.is_floating_point())
        # A short window that is discarded has not been checked. That happens once in an epoch.
        if step.skip_reason != "incomplete" or not all(s.isfinite().all() for s in statistics):
            self._put_back(step.name)
        self._before.pop(step.name, None)
        if step.skip_reason != "non_finite":
            return
        reset_hidden_state(step.model)  # or its NaN would reach every later batch
        count = self._in_a_row[step.name] = self._in_a_row.get(step.name, 0) + 1
        if count >= self.patience:
            raise RuntimeError(
                f"The gradients of {step.name!r} were non-finite {count} times in a row, up to "
                f"iteration {step.iteration}; the weights are those from before. Check the data "
                "for NaN, lower the learning rate, or raise SkipNonFinite's patience."
            )

    def _put_back(self, name: str) -> None:
        if name not in self._before:  # a lazy layer's first batch: it had no statistics yet
            for layer in self._layers:
                if isinstance(layer, NormWithStatistics):
                    layer.reset_running_stats()
            return
        clean = self._before[name]
        copy_all(self._statistics(), clean)
        opened = list(self._before)
        for later in opened[opened.index(name) :]:  # these may have remembered NaN or Inf
            self._before[later] = clean
