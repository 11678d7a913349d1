"""One checkpoint from many processes, and back. Every rank makes the same calls."""

import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_tb_ext._torch.distributed import is_sharded, rank, world_size
from ignite_tb_ext._torch.nested import Keys, map_leaves, map_tensors
from ignite_tb_ext.control.resume.store import Store, UnusableError, shards_of

_SHARD = "sharded_tensor"


class Ranks:
    """The processes that share a store. They talk over gloo, so that no GPU is made to wait."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def any(self, flag: bool) -> bool:
        if world_size() == 1:
            return flag
        votes = torch.tensor(int(flag))
        dist.all_reduce(votes, group=self._group)
        return bool(votes)

    def from_first(self, compute: Callable[[], Any]) -> Any:
        """What `compute` returns or raises on rank 0, on every rank."""
        if world_size() == 1:
            return compute()
        outcome: list[Any] = [None, None]
        if rank() == 0:
            try:
                outcome[0] = compute()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self._group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all."""
        try:
            yield
        except Exception:
            self.any(True)
            raise
        if self.any(False):
            raise RuntimeError("it failed on another rank")

    def write(self, iteration: int, shared: dict[str, Any], own: dict[str, Any]) -> None:
        """Shards go first and rank 0's file last, so a file that is there has all its shards."""
        path = self.store.path_for(iteration)
        sharded: dict[str, Tensor] = {}
        if dist.is_available() and dist.is_initialized():
            shared, own = (_without_shards(part, sharded) for part in (shared, own))
        if sharded:
            self.from_first(lambda: _make_room(path))
            _checkpointing("save", sharded, shards_of(path), self._group)
        owns: list[Any] = [own] * world_size()
        if world_size() > 1:
            on_cpu = map_tensors(own, Tensor.cpu)
            dist.gather_object(on_cpu, owns if rank() == 0 else None, group=self._group)
        self.from_first(lambda: self.store.write(path, {**shared, "ranks": owns}))

    def read_newest(self, parameters: Sequence[Tensor]) -> tuple[Path, dict[str, Any]] | None:
        """The newest valid checkpoint, with this rank's part as `"own"`, if there are any."""
        paths = self.from_first(self.store.paths)
        for path in paths:
            try:
                return path, self._read(path, parameters)
            except UnusableError:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                warnings.warn(f"Skipping the damaged checkpoint {path} ({cause}).", stacklevel=2)
        if paths:
            raise RuntimeError(
                f"None of the {len(paths)} checkpoints in {self.store.directory} can be read, and "
                "they have been left as they are. To start over, move them away or use a new "
                "directory."
            )
        return None

    def _read(self, path: Path, parameters: Sequence[Tensor]) -> Any:
        with self.together():
            saved = self.store.read(path)
            owns = saved.pop("ranks")
        if len(owns) != world_size():
            raise UnusableError(
                f"{path} was saved with a world size of {len(owns)}, and this run has "
                f"{world_size()}. Start {len(owns)} again, or take the weights out of the file "
                "and give AutoResume a new directory."
            )
        saved["own"] = owns[rank()]
        sharded: dict[str, Tensor] = {}
        meshes = {tuple(p.device_mesh.shape): p.device_mesh for p in parameters if is_sharded(p)}  # type: ignore[attr-defined]

        def with_shard(leaf: Any, _: Keys) -> Any:
            if not _describes_shard(leaf):
                return leaf
            return sharded.setdefault(leaf[_SHARD], _empty_shard(leaf, meshes))

        saved = map_leaves(saved, with_shard, _describes_shard)
        if sharded:
            _checkpointing("load", sharded, shards_of(path), self._group)
        return saved

    @cached_property
    def _group(self) -> Any:
        if world_size() == 1 or dist.get_backend() == "gloo":
            return None
        return dist.new_group(backend="gloo")


def _make_room(path: Path) -> None:
    """Rename an unreadable checkpoint here, so that it is not paired with half-written shards."""
    for old in (path, shards_of(path)) if path.exists() else ():
        if old.exists():
            old.replace(old.with_name(f"{old.name}.replaced-{old.stat().st_mtime_ns}"))
    shutil.rmtree(shards_of(path), ignore_errors=True)


def _checkpointing(verb: str, tensors: dict[str, Tensor], folder: Path, group: Any) -> None:
    import torch.distributed.checkpoint as checkpoint  # slow to import

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            getattr(checkpoint, verb)(tensors, checkpoint_id=folder, process_group=group)
    except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]  # no Exception
        raise OSError(f"could not {verb} the shards in {folder}") from error


def _without_shards(state: Any, sharded: dict[str, Tensor]) -> Any:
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


def _describes_shard(value: Any) -> bool:
    return isinstance(value, dict) and _SHARD in value


def _empty_shard(state: dict[str, Any], meshes: dict[Any, Any]) -> Tensor:
    from torch.distributed import tensor

    if tuple(state["mesh"]) not in meshes:
        raise UnusableError(
            f"The checkpoint's model was sharded over a mesh of shape {state['mesh']}, and this "
            "one is not. Shard it as before, or give AutoResume a new directory."
        )
    placements = [tensor.Replicate() if d is None else tensor.Shard(d) for d in state["dimensions"]]
    mesh = meshes[tuple(state["mesh"])]
    return tensor.empty(
        state["shape"], dtype=state["dtype"], device_mesh=mesh, placements=placements
    )
