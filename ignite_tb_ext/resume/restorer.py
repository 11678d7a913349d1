"""Taking a run back to its newest checkpoint."""

import copy
import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from ignite.engine import Engine, Events

from ignite_tb_ext._compat.ignite_compat import fire_event, start_epoch_at
from ignite_tb_ext._distributed.groups import rank, world_size
from ignite_tb_ext.core import Run
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.resume.best_files import BestFiles
from ignite_tb_ext.resume.data_identity import DataIdentity
from ignite_tb_ext.resume.data_position import DataPosition
from ignite_tb_ext.resume.interruption import (
    BEFORE_STEP,
    call_on_reaching,
    finish_epoch,
    finish_iteration,
)
from ignite_tb_ext.resume.logs import disable, loggers_of, return_logs_to, sinks_of
from ignite_tb_ext.resume.migrations import migrate
from ignite_tb_ext.resume.notes import Notes
from ignite_tb_ext.resume.ranks import Ranks
from ignite_tb_ext.resume.run_state import RunState
from ignite_tb_ext.resume.saver import Saver
from ignite_tb_ext.resume.source import Source
from ignite_tb_ext.resume.world_size import fit_to_this_world


class Restorer:
    """Loads a checkpoint as a run starts, and again when the run is back where it was saved.

    Args:
        ranks: With the store.
        saver: Is told which checkpoint the run goes on from.
        best: The files of Ignite's `Checkpoint`.
        source: Where a branch begins.
        save_every: The iterations between regular checkpoints.
        check_data: Whether to refuse the checkpoint of other data.
        schedule: Asks for a checkpoint at the next opportunity.
        warn: Gives one warning for each cause.

    Attributes:
        position: The place in the data.
        identity: What tells the run's data from other data.
        pending: The checkpoint, until the run is back where it was.
        resumed_at: The iteration of the run's own checkpoint that it has gone on from.
        has_begun: Whether a run has trained or resumed.
        left_at: The iteration at which the last run ended normally, until the next starts.
        left_in_epoch: Whether the latest checkpoint was saved inside an epoch.
        is_past_end: Whether the checkpoint is from a later `run` of the script.
        saved_in_call: Which call of `run` that was, from 1; 0 if the checkpoint does not say.
    """

    identity: DataIdentity

    def __init__(
        self,
        ranks: Ranks,
        saver: Saver,
        best: BestFiles,
        source: Source | None,
        save_every: int,
        check_data: bool,
        schedule: Callable[[Engine], None],
        warn: Callable[[Hashable, str], None],
    ) -> None:
        self._ranks, self._saver, self._best, self._source = ranks, saver, best, source
        self._check_data, self._schedule, self._warn = check_data, schedule, warn
        self._directory = ranks.store.folder.location
        self.position = DataPosition(save_every, self.warn_inexact)
        self.pending: dict[str, Any] | None = None
        self.has_begun = self.left_in_epoch = self.is_past_end = self._left_unfinished = False
        self.left_at: int | None = None
        self.saved_in_call = 0
        self._handlers: dict[str, Any] | None = None  # as they were when this call of `run` began
        self._finished_logs: Any = None  # of a finished checkpoint, for a later `run`
        self.resumed_at: int | None = None

    def start_run(self, engine: Engine, state: RunState) -> None:
        self._state, self.is_past_end = state, False
        self._is_exact = True  # as far as has been said of this run
        state.start_run()
        self.position.start_run(engine)

    def load(self, engine: Engine) -> None:
        """Call this as a run starts, before the script's own handlers."""
        self.pending = self._saver.notes = self.resumed_at = None
        left_at, self.left_at, attachments(engine).is_repeating = self.left_at, None, False
        if not self.has_begun:
            self.identity = DataIdentity(engine.state.dataloader)
        is_at_hand = not (self.left_in_epoch or attachments(engine).is_taken_back)
        if left_at == engine.state.iteration != 0 and is_at_hand:
            if self._finished_logs is not None and not Run(engine).plan.is_finished:
                return_logs_to(engine, self._finished_logs, rewind=True)
                self._finished_logs = None
            return  # Ignite goes on by itself
        parameters = [p for network in networks(engine) for p in network.model.parameters()]
        saved = self._ranks.read_newest(parameters)
        source = self._source if saved is None and not self.has_begun else None
        attachments(engine).is_branching = bool(source)
        if saved := saved if source is None else source.read(parameters, self._ranks.blind):
            address = (source or self._ranks.store).address(saved["iteration"])
            migrate(saved, engine, self._state.search())
            if left_at and self._left_unfinished and not engine.state.iteration:
                self._warn(
                    "reset",
                    f"This engine was stopped at iteration {left_at} and set back to 0, but goes "
                    f"on from the checkpoint in {self._directory}. If that run was only a trial, "
                    "attach AutoResume after it, with an empty directory.",
                )
            try:
                self._adopt(engine, saved, keep_live=left_at == saved["iteration"], source=source)
            except ValueError as error:
                other = "start from another" if source else "give AutoResume a new directory"
                raise ValueError(
                    f"Cannot resume from {address}: {str(error).rstrip('.')}. Restore the set-up "
                    f"that it was saved with, or {other}."
                ) from error
        elif engine.state.iteration and Run(engine).count > 1:
            self.warn_inexact(
                "this one broke off before its first checkpoint, so Ignite goes on as best it can, "
                "and skips batches. Make the model and the trainer anew, or lower every="
            )
        if source is not None:  # its logs are a new run's, even if they are in the source's folder
            sinks_of(engine).call_each(lambda sink: sink.begin(0))
            self._schedule(engine)  # so that a restart no longer needs the source
            return
        # Nothing of a finished run was abandoned, and later stages may have logged after it.
        is_over = saved is not None and Run(engine).plan.is_finished
        logs = saved["own"]["logs"] if saved else {}
        self._finished_logs = logs if is_over else None
        return_logs_to(engine, logs, rewind=not is_over)

    def end_start(self, engine: Engine) -> None:
        """Call this after all handlers of `STARTED`."""
        saved = self.pending
        for reason in self._state.end_start(saved):
            self.warn_inexact(reason)
        if saved is None:
            return
        _set_counts(engine, saved)  # a handler may have set them to the script's own start
        if self._state.has_stopped_early():
            engine.terminate()
        finished = bool(engine.should_terminate) or Run(engine).plan.is_finished
        if saved["place"] == "in_epoch" and not finished:
            record = saved["own"]["interrupted"]
            if record and record["event"] == Events.EPOCH_STARTED.name:
                call_on_reaching(engine, record, partial(self._return_to, engine, saved))
            return
        engine.state.epoch = saved["epoch"]
        # Ignite cannot go through an epoch without a batch. A skipped `run` must not end it.
        if saved["place"] == "end_of_epoch" and not self.is_past_end:
            fire_event(engine, Events.EPOCH_STARTED)
            start_epoch_at(engine, 0)
            self._schedule(engine)
            finish_epoch(engine, saved["own"]["interrupted"])
        else:
            self._return_to(engine, saved, with_data=not finished)

    def enter_epoch(self, engine: Engine) -> None:
        """Call this after all handlers of `EPOCH_STARTED`."""
        if self.pending is not None:
            self._return_to(engine, self.pending)
        elif engine.state.iteration == 0 and not self.has_begun:
            self.identity.expect_batch(engine)

    def note_first_batch(self, engine: Engine) -> None:
        self.identity.add_batch(engine.state.batch, self.position.beginning(engine))

    def note_end(self, engine: Engine) -> None:
        """The run has ended without an exception."""
        # What the script changes before a later `run` is in that run's checkpoint.
        self.left_at = None if self.is_past_end else engine.state.iteration
        self._left_unfinished = not Run(engine).plan.is_finished
        self.position.release_iterator()

    def forget_end(self, iteration: int, handlers: dict[str, Any] | None) -> None:
        """The next run goes on from a checkpoint; with `handlers`, as if a run had ended there."""
        self.left_at, self._handlers = None if handlers is None else iteration, handlers
        self.has_begun = bool(self._ranks.from_first(self._ranks.store.iterations))

    def warn_inexact(self, reason: str) -> None:
        self._is_exact = False
        self._warn(reason, f"A resumed run will not be exactly the same run: {reason}.")

    def _adopt(
        self, engine: Engine, saved: dict[str, Any], *, keep_live: bool, source: Source | None
    ) -> None:
        state, reasons = engine.state, []
        if keep_live:  # this script goes on, and may have changed things on purpose meanwhile
            shared, own = copy.deepcopy(self._state.gather())
            saved |= shared
            saved["own"] |= own
        if keep_live and self._handlers is not None:  # the run begins as it did the first time
            saved["own"] |= copy.deepcopy(self._handlers | {"random": self.position.moment(engine)})
            saved["own"] |= {"data": None} if saved["place"] == "between_epochs" else {}
        self._handlers = None
        if saved["world_size"] != world_size():
            fit_to_this_world(engine, saved)
            reasons.append(
                f"it was saved with a world size of {saved['world_size']}, and this one is "
                f"{world_size()}. Weights, optimizers, schedules and counts go on, but the order "
                "of the data and the RNG state differ, and an open accumulation window is dropped"
            )
        with self._ranks.together(ValueError):
            self._state.require_match(saved)
        if state.epoch_length not in (None, saved["given_epoch_length"], saved["epoch_length"]):
            lengths = saved["epoch_length"], state.epoch_length
            raise ValueError("its epochs had {} batches, and these have {}".format(*lengths))
        with self._ranks.together(ValueError):
            self._require_same_data(engine, saved, keep_live=keep_live)
        if not keep_live:
            self._state.load_length(saved)
        self.is_past_end = Run(engine).plan.is_before(saved["iteration"], saved["epoch"])
        self.saved_in_call = saved.get("call", 0)
        saved["is_ahead"], saved["is_live"] = self.is_past_end, keep_live
        reasons += self._state.load_and_compare(saved, skip_script=keep_live)
        if not self._best.read() and saved["format_version"] < 3:
            reasons.append("its release did not keep the best score of Ignite's Checkpoint")
        self._best.restore()
        self._saver.written, self.has_begun = saved["iteration"], True
        in_epoch = saved["place"] != "between_epochs"
        state.epoch_length = saved["epoch_length"] or state.epoch_length
        _set_counts(engine, saved)
        start_epoch_at(engine, saved["batches_into_epoch"] if in_epoch else 0)
        self.pending, self.resumed_at = saved, None if source else saved["iteration"]
        if source is not None:  # it differs on purpose
            if self.is_past_end or Run(engine).plan.is_finished:
                raise ValueError("this run is no longer than that, so it would train nothing")
            self._is_exact, address = not reasons, source.address(saved["iteration"])
            notes = "".join(f"\n  {reason}" for reason in reasons)
            if rank() == 0:
                print(
                    f"AutoResume: a branch after iteration {state.iteration}, from {address}{notes}"
                )
            return
        for reason in reasons:
            self.warn_inexact(reason)
        attachments(engine).is_repeating = not keep_live
        self._announce(engine, saved["iteration"], keep_live=keep_live)

    def _require_same_data(self, engine: Engine, saved: dict[str, Any], *, keep_live: bool) -> None:
        """A script may give other data to a later `run`, unless that one would train nothing."""
        state, identity = engine.state, saved["own"]["identity"]
        limit = state.max_epochs or math.inf  # a second `run` of one epoch is refused anyway
        is_idle = keep_live and saved["finished"] and saved["epoch"] >= limit > 1
        if not self._check_data or identity is None or saved["world_size"] != world_size():
            return
        if not self.has_begun or is_idle:
            present = DataIdentity(state.dataloader) if is_idle else self.identity
            if how := present.difference(state.dataloader, identity, is_finished=saved["finished"]):
                raise ValueError(
                    f"it was trained on other data: {how}. Each data set and fold needs its own "
                    "directory, and a random split needs a seed. To go on with the new data on "
                    "purpose, pass check_data=False"
                )

    def _announce(self, engine: Engine, iteration: int, *, keep_live: bool) -> None:
        """Say what was resumed, and take up the notes on it."""
        store, is_over = (
            self._ranks.store,
            Run(engine).plan.is_finished or self._state.has_stopped_early(),
        )
        known = self._ranks.from_first(lambda: store.read_notes(iteration))
        if is_over:
            loggers = loggers_of(engine)
            done = loggers if self.is_past_end else known.get("completed", ())
            disable(engine, [loggers[key] for key in done if key in loggers])
        if keep_live and is_over and engine.state.max_epochs == 1 and not self.is_past_end:
            raise RuntimeError(
                f"This run() would train nothing: the run in {self._directory} has had its one "
                "epoch. In a loop, count the epochs: trainer.run(data, max_epochs=epoch + 1)."
            )
        if keep_live and is_over:
            self._warn(
                "finished",
                f"This run() trains nothing: the run in {self._directory} has finished. To go on, "
                "raise max_epochs; for another stage, use a new trainer and a new directory.",
            )
        if rank() == 0:
            what = "the run had already finished at" if is_over else "going on after"
            what = "this run() is over, and a later one reached" if self.is_past_end else what
            print(f"AutoResume: {what} iteration {iteration}, from {store.address(iteration)}")
        if rank() == 0 and not self.is_past_end:
            losses = {} if keep_live else {"losses": known.get("losses", {})}
            self._saver.notes = Notes(
                store, self._saver.background, engine, losses, self._warn_of_loss
            )

    def _return_to(self, engine: Engine, saved: dict[str, Any], *, with_data: bool = True) -> None:
        """Handlers on `STARTED` and `EPOCH_STARTED` have run a second time, so load once more."""
        self.pending, attachments(engine).is_repeating = None, False
        self._load_again(saved)
        is_whole = self._is_exact and not self.is_past_end  # a skipped `run` sets no variables
        found = self._ranks.gathered(self._state.verify(saved) if is_whole else (None, None))
        if reason := next(_faults_in(found), None):
            self.warn_inexact(reason)
        if with_data:
            self.position.restore(engine, saved["own"]["data"])
        self.position.go_to(saved["own"]["random"], engine.state.dataloader)
        # The data's replay may have changed an object that the step shares with it.
        missing = self._state.load_changes(saved)
        if missing and not saved["is_live"] and not self.is_past_end:
            more = f" and {len(missing) - 1} more" * (len(missing) > 1)
            self.warn_inexact(
                f"{missing[0]!r}{more} did not come back. Samples and iterators are not stored, "
                "nor are texts and functions that the run has made, or what a handler of STARTED "
                "computes. To save such a list or tensor, pass it in extra=; anything else there "
                "needs a state_dict"
            )
        name = self._state.added.missing(saved["own"].get("added", {}))
        if name and with_data and not saved["is_live"]:
            self.warn_inexact(
                f"the handler or hook {name!r} had been added or removed during the run, and this "
                "start has not done that. Attach it before the run, and give it an event filter "
                "or a condition"
            )
        record = saved["own"]["interrupted"]
        if how := with_data and saved["own"]["ends_epoch"]:  # as `terminate_epoch` had asked
            end_epoch = partial(engine.terminate_epoch, how == "skip_epoch_completed")
            call_on_reaching(engine, {"event": "GET_BATCH_STARTED", "remaining": []}, end_epoch)
        if record and record["event"] == Events.ITERATION_COMPLETED.name:
            for reason in finish_iteration(engine, record):
                self.warn_inexact(reason)
        elif record and Events[record["event"]] in BEFORE_STEP:
            call_on_reaching(engine, record, partial(self._load_again, saved))

    def _load_again(self, saved: dict[str, Any]) -> None:
        self._state.load(saved)
        self._best.restore()

    def _warn_of_loss(self, difference: str) -> None:
        if self._is_exact:  # else a warning has given the cause already
            self.warn_inexact(
                f"{difference}. Some state was not saved, such as an iterator's place, or the "
                "code or the data has changed. Give such state a state_dict, and pass it in extra="
            )


def _set_counts(engine: Engine, saved: dict[str, Any]) -> None:
    in_epoch = saved["place"] != "between_epochs"
    engine.state.iteration, engine.state.epoch = saved["iteration"], saved["epoch"] - in_epoch


def _faults_in(verdicts: list[tuple[str | None, int | None]]) -> Iterator[str]:
    """The faults that each rank's `RunState.verify` has found."""
    for number, (lost, weights) in enumerate(verdicts):
        where = f"on rank {number}, " if len(verdicts) > 1 else ""
        if lost:
            yield f"{where}{lost} did not come back as it was saved"
        if weights not in (None, verdicts[0][1]):
            yield f"{where}the weights are not rank 0's"
