"""Keeping the updates of bad batches out of the model."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import mul
from statistics import fmean, median
from typing import Any

from ignite.engine import Engine

from ignite_tb_ext._checks import optional_function, positive_int, positive_number
from ignite_tb_ext._torch.batches import inputs_and_target
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.control.skip_non_finite import SkipNonFinite
from ignite_tb_ext.control.support.class_weights import (
    classes_in,
    scored,
    summaries_of,
    unweighted_loss,
)
from ignite_tb_ext.control.support.culprits import Culprit, Seen, culprits_in
from ignite_tb_ext.control.support.incidents import Incident, report, sinks_in_use
from ignite_tb_ext.control.support.skipping import SkippingControl
from ignite_tb_ext.core import Run, StepEvents
from ignite_tb_ext.engine.dataset_indices import DatasetIndices
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.weighed import WeighedNetwork
from ignite_tb_ext.state.fields import saved, unsaved

_FEWEST = 10  # updates to compare with
_MOST_NON_FINITE = 100  # in a row
_LEAST = 0.5, 5  # rises of the loss and the norm, in highest levels: healthy norms vary much
_MAD_TO_SIGMA = 1.4826

Row = tuple[float, float, int]  # an update's loss, gradient norm and samples


class SkipSpikes(SkippingControl):
    """Drops an update whose loss or true gradient norm is far above the recent ones, or not finite.

    Weights, optimizer state, buffers and averages stay as they were, and all ranks decide alike.
    It reads from the device once for each update, in the read that fp16 makes anyway. It refuses
    a step function that accumulates by itself, or whose optimizer takes a closure.

    A value is a spike if it is above the median of the recent ones by all of these: `sigmas`
    standard deviations, as estimated from the median absolute deviation; `factor` times as much as
    the third highest is; and, since near zero all is spiky, half the highest level that the loss
    has had, or five times that of the norm. All three grow with the root of how much shorter the
    batch is than usual, or the history so far than `history`. If a classifier's batch has a class
    that the last good one lacked, its loss and norm are first divided by how much more its classes
    weigh, or a rare class would never be learnt. That covers classes of samples, of pixels,
    and of tokens if a batch has at most a million scores.

    The sinks of the trainer's observers get `<name>/skips/<reason>`, the count so far, at every
    dropped update, whoever dropped it. A spike is also described in the text `skips`.

    Args:
        history: How many updates to compare with. The first ten are never dropped as spikes.
        sigmas: See above.
        factor: See above.
        patience: After so many spikes in a row, the level has changed, and is accepted.
        on_event: Is given an `Incident` for each spike, on rank 0. It may fail.
        only: The name of the one network to act on.

    Attributes:
        counts: By network and reason, how many updates have been dropped.

    Examples:
        >>> SkipSpikes().attach(trainer)
        >>> x, y = loader.dataset[:8]
        >>> _ = trainer.run([(x, y)] * 20 + [(1000 * x, y)])  # doctest: +ELLIPSIS
        SkipSpikes: Dropped the update of 'model' at iteration 21: ...
    """

    decides = "what happens to spikes"
    shapes_step = False  # `lr_find` is meant to diverge
    spans_runs = True

    counts: dict[str, dict[str, int]] = saved({})
    _recent: dict[str, list[Row]] = saved({})
    _peaks: dict[str, tuple[float, float]] = saved({})  # the highest medians so far
    _streak: dict[str, list[Row]] = saved({})  # the latest spikes in a row
    _non_finite: dict[str, int] = saved({})
    _samples: dict[str, int] = saved({})  # in the open window
    _seen: dict[str, list[Seen]] = unsaved({})
    _scored: dict[str, list[Any]] = saved({})  # each `Scored`, or after a checkpoint its `Summary`
    _usual: dict[str, list[Any]] = saved({})  # of the latest update

    def __init__(
        self,
        *,
        history: int = 128,
        sigmas: float = 6.0,
        factor: float = 3.0,
        patience: int = 4,
        on_event: Callable[[Incident], object] | None = None,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        if positive_int("history", history) < _FEWEST:
            raise ValueError(f"history must be {_FEWEST} updates or more, got {history}.")
        self.history = history
        self.sigmas = positive_number("sigmas", sigmas)
        self.factor = positive_number("factor", factor)
        self.patience = positive_int("patience", patience)
        self.on_event = optional_function("on_event", on_event, "print")

    def register(self, engine: Engine) -> None:
        self._indices = DatasetIndices(self, engine)
        self.on_step(engine, StepEvents.STEP_STARTED, self._start)
        self.on_step(engine, StepEvents.LOSS_COMPLETED, self._note_prediction)
        self.on_step(engine, StepEvents.UPDATE_COMPLETED, self._updated)
        self.on_step(engine, StepEvents.UPDATE_SKIPPED, self._skipped)

    def state_dict(self) -> dict[str, Any]:
        for window in (*self._scored.values(), *self._usual.values()):
            window[:] = summaries_of(window)
        return super().state_dict()

    def _start(self, step: Step) -> None:
        name, batch = step.name, self.require_engine().state.batch
        step.check_finite, step.judges = True, (*step.judges, partial(self._is_spike, name))
        self._back_up(step)
        if step.opens_window:
            self._seen[name], self._scored[name], self._samples[name] = [], [], 0
        window = self._seen.setdefault(name, [])
        if not window or window[-1].iteration != step.iteration:  # else it is a part of that batch
            window.append(Seen(step.iteration, batch, self._indices.latest))
            self._samples[name] = self._samples.get(name, 0) + (batch_size(batch) or 1)

    def _note_prediction(self, step: Step) -> None:
        batch, output = self.require_engine().state.batch, step.output
        labels = inputs_and_target(batch)[1] if step.target is None else step.target
        self._scored.setdefault(step.name, []).extend(scored(output, labels))

    def _is_spike(self, name: str, loss: float, norm: float) -> bool:
        rows = self._recent.get(name, [])
        if len(rows) < _FEWEST or len(self._streak.get(name, ())) >= self.patience:
            return False
        losses, norms, sizes = zip(*rows, strict=True)

        def is_above(noise: float, weight: float = 1) -> bool:
            values, least = (loss / weight, norm / weight), map(mul, _LEAST, self._peaks[name])
            return any(
                self._is_above(*x, noise) for x in zip(values, (losses, norms), least, strict=True)
            )

        noise = math.sqrt(self.history / len(rows))  # at first, the usual range is hardly known
        if not is_above(noise):
            return False
        shortness = max(median(sizes) / max(self._samples[name], 1), 1)
        latest, earlier = (summaries_of(own.get(name, ())) for own in (self._scored, self._usual))
        is_new = bool(classes_in(latest) - classes_in(earlier))
        own = shortness, is_new, unweighted_loss(latest), unweighted_loss(earlier)
        ranks = self._network_named(name).replicas.everyone
        short, new, now, before = zip(*ranks.gathered(own), strict=True)
        usual = losses[-1] / fmean(before) if fmean(before) > 0 else 1
        weight = loss / (usual * fmean(now)) if any(new) and usual * fmean(now) > 0 else 1
        return is_above(noise * math.sqrt(max(short)), max(weight, 1))

    def _is_above(self, value: float, recent: Sequence[float], peak: float, noise: float) -> bool:
        level = median(recent)
        sigma = _MAD_TO_SIGMA * median(abs(other - level) for other in recent)
        usual = sorted(recent)[-3] - level
        return value - level > noise * max(self.sigmas * sigma, self.factor * usual, peak)

    def _network_named(self, name: str) -> WeighedNetwork:
        return next(n for n in self.networks(self.require_engine()) if n.name == name)

    def _row(self, step: Step) -> Row | None:
        measures = self._network_named(step.name).window.measures
        return measures and (*measures, self._samples.get(step.name, 1))

    def _updated(self, step: Step) -> None:
        name, row, streak = step.name, self._row(step), self._streak.pop(step.name, [])
        self._forget(step)
        self._non_finite[name], self._seen[name] = 0, []
        self._usual[name] = self._scored.pop(name, [])
        if row is None:
            return
        accepted = [*streak, row] if len(streak) >= self.patience else [row]
        rows = self._recent[name] = (self._recent.get(name, []) + accepted)[-self.history :]
        if len(rows) >= _FEWEST:
            levels = (
                abs(median(column)) for column in list(zip(*rows[-_FEWEST:], strict=True))[:2]
            )
            loss, norm = map(max, levels, self._peaks.get(name, (0, 0)))
            self._peaks[name] = loss, norm

    def _skipped(self, step: Step) -> None:
        engine, name, reason = self.require_engine(), step.name, step.skip_reason or "spike"
        self._restore(step)
        counts = self.counts.setdefault(name, {})
        counts[reason] = counts.get(reason, 0) + 1
        sinks_in_use(engine).scalar(f"{name}/skips/{reason}", counts[reason], Run(engine).iteration)
        row, window = self._row(step), self._seen.get(name, [])
        if reason == "non_finite":
            self._report(step, "its gradients contain NaN or Inf", window)
            self._count_non_finite(step)
        elif reason == "spike" and row is not None and self._is_spike(name, *row[:2]):
            self._streak.setdefault(name, []).append(row)
            usual = [median(column) for column in zip(*self._recent[name], strict=True)]
            evidence = (
                f"its loss is {row[0]:.3g} and its gradient norm {row[1]:.3g}, where about "
                f"{usual[0]:.3g} and {usual[1]:.3g} are usual"
            )
            self._report(step, evidence, window)
        self._seen[name] = []

    def _count_non_finite(self, step: Step) -> None:
        count = self._non_finite[step.name] = self._non_finite.get(step.name, 0) + 1
        if count >= _MOST_NON_FINITE and not Run(self.require_engine()).handlers(SkipNonFinite):
            self.give_up(
                step,
                f"The gradients of {step.name!r} were non-finite {count} times in a row, so the "
                "run makes no progress. Check the data and the weights for NaN, or attach Recover.",
            )

    def _report(self, step: Step, evidence: str, window: list[Seen]) -> None:
        engine, rows = self.require_engine(), self._recent.get(step.name)
        network = self._network_named(step.name)
        own = culprits_in(engine, network, window, median(r[0] for r in rows) if rows else math.inf)
        culprits = [culprit for found in network.replicas.data.gathered(own) for culprit in found]
        iteration = Run(engine).iteration
        message = f"Dropped the update of {step.name!r} at iteration {iteration}: {evidence}."
        if culprits:
            message += f" The highest losses: {', '.join(map(_described, culprits))}."
        indices = tuple(c.index_in_data for c in culprits if c.index_in_data is not None)
        report(self, engine, "skips", Incident("skip", iteration, message, indices))


def _described(culprit: Culprit) -> str:
    loss = f"{culprit.loss:.3g}" if math.isfinite(culprit.loss) else "not finite"
    if culprit.index_in_data is not None:
        return f"sample {culprit.index_in_data} of the data set ({loss})"
    return f"position {culprit.position} in batch {culprit.iteration} ({loss})"
