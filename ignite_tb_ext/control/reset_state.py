"""A fresh hidden state for each pass over the data."""

from ignite.engine import Engine, Events
from torch import nn

from ignite_tb_ext._checks import optional_module
from ignite_tb_ext._torch.modules import resettable
from ignite_tb_ext.core import Run, RunEvents
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.network import models_of


class ResetState(Control):
    """Calls a recurrent model's `reset()` at the start of each epoch and of each evaluation.

    On a trainer it covers the evaluations that `Validate` runs; training's hidden state comes back
    after them. If you run an evaluator yourself, attach this to the evaluator too. If the model has
    no `reset()`, that of its outermost layers that have one is called.

    Args:
        model: By default the engine's own.
        only: The name of the one network to act on.

    Examples:
        >>> model.reset = lambda: print("reset")
        >>> ResetState().attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        reset
        reset
    """

    shareable = True

    def __init__(self, model: nn.Module | None = None, *, only: str | None = None) -> None:
        super().__init__(only=only)
        self.model = optional_module("model", model)

    def register(self, engine: Engine) -> None:
        def at_first_batch(engine: Engine) -> bool:  # a run that is resumed mid-epoch is not
            return Run(engine).batches_into_epoch == 0

        self.listen(engine, Events.EPOCH_STARTED, self._reset_models, when=at_first_batch)
        self.listen(engine, RunEvents.STATE_PRESERVED, self._reset_models)

    def check(self, engine: Engine) -> None:
        if not self._recurrent(engine):
            raise RuntimeError(
                "ResetState finds no model with a reset() method on this engine. Give the model "
                "one that clears its hidden state; on an engine of your own, also pass model=."
            )

    def _recurrent(self, engine: Engine) -> list[nn.Module]:
        models = [m for name, m in models_of(engine).items() if self.acts_on(name)]
        chosen = models if self.model is None else [self.model]
        return [layer for model in chosen for layer in resettable(model)]

    def _reset_models(self, engine: Engine) -> None:
        for layer in self._recurrent(engine):
            layer.reset()  # type: ignore[operator]
