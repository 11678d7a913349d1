"""Deciding how a stepper's batches are weighed, and when that is checked."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._compat.torch_compat import has_compiled_code
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.loss_functions import is_torchs
from ignite_tb_ext.engine.isolation.iterators import taps_of
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.kept_passes import KeptPass, KeptPasses, reading_of
from ignite_tb_ext.engine.pairs import NO_COUNT, is_metric, is_total, named_pair
from ignite_tb_ext.engine.replay import can_run_again, fresh_copy
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.weights.check import WeightCheck, is_check_due
from ignite_tb_ext.engine.weights.counts import EQUAL, SUM, Weighting, checked_weight
from ignite_tb_ext.engine.weights.drift import Drift
from ignite_tb_ext.engine.weights.evidence import Evidence
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.separation import ScalarRecorder
from ignite_tb_ext.engine.window import Window

_DRIFT_EVERY = 256  # updates, after 1, 2, 4 and so on
_RANKS, _PASSES = 1, 2  # what a check was made for; only ranks may fall back on their mean
_STATE_IT = (
    "To go on with each batch's own gradient, state its weight: batch_weight= to create_trainer or "
    "GradientAccumulation, or weight= to Stepper.backward. That is the number of samples, or for "
    "text of real tokens, as in batch_weight=lambda x, y: (y != -100).sum()."
)


class NoWeightError(ValueError):
    """No weighting of a loss's batches gives one big batch's gradient."""


class Weigher:
    """Gives each pass its weighting, and checks that by experiment, ever more rarely.

    A check lasts for one window, since the batch that shows a count to be wrong may be its last.
    If the weighting then changes, the window's passes are repeated.

    Attributes:
        weighting: The outcome of the latest check that had one.
        splits: Set by `Microbatches`, while a batch may be split on any rank.
        has_remedy: Set by `Microbatches`, while it would answer a `NoWeightError`.
    """

    def __init__(self, window: Window, run_again: Callable[..., tuple[Step, Any]]) -> None:
        self._window, self._network = window, window.network
        self._kept = KeptPasses(window, run_again)
        self.splits = self.has_remedy = False
        self._check: WeightCheck | None = None
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        weighting = self.weighting and self.weighting.as_state()
        return {
            "unit": self._unit,
            "weighting": weighting,
            "checked": self._checked_for,
            "drift": self._drift.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weighting = state.get("weighting")
        self.weighting = Weighting.from_state(weighting) if weighting else None
        self._unit: float | None = state.get("unit")  # the items in a sample of the first batch
        self._checked_for: int = state.get("checked", 0)
        self._drift = Drift()
        self._drift.load_state_dict(state.get("drift", {}))
        self._recorder: ScalarRecorder | None = None
        self._passes = -1, 0  # the latest iteration, and its passes so far
        self._examined_at, self._repeated_at, self._shared_parts = -1, -1, 0
        self._end_check()

    @property
    def may_check(self) -> bool:
        """Whether the next pass may be checked."""
        is_due = is_check_due(self._network.attempted_updates) or self._checked_for < _PASSES
        return self._check is not None or is_due

    def begin(self, step: Step) -> AbstractContextManager[Any] | None:
        """Call this before a pass that is combined with others. Returns its context, if any."""
        iteration, passes = self._passes
        self._passes = step.iteration, passes + 1 if iteration == step.iteration else 0
        if step.is_retry:
            self._kept.passes = [k for k in self._kept.passes if k.step.iteration != step.iteration]
        purpose = _PASSES if self._is_strict else _RANKS if self._network.replicas.count > 1 else 0
        if step.opens_window and purpose and self._examined_at != step.iteration:
            is_due = purpose > self._checked_for or is_check_due(self._network.attempted_updates)
            if is_due and self._check is None:
                self._check = self._new_check(self.weighting, self._drift)
                self._checked_for = max(purpose, self._checked_for)
        if self._check is not None:
            self._check.note_kept(self._kept.keep(step, self._passes[1]).batch)
        return self._new_recorder()

    def read(self, step: Step, loss: Any, prediction: Any, batch: Any) -> Reading:
        """The pass's reading, with the weighting that is in force."""
        return self._weighed(reading_of(step, loss, prediction, batch))

    def pair(self, step: Step, pair: Any, prediction: Any, batch: Any) -> tuple[Any, Weight | None]:
        """The loss and the weight of `(total, count)`. After a mean, the second is a metric."""
        total, second = reading_of(step, pair[0], prediction, batch), pair[1]
        if not is_total(total, second):
            return named_pair(pair), None
        count = torch.as_tensor(checked_weight(second))
        if not self._network.attempted_updates:
            subjects = self._kept.subjects_now(step, total, self._passes[1])
            if self._network.replicas.sharded:  # a rank cannot run the model by itself
                subjects = [subject for subject in subjects if not subject.has_model]
            with step.autocast():
                if is_metric(total, second, subjects):
                    self._refuse(f"The loss of {self._network.name!r} {NO_COUNT}")
        return pair[0] / count.where(count > 0, 1), count if isinstance(second, Tensor) else second

    def stated(self, weight: Weight) -> Weight:
        """Take note of a weight that is the user's word, on this rank at least."""
        if self._unit is None and self._network.replicas.count > 1:
            self._agree_on_unit(1)
        return weight

    def add(self, step: Step, backward: Callable[[Step], Tensor]) -> Tensor:
        """Add the pass to the window through `backward`, and check its weight if that is due."""
        reading, check = step.given_weight, self._check
        if isinstance(reading, Reading):
            self._complete(step, reading)
            if self.weighting is None or self.weighting.main != EQUAL:
                if self.weighting and check is None and self._network.replicas.everyone.size == 1:
                    self._weigh_newcomers(step, reading, self.weighting)
                self._drift.note(reading, self.weighting)
        if check is None:
            return backward(step)
        passes, ranks = self._kept.passes, self._network.replicas.everyone
        kept = passes[-1]
        kept.step, kept.penalties = fresh_copy(step, None, None), len(step.penalties)
        kept.weighting, engine = self.weighting, self._network.require_engine()
        taps = taps_of(engine)
        kept.drawn = [list(tap.drawn) for tap in taps] if can_run_again(engine, taps) else None
        is_first = self._examined_at != step.iteration or not self._window.parts
        if not (is_first or self._shared_parts or ranks.size == 1):
            return backward(step)
        is_known = self._window.stated_sum or (step.recompute and is_torchs(step.loss_fn))
        is_exempt = not isinstance(reading, Reading) or bool(is_known and not step.regularizers)
        can_repeat = all(k.drawn is not None and len(k.drawn) == len(taps) for k in passes)
        # The first update cannot wait for a window in which the step has all its iterators.
        can_try = can_repeat or not (kept.drawn is None or self._network.attempted_updates)
        own = is_exempt, can_try, can_repeat, self._window.parts or 1
        exempt, triable, repeatable, parts = zip(*ranks.gathered(own), strict=True)
        # Ranks may split a batch into different numbers of parts, and must experiment together.
        self._shared_parts = (min(parts) if is_first else self._shared_parts) - 1
        self._examined_at = step.iteration
        if any(exempt) or not isinstance(reading, Reading):
            self._end_check()
            return backward(step)
        if not all(triable):
            check.note_proposal(reading)
            kept.weighting = reading.weighting
            return backward(step)

        subjects, check.splits = self._kept.subjects(kept, reading), bool(self._window.parts)
        check.passes = self._window.size * (self._window.parts or 1) * self._network.replicas.count
        # The loss function alone can be tried while the graph is there, so no pass is repeated.
        on_output = [subject for subject in subjects if not subject.has_model]
        is_settled = bool(on_output) and check.examine(on_output, reading, more=True)
        if is_settled:
            self._decide(check)
        if is_settled and self._window.is_empty:
            self._apply(reading)
        has_values = bool(reading.values) or not (reading.weighting.terms and self._is_strict)
        kept.weighting = reading.weighting if has_values or has_compiled_code() else None
        loss = backward(step)
        if not is_settled:
            check.examine(subjects, reading)
            self._decide(check)
        found = self.weighting
        is_stale = found and not all(found.fills_alike(kept.weighting) for kept in passes)
        stale, full = zip(*ranks.gathered((bool(is_stale), check.is_full)), strict=True)
        if any(stale) and not all(repeatable):
            self._refuse(
                f"The first batch of {self._network.name!r} has to be repeated with the right "
                "weight, and cannot be, since the step function made an iterator for it. Make "
                f"that iterator before the run. {_STATE_IT}"
            )
        elif any(stale):
            again, loss = self._repeat_passes(backward)
            step.given_weight, step.weighted = again.weight, again.weighted
            step.backward_factor, self._repeated_at = again.backward_factor, step.iteration
        if any(full):
            self._end_check()
        return loss

    def examine_more(self, step: Step) -> None:
        """A batch has had another backward pass, which has been given the weight of its first."""
        reading = step.given_weight
        if self._examined_at != step.iteration or not isinstance(reading, Reading):
            return
        check = self._examine_once(step, reading)
        found, used = check.weighting(), reading.weighting
        is_same = (
            found is None or found.main == used.main or {found.main, used.main} == {SUM, EQUAL}
        )
        if check.has_failed or not is_same or (found and len(found.counts) != len(used.counts)):
            self._refuse(
                f"The backward passes of {self._network.name!r} are means over different items, "
                "or one is a sum. Add up their losses, and call backward once."
            )

    def differs_from(self, step: Step, other: Window) -> bool:
        """Whether a window that has taken this weigher's word for its weights has wrong ones."""
        reading = step.given_weight
        has_terms = isinstance(reading, Reading) and bool(reading.weighting.terms)
        return has_terms or (self._repeated_at == step.iteration and not other.is_empty)

    def drop_pass(self) -> None:
        """The pass that has begun was not made, or does not count."""
        del self._kept.passes[-1:]

    def skip_check(self) -> None:
        """The loss is checked for another network."""
        self._end_check()

    def forget(self) -> None:
        """Check again at the next window."""
        self.weighting, self._checked_for, self._examined_at = None, 0, -1
        self._end_check()

    def end_window(self) -> None:
        """Call this before the update. With batches of one sample, a check goes on after it."""
        if not (self._checked_for or self._check):  # no batches have been combined
            return
        ranks, number = self._network.replicas.everyone, self._network.attempted_updates + 1
        if (check := self._check) is not None:
            self._kept.clear()
            if all(ranks.gathered(check.has_seen_two_samples or check.is_full)):
                self._end_check()
        is_free = bool(self._drift.ranges) and ranks.size == 1 and self._drift.is_on_host
        is_due = is_free or number & (number - 1) == 0 or number % _DRIFT_EVERY == 0
        has_news, self._drift.has_new_terms = self._drift.has_new_terms and ranks.size == 1, False
        if self._checked_for and ((is_due and self._drift.read(ranks)) or has_news):
            self._checked_for = 0
        if check is not None and not check.evidence.errors:  # what the real batches have shown
            self.weighting = check.weighting() or self.weighting

    @property
    def _is_strict(self) -> bool:
        return self._window.size > 1 or self.splits

    def _agree_on_unit(self, own: float) -> float:
        """So that a mean over pixels counts in samples. Any unit will do that all ranks share."""
        self._unit = self._network.replicas.data.gathered(own)[0]
        return self._unit

    def _weigh_newcomers(self, step: Step, reading: Reading, known: Weighting) -> None:
        """A term that starts between two checks has an experiment of its own, before it counts."""
        had_news, self._drift.has_new_terms = self._drift.has_new_terms, False
        self.weighting = self._drift.with_newcomers(reading, known)
        if self._drift.has_new_terms:
            self._apply(reading)
            found = self._examine_once(step, reading).weighting()
            if found and found.counts[: len(known.counts)] == known.counts:  # the buffers' order
                sums = {name: count for name, count in found.terms.items() if count == SUM}
                self.weighting = self.weighting._replace(terms={**self.weighting.terms, **sums})
        self._drift.has_new_terms |= had_news
        self._apply(reading)

    def _examine_once(self, step: Step, reading: Reading) -> WeightCheck:
        """Experiment on the batch at hand, if the step can run again."""
        ranks = self._network.replicas.everyone
        subjects = self._kept.subjects_now(step, reading, self._passes[1])
        check = self._new_check(reading.weighting, Drift())
        if all(ranks.gathered(bool(subjects))):
            check.examine(subjects, reading)
        return check

    def _new_check(self, present: Weighting | None, drift: Drift) -> WeightCheck:
        models = models_used_by(self._network.require_engine())
        return WeightCheck(self._network.replicas.everyone, present, drift, models)

    def _end_check(self) -> None:
        self._check = None
        self._kept.clear()

    def _new_recorder(self) -> ScalarRecorder | None:
        """A dispatch mode would make compiled code run eagerly."""
        has_terms = self.weighting is not None and self.weighting.terms and self._is_strict
        self._recorder = ScalarRecorder() if has_terms and not has_compiled_code() else None
        return self._recorder

    def _weighed(self, reading: Reading) -> Reading:
        reading.unit = self._unit or self._agree_on_unit(reading.items_per_sample)
        self._apply(reading)
        return reading

    def _apply(self, reading: Reading) -> None:
        if self.weighting is not None:
            reading.adopt(self.weighting)
        elif self._window.stated_sum:
            reading.weighting = Weighting(SUM)

    def _complete(self, step: Step, reading: Reading) -> None:
        if self._recorder is not None:
            self._recorder.fill(reading)
            self._recorder = None
        if step.penalties:
            reading.add_penalties(step.penalties)

    def _decide(self, check: WeightCheck) -> None:
        found = check.weighting()
        if check.is_ambiguous and self._is_strict:
            self._refuse(
                f"The loss of {self._network.name!r} is a sum over a constant that is both the "
                "number of samples and the length of another dimension, so its batches could be "
                "meant to be averaged or to be added up. For the first, divide by the batch's own "
                "size, as in loss.sum() / len(x). For the second, multiply by 1 / length."
            )
        if found is not None:
            self.weighting = found
        elif check.has_failed and not self._is_strict:
            self.weighting = Weighting(EQUAL)
        elif check.has_failed:
            self._refuse(_no_weight(self._network.name, check.evidence))

    def _refuse(self, message: str) -> None:
        network = self._network
        if self.has_remedy or not network.attempted_updates:
            self.forget()
            raise NoWeightError(message)
        network.warn_once("weights", message)

    def _repeat_passes(self, backward: Callable[[Step], Tensor]) -> tuple[Step, Tensor]:
        """Fill the window again, with the weighting that is in force. Returns the last pass."""
        made: list[tuple[Step, Tensor]] = []

        def add(kept: KeptPass, step: Step, reading: Reading) -> None:
            if len(step.penalties) < kept.penalties:
                raise NoWeightError(
                    "A pass has to be repeated with the right weight, and one of its penalties "
                    "cannot be. Add that with Regularizer, or pass batch_weight=."
                )
            step.given_weight = self._weighed(reading)
            self._complete(step, reading)
            kept.weighting, made[:] = self.weighting, [(step, backward(step))]

        self._kept.repeat(self._new_recorder, add)
        return made[0]


def _no_weight(name: str, evidence: Evidence) -> str:
    off = f"{evidence.least_error:.1%}" if evidence.least_error < 10 else "far"
    cause = (
        "the loss clamps or bends a mean over its batch, as flooding and free bits do, or depends "
        "on its own value, as under `if loss > 1`. Apply that to each sample instead. Or make it"
        if evidence.has_kink
        else f"taken in parts, a few samples show that it can be {off} off, at best. If the loss "
        "compares samples, as a contrastive, a batch Dice or a load-balancing loss does, make it"
    )
    return (
        f"The batches of {name!r} cannot be combined into one big batch's gradient: {cause} a "
        "loss_fn of create_trainer, and give large batches to Microbatches. If torch.compile or a "
        f"kernel hides its denominator, have it return (total, count). {_STATE_IT}"
    )
