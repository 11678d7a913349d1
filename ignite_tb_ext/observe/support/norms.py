"""The sizes of many tensors in one read, and of the updates to them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ignite_tb_ext._torch.distributed import is_sharded, local_part, sum_over_ranks
from ignite_tb_ext.functional.values import stored_part


def norms(tensors: Iterable[Tensor], sharded: Iterable[bool] | None = None) -> list[float]:
    """Each tensor's L2 norm. If any is sharded, or a shard of one, every rank must call this."""
    found, are_sharded = [], []
    for tensor in tensors:
        values = stored_part(local_part(tensor))[0]
        wide = torch.promote_types(values.dtype, torch.float32)
        found.append(torch.linalg.vector_norm(values, dtype=wide))
        are_sharded.append(is_sharded(tensor))
    if not found:
        return []
    local = torch.stack([norm.to(found[0].device) for norm in found])
    are_sharded = are_sharded if sharded is None else list(sharded)
    if any(are_sharded):
        mask = torch.tensor(are_sharded, device=local.device)
        local = torch.where(mask, sum_over_ranks(local.square()).sqrt(), local)
    return local.tolist()


class WeightsBefore:
    """A copy of the weights from before an update, to measure that update by.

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
        total = sum(local_part(parameter).nbytes for parameter in self._parameters.values())
        # Odd, so that it does not fall in step with a width that is a power of two.
        self._stride = int(total / max_bytes) * 2 + 1 if total > max_bytes else 1
        self._copies = {name: self._part(name).clone() for name in self._parameters}

    def ratios(self) -> dict[str, float]:
        """By name, ‖change‖ / ‖weights before‖. A tensor that was all zeros has none."""
        copies = self._copies
        sharded = [is_sharded(parameter) for parameter in self._parameters.values()]
        sizes = norms(copies.values(), sharded)
        changes = norms((copy.sub_(self._part(name)) for name, copy in copies.items()), sharded)
        rows = zip(copies, changes, sizes, strict=True)
        return {name: change / size for name, change, size in rows if size != 0}

    def _part(self, name: str) -> Tensor:
        values = local_part(self._parameters[name].detach())
        if self._stride == 1 or values.numel() < 1024:
            return values
        return values.reshape(-1)[:: self._stride]
