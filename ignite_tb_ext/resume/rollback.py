"""Restarting a run from an earlier checkpoint, inside its own call of `run`."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NoReturn

from ignite.engine import Engine, Events

from ignite_tb_ext._compat.ignite_compat import (
    QuietExit,
    forget_run,
    start_over_data,
)
from ignite_tb_ext.core import Handler, Run, Stage
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.listeners import users_entries
from ignite_tb_ext.core.settings import is_built_in
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.evaluators import engines_used_by
from ignite_tb_ext.engine.isolation.preserve import restore_point
from ignite_tb_ext.engine.isolation.scratch import SILENT
from ignite_tb_ext.resume.auto_resume import AutoResume
from ignite_tb_ext.resume.logs import sinks_of
from ignite_tb_ext.resume.search import all_handlers, lists_of_incidents
from ignite_tb_ext.state.snapshot import Snapshot

_PLACE = ("iteration", "epoch", "max_epochs", "max_iters", "epoch_length", "dataloader")


class _Abandoned(QuietExit):
    """Ends one attempt. Its argument is what to raise then, if anything."""


class Rollback:
    """Stands in for the engine's `run`, so that it can call that again.

    A checkpoint holds only what has changed by its time. So the state from before the run is kept
    in memory and restored first, and the process is then as a restarted one would be.

    Attributes:
        continued_at: The iteration at which this call has taken over from an earlier one, or 0.
    """

    def __init__(self, owner: Handler, engine: Engine) -> None:
        self._owner, self._name = owner, type(owner).__name__
        self._own_run = vars(engine).get("run")
        self._start: Snapshot | None = None
        self._handlers: dict[str, Any] | None = None  # as this call began, if it continues one
        self._data: Any = None
        self._is_wrapped, self.continued_at = False, 0
        vars(engine)["run"] = partial(self._run, engine, engine.run)
        owner.listen(engine, Events.STARTED, self._note_start, Stage.PREPARE)

    def remove(self, engine: Engine) -> None:
        vars(engine).pop("run", None)
        if self._own_run is not None:
            vars(engine)["run"] = self._own_run

    def check(self, engine: Engine) -> None:
        found = Run(engine).handlers(AutoResume)
        if not found:
            raise RuntimeError(f"{self._name} needs checkpoints. Attach AutoResume(directory) too.")
        if isinstance(engine.state.dataloader, Iterator):
            raise ValueError(
                f"{self._name} goes through the data again, which an iterator does not allow. Pass "
                "a DataLoader, or an object whose __iter__ starts from the beginning."
            )
        self._resume = found[0]

    @property
    def latest(self) -> int:
        """The iteration of the latest checkpoint that has been begun."""
        return self._resume.begun

    def saved(self) -> list[int]:
        """The iterations of the checkpoints that are there. All ranks must call this."""
        self._resume.wait()
        return list(self._resume.ranks.from_first(self._resume.ranks.store.iterations))

    def has_stopped_early(self) -> bool:
        return self._resume.has_stopped_early()

    def protect(self, *iterations: int | None) -> None:
        self._resume.ranks.store.protected = iterations

    def read(self, name: str) -> dict[str, Any]:
        ranks = self._resume.ranks
        return dict(ranks.from_first(lambda: ranks.store.read_json(name)))

    def write(self, name: str, value: Mapping[str, Any]) -> None:
        self._resume.ranks.from_first(lambda: self._resume.ranks.store.write_json(name, value))

    def abandon_run(
        self, engine: Engine, iteration: int, error: Exception | None = None
    ) -> NoReturn:
        """Delete the checkpoints after this iteration, and go on from it; or raise `error`."""
        is_start = iteration == self.continued_at and error is None
        self._resume.take_back(iteration, self._handlers if is_start else None)
        if self._start is None:  # as after `interrupt`
            raise error or RuntimeError(
                f"The run has been taken back to {iteration}. Run it again."
            )
        if not (iteration or attachments(engine).earlier.iterations):
            sinks_of(engine).call_each(lambda sink: sink.start_over())
        engine.logger = SILENT  # Ignite would report an exception
        raise _Abandoned(error)

    def _note_start(self, engine: Engine) -> None:
        if self._is_wrapped:
            ours = (h for h in Run(engine).handlers(Handler) if h is not self._owner)
            handlers = [h for h in ours if h.shapes_step or isinstance(h, Control)]
            handlers += [h for h in all_handlers(engine) if not is_built_in(h)]
            entries = chain.from_iterable(map(users_entries, engines_used_by(engine)))
            own = [partial(entry[0], *entry[1], **entry[2]) for entry in entries]
            things = *handlers, *own, *self._resume.other_objects()
            self._start = restore_point(engine, *things, spared=lists_of_incidents(engine))
        if self._is_wrapped and not attachments(engine).is_taken_back:
            self._data = engine.state.dataloader
            self._handlers = self._resume.handlers_if_continued(engine)
            self.continued_at = 0 if self._handlers is None else engine.state.iteration

    def _run(self, engine: Engine, run: Any, *args: Any, **kwargs: Any) -> Any:
        place = {name: getattr(engine.state, name) for name in _PLACE}
        logger, left = engine.logger, attachments(engine).left
        try:
            while True:
                self._is_wrapped = True
                try:
                    return run(*args, **kwargs)
                except _Abandoned as abandoned:
                    error = abandoned.args[0]
                engine.logger = logger
                assert self._start is not None
                self._start.close()
                if error is not None:
                    raise error
                vars(engine.state).update(place)
                attachments(engine).left, attachments(engine).is_taken_back = left, True
                forget_run(engine)
                start_over_data(engine)
                kwargs |= {} if args else {"data": self._data}  # `set_data` may have given it
        finally:
            engine.logger, self._start, self._is_wrapped = logger, None, False
            attachments(engine).is_taken_back, self._handlers = False, None
