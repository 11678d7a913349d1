"""A loss that grows and stays up."""

import math
from collections.abc import Iterator
from statistics import median, quantiles

from ignite_tb_ext._checks import positive_int, positive_number
from ignite_tb_ext.observe.doctor.rule import Finding, Rule, lacks_loss, symptom
from ignite_tb_ext.observe.doctor.signals import BLOCK, LossCurve, Signals


class DivergingRule(Rule):
    """`diverging`: the loss has risen and stays up, or it exploded on its way to infinity.

    A rise does not count if it came in one step as an epoch began, or if the outputs still fit
    their targets well: then it is the data that have changed.

    Args:
        steps: How many losses in a row must be up, bar a few.
        rise: By how much of its lowest level.
        setback: And by how much of the progress that it had made.
        explosion: Growth by this factor counts at once, if the loss is then no longer finite.
    """

    code = "diverging"
    _obstacles = (lacks_loss,)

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
            is_harder = signals.beats_guessing and signals.fits_well(signals.iteration - self.steps)
            is_new = curve.changes and signals.iteration - curve.changes[-1] < self.steps + BLOCK
            if not evidence and not is_harder and not is_new:
                evidence = (
                    self._stays_up(curve) or (not curve.changes and self._wrecked(curve)) or None
                )
            if evidence:
                advice = "The learning rate is probably too high: try a tenth of it, or a warm-up."
                yield symptom(self.code, signals.iteration, name, evidence, advice)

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
