"""The ready engine for supervised training."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._checks import require_callable
from ignite_tb_ext.engine.batches import Device, call_model, first_item, split_batch
from ignite_tb_ext.engine.network import Optimizers
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.weights import LazyWeight, Weight, reduction_of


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
    require_callable("loss_fn", loss_fn, "torch.nn.CrossEntropyLoss()")
    if isinstance(loss_fn, type):
        raise TypeError(f"loss_fn is a class. Pass an instance: {loss_fn.__name__}().")
    if batch_weight is not None:
        require_callable("batch_weight", batch_weight, "lambda x, y: (y != PAD).sum()")
    if reduction is None:
        reduction = {"batchmean": "mean"}.get(stated := reduction_of(loss_fn), stated)
    stepper = Stepper(model, optimizer, reduction=reduction)
    stepper._loss_fn = loss_fn
    if prepare_batch is not split_batch:
        stepper._prepare_batch = partial(prepare_batch, device=device, non_blocking=non_blocking)
    stepper._predict = lambda module, x: model_transform(model_fn(module, x))

    def train_step(engine: Engine, batch: Any) -> Any:
        x, y = prepare_batch(batch, device=device, non_blocking=non_blocking)
        with stepper.forward(x, y) as step:
            step.output = model_fn(model, step.inputs)
            prediction = model_transform(step.output)
            loss = (step.loss_fn or loss_fn)(prediction, step.target)
        count = step.batch_weight or batch_weight
        weight: Weight | LazyWeight = (
            count(step.inputs, step.target)
            if count is not None
            else LazyWeight(loss_fn, prediction, step.target)
        )
        loss = stepper.backward(loss, weight)
        if output_transform is None:
            return loss
        return output_transform(step.inputs, step.target, prediction, loss)

    trainer = Engine(train_step)
    stepper.attach(trainer)
    return trainer
