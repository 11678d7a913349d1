"""What an accelerator can do, and how to exchange values with it without waiting."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._torch.nested import map_tensors

Weight = float | Tensor  # what a loss is a mean over; a tensor if reading it would stall a GPU


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, such as Apple's MPS."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def at_least_fp32(tensor: Tensor) -> Tensor:
    """A tensor in half precision as one in single precision. Any other is returned as it is."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16, torch.complex32)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if is_half else tensor


@cache
def has_events(device: torch.device) -> bool:
    """Whether the device can mark a place in its queue, for any thread to wait for."""
    # MPS has events, but aborts the process if a second thread uses it.
    return device.type not in ("cpu", "mps") and hasattr(getattr(torch, device.type, None), "Event")


def record_event(device: torch.device, *, timed: bool = False) -> Any:
    """An event behind all that this thread has queued on a device that `has_events`."""
    module = getattr(torch, device.type)
    event = module.Event(enable_timing=timed)
    event.record(module.current_stream(device))
    return event


def peak_memory(device: torch.device) -> int | None:
    """The most bytes that tensors have taken on an accelerator, if it keeps count."""
    read = getattr(getattr(torch, device.type, None), "max_memory_allocated", None)
    return None if read is None else int(read(device))


def spare_memory(device: torch.device) -> float:
    """The bytes that an accelerator has had left at its fullest. Infinite if it does not say."""
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "mem_get_info") or (peak := peak_memory(device)) is None:
        return math.inf
    return float(module.mem_get_info(device)[0] + module.memory_reserved(device) - peak)


def is_out_of_memory(error: BaseException) -> bool:
    """cuDNN, cuBLAS, MPS and the CPU's allocator raise a plain `RuntimeError`."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(sign in str(error) for sign in signs)


def release_cached_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def copies_of(tensors: Mapping[str, Tensor], *, on_cpu: bool = False) -> dict[str, Tensor]:
    """Copies of the tensors on their devices; or all on the CPU, if a device lacks the room."""
    try:
        if not on_cpu:
            return {name: tensor.detach().clone() for name, tensor in tensors.items()}
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. From the CPU, it does not wait for the device's queue."""
    return tensor.to(device, non_blocking=tensor.is_cpu and has_events(device))


def download(value: Any) -> Callable[[], Any]:
    """Start copying the tensors in `value` to the CPU. Returns the function that gives the copies.

    That function may be called on any thread: it waits for the copies, and uses no device.
    """
    queued: set[torch.device] = set()

    def copy(tensor: Tensor) -> Tensor:
        if has_events(tensor.device):
            queued.add(tensor.device)
        return tensor.detach().to("cpu", non_blocking=tensor.device in queued, copy=True)

    copies = map_tensors(value, copy)
    events = [record_event(device) for device in queued]

    def finish() -> Any:
        for event in events:
            event.synchronize()
        return copies

    return finish


def read_scalars(scalars: Sequence[Tensor]) -> list[Any]:
    """The scalars' values.

    An accelerator is waited for once; on the CPU, stacking would take longer.
    """
    if not scalars or scalars[0].is_cpu:
        return [scalar.tolist() for scalar in scalars]
    device = scalars[0].device
    return torch.stack([x if x.device == device else x.to(device) for x in scalars]).tolist()


@contextmanager
def any_order() -> Iterator[None]:
    """Allow any order of adding whole numbers, whose sum has no order.

    Deterministic kernels would sort them.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    if was_on:
        torch.set_deterministic_debug_mode(0)
    try:
        yield
    finally:
        if was_on:
            torch.set_deterministic_debug_mode(1 if only_warns else 2)


def as_precise(weight: Weight) -> Weight:
    """`weight` in the widest floating type that its device has."""
    if not isinstance(weight, Tensor):
        return weight
    return weight.to(widest_float(weight.device))
