"""A validation mean in which each batch counts for what it holds."""

import numbers
import warnings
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
from ignite_tb_ext._torch.autograd import light_graph
from ignite_tb_ext._torch.devices import Weight, as_precise
from ignite_tb_ext._torch.loss_functions import is_torchs, reduction_of
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import describe_output, logits_in, loss_in, total_of
from ignite_tb_ext.engine.evaluator import EvaluationStep
from ignite_tb_ext.engine.weights.batch_weights import LazyWeight, checked_weight
from ignite_tb_ext.engine.weights.weighing import Proportions


class WeightedMean(Metric):
    """An Ignite metric: the mean over all the data, however it is cut into batches and ranks.

    Ignite's `Loss` weighs each batch by `len(y)`. That is wrong for sequence-first batches, class
    weights, padding, and losses that count for themselves. A batch with nothing to count is passed
    over, even if its mean is NaN.

    Args:
        fn: `(prediction, target) ->` a batch's mean, such as a loss; or `-> (total, count)`. Leave
            it out for a model that returns its loss, or for a model or a step function that returns
            `(total, count)`.
        batch_dim: The target's dimension of samples: 1 if batches are sequence-first. Each batch
            then counts for its samples, whatever the loss.
        count: `(prediction, target) -> number of items that fn's value is a mean over`. By
            default it is read from the value's autograd graph; without one, it is the samples.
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
        self._takes_graph = count is None and batch_dim == 0 and reduction_of(fn) != "sum"
        self._proportions = Proportions("WeightedMean", "count=", "Give each term its own metric")
        super().__init__(output_transform or (lambda output: output), device, skip_unrolling=True)

    @reinit__is_reduced
    def reset(self) -> None:
        self._total = torch.as_tensor(as_precise(torch.zeros((), device=self._device)))
        self._count = torch.zeros_like(self._total)

    def started(self, engine: Engine) -> None:
        super().started(engine)
        if self._reads_model and self._takes_graph and (step := EvaluationStep.of(engine)):
            step.reads_loss = True

    def iteration_completed(self, engine: Engine) -> None:
        step = EvaluationStep.of(engine) if self._reads_model else None
        if step is None:
            super().iteration_completed(engine)
            return
        state, has_loss = vars(engine.state), loss_in(vars(engine.state)["model_output"])
        # `create_evaluator` takes a tuple's first item as the prediction, and drops the count.
        for pair in (state["model_output"], state["output"]):
            # A loss beside the logits or the label of one sample is no such pair.
            if _is_total_and_count(pair) and not (has_loss is not None and _has_batch(pair[1])):
                self.update(pair)
                return
        if has_loss is None:
            raise TypeError(
                f"WeightedMean() needs the model's loss, or (total, count), and the model returned "
                f"{describe_output(state['model_output'])}. Pass a loss as fn; or for a model that "
                "computes its own, pass_targets=True to create_evaluator. In eval mode, "
                "torchvision's detectors return boxes and no loss."
            )
        prediction = logits_in(state["model_output"])
        weight = LazyWeight(None, None, step.target, state["inputs"])
        with torch.enable_grad():
            loss = total_of(has_loss)
        self._add_mean(loss, weight, prediction, step.target)

    @reinit__is_reduced
    @torch.no_grad()
    def update(self, output: Any) -> None:
        fn, value = self._fn, output
        if fn is not None:
            has_options = len(output) == 3 and isinstance(output[2], Mapping)
            arguments, options = (output[:2], output[2]) if has_options else (output, {})
            if is_torchs(fn):
                arguments = logits_in(arguments[0]), *arguments[1:]
            call = partial(fn, **options)
            # The options may hold `ignore_index` or the `reduction`.
            fn = call if options and not isinstance(fn, nn.Module) else fn
            weight = LazyWeight(fn, *[*arguments, None][:2])
            value = self._call(call, arguments, weight.needs_graph)
            if _is_number(value):
                is_sum = reduction_of(fn) == "sum"
                self._add_mean(value, weight, *[*arguments, None][:2], is_sum=is_sum)
                return
        if not _is_total_and_count(value):
            raise TypeError(
                "WeightedMean needs two numbers, (total, count), from the model or from fn; or "
                "from fn a single mean. Pass a loss as fn, or pick them out with output_transform=."
            )
        self._add(self._wide(value[0]), self._wide(checked_weight(value[1])))

    @sync_all_reduce("_total", "_count")
    def compute(self) -> float:
        self._proportions.check()
        if not self._count:
            raise NotComputableError("WeightedMean has had nothing to count.")
        return float(self._total / self._count)

    def __repr__(self) -> str:
        return f"WeightedMean({getattr(self._fn, '__name__', self._fn or '')})"

    def _call(self, fn: Callable[..., Any], arguments: Any, needs_graph: bool) -> Any:
        """Call `fn` with a graph from the prediction to the value, if `fn` can work that way."""
        if self._takes_graph and needs_graph:
            try:
                with light_graph(), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
                    return total_of(fn(map_tensors(arguments[0], _as_leaf), *arguments[1:]))
            except RuntimeError:  # it goes through numpy, or works in place
                self._takes_graph = False
        return total_of(fn(*arguments))

    @reinit__is_reduced
    @torch.no_grad()
    def _add_mean(
        self, value: Any, weight: LazyWeight, prediction: Any, target: Any, *, is_sum: bool = False
    ) -> None:
        if self._counter is not None:
            count = self._counter(prediction, target)
        elif self._batch_dim:
            count = self._size_of_batch(prediction, target)
        else:
            if isinstance(value, Tensor) and (value.requires_grad or self._fn is None):
                self._proportions.note(0, weight.read(value))
            count = weight.value
        count = self._wide(checked_weight(count))
        self._add(self._wide(value) * (1 if is_sum else count), count)

    def _add(self, total: Tensor, count: Tensor) -> None:
        self._total += torch.where(count > 0, total, 0)
        self._count += count

    def _size_of_batch(self, prediction: Any, target: Any) -> int:
        for tensor in tensors_in((target, prediction)):
            if tensor.ndim > self._batch_dim:
                return tensor.shape[self._batch_dim]
        raise ValueError(f"The batch has no dimension {self._batch_dim}. Correct batch_dim.")

    def _wide(self, value: Any) -> Tensor:
        value = value.detach().to(self._device) if isinstance(value, Tensor) else value
        return torch.as_tensor(value, dtype=self._total.dtype, device=self._device).reshape(())


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point() or tensor.is_complex())


def _has_batch(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _is_total_and_count(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_number, value))
