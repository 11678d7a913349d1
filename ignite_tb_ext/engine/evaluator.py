"""The ready engine for evaluation."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric
from torch import nn

from ignite_tb_ext._checks import checked_module
from ignite_tb_ext._torch.batches import Device, call_model, first_item, split_batch
from ignite_tb_ext._torch.modules import eval_mode
from ignite_tb_ext.core.attachments import install
from ignite_tb_ext.engine.task import Task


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

    def evaluation_step(engine: Engine, batch: Any) -> Any:
        with eval_mode(model, grad=grad):
            x, y = prepare_batch(batch, device=device, non_blocking=non_blocking)
            vars(engine.state)["inputs"] = x  # for handlers that show samples
            output = vars(engine.state)["model_output"] = model_fn(model, x)  # for WeightedMean
            prediction = model_transform(output)
            if output_transform is None:
                return prediction, y
            return output_transform(x, y, prediction)

    evaluator = Engine(evaluation_step)
    attached = install(evaluator)
    attached.model = model
    attached.task = Task(
        device=device,
        non_blocking=non_blocking,
        prepare_batch=None if prepare_batch is split_batch else prepare_batch,
        model_fn=model_fn,
        model_transform=model_transform,
    )
    for name, metric in metrics.items():
        metric.attach(evaluator, name)
    return evaluator


def prediction_and_target(output: Any) -> tuple[Any, Any]:
    """Out of an evaluator's output, in the forms that Ignite's metrics take."""
    if isinstance(output, Mapping) and {"y_pred", "y"} <= output.keys():
        return output["y_pred"], output["y"]
    if isinstance(output, tuple | list) and len(output) >= 2:
        prediction, target, *rest = output
        if all(isinstance(item, Mapping) for item in rest):  # arguments for Ignite's `Loss`
            return prediction, target
    raise TypeError(
        f"The engine's output must be (y_pred, y), got {type(output).__name__}. Attach to the "
        "evaluator, or pass output_transform=lambda output: (y_pred, y)"
    )
