"""The running mean of a network's weights, and the ways to run a model with them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ignite_tb_ext._torch.distributed import is_sharded, local_part
from ignite_tb_ext._torch.modules import flatten_recurrent, named_buffers, named_parameters, unwrap
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.pieces import pieces
from ignite_tb_ext.engine.isolation.snapshot import module_state
from ignite_tb_ext.engine.network import Network


class AveragedWeights:
    """Holds the mean in at least fp32. Under FSDP each rank holds that of its own shards.

    Attributes:
        count: How many sets of weights are in the mean.
        weights: By name.
        buffers: By name. They are not averaged: the latest, until batch norm's are refitted.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.count = 0
        self.weights: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self._model: nn.Module | None = None

    @property
    def model(self) -> nn.Module:
        if self._model is None:
            self._model = _plain_copy(self.network)
            self.publish()
        return self._model

    def add(self) -> None:
        self.count += 1
        updated = self.network.parameters  # the fp32 master weights, where there are any
        for name, parameter in named_parameters(self.network.model).items():
            weight = local_part(updated.get(name, parameter)).detach()
            if self.count == 1 or name not in self.weights or not weight.is_floating_point():
                self.weights[name] = _widened(weight)
            else:
                for mean, latest in zip(pieces(self.weights[name]), pieces(weight), strict=True):
                    mean.lerp_(latest.to(mean), 1 / self.count)
        self.take_buffers()

    def take_buffers(self) -> None:
        buffers = named_buffers(self.network.model)
        self.buffers = {name: _widened(buffer) for name, buffer in buffers.items()}
        self.publish()

    def publish(self) -> None:
        """Bring `model` up to date, if anyone has asked for it. It shares the mean's memory."""
        if self._model is None or not self.count:
            return
        held = self.weights | self.buffers
        for name, tensor in (named_parameters(self._model) | named_buffers(self._model)).items():
            if name in held:
                tensor.data = held[name].to(tensor.device)
        flatten_recurrent(self._model)

    @contextmanager
    def in_live_model(self) -> Iterator[None]:
        """Put the mean into the live model, so that any evaluator or wrapper runs it.

        Use this with `preserve_state`, which restores the buffers.
        """
        model = self.network.model
        # Through `.data`, which leaves no sign of a change for master weights to follow.
        live = {name: local_part(weight).data for name, weight in named_parameters(model).items()}
        kept = {name: weight.to("cpu", copy=True) for name, weight in live.items()}
        try:
            for name, weight in live.items():
                weight.copy_(self.weights[name])
            yield
        finally:
            for name, weight in live.items():
                weight.copy_(kept[name])


def _widened(tensor: Tensor) -> Tensor:
    narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to(torch.float32 if narrow else tensor.dtype, copy=True)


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
    for tensor in (*twin.parameters(), *twin.buffers()):
        tensor.grad = None
        tensor.data = _widened(tensor)
    flatten_recurrent(twin)
    return twin.eval()
