"""A sudden jump of the loss."""

import math
from collections.abc import Iterator
from statistics import median

from ignite_tb_ext._checks import positive_int, positive_number
from ignite_tb_ext.observe.doctor.rule import Finding, Rule, lacks_loss, symptom
from ignite_tb_ext.observe.doctor.signals import BLOCK, FOLLOWING, LossCurve, Signals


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
    _obstacles = (lacks_loss,)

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
                least = curve.scale * max(self.least, self.samples / curve.sizes[index])
                jumped = value - level > max(max(self.factor, tail) * (highest - level), least)
                if jumped and not _is_meant(signals, curve, index, level):
                    evidence = (
                        f"The loss jumped to {value:.3g}; the {len(before)} before it lay between "
                        f"{min(before):.3g} and {highest:.3g}."
                    )
                    advice = (
                        "Look at that iteration's batch and learning rate, and clip the gradients."
                    )
                    yield symptom(self.code, curve.iterations[index], name, evidence, advice)


def _is_meant(signals: Signals, curve: LossCurve, index: int, level: float) -> bool:
    """Whether the data have changed, so that the loss goes on at its new level; or the rate."""
    iteration, jump = curve.iterations[index], curve.values[index] - level
    following = curve.values[index + 1 : index + FOLLOWING]
    stays = bool(following) and all(
        level + jump / 3 < value < level + 2 * jump for value in following
    )
    is_new_task = any(0 <= iteration - start < BLOCK for start in curve.changes)
    return stays or is_new_task or _has_restarted(signals, iteration)


def _has_restarted(signals: Signals, iteration: int) -> bool:
    """Whether a learning rate has just gone back up, to about where it has been before."""
    for network in signals.networks.values():
        before = [update.learning_rate for at, update in network.updates if at < iteration]
        if len(before) > 1:
            now = max(before[-1], network.updates[-1][1].learning_rate)
            if 2 * min(before[-2:]) < now <= 2 * max(before[:-1]):
                return True
    return False
