"""Updates too small to learn from."""

import math
from collections.abc import Iterator
from statistics import median

from ignite_tb_ext._checks import positive_int, positive_number
from ignite_tb_ext.observe.doctor.rule import (
    Finding,
    Rule,
    checked_share,
    lacks_loss,
    lacks_networks,
    symptom,
)
from ignite_tb_ext.observe.doctor.signals import BLOCK, Signals


class TinyUpdatesRule(Rule):
    """`tiny_updates`: no weight matrix moves, and the loss is still where it began.

    It reports nothing while the learning rate is rising, once that is below half its peak, and
    where the loss was low from the start, as in fine-tuning.

    Args:
        ratio: The size of an update over that of the weights, below which it is negligible.
        progress: The share of its early level that the loss must have lost, not to be flat.
        iterations: For how long.
    """

    code = "tiny_updates"

    def __init__(
        self, *, ratio: float = 1e-4, progress: float = 0.02, iterations: int = 150
    ) -> None:
        self.ratio = positive_number("ratio", ratio)
        self.progress = checked_share("progress", progress)
        self.iterations = positive_int("iterations", iterations)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for name, curve in signals.descending().items():
            network = signals.networks.get(name)
            updates = signals.recent(network.updates, self.iterations) if network else []
            if network is None or not updates:
                continue
            rate = updates[-1].learning_rate
            if rate > updates[0].learning_rate or rate < network.peak_learning_rate / 2:
                continue
            # Biases and gains start at zero or one, which says nothing of how far they must go.
            matrices = {key for key, count in network.dimensions.items() if count > 1}
            judged = matrices or set(network.dimensions)
            largest = [
                max((r for key, r in update.ratios.items() if key in judged), default=math.inf)
                for update in updates
            ]
            ratio, values = median(largest), curve.latest(2 * BLOCK)
            if not ratio < self.ratio or not values:
                continue
            is_flat = curve.early - median(values) < self.progress * abs(curve.early)
            # A fall within the first few steps is over before the early level is taken.
            highest = max(values + curve.latest(self.iterations))
            fell_at_once = curve.first - highest > self.progress * abs(curve.first)
            began_trained = abs(median(values)) < curve.scale / 4
            if not is_flat or fell_at_once or began_trained:
                continue
            # A model that has blown up or died stands still too, and a higher rate is no cure.
            best = min(curve.first, curve.lowest)
            is_wrecked = median(values) - best > abs(best) / 2 or not all(
                norm for key, norm in updates[-1].gradient_norms.items() if key in judged
            )
            if not is_wrecked:
                evidence = (
                    f"Updates change no weight by more than {ratio:.1e} of its size "
                    f"(1e-3 is usual), and the loss is flat at {median(values):.3g}."
                )
                advice = (
                    f"The learning rate, {rate:.3g}, is probably too low: try 100 times that, "
                    "or lr_find."
                )
                yield symptom(self.code, signals.iteration, name, evidence, advice)

    def obstacle(self, signals: Signals) -> str | None:
        unmatched = not signals.descending().keys() & signals.networks.keys()
        named = "no loss is named after a network, as '<name>_loss'" if unmatched else None
        return lacks_networks(signals) or lacks_loss(signals) or named
