"""What the doctor notes on every iteration, without tensor work, and reads when it examines."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._torch.batches import inputs_and_target
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.core.attachments import handlers_of
from ignite_tb_ext.doctor.series import FOLLOWING, MEMORY, LossCurve, remember
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.engine.loss_buffer import LossBuffer
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.observe.support.step_clock import StepClock
from ignite_tb_ext.state.fields import Stateful, saved, stored

_GUESSING = 2.0  # the cross-entropy of a guess among a few classes


class Collector(Stateful):
    """Losses, evaluations and timings since the last examination.

    Attributes:
        losses: With the number of items in each batch.
        evaluations: The iteration, the number of batches, and the validation loss.
    """

    evaluations: list[tuple[int, int, float]] = saved([])
    _rates: list[float] = saved([])  # of the first group: the latest, and the highest so far

    def __init__(self, transform: Callable[[Any], Any] | None) -> None:
        self.losses = LossBuffer(transform)
        self.losses.with_others = False
        self.is_left_out: Callable[[], bool] = bool
        self.clock = StepClock(with_cpu_time=True)
        self._wait: float | None = None  # of a batch whose work has not been timed yet

    @property
    def is_full(self) -> bool:
        """Whether a loss has as many unread values as its curve remembers."""
        return any(len(rows) >= MEMORY for rows in self.losses.unread.values())

    def note_losses(self, engine: Engine) -> None:
        if self.is_left_out():
            return
        labels = _labels(engine)
        size = (batch_size(engine.state.batch) if labels is None else labels.numel()) or 1
        for name in self.losses.collect(engine, size):
            if self.losses.output_transform is None and "loss" not in name.lower():
                del self.losses.unread[name]  # an accuracy should rise

    def note_rate(self, engine: Engine, signals: Signals) -> None:
        """Note if the learning rate has gone back up. One that is a tensor is not read."""
        for network in handlers_of(engine, Network)[:1]:
            if isinstance(rate := network.optimizers[0].param_groups[0].get("lr"), float):
                last, peak = self._rates or (rate, rate)
                self._rates = [rate, max(rate, peak)]
                if 2 * last < rate <= 2 * peak:
                    signals.restarts = [*signals.restarts[-16:], engine.state.iteration]

    def read_into(self, signals: Signals, engine: Engine) -> int | None:
        """Returns the first iteration whose loss was not finite. Every rank must call this."""
        signals.iteration, bad = engine.state.iteration, []
        signals.epochs = engine.state.epoch, engine.state.max_epochs
        for curve in signals.losses.values():
            curve.fresh = 0
        for name in sorted(self.losses.unread):
            curve = signals.losses.setdefault(name, LossCurve())
            for iteration, size, value in self.losses.take(name)():
                if value is not None:
                    curve.add(iteration, value, size)
                    bad += [] if math.isfinite(value) else [iteration]
                    if (iteration - FOLLOWING) % (engine.state.epoch_length or math.inf) == 0:
                        curve.note_epoch(iteration - FOLLOWING + 1)
            if _labels(engine) is not None:  # a model that starts out trained has low first losses
                curve.scale = max(curve.scale, _GUESSING)
        self.losses.unread = {}
        self._read_evaluations(signals)
        for activity, _, seconds, busy in self.clock.take():
            if activity == "work" and self._wait is not None:
                signals.timings.append((self._wait, seconds, busy))
            self._wait = seconds if activity == "fetch" else None
        del signals.timings[:-MEMORY]
        for network in networks(engine):
            attempts, series = network.attempted_updates, signals.networks[network.name].attempts
            if not series or series[-1][1][0] != attempts:
                counts = attempts, int(network.skipped_updates), network.loss_scale
                remember(series, signals.iteration, counts)
        return min(bad, default=None)

    def state_dict(self) -> dict[str, Any]:
        unread = {name: self.losses.as_numbers(name) for name in self.losses.unread}
        return super().state_dict() | {"unread": unread}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.losses.unread = stored(state.get("unread", {}))

    def _read_evaluations(self, signals: Signals) -> None:
        evaluations, self.evaluations = self.evaluations, []
        curve = signals.main_loss()
        if curve is None or signals.validation is None:
            return
        for iteration, length, loss in evaluations:
            rows = zip(curve.iterations, curve.values, strict=True)
            before = [value for at, value in rows if at <= iteration and math.isfinite(value)]
            signals.is_finite[length] = math.isfinite(loss)
            if before and math.isfinite(loss):
                series = signals.validation.setdefault(length, [])
                series.append((iteration, loss, fmean(before[-50:])))


def _labels(engine: Engine) -> Tensor | None:
    """The batch's target, if that is classes or tokens."""
    target = getattr(getattr(engine.state, "step", None), "target", None)
    target = inputs_and_target(engine.state.batch)[1] if target is None else target
    return target if isinstance(target, Tensor) and target.dtype == torch.int64 else None
