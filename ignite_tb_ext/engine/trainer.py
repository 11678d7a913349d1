"""The ready engine for supervised training."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch import Tensor, nn

from ignite_tb_ext._checks import checked_loss, optional_function
from ignite_tb_ext._compat.ignite_compat import needs_prediction_and_target, step_function
from ignite_tb_ext._torch.batches import Device, call_model, split_batch
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.loss_functions import LossFn, is_torchs, known_reduction, with_graph
from ignite_tb_ext._torch.optimizers import Optimizers
from ignite_tb_ext._torch.outputs import describe_output, first_item, is_pair, loss_in
from ignite_tb_ext.core.attachments import handlers_of
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.window import SPLITTING


def create_trainer(
    model: nn.Module,
    optimizer: Optimizers,
    loss_fn: LossFn | None = None,
    device: Device = None,
    *,
    non_blocking: bool = False,
    prepare_batch: Callable[..., tuple[Any, Any]] = split_batch,
    model_fn: Callable[[nn.Module, Any], Any] = call_model,
    model_transform: Callable[[Any], Any] = first_item,
    output_transform: Callable[[Any, Any, Any, Tensor], Any] | None = None,
    batch_weight: Callable[[Any, Any], Weight] | None = None,
    reduction: str | None = None,
) -> Engine:
    """A plain Ignite engine that trains `model`, and fires `StepEvents`.

    With no handlers it gives, bit for bit, the weights of the usual PyTorch loop.

    Args:
        model: The network. Move it to `device` yourself, before making the optimizer.
        optimizer: Its optimizer, or a list of them.
        loss_fn: `(prediction, target) ->` a scalar, `(total, count)`, or a dict of terms and
            metrics. Without it the model is given the whole batch, as `model(**batch)` or
            `model(*batch)`, and returns its loss in one of these forms, or as its output's `.loss`.
        device: Where to move batches.
        non_blocking: Whether to move them asynchronously.
        prepare_batch: `(batch, device, non_blocking) -> (x, y)`. By default a batch is `(x, y)`,
            `(x1, …, xn, y)`, or a dict with `"labels"`. Without `loss_fn`, it returns a batch.
        model_fn: `(model, x) -> output`. By default several inputs are several arguments.
        model_transform: `output -> prediction`. By default, of a tuple the first item, and for a
            dict batch the `.logits`.
        output_transform: `(x, y, prediction, loss) -> state.output`. By default the loss, as a
            detached tensor: reading it would stall a GPU.
        batch_weight: `(x, y) -> number of items that the loss is a mean over`, to weigh batches
            within a window and among ranks. By default it is found, and checked by experiment.
        reduction: `"sum"` states that the loss is a sum, whose batches are added up. By default
            that is found too.

    Notes:
        - A dict's target is its first of `labels`, `label`, `targets`, `target` and `y`. If it has
          none, a loss function of your own gets `None`, and one of torch's refuses the batch.
        - A model whose only argument is not among the dict's keys is given the dict itself.
        - Without `loss_fn`, a `model_fn` is given the whole batch. `Mixup` needs a `loss_fn`, and
          charts only the sum of its terms.
        - For a dict batch, and with `pass_targets=True`, the *prediction* that losses and metrics
          get is the output's `logits`, if it has them. For a tuple batch it is the output, or a
          tuple's first item. If that has `logits`, torch's losses, the tables and the
          classification interpretations find them, but Ignite's metrics need
          `model_transform=lambda output: output.logits`.
        - A list with one item for each sample, such as a detector's images, counts as that many
          samples. Collate such batches with `lambda samples: tuple(zip(*samples))`. In eval mode,
          torchvision's detectors return boxes and no loss. `views.Boxes` shows them.
        - An optimizer that needs a closure, such as L-BFGS, works only in a step function of your
          own.
        - The ready trainers call the training sampler's `set_epoch(epoch - 1)`, as a `Stepper`
          does. On any other engine, call it yourself.

    Examples:
        >>> trainer = create_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
        >>> trainer.run(loader, max_epochs=2).output.shape
        torch.Size([])
    """
    task = Task(
        None if loss_fn is None else checked_loss(loss_fn),
        device=device,
        non_blocking=non_blocking,
        prepare_batch=None if prepare_batch is split_batch else prepare_batch,
        model_fn=model_fn,
        model_transform=model_transform,
        batch_weight=optional_function("batch_weight", batch_weight, "lambda x, y: (y != 0).sum()"),
        pass_targets=loss_fn is None,
    )
    if reduction is None:
        reduction = {"batchmean": "mean"}.get(stated := known_reduction(loss_fn), stated)
    stepper = Stepper(model, optimizer, reduction=reduction, task=task)

    may_lack_target = task.prepare_batch is None and not is_torchs(loss_fn)  # a contrastive loss

    def train_step(engine: Engine, batch: Any) -> Any:
        if task.pass_targets or (may_lack_target and isinstance(batch, Mapping)):
            x, y = task.split(batch)
        else:
            x, y = prepare_batch(batch, device=device, non_blocking=non_blocking)
        if splitters := handlers_of(engine, Splitter):
            step, prediction = splitters[0].train_on(stepper, x, y, output_transform is not None)
        else:
            step, prediction = train_on(stepper, x, y)
        assert step.loss is not None
        loss = step.loss.clone() if stepper.replicas.count > 1 else step.loss  # for an all-reduce
        if output_transform is None:
            return loss
        return output_transform(step.inputs, step.target, prediction, loss)

    vars(train_step)["can_split"] = True
    trainer = Engine(train_step)
    stepper.attach(trainer)
    if output_transform is None:
        trainer.add_event_handler(Events.STARTED, _refuse_metrics_of_predictions)
    return trainer


def train_on(
    stepper: Stepper, inputs: Any, target: Any, run_model: Callable[[Step], Any] | None = None
) -> tuple[Step, Any]:
    """One forward and backward pass, as the stepper's task says. Also returns the prediction."""
    task, compute = stepper.task, partial(_loss_and_prediction, stepper, run_model)
    with stepper.start(inputs, target, compute) as step:
        loss, prediction = compute(step, True)
    step.batch_weight = step.batch_weight or task.batch_weight
    stepper.finish(loss, "auto", None if task.pass_targets else prediction)
    step.recompute = None  # it may hold a gradient cache
    return step, prediction


class Splitter(Control):
    """A handler to which `create_trainer`'s step hands each batch, to train on it in parts."""

    decides = SPLITTING

    def train_on(
        self, stepper: Stepper, inputs: Any, target: Any, with_prediction: bool
    ) -> tuple[Step, Any]:
        """Returns the whole batch's `Step`, and if it is wanted, its prediction."""
        raise NotImplementedError

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if not getattr(step_function(engine), "can_split", False):
            raise RuntimeError(
                f"{type(self).__name__} splits the batches of create_trainer(), and cannot split "
                "those of another step function. Use smaller batches with GradientAccumulation."
            )


def _loss_and_prediction(
    stepper: Stepper, run_model: Callable[[Step], Any] | None, step: Step, as_real: bool
) -> tuple[Any, Any]:
    output = run_model(step) if run_model and as_real else _output_for(stepper, step)
    step.output, prediction = output, stepper.task.prediction_in(output, step.inputs)
    loss_fn = step.loss_fn = step.loss_fn or stepper.task.loss_fn
    if loss_fn is None:
        return _models_loss(output), prediction
    return with_graph(loss_fn(prediction, step.target), prediction), prediction


def _output_for(stepper: Stepper, step: Step) -> Any:
    try:
        return stepper.task.model_fn(stepper.model, step.inputs)
    except TypeError as error:
        if not stepper.task.pass_targets or stepper.attempted_updates:
            raise
        raise TypeError(
            f"{error}. Without loss_fn, the model is given the whole batch and must return its "
            "loss. If it takes only the inputs, pass loss_fn to create_trainer."
        ) from error


def _models_loss(output: Any) -> Any:
    if is_pair(output) and getattr(output[0], "ndim", 1) + getattr(output[1], "ndim", 0) == 0:
        if Reading(output[0], None, None, None).is_hidden:
            raise TypeError(
                "The model returned two numbers, and its graph does not show whether they are "
                "(total, count) or a mean and a metric. Return {'loss': the mean, ...}."
            )
        return output
    if (loss := loss_in(output)) is None:
        raise TypeError(
            f"Without loss_fn the model must return its loss, and it returned "
            f"{describe_output(output)}. Put the labels in the batch; or return a scalar, a dict "
            "of scalar terms or an output with .loss; or pass loss_fn."
        )
    return loss


def _refuse_metrics_of_predictions(trainer: Engine) -> None:
    for metric in filter(needs_prediction_and_target, owners_of(trainer, Metric)):
        raise TypeError(
            f"{type(metric).__name__} needs (y_pred, y), but this trainer's output is its loss. "
            "Pass output_transform=lambda x, y, y_pred, loss: (y_pred, y) to create_trainer. The "
            "loss is still logged."
        )
