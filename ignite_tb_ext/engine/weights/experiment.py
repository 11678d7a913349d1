"""The experiment: a few samples as one batch, against the same samples in parts."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_tb_ext._torch.autograd import leaf_of, nodes_behind
from ignite_tb_ext._torch.devices import at_least_fp32
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.nested import is_flat, map_tensors, tensors_in
from ignite_tb_ext._torch.rng import ConstantNoise, seed_everything
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.engine.gradients import set_aside
from ignite_tb_ext.engine.weights.branches import ScalarReads, reads_of_the_batch
from ignite_tb_ext.engine.weights.curvature import Operations, compares_samples, operations_in
from ignite_tb_ext.engine.weights.evidence import LOSS, TOLERANCE, Key
from ignite_tb_ext.engine.weights.kinks import Kink, kinks_in, spans_samples
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.sampling import Batch, joined
from ignite_tb_ext.engine.weights.separation import scaled_terms
from ignite_tb_ext.engine.weights.terms import Term, operation_of
from ignite_tb_ext.engine.weights.trial import Trial

_MOST_TERMS = 32
_MOST_VALUES = 1 << 26  # of gradients; a larger model's are taken for its last layers only
_SKETCH = 4093  # values that stand for a tensor; a prime, so that no dimension folds onto itself


class Subject(NamedTuple):
    """A loss that can be computed again.

    Attributes:
        batch: The real batch, whose tensors have their samples first.
        run: Computes the loss of another such batch.
        guard: Makes a context that undoes the side effects of a `run`.
        has_model: Whether `run` calls the model. Otherwise the batch holds the model's output.
        precision: The type that autocast computes in, if it is on.
        parameters: The tensors that train. Reentrant checkpointing hides them from the graph.
        may_be_time: Whether the first dimension may be time instead.
    """

    batch: Batch
    run: Callable[[Batch], Reading]
    guard: Callable[[], AbstractContextManager[Any]]
    has_model: bool
    precision: torch.dtype | None = None
    may_be_time: bool = False
    parameters: Sequence[Tensor] = ()

    def spread(self) -> "Subject":
        """A subject whose batch is one list of tensors, with those as its parts.

        In a wrapper, `[x, y]` could pass for two pictures.
        """
        if not is_flat(given := self.batch[0]):
            return self
        return self._replace(batch=tuple(given), run=lambda parts: self.run((type(given)(parts),)))

    def drawing(
        self, drawn: Sequence[Any], giving: Callable[[Any], AbstractContextManager[Any]]
    ) -> "Subject":
        """A subject whose samples each have a share of what the step has drawn from iterators."""
        tensors = list(tensors_in(drawn))
        size = batch_size(self.batch) or next((len(t) for t in tensors if t.ndim), 1)

        def shared_out(tensor: Tensor) -> Any:
            rows = torch.arange(size * max(len(tensor) // size, 1)) % len(tensor)
            return tensor[rows].unflatten(0, (size, -1))

        def run(batch: Batch) -> Reading:
            own = (
                batch[-1][at].flatten(0, 1) if at in shares else t for at, t in enumerate(tensors)
            )
            with giving(map_tensors(drawn, lambda _: next(own))):
                return self.run(batch[:-1])

        shares = {at: shared_out(t) for at, t in enumerate(tensors) if t.ndim and len(t)}
        return self._replace(batch=(*self.batch, shares), run=run)

    def training(self, layers: Sequence[nn.Module]) -> "Subject":
        """The subject with these layers in train mode. Its guard restores their modes."""

        def run(batch: Batch) -> Reading:
            for layer in layers:
                layer.training = True
            return self.run(batch)

        return self._replace(run=run)

    def terms_of(self, samples: list[Batch]) -> set[str]:
        """The names of the loss's terms, for one batch of these samples."""
        with self.guard(), torch.enable_grad():
            seed_everything(0, with_devices=True)
            return set(self.run(joined(samples)).terms)

    def transposed(self) -> "Subject":
        """The subject with its samples taken from the second dimension."""

        def swapped(batch: Batch) -> Any:
            with torch.enable_grad():
                return map_tensors(batch, lambda t: t.transpose(0, 1) if t.ndim > 1 else t)

        def run(batch: Batch) -> Reading:
            return self.run(map_tensors(swapped(batch), Tensor.contiguous))

        return self._replace(batch=swapped(self.batch), run=run, may_be_time=False)


class _Outcome(NamedTuple):
    reading: Reading
    results: dict[Key, Tensor]  # vectors on the CPU
    kinks: list[Kink]
    operations: dict[str, Operations]  # by term
    reads: dict[int, float]


class Experiment:
    """Computes a loss, or its gradient, for some samples and for unequal parts of them.

    Args:
        subject: The loss.
        samples: Two or more batches of one sample.
        by_value: Compare the losses, for a metric. Training compares their gradients, since at the
            start every sample's loss is alike.
        single: How many of the samples, the first, each make a part by themselves.
    """

    def __init__(
        self, subject: Subject, samples: list[Batch], *, by_value: bool, single: int
    ) -> None:
        self._single = single
        self._subject, self._samples, self._by_value = subject, samples, by_value
        self._leaves: list[Tensor] = []  # with respect to which gradients are taken
        self._types = {subject.precision or torch.float32}
        self._loops: set[str] = set()  # the families that have a term for each sample
        self._noise = ConstantNoise()
        if subject.precision is not None and not subject.has_model:  # in fp32 it shows more
            self._samples, self._types = map_tensors(samples, _widened), {torch.float32}

    def run(self, *, by_term: bool = False) -> Trial:
        """With `by_term`, also for each term, and how much two runs differ by chance."""
        scalars = (t for t in tensors_in(self._samples) if t.is_floating_point() and not t.ndim)
        if not self._subject.has_model and any(True for _ in scalars):
            raise LookupError("The model's output holds a result of its whole batch.")
        size = len(self._samples)
        try:
            single = min(self._single, size - 1)
            middle = single + ((size - single - 1) // 2 or 1)
            return self._trial(self._cut(*range(1, single + 1), middle), by_term)
        except (IndexError, RuntimeError, ValueError):  # `squeeze()` takes a batch of one apart
            if size < 4 and self._subject.has_model:
                raise
            self._samples = (
                self._samples if size >= 4 else [self._samples[at] for at in (0, 0, 1, 1, -1)]
            )
            return self._trial(self._cut(2), by_term)

    def run_doubled(self, number: int | None, *, by_term: bool) -> Trial:
        """Two copies of one of the latest `run`'s parts, or of all. They tell a sum from a mean."""
        part = self._samples if number is None else self._parts[number]
        return self._trial([part, part], by_term, is_doubled=True)

    def run_lowered(self, trial: Trial) -> Trial:
        """The trial, with a kink if the gradient changes when the loss is read as a low one."""
        real, low = (
            self._outcome(self._samples, False, lowered=at).results[LOSS]
            for at in ((), trial.reads)
        )
        is_changed = (low - real).norm() > max(TOLERANCE, trial.noise) * real.norm()
        return replace(trial, has_kink=bool(is_changed))

    def _cut(self, *cuts: int) -> list[list[Batch]]:
        edges = pairwise(sorted({0, *cuts, len(self._samples)}))
        self._parts = [self._samples[start:stop] for start, stop in edges]
        return self._parts

    def _trial(
        self, batches: list[list[Batch]], by_term: bool, *, is_doubled: bool = False
    ) -> Trial:
        samples = list(chain(*batches))
        whole = self._outcome(samples, by_term)
        parts = [self._outcome(batch, by_term, whole) for batch in batches]
        again = self._outcome(samples, False, seed=1) if by_term else whole
        result = whole.results[LOSS]
        if not 0 < (size := float(result.norm())) < math.inf:
            return Trial()
        rounding = 4 * max(torch.finfo(kind).eps for kind in self._types)
        chance = 3 * float((again.results[LOSS] - result).norm()) / size
        noise = max(chance, rounding, 1e-5 if self._by_value else 1e-4)
        sums = [outcome.reading.checksum for outcome in (whole, *parts)]
        # The loss is random, or the step has made the model's inputs from its whole batch.
        if not (noise < 0.3 and math.isclose(sums[0], sum(sums[1:]), rel_tol=rounding + 1e-4)):
            return Trial(noise=math.inf, is_chunked=not sums[0] and any(sums))
        trial = Trial([outcome.reading for outcome in (whole, *parts)], noise=noise)
        is_constant = len(set(trial.numbers(whole.reading.proposal.main))) == 1
        if (
            is_constant
            and not is_doubled
            and all(part.results[LOSS].equal(result) for part in parts)
        ):
            return Trial()  # the loss may not have seen these batches
        for key, own in whole.results.items():
            rows = [own, *(part.results.get(key, torch.zeros_like(own)) for part in parts)]
            trial.products[key] = [[float(one @ other) for other in rows] for one in rows]
        terms_by_reading = (reading.terms.values() for reading in trial.readings)
        sizes = [Counter(t.family for t in own if not t.is_task) for own in terms_by_reading]
        self._loops = {
            f for f, n in sizes[0].items() if n == sum(part[f] for part in sizes[1:]) > 1
        }
        trial.has_loops = bool(self._loops)
        trial.has_kink = spans_samples(*(outcome.kinks for outcome in (whole, *parts)))
        trial.reads = reads_of_the_batch(whole.reads, [part.reads for part in parts])
        trial.doubted = _of_one_sample(whole.reading.terms, self._loops)
        for name, operations in whole.operations.items():
            if compares_samples(operations, [part.operations.get(name, {}) for part in parts]):
                trial.curved.add(name)
        terms = [vector for key, vector in whole.results.items() if key[0] == "term"]
        if terms and not self._by_value:  # one term may be computed from another
            trial.overlap = float((sum(terms) - result).norm()) / size
        return trial

    def _outcome(
        self,
        samples: list[Batch],
        by_term: bool,
        whole: _Outcome | None = None,
        seed: int = 0,
        lowered: Collection[int] = (),
    ) -> _Outcome:
        with self._subject.guard(), torch.set_grad_enabled(not self._by_value), self._noise:
            seed_everything(seed, with_devices=True)
            with ScalarReads(lowered) as reads:
                reading = self._subject.run(joined(samples))
            results = {("value", name): _vector(value) for name, value in reading.named.items()}
            groups = self._groups(reading) if by_term else {}
            outcome = _Outcome(reading, results, [], {}, {})
            if self._by_value:
                results[LOSS] = _vector(reading.objective)
                self._note_type(reading.objective)
                for label, names in groups.items() if reading.values else ():
                    results["term", label] = _vector(sum(reading.values[name] for name in names))
            else:
                outcome.reads.update(reads.of_terms(reading))
                outcome.kinks.extend(kinks_in(reading.objective))
                for name, term in islice(reading.terms.items(), _MOST_TERMS):
                    of_whole = whole.operations.get(name, {}) if whole else {}
                    outcome.operations[name] = operations_in(reading.objective, term, of_whole)
                for label, names in groups.items():
                    with scaled_terms(reading, dict.fromkeys(names, 1)):
                        results["term", label] = self._gradient(reading.objective, 1, keep=True)
                # Another scale rounds in another way.
                results[LOSS] = self._gradient(reading.objective, 1 + 2 * seed, keep=False)
        reading.keep_counts_only()
        return outcome

    def _groups(self, reading: Reading) -> dict[str, list[str]]:
        """The terms that are measured together: each by itself, but a loop's as one."""
        groups: dict[str, list[str]] = {}
        for name, term in reading.terms.items():
            groups.setdefault(term.family if term.family in self._loops else name, []).append(name)
        return groups if len(groups) <= _MOST_TERMS else {}

    def _note_type(self, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_floating_point():
            self._types.add(value.dtype)

    def _gradient(self, loss: Tensor, scale: float, *, keep: bool) -> Tensor:
        nodes = list(nodes_behind([loss.grad_fn], reach=1 << 30))
        # Reentrant checkpointing refuses `autograd.grad`, which leaves `.grad` and DDP alone.
        is_reentrant = any(operation_of(node) == "CheckpointFunction" for node in nodes)
        if not self._leaves:
            hidden = reversed(self._subject.parameters if is_reentrant else ())
            shown = (leaf for leaf in map(leaf_of, nodes) if leaf is not None)
            self._choose_leaves(list(dict.fromkeys((*shown, *hidden))))
        scale *= 256 if torch.float16 in self._types else 1  # small gradients would underflow
        leaves = self._leaves
        found: Any = [None] * len(leaves)
        with set_aside(leaves) if is_reentrant else nullcontext():
            if is_reentrant:
                (loss * scale).backward(retain_graph=keep)
                found = [leaf.grad for leaf in leaves]
            elif nodes:
                scaled = loss * scale
                found = torch.autograd.grad(scaled, leaves, retain_graph=keep, allow_unused=True)
        return torch.cat(list(map(_sketch, leaves, found))) / scale

    def _choose_leaves(self, nearest_first: list[Tensor]) -> None:
        own = set(tensors_in(self._samples))
        if not self._subject.has_model and not own.issuperset(nearest_first):
            raise LookupError("The loss depends on more of the model than its output.")
        values, trained = 0, set(self._subject.parameters)
        for leaf in nearest_first:
            # Any other leaf is made anew by each pass.
            is_weight = isinstance(leaf, nn.Parameter) or leaf in trained
            if leaf in own or (values < _MOST_VALUES and is_weight):
                self._leaves.append(leaf)
                self._note_type(leaf)
                values += leaf.numel()


def _of_one_sample(terms: Mapping[str, Term], loops: Collection[str]) -> set[str]:
    """The terms in these loops that have a divisor which the others lack."""
    looped = {name: term for name, term in terms.items() if term.family in loops}
    alike = Counter(id(term.divisors) for term in looped.values())
    return {
        name for name, term in looped.items() if term.divisors and alike[id(term.divisors)] == 1
    }


def _widened(tensor: Tensor) -> Tensor:
    return at_least_fp32(tensor.detach()).requires_grad_(tensor.requires_grad)


def _vector(value: Any) -> Tensor:
    return torch.as_tensor(value).detach().cpu().double().reshape(1)


def _sketch(leaf: Tensor, gradient: Tensor | None) -> Tensor:
    """A short vector that is linear in the gradient, and has about its norm."""
    size = local_part(leaf).numel() * (1 + leaf.is_complex())
    if gradient is None:
        return torch.zeros(min(size, _SKETCH), dtype=torch.float64)
    values = at_least_fp32(local_part(gradient).to_dense())
    values = (torch.view_as_real(values) if values.is_complex() else values).flatten()
    if rows := (size - 1) // _SKETCH:
        signs = torch.arange(rows, dtype=torch.float64).square().sin().sign().to(values)
        folded = (signs[:, None] * values[: rows * _SKETCH].view(rows, -1)).sum(0)
        folded[: size - rows * _SKETCH] += values[rows * _SKETCH :]
        values = folded
    return values.cpu().double()
