"""What the doctor knows about a run."""

import math
from bisect import bisect
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ignite_tb_ext.doctor.live_signals import LiveSignals
from ignite_tb_ext.doctor.series import LossCurve, NetworkSignals, Origin, Series
from ignite_tb_ext.functional.fit import Fit

LITTLE = 0.05  # of a constant prediction's loss; a model that removes less has learnt nothing
_PLAYERS = {"generator", "critic", "discriminator"}


@dataclass
class Signals(LiveSignals):
    """The evidence that a `Rule` examines. Apart from `memory`, a rule may change none of it.

    These attributes last, and are on no device. While a rule examines, it also has `LiveSignals`.

    Attributes:
        iteration: The trainer's, when the rules were last called.
        losses: A `LossCurve` for `"loss"`, or for each `"<network>_loss"`.
        networks: `NetworkSignals` by name. Empty on an engine without step events.
        validation: For each data set that the evaluator has run on, by its number of batches:
            `(iteration, validation loss, training loss)`. None without an evaluator.
        is_finite: For each of them, whether the latest loss was. `validation` has only those.
        timings: Seconds of the iterations before each examination: waiting for data, working, and
            the thread's CPU time while working. On a GPU, by its clock, and the last two are equal.
        origin: Where NaN or infinity began, once it has.
        fits: Of watched steps, how much better the outputs fit their own targets than other
            samples', in standard deviations; and the number of samples.
        chances: Of watched steps, the loss, and what the best constant prediction's would be.
        validation_chance: The latter for each data set in `validation`, where it is known.
        restarts: The latest iterations at which a learning rate went back up, as in a cycle.
        is_surrogate: Whether the loss is a policy gradient's, whose value says nothing.
        epochs: The trainer's epoch, and its last, if that is known.
        is_final: Whether this is the run's last examination.

    Examples:
        >>> doctor = Doctor(every=2)
        >>> doctor.attach(trainer)
        >>> _ = trainer.run(loader)
        >>> doctor.signals.losses["loss"].iterations
        [1, 2, 3, 4]
    """

    iteration: int = 0
    losses: dict[str, LossCurve] = field(default_factory=dict)
    networks: dict[str, NetworkSignals] = field(default_factory=dict)
    validation: dict[int, list[tuple[int, float, float]]] | None = None
    is_finite: dict[int, bool] = field(default_factory=dict)
    timings: list[tuple[float, float, float]] = field(default_factory=list)
    origin: Origin | None = None
    fits: Series[tuple[float, int]] = field(default_factory=list)
    chances: Series[tuple[float, float]] = field(default_factory=list)
    validation_chance: dict[int, float] = field(default_factory=dict)
    restarts: list[int] = field(default_factory=list)
    is_surrogate: bool = False
    epochs: tuple[int, int | None] = (0, None)
    is_final: bool = False

    def descending(self) -> dict[str, LossCurve]:
        """The losses that ought to fall, by their network's name: not a GAN's, nor a policy's."""
        if self.is_surrogate:
            return {}
        named = {_network_of(name): curve for name, curve in self.losses.items()}
        players = _PLAYERS & (named.keys() | self.networks.keys())
        if len(players) > 1:
            return {name: c for name, c in named.items() if name in self.networks.keys() - players}
        return named

    def main_loss(self) -> LossCurve | None:
        """The loss that an evaluator's is taken to be the counterpart of."""
        curves = self.descending()
        return curves.get("model", next(iter(curves.values()), None))

    def chance(self) -> float | None:
        """The training loss of the best constant prediction, if it is known."""
        curve = self.main_loss()
        since = curve.changes[-1] if curve and curve.changes else 0
        rows = [(at, *pair) for at, pair in self.chances[-8:] if at >= since]
        if curve is None or not rows:
            return None
        iterations, losses, chances = zip(*rows, strict=True)
        is_near = all(loss > chance / 3 for _, loss, chance in rows)
        if len(rows) < 4 or not (is_near and 0.8 < sum(losses) / sum(chances) < 1.25):
            return fmean(chances)
        # Near chance both go up and down with the batch, so their ratio is far less noisy.
        first, last = (
            bisect(curve.iterations, at) for at in (iterations[0] - 10, iterations[-1] + 10)
        )
        span = list(filter(math.isfinite, curve.values[first:last]))
        return fmean(span or losses) * sum(chances) / sum(losses)

    def chance_of(self, length: int) -> float | None:
        """What to hold this validation set's losses against. None if nothing is of their scale.

        That is the higher of its own constant's loss and training's, as classes' shares may differ.
        """
        own, training = self.validation_chance.get(length), self.chance() or 0
        level = own or min(row[1] for row in (self.validation or {})[length])
        is_alike = level / 2 < training < 2 * level
        return max(own or 0, training) if is_alike else own

    def removed(self) -> float | None:
        """The share of `chance` that training has removed. It is negative for a worse model."""
        curve, chance = self.main_loss(), self.chance()
        if (
            curve is None
            or not chance
            or not (latest := curve.latest(min(curve.count // 4 + 1, 100)))
        ):
            return None
        return 1 - fmean(latest) / chance

    def is_struggling(self) -> bool:
        """Whether the model is known to do hardly better than a constant prediction."""
        if (removed := self.removed()) is not None:
            return removed < 3 * LITTLE
        fits = [Fit(*fit) for _, fit in self.fits[-4:]]
        return bool(fits and self.main_loss()) and sum(fit.z for fit in fits) < 3 * len(fits) ** 0.5

    def fits_well(self, since: int = 0) -> bool:
        """Whether a step has been watched `since` then, and the latest one's outputs did."""
        fits = [Fit(*fit) for at, fit in self.fits[-1:] if at >= since]
        return any(fit.strength >= 0.5 and fit.z >= 3 for fit in fits)

    def recent(self, series: Series[Any], iterations: int, *, at_least: int = 3) -> list[Any]:
        """The latest samples that span so many iterations. Empty until there are enough."""
        for start in range(len(series) - at_least, -1, -1):
            if series[-1][0] - series[start][0] >= iterations:
                return [value for _, value in series[start:]]
        return []


def _network_of(loss: str) -> str:
    return "model" if loss == "loss" else loss.removesuffix("_loss")
