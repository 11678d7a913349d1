"""The sizes of many tensors in one read, and of the updates to them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ignite_tb_ext._compat.kernels_compat import norms_of_all, subtract_all
from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext._distributed.shards import shard_of
from ignite_tb_ext._torch.devices import copies_of, read_scalars, spare_memory
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.pieces import in_memory_order
from ignite_tb_ext.functional.values import stored_part


def norms(tensors: Iterable[Tensor], groups: list[Group] | None = None) -> list[float]:
    """Each tensor's L2 norm. If any is sharded, or a shard over `groups`, all ranks must call."""
    alike: dict[tuple[Group, torch.device, torch.dtype], dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        local, group = shard_of(tensor)
        values = stored_part(local)[0]
        kind = group if groups is None else groups[index], values.device, values.dtype
        alike.setdefault(kind, {})[index] = values
    found: dict[int, float] = {}
    for (group, _, _), members in alike.items():
        own = norms_of_all(list(members.values()))
        if group.axes:
            sizes = group.sum(torch.stack(own).square()).sqrt().tolist()
        else:
            sizes = read_scalars(own)
        found.update(zip(members, sizes, strict=True))
    return [found[index] for index in range(len(found))]


class WeightsBefore:
    """A copy of the weights from before an update, to measure that update by.

    It is on their device if training has left that much to spare there, and else on the CPU.

    Args:
        parameters: The tensors, by name.
        max_bytes: If they take more than this, evenly spaced values stand for each large tensor.
    """

    def __init__(self, parameters: Mapping[str, Tensor], max_bytes: float = math.inf) -> None:
        self._parameters = {
            name: parameter
            for name, parameter in parameters.items()
            if not torch.nn.parameter.is_lazy(parameter) and parameter.numel()
        }
        self._groups = [shard_of(parameter)[1] for parameter in self._parameters.values()]
        # By the mean shard, so that all ranks take the same share of their values.
        shares = zip(self._parameters.values(), self._groups, strict=True)
        total = sum(p.numel() * p.element_size() / group.size for p, group in shares)
        # Odd, so that it does not fall in step with a width that is a power of two.
        self._stride = int(total / max_bytes) * 2 + 1 if total > max_bytes else 1
        parts = self._parts()
        needed: Counter[torch.device] = Counter()
        for part in parts.values():
            needed[part.device] += part.nbytes
        # The optimizer's step is yet to come, and must find the memory that it has always had.
        is_tight = any(size > spare_memory(device) for device, size in needed.items())
        self._copies = list(copies_of(parts, on_cpu=is_tight).values())

    def ratios(self) -> dict[str, float]:
        """Each tensor's ‖change‖ / ‖weights before‖. A tensor that was all zeros has none."""
        sizes = norms(self._copies, self._groups)
        pairs = list(zip(self._copies, self._parts().values(), strict=True))
        if all(copy.device == part.device for copy, part in pairs):
            subtract_all(self._copies, [part for _, part in pairs])
        else:
            for copy, part in pairs:
                copy.sub_(part.cpu())
        rows = zip(self._parameters, norms(self._copies, self._groups), sizes, strict=True)
        return {name: change / size for name, change, size in rows if size != 0}

    def unchanged_share(self) -> float:
        """The share of half-precision values with a gradient that stayed. Call `ratios` first."""
        counts = []
        for change, parameter in zip(self._copies, self._parameters.values(), strict=True):
            gradient = parameter.grad if parameter.itemsize == 2 and parameter.ndim > 1 else None
            if gradient is not None and not gradient.is_sparse:
                is_due = (self._sampled(local_part(gradient)) != 0).to(change.device)
                counts.append(torch.stack([(is_due & (change == 0)).sum(), is_due.sum()]).cpu())
        unchanged, due = torch.stack(counts).sum(0).tolist() if counts else (0, 0)
        return float(unchanged / due) if due else 0.0

    def _parts(self) -> dict[str, Tensor]:
        return {n: self._sampled(local_part(p).detach()) for n, p in self._parameters.items()}

    def _sampled(self, values: Tensor) -> Tensor:
        if self._stride == 1 or values.numel() < 1024:
            return values
        stride = min(self._stride, values.numel() // 1024 | 1)  # at least some 500 values
        return in_memory_order(values).reshape(-1)[::stride]
