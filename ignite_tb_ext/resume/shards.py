"""Sharded tensors, which `torch.distributed.checkpoint` keeps in a folder beside the file."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import torch
from torch import Tensor

from ignite_tb_ext._distributed.shards import settled
from ignite_tb_ext._folders import LocalFolder, RemoteFolder, is_outage
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.nested import Keys, map_leaves, map_tensors
from ignite_tb_ext.resume.store import DamagedError, Store, name_of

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
    layouts = {(p.device_mesh, tuple(p.shape), *_dimensions(p)): p for p in cut}

    def with_tensor(leaf: Any, _: Keys) -> Any:
        if not _is_shard(leaf):
            return leaf
        return sharded.setdefault(leaf[_SHARD], _empty(leaf, meshes, layouts))

    return map_leaves(state, with_tensor, _is_shard, skip_builtins=True)


def transfer(verb: str, tensors: dict[str, Tensor], store: Store, at: int, group: Any) -> None:
    """Save or load them. Every rank must call this."""
    import torch.distributed.checkpoint as checkpoint  # slow to import

    address, folder = store.address(at, "shards"), store.folder.inside(name_of(at, "shards"))
    kind = checkpoint.FileSystemWriter if verb == "save" else checkpoint.FileSystemReader  # type: ignore[attr-defined]
    storage = kind(folder.location if isinstance(folder, LocalFolder) else ".")
    if isinstance(folder, RemoteFolder):
        storage.fs = _RemoteFiles(folder)  # type: ignore[assignment]
    options = {"storage_writer" if verb == "save" else "storage_reader": storage}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            getattr(checkpoint, verb)(tensors, process_group=group, **options)
    except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]  # no Exception
        causes = [_first_cause(failure[0]) for failure in error.failures.values()]
        outages = [cause for cause in causes if verb == "save" or is_outage(cause)]
        message = f"could not {verb} the shards in {address}: {(outages or causes)[0]}"
        raise (OSError if outages else DamagedError)(message) from error


class _RemoteFiles:
    """The file system of torch's reader and writer. Its own for fsspec takes paths for patterns."""

    def __init__(self, folder: RemoteFolder) -> None:
        self._folder = folder
        self.rename, self.rm_file = folder.rename, folder.remove

    @contextmanager
    def create_stream(self, name: str, mode: str) -> Iterator[IO[bytes]]:
        local_copy = self._folder.writing if "w" in mode else self._folder.reading
        with local_copy(name) as path, path.open(mode) as file:
            yield file

    def concat_path(self, folder: object, name: str) -> str:
        return name

    def exists(self, name: str) -> bool:
        return name in self._folder.names()

    def mkdir(self, folder: object) -> None:
        """Writing a file makes its folder."""


def _first_cause(error: BaseException) -> BaseException:
    while error.__context__ is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def _is_shard(value: Any) -> bool:
    return isinstance(value, dict) and _SHARD in value


def _dimensions(tensor: Any) -> list[int | None]:
    """The dimension that each axis of its mesh cuts."""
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
    if key in layouts:  # beside the parameter, which FSDP2 may have offloaded to the CPU
        return torch.empty_like(layouts[key].detach(), dtype=state["dtype"])
    places = [tensor.Replicate() if d is None else tensor.Shard(d) for d in state["dimensions"]]
    return tensor.empty(state["shape"], dtype=state["dtype"], device_mesh=key[0], placements=places)
