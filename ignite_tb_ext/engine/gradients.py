"""In-place work on a network's gradients, whether dense, sparse, complex or sharded."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ignite_tb_ext._compat.kernels_compat import multiply_all, norms_of_all, unscale_and_check
from ignite_tb_ext._compat.torch_compat import tensor_version
from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext._distributed.shards import settled, shard_of
from ignite_tb_ext._torch.autograd import leaf_of, nodes_behind
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.dtensors import is_sharded, local_part


class Mark:
    """How the first gradient of these parameter groups is, to see what becomes of it.

    Attributes:
        parameters: The one that has it, if any does.
    """

    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        self.parameters: list[Tensor] = []
        for group in groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    self.parameters, self._gradient = [parameter], weakref.ref(gradient)
                    self._version = tensor_version(gradient)
                    return

    @property
    def is_gone(self) -> bool:
        return not self.parameters or self.parameters[0].grad is None

    @property
    def is_replaced(self) -> bool:
        return not self.is_gone and self.parameters[0].grad is not self._gradient()

    @property
    def is_changed(self) -> bool:
        """Whether it has been cleared, replaced or written into. Reads no tensor."""
        gradient = self.parameters[0].grad if self.parameters else None
        is_same = gradient is not None and tensor_version(gradient) == self._version
        return not is_same or gradient is not self._gradient()


def clear(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()`. Torch's own spends more on its profiler range than on the work."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def stored_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The gradients' values as dense tensors, which may be changed in place."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None:
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            elif is_sharded(gradient):
                gradient = parameter.grad = settled(gradient)
            values.append(gradient)
    return values


def total_norm(values: list[Tensor]) -> Tensor:
    """Torch's `get_total_norm`, also for shards on different meshes. It is not read."""
    by_group: dict[Group, list[Tensor]] = {}
    for local, group in map(shard_of, values):
        by_group.setdefault(group, []).append(local)
    norms = []
    for group, parts in by_group.items():
        norm = _norm_of(parts)
        if group.size > 1:
            norm = group.sum(norm.square()).sqrt()
        norms.append(norm)
    return reduce(lambda total, norm: torch.hypot(total, norm.to(total)), norms)


def own_memory(parameters: Iterable[Tensor]) -> None:
    """Copy the gradients out of a CUDA graph's buffers, which its next replay would overwrite."""
    for parameter in parameters:
        if parameter.grad is not None and not is_sharded(parameter):
            parameter.grad = parameter.grad.clone()


def multiply(parameters: Iterable[Tensor], factor: Weight) -> None:
    if not isinstance(factor, Tensor) and factor == 1:
        return
    for (device, dtype), values in _grouped(stored_values(parameters)).items():
        wide = torch.promote_types(dtype, torch.float32)
        here = factor.to(device, wide) if isinstance(factor, Tensor) else factor
        multiply_all(values, here)


def unscale(values: Iterable[Tensor], loss_scale: float, device: torch.device) -> Tensor:
    """Divide by the loss scale. Returns, unread, 1 if any value was not finite, and else 0."""
    found = torch.zeros((), dtype=torch.float32, device=device)
    for (where, dtype), group in _grouped(values).items():
        found_here = found if where == device else torch.zeros_like(found, device=where)
        if dtype == torch.bfloat16:  # which CUDA's kernel for unscaling does not take
            if loss_scale != 1:
                multiply_all(group, 1 / loss_scale)
            group = [torch.nn.utils.get_total_norm(group, 1).float()]
        unscale_and_check(group, torch.full_like(found_here, 1 / loss_scale), found_here)
        if found_here is not found:
            found = torch.maximum(found, found_here.to(device))
    return found


@contextmanager
def set_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Whatever backward passes run inside, these gradients come out as they went in."""
    kept = {parameter: parameter.grad for parameter in parameters}
    for parameter in kept:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in kept.items():
            parameter.grad = gradient


@contextmanager
def zeroed_if(empty: Tensor, parameters: Iterable[Tensor], loss: Tensor) -> Iterator[None]:
    """Make the backward pass inside add zeros if `empty`. `empty` is not read.

    A mean over nothing is 0/0, and a weight of zero does not get rid of its NaN gradients.
    """

    def zero(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            gradient.values().masked_fill_(empty.to(gradient.device), 0)
            return gradient
        return gradient.masked_fill(empty.to(gradient.device), 0)

    leaves = [parameter for parameter in parameters if parameter.requires_grad]
    if any(map(is_sharded, leaves)):
        # FSDP computes with gathered stand-ins of the parameters.
        leaves = [leaf for leaf in map(leaf_of, nodes_behind([loss.grad_fn])) if leaf is not None]
    with ExitStack() as hooks:
        for leaf in leaves:
            hooks.enter_context(leaf.register_hook(zero))
        yield


def _norm_of(tensors: list[Tensor]) -> Tensor:
    """The norm, in at least fp32.

    In fp16 a norm overflows at 65,504, and in bf16 it has three digits.
    """
    if all(tensor.dtype not in (torch.float16, torch.bfloat16) for tensor in tensors):
        return torch.nn.utils.get_total_norm(tensors)
    norms = [norm for group in _grouped(tensors).values() for norm in norms_of_all(group)]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).norm()  # type: ignore[no-any-return]


def _grouped(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for values in map(local_part, tensors):
        real = torch.view_as_real(values) if values.is_complex() else values
        groups.setdefault((real.device, real.dtype), []).append(real)
    return groups
