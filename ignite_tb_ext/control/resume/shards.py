"""Sharded tensors, which `torch.distributed.checkpoint` keeps in a folder beside the file."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._folders import RemoteFolder
from ignite_tb_ext._torch.distributed import is_sharded, settled
from ignite_tb_ext._torch.nested import Keys, map_leaves, map_tensors
from ignite_tb_ext._torch.torch_compat import fsspec_storage
from ignite_tb_ext.control.resume.store import DamagedError, Store

_SHARD = "sharded_tensor"


def taken_out(state: Any, sharded: dict[str, Tensor]) -> Any:
    """`state` with a description in place of each sharded tensor. Those are added to `sharded`."""

    def describe(tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        key = str(len(sharded))
        sharded[key] = tensor = settled(tensor)
        return {
            _SHARD: key,
            "shape": list(tensor.shape),
            "dtype": tensor.dtype,
            "mesh": list(tensor.device_mesh.shape),
            "dimensions": _dimensions(tensor),
        }

    described = map_tensors(state, describe)
    return described if sharded else state


def put_back(state: Any, sharded: dict[str, Tensor], parameters: Sequence[Any]) -> Any:
    """The reverse, with empty tensors that are cut as these parameters are now."""
    cut = list(filter(is_sharded, parameters))
    meshes = list(dict.fromkeys(p.device_mesh for p in cut))
    # A dimension that two axes of a mesh cut, as FSDP2 and tensor parallelism do, is interleaved.
    layouts = {(p.device_mesh, tuple(p.shape), *_dimensions(p)): p.placements for p in cut}

    def with_tensor(leaf: Any, _: Keys) -> Any:
        if not _is_shard(leaf):
            return leaf
        return sharded.setdefault(leaf[_SHARD], _empty(leaf, meshes, layouts))

    return map_leaves(state, with_tensor, _is_shard, skip_builtins=True)


def transfer(verb: str, tensors: dict[str, Tensor], store: Store, at: int, group: Any) -> None:
    """Save or load them. Every rank must call this."""
    import torch.distributed.checkpoint as checkpoint  # slow to import

    address, folder = store.address(at, "shards"), store.folder
    options: dict[str, Any] = {"checkpoint_id": address}
    if isinstance(folder, RemoteFolder):
        options = fsspec_storage(verb, address, folder.storage_options)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            getattr(checkpoint, verb)(tensors, process_group=group, **options)
    except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]  # no Exception
        cause = next(iter(error.failures.values()))[0]
        while cause.__context__ is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        kind = OSError if verb == "save" else DamagedError
        raise kind(f"could not {verb} the shards in {address}: {cause}") from error


def _is_shard(value: Any) -> bool:
    return isinstance(value, dict) and _SHARD in value


def _dimensions(tensor: Any) -> list[int | None]:
    """The one that each axis of its mesh cuts."""
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def _empty(state: dict[str, Any], meshes: list[Any], layouts: dict[Any, Any]) -> Tensor:
    """Torch reshards onto a mesh of another size. Without a mesh like it, it is loaded whole."""
    same = [mesh for mesh in meshes if list(mesh.shape) == state["mesh"]]
    if not same and (len(meshes) != 1 or meshes[0].ndim != len(state["mesh"])):
        return torch.empty(state["shape"], dtype=state["dtype"])
    from torch.distributed import tensor

    form = tuple(state["shape"]), *state["dimensions"]
    keys: list[Any] = [(mesh, *form) for mesh in same or meshes]
    key = next(filter(layouts.__contains__, keys), keys[-1])
    plain = [tensor.Replicate() if d is None else tensor.Shard(d) for d in state["dimensions"]]
    mesh, placements = key[0], layouts.get(key, plain)
    return tensor.empty(
        state["shape"], dtype=state["dtype"], device_mesh=mesh, placements=placements
    )
