"""Telling the samples that a script keeps from its state, so that no checkpoint holds them."""

from collections.abc import Collection
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.nested import leaves, tensors_in

_FEWEST = 4  # fewer values may be equal by chance


class SampleTest:
    """Compares values with the latest batch.

    Args:
        batch: The latest.
        weights: The shapes of the models' weight matrices. A copy of those is no sample.
    """

    def __init__(self, batch: Any, weights: Collection[tuple[int, ...]]) -> None:
        dense = (x for x in tensors_in(batch) if x.layout == torch.strided and not x.is_nested)
        self._batch = [x.detach() for x in dense if x.ndim and x.numel() and not is_sharded(x)]
        self._weights = weights

    def verdict(self, state: Any) -> Literal["values", "shape", None]:
        """What an encoded value has in common with the samples."""
        parts = [leaf for _, leaf in leaves(state)]
        tensors = [part for part in parts if isinstance(part, Tensor) and part.ndim]
        numbers = np.array([part for part in parts if type(part) in (int, float)], dtype=float)
        for x in self._batch:
            if any(self._shares_a_row(tensor, x) for tensor in tensors[-8:]) or _ends_in(
                numbers, x
            ):
                return "values"
        shapes = {x.shape for x in self._batch}
        is_mixed = len({tensor.shape for tensor in tensors} - shapes) > 1
        if is_mixed and any(tensor.shape in self._weights for tensor in tensors):
            return None
        rows = {x.shape[1:] for x in self._batch if x.ndim > 1}
        is_alike = (t.shape in shapes | rows or t.shape[1:] in rows for t in tensors)
        return "shape" if any(is_alike) else None

    def _shares_a_row(self, tensor: Tensor, x: Tensor) -> bool:
        width = x[0].numel() if x.ndim > 1 else len(x)
        if width < 2 or tensor.numel() % width or tensor.numel() > x.numel() or is_sharded(tensor):
            return False
        row = tensor.to_dense().reshape(-1, width)[0].to(x)
        return bool(row.any() and (x.reshape(-1, width) == row).all(1).any())


def _ends_in(numbers: Any, x: Tensor) -> bool:
    """Whether a list has just been given the batch, or one of its rows, as `tolist` gives them."""
    if not len(numbers) or x.is_complex():
        return False
    for width in {x.numel(), x[0].numel()}:
        if _FEWEST <= width <= len(numbers):
            rows = x.cpu().double().reshape(-1, width).numpy()
            if (rows == numbers[-width:]).all(1).any():
                return True
    return False
