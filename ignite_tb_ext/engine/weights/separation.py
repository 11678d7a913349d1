"""Taking a loss apart: some terms' gradient without the others', and each term's value."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ignite_tb_ext._compat.torch_compat import TorchDispatchMode
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext.engine.weights.counts import Count
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.terms import Edge


@contextmanager
def scaled_terms(reading: Reading, factors: Mapping[str, Weight]) -> Iterator[None]:
    """A backward pass inside multiplies these terms of the loss, and leaves the others out."""
    with ExitStack() as hooks:
        for name, term in reading.terms.items():
            # Where it enters the sum, since another term may use it too, as a learned weight is.
            for node, index in term.entries or [term.edge]:
                register = node.register_hook if term.entries else node.register_prehook
                hooks.enter_context(register(partial(_scaled, index, factors.get(name))))
        yield


def terms_with(reading: Reading, count: Count) -> list[str]:
    """The names of the terms that are weighed by this count."""
    main, others = reading.weighting[:2]
    terms = reading.terms.items()
    return [
        name for name, term in terms if others.get(name, others.get(term.family, main)) == count
    ]


class ScalarRecorder(TorchDispatchMode):
    """Keeps the scalars that are computed inside. The graph does not keep its terms' values."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scalars: dict[Edge, Tensor] = {}
        self._latest: deque[Tensor] = deque(maxlen=4)  # they get their nodes after they are seen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._keep_latest()  # before `loss += term` overwrites one
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if type(first) is Tensor and first.numel() == 1 and first.is_floating_point():
            self._latest.append(first)
        return result

    def fill(self, reading: Reading) -> None:
        """Give the reading its `values`, if all its terms were seen. Call it before `backward`."""
        self._keep_latest()
        edges = [term.edge for term in reading.terms.values()]
        if edges and all(edge in self._scalars for edge in edges):
            inputs = [GradientEdge(*edge) for edge in edges]
            coefficients = torch.autograd.grad(reading.objective, inputs, retain_graph=True)
            for name, edge, coefficient in zip(reading.terms, edges, coefficients, strict=True):
                reading.values[name] = (coefficient * self._scalars[edge]).reshape(())

    def _keep_latest(self) -> None:
        for scalar in self._latest:
            if scalar.grad_fn and (edge := (scalar.grad_fn, scalar.output_nr)) not in self._scalars:
                self._scalars[edge] = scalar.detach().clone()


@contextmanager
def recording_scalars() -> Iterator[ScalarRecorder]:
    """A recorder, for which compiled code runs eagerly."""
    with torch.compiler.set_stance("force_eager"), ScalarRecorder() as recorder:
        yield recorder


def values_by_count(reading: Reading, loss: Tensor) -> dict[Count, Tensor]:
    """What each group of terms adds to `loss`. If that is not known, the first has all of it."""
    first, *others = reading.weighting.counts
    if not others or not reading.values:
        return {first: loss}
    zero = torch.zeros_like(loss)
    parts = {
        count: sum((reading.values.get(name, zero) for name in terms_with(reading, count)), zero)
        for count in (first, *others)
    }
    parts[first] = parts[first] + (loss - sum(parts.values())).nan_to_num(0, 0, 0)  # a constant
    return parts


def _scaled(index: int, factor: Weight | None, gradients: Any, *_: Any) -> tuple[Any, ...]:
    """A term with nothing to count has an infinite gradient, of which zero would make NaN."""
    own = gradients[index]
    if isinstance(factor, Tensor) and own is not None:
        factor = factor.to(own.device)
        own = torch.where(factor > 0, own * factor, 0).to(own.dtype)
    else:
        own = own * factor if factor and own is not None else None
    return (*gradients[:index], own, *gradients[index + 1 :])
