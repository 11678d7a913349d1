"""Noticing that a run has diverged or contains NaN, and since when."""

import math
from bisect import bisect
from statistics import fmean
from typing import Any, NamedTuple

from ignite.engine import Engine, Events
from torch.nn.parameter import is_lazy

from ignite_tb_ext.core import Stage
from ignite_tb_ext.doctor.doctor import Doctor
from ignite_tb_ext.doctor.origin import has_non_finite_weights
from ignite_tb_ext.doctor.recovery.stretches import LONGEST, Stretch, barren_stretches
from ignite_tb_ext.doctor.rules import CODES
from ignite_tb_ext.doctor.rules.learning import PATIENCE
from ignite_tb_ext.doctor.series import BLOCK, LossCurve
from ignite_tb_ext.doctor.signals import LITTLE
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.ranks import model_ranks
from ignite_tb_ext.observe.support.norms import norms
from ignite_tb_ext.state.fields import saved

_KEPT = ("diverging", "not_learning")  # the second tells harder data from a ruined model
STANDSTILL_SHOWS = PATIENCE + 2 * BLOCK  # the iteration from which `not_learning` can
_NON_FINITE_IN_A_ROW = 10
_CLOSELY = 5  # iterations between the steps that are watched after a jump
_HUGE = 1e19  # whose square is beyond float32
_LOOK_BACK = 150  # iterations, within which a rise has been noticed


class Trouble(NamedTuple):
    """What has gone wrong.

    Attributes:
        began: The iteration of the first loss that showed it.
        noticed: The iteration at which it was certain.
        limit: The highest loss that was normal before.
    """

    evidence: str
    began: int
    noticed: int
    limit: float


class Lookout(Doctor):
    """A silent doctor that reads only the loss curves."""

    _followed: int = saved(0)  # the iteration up to which steps are watched closely

    def __init__(self) -> None:
        super().__init__(every=BLOCK, ignore=[code for code in CODES if code not in _KEPT])

    def get_arguments(self) -> dict[str, Any]:
        return {}

    def register(self, engine: Engine) -> None:
        super().register(engine)
        self.listen(engine, Events.ITERATION_COMPLETED, self._follow, Stage.MEASURE, every=_CLOSELY)

    def observe(self, engine: Engine) -> None:
        self._measurements.examination = True
        self._watch_step(engine)

    def is_examined(self, engine: Engine) -> bool:
        return self._examined_at == engine.state.iteration

    def crash_report(self) -> str:
        return ""

    def trouble(self, engine: Engine, *, is_trial: bool) -> Trouble | None:
        """Call it on every rank, after an examination."""
        now, curves = engine.state.iteration, self.signals.losses
        for curve in curves.values():
            fresh = curve.values[len(curve.values) - curve.fresh :]
            if not math.isfinite(sum(fresh)):
                is_lasting = not curve.latest(_NON_FINITE_IN_A_ROW)
                if any(model_ranks(engine).gathered(has_non_finite_weights(engine))):
                    return _located("The weights contain NaN or Inf.", curve, now)
                if is_lasting and len(curve.values) >= _NON_FINITE_IN_A_ROW:
                    return _located("The loss stays NaN or infinite.", curve, now)
        risen = [finding for finding in self.findings if finding.code == "diverging"]
        # The data may only have become harder.
        is_useful = not is_trial and (self.signals.removed() or 0) > 2 * LITTLE
        for finding in () if risen and all(model_ranks(engine).gathered(is_useful)) else risen:
            evidence = finding.message.removesuffix(finding.advice).strip()
            return _located(evidence, self.signals.descending()[finding.where], now)
        return None

    def standstill(self, since: int) -> Trouble | None:
        """Whether the model has come to learn nothing, after this iteration."""
        for finding in self.findings:
            if finding.code == "not_learning" and finding.iteration > since:
                return Trouble(
                    "The model has learnt nothing so far.", since + 1, finding.iteration, math.inf
                )
        return None

    def has_learnt(self, engine: Engine) -> bool:
        """False if the loss has never been well below a constant's. All ranks must call this."""
        curve, chance = self.signals.main_loss(), self.signals.chance()
        is_ahead = curve is None or not chance or curve.lowest < (1 - 3 * LITTLE) * chance
        return any(model_ranks(engine).gathered(is_ahead))

    def bad_stretch(self, engine: Engine, since: int) -> Stretch | None:
        """One that has ended, and has left the loss up. Call it on every rank, at examinations."""
        found = [stretch for stretch in barren_stretches(self.signals) if stretch.first > since]
        followed = max((s.first + LONGEST for s in found if s.last is None), default=0)
        harmful = (
            s for s in found if s.last and self.mean_loss(s.last) > s.level + abs(s.level) / 10
        )
        everyones = model_ranks(engine).gathered((next(harmful, None), followed))
        self._followed = max(until for _, until in everyones)
        return everyones[0][0] if all(stretch for stretch, _ in everyones) else None

    def mean_loss(self, since: int) -> float:
        """After this iteration. NaN if no loss ought to fall, as in a GAN."""
        curve = self.signals.main_loss() or LossCurve()
        return fmean(curve.values[bisect(curve.iterations, since) :] or [math.nan])

    def _follow(self, engine: Engine) -> None:
        if engine.state.iteration < self._followed:
            self._inspector.probe_this_step()

    def _warn(self, cause: Any, message: str) -> None:
        """`Recover` speaks for it."""


def has_sound_weights(engine: Engine) -> bool:
    """On all ranks, which must all call this."""
    weights = [p for network in networks(engine) for p in network.parameters.values()]
    sizes = norms(weight.detach() for weight in weights if not is_lazy(weight))
    return all(model_ranks(engine).gathered(all(size < _HUGE for size in sizes)))


def _located(evidence: str, curve: LossCurve, now: int) -> Trouble:
    level = min(curve.lowest, curve.first) if math.isfinite(curve.first) else 0.0
    room = 0.4 * max(abs(level), curve.first - level if math.isfinite(curve.first) else 0)
    points = list(zip(curve.iterations, curve.values, strict=True))
    normal = [value <= level + room for _, value in points]
    # The trouble follows the last three normal losses, or begins with one that is far out.
    last = max((at for at in range(2, len(points)) if all(normal[at - 2 : at + 1])), default=-1)
    starts = [at for at, value in points[last + 1 :] if not value <= level + room][:1]
    starts += [at for at, value in points[-_LOOK_BACK:] if not value <= level + 10 * room][:1]
    return Trouble(evidence, min(starts, default=max(now - _LOOK_BACK, 1)), now, level + room)
