"""Stochastic weight averaging."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ignite.engine import Engine, Events
from torch import nn

from ignite_tb_ext._checks import checked_data, optional_engine, positive_int
from ignite_tb_ext._compat.ignite_compat import is_running
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._torch.modules import named_parameters
from ignite_tb_ext.control.averaging.average import Average
from ignite_tb_ext.control.averaging.batch_norm import with_statistics
from ignite_tb_ext.core import Run, Stage
from ignite_tb_ext.engine.preemption import interruptible
from ignite_tb_ext.engine.ranks import require_even_evaluation


class WeightAveraging(Average):
    """Keeps the mean of the weights at the end of each epoch, from `start_epoch` on.

    Every so many epochs, and when the run ends, it refits the mean's batch-norm statistics on an
    epoch of training data, and evaluates it. The results stand in the evaluator's `state.metrics`
    as `swa_<metric>` until the next epoch starts. None of the evaluator's other handlers fires for
    that, and the live model and the RNG state are left as they were.

    The refit is that of torch's `update_bn`, except that dropout is off, as it will be when the
    statistics are used, and that layers which `FreezeLayers` holds keep theirs.

    Args:
        start_epoch: The first epoch whose final weights go into the mean, counting from 1.
        evaluator: The live model's ordinary evaluator. Its step also does the refit. Without one,
            the refit goes through the trainer's `prepare_batch` and `model_fn`.
        data: What the evaluator runs on. By default that of the `Validate` that runs it.
        every_epochs: Epochs between refits and evaluations.
        refit_data: What to refit on, in place of the trainer's data.
        only: The name of the network to average, if there are several.

    Notes:
        - The mean is one more copy of the weights, on their device. With master weights, it
          averages the fp32 ones. During the refit and the evaluation, the live model holds the
          mean, and its own weights wait in main memory.
        - The refit uses one epoch of the trainer's data, or all of `refit_data`. Without an
          evaluator, a step function of your own runs again, up to its call of the model, to prepare
          each batch; those of `refit_data` reach the model as they are. A GAN's generator gets
          fresh noise. Several ranks average their statistics.
        - Under FSDP, only `copy_to_model()` gives access to the average.
        - The run warns if `max_epochs` is below `start_epoch`, and `.model` warns if nothing has
          been averaged.
        - After an early stop, the average is evaluated last, and `EpochTable` prints its last row
          again with the results.

    Examples:
        >>> averaging = WeightAveraging(2, evaluator, loader)
        >>> averaging.attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=3)
        >>> list(evaluator.state.metrics), type(averaging.model).__name__
        (['swa_loss'], 'Linear')
    """

    decides = "the average"
    metric_prefix = "swa_"

    def __init__(
        self,
        start_epoch: int,
        evaluator: Engine | None = None,
        data: Iterable[Any] | None = None,
        *,
        every_epochs: int = 1,
        refit_data: Iterable[Any] | None = None,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        if evaluator is None and refit_data is None:
            data, refit_data = None, data  # with nothing to evaluate, it can only be meant for this
        self.start_epoch = positive_int("start_epoch", start_epoch)
        self.evaluator = optional_engine("evaluator", evaluator)
        self.data = None if data is None else checked_data("data", data)
        self.every_epochs = positive_int("every_epochs", every_epochs)
        self.refit_data = None if refit_data is None else checked_data("refit_data", refit_data)
        self._epoch = 0  # the latest in the mean
        self._refitted = False
        self._metrics: dict[str, Any] = {}  # those that stand in the evaluator's state
        self._unreported_at: int | None = None  # the evaluator's count of runs, when they came

    @property
    def model(self) -> nn.Module:
        """The average: a model of its own, in fp32 and eval mode, that stays up to date."""
        mean, engine = self._averaged(), self.attached_engine
        has_run = engine is not None and engine.state.iteration and not is_running(engine)
        if has_run and not mean.count:
            self._warn_of_no_average("has ended")
        return super().model

    def register(self, engine: Engine) -> None:
        super().register(engine)
        self.listen(engine, Events.EPOCH_STARTED, self._withdraw_metrics)
        self.listen(engine, Events.EPOCH_COMPLETED, self._end_epoch)
        self.listen(engine, Events.COMPLETED, self._refit_and_evaluate)  # after an early stop
        self.listen(engine, Events.EPOCH_COMPLETED | Events.COMPLETED, self._report, Stage.REPORT)

    def unregister(self, engine: Engine) -> None:
        self._withdraw_metrics(engine)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._evaluation_data(engine)
        self._refit_source(engine)
        # A run of one epoch may be the first of many.
        is_limit = engine.state.max_iters is None and not Run(engine).plan.estimates_epochs
        if is_limit and 1 < (engine.state.max_epochs or 1) < self.start_epoch:
            self._warn_of_no_average("will end")

    def reset(self, engine: Engine) -> None:
        self._averaged().clear()
        self._epoch = 0
        self._withdraw_metrics(engine)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"epoch": self._epoch, "refitted": self._refitted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._epoch, self._refitted = state["epoch"], state["refitted"]
        self._averaged().is_fitted = self._refitted

    def _how_to_start(self) -> str:
        return f"Train to epoch {self.start_epoch} first."

    def _warn_of_no_average(self, ends: str) -> None:
        if rank() == 0:
            warnings.warn(
                f"The run {ends} with nothing averaged, so WeightAveraging's model is no average. "
                f"Train to the end of epoch {self.start_epoch}, or lower start_epoch.",
                stacklevel=3,
            )

    def _end_epoch(self, engine: Engine) -> None:
        state, epoch = engine.state, Run(engine).epoch
        if epoch >= self.start_epoch and epoch > self._epoch:
            mean = self._averaged()
            mean.start(named_parameters(mean.network.model))
            mean.add(1 / (mean.count + 1))
            self._epoch, self._refitted = epoch, False
        is_last = state.epoch == state.max_epochs or Run(engine).plan.is_last_iteration
        if epoch == self._epoch and (is_last or epoch % self.every_epochs == 0):
            with interruptible(self, engine, Events.EPOCH_COMPLETED):
                self._refit_and_evaluate(engine)

    def _refit_and_evaluate(self, engine: Engine) -> None:
        if self._averaged().count and not self._refitted:
            self._run_average(engine)
            self._refitted = True

    def _run_average(self, engine: Engine) -> None:
        evaluator, data = self.evaluator, self._evaluation_data(engine)
        self._refit()
        if evaluator is not None and data is not None:
            require_even_evaluation(self, evaluator, data)
            self._metrics = self._evaluate(evaluator, data)
            self._unreported_at = Run(evaluator).count
        self._refresh()

    def _refit_batches(self, engine: Engine) -> tuple[Any, int | None]:
        # The trainer's data may be endless.
        length = Run(engine).plan.phases.longest or engine.state.epoch_length
        return self._refit_source(engine), length if self.refit_data is None else None

    def _refit_source(self, engine: Engine) -> Iterable[Any] | None:
        """The data to refit batch norm on, or None if the model has none."""
        if not with_statistics(self._averaged().network.model):
            return None
        source = engine.state.dataloader if self.refit_data is None else self.refit_data
        if source is None or isinstance(source, Iterator):
            raise ValueError(
                "WeightAveraging refits batch norm on the trainer's data, which here cannot be "
                "gone through a second time. Pass refit_data=, a loader or a list of batches."
            )
        return source

    def _evaluation_data(self, engine: Engine) -> Iterable[Any] | None:
        if self.evaluator is None:
            return None
        data = Run(engine).evaluation_data(self.evaluator) if self.data is None else self.data
        if data is None:
            raise ValueError(
                "WeightAveraging has an evaluator, but nothing to run it on. Pass data=, or attach "
                "Validate(evaluator, data)."
            )
        return data

    def _report(self, engine: Engine) -> None:
        """An ordinary evaluation has carried the metrics to the loggers, if there has been one."""
        runs, self._unreported_at = self._unreported_at, None
        if self.evaluator is not None and runs == Run(self.evaluator).count:
            Run(engine).report(self.evaluator, self._metrics)

    def _withdraw_metrics(self, engine: Engine) -> None:
        while self.evaluator is not None and self._metrics:
            self.evaluator.state.metrics.pop(self._metrics.popitem()[0], None)
