"""The lengths of a run's epochs, without a list as long as the run."""

from collections.abc import Callable
from typing import NamedTuple


class Stretch(NamedTuple):
    """So many epochs in a row of one length, in one phase."""

    epochs: int
    length: int
    phase: int = 0


class EpochPlan(list[Stretch]):
    """A run's stretches, in order."""

    def add_batches(self, batches: int, length: int, phase: int = 0) -> "EpochPlan":
        """Add whole epochs of this `length`, and a short one for the batches that are left."""
        whole, rest = divmod(batches, length)
        self += [Stretch(*epochs, phase) for epochs in ((whole, length), (1, rest)) if all(epochs)]
        return self

    @property
    def epochs(self) -> int:
        return sum(stretch.epochs for stretch in self)

    @property
    def longest(self) -> int:
        return max((stretch.length for stretch in self), default=0)

    def at(self, epoch: int) -> Stretch:
        """The stretch of an epoch, counted from 0. After the last epoch, the last stretch."""
        for stretch in self:
            if (epoch := epoch - stretch.epochs) < 0:
                break
        return stretch

    def total(self, epochs: int, of: Callable[[int], int]) -> int:
        """The sum of `of(length)` over the first so many epochs."""
        found = 0
        for stretch in self:
            found += min(max(epochs, 0), stretch.epochs) * of(stretch.length)
            epochs -= stretch.epochs
        return found
