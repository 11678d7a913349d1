"""One line that makes a script restartable."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from ignite.engine import DeterministicEngine, Engine, Events

from ignite_tb_ext._checks import checked_path, optional_count, positive_int
from ignite_tb_ext._torch.distributed import Group, world_size
from ignite_tb_ext._torch.ignite_compat import data_iterator, fire_event, start_epoch_at
from ignite_tb_ext._torch.rng import rng_state, set_rng_state
from ignite_tb_ext.control.resume.data_position import DataPosition
from ignite_tb_ext.control.resume.limits import has_stopped_early, known_limits
from ignite_tb_ext.control.resume.ranks import Ranks
from ignite_tb_ext.control.resume.run_state import RunState, sinks_of
from ignite_tb_ext.control.resume.serialization import as_plain, require_saveable
from ignite_tb_ext.control.resume.sigterm import Sigterm
from ignite_tb_ext.control.resume.store import Store
from ignite_tb_ext.core import Handler, Run, RunEvents, Stage
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.ranks import require_on_all
from ignite_tb_ext.engine.updates import listen_to_updates
from ignite_tb_ext.sinks.sink import SinkGroup, Sinks


class AutoResume(Handler):
    """Saves the run, and at the start of a run continues from the newest valid checkpoint.

    The continued run is bit for bit the uninterrupted one, or a warning says why not. It also saves
    when the run finishes or is terminated, and on SIGTERM, after which it exits with status 143.

    Args:
        directory: Where the checkpoints go. Each run needs its own.
        every: Iterations between checkpoints.
        extra: By name, your own objects that have `state_dict`, such as a scheduler. The engine's
            networks and optimizers and this library's handlers are found without help.
        keep: How many checkpoints to keep.
        sink: Sinks that only your own code logs to, so that their points after the checkpoint
            are hidden too.
        every_updates: Updates between checkpoints, in place of `every`.

    Examples:
        >>> AutoResume("checkpoints").attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> again = create_trainer(model, optimizer, loss_fn)
        >>> AutoResume("checkpoints").attach(again)
        >>> _ = again.on(Events.EPOCH_STARTED)(lambda: print("epoch", again.state.epoch))
        >>> _ = again.run(loader, max_epochs=3)
        epoch 3
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int = 1000,
        extra: Mapping[str, Any] | None = None,
        keep: int = 3,
        sink: Sinks | None = None,
        every_updates: int | None = None,
    ) -> None:
        if not isinstance(extra, Mapping | None):
            raise TypeError("extra must be a dict, such as extra={'scheduler': scheduler}.")
        self.directory = checked_path("directory", directory)
        self.every = positive_int("every", every)
        self.every_updates = optional_count("every_updates", every_updates)
        self.extra = dict(extra or {})
        self.keep = positive_int("keep", keep)
        self.sink = None if sink is None else SinkGroup(sink)
        for name, value in self.extra.items():
            require_saveable(name, value)
        self._ranks = Ranks(Store(self.directory, self.keep))
        self._sigterm = Sigterm()
        self._position = DataPosition(self.every)
        self._state: RunState
        self._given_epoch_length: int | None = None
        self._loaded: dict[str, Any] | None = None  # until the run is back where it was
        self._scheduled = False  # whether to save at the next opportunity
        self._left_at: int | None = None  # the iteration at which the last run ended normally
        self._left_in_epoch = False  # as of the last checkpoint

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
        position, last = self._position, Stage.FLUSH
        new_pass = Events.DATALOADER_STOP_ITERATION | Events.TERMINATE_SINGLE_EPOCH
        self.listen(engine, Events.STARTED, self._load, Stage.RESTORE)
        self.listen(engine, Events.STARTED, self._run_started, last)
        self.listen(engine, Events.EPOCH_STARTED, self._epoch_started, last)
        self.listen(engine, new_pass, position.iter_is_next, last)
        self.listen(engine, Events.GET_BATCH_STARTED, position.before_fetch, last)
        self.listen(engine, Events.GET_BATCH_COMPLETED, position.after_fetch, Stage.PREPARE)
        self.listen(
            engine, Events.EPOCH_COMPLETED | Events.TERMINATE, position.end_fetch, Stage.PREPARE
        )
        self.listen(engine, Events.ITERATION_COMPLETED, self._iteration_completed, Stage.SAVE)
        self.listen(engine, Events.EPOCH_COMPLETED, self._epoch_completed, Stage.SAVE)
        if self.every_updates is not None:
            listen_to_updates(self, engine, self.every_updates, self._schedule)
        self.listen(engine, Events.COMPLETED, self._completed, Stage.SAVE)
        self.listen(engine, Events.COMPLETED | Events.TERMINATE, self._ended, last)
        self.listen(engine, RunEvents.RETURNING, self._leaving, last)

    def unregister(self, engine: Engine) -> None:
        self._sigterm.stop_watching()

    def check(self, engine: Engine) -> None:
        if not networks(engine) and not self.extra:
            raise RuntimeError(
                "AutoResume finds nothing to save. Build the trainer with create_trainer(), attach "
                "StepEventsAdapter(model, optimizer), or pass extra={'model': model, ...}."
            )
        if self.every_updates is not None:
            require_networks(engine, "AutoResume(every_updates=)")
        for network in networks(engine) if world_size() > 1 else ():
            if network.replicas.sharded and network.replicas.everyone.size < world_size():
                raise RuntimeError(
                    f"AutoResume cannot save {network.name!r}, which is sharded over only some of "
                    "the ranks. Save it with torch.distributed.checkpoint."
                )
        require_on_all(self, engine, Group.world())
        self._ranks.from_first(self._ranks.store.require_writable)
        if Run(engine).count == 0 or "_state" not in vars(self):
            self._state = RunState(engine, self.extra)
        self._scheduled = False
        for reason in known_limits(engine, self.extra):
            self._warn_inexact(reason)

    def _load(self, engine: Engine) -> None:
        self._sigterm.watch()
        self._loaded, self._given_epoch_length = None, engine.state.epoch_length
        left_at, self._left_at = self._left_at, None
        if left_at == engine.state.iteration != 0 and not self._left_in_epoch:
            return  # Ignite goes on by itself
        parameters = [p for network in networks(engine) for p in network.model.parameters()]
        if newest := self._ranks.read_newest(parameters):
            try:
                self._adopt(engine, newest[1], keep_live=left_at == newest[1]["iteration"])
            except ValueError as error:
                raise ValueError(
                    f"Cannot resume from {newest[0]}: {str(error).rstrip('.')}. Restore the set-up "
                    "that it was saved with, or give AutoResume a new directory."
                ) from error
        elif engine.state.iteration and Run(engine).count > 1:
            self._warn_inexact(
                "this one broke off before its first checkpoint, so Ignite goes on as best it can, "
                "and skips batches. Make the model and the trainer anew, or lower every="
            )
        sinks_of(engine).rewind(engine.state.iteration)

    def _adopt(self, engine: Engine, saved: dict[str, Any], *, keep_live: bool) -> None:
        state = engine.state
        if keep_live:  # this script goes on, and may have changed things on purpose meanwhile
            saved |= copy.deepcopy(self._state.shared())
            saved["own"] |= copy.deepcopy(self._state.own())
        self._state.require_match(saved)
        if state.epoch_length not in (None, saved["given_epoch_length"], saved["epoch_length"]):
            lengths = saved["epoch_length"], state.epoch_length
            raise ValueError("its epochs had {} batches, and these have {}".format(*lengths))
        self._state.load(saved)
        in_epoch = saved["place"] != "between_epochs"
        state.epoch_length = state.epoch_length or saved["epoch_length"]
        state.iteration, state.epoch = saved["iteration"], saved["epoch"] - in_epoch
        start_epoch_at(engine, saved["batches_into_epoch"] if in_epoch else 0)
        self._loaded = saved
        if keep_live and _is_finished(engine):
            self.warn_once(
                "finished",
                f"This run() trains nothing: the run in {self.directory} has finished. To go on, "
                "raise max_epochs; for another stage, use a new trainer and a new directory.",
            )
        for reason in self._state.differences(saved["own"]):
            self._warn_inexact(reason)

    def _run_started(self, engine: Engine) -> None:
        saved = self._loaded
        if saved is not None and has_stopped_early(self.extra):
            engine.terminate()
        finished = bool(engine.should_terminate) or _is_finished(engine)
        if saved is None or (saved["place"] == "in_epoch" and not finished):
            return
        engine.state.epoch = saved["epoch"]
        if saved["place"] == "end_of_epoch":  # Ignite cannot go through an epoch without a batch
            fire_event(engine, Events.EPOCH_STARTED)
            start_epoch_at(engine, 0)
            self._scheduled = True
            fire_event(engine, Events.EPOCH_COMPLETED)
        else:
            self._return_to(engine, saved, with_data=not finished)

    def _epoch_started(self, engine: Engine) -> None:
        if self._loaded is not None:
            self._return_to(engine, self._loaded, with_data=True)
        if data_iterator(engine) is None:
            self._position.iter_is_next(engine)

    def _return_to(self, engine: Engine, saved: dict[str, Any], *, with_data: bool) -> None:
        """Handlers on `STARTED` and `EPOCH_STARTED` have run a second time, so load once more."""
        self._loaded = None
        self._state.load(saved)
        if with_data and (reason := self._position.restore(engine, saved["own"]["data"])):
            self._warn_inexact(reason)
        set_rng_state(saved["own"]["random"], engine.state.dataloader)

    def _schedule(self, engine: Engine) -> None:
        self._scheduled = True

    def _iteration_completed(self, engine: Engine) -> None:
        state = engine.state
        if not self._sigterm.watching:  # `run` has returned from an interruption since it started
            self._sigterm.watch()
        is_due = state.iteration % self.every == 0 and self.every_updates is None
        if is_due or state.iteration == state.max_iters:
            self._scheduled = True
        if engine.should_terminate_single_epoch and not engine.should_terminate:
            return
        at_end = Run(engine).batches_into_epoch == state.epoch_length
        # At an epoch's end, wait for its handlers, unless they are not going to run.
        place = "end_of_epoch" if at_end else "in_epoch"
        self._save_if(self._scheduled and not at_end, engine, place)

    def _epoch_completed(self, engine: Engine) -> None:
        self._save_if(self._scheduled or _is_finished(engine), engine, "between_epochs")

    def _save_if(self, scheduled: bool, engine: Engine, place: str) -> None:
        """Also save if the run is stopping. If any rank has received SIGTERM, exit afterwards."""
        stop = self._ranks.any(self._sigterm.received)
        if scheduled or stop or engine.should_terminate:
            self._save(engine, place)
        if stop:
            self._sigterm.exit()

    def _completed(self, engine: Engine) -> None:
        if self._sigterm.received:  # during the last handlers; all is saved already
            self._sigterm.exit()

    def _ended(self, engine: Engine) -> None:
        self._left_at = engine.state.iteration
        self._position.release_iterator()

    def _leaving(self, engine: Engine) -> None:
        """A SIGTERM to the whole job kills the loader's workers, and with them the next fetch."""
        fetching, self._position.is_fetching = self._position.is_fetching, False
        if self._sigterm.received and fetching and world_size() == 1:
            if Run(engine).batches_into_epoch:
                self._save(engine, "in_epoch")
            self._sigterm.exit()
        self._sigterm.stop_watching()

    def _save(self, engine: Engine, place: str) -> None:
        state, self._scheduled, self._left_in_epoch = engine.state, False, False
        if self._state.has_gained_groups():
            self._warn_inexact(
                "an optimizer has gained a parameter group, and a restart without it will be "
                "refused. Make all groups before the run, and unfreeze their parameters later"
            )
        for name in self._state.moved_scalars():
            self._warn_inexact(
                f"the model's {name!r} began on the CPU and has moved to the device, where a "
                "restart would not put it. Register it as a buffer, or create it on the device"
            )
        sinks_of(engine).flush()  # so that no curve has a gap before the checkpoint
        try:
            with self._ranks.together():
                shared = self._state.shared() | {
                    "iteration": state.iteration,
                    "epoch": state.epoch,
                    "place": place,
                    "batches_into_epoch": Run(engine).batches_into_epoch,
                    "epoch_length": state.epoch_length,
                    "given_epoch_length": self._given_epoch_length,
                }
                own = self._state.own() | {
                    "data": as_plain(self._position.state_dict(engine)),
                    "random": rng_state(state.dataloader),
                }
            self._ranks.write(state.iteration, shared, own)
            self._left_in_epoch = place != "between_epochs"
        except Exception as error:
            subject = f"AutoResume could not save iteration {state.iteration}; older files are kept"
            self.warn_of_error(subject, error)

    def _warn_inexact(self, reason: str) -> None:
        self.warn_once(reason, f"A resumed run will not be exactly the same run: {reason}.")


def _is_finished(engine: Engine) -> bool:
    state = engine.state
    if state.max_iters is not None:
        return state.iteration >= state.max_iters
    return state.epoch >= (state.max_epochs or 0)
