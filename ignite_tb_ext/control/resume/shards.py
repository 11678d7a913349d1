"""Sharded tensors, which `torch.distributed.checkpoint` keeps in a folder beside the file."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._folders import RemoteFolder
from ignite_tb_ext._torch.distributed import is_sharded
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
        sharded[key] = tensor
        return {
            _SHARD: key,
            "shape": list(tensor.shape),
            "dtype": tensor.dtype,
            "mesh": list(tensor.device_mesh.shape),
            "dimensions": [getattr(placement, "dim", None) for placement in tensor.placements],
        }

    described = map_tensors(state, describe)
    return described if sharded else state


def put_back(state: Any, sharded: dict[str, Tensor], parameters: Sequence[Any]) -> Any:
    """The reverse, with empty tensors on the meshes that these parameters have now."""
    meshes = list(dict.fromkeys(p.device_mesh for p in parameters if is_sharded(p)))

    def with_tensor(leaf: Any, _: Keys) -> Any:
        return sharded.setdefault(leaf[_SHARD], _empty(leaf, meshes)) if _is_shard(leaf) else leaf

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


def _empty(state: dict[str, Any], meshes: list[Any]) -> Tensor:
    """Torch reshards onto a mesh of another size. Without a mesh like it, it is loaded whole."""
    same = [mesh for mesh in meshes if list(mesh.shape) == state["mesh"]]
    if not same and (len(meshes) != 1 or meshes[0].ndim != len(state["mesh"])):
        return torch.empty(state["shape"], dtype=state["dtype"])
    from torch.distributed import tensor

    placements = [tensor.Replicate() if d is None else tensor.Shard(d) for d in state["dimensions"]]
    mesh = same[-1] if same else meshes[0]
    return tensor.empty(
        state["shape"], dtype=state["dtype"], device_mesh=mesh, placements=placements
    )
