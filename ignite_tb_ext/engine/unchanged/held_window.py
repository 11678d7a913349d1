"""A window whose gradients are kept out of the script's reach between its backward passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ignite_tb_ext.engine import gradients
from ignite_tb_ext.engine.step import SkipReason, Step
from ignite_tb_ext.engine.unchanged.passes import copies_of_gradients, set_gradients
from ignite_tb_ext.engine.window import Window


class Held(NamedTuple):
    fields: dict[str, Any]
    gradients: dict[Tensor, Tensor]


class HeldWindow:
    """Lets a script clip and clear `.grad` as it likes.

    Any pass may be the batch's last, so after each the script is shown what it would update with.
    Only its call of `optimizer.step()` tells that the passes count. Until then they are `pending`,
    and if the script clears them, the window goes back to what is `kept`.

    Attributes:
        kept: The window before this batch. None if it was empty.
        pending: The window with this batch's passes so far.
        is_full: Whether the window has been closed after those.
        skip_reason: Then, why its update must be skipped.
        is_due: Whether the optimizers may step.
        doubt: Why the pending passes would give a wrong update.
    """

    def __init__(self, window: Window) -> None:
        self._window = window
        self.clear()

    def clear(self) -> None:
        self.kept: Held | None = None
        self.pending: Held | None = None
        self.skip_reason: SkipReason | None = None
        self.doubt: str | None = None
        self.is_full = self.is_due = False
        self._closed = self._window.closed

    def take_back(self) -> None:
        """Put the window's gradients into `.grad`, for a backward pass."""
        if self.pending is None:
            self._closed, self.is_due, self.doubt = self._window.closed, False, None
            self._put(self.kept, copy=True)
        else:
            self._put(self.pending, copy=False)

    def hand_over(self, step: Step, scale: float, *, may_close: bool) -> None:
        """Leave the true gradients so far in `.grad`, times the `scale` of the script's scaler."""
        window = self._window
        self.pending = self.held()
        self.is_full = window.batches >= window.size or (step.closes_window and may_close)
        self.skip_reason = window.close(step, step.iteration) if self.is_full else None
        gradients.multiply(self._parameters, scale / (1 if self.is_full else window.loss_scale))

    def commit(self) -> None:
        self.kept, self.pending = None if self.is_full else self.pending, None
        self.is_due = self.is_full and self.skip_reason is None

    def roll_back(self) -> None:
        with gradients.set_aside(self._parameters):
            self._put(self.kept, copy=False)
        self._window.closed, self.pending = self._closed, None

    def held(self) -> Held:
        """The window as it is, with its gradients in `.grad`."""
        return Held(_copied(vars(self._window)), copies_of_gradients(self._parameters))

    @contextmanager
    def showing(self, held: Held | None) -> Iterator[None]:
        """For a block, the window and `.grad` are those of `held`."""
        now = dict(vars(self._window))
        with gradients.set_aside(self._parameters):
            self._put(held, copy=False)
            try:
                yield
            finally:
                vars(self._window).update(now)

    @property
    def _parameters(self) -> list[Tensor]:
        return list(self._window.network.parameters.values())

    def _put(self, held: Held | None, *, copy: bool) -> None:
        if held is None:
            self._window.start_over()
            return
        settings = {"averages_late": self._window.averages_late}
        vars(self._window).update(_copied(held.fields), **settings)
        own = {p: g.clone() for p, g in held.gradients.items()} if copy else held.gradients
        set_gradients(self._parameters, own)


def _copied(fields: dict[str, Any]) -> dict[str, Any]:
    buffers = [
        replace(buffer, gradients={p: g.clone() for p, g in buffer.gradients.items()})
        for buffer in fields["buffers"]
    ]
    lists = {"losses": list(fields["losses"]), "entries": list(fields["entries"])}
    return fields | lists | {"buffers": buffers}
