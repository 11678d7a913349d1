"""The ready engine for supervised training."""

from collections.abc import Callable
from typing import Any

from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._checks import checked_loss, optional_function
from ignite_tb_ext._torch.batch_weights import Weight
from ignite_tb_ext._torch.batches import Device, call_model, first_item, split_batch
from ignite_tb_ext._torch.loss_functions import reduction_of
from ignite_tb_ext._torch.optimizers import Optimizers
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.task import Task


def create_trainer(
    model: nn.Module,
    optimizer: Optimizers,
    loss_fn: Callable[[Any, Any], Tensor],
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
        loss_fn: `(prediction, target) -> scalar`.
        device: Where to move batches.
        non_blocking: Whether to move them asynchronously.
        prepare_batch: `(batch, device, non_blocking) -> (x, y)`. By default a batch is `(x, y)`
            or `(x1, …, xn, y)`.
        model_fn: `(model, x) -> output`. By default several inputs are several arguments.
        model_transform: `output -> prediction`. By default, of a tuple the first item.
        output_transform: `(x, y, prediction, loss) -> state.output`. By default the loss, as a
            detached tensor: reading it would stall a GPU.
        batch_weight: `(x, y) -> number of items that the loss is a mean over`, to weigh batches
            within a window and among ranks. By default the batch size, or for torch's
            cross-entropy and NLL losses their own denominator. Any other masked loss needs this,
            and so does one of those two that is hidden inside a function of yours.
        reduction: `"mean"` or `"sum"`; by default the `reduction` that `loss_fn` was made with.

    Examples:
        >>> trainer = create_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
        >>> trainer.run(loader, max_epochs=2).output.shape
        torch.Size([])
    """
    task = Task(
        checked_loss(loss_fn),
        device=device,
        non_blocking=non_blocking,
        prepare_batch=None if prepare_batch is split_batch else prepare_batch,
        model_fn=model_fn,
        model_transform=model_transform,
        batch_weight=optional_function("batch_weight", batch_weight, "lambda x, y: (y != 0).sum()"),
    )
    if reduction is None:
        reduction = {"batchmean": "mean"}.get(stated := reduction_of(loss_fn), stated)
    stepper = Stepper(model, optimizer, reduction=reduction, task=task)

    def train_step(engine: Engine, batch: Any) -> Any:
        x, y = prepare_batch(batch, device=device, non_blocking=non_blocking)
        with stepper.forward(x, y) as step:
            step.output = model_fn(model, step.inputs)
            prediction = model_transform(step.output)
            loss = (step.loss_fn or loss_fn)(prediction, step.target)
        if step.batch_weight is None:
            weight = task.weight_of(step.inputs, prediction, step.target)
        else:
            weight = step.batch_weight(step.inputs, step.target)
        loss = stepper.backward(loss, weight)
        if output_transform is None:
            return loss
        return output_transform(step.inputs, step.target, prediction, loss)

    trainer = Engine(train_step)
    stepper.attach(trainer)
    return trainer
