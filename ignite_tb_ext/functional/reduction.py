"""One result for each tensor, computed in the way that suits where its values are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext.functional.blocks import Blocks, in_blocks
from ignite_tb_ext.functional.values import Values

Result = TypeVar("Result")


def is_on_host(tensor: Tensor) -> bool:
    """Whether all its values are in this process's memory, where numpy is fastest."""
    return tensor.is_cpu and not is_sharded(tensor)


@dataclass(frozen=True)
class Reduction(Generic[Result]):
    """Two ways to one result.

    Attributes:
        of_values: From a copy on the host, which it may reorder.
        of_blocks: Queues the work on a device. Returns the function that waits for the results.
    """

    of_values: Callable[[Values], Result]
    of_blocks: Callable[[Blocks], Callable[[], list[Result]]]

    def __call__(self, tensors: list[Tensor]) -> list[Result]:
        named = {str(index): tensor for index, tensor in enumerate(tensors)}
        found = self.start({name: t for name, t in named.items() if not is_on_host(t)})()
        return [found[n] if n in found else self.of_values(Values.of(t)) for n, t in named.items()]

    def start(self, tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, Result]]:
        """Reduce them where they are. The function that is returned uses no device."""
        names = list(tensors)
        with torch.no_grad():
            started = [
                ([part.name for part in blocks.parts], self.of_blocks(blocks))
                for blocks in in_blocks(tensors)
            ]

        def read() -> dict[str, Result]:
            found = {n: r for own, finish in started for n, r in zip(own, finish(), strict=True)}
            return {name: found[name] for name in names}

        return read
