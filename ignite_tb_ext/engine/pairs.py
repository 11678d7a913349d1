"""A loss that is two numbers: `(total, count)`, or a loss and a metric."""

import math
from collections.abc import Iterable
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

NO_COUNT = (
    "is a sum and a second number that looks like a metric, and would be taken for (total, count). "
    "If it is a metric, return a dict, as {'loss': loss, 'correct': correct}. If it is the count, "
    "return total / count."
)
_SHUFFLES = 12  # half as many of a model. In a tiny batch, a metric often stays as it is by chance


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
        with suppress(Exception):  # a loss may refuse such a prediction in any way
            turns = range(1 + _SHUFFLES // (1 + subject.has_model))
            seconds = {_second_of(subject, total, turn) for turn in turns}
            if seconds != {0}:
                return len(seconds) > 1
    sums = [Count("items", name, len(term.divisors)) for name, term in total.terms.items()]
    counts = [float(total.count(count) or 0) for count in (*sums, *total.candidates())]
    counts += [sum(counts[: len(sums)]), *(tensor.numel() for tensor in tensors_in(total.batch))]
    is_empty = not torch.as_tensor(total.objective).nan_to_num().any()
    return not (is_empty or any(n and math.isclose(n, second, rel_tol=1e-2) for n in counts))


class _Shuffled(TorchDispatchMode):
    """Gives each operation a shuffled copy of these tensors, which themselves stay as they are.

    That keeps their values, which a loss may accept only in some range. Turn 0 shuffles nothing.
    """

    def __init__(self, tensors: Iterable[Tensor], turn: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ids = {id(tensor) for tensor in tensors if tensor.is_floating_point()}
        self._turn = turn

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map_tensors(args, self._shuffled), **(kwargs or {}))

    def _shuffled(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._ids:
            return tensor
        rolled = tensor.flatten().roll(self._turn * (self._turn + 1) // 2)
        return (rolled.flip(0) if self._turn % 2 else rolled).view(tensor.shape)


def _second_of(subject: Subject, total: Reading, turn: int) -> float:
    """The second number, with the weights shuffled; or for a loss function, its prediction."""
    tensors = subject.parameters if subject.has_model else tensors_in(total.batch[1])
    torch.clear_autocast_cache()
    try:
        with subject.guard(), refusing_collectives(), unobserved(), light_graph():
            with _Shuffled(tensors, turn):
                [second] = subject.run(map_tensors(subject.batch, Tensor.clone)).named.values()
            return float(second)
    finally:
        torch.clear_autocast_cache()
