"""The other ranks that train the same network, under DDP or FSDP2."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ignite_tb_ext._torch.batch_weights import Weight, as_precise
from ignite_tb_ext._torch.distributed import is_sharded, world_size
from ignite_tb_ext._torch.modules import device_of


class Replicas:
    """Collectives among the ranks that share a model. For a model on one rank they do nothing.

    Attributes:
        sharded: Under FSDP2, where every backward pass averages over the ranks. Putting that off
            would keep whole gradients on each rank, which is what sharding is there to avoid.
        count: How many ranks there are.
    """

    def __init__(self, model: nn.Module) -> None:
        # A compiled DDP model is no instance of DDP, but has one among its modules.
        self._wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        self._group = self._wrappers[0].process_group if self._wrappers else None
        self._model = model
        self.sharded = any(hasattr(m, "reshard") for m in model.modules()) or any(
            map(is_sharded, model.parameters())
        )
        # DDP's static graph fails under `no_sync`.
        static = any(wrapper.static_graph for wrapper in self._wrappers)
        self.averages_each_batch = self.sharded or static
        if self._wrappers:
            self.count = dist.get_world_size(self._group)
        else:
            self.count = world_size() if self.sharded else 1

    @contextmanager
    def unsynchronised(self) -> Iterator[None]:
        """DDP decides during the forward pass whether the backward pass will all-reduce."""
        with ExitStack() as stack:
            for wrapper in () if self.averages_each_batch else self._wrappers:
                stack.enter_context(wrapper.no_sync())
            yield

    def mean(self, weight: Weight) -> Weight:
        if self.count == 1:
            return weight
        device = device_of(self._model)
        if isinstance(weight, Tensor):
            total = torch.as_tensor(as_precise(weight)).to(device, copy=True)
        else:
            total = torch.full((), weight, dtype=torch.float64, device=device)
        dist.all_reduce(total, group=self._group)
        return total / self.count

    def maximum(self, flags: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._group)
        return flags

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """What DDP's backward pass would have done, had it known that the window was closing."""
        if self.count == 1 or not self._wrappers:
            return
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        kinds = [0 if p.grad is None else 2 if p.grad.is_sparse else 1 for p in trained]
        kinds = self.maximum(torch.tensor(kinds, device=device_of(self._model))).tolist()
        dense: dict[torch.dtype, list[Tensor]] = {}
        for parameter, kind in zip(trained, kinds, strict=True):
            if kind == 0:  # no rank has a gradient, so the optimizer must not see one
                continue
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if kind == 2 else zeros
            if kind == 2:
                dist.all_reduce(parameter.grad.div_(self.count), group=self._group)
            else:
                dense.setdefault(parameter.dtype, []).append(parameter.grad)
        for gradients in dense.values():
            flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(self.count)
            dist.all_reduce(flat, group=self._group)
            parts = flat.split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))
