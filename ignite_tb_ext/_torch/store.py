"""Hearing from other ranks through the process group's store.

A collective hangs or aborts if one rank stays away. The store can be asked with a timeout, and
without waiting for a GPU.
"""

import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_PREFIX = "ignite_tb_ext"


def store() -> Any:
    return dist.PrefixStore(_PREFIX, _of_world())  # type: ignore[attr-defined]


def patience() -> float:
    """Seconds that a rank may wait, and still explain itself before the others time out."""
    return float(_of_world().timeout.total_seconds()) / 2


def read(key: str) -> str | None:
    """The key's value, or None at once if it has none."""
    return str(store().get(key).decode()) if store().check([key]) else None


def wait_until(is_over: Callable[[float], bool]) -> None:
    """Poll `is_over(seconds waited)`, ever less often. One server answers all the ranks."""
    began, shortest = time.monotonic(), 5e-5 * dist.get_world_size()
    while not is_over(waited := time.monotonic() - began):
        time.sleep(shortest + min(waited / 4, 0.1))


def meet(place: str, purpose: str, size: int, gives_up: Callable[[float], bool]) -> bool:
    """Whether `size` ranks came for this purpose before one gave up. All get the same answer."""
    shared = store()
    number = shared.add(place, 0)
    verdict, arrivals = f"{place}/{number}", f"{place}/{number}/{purpose}"
    if shared.add(arrivals, 1) == size:
        shared.compare_set(verdict, "", "met")
        shared.delete_key(arrivals)
        shared.delete_key(f"{place}/{number - 1}")  # everybody has left that meeting
    else:
        wait_until(lambda waited: shared.check([verdict]) or gives_up(waited))
    has_met: bool = shared.compare_set(verdict, "", "missed") == b"met"  # the first word stands
    shared.compare_set(place, str(number), str(number + 1))
    return has_met


def _of_world() -> Any:
    return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
