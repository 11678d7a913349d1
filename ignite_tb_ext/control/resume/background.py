"""A copy of the state, and the thread that writes it while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._torch.devices import download
from ignite_tb_ext._torch.kernels_compat import copy_all
from ignite_tb_ext._torch.nested import map_leaves, map_tensors, tensors_in
from ignite_tb_ext.functional.values import Array, aligned_bytes


class Background:
    """Does jobs in order, on one thread. A job must catch its own exceptions."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._latest: Future[None] | None = None
        self._memory: Array | None = None  # kept, since fresh memory pays for its page faults

    def submit(self, job: Callable[[], None]) -> None:
        self._thread = self._thread or ThreadPoolExecutor(1, "ignite_tb_ext.AutoResume")
        self._latest = self._thread.submit(job)

    def wait(self) -> None:
        if self._latest is not None:
            self._latest.result()

    def close(self) -> None:
        """Finish the jobs, and give up the thread and the memory."""
        if self._thread is not None:
            self._thread.shutdown()
        self._thread = self._latest = self._memory = None

    def copy(self, state: Any) -> Callable[[], Any]:
        """Take the state as it is now. Returns the function that gives it, on the CPU.

        The copy overwrites the last one, so the jobs so far are waited for.
        """
        self.wait()
        tensors = _distinct(state)
        plain = {key: tensor for key, tensor in tensors.items() if _is_plain(tensor)}
        copies = dict(zip(plain, self._room_for(list(plain.values())), strict=True))
        copy_all(list(copies.values()), list(plain.values()))
        others = download({key: tensor for key, tensor in tensors.items() if key not in plain})
        keys = iter([_key(tensor) for tensor in tensors_in(state)])
        outline = map_tensors(state, lambda _: _Place(next(keys)))

        def filled() -> Any:
            found = copies | others()
            return map_leaves(outline, lambda x, _: found[x.key] if type(x) is _Place else x)

        return filled

    def _room_for(self, tensors: list[Tensor]) -> list[Tensor]:
        sizes = [-(-tensor.nbytes // 64) * 64 for tensor in tensors]
        if self._memory is None or len(self._memory) < sum(sizes):
            self._memory = None  # so that the old and the new are never both there
            self._memory = aligned_bytes(sum(sizes))
        rooms, at = [], 0
        for tensor, size in zip(tensors, sizes, strict=True):
            # Each has a storage of its own, since `torch.save` writes whole storages.
            flat = torch.from_numpy(self._memory[at : at + tensor.nbytes]).view(tensor.dtype)
            layout = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
            rooms.append(flat.as_strided(tensor.shape, layout.stride()))
            at += size
        return rooms


class _Place:
    """Stands for a tensor, without keeping it alive."""

    def __init__(self, key: Any) -> None:
        self.key = key


def size_of(state: Any) -> int:
    """The bytes that a copy takes."""
    return sum(tensor.numel() * tensor.element_size() for tensor in _distinct(state).values())


def _distinct(state: Any) -> dict[Any, Tensor]:
    return {_key(tensor): tensor.detach() for tensor in tensors_in(state)}


def _key(tensor: Tensor) -> Any:
    """Tied weights are one tensor under several names."""
    if not _is_dense(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_dense(tensor: Tensor) -> bool:
    is_usual = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_usual and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj())


def _is_plain(tensor: Tensor) -> bool:
    return _is_dense(tensor) and tensor.is_cpu and tensor.numel() > 0
