"""The other ranks that train the same network, under DDP, FSDP2 or tensor parallelism."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ignite_tb_ext._compat.torch_compat import (
    broadcast_buffers,
    forget_used_parameters,
    fsdp_process_groups,
)
from ignite_tb_ext._distributed.groups import ALONE, Group
from ignite_tb_ext._torch.devices import Weight, as_precise, widest_float
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.modules import compute_device
from ignite_tb_ext._torch.pieces import PIECE


class Replicas:
    """Collectives among the ranks that share a model. For a model on one rank they do nothing.

    Attributes:
        data: The data-parallel ranks, whose batches differ. Tensor-parallel ranks share a batch.
        everyone: All that hold the model, or a part of it.
        count: How many ranks `data` has.
        sharded: Whether the parameters are `DTensor`s. Under FSDP2 every backward pass averages
            over the ranks: putting that off would keep whole gradients on each.
    """

    def __init__(self, model: nn.Module) -> None:
        # A compiled DDP model is no instance of DDP, but has one among its modules.
        self._wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        self._model = model
        fsdp = [axes for m in model.modules() if (axes := fsdp_process_groups(m))]
        tensors: list[Any] = list(filter(is_sharded, model.parameters()))
        meshes = {tensor.device_mesh: None for tensor in tensors}
        self.sharded = bool(fsdp or meshes)
        # DDP's static graph fails under `no_sync`.
        static = any(wrapper.static_graph for wrapper in self._wrappers)
        self.averages_each_batch = bool(fsdp) or static
        # Experts may be sharded over fewer ranks than the rest of the model.
        found = [Group.of(*axes) for axes in fsdp]
        found += [Group.of(wrapper.process_group) for wrapper in self._wrappers[:1]]
        self.data = max(found, key=lambda group: group.size, default=ALONE)
        found += [Group.of(*mesh.get_all_groups()) for mesh in meshes]
        self.everyone = max(found, key=lambda group: group.size, default=ALONE)
        self.count = self.data.size

    @property
    def splits_layers(self) -> bool:
        """Whether a layer's output may be only this rank's slice, as under tensor parallelism."""
        return self.everyone.size > self.data.size

    @property
    def forward_is_collective(self) -> bool:
        """Whether all ranks must call the model together, even to evaluate it."""
        broadcasts = (
            w.broadcast_buffers and any(True for _ in w.buffers()) for w in self._wrappers
        )
        return self.sharded or any(broadcasts)

    @contextmanager
    def unsynchronised(self) -> Iterator[None]:
        """DDP decides during the forward pass whether the backward pass will all-reduce."""
        with ExitStack() as stack:
            for wrapper in () if self.averages_each_batch else self._wrappers:
                stack.enter_context(wrapper.no_sync())
            yield

    def broadcast_buffers_now(self) -> None:
        """Make DDP's pending broadcast of buffers now: ranks may differ in their passes."""
        for wrapper in self._wrappers:
            broadcast_buffers(wrapper)

    def broadcast_buffers_next(self) -> None:
        """Have DDP broadcast the buffers at the next forward pass, as it does after averaging."""
        for wrapper in self._wrappers:
            wrapper.require_forward_param_sync = True

    def take_first_ranks_buffers(self) -> None:
        """So that all ranks score the BatchNorm statistics that are saved."""
        self.broadcast_buffers_next()
        self.broadcast_buffers_now()

    def mark_as_used(self, parameters: Iterable[Tensor]) -> None:
        """Tell DDP of loaded gradients. It averages only those that it has seen a pass give."""
        if any(wrapper.find_unused_parameters for wrapper in self._wrappers):
            loaded = {p: p.grad for p in parameters if p.requires_grad and p.grad is not None}
            for parameter, gradient in loaded.items():
                parameter.grad = None
                parameter.backward(gradient)

    def mark_as_unused(self) -> None:
        """Tell DDP that the passes since it last averaged are over."""
        for wrapper in self._wrappers:
            forget_used_parameters(wrapper)

    def mean(self, weight: Weight) -> Weight:
        if self.count == 1:
            return weight
        device = compute_device(self._model)
        if isinstance(weight, Tensor):
            own = torch.as_tensor(as_precise(weight)).to(device)
        else:
            own = torch.full((), weight, dtype=widest_float(device), device=device)
        return self.data.sum(own) / self.count

    def maximum(self, flags: Tensor) -> Tensor:
        return self.everyone.maximum(flags)

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """What DDP's backward pass would have done, had it known that the window was closing."""
        if self.count == 1 or not self._wrappers:
            return
        self.broadcast_buffers_next()
        group = self._wrappers[0].process_group
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        kinds = [0 if p.grad is None else 2 if p.grad.is_sparse else 1 for p in trained]
        kinds = self.data.maximum(torch.tensor(kinds)).tolist()
        dense: dict[tuple[torch.dtype, int], list[Tensor]] = {}
        passed = 0  # values; each bucket is copied, so none is much larger than a `PIECE`
        for parameter, kind in zip(trained, kinds, strict=True):
            if kind == 0:  # no rank has a gradient, so the optimizer must not see one
                continue
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if kind == 2 else zeros
            if kind == 2:
                dist.all_reduce(parameter.grad.div_(self.count), group=group)
            else:
                passed += parameter.numel()
                dense.setdefault((parameter.dtype, passed // PIECE), []).append(parameter.grad)
        for gradients in dense.values():
            flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(self.count)
            dist.all_reduce(flat, group=group)
            parts = flat.split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))
