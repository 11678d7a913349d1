"""What one rank can find out about a sharded tensor without the others."""

import sys
from typing import Any

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)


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
    """The device that computes with a tensor. FSDP2 may keep a shard on the CPU until then."""
    is_offloaded = tensor.is_cpu and is_sharded(tensor)
    return torch.device(tensor.device_mesh.device_type if is_offloaded else tensor.device)


def as_shard_of(local: Tensor, model: Any) -> Tensor:
    """The reverse of `local_part`, for values that are cut as `model` is."""
    if not is_sharded(model):
        return local
    layout = {"shape": model.shape, "stride": model.stride()}
    made: Tensor = type(model).from_local(local, model.device_mesh, model.placements, **layout)
    return made
