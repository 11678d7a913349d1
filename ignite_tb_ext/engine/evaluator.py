"""The ready engine for evaluation."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ignite_tb_ext._checks import checked_module
from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._compat.torch_compat import is_compiled
from ignite_tb_ext._torch.autograd import light_graph
from ignite_tb_ext._torch.batches import (
    TARGET_KEYS,
    Device,
    Keywords,
    call_model,
    collated,
    split_batch,
)
from ignite_tb_ext._torch.devices import at_least_fp32
from ignite_tb_ext._torch.modules import compute_device, eval_mode
from ignite_tb_ext._torch.nested import map_tensors
from ignite_tb_ext._torch.outputs import first_item
from ignite_tb_ext.core.attachments import install
from ignite_tb_ext.engine.repeats import leave_repeats_out
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.engine.weights.separation import ScalarRecorder, recording_scalars


def create_evaluator(
    model: nn.Module,
    metrics: Mapping[str, Metric] | None = None,
    device: Device = None,
    *,
    grad: bool = False,
    non_blocking: bool = False,
    prepare_batch: Callable[..., tuple[Any, Any]] = split_batch,
    model_fn: Callable[[nn.Module, Any], Any] = call_model,
    model_transform: Callable[[Any], Any] = first_item,
    output_transform: Callable[[Any, Any, Any], Any] | None = None,
    pass_targets: bool = False,
) -> Engine:
    """A plain Ignite engine that runs `model` in eval mode, and gives each module its mode back.

    Args:
        model: The network.
        metrics: Ignite metrics by name. The one named `loss` is taken as the validation loss.
        device: Where to move batches.
        grad: Whether autograd is on, for a model that differentiates in order to evaluate.
        non_blocking: As for `create_trainer`.
        prepare_batch: As for `create_trainer`.
        model_fn: As for `create_trainer`.
        model_transform: As for `create_trainer`.
        output_transform: `(x, y, prediction) -> state.output`. By default `(prediction, y)`.
        pass_targets: Call `model(*batch)` and not `model(x)`, for a model that returns its loss. A
            dict batch is always given whole, if the model takes its `"labels"`.

    Notes:
        - `grad=True` turns cuDNN off for a model with recurrent layers, since it cannot
          differentiate them in eval mode.

    Examples:
        >>> from ignite.metrics import Accuracy, Loss
        >>> evaluator = create_evaluator(model, {"loss": Loss(loss_fn), "accuracy": Accuracy()})
        >>> sorted(evaluator.run(loader).metrics)
        ['accuracy', 'loss']
    """
    checked_module("model", model)
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(hasattr(m, "attach") for m in metrics.values()):
        raise TypeError(
            f"metrics must be Ignite metrics by name, got {metrics!r}. Pass a dict such as "
            "{'loss': Loss(loss_fn), 'accuracy': Accuracy()}."
        )

    task = Task(
        device=device,
        non_blocking=non_blocking,
        prepare_batch=None if prepare_batch is split_batch else prepare_batch,
        model_fn=model_fn,
        model_transform=model_transform,
        pass_targets=pass_targets,
    )
    evaluator = Engine(EvaluationStep(model, task, grad, output_transform))
    attached = install(evaluator)
    attached.model, attached.task = model, task
    leave_repeats_out(evaluator)
    for name, metric in metrics.items():
        metric.attach(evaluator, name)
    return evaluator


@dataclass(eq=False)
class EvaluationStep:
    """The step function of `create_evaluator`.

    Attributes:
        autocast_dtype: Set by `MixedPrecision`.
        readers: Each `WeightedMean` of the model's own loss, which needs its graph.
        recorder: Has the latest batch's terms, if a reader needs them.
        target: The latest batch's.
        bears_graph: False once the model has raised with autograd on, and not without.
    """

    model: nn.Module
    task: Task
    grad: bool
    output_transform: Callable[[Any, Any, Any], Any] | None
    autocast_dtype: torch.dtype | None = None
    readers: dict[int, Any] = field(default_factory=dict)
    recorder: ScalarRecorder | None = None
    target: Any = None
    bears_graph: bool = True

    @staticmethod
    def of(engine: Engine) -> "EvaluationStep | None":
        step = step_function(engine)
        return step if isinstance(step, EvaluationStep) else None

    def __call__(self, engine: Engine, batch: Any) -> Any:
        task, state = self.task, vars(engine.state)
        with eval_mode(self.model, grad=self.grad):
            x, y = task.split(batch)
            state["inputs"], self.target = x, y  # for handlers that show samples
            may_give_loss = task.pass_targets or y is None or isinstance(x, Keywords)
            is_read = bool(self.readers) and may_give_loss
            with_graph = is_read and not self.grad and self.bears_graph
            try:
                output = self._output_for(x, is_read and self.grad, adds_graph=with_graph)
            except RuntimeError:  # the model may go through numpy
                if not with_graph:
                    raise
                output, self.bears_graph = self._output_for(x, False, adds_graph=False), False
            state["model_output"] = output  # for WeightedMean
            prediction = task.prediction_in(output, x)
            if with_graph:
                prediction = map_tensors(prediction, Tensor.detach)
            if self.autocast_dtype is not None:
                prediction = map_tensors(prediction, at_least_fp32)
            if self.output_transform is None:
                return prediction, y
            return self.output_transform(x, y, prediction)

    def _output_for(self, inputs: Any, has_graph: bool, *, adds_graph: bool) -> Any:
        self.recorder = None
        with ExitStack() as stack:
            if self.autocast_dtype is not None:
                device = compute_device(self.model).type
                stack.enter_context(torch.autocast(device, self.autocast_dtype))
            has_graph |= adds_graph and _record_graph(self.model, stack)
            if has_graph and any(reader.needs_terms for reader in self.readers.values()):
                self.recorder = stack.enter_context(recording_scalars())
            return self.task.model_fn(self.model, inputs)


def _record_graph(model: nn.Module, stack: ExitStack) -> bool:
    """Give the model's loss a graph until the stack is closed, if it can have one."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if any(map(is_compiled, (model, *(wrapper.module for wrapper in wrappers)))):
        return False  # its graph would show nothing, and be compiled anew
    for wrapper in wrappers:
        stack.enter_context(wrapper.no_sync())
    if not any(parameter.requires_grad for parameter in model.parameters()):
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.is_inference():
                stack.callback(parameter.requires_grad_(True).requires_grad_, False)
    stack.enter_context(light_graph())
    return True


def prediction_and_target(output: Any) -> tuple[Any, Any]:
    """Out of an evaluator's output, in the forms that Ignite's metrics and MONAI have."""
    if isinstance(output := collated(output), Mapping):
        for prediction, target in product(("y_pred", "pred", "prediction"), ("y", *TARGET_KEYS)):
            if prediction in output and target in output:
                return output[prediction], output[target]
    if isinstance(output, tuple | list) and len(output) >= 2:
        prediction, target, *rest = output
        if all(isinstance(item, Mapping) for item in rest):  # arguments for Ignite's `Loss`
            return prediction, target
    raise TypeError(
        f"The engine's output must be (y_pred, y), got {type(output).__name__}. Attach to the "
        "evaluator, or pass output_transform=lambda output: (y_pred, y)"
    )
