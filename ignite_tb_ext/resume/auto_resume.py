"""One line that makes a script restartable."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

from ignite.engine import DeterministicEngine, Engine, Events
from ignite.handlers import FastaiLRFinder

from ignite_tb_ext._checks import optional_count, positive_int, positive_number
from ignite_tb_ext._compat.ignite_compat import data_iterator
from ignite_tb_ext._distributed.groups import Group, rank, world_size
from ignite_tb_ext._folders import folder_at
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext.core import Handler, Run, RunEvents, Stage
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.events import HOW_TO_GET, StepEvents
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.engine.cadence import listen_to_updates
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.preemption import Preemption
from ignite_tb_ext.engine.ranks import require_on_all
from ignite_tb_ext.resume.best_files import BestFiles
from ignite_tb_ext.resume.between_calls import watch_later_weights
from ignite_tb_ext.resume.interruption import (
    Interruption,
    left_from,
)
from ignite_tb_ext.resume.keep_best import KeepBest
from ignite_tb_ext.resume.limits import known_limits
from ignite_tb_ext.resume.logs import disable, log_positions, loggers_of, sinks_of
from ignite_tb_ext.resume.ranks import Ranks
from ignite_tb_ext.resume.restorer import Restorer
from ignite_tb_ext.resume.run_state import RunState
from ignite_tb_ext.resume.saveable import as_saveable
from ignite_tb_ext.resume.saver import Saver
from ignite_tb_ext.resume.search import checkpoints_of
from ignite_tb_ext.resume.serialization import as_plain, require_saveable, require_writable
from ignite_tb_ext.resume.signals import SignalCatcher
from ignite_tb_ext.resume.source import Source
from ignite_tb_ext.resume.store import Store
from ignite_tb_ext.resume.world_size import ShorterEpochs
from ignite_tb_ext.sinks.sink import SinkGroup, Sinks


class AutoResume(Handler):
    """Saves the run, and at the start of a run continues from the newest valid checkpoint.

    The continued run is bit for bit the uninterrupted one, or a warning says why not. It also saves
    when the run finishes or is terminated; on SIGTERM, after which it exits with status 143; on the
    first Ctrl-C; after an exception outside the step; and when Ignite's `Checkpoint` has a new
    best. Regular checkpoints are written in the background. All is on disk when `run` returns or
    raises.

    Args:
        directory: Where the checkpoints go: a path, or an fsspec URL such as `s3://bucket/run`.
            Each run needs its own.
        every: Iterations between checkpoints.
        extra: By name, your own objects that have `state_dict`, generators of random numbers, and
            lists, deques, dicts and tensors, which are saved whole, with any samples and texts.
            Networks, optimizers, loss modules, schedulers, `EarlyStopping`, `EMAHandler` and this
            library's handlers are found without help.
        keep: How many checkpoints to keep.
        keep_every: Also keep a checkpoint for good at each multiple of so many iterations.
        start_from: A checkpoint of another run, or a folder for its newest. While `directory` has
            none, this run begins there as a branch, with the script's edits. It is only read.
        sink: Sinks that only your own code logs to, so that their points after the checkpoint
            are hidden too.
        every_updates: Updates between checkpoints, in place of `every`.
        every_seconds: The most time between checkpoints, beside `every`; None for no limit.
        check_data: Whether to refuse the checkpoint of another data set or fold.
        prefer: Which wins if you have edited a rate, another setting of an optimizer or a
            scheduler, or what is frozen: by default the script, or else the `"checkpoint"`. With
            `"script"`, an optimizer that the saved state does not fit also starts afresh.
        signals: More to save and exit on, such as `signal.SIGUSR1`.
        trainable_only: Leave out the parameters that have been frozen all along, such as LoRA's
            base. A restart checks them against a checksum.
        max_background_bytes: The most memory for a copy of the state. A larger state is written
            while training waits.
        storage_options: For fsspec, such as `{"endpoint_url": ...}`.

    Notes:
        - To agree on SIGTERM, the ranks exchange one number on the CPU after each iteration.
          `AutoResume` refuses a model that is sharded over only some of the ranks.
        - With more than two ranks, DDP's first all-reduce after a restart sums in another order
          than later ones, which can change the last bit.
        - While it saves, the device holds a second copy of an `EMA` or a `WeightAveraging`, of
          master weights and of an open window's gradients, if it has the room. The checkpoint's own
          copy is in the host's memory.
        - A finished run fires `COMPLETED` again for your own handlers, but this library's handlers
          log nothing twice. A run that ended through `terminate()` continues, unless its
          `EarlyStopping` has run out of patience.
        - Within one script, a second `run()` continues where the first ended, and keeps what you
          have changed in between. Its `max_epochs` counts from the start of the first, and its
          epochs must have the same length. A restart skips the calls that had finished, but not
          your code between them, where the model has later weights: running it there warns, and its
          `state_dict()` raises. Trial runs of `lr_find` and `FastaiLRFinder` are not saved.
        - Ignite fires `STARTED` and `EPOCH_STARTED` again on resume. Your handlers there run, but
          their changes to saved state are undone, so a scheduler does not step twice.
        - An object in `extra` is saved once, under your name. Its tensors are restored to the
          device of those that they replace, or else to the CPU.
        - With several ranks, a SIGTERM that also kills the loaders' workers during a fetch leaves
          only the last regular checkpoint. A signal does not interrupt an evaluator that you run
          yourself. Forked children do not inherit the signal handler.
        - If a handler makes the updates, as in REINFORCE, a checkpoint and an exit on a signal wait
          for the next update or the epoch's end while the steps' graphs are held. A `terminate()`
          at such a time saves nothing, so a restart goes on from the checkpoint before it.
        - Ctrl-C is left alone if your script has its own handler for SIGINT.
        - After an exception, what the failing handler had already changed is saved with the rest.
          Your handlers of `ITERATION_COMPLETED` that had yet to run are called at the restart, with
          the loss. They and those of the epoch's end get the last batch, loaded anew. They get
          None from a loader that has a `state_dict`, and at the end of one that has workers.
          Several ranks save only if all fail at the same place within ten seconds.
        - A lock keeps a second job out of a local folder. Windows, some network file systems and
          URLs have none.
        - A loader that has a `state_dict`, such as torchdata's `StatefulDataLoader`, saves its own
          place. Any other is replayed from the start of its pass, under the RNG state that began
          it. A map-style loader without workers skips the batches without loading them. With
          workers, or for a stream, the replay takes as long as loading did. Persistent workers, and
          a wrapper such as `while True: yield from loader`, go on in the same order of samples. The
          wrapper is replayed from its first batch.
        - A checkpoint from another world size resumes, with one warning that it is not exact.
          Weights, optimizers, schedules, averages and counts are restored, and FSDP2's tensors are
          resharded. The run continues at the same fraction of its epoch. The order of the data
          differs, and an open accumulation window and the trainer's running metrics are dropped.
        - `check_data` loads one more batch at a restart. It is not made under another number of
          ranks, or for a checkpoint of format 1 or 2, and it cannot see into a generator or another
          iterator.
        - Ignite's `Checkpoint` keeps its best files across a restart, from any moment of a crash.
          `AutoResume` lists their scores in `best-files.json`, removes an old file only once the
          new one is written, and saves a checkpoint of its own after each new best. Give the
          `DiskSaver` `require_empty=False`, or Ignite refuses its folder at the restart.
        - For `check_data`, data counts as other data if it holds other rows, labels, file names or
          indices, or if its first batch repeatably differs under the same RNG state.
        - It checks itself. After loading, each saved value must have a place and equal the saved
          one, and DDP's ranks must have the same weights. Then the losses must equal those that the
          earlier start had after the same checkpoint, for 10 iterations, or up to 100 until they
          include three updates. That needs a start that went past its checkpoint, so it runs after
          a crash, but not after SIGTERM. With each update, its relative tolerance grows by 1e-5 on
          the CPU, by 1e-4 on a GPU, and by 3e-3 on a GPU in half precision.
        - Of a text, it stores a digest, which brings back one that the script holds from its start.
          It never stores other texts, iterators, other libraries' counters, a data set's contents;
          a flag that a signal handler can set, or that changed in the iteration that called
          `terminate()`; or samples that the script keeps. A value counts as a sample if it shares a
          row with the latest batch, is that batch normalised, or is a new tensor in the shape of a
          batch or a sample. So does a dict of many keys that are the batch's texts, or of any that
          are sentences or file names as those are. In a model, the shape counts only for pictures
          in a layer without weights. Labels are stored, and so are a module's buffers and
          the tensors that it was built with, whatever it writes into them. A value that a handler
          of `STARTED` has set is stored only if it changes later, or is a copy of weights that the
          step uses. Of a data set's lists it stores only the order, and arrays of indices. Of
          `state.output` it stores the single numbers, and the rest comes back as None.
        - An object that the script holds from its start is stored by its name. One that the run has
          made is stored as its attributes, and is rebuilt without its constructor. A checkpoint can
          ask for that only for a module, a class with a `state_dict`, or a class that the script
          defines or already uses.
        - With a URL, files pass through the temporary folder, which needs room for one. A store
          that cannot be reached at the start raises. A failed read is tried again after 0.2, 1 and
          4 seconds, and then raises. A later outage gives one warning. An upload that breaks off
          never appears under a checkpoint's name.
        - Training waits for the whole write above `max_background_bytes`, under FSDP2, and as a run
          ends or is stopped. Otherwise it waits only for a copy in memory, which stays allocated
          during the run. With `trainable_only`, `WeightAveraging` still saves its average of every
          weight.
        - A resume warns that it is not exact after a `set_data` that the restart does not repeat
          (call it at every `EPOCH_STARTED`); for a saved handler that is no longer attached; and
          for a second `run()` after an exception in the step before any checkpoint. Edited
          preprocessing is found by one batch's checksum, which after SIGTERM is an earlier batch's.
        - If the run has added a parameter group, or made a new optimizer between two epochs, a
          restart gives the script's optimizer that class and those groups. If a model gains or
          loses a weight, as under torch's `prune`, the next checkpoint warns: it will not fit.
        - Prolonging a finished run differs from a longer run, because its last short window has
          been applied and its schedule has ended. A run under `OneCycle` whose `max_epochs` is
          edited gets a cycle of that length, so its rate jumps.

    Examples:
        >>> AutoResume("checkpoints").attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> again = create_trainer(model, optimizer, loss_fn)
        >>> AutoResume("checkpoints").attach(again)
        >>> again.run(loader, max_epochs=3).iteration  # doctest: +ELLIPSIS
        AutoResume: going on after iteration 8, from ...checkpoint-000000008.pt
        12
    """

    needs_networks = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int = 1000,
        extra: Mapping[str, Any] | None = None,
        keep: int = 3,
        keep_every: int | None = None,
        start_from: str | os.PathLike[str] | None = None,
        sink: Sinks | None = None,
        every_updates: int | None = None,
        every_seconds: float | None = 900,
        check_data: bool = True,
        prefer: Literal["checkpoint", "script"] | None = None,
        signals: Iterable[int | str] = (),
        trainable_only: bool = False,
        max_background_bytes: int = 4 << 30,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(extra, Mapping | None):
            raise TypeError("extra must be a dict, such as extra={'teacher': teacher}.")
        if prefer not in ("checkpoint", "script", None):
            raise ValueError(f"prefer must be 'checkpoint' or 'script', got {prefer!r}.")
        # The options are kept in no attribute, since they may hold keys, and those are logged.
        folder = folder_at("directory", directory, storage_options)
        self.directory = folder.location
        self.every = positive_int("every", every)
        self.every_updates = optional_count("every_updates", every_updates)
        self.every_seconds = every_seconds
        if every_seconds is not None:
            positive_number("every_seconds", every_seconds)
        self.check_data = check_data
        self.extra = dict(extra or {})
        self.keep = positive_int("keep", keep)
        self.keep_every = optional_count("keep_every", keep_every)
        source = None if start_from is None else Source(start_from, folder, storage_options)
        self.start_from = source and source.location
        self.sink = None if sink is None else SinkGroup(sink)
        self.prefer = prefer
        self.trainable_only = trainable_only
        bound = positive_number("max_background_bytes", max_background_bytes, or_zero=True)
        self.max_background_bytes = int(bound)
        for name, value in self.extra.items():
            require_saveable(name, as_saveable(value))
        self._signals = SignalCatcher(signals)
        self.signals = self._signals.others
        self.ranks = Ranks(Store(folder, self.keep, self.keep_every))
        self._saver = Saver(self.ranks, self.max_background_bytes, self._warn_of_failure)
        self._best = BestFiles(
            self.ranks, partial(self.warn_of_error, "The best score was not noted")
        )
        self._restorer = Restorer(
            self.ranks,
            self._saver,
            self._best,
            source,
            self.every,
            check_data,
            self._schedule,
            self.warn_once,
        )
        self._position = self._restorer.position
        self._interruption = Interruption(self._position)
        self._shorter_epochs = ShorterEpochs(lambda: self._given_epoch_length)
        self._state: RunState
        self._given_epoch_length: int | None = None
        self._scheduled = False  # whether to save at the next opportunity
        self._deadline = math.inf  # by `time.monotonic`, of the next checkpoint
        self._between_calls = Hooks()
        self._is_alone = True
        self._is_tested = False  # whether the state could be saved after an iteration
        self.begun = 0  # the iteration of the latest checkpoint that this process has begun

    def register(self, engine: Engine) -> None:
        if Run(engine).is_running:
            raise RuntimeError("AutoResume acts as the run starts. Attach it before calling run().")
        if isinstance(engine, DeterministicEngine):
            raise TypeError(
                "A DeterministicEngine reseeds and rewinds its data by itself, which AutoResume "
                "would undo. Leave deterministic=True out: AutoResume is exact without it."
            )
        if len(Run(engine).handlers(AutoResume)) > 1:
            raise ValueError("This engine already has an AutoResume. Attach only one.")
        position, last, first = self._position, Stage.FLUSH, Stage.PREPARE
        listen, restorer = partial(self.listen, engine), self._restorer
        new_pass = Events.DATALOADER_STOP_ITERATION | Events.TERMINATE_SINGLE_EPOCH
        listen(Events.STARTED, self._run_starts, Stage.RESTORE)
        listen(Events.STARTED, restorer.end_start, last)
        listen(Events.EPOCH_STARTED, self._epoch_started, last)
        listen(new_pass, position.iter_is_next, last)
        listen(Events.GET_BATCH_STARTED, position.before_fetch, last)
        listen(Events.GET_BATCH_COMPLETED, position.after_fetch, first)
        listen(
            Events.GET_BATCH_COMPLETED,
            restorer.note_first_batch,
            first,
            when=lambda _: restorer.identity.wants_batch,
        )
        marks = self._interruption
        listen(Events.EPOCH_STARTED | Events.EPOCH_COMPLETED, marks.mark_each_handler, Stage.WINDOW)
        listen(
            Events.ITERATION_STARTED, marks.test_for_draws, last, when=lambda _: marks.is_testing
        )
        listen(RunEvents.FAILING, self._save_after_exception)
        listen(Events.ITERATION_COMPLETED, self._iteration_completed, Stage.SAVE)
        listen(Events.EPOCH_COMPLETED, self._epoch_completed, Stage.SAVE)
        if self.every_updates is not None:
            listen_to_updates(self, engine, self.every_updates, self._schedule)
        listen(Events.STARTED | Events.EPOCH_COMPLETED, self._shorter_epochs.between_epochs, last)
        listen(Events.EPOCH_STARTED | Events.TERMINATE, self._shorter_epochs.undo, first)
        listen(Events.COMPLETED, self._completed, Stage.SAVE)
        listen(Events.COMPLETED | Events.TERMINATE, restorer.note_end, last)
        listen(RunEvents.RETURNING, self._leaving, last)

    def unregister(self, engine: Engine) -> None:
        attachments(engine).preemption = None
        self._between_calls.remove_all()
        self._release()

    def prepare_run(self, engine: Engine) -> None:
        """Ignite's learning rate finder runs the trainer itself, and then undoes that run."""
        self._between_calls.remove_all()
        writers = [self, *Run(engine).handlers(KeepBest), *loggers_of(engine).values()]
        disable(engine, writers if owners_of(engine, FastaiLRFinder) else [])

    def check(self, engine: Engine) -> None:
        if not networks(engine) and not self.extra:
            advice = attachments(engine).ambiguity or HOW_TO_GET[StepEvents.STEP_STARTED]
            raise RuntimeError(
                f"AutoResume finds nothing to save. {advice} Or pass extra={{'model': model, ...}}."
            )
        given = set(map(id, self.extra.values()))
        for network in networks(engine):
            parts = *network.model.modules(), *network.optimizers
            network.is_in_extra = network.is_found and not given.isdisjoint(map(id, parts))
        if self.every_updates is not None:
            require_networks(engine, "AutoResume(every_updates=)")
        for network in networks(engine) if world_size() > 1 else ():
            if network.replicas.sharded and network.replicas.everyone.size < world_size():
                raise RuntimeError(
                    f"AutoResume cannot save {network.name!r}, which is sharded over only some of "
                    "the ranks. Save it with torch.distributed.checkpoint."
                )
        require_on_all(self, engine, Group.world())
        self.ranks.open()
        self._is_alone = world_size() == 1
        if self.ranks.blind and rank() == 0:
            self.warn_once(
                "blind",
                f"Ranks {self.ranks.blind} do not see {self.directory} as rank 0 does. A restart "
                "finds the checkpoints only if rank 0 is on this machine again, and cannot load a "
                "sharded model. Use a folder that all ranks share, or a URL such as s3://.",
            )
        if Run(engine).count == 0 or "_state" not in vars(self):
            self._state = RunState(engine, self.extra, self.prefer, self.trainable_only)
        self._restorer.start_run(engine, self._state)
        self._interruption.start_run()
        self._scheduled = False
        self._require_saveable()
        for reason in known_limits(engine, self._state.objects()):
            self._restorer.warn_inexact(reason)

    def handlers_if_continued(self, engine: Engine) -> dict[str, Any] | None:
        """As a run starts where an earlier call has left off: a copy of the handlers' state."""
        is_continued = self._restorer.left_at == engine.state.iteration != 0
        return self._state.copy_of_handlers() if is_continued else None

    def wait(self) -> None:
        """Return when the checkpoint that is being written, if any, is whole."""
        self._saver.background.wait()

    def take_back(self, iteration: int, handlers: dict[str, Any] | None) -> None:
        """Delete the checkpoints after this iteration. All ranks must call this.

        With `handlers`, the next run goes on from their state and the live objects, as a later
        call of `run` does.
        """
        self.wait()
        self._saver.notes, self._saver.written, self.begun = None, iteration or None, iteration
        self.ranks.from_first(lambda: self.ranks.store.take_back(iteration))
        self._restorer.forget_end(iteration, handlers)

    def other_objects(self) -> list[Any]:
        """Those with a `state_dict` that it saves, beside the networks and the handlers."""
        return list(self._state.objects().values())

    def has_stopped_early(self) -> bool:
        """Whether the patience of a `KeepBest` or an `EarlyStopping` is spent."""
        return self._state.has_stopped_early()

    def _run_starts(self, engine: Engine) -> None:
        self._state.on_signals = list(map(signal.getsignal, signal.valid_signals()))
        self._signals.watch()
        attachments(engine).preemption = Preemption(
            lambda: bool(self._signals.received), self.ranks.any, self._leave
        )
        attachments(engine).home = self.directory
        self._given_epoch_length = engine.state.epoch_length
        self._best.watch(checkpoints_of(engine, self.extra))
        self._restart_clock()
        self._restorer.load(engine)

    def _require_saveable(self, place: Callable[[Engine], Any] = lambda _: None) -> None:
        """Raise if some state cannot be saved.

        Metrics, optimizers and the `place` in the data have it after an iteration.
        """
        with self.ranks.together(TypeError):
            shared, own = self._state.gather()
            engine = self.require_engine()
            require_writable(
                "The state of this run", lambda: shared | own | {"data": place(engine)}
            )

    def _epoch_started(self, engine: Engine) -> None:
        self._restorer.enter_epoch(engine)
        if data_iterator(engine) is None:
            self._position.iter_is_next(engine)
        self._interruption.mark(engine)

    def _schedule(self, engine: Engine) -> None:
        self._scheduled = True

    def _iteration_completed(self, engine: Engine) -> None:
        state, notes = engine.state, self._saver.notes
        if not self._signals.watching:  # `run` has returned from an interruption since it started
            self._signals.watch()
            self.ranks.from_first(self.ranks.store.lock)
            self._best.watch(checkpoints_of(engine, self.extra))
        if not self._is_tested:
            self._require_saveable(self._position.state_dict)
            self._is_tested = self._restorer.has_begun = True
        self._interruption.mark_iteration(engine)
        if notes is not None and notes.wants_losses:
            notes.add_losses(engine)
        is_due = state.iteration % self.every == 0 and self.every_updates is None
        is_due |= self.ranks.store.is_milestone(state.iteration)
        if is_due or state.iteration == state.max_iters:
            self._scheduled = True
        if engine.should_terminate_single_epoch and not engine.should_terminate:
            return
        stop = self._vote()
        is_wanted = self._scheduled or stop or engine.should_terminate
        if is_wanted and not self._awaits_update(engine):
            at_end = Run(engine).ends_epoch
            # At an epoch's end, wait for its handlers, unless they are not going to run.
            place = "end_of_epoch" if at_end else "in_epoch"
            self._save_if(self._scheduled and not at_end, engine, place, stop=stop)
        elif engine.should_terminate:
            self.wait()
            self.warn_once(
                "episode",
                "AutoResume saves nothing at this terminate(): a handler has yet to learn from "
                "steps whose graphs no checkpoint can hold. A restart goes on after iteration "
                f"{self._saver.written or 0}. Terminate after the update, or lower every=.",
            )
        self._state.note_flags()

    def _epoch_completed(self, engine: Engine) -> None:
        stop = self._vote()
        self._save_if(
            self._scheduled or Run(engine).plan.is_finished, engine, "between_epochs", stop=stop
        )

    def _awaits_update(self, engine: Engine) -> bool:
        """Whether a handler has yet to learn from steps whose graphs no checkpoint can hold."""
        late = (n for n in networks(engine) if getattr(n, "is_updated_by_handler", False))
        is_open = any(network.updated_at != engine.state.iteration for network in late)
        if not is_open or (Run(engine).plan.is_last_iteration and not engine.should_terminate):
            return False
        return bool(self.ranks.highest(int(self._state.holds_graph())))

    def _vote(self) -> bool:
        """Schedule a checkpoint if any rank wants one. Returns whether any has had a signal."""
        is_wanted = self._best.has_news or time.monotonic() >= self._deadline
        vote = 2 if self._signals.received else int(is_wanted)
        highest = vote if self._is_alone else self.ranks.highest(vote)
        self._scheduled |= highest == 1
        return highest == 2

    def _restart_clock(self) -> None:
        self._deadline = time.monotonic() + (self.every_seconds or math.inf)

    def _save_if(self, scheduled: bool, engine: Engine, place: str, *, stop: bool) -> None:
        """Save if that is scheduled, or the run is stopping.

        With `stop`, some rank has had a signal: then exit.
        """
        is_last = stop or bool(engine.should_terminate)
        if scheduled or is_last:
            self._save(engine, place, wait=is_last or _ends_at(engine, place))
        if stop:
            self._signals.exit()

    def _leave(self, handler: Handler, event: Any) -> None:
        engine = self.require_engine()
        ends_epoch = event == Events.EPOCH_COMPLETED
        # Just after a restart, the checkpoint still owes the evaluation.
        if ends_epoch or self._restorer.resumed_at != engine.state.iteration:
            is_end = event == Events.ITERATION_COMPLETED and not self._awaits_update(engine)
            if not ((ends_epoch or is_end) and (record := left_from(engine, handler, event))):
                return
            place = "end_of_epoch" if ends_epoch or Run(engine).ends_epoch else "in_epoch"
            self._save(engine, place, replaced={"interrupted": record})
        self._signals.exit()

    def _save_after_exception(self, engine: Engine) -> None:
        failure = attachments(engine).failure
        if failure is None or not isinstance(failure.error, Exception) or self._restorer.pending:
            return
        self._saver.background.wait()
        with self._interruption.saveable(engine, failure) as found:
            is_new = engine.state.iteration not in (0, self._saver.written)
            if (
                found is not None
                and not self._awaits_update(engine)
                and self.ranks.from_first(lambda: is_new)
            ):
                self._save(engine, found[0], replaced=found[1])

    def _completed(self, engine: Engine) -> None:
        if self._signals.received:  # during the last handlers; all is saved already
            self._signals.exit()
        notes = self._saver.notes
        if notes is not None and notes.iteration == engine.state.iteration:
            sinks_of(engine).flush()
            notes.add_completion(list(loggers_of(engine)))

    def _leaving(self, engine: Engine) -> None:
        self._shorter_epochs.undo(engine)
        if self._restorer.is_past_end:  # or Ignite would refuse the next `run`, if that is over too
            engine.state.max_epochs = engine.state.max_iters = None
            if self._restorer.saved_in_call > Run(engine).count:
                watch_later_weights(engine, self._between_calls, self._restorer.warn_inexact)
        disable(engine, [])
        self._release()
        if self._signals.received:  # while the sinks were waited for, or as an exception came
            self._signals.exit()

    def _release(self) -> None:
        self._best.stop_watching()
        self._saver.background.close()
        self.ranks.store.close()
        self._signals.stop_watching()

    def _save(self, engine: Engine, place: str, *, wait: bool = True, replaced: Any = None) -> None:
        """`replaced` has entries for this rank's part, in place of those of the present moment."""
        state, self._scheduled, self._best.has_news = engine.state, False, False
        if name := self._state.new_weight():
            self._restorer.warn_inexact(
                f"the weight {name!r} has come or gone, and a restart with the first model will be "
                "refused. Give the model its layers before the run; for torch's pruning, call "
                "prune.identity there"
            )
        sinks_of(engine).flush()  # so that no curve has a gap before the checkpoint

        def gather() -> tuple[dict[str, Any], dict[str, Any]]:
            shared, own = self._state.gather()
            shared |= {
                "iteration": state.iteration,
                "epoch": state.epoch,
                "place": place,
                "call": Run(engine).count,
                "batches_into_epoch": Run(engine).batches_into_epoch,
                "epoch_length": state.epoch_length,
                "given_epoch_length": self._given_epoch_length,
                "finished": _ends_at(engine, place),
            }
            moment = {"random": self._position.moment(engine), "interrupted": None} | (
                replaced or {}
            )
            if "data" not in moment:
                moment["data"] = self._position.state_dict(engine)
            moment["ends_epoch"] = place == "in_epoch" and engine.should_terminate_single_epoch
            moment["identity"] = self._restorer.identity.state_dict()
            return shared, own | as_plain(moment | {"logs": log_positions(engine)})

        self.begun = state.iteration
        self._saver.save(engine, gather, wait=wait)
        self._restart_clock()
        is_written = self._saver.written == state.iteration
        self._restorer.left_in_epoch = is_written and place != "between_epochs"

    def _warn_of_failure(self, iteration: int, error: Exception) -> None:
        if self._signals.received is None:
            subject = f"AutoResume could not save iteration {iteration}; older files are kept"
            self.warn_of_error(subject, error)
        else:
            self.warn_once(
                iteration,
                f"AutoResume could not save iteration {iteration} on {self._signals.received.name} "
                f"({type(error).__name__}: {error}). A restart goes on from an older checkpoint.",
            )


def _ends_at(engine: Engine, place: str) -> bool:
    plan = Run(engine).plan
    return plan.is_last_iteration or (place == "between_epochs" and plan.is_finished)
