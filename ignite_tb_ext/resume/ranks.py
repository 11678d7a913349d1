"""One checkpoint from many processes, and back. Every rank makes the same calls."""

import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from torch import Tensor

from ignite_tb_ext._distributed.groups import is_initialized, rank, world_size
from ignite_tb_ext._distributed.host_group import HostGroup
from ignite_tb_ext._folders import LocalFolder
from ignite_tb_ext.resume import shards
from ignite_tb_ext.resume.store import DamagedError, Store, UnusableError

_LAG = 3.0  # seconds that a network file system may take to show a new file
_PIECE_BYTES = 64 << 20


class Ranks(HostGroup):
    """The processes that share a store.

    Attributes:
        blind: Those that do not see rank 0's folder.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.blind: list[int] = []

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
        if is_initialized():
            shared, own = (shards.taken_out(part, sharded) for part in (shared, own))
        if sharded:
            self.from_first(lambda: self.store.make_room(iteration))
            shards.transfer("save", sharded, self.store, iteration, self.process_group)
        owns = self.gathered_on_first(own)
        return {**shared, "ranks": owns} if rank() == 0 else None

    def read_newest(self, parameters: Sequence[Tensor]) -> dict[str, Any] | None:
        """The newest valid checkpoint, with this rank's part as `"own"`, if there are any."""
        iterations = self.from_first(self.store.iterations)
        for iteration in iterations:
            try:
                return self.read(iteration, parameters)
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

    def read(self, iteration: int, parameters: Sequence[Tensor]) -> dict[str, Any]:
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
            shards.transfer("load", sharded, store, iteration, self.process_group)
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
