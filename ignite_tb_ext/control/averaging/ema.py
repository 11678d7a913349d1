"""The exponential moving average of the weights."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ignite.engine import Engine, Events
from torch import Tensor, nn

from ignite_tb_ext._checks import checked_data, optional_engine, positive_number
from ignite_tb_ext.control.averaging.average import Average
from ignite_tb_ext.core import Run, RunEvents, Stage, StepEvents
from ignite_tb_ext.engine.dataset_indices import has_indices
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.step import Step

_REFIT_BATCHES = 32


class EMA(Average):
    """Keeps an exponential moving average of the weights in at least fp32, as `.model`.

    The first update's weights start it, as in torch's `AveragedModel`. Each later update moves it
    by `1 - decay` of the way to the live weights. Buffers are copied, and frozen weights take no
    memory.

    The live model's batch-norm statistics do not fit the average. So before the average is used,
    its own are fitted on 32 batches of the training data, as the evaluator or else your step
    function prepares them. Layers that train in eval mode keep theirs. If the step function itself
    calls `.model`, as a teacher, it normalises each batch by itself, as the live model does.

    Whenever one of the trainer's evaluators is about to evaluate the live model, the average is
    evaluated first, without side effects. The results stand in the evaluator's `state.metrics` as
    `ema_<metric>`, so they are logged, and a `Checkpoint` can go by them.

    Args:
        decay: The share of the average that an update keeps.
        evaluator: The only one to evaluate the average with.
        warmup: At the `t`-th update, use a decay of at most `(1 + t) / (10 + t)`, so that the
            average soon forgets the untrained weights.
        evaluate: Whether to evaluate the average. That takes as long as the live model's
            evaluation.
        refit_data: What to fit batch norm on, in place of the trainer's data.
        only: The name of the network to average. Of a GAN's, by default the generator.

    Notes:
        - It takes one fp32 copy of the weights that train, and of all once `.model` is used. The
          live ones wait on the CPU while it evaluates. Batches that `SkipSpikes` would drop for
          their size stay out of batch norm's refit.
        - Under FSDP, only `copy_to_model()` gives access to the average.

    Examples:
        >>> ema = EMA(0.99)
        >>> ema.attach(trainer)
        >>> Validate(evaluator, loader).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(evaluator.state.metrics), type(ema.model).__name__
        (['ema_loss', 'loss'], 'Linear')
    """

    metric_prefix = "ema_"

    def __init__(
        self,
        decay: float = 0.999,
        evaluator: Engine | None = None,
        *,
        warmup: bool = False,
        evaluate: bool = True,
        refit_data: Iterable[Any] | None = None,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        self.decay = positive_number("decay", decay, or_zero=True)
        if self.decay >= 1:
            raise ValueError(f"decay must be below 1, got {decay}. Pass one such as 0.999.")
        if not isinstance(warmup, bool):
            raise TypeError(f"warmup must be True or False, got {warmup!r}. It has no length.")
        self.evaluator = optional_engine("evaluator", evaluator)
        self.warmup = warmup
        self.evaluate = evaluate
        self.refit_data = None if refit_data is None else checked_data("refit_data", refit_data)
        self._recent: deque[Any] = deque(maxlen=8)  # of a stream, which cannot be read again
        self._keeps_recent = self._is_owed = False

    def register(self, engine: Engine) -> None:
        super().register(engine)
        self.on_step(engine, StepEvents.UPDATE_STARTED, self._follow_unfrozen)
        # After the user's handlers and the step function, which may clip or project the weights.
        self.on_step(engine, StepEvents.UPDATE_COMPLETED, self._note_update, stage=Stage.REPORT)
        ends = StepEvents.UPDATE_STARTED | Events.ITERATION_COMPLETED | RunEvents.RETURNING
        self.listen(engine, ends, lambda _: self._catch_up(), Stage.PREPARE)
        self.listen(engine, Events.STARTED, self._start, Stage.REPORT)
        self.listen(engine, Events.COMPLETED, self._finish)
        if self.evaluate:
            prepared = RunEvents.EVALUATION_STARTED | RunEvents.MODES_CHANGED
            self.listen(engine, prepared, self._evaluate_first)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        rivals = (e for e in Run(engine).handlers(EMA) if e is not self and e.evaluate)
        if self.evaluate and any(self._candidates(engine) == e._candidates(engine) for e in rivals):  # noqa: SLF001
            raise ValueError(
                "Two EMAs of one network would both give ema_<metric>. Pass evaluate=False to one."
            )

    def reset(self, engine: Engine) -> None:
        self._averaged().clear()

    def _candidates(self, engine: Engine) -> list[Network]:
        found = super()._candidates(engine)
        return [network for network in found if network.name == "generator"] or found

    def _follow_unfrozen(self, step: Step) -> None:
        """Keep a weight's average equal to the weight until its first update."""
        mean = self._averaged()
        if step.name == mean.network.name:
            mean.start([name for name, weight in step.parameters.items() if weight.requires_grad])

    def _note_update(self, step: Step) -> None:
        if step.name == self.network.name:
            self._is_owed = True
            if not self._is_in_step:
                self._catch_up()

    def _catch_up(self) -> None:
        if self._is_owed and (mean := self._mean) is not None:
            self._is_owed, t = False, mean.count + 1
            decay = min(self.decay, (1 + t) / (10 + t)) if self.warmup else self.decay
            mean.add(1 - decay)
            if self._keeps_recent:
                self._recent.append(self.require_engine().state.batch)

    def _start(self, engine: Engine) -> None:
        mean = self._averaged()
        is_stream = self.refit_data is None and not _can_be_read_again(engine.state.dataloader)
        self._keeps_recent = is_stream and bool(self._layers)
        mean.layout += 1  # a frozen weight may have been loaded
        self._refresh(refits=False)

    def _finish(self, engine: Engine) -> None:
        self._refit()
        self._refresh()

    def _refit_batches(self, engine: Engine) -> tuple[Any, int | None]:
        data: Any = engine.state.dataloader if self.refit_data is None else self.refit_data
        if self.refit_data is None and not _can_be_read_again(data):
            return list(self._recent), None
        if isinstance(data, Sequence):  # it may be sorted
            data = [data[at] for at in range(0, len(data), math.ceil(len(data) / _REFIT_BATCHES))]
        return data, _REFIT_BATCHES

    def _fitted(self, model: nn.Module, evaluator: Engine | None) -> dict[str, Tensor]:
        """The evaluator may not take a training batch, and the task may not be the step's."""
        if self._keeps_recent and not self._recent:  # just after a restart
            return {}
        for runner in dict.fromkeys([evaluator, None]):
            try:
                return super()._fitted(model, runner)
            except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
                failure = error
        self.warn_of_error(
            "EMA has the live model's batch-norm statistics, since it cannot run the model on the "
            "training data. Pass refit_data=, with batches of (x, y)",
            failure,
        )
        return {}

    def _evaluate_first(self, engine: Engine) -> None:
        evaluator = Run(engine).latest_evaluator
        if evaluator is None or self.evaluator not in (None, evaluator):
            return
        models, data = models_used_by(evaluator), evaluator.state.dataloader
        if not any(map(self._shares_weights, models)):
            return
        if data is None or isinstance(data, Iterator):
            metrics = evaluator.state.metrics  # which Ignite keeps from run to run
            for name in [name for name in metrics if self.metric_prefix + name in metrics]:
                del metrics[self.metric_prefix + name]
            self.warn_once(
                "data",
                "EMA has no metrics on an iterator, which cannot be gone through twice. Give the "
                "evaluator a loader or a list of batches, or pass evaluate=False.",
            )
            return
        self._evaluate(evaluator, data, evaluator.state.epoch_length)


def _can_be_read_again(data: Any) -> bool:
    """Whether going through it takes nothing away from training."""
    return isinstance(data, Sequence) or has_indices(data)
