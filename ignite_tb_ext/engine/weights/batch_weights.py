"""A batch's weight: how many items its loss is a mean over."""

import math
import numbers
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from ignite_tb_ext._compat.kernels_compat import assert_without_waiting
from ignite_tb_ext._torch.devices import Weight as Weight
from ignite_tb_ext._torch.loss_functions import (
    class_loss_options,
    counted_classes,
    ignored_class,
    is_plain_class_loss,
)
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.engine.weights.denominators import Denominator, denominators_of, is_plain_sum
from ignite_tb_ext.engine.weights.reductions import Divisor, LossTerm, reductions_in

Doubt = Literal["terms", "hidden", "constant"]


class LazyWeight:
    """The denominator of a loss's first term; or if it shows none, the number of samples.

    It is worked out on first use: that costs tensor work, and a lone batch does not need it.

    Attributes:
        unit: How many of the denominator's items count as one.
    """

    def __init__(self, loss_fn: Any, prediction: Any, target: Any, inputs: Any = None) -> None:
        self._loss_fn, self._target, self._inputs = loss_fn, target, inputs
        self._batch = target, prediction, inputs
        self._reductions: list[LossTerm] = []
        self.unit: float = 1

    def read(self, loss: Tensor) -> "LazyWeight":
        """Take from the loss's graph what the backward pass would free."""
        if self.needs_graph:
            hidden = [LossTerm(None, (), is_hidden=True)]
            self._reductions = reductions_in(loss) if loss.requires_grad else hidden
        return self

    @property
    def needs_graph(self) -> bool:
        """The denominator of torch's cross-entropy and NLL losses follows from the target."""
        return not (is_plain_class_loss(self._loss_fn) and isinstance(self._target, Tensor))

    @cached_property
    def value(self) -> Weight:
        first = next(iter(self._denominators), Denominator())
        if not first.divisors:
            return self._required_samples()
        count = first.value()
        if self.unit == 1:
            return count
        is_whole = isinstance(count, int) and not count % self.unit
        return count // self.unit if is_whole else count / self.unit

    @property
    def safe_when_zero(self) -> bool:
        """Whether the loss is known to give zero gradients, not NaN, with nothing to count."""
        is_alone = len(self._denominators) == 1 and len(self._reductions) <= 1
        return is_alone and self._denominators[0].safe_when_zero

    @property
    def items_per_sample(self) -> int:
        """A sample's items in a plain mean, such as pixels.

        Tokens and masked items count for themselves.
        """
        number = next(iter(self._denominators), Denominator()).number
        if not self.needs_graph or not number or not self._samples or number % self._samples:
            return 1
        return int(number // self._samples)

    @property
    def is_sum(self) -> bool:
        return is_plain_sum(self._reductions)

    @property
    def doubt(self) -> Doubt:
        """What may be wrong with this weight. `counts` gives the evidence."""
        if any(reduction.is_hidden for reduction in self._reductions):
            return "hidden"
        if not any(reduction.is_summed for reduction in self._reductions):
            return "terms"
        first = next(iter(self._denominators), Denominator())
        if not first.divisors:  # but `x.sum() * (1 / len(x))` is a mean over the samples
            factors = (factor for term in self._reductions for factor in term.factors)
            is_mean = any(math.isclose(factor * (self._samples or 0), 1) for factor in factors)
            return "terms" if is_mean else "hidden"
        is_lone_sum = len(self._reductions) == 1 and not self._reductions[0].own
        return "constant" if is_lone_sum and first.number else "terms"

    def counts(self, penalties: Iterable[Tensor] = ()) -> list[Weight]:
        """What each term is a mean over; nothing if there is only one.

        For a loss that hides it: the number of samples, and that of targets which are no padding.
        For a sum that may be divided by a constant: its divisor, and the number of samples.
        """
        if (doubt := self.doubt) == "constant" and self._samples:
            return [self.value, self._samples]
        if doubt == "hidden":
            real = self._real_targets()
            return [] if real is None else [self._required_samples(), real]
        terms = [term for penalty in penalties for term in reductions_in(penalty)]
        others = self._denominators[1:] + denominators_of(terms, self._samples, are_penalties=True)
        counts = [other.value() for other in others if other.divisors]
        return [self.value, *counts] if counts else []

    @cached_property
    def _samples(self) -> int | None:
        return batch_size(self._batch)

    @cached_property
    def _denominators(self) -> list[Denominator]:
        target, options = self._target, class_loss_options(self._loss_fn)
        if self.needs_graph or options is None:
            return denominators_of(self._reductions, self._samples)
        if target.is_floating_point():  # class probabilities: a plain mean over all positions
            positions = target.numel() // target.shape[min(1, target.ndim - 1)]
            return [Denominator((Divisor(None, positions),))]
        total = Divisor(None, lambda: counted_classes(target, *options).sum())
        return [Denominator((total,), safe_when_zero=options[0] is None)]

    def _required_samples(self) -> int:
        if self._samples is None:
            raise ValueError(
                "Cannot tell how many samples this batch has: neither its target nor the "
                "prediction holds a tensor with a batch dimension. Pass batch_weight=lambda x, y: "
                "..."
            )
        return self._samples

    def _real_targets(self) -> Weight | None:
        labels = next((t for t in tensors_in(self._target) if not t.is_floating_point()), None)
        mask = self._inputs.get("attention_mask") if isinstance(self._inputs, Mapping) else None
        if labels is not None:
            return ((labels >= 0) & (labels != ignored_class(self._loss_fn))).sum()
        return mask.sum() if isinstance(mask, Tensor) and self._target is None else None


def checked_weight(weight: Any) -> Weight:
    """A weight from the user, as a number or a detached scalar tensor."""
    advice = "Pass the number of items that the loss is a mean over."
    if isinstance(weight, Tensor) and weight.numel() == 1:
        count = weight.detach().reshape(()).clone()  # a CUDA graph would overwrite its output
        fine = (count >= 0) & count.isfinite() if count.is_floating_point() else count >= 0
        assert_without_waiting(fine, f"weight must be finite and not negative. {advice}")
        return count
    if not isinstance(weight, numbers.Real):
        got = f"shape {list(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
        raise TypeError(f"weight must be a single number, got {got}. {advice}")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"weight must be finite and not negative, got {weight}. {advice}")
    return weight if isinstance(weight, int) else float(weight)
