"""Telling whether state has changed, and whether it has come back as it was saved."""

import zlib
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.torch_compat import tensor_version
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.nested import has_only_builtins, leaves
from ignite_tb_ext._torch.pieces import pieces
from ignite_tb_ext.functional.values import stored_part

_SAMPLED = 8192  # values of each tensor


def fingerprint(state: Any) -> int:
    """A fingerprint of the numbers in any nesting.

    A large tensor gives its sum and some values, not all.
    """
    found: list[Any] = []
    for _, leaf in leaves(state, _is_all_numbers):
        if isinstance(leaf, int | float | str | list | tuple):
            found.append(leaf)
        elif isinstance(leaf, Tensor) and not (is_lazy(leaf) or leaf.is_meta or leaf.is_quantized):
            values = stored_part(local_part(leaf))[0].reshape(-1)
            found.append(checksum(values[:: len(values) // _SAMPLED + 1]))
            found += [values.sum().item()] if len(values) >= _SAMPLED else []
    return zlib.crc32(repr(found).encode(errors="replace"))


class WeightMarks:
    """Tells later whether a script has loaded or initialised these weights. It reads none now."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._versions = [(id(weight), tensor_version(weight)) for weight in weights]
        self._corners: list[Tensor] = []  # a change through `.data` leaves the version alone
        with suppress(RuntimeError):  # the device may have failed
            rows: dict[torch.device, list[Tensor]] = {}  # one kernel for each device
            for part in (local_part(weight.detach()) for weight in weights):
                if part.ndim and part.numel():
                    rows.setdefault(part.device, []).append(part[(0,) * (part.ndim - 1)][:4])
            self._corners = list(map(torch.cat, rows.values()))

    def fit(self, weights: list[Tensor]) -> bool:
        """Rounding, as to bf16 for master weights, is no change."""
        now = WeightMarks(weights)
        with suppress(RuntimeError):  # not every type and device can compare
            for old, new in zip(self._corners, now._corners, strict=False):
                if not new.allclose(old.to(new), rtol=2**-7, atol=1e-7, equal_nan=True):
                    return False
        return self._versions == now._versions != []

    def distance(self, weights: list[Tensor]) -> float:
        """The median change of the marked values: 0, unless most of the weights have changed."""
        now = WeightMarks(weights)
        pairs = zip(self._corners, now._corners, strict=False)
        return max(((new - old).abs().float().median().item() for old, new in pairs), default=0.0)


def _is_all_numbers(value: Any) -> bool:
    return type(value) in (list, tuple) and {*map(type, value)} <= {int, float}


def checksum(tensor: Tensor) -> int:
    """A checksum of all the bytes that this rank has of a dense tensor."""
    running = 0
    for piece in pieces(local_part(tensor).detach()):
        running = zlib.crc32(_bytes_of(piece).numpy(), running)  # type: ignore[arg-type]
    return running


def first_difference(saved: Any, present: Any) -> str | None:
    """Where `present` lacks a tensor of `saved`, or has other bits in it."""
    found = _by_place(present)
    for keys, leaf in _by_place(saved).items():
        if isinstance(leaf, Tensor) and not _are_equal(leaf, found.get(keys)):
            return "/".join(map(str, keys))
    return None


def _by_place(state: Any) -> dict[tuple[Any, ...], Any]:
    """The leaves by their keys. A tensor is another one once loaded, so its place stands for it."""
    places: dict[tuple[Any, ...], dict[Tensor, int]] = defaultdict(dict)
    found = {}
    for keys, leaf in leaves(state, has_only_builtins):
        path: tuple[Any, ...] = ()
        for key in keys:
            is_tensor = isinstance(key, Tensor)
            path += (places[path].setdefault(key, len(places[path])) if is_tensor else key,)
        found[path] = leaf
    return found


def _are_equal(saved: Tensor, present: Any) -> bool:
    if not isinstance(present, Tensor) or (saved.shape, saved.dtype) != (
        present.shape,
        present.dtype,
    ):
        return False
    if saved.is_quantized or saved.is_meta or type(local_part(saved)) is not Tensor:
        return True  # there is no telling what the bytes of such a tensor are
    one, other = (stored_part(local_part(tensor))[0] for tensor in (saved, present))
    pairs = zip(pieces(one), pieces(other), strict=False)
    return one.shape == other.shape and all(_bytes_of(a).equal(_bytes_of(b)) for a, b in pairs)


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.cpu().resolve_conj().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
