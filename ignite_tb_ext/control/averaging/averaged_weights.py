"""The running average of a network's weights, and the ways to run a model with them."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ignite_tb_ext._compat.kernels_compat import copy_all, lerp_all
from ignite_tb_ext._torch.devices import at_least_fp32
from ignite_tb_ext._torch.dtensors import is_sharded, local_part
from ignite_tb_ext._torch.modules import flatten_recurrent, named_buffers, named_parameters, unwrap
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.pieces import pieces
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.task import ORIGINALS
from ignite_tb_ext.state.walk import module_state


class AveragedWeights:
    """Holds the mean in at least fp32. Under FSDP each rank holds that of its own shards.

    Attributes:
        count: How many sets of weights are in the mean.
        weights: By name. One that is not among them is its own average.
        buffers: By name. They are not averaged: the latest, until batch norm's are refitted.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.count = 0
        self.weights: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self._model: nn.Module | None = None
        self._outside: set[str] = set()  # what the optimizer holds beside the model's weights

    @property
    def model(self) -> nn.Module:
        if self._model is None:
            self._model = _plain_copy(self.network)
            ORIGINALS[self._model] = self.network.model
            self.publish()
        return self._model

    def clear(self) -> None:
        self.count, self.weights, self.buffers = 0, {}, {}

    def start(self, names: Iterable[str]) -> None:
        """Average these weights too, from their present values on."""
        if new := {*names} - self.weights.keys() - self._outside:
            live = self._live()
            self.weights |= {name: _widened(weight) for name, weight in live.items() if name in new}
            self._outside |= new - live.keys()
            self.publish()

    def add(self, share: float) -> None:
        """Move the average by this share of the way to the live weights. The first are copied."""
        self.count += 1
        live, means, ends = self._live(), [], []
        for name, mean in self.weights.items():
            weight = live[name]
            if self.count == 1 or not (mean.is_floating_point() or mean.is_complex()):
                mean.copy_(weight)
            elif mean.dtype == weight.dtype and mean.device == weight.device:
                means.append(mean)
                ends.append(weight)
            else:
                for part, latest in zip(pieces(mean), pieces(weight), strict=True):
                    part.lerp_(latest.to(part), share)
        lerp_all(means, ends, share)
        self.take_buffers()

    def take_buffers(self) -> None:
        live = {name: buffer.detach() for name, buffer in named_buffers(self.network.model).items()}
        if [(n, b.shape) for n, b in live.items()] == [
            (n, b.shape) for n, b in self.buffers.items()
        ]:
            copy_all(list(self.buffers.values()), list(live.values()))
        else:
            self.buffers = {name: _widened(buffer) for name, buffer in live.items()}
            self.publish()

    def publish(self) -> None:
        """Bring `model` up to date, if anyone has asked for it. It shares the mean's memory."""
        if self._model is None:
            return
        live = self._live() | named_buffers(self.network.model)
        held = self.weights | self.buffers
        for name, tensor in (named_parameters(self._model) | named_buffers(self._model)).items():
            if name in held:
                tensor.data = held[name].to(tensor.device)
            elif name in live:
                tensor.data = _widened(live[name]).to(tensor.device)
        flatten_recurrent(self._model)

    @contextmanager
    def in_live_model(self) -> Iterator[None]:
        """Put the mean into the live model, so that any evaluator or wrapper runs it.

        Use this with `preserve_state`, which restores the buffers.
        """
        model = self.network.model
        # Through `.data`, which leaves no sign of a change for master weights to follow.
        weights = named_parameters(model)
        live = {name: local_part(weights[name]).data for name in self.weights if self.count}
        kept = {name: weight.to("cpu", copy=True) for name, weight in live.items()}
        try:
            for name, weight in live.items():
                weight.copy_(self.weights[name])
            yield
        finally:
            for name, weight in live.items():
                weight.copy_(kept[name])

    def _live(self) -> dict[str, Tensor]:
        updated = self.network.parameters  # the fp32 master weights, where there are any
        weights = named_parameters(self.network.model).items()
        return {name: local_part(updated.get(name, weight)).detach() for name, weight in weights}


def _widened(tensor: Tensor) -> Tensor:
    wide = at_least_fp32(tensor.detach())
    return wide.clone() if wide.dtype == tensor.dtype else wide


def _plain_copy(network: Network) -> nn.Module:
    """The model in eval mode and at least fp32, without wrappers or this library's hooks."""
    model = unwrap(network.model)
    if any(map(is_sharded, model.parameters())):
        raise RuntimeError(
            "FSDP cannot copy a model. Call copy_to_model() on every rank when training is over, "
            "which puts the average into the sharded model itself."
        )
    # A hidden state that still has its graph cannot be copied as it is.
    carried = tensors_in(list(map(module_state, model.modules())))
    twin = copy.deepcopy(model, {id(t): t.detach().clone() for t in carried if not t.is_leaf})
    if any(weight.element_size() == 2 for weight in twin.parameters()):
        twin.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
    for tensor in (*twin.parameters(), *twin.buffers()):
        tensor.grad = None
        tensor.data = _widened(tensor)
    flatten_recurrent(twin)
    return twin.eval()


def _widen_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Cast the inputs, so that the average of a half-precision model takes that model's."""
    return map_tensors((args, kwargs), lambda x: at_least_fp32(x) if x.is_floating_point() else x)
