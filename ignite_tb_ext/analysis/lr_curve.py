"""What a learning rate sweep found."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from ignite_tb_ext._checks import import_extra
from ignite_tb_ext._distributed.groups import rank

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class LRCurve:
    """The result of `lr_find`, with one entry for each update in every list.

    Attributes:
        group_lrs: The rates of all parameter groups.
        losses: The smoothed loss. One that is not finite stands as it is.
        raw_losses: The loss of the update's batches, without penalties.
    """

    group_lrs: list[list[float]]
    losses: list[float]
    raw_losses: list[float]

    @property
    def lrs(self) -> list[float]:
        """The rates; of several groups, the last one's."""
        return [rates[-1] for rates in self.group_lrs]

    @property
    def suggestion(self) -> float:
        """A rate to train at. Warns if the loss never fell by more than its noise.

        It is the rate at which the loss has made nine tenths of its fall, but at most a tenth of
        the rate at which it is halfway up again.
        """
        return self._suggested_rates()[-1]

    @property
    def group_suggestions(self) -> list[float]:
        """Each group's rate at the update that gave `suggestion`."""
        return self._suggested_rates()

    def plot(self) -> Figure:
        """The loss against the rate, with the suggestion marked. Needs matplotlib."""
        import_extra("matplotlib", "LRCurve.plot")
        from ignite_tb_ext.analysis import plots

        index, _ = self._choose()
        return plots.lr_curve(self.lrs, self.losses, self.raw_losses, index)

    def __repr__(self) -> str:
        index, _ = self._choose()
        suggestion = "none" if index is None else f"{self.lrs[index]:.3g}"
        return f"LRCurve({len(self.losses)} updates, suggestion {suggestion})"

    def _suggested_rates(self) -> list[float]:
        index, fell = self._choose()
        if index is None:
            raise ValueError(
                "The loss was not finite at the first update, so no rate can be suggested. Look "
                "for NaN in the data, the weights or the loss."
            )
        if not fell and rank() == 0:
            warnings.warn(
                "The loss did not clearly fall at any rate, so the suggestion is a guess. Look at "
                "plot(), and sweep with more steps, larger batches or another range.",
                stacklevel=3,
            )
        return list(self.group_lrs[index])

    def _choose(self) -> tuple[int | None, bool]:
        """The update to suggest, and whether the loss fell by more than its noise."""
        raw = np.array(list(takewhile(math.isfinite, self.raw_losses)))
        if len(raw) < 2:
            return (0 if len(raw) else None), False
        # The smoothed loss lags by decades of the rate. A centred median does not, and is not
        # dragged up by the blow-up at its side.
        reach = max(1, round(len(raw) / 20))
        curve = np.array(
            [np.median(raw[max(i - reach, 0) : i + reach + 1]) for i in range(len(raw))]
        )
        lowest = int(curve.argmin())
        start = np.median(raw[: max(lowest // 2, 1)])
        fall = start - curve[lowest]
        # The valley is the stretch around the lowest point that is over halfway down.
        outside = np.flatnonzero(curve > start - fall / 2)
        first = int(outside[outside < lowest].max(initial=-1)) + 1
        last = max(int(outside[outside > lowest].min(initial=len(raw))) - 1, lowest)
        nearly_down = first + int(np.argmax(curve[first:] <= start - 0.9 * fall))
        safe = int(np.searchsorted(self.lrs, self.lrs[last] / 10 * (1 + 1e-9), "right")) - 1
        noise = np.median(np.abs(np.diff(raw[: max(lowest // 2, 2)])))
        return max(min(nearly_down, safe), 0), bool(fall > 2 * noise)
