"""The private kernels of torch. They buy speed, and each falls back to the public way."""

import torch
from torch import Tensor


def multiply_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """Multiply tensors of one device and type in place, in few kernels."""
    if hasattr(torch, "_foreach_mul_"):
        torch._foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in few kernels."""
    if _can_fuse("_foreach_copy_", targets):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def lerp_all(targets: list[Tensor], ends: list[Tensor], share: float) -> None:
    """Move each target in place, by this share of the way to its end, in few kernels."""
    if _can_fuse("_foreach_lerp_", targets):
        torch._foreach_lerp_(targets, ends, share)
    else:
        for target, end in zip(targets, ends, strict=True):
            target.lerp_(end, share)


def subtract_all(targets: list[Tensor], others: list[Tensor]) -> None:
    """Subtract from each target in place, in few kernels."""
    if _can_fuse("_foreach_sub_", targets):
        torch._foreach_sub_(targets, others)
    else:
        for target, other in zip(targets, others, strict=True):
            target.sub_(other)


def norms_of_all(tensors: list[Tensor]) -> list[Tensor]:
    """The L2 norms, in at least fp32, of real tensors of one device and type, in few kernels."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    if hasattr(torch, "_foreach_norm"):
        return list(torch._foreach_norm(tensors, 2, wide))
    return [torch.linalg.vector_norm(tensor, dtype=wide) for tensor in tensors]


def maxima_of_all(tensors: list[Tensor]) -> list[Tensor]:
    """The largest value, or NaN, of each of some tensors that are not empty, in few kernels."""
    if _can_fuse("_foreach_max", tensors):
        return list(torch._foreach_max(tensors))
    return [tensor.max() for tensor in tensors]


def unscale_and_check(tensors: list[Tensor], inverse_scale: Tensor, found: Tensor) -> None:
    """`GradScaler`'s kernel: multiply in place, and set `found` to 1 on a non-finite value."""
    if hasattr(torch, "_amp_foreach_non_finite_check_and_unscale_"):
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, inverse_scale)
    else:
        for tensor in tensors:
            found.masked_fill_(~tensor.isfinite().all(), 1)
            tensor.mul_(inverse_scale)


def assert_without_waiting(condition: Tensor, message: str) -> None:
    """Raise on the CPU; on a GPU, fail on the device without stalling it."""
    if hasattr(torch, "_assert_async"):
        torch._assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)


def _can_fuse(kernel: str, tensors: list[Tensor]) -> bool:
    """A model may span devices, and not every back end takes such a list apart."""
    return hasattr(torch, kernel) and len({tensor.device for tensor in tensors}) == 1
