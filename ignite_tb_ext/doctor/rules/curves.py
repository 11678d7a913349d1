"""The loss curves: rises, jumps, NaN, and a validation loss that leaves the training loss."""

import math
from collections.abc import Iterator
from statistics import median, quantiles

from ignite_tb_ext._checks import positive_int, positive_number
from ignite_tb_ext.doctor.rule import Finding, Rule, lacks_loss
from ignite_tb_ext.doctor.series import BLOCK, FOLLOWING, INPUT, LossCurve
from ignite_tb_ext.doctor.signals import LITTLE, Signals

_ADVICE = (
    "Clean or drop that sample, and look for a division by zero in the preprocessing.",
    "Look there for a log or a root of zero or less, a division by zero, or an overflow.",
    "Look there for a log or a root of zero or less, a division by zero, or a mean over nothing.",
    "Look there for a root, a norm or a power at zero, or a branch of torch.where that is NaN.",
    "If it grows out of training, lower the learning rate, or clip the gradients. To locate it, "
    "run again with Doctor(every=1) or with SkipNonFinite: the batch is then replayed on the very "
    "weights that it met.",
)  # for each stage of an `Origin`


class NonFiniteRule(Rule):
    """`non_finite`: NaN or infinity, and whether it began in the input, a module or a gradient.

    An fp16 overflow that the loss scale absorbs is not one. Only a run's first is traced.

    Args:
        growth: If the loss had grown so many times before, the learning rate gets the blame.

    Notes:
        - To locate a NaN, the doctor replays recent batches. If those or the weights exceed its
          `max_kept_bytes`, under FSDP, or if the replay does not repeat the NaN, it says what is
          still known.
        - A step function of your own is run again without its update, so a `print` in it repeats.
          With several ranks, or if it refers to an iterator, only the model is called, on a batch
          that is taken to be `(x, y)` or `x`.
    """

    code = "non_finite"

    def __init__(self, *, growth: float = 100.0) -> None:
        self.growth = positive_number("growth", growth)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        origin = signals.origin
        if origin is None:
            return
        advice = _ADVICE[origin.stage]
        for curve in signals.descending().values():
            last = curve.latest(len(curve.values))[-1:]
            if origin.where != "input" and last and last[0] > self.growth * abs(curve.first) > 0:
                advice = (
                    f"The loss had grown from {curve.first:.3g} to {last[0]:.3g} by then: lower "
                    "the learning rate, or clip the gradients."
                )
        message = f"NaN or infinity has appeared. {origin.evidence} {advice}"
        is_own_cause = origin.stage == INPUT
        yield Finding(
            self.code, origin.iteration, origin.where, message, advice * (not is_own_cause)
        )


class DivergingRule(Rule):
    """`diverging`: the loss has risen and stays up, or it exploded on its way to infinity.

    A rise does not count if it came in one step as an epoch began, or if the outputs still fit
    their targets well: then it is the data that have changed.

    Args:
        steps: How many losses in a row must be up, bar a few.
        rise: By how much of its lowest level.
        setback: And by how much of the progress that it had made.
        explosion: Growth by this factor counts at once, if the loss is then no longer finite.

    Notes:
        - By default the loss must be half again its lowest level, and have lost half its progress.
          It also counts if it blew up and fell back only to where it began, stays 10% above its
          first three values, or is twice both its first value and a constant prediction's loss. A
          policy gradient's loss is not judged.
    """

    code = "diverging"
    obstacle = staticmethod(lacks_loss)

    def __init__(
        self, *, steps: int = 75, rise: float = 0.5, setback: float = 0.5, explosion: float = 100.0
    ) -> None:
        self.steps = positive_int("steps", steps)
        self.rise = positive_number("rise", rise)
        self.setback = positive_number("setback", setback)
        self.explosion = positive_number("explosion", explosion)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for name, curve in signals.descending().items():
            evidence = self._exploded(curve)
            # A curriculum, or targets that grow, raise the loss of a model that is doing well.
            is_good = any(
                loss < (1 - LITTLE) * chance for _, (loss, chance) in signals.chances[-1:]
            )
            since = 0 if (signals.removed() or 0) > 0.75 else signals.iteration - self.steps
            is_harder = is_good and signals.fits_well(since)
            is_new = curve.changes and signals.iteration - curve.changes[-1] < self.steps + BLOCK
            if not evidence and not is_harder and not is_new:
                evidence = (
                    self._stays_up(curve) or (not curve.changes and self._wrecked(curve)) or None
                )
            if not evidence and curve.count > self.steps and (signals.removed() or 0) < -1:
                level = median(curve.latest(self.steps) or [0])
                if level > 2 * curve.first > 0:
                    evidence = f"The loss has risen from {curve.first:.3g} to about {level:.3g}."
            if evidence:
                advice = "The learning rate is probably too high: try a tenth of it, or a warm-up."
                if curve.lowest < 0 < curve.first:
                    advice = f"It has been below zero: see that it has a floor. If it has: {advice}"
                yield Finding.of(name, evidence, advice)

    def _exploded(self, curve: LossCurve) -> str | None:
        if not curve.values or math.isfinite(curve.values[-1]):
            return None
        last = curve.latest(len(curve.values))[-1:]
        if not last or not last[0] > self.explosion * abs(curve.first) > 0:
            return None
        return f"The loss grew from {curve.first:.3g} to {last[0]:.3g}, and then was not finite."

    def _stays_up(self, curve: LossCurve) -> str | None:
        values = curve.latest(self.steps)
        if curve.count <= self.steps or len(values) < max(self.steps // 2, 2):
            return None
        best = min(curve.lowest, curve.first)
        if best > 0 and max(values) - best <= self.rise * best:
            return None
        floor = quantiles(values, n=10, method="inclusive")[0]
        # A rate that is far too high ruins the very first update, so that only the first loss is
        # low. But one batch may be lucky: it must lie far below the spread of the latest.
        lowest = curve.lowest
        if floor > 0 and curve.first < min(*values, floor * (floor / median(values)) ** 1.5):
            lowest = min(lowest, curve.first)
        progress = max(curve.first - lowest, 0)
        if floor - lowest <= max(self.rise * abs(lowest), self.setback * progress):
            return None
        return (
            f"The loss has risen from {lowest:.3g} to about {median(values):.4g}, and has stayed "
            f"up for {self.steps} steps."
        )

    def _wrecked(self, curve: LossCurve) -> str | None:
        """A classifier that has blown up often ends by guessing, at the loss that it began with."""
        values = curve.latest(self.steps)
        if not 0.85 * curve.first < min(values, default=0) < 2 * curve.first:
            return None
        earlier, high = curve.latest(len(curve.values))[: -self.steps], 5 * curve.first
        if not earlier or median(values) > 1.5 * min(values):  # noisy, after a lucky first loss
            return None
        was_high = max(earlier) > high and sum(value > high for value in earlier) >= 3
        has_start = curve.count == len(curve.values)
        if not was_high and not (has_start and _began_badly(earlier[: self.steps], values)):
            return None
        return (
            f"The loss rose from {curve.first:.3g} to {max(earlier + values):.3g}, and for the "
            f"last {self.steps} steps has been no better than where it began."
        )


def _began_badly(start: list[float], latest: list[float]) -> bool:
    """Whether the first updates made it worse. Later on, one high loss may be one bad batch."""
    level, opening = median(latest), max(start[:3])
    blew_up = max(start) > 1.5 * max(latest) and level > start[0]
    is_above = len(start) >= 3 and sorted(latest)[len(latest) // 10] > opening
    return blew_up or (is_above and level > 1.1 * opening)


class LossSpikeRule(Rule):
    """`loss_spike`: one loss far outside the spread of those before it.

    Only the first is reported. The jump at a schedule's warm restart is intended, and is not one.
    Nor is one to a new level, as when the task changes.

    Args:
        steps: How many earlier losses it is compared with. Half as many must have been seen.
        factor: How many times further above their median it is than the highest of them. Where
            the highest is many times the median, that multiple applies, up to four times this.
        least: The smallest jump, as a share of the first losses: near zero, all is spiky.
        samples: The jump must be more than so many samples could add to their batch's mean, each
            with such a loss: in a tiny batch, one hard sample is no spike.
    """

    code = "loss_spike"
    obstacle = staticmethod(lacks_loss)

    def __init__(
        self, *, steps: int = 50, factor: float = 3.0, least: float = 0.25, samples: float = 12.0
    ) -> None:
        self.steps = positive_int("steps", steps)
        self.factor = positive_number("factor", factor)
        self.least = positive_number("least", least, or_zero=True)
        self.samples = positive_number("samples", samples, or_zero=True)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for name, curve in signals.descending().items():
            count = len(curve.values)
            # What follows a jump tells whether it is a spike, so the latest losses have to wait.
            start = max(count - curve.fresh - FOLLOWING, (self.steps + 1) // 2)
            stop = count if signals.is_final else count - FOLLOWING
            lowest = min(curve.values[max(start - self.steps, 0) :], default=0)
            for index in range(start, stop):
                value = curve.values[index]
                if value - lowest <= curve.scale * self.least:
                    continue
                before = curve.values[max(index - self.steps, 0) : index]
                if value <= max(before) or not math.isfinite(value + sum(before)):
                    continue
                level, highest = median(before), max(before)
                tail = min(highest / level, 4 * self.factor) if level > 0 else 0
                # A loss that is mostly zero may be a mean over the one sample that was hard.
                size = curve.sizes[index] if level else 1
                least = curve.scale * max(self.least, self.samples / size)
                jumped = value - level > max(max(self.factor, tail) * (highest - level), least)
                if jumped and not _is_meant(signals, curve, index, level):
                    yield Finding.of(
                        name,
                        f"The loss jumped to {value:.3g}; the {len(before)} before it lay between "
                        f"{min(before):.3g} and {highest:.3g}.",
                        "Look at that iteration's batch and learning rate, and clip the gradients.",
                        iteration=curve.iterations[index],
                    )


def _is_meant(signals: Signals, curve: LossCurve, index: int, level: float) -> bool:
    """Whether the data have changed, so that the loss goes on at its new level; or the rate."""
    iteration, jump = curve.iterations[index], curve.values[index] - level
    # A model may learn a new task within a few updates.
    following = [value - level for value in curve.values[index + 1 : index + 3]]
    stays = (
        bool(following)
        and following[0] > jump / 3
        and all(jump / 8 < x < 2 * jump for x in following)
    )
    starts = *curve.changes, *signals.restarts
    return stays or any(0 <= iteration - start < BLOCK for start in starts)


class OverfittingRule(Rule):
    """`overfitting`: the validation loss has left its best behind, and the training loss falls on.

    That best must have been below a constant prediction's loss, where that is known.

    Args:
        evaluations: How many in a row must be up by half the rise. The latest must be the
            highest, unless all are worse than a constant prediction.
        rise: How far up the latest must be, as a share of the best validation loss.
        least: And as a share of the first training losses: near zero, any rise is a large share.
        fall: How much of the training loss must have gone since the best evaluation.
    """

    code = "overfitting"

    def __init__(
        self, *, evaluations: int = 3, rise: float = 0.15, least: float = 0.04, fall: float = 0.1
    ) -> None:
        self.evaluations = positive_int("evaluations", evaluations)
        self.rise = positive_number("rise", rise)
        self.least = positive_number("least", least, or_zero=True)
        self.fall = positive_number("fall", fall, or_zero=True)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        curve = signals.main_loss() or LossCurve()
        for length, series in (signals.validation or {}).items():
            best_at, best, training_then = min(series, key=lambda row: row[1])
            latest = [row for row in series[-self.evaluations :] if row[0] > best_at]
            chance = signals.chance_of(length) or math.inf
            if len(latest) < self.evaluations or best > (1 - LITTLE) * chance:
                continue
            at, loss, training = latest[-1]
            scale = min(curve.scale or abs(series[0][2]), 2 * chance)  # training's may be a sum
            margin = max(self.rise * abs(best), self.least * scale)
            rises = [row[1] - best for row in latest]
            is_up = min(rises) > margin / 2 and rises[-1] == max(rises) > margin
            is_up |= best / (1 - 3 * LITTLE) < chance < best + min(rises) and min(rises) > margin
            falls = training_then - training > self.fall * abs(training_then)
            has_blown_up = training > 10 * curve.first > 0
            if is_up and falls and not has_blown_up:
                yield Finding.of(
                    next(iter(signals.networks), "model"),
                    f"Since iteration {best_at} the validation loss has risen from {best:.3g} to "
                    f"{loss:.3g}, while the training loss fell from {training_then:.3g} to "
                    f"{training:.3g}.",
                    "Stop early, or add data, augmentation or regularisation.",
                    iteration=at,
                )
