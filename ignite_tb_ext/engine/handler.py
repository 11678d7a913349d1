"""The base of every handler."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, ref

from ignite.engine import Engine, RemovableEventHandle
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.attachments import attachments
from ignite_tb_ext.engine.order import Listener, Stage, arrange, arrange_iterations


class Handler:
    """Something that attaches to an engine in one line, and comes off again without a trace.

    A subclass adds its callbacks in `register`, and may override the other steps of the life
    cycle: `check`, `reset` and `unregister`. It keeps each constructor argument in an attribute of
    the same name, from which its `repr` is made.

    Examples:
        >>> class CountUpdates(Handler):
        ...     def register(self, engine):
        ...         self.listen(engine, StepEvents.UPDATE_COMPLETED, self.count)
        ...     def reset(self, engine):
        ...         self.updates = 0
        ...     def count(self, engine):
        ...         self.updates += 1
        >>> counter = CountUpdates()
        >>> counter.attach(trainer)
        >>> _ = trainer.run(loader)
        >>> counter.updates
        4
    """

    # Whether one instance may serve several engines at once: only if it keeps no state.
    _shareable: ClassVar[bool] = False
    # Whether it is part of how a step is computed, and so takes part in a learning-rate sweep.
    _shapes_step: ClassVar[bool] = False
    # Whether its `_prepare` may give an engine its step events.
    _brings_network: ClassVar[bool] = False
    _latest_engine: ref[Engine] | None = None

    def attach(self, engine: Engine) -> None:
        """Start working on `engine`, before or during its run."""
        self._attach(engine, self.register)

    def detach(self, engine: Engine) -> None:
        """Stop working on `engine`. Like Ignite's metrics, does nothing if it is not attached."""
        if self.is_attached(engine):
            self.unregister(engine)
            self._remove(engine)

    def is_attached(self, engine: Engine) -> bool:
        return engine in self._listeners

    def register(self, engine: Engine) -> None:
        """Add this handler's callbacks, with `listen`."""

    def unregister(self, engine: Engine) -> None:
        """Undo whatever `listen` does not know about, such as hooks on modules."""

    def check(self, engine: Engine) -> None:
        """Raise if the set-up is wrong. Called as each run starts, with all handlers attached."""

    def reset(self, engine: Engine) -> None:
        """Forget the last run. Called when a run starts from iteration 0."""

    def listen(
        self,
        engine: Engine,
        event: Any,
        callback: Callable[[Engine], object],
        stage: Stage = Stage.CONTROL,
        *,
        every: int = 1,
        when: Callable[[Engine], object] | None = None,
    ) -> None:
        """Call `callback(engine)` on `event`, at `stage`.

        Only if the engine's iteration is a multiple of `every`, and `when(engine)` is true.
        """
        listener = Listener(callback, stage, self._tie_break(), self, when, every)
        self._listeners[engine].append((listener, engine.add_event_handler(event, listener)))

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self).__init__).parameters
        shown = [
            f"{name}={_brief(value)}"
            for name, value in self._arguments().items()
            if name not in defaults or _brief(value) != _brief(defaults[name].default)
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _arguments(self) -> dict[str, Any]:
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def _tie_break(self) -> str:
        """Orders handlers within a stage by what they are, not by when they were attached."""
        return type(self).__name__

    def _prepare(self, engine: Engine) -> None:
        """Finish setting up as a run starts, before any `check`. May attach other handlers."""

    @property
    def _listeners(self) -> WeakKeyDictionary[Engine, list[tuple[Listener, RemovableEventHandle]]]:
        # Made on first use, so that a subclass need not call a base constructor.
        if "_by_engine" not in vars(self):
            vars(self)["_by_engine"] = WeakKeyDictionary()
        return vars(self)["_by_engine"]  # type: ignore[no-any-return]

    @property
    def _engine(self) -> Engine | None:
        """The engine that this handler is attached to."""
        return self._latest_engine() if self._latest_engine else None

    def _require_engine(self) -> Engine:
        engine = self._latest_engine() if self._latest_engine else None
        if engine is None:
            name = type(self).__name__
            raise RuntimeError(f"This {name} has no engine. Call its attach(trainer) first.")
        return engine

    def _move_to(self, engine: Engine | None) -> None:
        """Be on `engine`, and on no other."""
        if self._engine is not None and self._engine is not engine:
            self.detach(self._engine)
        if engine is not None and not self.is_attached(engine):
            self.attach(engine)

    def _attach(self, engine: Engine, register: Callable[[Engine], None]) -> None:
        self._refuse_bad_engine(engine)
        attached = attachments(engine)
        self._listeners[engine], self._latest_engine = [], ref(engine)
        attached.set_handlers([*attached.handlers, self])
        running = _compat.is_running(engine)
        try:
            register(engine)
            if running and not attached.starting:
                self._prepare(engine)
                self.check(engine)
                self.reset(engine)
        except BaseException:
            with suppress(Exception):  # it may not have got as far as what it would undo
                self.unregister(engine)
            self._remove(engine)
            raise
        arrange(engine, but=engine.last_event_name if running else None)

    def _refuse_bad_engine(self, engine: Engine) -> None:
        name = type(self).__name__
        if not isinstance(engine, Engine):
            raise TypeError(
                f"{name}.attach needs an Ignite Engine, got {type(engine).__name__}. "
                "Pass the trainer or the evaluator."
            )
        if self.is_attached(engine):
            raise ValueError(
                f"This {name} is already attached to this engine. Attach it once, or call "
                "detach(engine) first."
            )
        if self._listeners and not self._shareable:
            raise ValueError(
                f"This {name} is already attached to another engine, and keeps state about it. "
                f"Make a second {name}, or detach this one first."
            )

    def _remove(self, engine: Engine) -> None:
        for listener, handle in self._listeners.pop(engine):
            listener.removed = True
            handle.remove()
        arrange_iterations(engine)  # there, Ignite cannot remove a listener by itself
        attached = attachments(engine)
        attached.set_handlers(each for each in attached.handlers if each is not self)
        self._latest_engine = next(map(ref, self._listeners), None)


def _brief(value: Any) -> str:
    """A `repr` that does not spell out a model, an optimizer or a batch."""
    if isinstance(value, Tensor):
        return f"Tensor{list(value.shape)}"
    if isinstance(value, nn.Module | Optimizer):
        return type(value).__name__
    if inspect.isroutine(value):
        return str(value.__name__)
    if type(value) in (list, tuple):
        items = [_brief(item) for item in value[:8]] + ["..."] * (len(value) > 8)
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(items))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_brief(item)}" for key, item in value.items()) + "}"
    text = repr(value)
    return type(value).__name__ if " at 0x" in text or len(text) > 200 else text
