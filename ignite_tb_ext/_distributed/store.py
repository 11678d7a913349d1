"""Hearing from other ranks through the process group's store.

A collective hangs or aborts if one rank stays away. The store can be asked with a timeout, and
without waiting for a GPU.

torchrun's store outlives a restart of the workers, and the ranks need not agree on how many
restarts there have been. So a process counts only under keys of its own, and meetings are held in
the current generation, which every process advances when it first uses the store.
"""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ignite_tb_ext._compat.torch_compat import default_store

_PREFIX = "ignite_tb_ext"
_joined: tuple[Any, str] = None, ""  # a reference to the world, and this process's name in it


def store() -> Any:
    global _joined
    shared = dist.PrefixStore(_PREFIX, default_store())  # type: ignore[attr-defined]
    if _joined[0] is None or _joined[0]() is not dist.group.WORLD:
        _joined = weakref.ref(dist.group.WORLD), f"process {shared.add('generation', 1)}"
        shared.set(f"process/{dist.get_rank()}", _joined[1])
    return shared


def count(key: str) -> int:
    """How many times this process has counted `key`, this time included."""
    return int(store().add(f"{_joined[1]}/{key}", 1))


def key_of(rank: int, key: str) -> str:
    """A key of the process that is that rank now, and of none that it was before a restart."""
    return f"{read(f'process/{rank}')}/{key}"


def generation() -> int:
    """The store's generation, which stays the same once every rank has used the store."""
    return int(store().add("generation", 0))


def patience() -> float:
    """Seconds that a rank may wait, and still explain itself before the others time out."""
    return 0.9 * float(default_store().timeout.total_seconds())


def read(key: str) -> str | None:
    """The key's value, or None at once if it has none."""
    return str(store().get(key).decode()) if store().check([key]) else None


def wait_until(is_over: Callable[[float], bool]) -> None:
    """Poll `is_over(seconds waited)`, ever less often. One server answers all the ranks."""
    began, shortest = time.monotonic(), 5e-5 * dist.get_world_size()
    while not is_over(waited := time.monotonic() - began):
        time.sleep(shortest + min(waited / 4, 0.1))


def meet(place: str, purpose: str, size: int, gives_up: Callable[[float], bool]) -> bool:
    """Whether `size` ranks came for this purpose before one gave up. All get the same answer.

    Purposes that agree up to a slash are of one moment. None waits if all have come for those.
    """
    shared, current = store(), generation()
    room = f"{current}/{place}"
    number = shared.add(room, 0)
    verdict, arrivals = f"{room}/{number}", f"{room}/{number}/{purpose}"
    moment = f"{verdict}/moment {purpose.partition('/')[0]}"
    shared.add(arrivals, 1)
    if shared.add(moment, 1) == size:
        shared.compare_set(verdict, "", "met" if shared.add(arrivals, 0) == size else "missed")
        shared.delete_key(arrivals)
        shared.delete_key(moment)
        shared.delete_key(f"{room}/{number - 1}")  # everybody has left that meeting
    else:
        wait_until(
            lambda waited: shared.check([verdict]) or generation() > current or gives_up(waited)
        )
    proposal = "moved" if generation() > current else "missed"
    outcome: bytes = shared.compare_set(verdict, "", proposal)  # the first word stands
    shared.compare_set(room, str(number), str(number + 1))
    return meet(place, purpose, size, gives_up) if outcome == b"moved" else outcome == b"met"
