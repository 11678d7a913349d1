"""Ranks, and groups of ranks that combine their values."""

import math
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_tb_ext._distributed.lockstep import current_barrier, in_lockstep
from ignite_tb_ext._torch.devices import upload

Value = TypeVar("Value")

_IS_AVAILABLE = dist.is_available()


def is_initialized() -> bool:
    return _IS_AVAILABLE and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_initialized() else 1


def rank() -> int:
    """This process's rank, also before a `torchrun` script has made its process group."""
    if is_initialized():
        return dist.get_rank()
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


@dataclass(frozen=True)
class Group:
    """Ranks that combine their values. All of them must make the same calls.

    Attributes:
        axes: This rank's process group along each dimension of a mesh. A rank alone has none.
    """

    axes: tuple[Any, ...] = ()

    @staticmethod
    def of(*process_groups: Any) -> "Group":
        by_ranks = {
            tuple(dist.get_process_group_ranks(axis)): axis
            for axis in process_groups
            if axis.size() > 1
        }
        return Group(tuple(by_ranks.values()))

    @staticmethod
    def world() -> "Group":
        return Group((dist.group.WORLD,) if world_size() > 1 else ())

    @property
    def size(self) -> int:
        return math.prod(axis.size() for axis in self.axes)

    def present(self) -> "Group":
        """This group; or, with a warning, this rank alone if some lack the current handler."""
        barrier = current_barrier()
        for axis in self.axes:
            if barrier is not None and not barrier.is_complete(axis):
                barrier.warn_of_absence(axis)
                return ALONE
        return self

    def sum(self, tensor: Tensor, of: object = "") -> Tensor:
        """The sum over the ranks, on the back end's device. A GPU is not waited for.

        For a handler, it raises on all ranks unless they agree on what it is `of`.
        """
        return self._reduced(tensor, "SUM", of)

    def union(self, own: Iterable[Value]) -> list[Value]:
        """All ranks' items, sorted. If a handler's are the same on all, no GPU is waited for."""
        items, barrier = sorted(own), current_barrier()  # type: ignore[type-var]
        for axis in self.axes:
            if barrier is None or not barrier.all_come_for(axis, _digest(items)):
                items = sorted({x for part in Group((axis,)).gathered(items) for x in part})  # type: ignore[type-var]
        return items

    def maximum(self, tensor: Tensor) -> Tensor:
        return self._reduced(tensor, "MAX")

    def gathered(self, value: Value) -> list[Value]:
        """Every rank's `value`, in the same order on all."""
        values = [value]
        for axis in reversed(self.axes):
            rows: list[Any] = [None] * axis.size()
            with in_lockstep(axis, "gather"):
                dist.all_gather_object(rows, values, axis)
            values = [item for row in rows for item in row]
        return values

    def _reduced(self, tensor: Tensor, operation: str, of: object = "") -> Tensor:
        for axis in self.axes:
            # Such as "cuda:nccl", also for a group that was made without naming a back end.
            served = [pair.partition(":")[0] for pair in dist.get_backend_config(axis).split(",")]
            device = tensor.device if tensor.device.type in served else torch.device(served[0])
            tensor = upload(tensor, device).clone(memory_format=torch.contiguous_format)
            with in_lockstep(axis, f"{operation} of {tensor.numel()} {_digest(of)}"):
                dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), axis)
        return tensor


ALONE = Group()


def _digest(value: object) -> str:
    return str(zlib.crc32(repr(value).encode()))
