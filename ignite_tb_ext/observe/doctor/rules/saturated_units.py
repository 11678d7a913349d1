"""Tanh and sigmoid layers that are stuck at their ends."""

from collections.abc import Iterator
from statistics import fmean, median

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.observe.doctor.rule import (
    Finding,
    Rule,
    checked_share,
    lacks_activations,
    symptom,
)
from ignite_tb_ext.observe.doctor.signals import BLOCK, LossCurve, Signals


class SaturatedUnitsRule(Rule):
    """`saturated_units`: most of a hidden tanh's or sigmoid's values lie within 1% of an end.

    A confident prediction belongs there, so the model's last activation counts only if all its
    values are at the same end, and the loss is stuck.

    Args:
        share: Of the layer's values, in every sampled batch.
        iterations: For how long.
    """

    code = "saturated_units"
    _obstacles = (lacks_activations,)

    def __init__(self, *, share: float = 0.7, iterations: int = 75) -> None:
        self.share = checked_share("share", share)
        self.iterations = positive_int("iterations", iterations)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for network in signals.networks.values():
            seen = signals.recent(network.activations, self.iterations)
            for label, latest in seen[-1].items() if seen else ():
                if (latest.saturated_share or 0) < self.share:
                    continue
                stats = [layers[label] for layers in seen if label in layers]
                shares = [layer.saturated_share or 0 for layer in stats]
                if len(stats) < len(seen) or min(shares) < self.share:
                    continue
                is_constant = all(layer.std < 0.02 for layer in stats)
                curve = signals.descending().get(network.name)
                if latest.is_hidden or (is_constant and _is_stuck(curve)):
                    after = "" if latest.after is None else f" after {latest.after!r}"
                    evidence = (
                        f"{fmean(shares):.0%} of the values{after} are at the activation's flat "
                        "ends, where almost no gradient passes."
                    )
                    advice = (
                        "Normalise the inputs, shrink that layer's initial weights, or lower the "
                        "learning rate."
                    )
                    where = network.where(latest.where)
                    yield symptom(self.code, signals.iteration, where, evidence, advice)


def _is_stuck(curve: LossCurve | None) -> bool:
    """Flat, and not near zero: where nearly every target is 0, so is a good model's output."""
    values = curve.latest(2 * BLOCK) if curve else []
    if curve is None or not values:
        return False
    return median(values) > 0.9 * curve.early and median(values) > 0.1 * curve.first > 0
