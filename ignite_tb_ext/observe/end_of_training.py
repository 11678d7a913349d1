"""How an observer of an evaluator acts when the trainer is done."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events

from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.order import Stage


class EndOfTraining(Handler):
    """Stands on the trainer for `owner`, whose state is saved with the trainer's.

    Args:
        owner: An observer with `state_dict` and `load_state_dict`.
        finish: Called as training ends, however it does short of an exception.
        forget: Called as a new run starts.
    """

    def __init__(
        self, owner: Any, finish: Callable[[Engine], None], forget: Callable[[], None] | None = None
    ) -> None:
        self._owner, self._finish, self._forget = owner, finish, forget

    @property
    def name(self) -> str:
        """Tells several apart, in the order of handlers and in a checkpoint."""
        return f"{type(self._owner).__name__} {getattr(self._owner, '_table_tag', '')}".strip()

    def register(self, engine: Engine) -> None:
        self.listen(engine, Events.COMPLETED, self._finish, Stage.REPORT)
        self.listen(engine, Events.TERMINATE, self._finish, Stage.REPORT, when=_skips_completed)

    def reset(self, engine: Engine) -> None:
        if self._forget is not None:
            self._forget()

    def state_dict(self) -> dict[str, Any]:
        return dict(self._owner.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._owner.load_state_dict(state)

    def _tie_break(self) -> str:
        return self.name


def _skips_completed(engine: Engine) -> bool:
    return engine.should_terminate == "skip_completed"
