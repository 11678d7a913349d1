"""Quantities of each layer over a whole run, in bounded memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ignite_tb_ext.functional.heat_map import ABSENT, NOT_FINITE
from ignite_tb_ext.functional.values import Array

MOST_COLUMNS = 128


@dataclass
class LayerHistory:
    """A history of at most `MOST_COLUMNS` columns. When there would be more, each two become one.

    Attributes:
        layers: The names of the rows.
        ends: The iteration of each column's last observation.
        columns: Each of shape `(3, quantities, layers)`: the sum of the positive values'
            logarithms, their count, and the count of zeros. A value that is not finite makes the
            sum NaN, so no merging hides it.
        stride: How many observations a full column holds.
        count: How many there have been.
    """

    layers: list[str] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    columns: list[Array] = field(default_factory=list)
    stride: int = 1
    count: int = 0

    @property
    def is_column_full(self) -> bool:
        return self.count % self.stride == 0

    def add(
        self, iteration: int, layers: Sequence[str], quantities: Sequence[Mapping[str, float]]
    ) -> None:
        """Add one observation: for each quantity, the values of those layers that have one."""
        self._include(layers)
        values = np.array([[own.get(name, -1.0) for name in self.layers] for own in quantities])
        is_positive = values > 0
        logs = np.where(np.isfinite(values), np.log10(np.where(is_positive, values, 1)), math.nan)
        column = np.stack([logs, is_positive, values == 0]).astype(np.float32)
        if self.is_column_full and len(self.columns) == MOST_COLUMNS:
            self.columns = [
                a + b for a, b in zip(self.columns[::2], self.columns[1::2], strict=True)
            ]
            self.ends, self.stride = self.ends[1::2], 2 * self.stride
        if self.is_column_full:
            self.columns.append(column)
            self.ends.append(iteration)
        else:
            self.columns[-1], self.ends[-1] = self.columns[-1] + column, iteration
        self.count += 1

    def logs(self) -> Array:
        """The cells for `heat_map`, of shape `(quantities, layers, columns)`: geometric means."""
        sums, positives, zeros = np.stack(self.columns, axis=-1)
        cases = [np.isnan(sums), positives > 0, zeros > 0]
        return np.select(cases, [NOT_FINITE, sums / np.maximum(positives, 1), -math.inf], ABSENT)

    def _include(self, layers: Sequence[str]) -> None:
        """A model may gain layers during a run. They take their place in its order."""
        if set(layers) <= set(self.layers):
            return
        earlier = {name: row for row, name in enumerate(self.layers)}
        self.layers = list(dict.fromkeys([*layers, *self.layers]))
        rows = [earlier.get(name, -1) for name in self.layers]  # the last one is added, and empty
        self.columns = [np.pad(c, ((0, 0), (0, 0), (0, 1)))[..., rows] for c in self.columns]
