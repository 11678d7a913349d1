"""Each rank examines what it has seen, and all of them hear of it."""

from typing import Any, TypeVar

import torch.distributed as dist

from ignite_tb_ext._distributed import world_size

Value = TypeVar("Value")


def gathered(value: Value) -> list[Value]:
    """Every rank's `value`, in the order of the ranks. Every rank must call this."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values
