"""Collectives of Python values among all ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ignite_tb_ext._compat.torch_compat import world_timeout
from ignite_tb_ext._distributed.groups import rank, world_size
from ignite_tb_ext._torch.nested import map_tensors

_NCCL_DEFAULT = timedelta(minutes=10)


class HostGroup:
    """All ranks, talking over gloo, so that no GPU is made to wait. All make the same calls."""

    def any(self, flag: bool) -> bool:
        return bool(self.highest(flag))

    def highest(self, vote: int) -> int:
        if world_size() == 1:
            return vote
        votes = torch.tensor(int(vote))
        dist.all_reduce(votes, dist.ReduceOp.MAX, self.process_group)
        return int(votes)

    def gathered(self, value: Any) -> list[Any]:
        values = [value] * world_size()
        if world_size() > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def gathered_on_first(self, value: Any) -> list[Any]:
        """Every rank's `value`, in a list that only rank 0 may use."""
        values = [value] * world_size()
        if world_size() > 1:
            on_cpu = map_tensors(value, Tensor.cpu)
            dist.gather_object(on_cpu, values if rank() == 0 else None, group=self.process_group)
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
        dist.broadcast_object_list(outcome, group=self.process_group)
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

    @cached_property
    def process_group(self) -> Any:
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
