"""The lengths of a run's epochs, without a list as long as the run."""

import math
from typing import NamedTuple


class Stretch(NamedTuple):
    """Consecutive epochs of one length, in one phase."""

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
    def total(self) -> int:
        return self.start_of(self.epochs)

    @property
    def longest(self) -> int:
        return max((stretch.length for stretch in self), default=0)

    def at(self, epoch: int) -> Stretch:
        """The stretch of an epoch, counted from 0. After the last epoch, the last stretch."""
        for stretch in self:
            if (epoch := epoch - stretch.epochs) < 0:
                break
        return stretch

    def start_of(self, epoch: int) -> int:
        """The total length of the epochs before this one, counted from 0."""
        total = 0
        for stretch in self:
            total += min(max(epoch, 0), stretch.epochs) * stretch.length
            epoch -= stretch.epochs
        return total

    def index_of(self, epoch: int, offset: int) -> int:
        """The place in the run of `offset` into `epoch`, all from 0, and kept within the plan."""
        epoch = min(epoch, self.epochs - 1)
        return max(min(self.start_of(epoch) + offset, self.start_of(epoch + 1) - 1), 0)

    def in_updates(self, batches: int, drop_last: bool) -> "EpochPlan":
        """The same epochs, measured in updates that each accumulate so many `batches`."""
        rounded = math.floor if drop_last else math.ceil
        return EpochPlan(Stretch(epochs, rounded(length / batches)) for epochs, length, _ in self)
