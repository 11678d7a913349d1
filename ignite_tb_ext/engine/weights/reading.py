"""One batch's loss, and the counts of its items."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._distributed.shards import whole
from ignite_tb_ext._torch.devices import Weight, widest_float
from ignite_tb_ext._torch.loss_functions import (
    class_loss_options,
    is_plain_class_loss,
    known_reduction,
)
from ignite_tb_ext._torch.nested import leaves, tensors_in
from ignite_tb_ext._torch.outputs import is_number, summands_of, terms_of, total_of
from ignite_tb_ext._torch.samples import batch_size, is_list_of_samples
from ignite_tb_ext.engine.weights.counts import (
    EQUAL,
    IGNORED,
    SAMPLES,
    SUM,
    Count,
    Weighting,
    count_by_sample,
    counts_in,
    tensors_by_name,
)
from ignite_tb_ext.engine.weights.terms import Number, Term, class_total, terms_in

_MOST_PROPOSALS = 64


class Reading:
    """What a loss's graph and its batch say about its weight. Make it before the backward pass.

    A count is worked out on first use: that costs tensor work, and a lone batch does not need it.
    One that is made on the device stays there, unread.

    Args:
        loss: A scalar, or a dict of terms.
        target: With `output` and `inputs`, the batch that it was computed from.
        loss_fn: The function that gave it, if that is known.

    Attributes:
        named: The terms and metrics of a dict.
        objective: The loss with its penalties, until `release`.
        needs_samples: Whether a batch without samples is an error. Otherwise it counts as one.
        checksum: In an experiment, a sum over the samples of what the model was given.
        unit: How many of a plain mean's items count as one.
        values: By name, what each term adds to the loss, if that has been recorded.
    """

    def __init__(
        self, loss: Any, target: Any, output: Any, inputs: Any, loss_fn: Any = None
    ) -> None:
        self.batch, self.loss_fn = (target, output, inputs), loss_fn
        self._counts: dict[Count, Weight | None] = {}
        is_dict = type(loss) is not Tensor and isinstance(loss, Mapping)  # the second is slow
        self.named: dict[str, Any] = terms_of(loss) if is_dict else {}
        self.objective: Any = total_of(loss) if is_dict else loss
        self.unit: float = 1
        self.needs_samples, self.checksum = True, 0.0
        self.values: dict[str, Tensor] = {}
        # The denominator of torch's cross-entropy and NLL losses follows from the target.
        self._is_class_loss = is_plain_class_loss(loss_fn) and isinstance(target, Tensor)
        if not self._is_class_loss:
            is_split = type(output) is list and is_list_of_samples(output, self.samples)
            self.terms = terms_in(summands_of(loss), None if is_split else output)

    @cached_property
    def terms(self) -> dict[str, Term]:
        edge = getattr(self.objective, "grad_fn", None), 0
        if known_reduction(self.loss_fn) == "sum":
            return {"loss": Term(edge, is_visible=True)}
        count, is_safe = self._class_count()
        return {"loss": Term(edge, (count,), is_visible=True, safe_when_zero=is_safe)}

    def add_penalties(self, penalties: list[Tensor]) -> None:
        named = {f"penalty {at}": penalty for at, penalty in enumerate(penalties)}
        self.terms = self.terms | terms_in(named)
        self.objective = sum(penalties, self.objective)

    def release(self) -> None:
        """Let go of the loss, after its backward pass."""
        self.objective, self.named = None, {}

    def keep_counts_only(self) -> None:
        """Let go of the model's output too. Every count can still be worked out."""
        self.release()
        self.tensors, self.samples, self.batch = (
            self.tensors,
            self.samples,
            (self.batch[0], None, None),
        )

    @cached_property
    def samples(self) -> int | None:
        return batch_size(self.batch)

    @property
    def is_hidden(self) -> bool:
        """Whether the graph shows nothing of how the loss was reduced."""
        return not any(term.is_visible or term.divisors for term in self.terms.values())

    @property
    def is_mean(self) -> bool:
        """Whether the graph shows a division by what looks like a count."""
        return not all(map(self._is_doubtful, self.proposals("divisors")))

    @cached_property
    def weighting(self) -> Weighting:
        """How this batch is combined with others. Until it is set, it is the proposal."""
        return self.proposal

    @cached_property
    def proposal(self) -> Weighting:
        if self._looks_like_a_sum():
            return Weighting(SUM)
        if proposals := list(self.proposals("divisors")):
            return Weighting(min(proposals, key=self._is_doubtful))
        labels = (name for name, t in self.tensors.items() if name[0] == "0" and _are_labels(t))
        name = next(labels, None) if self.is_hidden else None
        return Weighting(SAMPLES if name is None else Count("unpadded", name, IGNORED))

    def adopt(self, weighting: Weighting) -> None:
        """A loss that has changed its form goes by its own graph, until the next check."""
        main = weighting.main
        if self.has(main) or (main.is_from_graph and self.terms.keys() <= weighting.terms.keys()):
            self.weighting = weighting

    @property
    def value(self) -> Weight:
        """How many items the loss is a mean over."""
        return self.weight(self.weighting.main)

    def weight(self, count: Count) -> Weight:
        """The count, in the run's unit. A sum has one too: the items that it adds up."""
        found = self.count(count)
        if found is None:  # the term is left out, as for a batch with nothing to count
            return 0
        if self.unit == 1 or not count.is_from_graph:
            return found
        is_whole = isinstance(found, int) and not found % self.unit
        return found // self.unit if is_whole else found / self.unit

    def count(self, count: Count) -> Weight | None:
        """None if this batch lacks the term or the tensor."""
        if count not in self._counts:
            self._counts[count] = self._counted(count)
        return self._counts[count]

    def is_counted(self, count: Count) -> Weight:
        """1, or 0 if its weight is only a clamp, as for a batch without objects or labels."""
        if count.kind == "clamped" and count.shift:
            targets = (tensor for name, tensor in self.tensors.items() if name[0] == "0")
            return math.prod((target > 0).any() for target in islice(targets, 1))
        items = [*self.proposals("items")] if count.kind == "clamped" else []
        if self.weighting.is_masked and count == self.weighting.main and self.has(count):
            items = [own for own in self.proposals("items") if own.of == count.of]
        return math.prod(_evaluated(self.weight(own) > 0) for own in items)

    def has(self, count: Count) -> bool:
        if not count.is_from_graph:
            return not count.of or count.of in self.tensors
        return count.of in self.terms and len(self.terms[count.of].divisors) == count.value

    def proposals(self, kind: str) -> Iterator[Count]:
        for name, term in list(self.terms.items())[:_MOST_PROPOSALS]:
            is_scaled_sum = term.items is not None and not term.is_plain_sum
            has_items = term.mask is not None or is_scaled_sum
            if {"divisors": term.divisors, "scale": term.factors, "items": has_items}[kind]:
                yield Count(kind, name, len(term.divisors))

    def own_counts(self) -> dict[str, Count]:
        """By term, its divisors. The chunks of a sum that is divided once have the first one's.

        A loop's terms, one for each sample, have none.
        """
        own: dict[str, Count] = {}
        firsts: dict[int, Count] = {}  # by the divisors' id
        sizes = Counter(term.family for term in self.terms.values())
        numbered = {term.family for name, term in self.terms.items() if "/" in name}
        for count in self.proposals("divisors"):
            term = self.terms[count.of]
            if not (term.family in numbered and 1 < sizes[term.family] == self.samples):
                own[count.of] = firsts.setdefault(id(term.divisors), count)
        return own

    def likeliest(self) -> Count:
        """The proposal. Hidden labels that repeat an input are shifted. This reads tensors."""
        count = self.proposal.main
        if count.kind != "unpadded":
            return count
        labels = self.tensors[count.of]
        alike = (t for t in self.tensors.values() if t is not labels and t.shape == labels.shape)
        repeats = any(((ids == labels) | (labels == IGNORED)).all() for ids in alike)
        return count._replace(shift=int(repeats))

    def candidates(self) -> list[Count]:
        """All the counts that are worth trying. This reads from the device."""
        folded = *self.proposals("scale"), *self.proposals("items")
        clamped = [count._replace(kind="clamped") for count in self.proposals("divisors")][:1]
        clamped += [count._replace(shift=1) for count in clamped]
        plain = (count for item in self.tensors.items() for count in counts_in(*item))
        return [*self.proposals("divisors"), SUM, SAMPLES, *folded, *plain, *clamped]

    @property
    def safe_when_zero(self) -> bool:
        """Whether the loss is known to give zero gradients, not NaN, with nothing to count."""
        return len(self.terms) == 1 and all(term.safe_when_zero for term in self.terms.values())

    @property
    def items_per_sample(self) -> int:
        """A sample's items in a plain mean, such as pixels. Tokens count for themselves."""
        count = self.weighting.main
        number = self.count(count) if count.is_from_graph and not self._is_class_loss else None
        if isinstance(number, int | float) and number and self.samples:
            return 1 if number % self.samples else int(number // self.samples)
        return 1

    def as_mean(self) -> Count | None:
        """The count, if what divides this sum is the batch's own size. This reads tensors.

        `x.sum() / BATCH_SIZE` is meant as a mean: a big batch would have another constant. So is a
        sum over `num_items_in_batch`, if that is not the window's. Two may be any `/ 2`.
        """
        if self.terms and self.over_own_size == self.terms.keys():
            return EQUAL
        count = next(self.proposals("divisors"), None)
        counts = (c for item in self.tensors.items() for c in counts_in(*item))
        plain = (float(self.count(c) or 0) for c in counts)
        return count if self.stated_divisor is not None and self.stated_divisor in plain else None

    @property
    def over_own_size(self) -> set[str]:
        """The terms that are divided by the number of samples, once they are a single number."""
        size = self.samples or 0
        last = ((name, term.divisors[: term.shared]) for name, term in self.terms.items())
        return {name for name, own in last if size > 2 and size in filter(_is_plain, own)}

    @property
    def lengths(self) -> set[int]:
        """The sizes of the dimensions that the loss may add up, beside that of the samples."""
        tensors = [*tensors_in(self.batch[:2])] or tensors_in(self.batch)
        return {size for tensor in tensors for size in tensor.shape[1:]}

    @cached_property
    def stated_divisor(self) -> float | None:
        """What the loss is divided by, if that is a number that the batch holds."""
        count = next(self.proposals("divisors"), None)
        stated = [float(x) for _, x in leaves((self.batch[0], self.batch[2])) if is_number(x)]
        number = float(self.count(count) or 0) if count and stated else None
        return number if number in stated else None

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By name; a target's begins with 0. An evaluator's predictions count nothing."""
        found = tensors_by_name(self.batch).items()
        return {name: t for name, t in found if name[0] != "1" or not t.is_floating_point()}

    def _counted(self, count: Count) -> Weight | None:
        if count == SUM and self._is_class_loss:
            return _evaluated(self._class_count()[0])
        if count == SAMPLES and self.samples is None and self.needs_samples:
            raise ValueError(
                "Cannot tell how many samples this batch has: it holds no tensor with a batch "
                "dimension. Pass batch_weight= to create_trainer, or count= to WeightedMean."
            )
        if not count.of:
            return 1 if count == EQUAL or self.samples is None else self.samples
        if not self.has(count):
            return None
        if not count.is_from_graph:
            return count_by_sample(count, self.tensors[count.of]).sum()
        term = self.terms[count.of]
        if count.kind == "items" and term.mask is None:
            return None if term.items is None else _evaluated(term.items)
        if count.kind == "items" and term.mask is not None:  # over its own sum, it may be NaN
            return _evaluated(((term.mask != 0) & ~term.mask.isnan()).sum())
        first, *rest = map(_evaluated, term.divisors or (1,))
        product = math.prod(rest, start=first)
        if count.kind != "scale":
            return product
        scale = product / math.prod(map(_evaluated, term.factors))
        return scale.nan_to_num(0, 0) if isinstance(scale, Tensor) else scale

    def _class_count(self) -> tuple[Number, bool]:
        target, options = self.batch[0], class_loss_options(self.loss_fn)
        assert options is not None
        if target.is_floating_point():  # class probabilities: a plain mean over all positions
            return target.numel() // target.shape[min(1, target.ndim - 1)], False
        return partial(class_total, target, *options), options[0] is None

    def _looks_like_a_sum(self) -> bool:
        """Whether it is made of sums, or a loop's terms, that nothing divides by their number."""
        terms = self.terms.values()
        if any(term.is_plain_sum for term in terms):  # the others' factors are then coefficients
            return all(term.is_visible and not term.divisors for term in terms)
        if len(terms) < 3 or any(term.shared for term in terms):
            return False
        loops = Counter(term.family.rpartition("/")[2] for term in terms)
        if self.samples is None:  # as in an episode, whose terms are single numbers
            return all(isinstance(x, int) and x == 1 for term in terms for x in term.divisors)
        has_no_count = all(map(self._is_doubtful, self.proposals("divisors")))
        return has_no_count and set(loops.values()) == {self.samples}

    def _is_doubtful(self, count: Count) -> bool:
        """A term of the weights alone is divided by a number that has no samples in it."""
        with suppress(TypeError):  # raised for a tensor that is yet to be made
            product = math.prod(self.terms[count.of].divisors)  # type: ignore[arg-type]
            return not isinstance(product, Tensor) and bool(product % (self.samples or 1))
        return False


def _is_plain(number: Number) -> bool:
    return isinstance(number, int | float)


def _are_labels(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int64 and tensor.ndim > 1


def _evaluated(number: Number) -> Weight:
    value = number() if callable(number) else number
    if not isinstance(value, Tensor):
        return abs(value)
    return whole(value).to(widest_float(value.device), copy=True).abs_()
