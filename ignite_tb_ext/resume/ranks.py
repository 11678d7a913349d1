"""One checkpoint from many processes, and back. Every rank makes the same calls."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cached_property
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_tb_ext._compat.torch_compat import world_timeout
from ignite_tb_ext._distributed.groups import rank, world_size
from ignite_tb_ext._folders import LocalFolder
from ignite_tb_ext._torch.nested import map_tensors
from ignite_tb_ext.resume import shards
from ignite_tb_ext.resume.store import DamagedError, Store, UnusableError

_LAG = 3.0  # seconds that a network file system may take to show a new file
_PIECE_BYTES = 64 << 20
_NCCL_DEFAULT = timedelta(minutes=10)


class Ranks:
    """The processes that share a store. They talk over gloo, so that no GPU is made to wait.

    Attributes:
        blind: Those that do not see rank 0's folder.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.blind: list[int] = []

    def any(self, flag: bool) -> bool:
        return bool(self.highest(flag))

    def highest(self, vote: int) -> int:
        if world_size() == 1:
            return vote
        votes = torch.tensor(int(vote))
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
        return int(votes)

    def gathered(self, value: Any) -> list[Any]:
        values = [value] * world_size()
        if world_size() > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def from_first(self, compute: Callable[[], Any]) -> Any:
        """What `compute` returns or raises on rank 0, on every rank."""
        if world_size() == 1:
            return compute()
        outcome: list[Any] = [None, None]
        if rank() == 0:
            try:
                outcome[0] = compute()
            except Exception as error:  # pickling keeps no cause, and not every class survives it
                cause = os_error_in(error)
                is_known = type(cause).__module__.startswith(("builtins", "ignite_tb_ext"))
                outcome[1] = cause if is_known else OSError(f"{type(cause).__name__}: {cause}")
        dist.broadcast_object_list(outcome, group=self._group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    @contextmanager
    def together(self, kind: type[Exception] = RuntimeError) -> Iterator[None]:
        """Make the block raise on all ranks if it raises on one."""
        try:
            yield
        except Exception:
            self.any(True)
            raise
        if self.any(False):
            raise kind("it failed on another rank")

    def open(self) -> None:
        """Take the folder, and find out which ranks see it."""
        folder, mark = self.store.folder, self.from_first(self.store.open)
        deadline = time.monotonic() + _LAG
        while not (sees := rank() == 0 or mark in folder.names()) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.blind = [number for number, its in enumerate(self.gathered(sees)) if not its]
        if rank() == 0:
            folder.remove(mark)

    def collect(self, iteration: int, shared: dict[str, Any], own: dict[str, Any]) -> Any:
        """The contents of rank 0's file, there.

        Shards are written now, so that a file has them all.
        """
        sharded: dict[str, Tensor] = {}
        if dist.is_available() and dist.is_initialized():
            shared, own = (shards.taken_out(part, sharded) for part in (shared, own))
        if sharded:
            self.from_first(lambda: self.store.make_room(iteration))
            shards.transfer("save", sharded, self.store, iteration, self._group)
        owns: list[Any] = [own] * world_size()
        if world_size() > 1:
            on_cpu = map_tensors(own, Tensor.cpu)
            dist.gather_object(on_cpu, owns if rank() == 0 else None, group=self._group)
        return {**shared, "ranks": owns} if rank() == 0 else None

    def read_newest(self, parameters: Sequence[Tensor]) -> dict[str, Any] | None:
        """The newest valid checkpoint, with this rank's part as `"own"`, if there are any."""
        iterations = self.from_first(self.store.iterations)
        for iteration in iterations:
            try:
                return self._read(iteration, parameters)
            except DamagedError as error:
                address = self.store.address(iteration)
                warnings.warn(f"Skipping the damaged checkpoint {address} ({error}).", stacklevel=2)
        if iterations:
            raise RuntimeError(
                f"None of the {len(iterations)} checkpoints in {self.store.folder} can be "
                "read, and they have been left as they are. To start over, move them away or use a "
                "new directory."
            )
        return None

    def _read(self, iteration: int, parameters: Sequence[Tensor]) -> dict[str, Any]:
        store, error = self.store, None
        saved: dict[str, Any] = {}
        try:
            with self._opened(iteration) as file:
                saved = store.load(iteration, file)
        except Exception as caught:
            error = caught
        outcomes = self.gathered(None if error is None else isinstance(error, DamagedError))
        if False in outcomes and (error is None or isinstance(error, DamagedError)):
            raise UnusableError(
                f"Rank {outcomes.index(False)} cannot read {store.address(iteration)}."
            )
        if error is not None or True in outcomes:
            raise error or DamagedError("on another rank")
        owns = saved.pop("ranks")
        saved |= {"own": owns[rank() if rank() < len(owns) else 0], "world_size": len(owns)}
        sharded: dict[str, Tensor] = {}
        saved = dict(shards.put_back(saved, sharded, parameters))
        saved["has_shards"] = bool(sharded)
        if sharded and self.blind:
            raise UnusableError(
                f"{store.address(iteration)} has shards, and not all ranks see that folder. Copy "
                "every machine's shards into a folder that all see, and resume from there."
            )
        if sharded:
            shards.transfer("load", sharded, store, iteration, self._group)
        return saved

    @contextmanager
    def _opened(self, iteration: int) -> Iterator[IO[bytes]]:
        """Rank 0 hands the file on if it has to download it, or if others do not see it."""
        store = self.store
        if world_size() == 1 or (isinstance(store.folder, LocalFolder) and not self.blind):
            with store.opened(iteration) as file:
                yield file
            return
        with ExitStack() as stack:
            # An open file cannot be sent, so only the outcome of opening it is.
            files: list[IO[bytes]] = (
                [] if rank() == 0 else [stack.enter_context(tempfile.TemporaryFile())]
            )
            self.from_first(lambda: files.append(stack.enter_context(store.opened(iteration))))
            while piece := self.from_first(lambda: files[0].read(_PIECE_BYTES)):
                with self.together(OSError):
                    if rank() > 0:
                        files[0].write(piece)
            yield files[0]

    @cached_property
    def _group(self) -> Any:
        if world_size() == 1 or dist.get_backend() == "gloo":
            return None
        # Rank 0 writes while the others wait, for which NCCL's default is rather short.
        timeout = world_timeout()
        return dist.new_group(backend="gloo", timeout=None if timeout == _NCCL_DEFAULT else timeout)


def os_error_in(error: Exception) -> Exception:
    """`torch.save` reports a full disk as a `RuntimeError` about a position in the file."""
    earlier = error.__context__
    is_torchs = type(error) is RuntimeError and not error.__suppress_context__
    return earlier if is_torchs and isinstance(earlier, OSError) else error
