"""A run whose length is a number of updates."""

import math

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.core import Run, RunEvents, Stage, StepEvents
from ignite_tb_ext.core.epochs import EpochPlan, Stretch
from ignite_tb_ext.engine.cadence import updates_of
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.position import batches_per_update
from ignite_tb_ext.engine.step import Step

_MOST_SKIPS = 100  # in a row; halving any loss scale down to its floor takes fewer


class MaxUpdates(Control):
    """Completes the run after so many updates, however batches are accumulated.

    Call `trainer.run(data)` without `max_epochs`: it goes through the data as often as it needs to.
    If you do pass a `max_epochs` above 1, or `max_iters`, the run ends at whichever comes first. It
    ends as at `max_iters`, so a last epoch that is cut short fires no `EPOCH_COMPLETED`; `Validate`
    evaluates there all the same. `OneCycle` takes its length from this handler.

    A skipped update does not count. Under `AutoResume` the count goes on across restarts, and a
    finished run trains no further unless you raise the number.

    Args:
        updates: How many to make. With several networks, each makes at least so many.
        only: The name of the one network whose updates count.

    Examples:
        >>> GradientAccumulation(3).attach(trainer)
        >>> MaxUpdates(5).attach(trainer)
        >>> trainer.run(loader).iteration  # two updates in each epoch of four batches
        11
    """

    decides = "the number of updates"
    shapes_step = False

    def __init__(self, updates: int, *, only: str | None = None) -> None:
        super().__init__(only=only)
        self.updates = positive_int("updates", updates)
        self._max_epochs: int | None = None  # as this handler last set it, if it is its to set
        self._ended_at: int | None = None
        self._skips = 0

    @property
    def done(self) -> int:
        """How many of the updates have been made."""
        return updates_of(self.require_engine(), self.only)

    def register(self, engine: Engine) -> None:
        ends = Events.STARTED | Events.EPOCH_COMPLETED | Events.TERMINATE_SINGLE_EPOCH
        self.listen(engine, ends, self._plan, Stage.WINDOW)
        self.listen(engine, StepEvents.UPDATE_COMPLETED, self._count)
        self.on_step(engine, StepEvents.UPDATE_SKIPPED, self._count_skip)
        self.listen(engine, RunEvents.RETURNING, self._hand_back, Stage.FLUSH)

    def unregister(self, engine: Engine) -> None:
        plan = Run(engine).plan
        plan.max_updates, plan.updates_end_at, plan.estimates_epochs = None, None, False

    def prepare_run(self, engine: Engine) -> None:
        state, plan = engine.state, Run(engine).plan
        plan.max_updates, plan.updates_done = self.updates, lambda: self.done
        is_ours = state.max_iters is None and state.max_epochs in (1, self._max_epochs)
        plan.estimates_epochs, self._max_epochs = is_ours, state.max_epochs if is_ours else None
        self._ended_at, self._skips = None, 0
        self._set_epochs(engine, self.updates - (self.done if state.iteration else 0))

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if Run(engine).plan.phases or len(Run(engine).handlers(MaxUpdates)) > 1:
            raise ValueError(
                "Phases or another MaxUpdates sets the length of this run too. Attach one of them."
            )

    def _plan(self, engine: Engine) -> None:
        """Plan the run, after `AutoResume` has restored the networks' counts."""
        is_uncounted = not any(network.attempted_updates for network in self.networks(engine))
        if is_uncounted and engine.state.epoch and engine.last_event_name == Events.STARTED:
            self.warn_once(
                "uncounted",
                f"This run starts at iteration {engine.state.iteration}, but MaxUpdates counts "
                "from 0. Resume with AutoResume, or save Run(trainer).handlers(Network) too.",
            )
        is_empty = (
            engine.last_event_name == Events.EPOCH_COMPLETED and not Run(engine).batches_into_epoch
        )
        if is_empty and self._max_epochs is not None and self.done < self.updates:
            engine.state.max_epochs = self._max_epochs = engine.state.epoch
            self.warn_once(
                "exhausted",
                f"The data has run out after {self.done} of {self.updates} updates, so the run "
                "ends. Pass data that can be gone through again, such as a DataLoader.",
            )
            return
        self._set_epochs(engine, self.updates - self.done)
        self._count(engine)

    def _set_epochs(self, engine: Engine, left: int) -> None:
        """An estimate, for progress bars. It is corrected after each epoch."""
        state = engine.state
        windows = (batches_per_update(engine, network) for network in self.networks(engine))
        batches, drop_last = max(windows, default=(1, False))
        length = state.epoch_length or self.updates * batches
        Run(engine).plan.updates_end_at = _iteration_of(self.updates, length, batches, drop_last)
        if self._max_epochs is not None and left > 0:
            per_epoch = math.ceil(state.epoch_length / batches) if state.epoch_length else left
            state.max_epochs = self._max_epochs = state.epoch + math.ceil(left / per_epoch)

    def _count(self, engine: Engine) -> None:
        if engine.last_event_name == StepEvents.UPDATE_COMPLETED:
            self._skips = 0
        if self.done >= self.updates and engine.state.max_iters != engine.state.iteration:
            engine.state.max_iters = self._ended_at = engine.state.iteration

    def _count_skip(self, step: Step) -> None:
        self._skips += 1
        if self._skips >= _MOST_SKIPS and self._max_epochs is not None:
            raise RuntimeError(
                f"{_MOST_SKIPS} updates of {step.name!r} in a row were skipped "
                f"({step.skip_reason}), so MaxUpdates would never end this run. Look for NaN in "
                "the data or the loss, or for a drop_last window that is longer than an epoch."
            )

    def _hand_back(self, engine: Engine) -> None:
        """Restore the engine's length, so that the next `run` of any length is a new one."""
        state = engine.state
        if self._ended_at is not None and engine.last_event_name != Events.INTERRUPT:
            state.max_iters = state.max_epochs = self._ended_at = None


def _iteration_of(update: int, epoch_length: int, batches: int, drop_last: bool) -> int:
    """The iteration that makes this update, if each accumulates `batches` and none is skipped."""
    in_epoch = EpochPlan([Stretch(1, epoch_length)]).in_updates(batches, drop_last).total
    epochs, earlier = divmod(update - 1, max(in_epoch, 1))
    return epochs * epoch_length + min((earlier + 1) * batches, epoch_length)
