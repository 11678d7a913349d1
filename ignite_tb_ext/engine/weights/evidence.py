"""What experiments have shown, and the weighting that follows from it."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from ignite_tb_ext.engine.weights.counts import EQUAL, SAMPLES, SUM, Count, Weighting

Key = tuple[str, str]  # the loss, a "term" of its graph, or a charted "value"; and its name

LOSS: Key = ("loss", "")
TOLERANCE = 0.01  # of the gradient's norm
_SMALL = 0.03  # the size of auxiliary terms that get no backward pass of their own
NEARLY = TOLERANCE / 2  # the error of a count that will do if none is exact
_HINT = NEARLY / 5  # that of one which is only less likely than others


@dataclass
class Evidence:
    """The results of any number of experiments, on any number of ranks.

    Attributes:
        errors: The largest relative error that each count has given.
        sizes: Each term's largest share of the gradient.
        noise: The error that rounding and chance may cause. It is infinite for a random loss.
        overlap: How far the terms' gradients are from adding up to the loss's.
        growth: How many times more samples an update has than the experiments had.
        as_proposed: The counts that have equalled what the graph proposed.
        unusable: Those that the real loss does not show, since it is compiled, say.
        distinct: The terms that real batches have shown to have a count of their own, with that.
        is_hidden: Whether the real loss shows nothing.
        has_loops: Whether it has a term for each sample. Their names then stand for no count.
        has_kink: Whether it bends at a mean over samples, so that no count stays right.
        terms_are_free: Whether to take terms apart even where one count is within tolerance.
    """

    errors: dict[tuple[Key, Count], float] = field(default_factory=dict)
    sizes: dict[Key, float] = field(default_factory=dict)
    noise: float = 0.0
    overlap: float = 0.0
    growth: float = 1.0
    as_proposed: set[Count] = field(default_factory=set)
    unusable: set[Count | Key] = field(default_factory=set)
    distinct: dict[str, Count] = field(default_factory=dict)
    is_hidden: bool = False
    has_loops: bool = False
    has_kink: bool = False
    terms_are_free: bool = False

    def add(self, other: "Evidence") -> None:
        for key, error in other.errors.items():
            self.errors[key] = max(error, self.errors.get(key, 0))
        for term, size in other.sizes.items():
            self.sizes[term] = max(size, self.sizes.get(term, 0))
        self.noise, self.overlap = max(self.noise, other.noise), max(self.overlap, other.overlap)
        self.growth = max(self.growth, other.growth)
        self.as_proposed |= other.as_proposed
        self.unusable |= other.unusable
        self.is_hidden |= other.is_hidden
        self.has_loops |= other.has_loops
        self.has_kink |= other.has_kink

    def add_for_terms(self, exact: "Evidence", names: Container[str]) -> None:
        """If one count was right for a whole loss, those that were wrong are doubted for its terms.

        They are not refuted, since a term may have had nothing to count.
        """
        sizes = {
            term: min(size, 1) for term, size in self.sizes.items() if size and term[1] in names
        }
        for (key, count), error in exact.errors.items():
            for term, size in sizes.items() if key == LOSS and error > exact.noise else ():
                self.errors[term, count] = max(self.errors[term, count], min(error * size, _HINT))

    @property
    def least_error(self) -> float:
        """That of the best single count."""
        return min((self.errors[LOSS, count] for count in self._usable(LOSS)), default=math.inf)

    def weighting(self, present: Weighting | None) -> Weighting | None:
        """The simplest weighting that is right, or None. `present` is an earlier check's."""
        if self.has_kink:
            return None
        first = [] if present is None else present.counts
        tolerance = max(TOLERANCE, self.noise)
        likely = [c for c in self._usable(LOSS) if c.is_from_graph or not c.of or c in first]
        exact = self._single(self._fitting(LOSS, self.noise, first))
        exact = exact if exact and self._misweighed(exact.main) <= _SMALL else None
        near = self._single(self._fitting(LOSS, tolerance, first, likely))
        by_term = self._by_term(first, tolerance)
        is_near_enough = near and not self.terms_are_free and self._misweighed(near.main) <= _SMALL
        options = [exact, near if is_near_enough else None, by_term, near]
        if any(self._is_apart(key) for key in self.sizes):
            options.insert(0, by_term)
        elif present is not None and present.terms:  # later samples may happen to be all alike
            options.insert(0, present if self._upholds(present, self.noise) else by_term)
        options.append(self._single(self._fitting(LOSS, tolerance, first)))
        options.append(self._by_term(first, math.inf) if self.terms_are_free else None)
        limits = self.noise / 10, TOLERANCE / self.growth  # the second, if terms cannot be apart
        found = next((x for n in limits for x in options if x and self._lost_sum(x) <= n), None)
        if found is None:
            return None
        was_masked = present is not None and present.is_masked and present.main == found.main
        found = found._replace(is_masked=was_masked or self._is_masked(found.main))
        return self.completed(found._replace(values=self._for_values(found, present)))

    def completed(self, found: Weighting) -> Weighting:
        """The weighting, with the own count of each `distinct` term that no experiment has had."""
        unseen = {
            name: own
            for name, own in self.distinct.items()
            if not (("term", name) in self.sizes or own.of == found.main.of or self.has_loops)
        }
        return found._replace(terms={**found.terms, **unseen})

    def with_means(self, found: Weighting, means: Container[str]) -> Weighting:
        """The weighting, with the batches' mean for those of these terms that it adds up."""

        def meant(name: str, count: Count) -> Count:
            return EQUAL if count == SUM and name in means else count

        def is_no_mean(key: Key) -> bool:
            least = max(10 * self.errors.get((key, found.main), math.inf), self.noise / 10)
            return self.sizes[key] > _SMALL or self.errors.get((key, SAMPLES), 0) > least

        # A small term that has not been taken apart goes along with the others, unless it is a sum.
        names = [key[1] for key in self.sizes if found.terms or key[1] in means or is_no_mean(key)]
        counts = {name: meant(name, found.terms.get(name, found.main)) for name in names}
        if EQUAL not in counts.values() or self.has_loops or self.overlap > TOLERANCE:
            return found
        main = counts[names[0]]
        terms = {name: count for name, count in {**found.terms, **counts}.items() if count != main}
        charted = (name for _, name in self._keys("value"))
        values = {name: meant(name, found.values.get(name, found.main)) for name in charted}
        return Weighting(main, terms, {name: c for name, c in values.items() if c != main})

    def _is_masked(self, count: Count) -> bool:
        """Whether the items in its term's mask fit as well as it does, and the samples do not."""
        key = ("term", count.of) if ("term", count.of) in self.sizes else LOSS
        error = self.errors.get((key, count._replace(kind="items")), math.inf)
        is_divisor = count.kind in ("divisors", "scale")
        return is_divisor and error <= self.noise < self.errors.get((key, SAMPLES), 0)

    def _is_apart(self, key: Key) -> bool:
        """Whether a term is `distinct`, and is not known to be small."""
        return key[1] in self.distinct and (
            self.terms_are_free or not 0 < self.sizes[key] <= _SMALL
        )

    def _misweighed(self, count: Count) -> float:
        """The size of the terms that it does not fit. Other batches may show more of them."""
        sizes = ((key, size or 1) for key, size in self.sizes.items())  # it had nothing to count
        return math.hypot(*(size for key, size in sizes if self.errors[key, count] > self.noise))

    def _lost_sum(self, found: Weighting) -> float:
        """The largest error of a summed term that it averages. That grows with the samples."""
        errors = [0.0]
        for key in () if self.terms_are_free else self.sizes:
            error = self.errors.get((key, found.terms.get(key[1], found.main)), 0)
            if error > 10 * self.errors.get((key, SUM), math.inf):
                errors.append(error)
        return max(errors)

    def _single(self, fitting: list[Count]) -> Weighting | None:
        return Weighting(fitting[0]) if fitting else None

    def _keys(self, kind: str) -> list[Key]:
        return list(dict.fromkeys(key for key, _ in self.errors if key[0] == kind))

    def _usable(self, key: Key) -> list[Count]:
        return [count for of, count in self.errors if of == key and count not in self.unusable]

    def _fitting(
        self, key: Key, limit: float, first: list[Count], among: Iterable[Count] | None = None
    ) -> list[Count]:
        """The counts within `limit` that no other is clearly better than, the likeliest first."""
        errors = {c: self.errors[key, c] for c in (self._usable(key) if among is None else among)}
        limit = min(limit, 3 * min(errors.values(), default=0) + self.noise / 10)

        def rank(count: Count) -> tuple[bool, ...]:
            # The experiment runs a compiled loss eagerly, and so has seen its graph.
            is_unlike = count not in self.as_proposed
            is_own = count.kind == "divisors" if key[0] != "term" else count.of == key[1]
            is_clamped = count.kind == "clamped"
            return count not in first, is_clamped, not is_own, self.is_hidden and is_unlike

        return sorted((count for count, error in errors.items() if error <= limit), key=rank)

    def _by_term(self, first: list[Count], tolerance: float) -> Weighting | None:
        """As few counts as will do. The term that the fewest fit chooses first."""
        keys = self._keys("term")
        if not keys or self.unusable.intersection(keys):
            return None
        nearly = TOLERANCE if tolerance == math.inf else NEARLY
        fitting = {
            key: self._fitting(key, self.noise, first) or self._fitting(key, nearly, first)
            for key in keys
        }
        apart = {key: self.distinct[key[1]].of for key in keys if self._is_apart(key)}
        for key, counts in fitting.items():  # the samples may happen to fit another's count too
            own = [count for count in counts if count.of == apart.get(key)]
            fitting[key] = own or [c for c in counts if c.of not in apart.values()] or counts
        chosen: dict[Key, Count] = {}
        for key in sorted(filter(fitting.get, keys), key=lambda key: len(fitting[key])):
            chosen[key] = next((c for c in chosen.values() if c in fitting[key]), fitting[key][0])
        if not chosen:
            return None
        if tolerance == math.inf:  # a term for which no count is right is a mean over the samples
            chosen = dict.fromkeys(keys, SAMPLES) | chosen
        count = next(chosen[key] for key in keys if key in chosen)
        found = Weighting(count, {key[1]: own for key, own in chosen.items() if own != count})
        if any(own.kind == "clamped" for own in found.terms.values()):  # only the first can be
            return None
        return found if self._upholds(found, tolerance) else None

    def _upholds(self, weighting: Weighting, tolerance: float) -> bool:
        counts = {key: weighting.terms.get(key[1], weighting.main) for key in self._keys("term")}
        errors = [self.errors.get(pair, math.inf) for pair in counts.items()]
        return math.hypot(self.overlap, *errors) <= tolerance

    def _for_values(self, found: Weighting, present: Weighting | None) -> dict[str, Count]:
        """A value for which nothing fits, such as a correlation, is a mean over the samples."""
        values = {}
        for key in self._keys("value"):
            earlier = [present.values[key[1]]] if present and key[1] in present.values else []
            fitting = self._fitting(key, self.noise, [*earlier, *found.counts])
            count = next((c for c in (*earlier, found.main, *fitting) if c in fitting), SAMPLES)
            if count != found.main:
                values[key[1]] = count
        return values
