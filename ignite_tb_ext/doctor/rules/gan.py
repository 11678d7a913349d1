"""A critic that has won, and a generator whose samples are all alike."""

from collections.abc import Iterator
from statistics import fmean, median

from ignite_tb_ext._checks import positive_int, positive_number
from ignite_tb_ext.doctor.rule import Finding, Rule
from ignite_tb_ext.doctor.series import BLOCK, LossCurve
from ignite_tb_ext.doctor.signals import Signals


class CriticDominatesRule(Rule):
    """`critic_dominates`: the critic's loss stays near zero, so it tells every fake from the real.

    This holds for losses whose least value is zero: non-saturating, hinge, least squares.

    Args:
        loss: The level that the median of every 25 losses stays under.
        steps: For how many of the critic's steps. A healthy generator catches up sooner.
    """

    code = "critic_dominates"

    def __init__(self, *, loss: float = 0.03, steps: int = 150) -> None:
        self.loss = positive_number("loss", loss)
        self.steps = positive_int("steps", steps)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        name = "discriminator" if "discriminator_loss" in signals.losses else "critic"
        values = signals.losses.get(f"{name}_loss", LossCurve()).latest(self.steps)
        if len(values) < self.steps or min(values) < 0:
            return
        level = max(median(values[at : at + BLOCK]) for at in range(0, len(values), BLOCK))
        if level < self.loss:
            yield Finding.of(
                name,
                f"The critic's loss has stayed under {level:.2g} for {self.steps} steps: it is "
                "sure of every sample, and the generator is not catching up.",
                "Lower its learning rate or critic_steps, or give it spectral normalisation or a "
                "gradient penalty.",
            )


class ModeCollapseRule(Rule):
    """`mode_collapse`: generated samples lie far closer to each other than real ones do.

    Variety is the mean distance from a sample to its nearest neighbour in the batch, over the same
    for the real batch. A young generator has little, so variety that is growing is left alone.
    This finds near-duplicates, not modes that are missing among varied samples.

    Args:
        variety: The level that it stays under.
        growth: The factor over those iterations from which it counts as growing.
        iterations: For how long.
    """

    code = "mode_collapse"

    def __init__(
        self, *, variety: float = 0.05, growth: float = 1.2, iterations: int = 200
    ) -> None:
        self.variety = positive_number("variety", variety)
        self.growth = positive_number("growth", growth)
        self.iterations = positive_int("iterations", iterations)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        generator = signals.networks.get("generator")
        seen = signals.recent(generator.variety, self.iterations) if generator else []
        if not seen or max(seen) >= self.variety:
            return
        half = len(seen) // 2
        if fmean(seen[half:]) <= self.growth * fmean(seen[:half]) or max(seen) < self.variety / 5:
            yield Finding.of(
                "generator",
                f"Generated samples differ from their nearest neighbours by only {seen[-1]:.1%} of "
                f"what real ones do, and have for {self.iterations} iterations.",
                "Lower the generator's learning rate, train the critic more, or try "
                "loss='wasserstein'.",
            )
