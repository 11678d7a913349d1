"""What is tried after a rollback, and the record of it that a restart goes by."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ignite_tb_ext.doctor.recovery.lookout import Trouble

LONGEST_SKIP = 200  # iterations
MARGIN = 100  # iterations without trouble, beyond where it was noticed, that make a success


@dataclass
class Remedy:
    """A change to the run that depends only on the iteration and the loss, so that it repeats.

    Attributes:
        after: The iteration of the checkpoint from which it holds.
        rate: What the learning rate is multiplied by from there on.
        skipped: The first and the last iteration whose updates are dropped.
        limit: For a while after those, so is any update with a higher loss than this.
    """

    after: int
    rate: float = 1.0
    skipped: tuple[int, int] | None = None
    limit: float = math.inf

    def may_skip(self, iteration: int) -> bool:
        return self.skipped is not None and 0 <= iteration - self.skipped[0] <= LONGEST_SKIP

    def skips(self, iteration: int, loss: float, norm: float) -> bool:
        return self.skipped is not None and (iteration <= self.skipped[1] or loss > self.limit)

    def __str__(self) -> str:
        if self.skipped is not None:
            return (
                f"without the updates of the iterations {self.skipped[0]} to {self.skipped[1]}, "
                f"nor those soon after whose loss is above {self.limit:.3g}"
            )
        if self.rate != 1:
            return f"with 1/{round(1 / self.rate)} of the learning rate"
        return "unchanged"


@dataclass
class Trial:
    """The search for a remedy of one trouble.

    Attributes:
        number: How many have been tried before the one that is being tried.
        until: The iteration that it has to reach.
    """

    trouble: Trouble
    remedy: Remedy
    number: int
    until: int


@dataclass
class Journal:
    """All that has been done to a run. It is ahead of the checkpoints."""

    adopted: list[Remedy] = field(default_factory=list)
    trial: Trial | None = None

    def __iter__(self) -> Iterator[Remedy]:
        yield from self.adopted
        yield from [] if self.trial is None else [self.trial.remedy]

    def rate_at(self, iteration: int) -> float:
        return math.prod(remedy.rate for remedy in self if iteration > remedy.after)


def remedy_for(trouble: Trouble, after: int, number: int, window: int) -> Remedy:
    """The mildest come first. A batch may do its harm one update before any loss shows it."""
    if number == 1:
        first = max(trouble.began - window, after + 1)
        return Remedy(after, skipped=(first, max(trouble.began, first)), limit=trouble.limit)
    return Remedy(after, rate=0.5 ** max(number - 1, 0))
