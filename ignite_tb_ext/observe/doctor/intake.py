"""What the doctor notes on every iteration, without tensor work, and reads when it examines."""

import math
from collections.abc import Callable
from statistics import fmean
from time import perf_counter, thread_time
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor

from ignite_tb_ext.engine.batches import batch_size
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.observe.doctor.signals import MEMORY, LossCurve, Signals, remember
from ignite_tb_ext.observe.losses import Loss, counted, losses_of, stacked

_GUESSING = 2.0  # the cross-entropy of a guess among a few classes


class Intake:
    """Losses, evaluations and timings since the last examination.

    Attributes:
        unread: By name: the iteration, the batch's size, and the loss with its weight.
        evaluations: The iteration, the number of batches, and the validation loss.
    """

    def __init__(self, transform: Callable[[Any], Any] | None) -> None:
        self.unread: dict[str, list[tuple[int, int, Loss]]] = {}
        self.evaluations: list[tuple[int, int, float]] = []
        self._transform = transform
        self._timings: list[tuple[float, float, float]] = []
        self._asked: float | None = None
        self._got: tuple[float, float, float] | None = None

    def clear(self) -> None:
        self.unread, self.evaluations, self._timings = {}, [], []

    def note_losses(self, engine: Engine) -> None:
        labels = _labels(engine)
        size = (batch_size(engine.state.batch) if labels is None else labels.shape.numel()) or 1
        for name, loss in losses_of(engine, self._transform).items():
            if self._transform is not None or "loss" in name.lower():  # an accuracy should rise
                self.unread.setdefault(name, []).append((engine.state.iteration, size, loss))

    def fetch_starts(self, engine: Engine) -> None:
        self._asked = perf_counter()

    def fetch_ends(self, engine: Engine) -> None:
        now = perf_counter()
        self._got = None if self._asked is None else (now - self._asked, now, thread_time())

    def work_ends(self, engine: Engine) -> None:
        if self._got is not None:
            wait, start, cpu = self._got
            self._timings.append((wait, perf_counter() - start, thread_time() - cpu))
        self._asked = self._got = None

    def read_into(self, signals: Signals, engine: Engine) -> int | None:
        """Returns the first iteration whose loss was not finite. Every rank must call this."""
        signals.iteration, bad = engine.state.iteration, []
        for curve in signals.losses.values():
            curve.fresh = 0
        unread, self.unread = self.unread, {}
        for name, rows in sorted(unread.items()):
            curve = signals.losses.setdefault(name, LossCurve())
            values = counted(stacked([loss for _, _, loss in rows]))
            for (iteration, size, _), value in zip(rows, values, strict=True):
                if value is not None:
                    curve.add(iteration, value, size)
                    bad += [] if math.isfinite(value) else [iteration]
            if _labels(engine) is not None:  # a model that starts out trained has low first losses
                curve.scale = max(curve.scale, _GUESSING)
        self._read_evaluations(signals)
        signals.timings = (signals.timings + self._timings)[-MEMORY:]
        self._timings = []
        for network in networks(engine):
            ends = (StepEvents.UPDATE_COMPLETED, StepEvents.UPDATE_SKIPPED)
            attempts = sum(network._counts[each.value] for each in ends)
            series = signals.networks[network.name].attempts
            if not series or series[-1][1][0] != attempts:
                counts = attempts, int(network._skipped), network._loss_scale()
                remember(series, signals.iteration, counts)
        return min(bad, default=None)

    def state_dict(self) -> dict[str, Any]:
        unread = {
            name: [(at, size, (float(loss[0]), float(loss[1]))) for at, size, loss in rows]
            for name, rows in self.unread.items()
        }
        return {"unread": unread, "evaluations": list(self.evaluations)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unread = {name: list(rows) for name, rows in state["unread"].items()}
        self.evaluations = list(state["evaluations"])

    def _read_evaluations(self, signals: Signals) -> None:
        evaluations, self.evaluations = self.evaluations, []
        curve = signals.main_loss()
        if curve is None or signals.validation is None:
            return
        for iteration, length, loss in evaluations:
            rows = zip(curve.iterations, curve.values, strict=True)
            before = [value for at, value in rows if at <= iteration and math.isfinite(value)]
            if before and math.isfinite(loss):
                series = signals.validation.setdefault(length, [])
                series.append((iteration, loss, fmean(before[-50:])))


class OnEvaluations(Handler):
    """The doctor's ear on an evaluator."""

    def __init__(self, callback: Callable[[Engine], None]) -> None:
        self._callback = callback

    def register(self, engine: Engine) -> None:
        self.listen(engine, Events.COMPLETED, self._callback, Stage.REPORT)


def _labels(engine: Engine) -> Tensor | None:
    """The batch's target, if that is classes or tokens."""
    target, batch = getattr(getattr(engine.state, "step", None), "target", None), engine.state.batch
    if target is None and isinstance(batch, tuple | list) and len(batch) > 1:
        target = batch[-1]
    return target if isinstance(target, Tensor) and target.dtype == torch.int64 else None
