"""Cutting a tensor into views, so that work on it needs little scratch memory."""

from collections.abc import Iterator

from torch import Tensor

PIECE = 1 << 23  # values: 32 MiB in fp32, and enough to keep a large GPU busy


def pieces(tensor: Tensor, limit: int = PIECE) -> Iterator[Tensor]:
    """Views of at most `limit` values that cover the tensor. The cuts depend on its shape alone."""
    if tensor.numel() <= limit:
        yield tensor
        return
    rows = limit // (tensor.numel() // len(tensor))
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from pieces(part, limit)


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view that, for a dense tensor of any layout such as channels-last, is contiguous."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
