"""The check of a loss's weight: experiments on successive batches, until they show nothing new."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext._torch.hooks import unobserved
from ignite_tb_ext._torch.nested import bytes_in, tensors_in
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.engine.weights.counts import EQUAL, SAMPLES, SUM, Count, Weighting
from ignite_tb_ext.engine.weights.drift import Drift
from ignite_tb_ext.engine.weights.evidence import LOSS, TOLERANCE, Evidence
from ignite_tb_ext.engine.weights.experiment import Experiment, Subject
from ignite_tb_ext.engine.weights.modes import layers_with_terms
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.sampling import Batch, SamplePool
from ignite_tb_ext.engine.weights.trial import Trial

Result = TypeVar("Result")

_DUE = frozenset({0, *(8**power for power in range(1, 12))})
_MOST_SAMPLES = 8
_MOST_CHEAP_SAMPLES = 128  # a loss of the hardest 16 compares no samples among 8
_FEWEST_SAMPLES = 3  # that have unequal parts
_RESERVE = 3  # experiments that are kept for samples unlike all that have been tried
_SMALL = 1 << 20  # values in the samples, for which an experiment costs next to nothing
_MOST_BATCHES, _MOST_BYTES = 32, 256 << 20  # that are kept, in case their weights change


class WeightCheck:
    """Gathers evidence on one loss.

    A loss or a model may make collectives of its own, so all ranks run the same experiments.

    Args:
        ranks: Those that call `examine` together.
        present: The outcome of an earlier check.
        drift: Has been shown the real batches.
        models: Those that the loss is computed with, in training.
        by_value: As for `Experiment`.

    Attributes:
        evidence: What has been found so far.
        batches: How many the caller has kept.
        passes: Set it to the number that one update has, over all ranks.
        splits: Set it if the losses are those of a batch's parts.
    """

    def __init__(
        self,
        ranks: Group,
        present: Weighting | None,
        drift: Drift,
        models: Sequence[nn.Module] = (),
        *,
        by_value: bool = False,
    ) -> None:
        self._models = models
        self._layers: list[nn.Module] | None = None  # that stay in train mode, once they are known
        self._ranks, self._present, self._by_value = ranks, present, by_value
        self.evidence, self.batches, self._bytes, self.passes = Evidence(), 0, 0, 1
        self._pool, self._level, self._room = SamplePool(), 0, 2
        self._drift, self._has_drifted = drift, False  # since the latest experiment
        self._proposal: Weighting | None = None  # the first batch's
        # What a sum of the whole loss is meant as. It is kept, since later batches may be short.
        self._mean = present.main if present and SUM not in present.terms.values() else None
        self.splits = False
        self._means: set[str] = set()  # the terms whose sums are meant as means
        self._is_length = False  # whether the first batch has as many samples as steps, say
        self._trials: list[Trial] = []
        self._stated: set[float] = set()  # the divisors that real batches have brought along
        self._counts: dict[Count, None] = {}  # in the order of preference
        self._most = _MOST_SAMPLES  # in the next experiment that is not cheap
        self._experiments_left: float = 6 + _RESERVE if present is None else 2

    @property
    def is_full(self) -> bool:
        """Whether the caller should keep no more batches, and end the check."""
        is_spent = self._experiments_left <= 0
        return is_spent or self.batches >= _MOST_BATCHES or self._bytes >= _MOST_BYTES

    @property
    def has_seen_two_samples(self) -> bool:
        return self._pool.has_pair

    @property
    def has_failed(self) -> bool:
        """Whether experiments have shown that no weighting is right."""
        return bool(self.evidence.errors) and self.weighting() is None

    @property
    def is_ambiguous(self) -> bool:
        """Whether a sum is taken for a mean by a constant that may as well be another length."""
        found = self.weighting() if self._is_length else None
        return found is not None and EQUAL in found.counts

    def weighting(self) -> Weighting | None:
        """The right one. None if there is none, and while nothing has been shown."""
        self.evidence.distinct, self.evidence.terms_are_free = self._drift.distinct, self._by_value
        if self.evidence.errors:
            return self._as_meant(self.evidence.weighting(self._present))
        known = self._present or self._proposal
        return self.evidence.completed(known) if known and self._drift.distinct else None

    def _as_meant(self, found: Weighting | None) -> Weighting | None:
        """A sum over the batch's own size is meant as a mean, though that is a constant here."""
        if found is None or found.main != SUM or found.terms or self._mean is None:
            return found and self.evidence.with_means(found, self._means)
        numbers = (set(trial.numbers(self._mean)) for trial in self._trials)
        is_constant = self._mean.kind == "divisors" and all(len(same) < 2 for same in numbers)
        return found._replace(main=self._mean) if self._mean == EQUAL or is_constant else found

    def note_kept(self, batch: Any) -> None:
        self.batches += 1
        self._bytes += bytes_in(batch)

    def note_proposal(self, real: Reading) -> None:
        self._proposal = self._proposal or real.proposal

    def examine(self, subjects: Sequence[Subject], real: Reading, *, more: bool = False) -> bool:
        """Experiment on the first subject that allows it. Returns whether one did.

        Args:
            subjects: The same loss, the cheapest way to compute it first.
            real: The loss as the batch has really given it.
            more: Whether the call will be repeated with more subjects, if none of these will do.
        """
        if self._proposal is None and self._present is None and not self.splits:
            self._mean = next(filter(None, self._ranks.gathered(real.as_mean())), None)
            self._is_length = any(self._ranks.gathered(real.samples in real.lengths))
        if self._proposal is None:
            self._means = set().union(*self._ranks.gathered(self._meant_as_means(real)))
        if self._present is None and not self.splits and real.stated_divisor is not None:
            self._stated.add(real.stated_divisor)
        if any(self._ranks.gathered(len(self._stated) > 1)):  # so it is not the window's count
            self._mean = self._mean or next(real.proposals("divisors"), None)
        self.note_proposal(real)
        self._has_drifted |= self._drift.read(self._ranks)
        if not more:
            subjects = [*subjects, *(s.transposed() for s in subjects if s.may_be_time)]
        refuted = None
        for level in range(self._level, len(subjects)):
            if self._try(subjects[level], real):
                if not (subjects[level].may_be_time and self.has_failed):
                    return True
                # If the other way cannot be tried, as with a carried state, nothing has been shown.
                shapes = {tensor.shape[:2] for tensor in tensors_in(subjects[level].batch)}
                refuted = None if len(shapes) == 1 and len(*shapes) == 2 else self.evidence
            elif self.evidence.errors:  # this batch is at fault, since an earlier one would do
                return True
            self._pool, self._level, self.evidence = SamplePool(), level + 1, Evidence()
            self._trials, self._counts = [], {}
        if not more or refuted:
            self._level = 0
        if not more:
            self._experiments_left -= 3
            self.evidence = refuted or self.evidence
        return False

    def _meant_as_means(self, real: Reading) -> set[str]:
        if (known := self._present) is None:
            return set() if self.splits else real.over_own_size
        divided = (name for name, term in real.terms.items() if term.divisors)
        return {name for name in divided if known.terms.get(name, known.main) == EQUAL}

    def _try(self, subject: Subject, real: Reading) -> bool:
        pool = self._pool
        offered = _attempt(partial(pool.offer, subject.batch)) or 0
        size = batch_size(subject.batch) or 0
        values = sum(tensor.numel() for tensor in tensors_in(subject.batch))
        is_cheap = values * offered < _SMALL * size and not subject.has_model
        if not is_cheap:  # it must fit into memory
            self._room = max(self._room, size)
            offered = min(offered, self._room)
        is_thorough = self._present is None and (is_cheap or not self._is_plain(real))
        is_novel = pool.is_novel or self._most != _MOST_SAMPLES
        is_routine = is_thorough and self._experiments_left > _RESERVE
        is_wanted, self._has_drifted = self._has_drifted or is_novel or is_routine, False
        offers, wishes, sizes, cheap = zip(
            *self._ranks.gathered((offered, is_wanted, size, is_cheap)), strict=True
        )
        if not min(offers) or not any(wishes):
            return bool(min(offers))
        samples, rest = pool.take(min(*offers, _MOST_CHEAP_SAMPLES if all(cheap) else self._most))
        # A small batch may have nothing to count in a way that no tensor shows.
        single = max(*self._ranks.gathered(pool.empty), int(min(sizes) < 4))
        subject = subject.training(self._layers_with_terms(subject, samples))
        self._experiments_left -= 0.5 if all(cheap) else 1 if len(samples) <= _MOST_SAMPLES else 2
        experiment = partial(Experiment, subject, by_value=self._by_value, single=single)
        if not self._judge(experiment(samples), real):
            return False
        # Among a few samples, a wrong count may fit by chance.
        if any(self._ranks.gathered(is_thorough and bool(rest))):
            self._judge(experiment([*rest, *samples][: len(samples)]), real)
        # If the samples' counts were unequal, more of them would show nothing new.
        is_shown = self.evidence.errors.get((LOSS, SAMPLES), 0) > 3 * TOLERANCE and pool.has_pair
        is_settled = is_shown and self._is_plain(real) and not (is_thorough and is_cheap)
        if all(self._ranks.gathered(is_settled)):
            self._experiments_left = 0
        return True

    def _judge(self, experiment: Experiment, real: Reading) -> bool:
        """Run it, also term by term if need be. False if the loss raised."""
        before = self.evidence, list(self._trials)
        if not self._run_all(experiment, real, by_term=False):
            return False
        is_inexact = self.evidence.least_error > self.evidence.noise
        has_terms = self._drift.distinct or (self._present and self._present.terms)
        may_differ = any(self._ranks.gathered(self._trials[len(before[1])].terms_differ))
        may_differ |= bool(self._means) and self._mean is None
        if self.evidence.errors and (is_inexact or has_terms or may_differ):
            self._run_all(experiment, real, by_term=True)
        self._most = self._next_size(real)
        if self.evidence.noise == math.inf:  # the loss is random, or its gradient is all rounding
            self.evidence, self._trials = before
            self._experiments_left -= 1
        return True

    def _layers_with_terms(self, subject: Subject, samples: list[Batch]) -> list[nn.Module]:
        def terms_with(layers: list[nn.Module]) -> set[str]:
            return _attempt(partial(subject.training(layers).terms_of, samples)) or set()

        if self._layers is None and subject.has_model:
            self._layers = layers_with_terms(self._models, terms_with, self._ranks)
        return self._layers or []

    def _next_size(self, real: Reading) -> int:
        """A few samples may give a term no gradient, as when it needs two of one class.

        Or all of them may count, where of the real batch only the hardest do.
        """
        if any(self._ranks.gathered(self._trials[-1].is_chunked)):
            return _FEWEST_SAMPLES
        is_blank = not self.evidence.errors or 0 in self.evidence.sizes.values()
        is_blank |= any(self._ranks.gathered(self._trials[-1].counts_all_unlike(real)))
        return _MOST_CHEAP_SAMPLES if is_blank and self.evidence.noise < math.inf else _MOST_SAMPLES

    def _is_plain(self, real: Reading) -> bool:
        """Whether it is one visible term, whose proposed count has been right so far."""
        found = self.weighting()
        is_proposed = found is not None and found[:2] == real.proposal[:2]
        return is_proposed and len(real.terms) == 1 and not real.is_hidden

    def _run_all(self, experiment: Experiment, real: Reading, *, by_term: bool) -> bool:
        """Run it, and then twice each part that alone has given a term its gradient."""
        if not self._run(partial(experiment.run, by_term=by_term), real):
            return False
        trial, lone = self._trials[-1], self._trials[-1].lone_parts
        if not by_term and any(self._ranks.gathered(bool(trial.reads))):
            self._run(partial(experiment.run_lowered, trial), real)
        # A divisor that is clamped to 1 looks like a constant, in samples that count 1 at most.
        is_one = any(
            max(trial.numbers(count), default=0) == 1 for count in real.proposals("divisors")
        )
        if any(self._ranks.gathered(is_one)):
            self._run(partial(experiment.run_doubled, None, by_term=by_term), real)
        for part in [*lone, 0, 0][: min(max(self._ranks.gathered(len(lone))), 2)]:
            self._run(partial(experiment.run_doubled, part, by_term=by_term), real)
        return True

    def _run(self, experiment: Callable[[], Trial], real: Reading) -> bool:
        """Judge every count by all that the ranks have tried. False if the loss raised on any."""
        trial = _attempt(experiment)
        for counts in self._ranks.gathered(None if trial is None else trial.candidates()):
            if counts is None:
                return False
            self._counts |= dict.fromkeys(counts)
        assert trial is not None
        self._trials.append(trial)
        own = Evidence(is_hidden=real.is_hidden, unusable=set(self.evidence.unusable))
        tried = max((t.readings[0].samples or 1 for t in self._trials if t.readings), default=1)
        own.growth = self.passes * (real.samples or 1) / tried
        found = [earlier.evidence(self._counts) for earlier in self._trials]
        for evidence in found:
            own.add(evidence)
        for earlier, evidence in zip(self._trials, found, strict=True):
            if earlier.readings and not evidence.sizes and evidence.least_error <= evidence.noise:
                own.add_for_terms(evidence, earlier.readings[0].terms)
        if not all(term.is_visible for term in real.terms.values()):
            shown = {*real.terms, *(term.family for term in real.terms.values())}
            own.unusable |= {count for count in self._counts if not real.has(count)}
            own.unusable |= {
                key for key, _ in own.errors if key[0] == "term" and key[1] not in shown
            }
        self.evidence = Evidence()
        for evidence in self._ranks.gathered(own):
            self.evidence.add(evidence)
        return True


def is_check_due(number: int) -> bool:
    """Whether to check at this update or evaluation, counted from 0."""
    return number in _DUE


def _attempt(action: Callable[[], Result]) -> Result | None:
    """A loss may refuse part of a batch in any way. That is no fault of the user's."""
    try:
        with warnings.catch_warnings(), unobserved():
            warnings.simplefilter("ignore")
            return action()
    except Exception:
        logging.getLogger("ignite_tb_ext").debug("No experiment on this loss.", exc_info=True)
        return None
