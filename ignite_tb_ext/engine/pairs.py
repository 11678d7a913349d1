"""A loss that is two numbers: `(total, count)`, or a loss and a metric."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._compat.torch_compat import TorchDispatchMode
from ignite_tb_ext._distributed.lockstep import refusing_collectives
from ignite_tb_ext._torch.autograd import light_graph
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.hooks import unobserved
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import is_pair
from ignite_tb_ext.engine.weights.counts import Count
from ignite_tb_ext.engine.weights.experiment import Subject
from ignite_tb_ext.engine.weights.reading import Reading

Shuffle = Callable[[Tensor], Tensor]

NO_COUNT = (
    "is a sum and a second number that looks like a metric, and would be taken for (total, count). "
    "If it is a metric, return a dict, as {'loss': loss, 'correct': correct}. If it is the count, "
    "return total / count."
)
# They keep a tensor's values, which a loss may accept only in some range.
_SHUFFLES: tuple[Shuffle, ...] = (
    lambda x: x,
    lambda x: x.flatten().flip(0).view(x.shape),
    lambda x: x.flatten().roll(1).view(x.shape),
    lambda x: x.flatten().roll(x.numel() // 2 + 1).view(x.shape),
)


def named_pair(loss: Any) -> Any:
    """A pair as a dict of the loss and a metric. Any other loss is returned as it is."""
    return {"loss": loss[0], "output_1": loss[1]} if is_pair(loss) else loss


def is_total(first: Reading, second: Any) -> bool:
    """Whether the first number is a sum, or a mean that has been multiplied by the second."""
    if not first.is_mean:
        return True
    has_sum = any(term.is_plain_sum for term in first.terms.values())
    for name, term in first.terms.items():
        # A fraction is a coefficient, for which no tensor need be read.
        whole = (x for x in term.factors if isinstance(x, Tensor) or x >= 1)  # type: ignore[operator]
        if any(bool(factor == second) for factor in whole):
            items = first.count(Count("divisors", name, len(term.divisors)))
            if has_sum or bool(second == items) or bool(second >= (first.samples or 0)):
                return True
    return False


def is_metric(total: Reading, second: Weight, subjects: Iterable[Subject]) -> bool:
    """Whether the number beside a total changes with the prediction, as a metric does and no count.

    If none of the subjects shows that, it has to count something in the batch. This reads tensors.
    """
    for subject in subjects:
        if subject.has_model and _is_among(second, _summed_items(total)):
            return False
        with suppress(Exception):  # a loss may refuse such a prediction in any way
            seconds = {_second_of(subject, total, shuffle) for shuffle in _SHUFFLES}
            if seconds != {0}:
                return len(seconds) > 1
    counts = [*_summed_items(total), *(float(total.count(c) or 0) for c in total.candidates())]
    counts += [tensor.numel() for tensor in tensors_in(total.batch)]
    is_empty = not torch.as_tensor(total.objective).nan_to_num().any()
    return not (is_empty or _is_among(second, counts))


class _Shuffled(TorchDispatchMode):
    """Gives each operation a shuffled copy of these tensors, which themselves stay as they are."""

    def __init__(self, tensors: Iterable[Tensor], shuffle: Shuffle) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ids = {id(tensor) for tensor in tensors if tensor.is_floating_point()}
        self._shuffle = shuffle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = map_tensors(args, lambda x: self._shuffle(x) if id(x) in self._ids else x)
        return func(*args, **(kwargs or {}))


def _second_of(subject: Subject, total: Reading, shuffle: Shuffle) -> float:
    """The second number, with the weights shuffled; or for a loss function, its prediction."""
    tensors = subject.parameters if subject.has_model else tensors_in(total.batch[1])
    torch.clear_autocast_cache()
    try:
        with subject.guard(), refusing_collectives(), unobserved(), light_graph():
            with _Shuffled(tensors, shuffle):
                [second] = subject.run(map_tensors(subject.batch, Tensor.clone)).named.values()
            return float(second)
    finally:
        torch.clear_autocast_cache()


def _summed_items(total: Reading) -> list[float]:
    """How many items each term adds up, and all of them."""
    sums = (Count("items", name, len(term.divisors)) for name, term in total.terms.items())
    counts = [float(total.count(count) or 0) for count in sums]
    return [*counts, sum(counts)]


def _is_among(number: Weight, counts: Iterable[float]) -> bool:
    return any(count and math.isclose(count, number, rel_tol=1e-2) for count in counts)
