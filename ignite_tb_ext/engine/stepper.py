"""The training step, with events inside it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

from ignite.engine import Engine, Events
from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import needs_train_call
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.loaders import mark_epochs, set_epoch, users_epoch
from ignite_tb_ext._torch.loss_functions import checked_reduction
from ignite_tb_ext._torch.optimizers import Optimizers, refuse_closures
from ignite_tb_ext._torch.outputs import terms_of, total_of
from ignite_tb_ext.core import RunEvents, Stage, StepEvents
from ignite_tb_ext.core.attachments import attachments, handlers_of
from ignite_tb_ext.engine.epoch_lengths import EvenEpochs
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.step import ForwardPass, Step, checked_scalar
from ignite_tb_ext.engine.task import Task
from ignite_tb_ext.engine.weights.batch_weights import LazyWeight, checked_weight
from ignite_tb_ext.engine.weights.weighing import Proportions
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
        self._first_epoch: int | None = None  # if the script has told the sampler one
        self._epochs = EvenEpochs(lambda: self.replicas.everyone)
        self._unit: float | None = None  # the items in a sample of the run's first batch
        self._proportions = Proportions(
            f"The combined gradient of {name!r}",
            "batch_weight= (to Stepper.backward, weight=)",
            "Take each batch whole on one rank (with a loss_fn, Microbatches(size, "
            "gradient_cache=True) does that in little memory)",
        )

    def forward(self, inputs: Any = None, target: Any = None) -> AbstractContextManager[Step]:
        """The context for the forward pass and the loss. Yields the `Step`.

        If you pass `inputs` and `target`, handlers may rewrite them: use `step.inputs` and
        `step.target` inside. Set `step.output` for handlers that read the model's output.
        """
        engine, window = self.require_engine(), self.window
        step = Step(self, engine.state.iteration, window.is_empty, inputs, target)
        step.loss_fn, self._pass = self.task.loss_fn, None
        step.is_retry, window.is_retried = window.is_retried, False
        if needs_train_call(self.model):
            self.model.train()
        self.fire(engine, StepEvents.STEP_STARTED, step)

        if step.opens_window:
            window.open(step)
        step.window_size, step.loss_scale = window.size, window.loss_scale
        no_sync = self.replicas.count > 1 and not window.is_averaged(window.batches + 1)
        self._pass = ForwardPass(step, self.replicas.unsynchronised() if no_sync else None)
        return self._pass

    def backward(
        self, loss: Tensor | Mapping[str, Tensor], weight: Weight | LazyWeight | Literal["auto"] = 1
    ) -> Tensor:
        """Add this batch's gradient to the window, and update if that fills it.

        Args:
            loss: A scalar, computed inside `forward`; or a dict of terms, which are summed. A dict
                that has the item `"loss"` stands for that.
            weight: How many items the loss is a mean over: a number, a scalar tensor, or `"auto"`
                to read it from the loss's graph. A batch of weight 0 adds nothing, even if its loss
                is NaN.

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
        if not isinstance(loss, Tensor):
            for name, term in terms_of(loss).items() if isinstance(loss, Mapping) else ():
                step.add_term(name, term)
            loss = total_of(loss)
        step.loss = loss = checked_scalar("The loss", loss)
        step.given_weight = weight = self._weight_of(engine, step, loss, weight)
        self.fire(engine, StepEvents.LOSS_COMPLETED, step)
        if isinstance(weight, LazyWeight) and self.window.combines and not self.window.summed:
            self._note_weight(weight, step)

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
        self.listen(engine, Events.EPOCH_STARTED, self._set_sampler_epoch, Stage.MEASURE)
        self.listen(engine, Events.EPOCH_COMPLETED | Events.COMPLETED, self._compare_terms)
        self.listen(engine, RunEvents.RETURNING, _mark_sampler_epochs)
        if world_size() > 1:
            self._epochs.register(self, engine)

    def prepare_run(self, engine: Engine) -> None:
        super().prepare_run(engine)
        if not engine.state.iteration:
            self._first_epoch = users_epoch(engine.state.dataloader)
        if world_size() > 1:
            self._epochs.shorten(engine)

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self.window.discard()
        self.window.closed = self._unit = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"unit": self._unit}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.window.closed, self._unit = None, state.get("unit")

    def _weight_of(
        self, engine: Engine, step: Step, loss: Tensor, given: Any
    ) -> Weight | LazyWeight:
        if isinstance(given, str) and given == "auto":
            inputs = engine.state.batch if step.inputs is None else step.inputs
            given = LazyWeight(None, step.output, step.target, inputs)
        is_found = isinstance(given, LazyWeight)
        weight = given.read(loss) if is_found else checked_weight(given)
        if self._unit is None and (is_found or self.replicas.count > 1):
            # So that a mean over pixels counts in samples. Any unit will do that all ranks share.
            self._unit = self.replicas.data.gathered(given.items_per_sample if is_found else 1)[0]
        if is_found:
            given.unit = self._unit
        return weight

    def _note_weight(self, weight: LazyWeight, step: Step) -> None:
        if not weight.is_sum:
            self._proportions.note(self.attempted_updates, weight, step.penalties)
        else:
            self.warn_once(
                "sum",
                f"The loss of {self.name!r} is a sum, but batches that are combined are averaged. "
                "Pass reduction='sum' to add them up, as one big batch would; or "
                "batch_weight= to keep averaging them.",
            )

    def _set_sampler_epoch(self, engine: Engine) -> None:
        first = (
            attachments(engine).earlier.epochs if self._first_epoch is None else self._first_epoch
        )
        set_epoch(engine.state.dataloader, first + engine.state.epoch - 1)

    def _compare_terms(self, engine: Engine) -> None:
        self._proportions.check()

    def _update(self, engine: Engine, step: Step) -> None:
        if self.window.combines:  # the comparison reads from the device, so it gets ever rarer
            number = self.attempted_updates + 1
            if number & (number - 1) == 0 and (number >= 16 or self.replicas.count > 1):
                self._proportions.check(self.replicas.data)
        if skip_reason := self.window.close(engine.state.iteration, step.also_checked):
            self.skip_update(engine, step, skip_reason)
            return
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
