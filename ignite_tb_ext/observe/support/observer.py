"""The base of handlers that only watch."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from itertools import chain
from typing import Any, ClassVar

import torch
from ignite.engine import CallableEventWithFilter, Engine, Events, EventsList

from ignite_tb_ext._checks import optional_count
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.lockstep import any_collective_in_lockstep
from ignite_tb_ext._torch.rng import seed_everything
from ignite_tb_ext.core import Handler, Run, RunEvents, Stage, StepEvents
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.links import named_engine
from ignite_tb_ext.core.listeners import Listener
from ignite_tb_ext.core.settings import is_built_in
from ignite_tb_ext.engine.cadence import listen_to_updates
from ignite_tb_ext.engine.isolation.preserve import (
    models_used_by,
    preserve_state,
    state_used_by,
)
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.ranks import with_all_ranks
from ignite_tb_ext.observe.support.crash import log_crash
from ignite_tb_ext.sinks.sink import SinkGroup, Sinks


class Observer(Handler):
    """A handler that logs when it is due. A subclass implements `observe`.

    `observe`, and any other callback that is given to `listen`, runs inside a lazy
    `preserve_state`, so it may draw random numbers and run the model. An exception in it becomes
    one warning, and training goes on. The sinks are flushed before `run` returns, and
    are told of an exception that ends it.

    Args:
        sink: A sink, or a list of them. `self.sink` logs to them all.
        every: Iterations from one `observe` to the next; None for each end of an epoch.
        every_updates: Updates from one `observe` to the next, in place of `every`.

    Attributes:
        observe_event: Where `observe` is called by default, if not at the end of an iteration or
            an epoch.
        observe_stage: Its stage there.
        sink_is_optional: Whether `sink` may be None.

    Notes:
        - Values are combined over the model's data-parallel ranks: DDP's `process_group`, or the
          mesh that `fully_shard` was given. Tensor-parallel ranks share a batch. Without a wrapper
          or a mesh, each rank trains its own model, and observers average over all ranks. Ignite's
          metrics and `WeightedMean` always reduce over all. torch's private `replicate()` is not
          recognised.
        - Before a collective, the ranks meet in the process group's store, which has a timeout and
          does not use the GPU. If the others do not come, a handler waits once: 5 seconds during
          the training of a wrapped or sharded model, 20 during any other, and otherwise half of the
          process group's timeout, with a warning after 20 seconds.
        - Calling a DDP model that has buffers is a collective. In an observer on rank 0 only, call
          its `.module`.
        - If an observer raises on one rank, all ranks skip that record, with a warning. From torch
          2.9 on, that also covers its own collectives, such as `full_tensor()`, unless it is
          `@side_effect_free`.
        - `.grad` can be read throughout a callback. What a callback changes in the model is undone,
          weights and attributes included, so keep your data on the observer. A weight is copied
          only if it is written to. A hook that it registers stays.
        - Random numbers on the CPU follow from torch's seed and the iteration, so a resumed run
          draws the same ones.
        - Restoring the state takes several milliseconds on a large model. To avoid that in a
          callback that neither draws random numbers nor runs the model, decorate it with
          `@side_effect_free`.
        - With several networks, `every_updates` counts the one that is updated least, and each is
          observed at its next update.

    Examples:
        >>> class BatchMean(Observer):
        ...     def observe(self, engine):
        ...         self.sink.scalar("mean", engine.state.batch[0].mean(), self.iteration(engine))
        >>> BatchMean(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [step for step, _ in sink.scalars["mean"]]
        [2, 4]
    """

    is_base = True
    observe_event: ClassVar[Any] = None
    observe_stage: ClassVar[Stage] = Stage.REPORT
    sink_is_optional: ClassVar[bool] = False

    def __init__(
        self, sink: Sinks | None, *, every: int | None = None, every_updates: int | None = None
    ) -> None:
        self.sink = SinkGroup(sink, optional=self.sink_is_optional)
        self.every = optional_count("every", every)
        self.every_updates = optional_count("every_updates", every_updates)
        self._is_on_step_event = False
        self._first_trainer: weakref.ref[Engine] | None = None
        # The models and generators that the step function uses, found once for each run.
        self._in_use: weakref.WeakKeyDictionary[Engine, list[Any]]
        self._in_use = weakref.WeakKeyDictionary()

    def attach(self, engine: Engine, event: Any = None) -> None:
        """Start observing `engine`; on an Ignite `event`, filtered or not, in place of `every`."""
        self._attach(engine, partial(self._register_with, event))

    def observe(self, engine: Engine) -> None:
        """Log to `self.sink`."""
        raise NotImplementedError(f"{type(self).__name__} must implement observe(self, engine)")

    def iteration(self, engine: Engine) -> int:
        """The step to log at: the trainer's iteration, also on an evaluator that it runs."""
        return Run(engine).iteration

    def check(self, engine: Engine) -> None:
        run = self._run_of(engine)
        if run.trainer is not None:
            self._first_trainer = self._first_trainer or weakref.ref(run.trainer)
        # A sink that is closed in mid-run, or was an earlier trainer's, is only a warning.
        is_reused = self._first_trainer is not None and self._first_trainer() is not run.trainer
        if not run.is_mid_training and not is_reused:
            self.sink.require_open()
        if self.every_updates is not None:
            require_networks(engine, f"{type(self).__name__}(every_updates=)")
        if self._is_on_step_event:
            require_networks(engine, self)

    def schedule_observe(self, engine: Engine, event: Any) -> None:
        """Have `observe` called on the `event` that `attach` was given, or by default if None."""
        every, kind = 1, type(self)
        if kind.observe is Observer.observe and kind.register is not Handler.register:
            return  # it has only callbacks of its own
        if event is None and self.every_updates is not None:
            ahead = self.observe_event == Events.ITERATION_STARTED  # it prepares for the step
            stage = Stage.REPORT if ahead else self.observe_stage
            listen_to_updates(self, engine, self.every_updates, self.observe, stage, ahead=ahead)
            return
        if event is None:
            usual = Events.EPOCH_COMPLETED if self.every is None else Events.ITERATION_COMPLETED
            event, every = self.observe_event or usual, self.every or 1
        self.listen(engine, event, self.observe, self.observe_stage, every=every)

    def _run_of(self, engine: Engine) -> Run:
        return Run(engine, named_engine(self, "trainer"))

    def _add_listener(self, engine: Engine, event: Any, listener: Listener) -> None:
        callback = listener.callback
        if inspect.isgeneratorfunction(inspect.unwrap(callback)):
            raise TypeError(
                f"A callback of {type(self).__name__} has a yield, so its body would never run. "
                "Take that out. To go on after the update, observe_gradients may return a function."
            )
        if not (is_built_in(callback) or getattr(callback, "is_side_effect_free", False)):
            callback = wraps(callback, updated=())(partial(self._call_preserved, callback))
        if world_size() > 1:
            callback = wraps(callback, updated=())(partial(self._call_in_lockstep, callback))
        listener = replace(listener, callback=callback, on_error=self._count_as_dropped)
        super()._add_listener(engine, event, listener)

    def _call_in_lockstep(self, callback: Callable[[Engine], object], engine: Engine) -> None:
        with with_all_ranks(self, engine, self.iteration(engine)):
            callback(engine)

    def _call_preserved(self, callback: Callable[[Engine], object], engine: Engine) -> None:
        engines = list(filter(None, (engine, self._run_of(engine).trainer)))
        if engine not in self._in_use:
            used = (*map(models_used_by, engines), *map(state_used_by, engines))
            self._in_use[engine] = list(chain(*used))
        loaders = (known.state.dataloader for known in engines)
        trained = chain(*map(networks, engines))
        with preserve_state(*self._in_use[engine], *trained, *loaders, lazily=True):
            # Or it would draw the same each time from a generator that training does not use.
            iterations = (known.state.iteration for known in engines)
            seed_everything(hash((torch.initial_seed(), *iterations)) % 2**32)
            with any_collective_in_lockstep():
                callback(engine)

    def _count_as_dropped(self, engine: Engine, error: Exception) -> None:
        for sink in SinkGroup(self.sink).members:
            sink.dropped += 1
        self.warn_of_error(
            f"{type(self).__name__} could not log at step {self.iteration(engine)}", error
        )

    def _tell_sinks_of_start(self, engine: Engine) -> None:
        is_long = (engine.state.max_epochs or 1) > 1 or engine.state.max_iters is not None
        if (networks(engine) or is_long) and not attachments(engine).is_nested:
            SinkGroup(self.sink).call_each(lambda sink: sink.begin(Run(engine).iteration))

    def _flush(self, engine: Engine) -> None:
        self._in_use.pop(engine, None)
        log_crash(engine, SinkGroup(self.sink))
        if not self._run_of(engine).is_mid_training:
            self.sink.flush()

    def _register_with(self, event: Any, engine: Engine) -> None:
        events = list(event) if isinstance(event, EventsList) else [] if event is None else [event]
        for single in events:
            if not isinstance(single, CallableEventWithFilter | str):
                raise TypeError(
                    f"event must be an Ignite event, got {single!r}. Pass one such as "
                    "Events.EPOCH_COMPLETED or Events.ITERATION_COMPLETED(every=10)."
                )
            if single == Events.EXCEPTION_RAISED:
                raise ValueError(
                    "Ignite swallows every exception once a handler has been on EXCEPTION_RAISED. "
                    "Choose another event."
                )
        self._is_on_step_event = any(single in tuple(StepEvents) for single in events)
        self.register(engine)
        self.schedule_observe(engine, event)
        self.listen(engine, Events.STARTED, self._tell_sinks_of_start, Stage.WINDOW)
        self.listen(engine, RunEvents.RETURNING, self._flush, Stage.FLUSH)
