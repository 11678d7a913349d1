"""What every layer needs to know about `torch.distributed`."""

import math
import os
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_tb_ext._torch.devices import upload
from ignite_tb_ext._torch.lockstep import current_attendance, in_lockstep

Value = TypeVar("Value")

_IS_AVAILABLE = dist.is_available()
_PLAIN = (Tensor, torch.nn.Parameter)


def world_size() -> int:
    return dist.get_world_size() if _IS_AVAILABLE and dist.is_initialized() else 1


def rank() -> int:
    """This process's rank, also before a `torchrun` script has made its process group."""
    if _IS_AVAILABLE and dist.is_initialized():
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
        """In a handler that some of these ranks lack, this rank alone, with a warning."""
        attendance = current_attendance()
        for axis in self.axes:
            if attendance is not None and not attendance.is_complete(axis):
                attendance.warn_of_absence(axis)
                return ALONE
        return self

    def sum(self, tensor: Tensor) -> Tensor:
        """On the device that the back end works on. A GPU is not waited for."""
        return self._reduced(tensor, "SUM")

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

    def _reduced(self, tensor: Tensor, operation: str) -> Tensor:
        for axis in self.axes:
            # Such as "cuda:nccl", also for a group that was made without naming a back end.
            served = [pair.partition(":")[0] for pair in dist.get_backend_config(axis).split(",")]
            device = tensor.device if tensor.device.type in served else torch.device(served[0])
            tensor = upload(tensor, device).clone(memory_format=torch.contiguous_format)
            with in_lockstep(axis, f"{operation} of {tensor.numel()}"):
                dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), axis)
        return tensor


ALONE = Group()


def is_sharded(tensor: Tensor) -> bool:
    """Whether `tensor` is a `DTensor`. Their module is slow to import, so it is not imported."""
    if type(tensor) in _PLAIN:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory; an ordinary tensor itself."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        shard: Tensor = tensor.to_local()  # type: ignore[attr-defined]
    return shard


def device_in_use(tensor: Any) -> torch.device:
    """Where it is computed with. FSDP2 may keep a shard on the CPU until then."""
    is_offloaded = tensor.is_cpu and is_sharded(tensor)
    return torch.device(tensor.device_mesh.device_type if is_offloaded else tensor.device)


def settled(tensor: Any) -> Tensor:
    """With its partial sums added up. Tensor parallelism leaves them in some gradients."""
    if not is_sharded(tensor) or not any(place.is_partial() for place in tensor.placements):
        return tensor  # type: ignore[no-any-return]
    replicate = sys.modules["torch.distributed.tensor"].Replicate()
    places = [replicate if place.is_partial() else place for place in tensor.placements]
    with in_lockstep(tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1), "settle"):
        return tensor.redistribute(placements=places)  # type: ignore[no-any-return]


def shard_of(tensor: Any) -> tuple[Tensor, Group]:
    """This rank's values, and the ranks that have the others. Replicas are not among those."""
    if not is_sharded(tensor):
        return tensor, ALONE
    tensor = settled(tensor)
    axes = zip(tensor.device_mesh.get_all_groups(), tensor.placements, strict=True)
    cut = (axis for axis, place in axes if not place.is_replicate() and axis.size() > 1)
    return local_part(tensor), Group(tuple(cut))


def sharded_like(value: Any, model: Any) -> Any:
    """A tensor of `model`'s shape, cut as that is. Every rank must call this, with its values."""
    if not is_sharded(model) or not isinstance(value, Tensor) or value.shape != model.shape:
        return value
    layout = model.device_mesh, model.placements
    if is_sharded(value) and (value.device_mesh, value.placements) == layout:  # type: ignore[attr-defined]
        return value
    return sys.modules["torch.distributed.tensor"].distribute_tensor(whole(value), *layout)


def as_shard_of(local: Tensor, model: Any) -> Tensor:
    """The reverse of `local_part`, for values that are cut as `model` is."""
    if not is_sharded(model):
        return local
    layout = {"shape": model.shape, "stride": model.stride()}
    made: Tensor = type(model).from_local(local, model.device_mesh, model.placements, **layout)
    return made


def whole(tensor: Tensor) -> Tensor:
    """The tensor gathered from its shards. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
