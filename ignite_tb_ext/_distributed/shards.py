"""Operations on a sharded tensor that need all of its ranks."""

import sys
from typing import Any

from torch import Tensor

from ignite_tb_ext._distributed.groups import ALONE, Group
from ignite_tb_ext._distributed.lockstep import in_lockstep
from ignite_tb_ext._torch.dtensors import is_sharded, local_part


def settled(tensor: Any) -> Tensor:
    """The tensor with its partial sums added up.

    Tensor parallelism leaves them in some gradients.
    """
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


def whole(tensor: Tensor) -> Tensor:
    """The tensor gathered from its shards. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
