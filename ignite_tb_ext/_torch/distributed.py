"""What every layer needs to know about `torch.distributed`."""

import os
import sys
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's rank, also before a `torchrun` script has made its process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of every rank's `tensor`, on the device that the back end works on."""
    if world_size() == 1:
        return tensor
    # Such as "cuda:nccl", also for a group that was made without naming a back end.
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    total = tensor.to(tensor.device if tensor.device.type in served else served[0], copy=True)
    dist.all_reduce(total)
    return total


def gathered(value: Value) -> list[Value]:
    """Every rank's `value`, in the order of the ranks. Every rank must call this."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def is_sharded(tensor: Tensor) -> bool:
    """Whether `tensor` is a `DTensor`. Their module is slow to import, so it is not imported."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory; an ordinary tensor itself."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        shard: Tensor = tensor.to_local()  # type: ignore[attr-defined]
    return shard


def whole(tensor: Tensor) -> Tensor:
    """The tensor gathered from its shards. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
