"""The private kernels of torch, which work on many tensors at once."""

from typing import Any

import torch
from torch import Tensor


def multiply_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """Multiply tensors of one device and type in place, in few kernels."""
    torch._foreach_mul_(tensors, factor)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in few kernels."""
    _on_pairs(torch._foreach_copy_, targets, sources)


def lerp_all(targets: list[Tensor], ends: list[Tensor], share: float) -> None:
    """Move each target in place, by this share of the way to its end, in few kernels."""
    _on_pairs(torch._foreach_lerp_, targets, ends, share)


def subtract_all(targets: list[Tensor], others: list[Tensor]) -> None:
    """Subtract from each target in place, in few kernels."""
    _on_pairs(torch._foreach_sub_, targets, others)


def norms_of_all(tensors: list[Tensor]) -> list[Tensor]:
    """The L2 norms, in at least fp32, of real tensors of one device and type, in few kernels."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return list(torch._foreach_norm(tensors, 2, wide))


def maxima_of_all(tensors: list[Tensor]) -> list[Tensor]:
    """The largest value, or NaN, of each of some tensors that are not empty, in few kernels."""
    if _share_a_device(tensors):
        return list(torch._foreach_max(tensors))
    return [tensor.max() for tensor in tensors]


def unscale_and_check(tensors: list[Tensor], inverse_scale: Tensor, found: Tensor) -> None:
    """`GradScaler`'s kernel: multiply in place, and set `found` to 1 on a non-finite value."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, inverse_scale)


def assert_without_waiting(condition: Tensor, message: str) -> None:
    """Raise on the CPU; on a GPU, fail on the device without stalling it."""
    # MPS has the kernel only in the newest releases of torch.
    torch._assert_async(condition.cpu() if condition.is_mps else condition, message)


def _on_pairs(kernel: Any, targets: list[Tensor], others: list[Tensor], *arguments: Any) -> None:
    if _share_a_device(targets):
        kernel(targets, others, *arguments)
    else:
        for target, other in zip(targets, others, strict=True):
            kernel([target], [other], *arguments)


def _share_a_device(tensors: list[Tensor]) -> bool:
    """A model may span devices, and not every back end takes such a list apart."""
    return len({tensor.device for tensor in tensors}) == 1
