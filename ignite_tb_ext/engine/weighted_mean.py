"""A validation mean in which each batch counts for what it holds."""

import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric
from ignite.metrics.metric import reinit__is_reduced, sync_all_reduce
from torch import Tensor, nn

from ignite_tb_ext._checks import optional_function
from ignite_tb_ext._torch.batch_weights import LazyWeight, Weight, as_precise, checked_weight
from ignite_tb_ext._torch.loss_functions import reduction_of
from ignite_tb_ext._torch.nested import tensors_in


class WeightedMean(Metric):
    """An Ignite metric: the mean over all the data, however it is cut into batches and ranks.

    Ignite's `Loss` weighs each batch by `len(y)`. That is wrong for sequence-first batches, class
    weights, padding, and losses that count for themselves. A batch with nothing to count is passed
    over, even if its mean is NaN.

    Args:
        fn: `(prediction, target) ->` a batch's mean, such as a loss; or `-> (total, count)`. Leave
            it out for a model, or a step function, that returns `(total, count)` itself.
        batch_dim: The target's dimension of samples: 1 if batches are sequence-first. Each batch
            then counts for its samples, whatever the loss.
        count: `(prediction, target) -> number of items that fn's value is a mean over`. By
            default the samples, or for torch's cross-entropy and NLL losses their own denominator.
        output_transform: As for Ignite's metrics. As for its `Loss`, a dict after the prediction
            and the target holds keyword arguments for `fn`.
        device: Where to keep the sums. On the model's device, no batch waits for a read.

    Examples:
        >>> squares = lambda prediction, target: (target.square().sum(), len(target))
        >>> evaluator = create_evaluator(model, {"loss": WeightedMean(loss_fn)})
        >>> WeightedMean(squares).attach(evaluator, "square")
        >>> evaluator.run(loader).metrics["square"]
        1.59375
    """

    _state_dict_all_req_keys = ("_total", "_count")

    def __init__(
        self,
        fn: Callable[[Any, Any], Any] | None = None,
        *,
        batch_dim: int = 0,
        count: Callable[[Any, Any], Weight] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        optional_function("fn", fn, "torch.nn.CrossEntropyLoss()")
        optional_function("count", count, "lambda _, y: (y != PAD).sum()")
        self._fn, self._batch_dim, self._counter = fn, batch_dim, count
        self._reads_model = fn is None and output_transform is None
        super().__init__(output_transform or (lambda output: output), device, skip_unrolling=True)

    @reinit__is_reduced
    def reset(self) -> None:
        self._total = torch.as_tensor(as_precise(torch.zeros((), device=self._device)))
        self._count = torch.zeros_like(self._total)

    def iteration_completed(self, engine: Engine) -> None:
        # `create_evaluator` takes a tuple's first item as the prediction, and drops the count.
        whole = getattr(engine.state, "model_output", None) if self._reads_model else None
        if _is_total_and_count(whole):
            self.update(whole)
        else:
            super().iteration_completed(engine)

    @reinit__is_reduced
    @torch.no_grad()
    def update(self, output: Any) -> None:
        fn = self._fn
        if fn is None:
            value = output
        elif len(output) == 3 and isinstance(output[2], Mapping):
            value = fn(*output[:2], **output[2])
            if not isinstance(fn, nn.Module):  # they may hold `ignore_index` or the `reduction`
                fn = partial(fn, **output[2])
        else:
            value = fn(*output)
        if _is_total_and_count(value):
            total, count = self._wide(value[0]), self._wide(checked_weight(value[1]))
        elif fn is not None and _is_number(value):
            count = self._wide(checked_weight(self._weight(fn, *output[:2])))
            total = self._wide(value) * (1 if reduction_of(fn) == "sum" else count)
        else:
            raise TypeError(
                "WeightedMean needs two numbers, (total, count), from the model or from fn; or "
                "from fn a single mean. Pass a loss as fn, or pick them out with output_transform=."
            )
        self._total += torch.where(count > 0, total, 0)
        self._count += count

    @sync_all_reduce("_total", "_count")
    def compute(self) -> float:
        if not self._count:
            raise NotComputableError("WeightedMean has had nothing to count.")
        return float(self._total / self._count)

    def __repr__(self) -> str:
        return f"WeightedMean({getattr(self._fn, '__name__', self._fn or '')})"

    def _weight(self, fn: Any, prediction: Any, target: Any) -> Weight:
        if self._counter is not None:
            return self._counter(prediction, target)
        if self._batch_dim == 0:
            return LazyWeight(fn, prediction, target).value
        for tensor in tensors_in((target, prediction)):
            if tensor.ndim > self._batch_dim:
                return tensor.shape[self._batch_dim]
        raise ValueError(f"The batch has no dimension {self._batch_dim}. Correct batch_dim.")

    def _wide(self, value: Any) -> Tensor:
        value = value.detach().to(self._device) if isinstance(value, Tensor) else value
        return torch.as_tensor(value, dtype=self._total.dtype, device=self._device).reshape(())


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _is_total_and_count(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_number, value))
