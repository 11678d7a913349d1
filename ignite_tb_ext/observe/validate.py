"""Evaluation during training."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ignite.engine import Engine, Events
from torch import nn

from ignite_tb_ext import _compat
from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.engine.guard import side_run
from ignite_tb_ext.engine.handler import Handler, attachments
from ignite_tb_ext.engine.modules import named_models
from ignite_tb_ext.engine.network import models_of
from ignite_tb_ext.engine.order import Stage


class Validate(Handler):
    """Runs an evaluator at the end of a trainer's epochs, without disturbing training.

    Random streams, modes, buffers and hidden state come back as they were. The evaluator's own
    handlers fire as usual, and its observers log at the trainer's iteration. It runs before your
    own handlers on the same event, so they see its metrics. An exception in the evaluator is not
    contained: early stopping and checkpoints depend on it.

    Args:
        evaluator: Any Ignite engine.
        data: What it runs on.
        models: Modules that the evaluator runs, if neither engine is known to have them.
        every_epochs: Epochs between evaluations.

    Example:
        >>> Validate(evaluator, loader).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> "loss" in evaluator.state.metrics
        True
    """

    def __init__(
        self,
        evaluator: Engine,
        data: Iterable[Any],
        models: nn.Module | Mapping[str, nn.Module] | list[nn.Module] | None = None,
        *,
        every_epochs: int = 1,
    ) -> None:
        if not isinstance(evaluator, Engine):
            raise TypeError(
                f"evaluator must be an Ignite Engine, got {type(evaluator).__name__}. Make one "
                "with create_evaluator(model, metrics)."
            )
        if not isinstance(data, Iterable) or isinstance(data, Iterator):
            raise TypeError(
                f"data must be something to go through again and again, got {type(data).__name__}."
                " Pass a DataLoader, or a list of batches."
            )
        if isinstance(models, list | tuple):
            models = {str(index): model for index, model in enumerate(models)}
        self.evaluator = evaluator
        self.data = data
        self.models = {} if models is None else named_models(models)
        self.every_epochs = positive_int("every_epochs", every_epochs)

    def attach(self, engine: Engine, event: Any = None) -> None:
        """Start validating; on an Ignite `event`, filtered or not, in place of `every_epochs`."""

        def register(trainer: Engine) -> None:
            if trainer is self.evaluator:
                raise ValueError("Attach Validate to the trainer, not to the evaluator it runs.")
            on = Events.EPOCH_COMPLETED(every=self.every_epochs) if event is None else event
            self.listen(trainer, on, self._validate, Stage.MEASURE)
            attachments(self.evaluator).trainer = trainer

        self._attach(engine, register)

    def unregister(self, engine: Engine) -> None:
        if attachments(self.evaluator).trainer is engine:
            attachments(self.evaluator).trainer = None

    def check(self, engine: Engine) -> None:
        """A mistake in the evaluator's set-up should not wait for the end of the first epoch."""
        attachments(self.evaluator).check(self.evaluator)

    def _validate(self, trainer: Engine) -> None:
        evaluator = self.evaluator
        attachments(evaluator).trainer = trainer
        models = [*self.models.values(), *models_of(evaluator).values()]
        data = self.data
        if data is trainer.state.dataloader:
            data = _compat.unshared_loader(data)
        # Start afresh, even if the last evaluation failed, was cut short or had other data.
        _compat.forget_failed_run(evaluator)
        evaluator.state.max_epochs = evaluator.state.max_iters = evaluator.state.epoch_length = None
        with side_run(trainer, models, [data]):
            evaluator.run(data)
