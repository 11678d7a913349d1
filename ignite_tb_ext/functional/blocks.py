"""Counting the values of many tensors where they are: on an accelerator, or in shards.

The tensors are copied into one matrix after another, a row for each small tensor and several
matrices for a large one. So scratch memory is bounded, and the number of kernels grows with the
bytes, not with the number of tensors. Every result is a sum, to which each rank adds its shard's.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext._distributed.shards import shard_of
from ignite_tb_ext._torch.devices import any_order, upload, widest_float
from ignite_tb_ext._torch.dtensors import device_in_use
from ignite_tb_ext._torch.pieces import PIECE, in_memory_order, pieces
from ignite_tb_ext.functional.values import stored_part, working_dtype

_MOST_TENSORS = 1024  # in one `Blocks`: the tables of counts have a row for each
_MOST_LANES = 128
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Part(NamedTuple):
    """What this rank has of one tensor.

    Attributes:
        stored: Its values here.
        zeros: How many zeros a sparse tensor leaves unstored.
        size: How many values the whole tensor has.
    """

    name: str
    stored: Tensor
    zeros: int
    size: int


def in_blocks(tensors: Mapping[str, Tensor]) -> Iterator["Blocks"]:
    """The tensors, by device, type and sharding. All ranks get them in the same order."""
    alike: dict[tuple[Any, ...], list[Part]] = {}
    for name, tensor in tensors.items():
        local, group = shard_of(tensor)
        stored, zeros = stored_part(local)
        part = Part(name, stored, zeros, tensor.numel() * (2 if tensor.is_complex() else 1))
        alike.setdefault((group, device_in_use(tensor), stored.device, stored.dtype), []).append(
            part
        )
    for (group, device, *_), parts in alike.items():
        parts.sort(key=lambda part: -part.size)
        for start in range(0, len(parts), _MOST_TENSORS):
            yield Blocks(parts[start : start + _MOST_TENSORS], group, device)


class Blocks:
    """Tensors of one device and type, largest first. Every rank of `group` makes the same calls.

    Attributes:
        device: Where they are counted.
        dtype: float32 or float64: the type that the values are compared in.
    """

    def __init__(self, parts: Sequence[Part], group: Group, device: torch.device) -> None:
        self.parts, self.group = parts, group
        self.device, self.dtype = device, working_dtype(parts[0].stored)
        self._plan = _plan([part.stored for part in parts], PIECE * 4 // self.dtype.itemsize)
        self._zeros = None
        if any(part.zeros for part in parts):
            self._zeros = self.column([part.zeros for part in parts])
        stored = parts[0].stored.dtype
        self._stored_as = stored if stored in _FLOATS else self.dtype
        # Rows are filled up with NaN, which no count and no sum takes in.
        nan = torch.full((1,), math.nan, dtype=self._stored_as, device=parts[0].stored.device)
        self._padding = cache(nan.expand)

    def column(self, numbers: Sequence[int]) -> Tensor:
        """One whole number for each tensor, on the device."""
        return upload(torch.tensor(numbers)[:, None], self.device)

    def count_at_most(self, cuts: Tensor) -> Tensor:
        """How many values are at most each cut. `cuts` has an ascending row for each tensor."""
        bins = cuts.shape[1] + 1
        counts = torch.zeros(len(cuts), bins, dtype=torch.int64, device=self.device)
        tables = max(len(members) * _lanes(width) for _, width, members in self._plan)
        starts = torch.arange(0, tables * bins, bins, dtype=torch.int32, device=self.device)
        one = starts.new_ones(1)

        def count(rows: slice, block: Tensor) -> None:
            height, lanes = len(block), _lanes(block.shape[1])
            found = torch.searchsorted(cuts[rows], block, out_int32=True)
            found.view(height, -1, lanes).add_(starts[: height * lanes].view(height, 1, lanes))
            table = one.new_zeros(height * lanes * bins)
            table.index_add_(0, found.view(-1), one.expand(found.numel()))
            counts[rows].add_(table.view(height, lanes, bins).sum(1))

        with any_order():
            self._each(count)
        at_most = counts[:, :-1].cumsum(1)
        return self._total(at_most if self._zeros is None else at_most + self._zeros * (cuts >= 0))

    def sums(self, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each tensor's zeros; and the sum and that of the squares of `finite / scale`."""
        wide = widest_float(self.device)
        zeros = torch.zeros(len(self.parts), 1, dtype=torch.int64, device=self.device)
        sums = torch.zeros(len(self.parts), 2, dtype=wide, device=self.device)

        def add(rows: slice, block: Tensor) -> None:
            finite = block.to(wide, copy=True).nan_to_num_(0, 0, 0)
            if scale is not None:
                finite.div_(scale[rows])
            sums[rows].add_(torch.stack([finite.sum(1), finite.square_().sum(1)], 1))
            zeros[rows].add_(block.eq_(0).sum(1, keepdim=True).long())  # exact up to 2**24

        self._each(add)
        return self._total(zeros if self._zeros is None else zeros + self._zeros), self._total(sums)

    def _each(self, use: Callable[[slice, Tensor], None]) -> None:
        """No generator, whose caller would hold one block while the next is made."""
        for first, width, members in self._plan:
            use(slice(first, first + len(members)), self._block(width, members))

    def _block(self, width: int, members: list[Tensor]) -> Tensor:
        row: list[Tensor] = []
        for member in members:
            row.append(member.flatten().to(self._stored_as))
            row += [self._padding(width - member.numel())] if member.numel() < width else []
        return upload(torch.cat(row), self.device).to(self.dtype).view(len(members), width)

    def _total(self, own: Tensor) -> Tensor:
        return self.group.sum(own).to(self.device)


def _lanes(width: int) -> int:
    """Neighbours count into different tables: on a GPU, one table is 6 to 27 times slower."""
    return min(1 << max(width.bit_length() - 14, 0), _MOST_LANES)


def _plan(tensors: list[Tensor], limit: int) -> list[tuple[int, int, list[Tensor]]]:
    """The blocks, each as the index of its first tensor, its width, and what each row holds."""
    plan: list[tuple[int, int, list[Tensor]]] = []
    for index, tensor in enumerate(map(in_memory_order, tensors)):
        for piece in pieces(tensor.flatten() if tensor.is_contiguous() else tensor, limit):
            first, width, members = plan[-1] if plan else (-1, 0, [])
            area = (len(members) + 1) * width
            is_dense = area <= limit // 8 or (area <= limit and 4 * piece.numel() >= width)
            if index == first + len(members) and piece.numel() <= width and is_dense:
                members.append(piece)
            else:
                width = math.ceil(max(piece.numel(), 1) / _MOST_LANES) * _MOST_LANES
                plan.append((index, width, [piece]))
    return plan
