"""Undoing what the forward passes of a skipped update have done to the buffers."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.kernels_compat import copy_all
from ignite_tb_ext._compat.torch_compat import (
    NormWithStatistics,
    all_modules,
    own_buffers,
    own_parameters,
)
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.isolation.hidden_state import reset_hidden_state
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.state.fields import Stateful, saved
from ignite_tb_ext.state.snapshot import may_be_buffer, put_back


class SkippingControl(Control, Stateful):
    """The base of controls that have updates skipped. It restores the buffers after a skip.

    Call `_back_up` as each step starts, and `_forget` or `_restore` as its window closes. These
    copies are made for every window, so they are plain lists, and not a `Snapshot`.
    """

    is_base = True

    _before: dict[str, list[Any]] = saved({})  # the buffers as each window opened, oldest first
    _statistics: Sequence[tuple[nn.Module, str]] = ()  # of normalisation layers
    _places: Sequence[tuple[nn.Module, str]] = ()  # those, and then all other buffers

    def check(self, engine: Engine) -> None:
        super().check(engine)
        # Every network's: the critic's step also runs the generator, and the other way round.
        found = networks(engine)
        modules = dict.fromkeys(m for network in found for m in network.model.modules())
        losses = (n.task.loss_fn for n in found if isinstance(n.task.loss_fn, nn.Module))
        # Such as a teacher or a loss in the step function. In eval mode, one changes no buffer.
        others = (m for m in all_modules(models_used_by(engine)) if m.training)
        every = dict.fromkeys(chain(modules, all_modules(losses), others))
        places = [
            (module, name)
            for module in every
            for name, buffer in own_buffers(module).items()
            if buffer is not None and buffer.layout == torch.strided
        ]
        self._statistics = [p for p in places if getattr(p[0], "track_running_stats", False)]
        places += [(module, name) for module in every for name in _frozen_state(module)]
        self._places = list(dict.fromkeys([*self._statistics, *places]))

    def _back_up(self, step: Step) -> None:
        # A huge input can make a running variance infinite, and leave the gradients finite.
        step.also_checked = self._float_statistics()
        if step.opens_window:
            self._forget(step)
            buffers = [getattr(*place) for place in self._places]
            held = {
                b: torch.empty_like(b) for b in buffers if torch.is_tensor(b) and not is_lazy(b)
            }
            with torch.no_grad():
                copy_all(list(held.values()), list(held))
            self._before[step.name] = list(map(held.get, buffers))

    def _forget(self, step: Step) -> None:
        self._before.pop(step.name, None)

    def _restore(self, step: Step) -> None:
        # A short window that is discarded has not been checked. That happens once in an epoch.
        is_sound = (buffer.isfinite().all() for buffer in self._float_statistics())
        if step.skip_reason != "incomplete" or not all(is_sound):
            self._put_back(step.name)
        self._forget(step)
        if step.skip_reason == "non_finite":
            reset_hidden_state(step.model)  # or its NaN would reach every later batch

    def _float_statistics(self) -> list[Tensor]:
        buffers = (getattr(*place) for place in self._statistics)
        return [buffer for buffer in buffers if buffer is not None and buffer.is_floating_point()]

    def _put_back(self, name: str) -> None:
        clean = self._before.setdefault(name, [])
        for (layer, kind), value in zip(self._places, clean, strict=False):
            if isinstance(buffer := getattr(layer, kind), nn.Parameter) and buffer.requires_grad:
                continue  # it has thawed
            if value is not None and isinstance(buffer, Tensor):
                put_back(buffer, local_part(value).clone())
            elif isinstance(layer, NormWithStatistics):  # a lazy one had no statistics yet
                layer.reset_running_stats()
        opened = list(self._before)
        for later in opened[opened.index(name) :]:  # these may have remembered NaN or Inf
            self._before[later] = clean


def _frozen_state(module: nn.Module) -> list[str]:
    """The frozen parameters that may serve as buffers. Torch's layers only read theirs."""
    if type(module).__module__.startswith("torch.") and not isinstance(module, nn.Embedding):
        return []
    return [name for name, weight in own_parameters(module).items() if may_be_buffer(weight)]
