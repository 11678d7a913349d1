"""Undoing what the forward passes of a skipped update have done to the buffers."""

from itertools import chain

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.kernels_compat import copy_all
from ignite_tb_ext._compat.torch_compat import NormWithStatistics, all_modules, own_buffers
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.modules import reset_hidden_state
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.state.snapshot import put_back


class BufferBackup:
    """Call `remember` as each step starts, and `forget` or `restore` as its window closes.

    Attributes:
        copies: For each open window, oldest first: the buffers when it opened.
    """

    def __init__(self) -> None:
        self.copies: dict[str, list[Tensor]] = {}
        self._statistics: list[tuple[nn.Module, str]] = []  # of normalisation layers
        self._places: list[tuple[nn.Module, str]] = []  # those, and then all other buffers

    def find(self, engine: Engine) -> None:
        """Find the buffers of every network.

        The critic's step also runs the generator, and the other way round.
        """
        found = networks(engine)
        modules = dict.fromkeys(m for network in found for m in network.model.modules())
        losses = (n.task.loss_fn for n in found if isinstance(n.task.loss_fn, nn.Module))
        places = [
            (module, name)
            for module in dict.fromkeys(chain(modules, all_modules(losses)))
            for name, buffer in own_buffers(module).items()
            if buffer is not None and buffer.layout == torch.strided
        ]
        self._statistics = [p for p in places if getattr(p[0], "track_running_stats", False)]
        self._places = list(dict.fromkeys([*self._statistics, *places]))

    def remember(self, step: Step) -> None:
        # A huge input can make a running variance infinite, and leave the gradients finite.
        step.also_checked = self._float_statistics()
        if step.opens_window:
            self.forget(step)
            buffers = [getattr(*place) for place in self._places]
            if all(isinstance(buffer, Tensor) and not is_lazy(buffer) for buffer in buffers):
                self.copies[step.name] = list(map(torch.empty_like, buffers))
                with torch.no_grad():
                    copy_all(self.copies[step.name], buffers)

    def forget(self, step: Step) -> None:
        self.copies.pop(step.name, None)

    def restore(self, step: Step) -> None:
        # A short window that is discarded has not been checked. That happens once in an epoch.
        is_sound = (buffer.isfinite().all() for buffer in self._float_statistics())
        if step.skip_reason != "incomplete" or not all(is_sound):
            self._put_back(step.name)
        self.forget(step)
        if step.skip_reason == "non_finite":
            reset_hidden_state(step.model)  # or its NaN would reach every later batch

    def _float_statistics(self) -> list[Tensor]:
        buffers = (getattr(*place) for place in self._statistics)
        return [buffer for buffer in buffers if buffer is not None and buffer.is_floating_point()]

    def _put_back(self, name: str) -> None:
        if name not in self.copies:  # a lazy layer's first batch: it had no statistics yet
            for layer, _ in self._statistics:
                if isinstance(layer, NormWithStatistics):
                    layer.reset_running_stats()
            return
        clean = self.copies[name]
        for place, value in zip(self._places, clean, strict=False):
            if isinstance(buffer := getattr(*place), Tensor):
                put_back(buffer, local_part(value).clone())
        opened = list(self.copies)
        for later in opened[opened.index(name) :]:  # these may have remembered NaN or Inf
            self.copies[later] = clean
