"""Tanh and sigmoid layers that are stuck at their ends."""

from collections.abc import Iterator
from statistics import fmean

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.observe.doctor.rule import Finding, Rule, checked_share, lacks_activations
from ignite_tb_ext.observe.doctor.signals import Signals


class SaturatedUnitsRule(Rule):
    """`saturated_units`: most of a hidden tanh's or sigmoid's values lie within 1% of an end.

    The model's last activation is not judged: a confident prediction belongs there.

    Args:
        share: Of the layer's values, in every sampled batch.
        iterations: For how long.
    """

    code = "saturated_units"

    def __init__(self, *, share: float = 0.7, iterations: int = 75) -> None:
        self.share = checked_share("share", share)
        self.iterations = positive_int("iterations", iterations)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for network in signals.networks.values():
            seen = signals.recent(network.activations, self.iterations)
            for label, latest in seen[-1].items() if seen else ():
                shares = [each[label].saturated_share or 0 if label in each else 0 for each in seen]
                if latest.is_hidden and min(shares) >= self.share:
                    after = "" if latest.after is None else f" after {latest.after!r}"
                    message = (
                        f"{fmean(shares):.0%} of the values{after} are at the activation's flat "
                        "ends, where almost no gradient passes. Normalise the inputs, shrink that "
                        "layer's initial weights, or lower the learning rate."
                    )
                    yield Finding(
                        self.code, signals.iteration, network.where(latest.where), message
                    )

    def obstacle(self, signals: Signals) -> str | None:
        return lacks_activations(signals)
