"""Timing rivals in turn, so that a noisy moment hits them all."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Times(NamedTuple):
    """In seconds. `held` is until training could go on; `wall` and `cpu` until all is written."""

    held: float
    wall: float
    cpu: float


# Does the work once. If some of it is in the background, returns when training could have gone on.
Rival = Callable[[], float | None]


def wait_for_device() -> float:
    """Returns the time at which the GPU, if one is in use, has done all that was queued."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def in_turn(rivals: dict[str, Rival], rounds: int) -> dict[str, list[Times]]:
    """Each rival's times in each round, after one round of warming up."""
    results: dict[str, list[Times]] = {name: [] for name in rivals}
    for number in range(rounds + 1):
        for name in list(rivals)[:: 1 if number % 2 else -1]:
            gc.collect()
            began, cpu = wait_for_device(), time.process_time()
            free_at = rivals[name]()
            wall, cpu = wait_for_device() - began, time.process_time() - cpu
            if number:
                results[name].append(Times(free_at - began if free_at else wall, wall, cpu))
    return results


def median(times: list[Times], kind: str) -> float:
    return statistics.median(getattr(each, kind) for each in times)


def ratio(above: list[Times], below: list[Times], kind: str) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    ratios = [getattr(a, kind) / getattr(b, kind) for a, b in zip(above, below, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.3g}× ({low:.3g}–{high:.3g})"


def show(results: dict[str, list[Times]]) -> None:
    for name, times in results.items():
        held, wall, cpu = (1000 * median(times, kind) for kind in Times._fields)
        print(f"  {name:38} held {held:8.1f} ms   wall {wall:8.1f} ms   CPU {cpu:8.1f} ms")
