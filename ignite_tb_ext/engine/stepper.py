"""The training step, with events inside it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal

from ignite.engine import Engine, Events
from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import needs_train_call
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.loaders import mark_epochs, set_epoch, users_epoch
from ignite_tb_ext._torch.loss_functions import checked_reduction
from ignite_tb_ext._torch.optimizers import Optimizers, refuse_closures
from ignite_tb_ext._torch.outputs import is_pair
from ignite_tb_ext.core import RunEvents, Stage, StepEvents
from ignite_tb_ext.core.attachments import attachments, handlers_of
from ignite_tb_ext.engine.epoch_lengths import EvenEpochs
from ignite_tb_ext.engine.replay import Replay
from ignite_tb_ext.engine.script_gradients import OpenGradients, watching_other_optimizers
from ignite_tb_ext.engine.step import ForwardPass, Step
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.engine.weighed import WeighedNetwork
from ignite_tb_ext.engine.weights.counts import checked_weight


class Stepper(WeighedNetwork):
    """Does one network's backward pass and update inside your own step function.

    It puts the model in train mode, clears gradients, fires every `StepEvents` member, and does
    what handlers ask for through the `Step`. At the start of each epoch it calls the training
    sampler's `set_epoch`, if there is one. An engine may have any number of steppers.

    Args:
        model: The network.
        optimizer: Its optimizer, or a list of them that share its parameters out.
        name: Names the network in tags, and for a handler's `only=`.
        reduction: `"sum"` states that the loss is a sum, to be summed over the window too. With
            `weight="auto"` that is found out.
        task: How your step function calls the model, for handlers that call it too.

    Notes:
        - If the ranks' loaders differ in length, an epoch is as long as the shortest, with a
          warning, and a longer loader continues in the next epoch. If they differ only in a
          `Phase`, all ranks raise. A stream that ends earlier on one rank raises there.

    Examples:
        >>> stepper = Stepper(model, optimizer)
        >>> def train_step(engine, batch):
        ...     x, y = batch
        ...     with stepper.forward():
        ...         loss = loss_fn(model(x), y)
        ...     return stepper.backward(loss)
        >>> trainer = Engine(train_step)
        >>> stepper.attach(trainer)
        >>> trainer.run(loader).iteration
        4
    """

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
        self.window.stated_sum = reduction == "sum"
        self._pass: ForwardPass | None = None
        self._first_epoch: int | None = None  # if the script has told the sampler one
        self._open, self._guards = OpenGradients(self), ExitStack()
        self._epochs = EvenEpochs(lambda: self.replicas.everyone)

    def forward(self, inputs: Any = None, target: Any = None) -> AbstractContextManager[Step]:
        """The context for the forward pass and the loss. Yields the `Step`.

        If you pass `inputs` and `target`, handlers may rewrite them: use `step.inputs` and
        `step.target` inside. Set `step.output` for handlers that read the model's output.
        """
        if self.replay is not None:
            return self.replay.forward(self, inputs, target)  # type: ignore[no-any-return]
        return self.start(inputs, target)

    def start(self, inputs: Any, target: Any, recompute: Any = None) -> ForwardPass:
        """`forward`, for a step function that offers to `recompute` its loss."""
        engine, window = self.require_engine(), self.window
        if self._pass is not None:  # the step function has passed over its batch
            self.weigher.drop_pass()
        step = Step(self, engine.state.iteration, window.is_empty, inputs, target)
        step.loss_fn, step.recompute, self._pass = self.task.loss_fn, recompute, None
        step.is_retry, window.is_retried = window.is_retried, False
        if needs_train_call(self.model):
            self.model.train()
        self.fire(engine, StepEvents.STEP_STARTED, step)

        if step.opens_window:
            self.open_window(step)
        step.window_size, step.loss_scale = window.size, window.loss_scale
        if window.combines:
            self._pass = ForwardPass(step, window.synchronisation(), self.weigher.begin(step))
        else:
            self._pass = ForwardPass(step)
        return self._pass

    def backward(self, loss: Any, weight: Weight | Literal["auto"] = "auto") -> Tensor:
        """Add this batch's gradient to the window, and update if that fills it.

        Args:
            loss: A scalar, computed inside `forward`; or `(total, count)`; or a dict, whose terms
                are summed and whose metrics are charted. A dict with the item `"loss"` stands for
                that.
            weight: How many items the loss is a mean over: a number, or a scalar tensor. A batch of
                weight 0 adds nothing, even if its loss is NaN. With `"auto"` it is found, and to
                check it the step function now and then runs again up to here, on a few samples.

        Returns:
            The loss, detached.
        """
        if self.replay is not None:
            return self.replay.backward(self, loss)  # type: ignore[no-any-return]
        # A copy, since the script may add its losses up in place.
        return self.finish(loss, weight, self._pass and self._pass.step.output).clone()

    def finish(self, loss: Any, weight: Any, prediction: Any) -> Tensor:
        """`backward`, for a step function that knows the `prediction` in the model's output."""
        engine, done, self._pass = self.require_engine(), self._pass, None
        if done is None or not done.is_complete:
            raise RuntimeError(
                "stepper.backward(loss) must come once after each `with stepper.forward():` "
                "block, outside it. Compute the loss inside the block."
            )
        step = done.step
        if self.window.batches:
            self._take_back()
        self._open.release()
        if step.batch_weight is not None and (step.recompute or isinstance(weight, str)):
            weight = step.batch_weight(step.inputs, step.target)
        if type(loss) is not Tensor and is_pair(loss):
            loss, count = self.weigher.pair(step, loss, prediction, engine.state.batch)
            weight = count if count is not None and isinstance(weight, str) else weight
        step.set_loss(loss)
        if isinstance(weight, str) and weight == "auto":
            step.given_weight = self.weigher.read(step, loss, prediction, engine.state.batch)
        else:
            step.given_weight = self.weigher.stated(checked_weight(weight))
        self.fire(engine, StepEvents.LOSS_COMPLETED, step)

        combines = self.window.combines
        step.loss = loss = self.weigher.add(step, self._add) if combines else self._add(step)
        self.fire(engine, StepEvents.BATCH_ACCUMULATED, step)

        if self.window.batches >= self.window.size:
            self._update(engine, step)
        elif self.window.size > 1:
            self._open.hold()
        return loss  # type: ignore[no-any-return]

    def close_window(self, *, drop: bool = False) -> None:
        """Apply the batches that have accumulated so far, or `drop` them. Every rank must call it.

        `GradientAccumulation` does this at the end of each epoch.
        """
        engine = self.require_engine()
        if self.window.batches and self.replay is None:
            step = self.latest_step or Step(self, engine.state.iteration)  # None after a resume
            self._take_back()
            if drop:
                self.window.discard()
                self.weigher.end_window()
                self.skip_update(engine, step, "incomplete")
            else:
                self._update(engine, step)

    def window_state(self) -> dict[str, Any]:
        self._take_back()
        return super().window_state()

    def load_window(self, state: Mapping[str, Any] | None) -> None:
        super().load_window(state)
        self._open.hold()

    def clear_gradients(self) -> None:
        self._open.release()
        super().clear_gradients()

    def register(self, engine: Engine) -> None:
        super().register(engine)
        self.listen(engine, RunEvents.RETURNING, self._stop_guarding)
        # After `Phases` has chosen the data, and before a call of the user's own, which wins.
        self.listen(engine, Events.EPOCH_STARTED, self._set_sampler_epoch, Stage.MEASURE)
        self.listen(engine, RunEvents.RETURNING, _mark_sampler_epochs)
        if world_size() > 1:
            self._epochs.register(self, engine)

    def prepare_run(self, engine: Engine) -> None:
        super().prepare_run(engine)
        if not engine.state.iteration:
            self._first_epoch = users_epoch(engine.state.dataloader)
        if world_size() > 1:
            self._epochs.shorten(engine)

    def run_again(
        self, template: Step, earlier: int, context: AbstractContextManager[Any], batch: Any
    ) -> tuple[Step, Any]:
        return Replay(template, earlier, context).run(self.require_engine(), batch)

    def _add(self, step: Step) -> Tensor:
        steppers = handlers_of(self.require_engine(), Stepper)
        others = [s.window for s in steppers if s is not self] if len(steppers) > 1 else []
        self._guards.close()
        if self.attempted_updates or (step.window_size == 1 == step.loss_scale):
            return self.window.add(step, others)
        with watching_other_optimizers(self, self._guards):
            return self.window.add(step, others)

    def _take_back(self) -> None:
        others = (s for s in handlers_of(self.require_engine(), Stepper) if s is not self)
        self._open.put_back({p for other in others for p in other.parameters.values()})

    def _stop_guarding(self, engine: Engine) -> None:
        self._guards.close()

    def _set_sampler_epoch(self, engine: Engine) -> None:
        first = (
            attachments(engine).earlier.epochs if self._first_epoch is None else self._first_epoch
        )
        set_epoch(engine.state.dataloader, first + engine.state.epoch - 1)

    def _update(self, engine: Engine, step: Step) -> None:
        self._open.release()
        self.weigher.end_window()
        if skip_reason := self.window.close(step, engine.state.iteration):
            self.skip_update(engine, step, skip_reason)
            return
        if self.masters is not None:
            self.masters.follow_edits()
        self.fire(engine, StepEvents.BACKWARD_COMPLETED, step)

        self.fire(engine, StepEvents.UPDATE_STARTED, step)
        for optimizer in self.optimizers:
            optimizer.step()
        if self.masters is not None:
            self.masters.update_model()
        self.fire(engine, StepEvents.UPDATE_COMPLETED, step)


def _mark_sampler_epochs(engine: Engine) -> None:
    if engine.last_event_name != Events.INTERRUPT:  # else the epoch goes on
        mark_epochs(engine.state.dataloader)
