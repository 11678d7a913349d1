"""The outcome of one experiment, against which any count can be judged afterwards."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from operator import mul
from typing import Any

from ignite_tb_ext.engine.weights.counts import SAMPLES, SUM, Count
from ignite_tb_ext.engine.weights.evidence import LOSS, NEARLY, Evidence, Key
from ignite_tb_ext.engine.weights.reading import Reading

_EPSILON = 1e-4  # at most so much is added to a divisor that may be zero


@dataclass(eq=False)
class Trial:
    """Without readings, it has shown nothing.

    Attributes:
        readings: Of the whole batch, and of its parts.
        products: The inner products of their results, in that order.
        noise: As for `Evidence`.
        overlap: As for `Evidence`.
        has_loops: As for `Evidence`.
        has_kink: As for `Evidence`.
        doubted: The terms whose divisors may be those of one sample in a loop.
        curved: The terms that are no linear function of their sums over the samples.
        reads: The numbers of the loss's reads of its own value. See `branches.py`.
        is_chunked: Whether the step has given the model fewer samples at a time than it got.
    """

    readings: list[Reading] = field(default_factory=list)
    products: dict[Key, list[list[float]]] = field(default_factory=dict)
    noise: float = 0.0
    overlap: float = 0.0
    has_loops: bool = False
    has_kink: bool = False
    doubted: set[str] = field(default_factory=set)
    curved: set[str] = field(default_factory=set)
    reads: set[int] = field(default_factory=set)
    is_chunked: bool = False

    def candidates(self) -> list[Count]:
        return self.readings[0].candidates() if self.readings else []

    def numbers(self, count: Count) -> list[float]:
        return [float(reading.count(count) or 0) for reading in self.readings]

    def evidence(self, counts: Iterable[Count]) -> Evidence:
        evidence = Evidence(noise=self.noise, overlap=self.overlap, has_loops=self.has_loops)
        evidence.has_kink = self.has_kink
        evidence.sizes = {k: self._distance(k) for k in self.products if k[0] == "term"}
        # These may fit today by chance, and later be wrong by all of their size.
        unfit = {key: size for key, size in evidence.sizes.items() if self._has_no_weight(key[1])}
        unfit[LOSS] = math.hypot(*unfit.values())
        proposed = self.readings and self.numbers(self.readings[0].likeliest())
        for count in counts if self.readings else ():
            numbers = self.numbers(count)
            if numbers == proposed and count != SUM:
                evidence.as_proposed.add(count)
            for key in self.products:
                error = min(self._errors(key, count, numbers), default=math.inf)
                is_doubted = count.of in self.doubted or self._is_untested(key, count, numbers)
                evidence.errors[key, count] = max(error, NEARLY * is_doubted, unfit.get(key, 0))
        return evidence

    @property
    def lone_parts(self) -> list[int]:
        """The parts that alone give some term a gradient, so that a sum and a mean fit it alike."""
        filled = (self._filled(key) for key in self.products if key[0] != "value")
        return sorted({parts[0] for parts in filled if len(parts) == 1})

    @property
    def terms_differ(self) -> bool:
        """Whether the graph shows terms that are counted in different ways."""
        terms = self.readings[0].terms if self.readings else {}
        own = list(map(self._shares_in_graph, terms))
        is_unfit = any(map(self._has_no_weight, terms))
        is_mixed = len(set(map(self._adds_up_weights, terms))) > 1
        return any(not _are_alike(own[0], shares) for shares in own) or is_unfit or is_mixed

    def counts_all_unlike(self, real: Reading) -> bool:
        """Whether a divisor is the number of samples here, and a smaller one in the real batch."""
        for count in real.proposals("divisors") if self.readings else ():
            number = real.count(count)
            if isinstance(number, int) and number < (real.samples or 0):
                return self.numbers(count) == self.numbers(SAMPLES)
        return False

    def _adds_up_weights(self, name: str) -> bool:
        """Whether a term is a sum of as many items in each part as in the whole batch."""
        divisors = self.readings[0].terms[name].divisors
        whole, *parts = self.numbers(Count("items", name, len(divisors)))
        return bool(whole) and {*parts} == {whole}

    def _has_no_weight(self, name: str) -> bool:
        return name in self.curved or self._has_tasks(name)

    def _has_tasks(self, name: str) -> bool:
        """Whether a term divides by a count for each task, so that no weight fits.

        The counts may be equal as yet. They are one mask's if they also leave items out alike.
        """
        vectors: list[Any] = [getattr(r.terms.get(name), "vector", None) for r in self.readings]
        shapes = {getattr(vector, "shape", None) for vector in vectors}
        is_alike = len(shapes) == 1 and None not in shapes
        if not (is_alike and vectors[0].allclose(sum(vectors[2:], vectors[1]))):
            return False
        is_one = all(vector.min() == vector.max() for vector in vectors)
        return not is_one or _are_alike([float(v.max()) for v in vectors], self.numbers(SAMPLES))

    def _filled(self, key: Key) -> list[int]:
        return [at for at, row in enumerate(self.products[key][1:]) if row[at + 1] > 0]

    def _shares_in_graph(self, name: str) -> list[float]:
        """The parts' numbers by a term's divisors, or if they are clamped, by its items."""
        reading = self.readings[0]
        for count in (*reading.proposals("divisors"), *reading.proposals("items")):
            if count.of == name and reading.terms[name].divisors:
                whole, *parts = self.numbers(count)
                if math.isclose(whole, sum(parts), rel_tol=1e-3, abs_tol=_EPSILON):
                    return parts
        return []

    def _is_untested(self, key: Key, count: Count, numbers: list[float]) -> bool:
        """Any count fits a term that has no gradient here, so what its graph shows stands."""
        term = self.readings[0].terms.get(key[1]) if key[0] == "term" else None
        if term is None or not term.is_visible or self._filled(key):
            return False
        if own := self._shares_in_graph(key[1]):
            return count == SUM or not _are_alike(own, numbers[1:])
        if self._adds_up_weights(key[1]):
            return count == SUM
        return count != SUM and (
            term.is_plain_sum or (term.items is not None and not term.divisors)
        )

    def _errors(self, key: Key, count: Count, numbers: list[float]) -> Iterator[float]:
        whole, *parts = numbers
        if count == SUM:
            yield self._distance(key, *(1 for _ in parts))
        elif whole < _EPSILON:  # nothing counts, so there must be no gradient
            yield self._distance(key)
        elif count.kind == "clamped":
            gates = (float(reading.is_counted(count)) for reading in self.readings[1:])
            counted = sum(map(mul, gates, parts))
            if math.isclose(counted or min(parts), whole, rel_tol=1e-3):
                yield self._distance(key, *(part / whole for part in parts))
        elif count.kind == "divisors" and set(numbers) == {1}:  # it may be clamped
            yield max(self._distance(key, *parts), NEARLY * self._distance(key))
        elif len(set(numbers)) > 1:  # else it is a constant
            surplus = abs(sum(parts) - whole)
            if surplus <= 0.01 * whole:
                yield self._distance(key, *(part / sum(parts) for part in parts))
            if count.is_from_graph and surplus < len(parts):  # it is clamped, or has 1 added
                yield max(
                    self._distance(key, *(part / whole for part in parts)),
                    NEARLY * self._distance(key),
                )

    def _distance(self, key: Key, *shares: float) -> float:
        """From the whole batch's result to these shares of its parts'. An empty one may be NaN."""
        factors = [(at, factor) for at, factor in enumerate((-1, *shares)) if factor]
        table = self.products[key]
        squared = sum(a * b * table[i][j] for (i, a), (j, b) in product(factors, repeat=2))
        scale = (table if key[0] == "value" else self.products[LOSS])[0][0] or 1e-30
        return math.inf if math.isnan(squared) else math.sqrt(abs(squared) / scale)


def _are_alike(one: list[float], other: list[float]) -> bool:
    """Whether these are in proportion, or both nothing."""
    shares = [[x / max(sum(numbers), 1e3 * _EPSILON) for x in numbers] for numbers in (one, other)]
    return len(one) == len(other) and math.dist(*shares) < NEARLY
