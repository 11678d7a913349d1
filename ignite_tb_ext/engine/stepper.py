"""The training step, with events inside it."""

from contextlib import AbstractContextManager
from typing import Any

from ignite.engine import Engine, Events
from torch import Tensor, nn

from ignite_tb_ext._torch.batch_weights import LazyWeight, Weight, checked_weight
from ignite_tb_ext._torch.distributed import world_size
from ignite_tb_ext._torch.loaders import set_epoch
from ignite_tb_ext._torch.loss_functions import checked_reduction
from ignite_tb_ext._torch.optimizers import Optimizers, refuse_closures
from ignite_tb_ext._torch.torch_compat import needs_train_call
from ignite_tb_ext.core import Stage, StepEvents
from ignite_tb_ext.core.attachments import handlers_of
from ignite_tb_ext.engine.epoch_lengths import EvenEpochs
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.step import ForwardPass, Step, checked_scalar
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.engine.window import Window


class Stepper(Network):
    """Does one network's backward pass and update inside your own step function.

    It puts the model in train mode, clears gradients, fires every `StepEvents` member, and does
    what handlers ask for through the `Step`. At the start of each epoch it calls the training
    sampler's `set_epoch`, if there is one. An engine may have any number of steppers.

    Args:
        model: The network.
        optimizer: Its optimizer, or a list of them that share its parameters out.
        name: Names the network in tags, and for a handler's `only=`.
        reduction: `"mean"` if the loss is a mean over `weight` items; `"sum"` if it is a sum, to
            be summed over the window too.
        task: How your step function calls the model, for handlers that call it too.

    Examples:
        >>> stepper = Stepper(model, optimizer)
        >>> def train_step(engine, batch):
        ...     x, y = batch
        ...     with stepper.forward():
        ...         loss = loss_fn(model(x), y)
        ...     return stepper.backward(loss, weight=len(y))
        >>> trainer = Engine(train_step)
        >>> stepper.attach(trainer)
        >>> trainer.run(loader).iteration
        4
    """

    fires_events = tuple(StepEvents)

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        name: str = "model",
        *,
        reduction: str = "mean",
        task: Task | None = None,
    ) -> None:
        super().__init__(model, optimizer, name, task)
        refuse_closures(self.optimizers)
        self.reduction = checked_reduction(reduction)
        self.window = Window(self, summed=reduction == "sum")
        self._pass: ForwardPass | None = None
        self._epochs = EvenEpochs(lambda: self.replicas.everyone)

    def forward(self, inputs: Any = None, target: Any = None) -> AbstractContextManager[Step]:
        """The context for the forward pass and the loss. Yields the `Step`.

        If you pass `inputs` and `target`, handlers may rewrite them: use `step.inputs` and
        `step.target` inside. Set `step.output` for handlers that read the model's output.
        """
        engine, window = self.require_engine(), self.window
        step = Step(self, engine.state.iteration, not window.batches, inputs, target)
        step.loss_fn, self._pass = self.task.loss_fn, None
        if needs_train_call(self.model):
            self.model.train()
        self.fire(engine, StepEvents.STEP_STARTED, step)

        if step.opens_window:
            window.open(step)
        step.window_size, step.loss_scale = window.size, window.loss_scale
        no_sync = self.replicas.count > 1 and not window.is_averaged(window.batches + 1)
        self._pass = ForwardPass(step, self.replicas.unsynchronised() if no_sync else None)
        return self._pass

    def backward(self, loss: Tensor, weight: Weight | LazyWeight = 1) -> Tensor:
        """Add this batch's gradient to the window, and update if that fills it.

        Args:
            loss: A scalar, computed inside `forward`.
            weight: How many items the loss is a mean over; a number or a scalar tensor. A batch
                of weight 0 adds nothing, even if its loss is NaN.

        Returns:
            The loss, detached.
        """
        engine, done, self._pass = self.require_engine(), self._pass, None
        if done is None or not done.is_complete:
            raise RuntimeError(
                "stepper.backward(loss) must come once after each `with stepper.forward():` "
                "block, outside it. Compute the loss inside the block."
            )
        step = done.step
        step.loss = loss = checked_scalar("The loss", loss)
        step.given_weight = weight if isinstance(weight, LazyWeight) else checked_weight(weight)
        self.fire(engine, StepEvents.LOSS_COMPLETED, step)

        steppers = handlers_of(engine, Stepper)
        others = [s.window for s in steppers if s is not self] if len(steppers) > 1 else []
        step.loss = loss = self.window.add(step, loss, others)
        self.fire(engine, StepEvents.BATCH_ACCUMULATED, step)

        if self.window.batches >= self.window.size:
            self._update(engine, step)
        return loss

    def close_window(self, *, drop: bool = False) -> None:
        """Apply the batches that have accumulated so far, or `drop` them. Every rank must call it.

        `GradientAccumulation` does this at the end of each epoch.
        """
        engine = self.require_engine()
        if self.window.batches:
            step = self.latest_step or Step(self, engine.state.iteration)  # None after a resume
            if drop:
                self.window.discard()
                self.skip_update(engine, step, "incomplete")
            else:
                self._update(engine, step)

    def register(self, engine: Engine) -> None:
        super().register(engine)
        # After `Phases` has chosen the data, and before a call of the user's own, which wins.
        self.listen(engine, Events.EPOCH_STARTED, _set_sampler_epoch, Stage.MEASURE)
        if world_size() > 1:
            self._epochs.register(self, engine)

    def prepare_run(self, engine: Engine) -> None:
        super().prepare_run(engine)
        if world_size() > 1:
            self._epochs.shorten(engine)

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self.window.discard()

    def _update(self, engine: Engine, step: Step) -> None:
        if skip_reason := self.window.close(step.also_checked):
            self.skip_update(engine, step, skip_reason)
            return
        self.fire(engine, StepEvents.BACKWARD_COMPLETED, step)

        self.fire(engine, StepEvents.UPDATE_STARTED, step)
        for optimizer in self.optimizers:
            optimizer.step()
        if self.masters is not None:
            self.masters.update_model()
        self.fire(engine, StepEvents.UPDATE_COMPLETED, step)


def _set_sampler_epoch(engine: Engine) -> None:
    set_epoch(engine.state.dataloader, engine.state.epoch - 1)
