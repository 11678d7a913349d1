"""How long a run is. `Phases` and `MaxUpdates` contribute as it starts, and all else only reads."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ignite.engine import State

from ignite_tb_ext.core.epochs import EpochPlan, Stretch


@dataclass(eq=False)
class Plan:
    """The length of an engine's run, beside what `run` was given.

    Attributes:
        phases: The epochs, if `Phases` lays them out.
        max_updates: The number of updates after which the run ends, if there is one.
        updates_end_at: The iteration of the last of those, unless some are skipped.
        updates_done: Gives the number of those that have been made.
        estimates_epochs: Whether `max_epochs` only follows from `max_updates`, and is no limit.
    """

    state: State
    phases: EpochPlan = field(default_factory=EpochPlan)
    max_updates: int | None = None
    updates_end_at: int | None = None
    updates_done: Callable[[], int] = int
    estimates_epochs: bool = False

    @property
    def epochs(self) -> EpochPlan:
        """The lengths of the run's epochs. Empty if the data has none, and nothing else says."""
        state = self.state
        if self.phases:
            return self.phases
        if state.max_iters is not None:
            return EpochPlan().add_batches(state.max_iters, state.epoch_length or state.max_iters)
        whole = Stretch(state.max_epochs or 1, state.epoch_length or 0)
        return EpochPlan([whole] if state.epoch_length else [])

    @property
    def iterations(self) -> int | None:
        """How many iterations the run is to have, if that is known. Read it during the run."""
        total = self.epochs.total or None
        if self.updates_end_at is None or self.is_last_iteration:
            return total
        planned = max(self.updates_end_at, self.state.iteration)
        return planned if total is None or self.estimates_epochs else min(planned, total)

    @property
    def limit(self) -> int | None:
        """The number of updates, iterations or epochs that the script has asked for."""
        return self.max_updates or self.state.max_iters or self.state.max_epochs

    @property
    def is_finished(self) -> bool:
        """Between epochs, whether the run has reached its end."""
        state = self.state
        if self.max_updates is not None and self.updates_done() >= self.max_updates:
            return True
        if state.max_iters is not None:
            return state.iteration >= state.max_iters
        return not self.estimates_epochs and state.epoch >= (state.max_epochs or 0)

    @property
    def is_last_iteration(self) -> bool:
        """Whether `max_iters` or `MaxUpdates` ends the run here, which may be inside an epoch."""
        return self.state.iteration == self.state.max_iters

    def is_before(self, iteration: int, epoch: int) -> bool:
        """Whether the run ends before this place."""
        if self.state.max_iters is not None:
            return iteration > self.state.max_iters
        return self.max_updates is None and epoch > (self.state.max_epochs or 0)
