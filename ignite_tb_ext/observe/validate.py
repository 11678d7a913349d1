"""Evaluation during training."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from ignite.engine import Engine, Events, EventsList
from torch import nn

from ignite_tb_ext._checks import (
    checked_data,
    checked_engine,
    checked_tag,
    optional_count,
    positive_int,
)
from ignite_tb_ext._compat.ignite_compat import forget_run
from ignite_tb_ext._compat.torch_compat import unshared_loader
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._torch.loaders import set_epoch
from ignite_tb_ext._torch.modules import named_models
from ignite_tb_ext._torch.rng import seed_everything
from ignite_tb_ext.core import Handler, Run, Stage
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.data_names import identity_of
from ignite_tb_ext.engine.cadence import listen_to_updates
from ignite_tb_ext.engine.isolation.preserve import models_used_by, preserve_state
from ignite_tb_ext.engine.isolation.scratch import dry_evaluation
from ignite_tb_ext.engine.network import models_of, networks, require_networks
from ignite_tb_ext.engine.phase import current_phase
from ignite_tb_ext.engine.preemption import Preempted, heeding_signals, interruptible
from ignite_tb_ext.engine.ranks import require_even_evaluation
from ignite_tb_ext.engine.repeats import leave_repeats_out


class Validate(Handler):
    """Runs an evaluator at the end of a trainer's epochs, without side effects on training.

    RNG state, modes, buffers and hidden state come back as they were. The evaluator's own
    handlers fire as usual, and its observers log at the trainer's iteration. It runs before your
    own handlers on the same event, so they see its metrics. An exception in the evaluator is not
    caught: early stopping and checkpoints depend on it.

    When `max_iters` or `MaxUpdates` ends a run, the final weights are evaluated too. On several
    ranks, the samples that a `DistributedSampler` repeats are left out, so that each metric is that
    of one process.

    Samplers that have `set_epoch` are told the epoch, counted from 0. During a `Phase` that has
    `valid_data`, that takes the place of `data`.

    Args:
        evaluator: Any Ignite engine.
        data: What it runs on.
        models: Modules that the evaluator runs, if it is not from `create_evaluator`. By default
            those that its step function refers to.
        every_epochs: Epochs between evaluations.
        every_updates: Updates between evaluations, in place of `every_epochs`.
        name: Tells this evaluator from others: the prefix of its tags and columns, for `valid`.
        each_iteration: Also evaluate one batch after each iteration, cycling through the data.
            The evaluator's `MetricsLogger` logs `valid/batch_<metric>`; its other handlers do not
            fire, and its `state.metrics` stay those of the last whole evaluation.

    Attributes:
        batch_metrics: With `each_iteration`, the metrics of the latest batch.

    Notes:
        - If a rank has no validation batch, or under sharding another number of them, all ranks
          raise, after the first iteration or in `preflight`. Data that has no `len` is not checked.
          A loader with `drop_last` keeps a `DistributedSampler`'s repeats.
        - What the evaluator's handlers set on a module, such as a dropout rate, is put back.
          Weights that they load stay, and so does what they set outside the model.
        - `Validate` keeps the backward passes of `create_evaluator(..., grad=True)` away from the
          training gradients.
        - Of several evaluators, the trainer's main one is the one that `Validate` runs. If it runs
          several, it is the one that other handlers were given, or else the only one without a
          name.

    Examples:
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
        each_iteration: bool = False,
        every_updates: int | None = None,
        name: str | None = None,
    ) -> None:
        self.evaluator = checked_engine("evaluator", evaluator)
        if not {"data", "args"} & set(inspect.signature(evaluator.run).parameters):
            raise TypeError(
                f"{type(evaluator).__name__}.run takes no data. Let its own library run it, as "
                "MONAI's ValidationHandler does, and log it with Monitor(evaluator=...)."
            )
        if isinstance(models, list | tuple):
            models = {str(index): model for index, model in enumerate(models)}
        self.data = checked_data("data", data)
        self.models = {} if models is None else named_models(models)
        self.every_epochs = positive_int("every_epochs", every_epochs)
        self.each_iteration = each_iteration
        self.every_updates = optional_count("every_updates", every_updates)
        if every_updates is not None and every_epochs != 1:
            raise ValueError("Validate goes by epochs or by updates. Pass one of the two.")
        self.name = None if name is None else checked_tag(name)
        if name == "train":
            raise ValueError(
                "name='train' would write into the training curves. Pass one such as 'train_eval'."
            )
        self._is_due = False
        self._validated_at: int | None = None
        self.batch_metrics: dict[str, Any] = {}
        self._cycle = _Cycle()
        self._event: Any = None

    def attach(self, engine: Engine, event: Any = None) -> None:
        """Start validating; on an Ignite `event`, filtered or not, in place of a cadence."""
        self._event = event
        super().attach(engine)

    def register(self, engine: Engine) -> None:
        if engine is self.evaluator:
            raise ValueError("Attach Validate to the trainer, not to the evaluator it runs.")
        if world_size() > 1:  # not an epoch later
            leave_repeats_out(self.evaluator)
            first = Events.ITERATION_COMPLETED(once=1)
            self.listen(engine, first, self._require_even_ranks, Stage.MEASURE)
        if self._event is None and self.every_updates is not None:
            listen_to_updates(self, engine, self.every_updates, self._become_due)
        elif self._event is None:
            self._on(engine, Events.EPOCH_COMPLETED, self._ends_interval)
        else:
            self._on(engine, self._event)
        if self._event is None:
            self._on(engine, Events.ITERATION_COMPLETED, self._is_cut_short)
            self._on(engine, Events.EPOCH_COMPLETED, self._is_last_chance)
        if self.every_updates is not None:
            self._on(engine, Events.ITERATION_COMPLETED, lambda _: self._is_due)
        # After a restart, these also make up for an evaluation that had broken off.
        self._on(
            engine,
            Events.GET_BATCH_STARTED | Events.EPOCH_COMPLETED | Events.COMPLETED,
            lambda _: self._is_due,
        )
        if self.each_iteration:
            self.listen(engine, Events.ITERATION_COMPLETED, self._validate_batch, Stage.MEASURE)
            self.listen(engine, Events.COMPLETED, self.unregister)

    def unregister(self, engine: Engine) -> None:
        self._cycle.close()

    def check(self, engine: Engine) -> None:
        if self.every_updates is not None:
            require_networks(engine, "Validate(every_updates=)")
        for other in Run(engine).handlers(Validate):
            names = {other.name, self.name}
            if names != {None} and (len(names) == 1) != (other.evaluator is self.evaluator):
                raise ValueError(
                    f"An evaluator and its name belong together, but {self.name or other.name!r} "
                    "is given to two, or one has two names. Make an evaluator for each name."
                )
            is_shared = other.evaluator is self.evaluator and other.data is not self.data
            if is_shared and identity_of(other.data) != identity_of(self.data):
                raise ValueError(
                    "Two Validates run one evaluator on different data, so their metrics would "
                    "mix. Make an evaluator for each, and pass name= to the second Validate."
                )

    def reset(self, engine: Engine) -> None:
        self._cycle, self._is_due, self._validated_at = _Cycle(), False, None

    def state_dict(self) -> dict[str, Any]:
        """The place that `each_iteration` has come to, and whether an evaluation is owed."""
        cycle = self._cycle
        return {
            "passes": cycle.passes,
            "batches": cycle.batches,
            "phase": cycle.phase,
            "due": self._is_due,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cycle = _Cycle(state["passes"], state["batches"], state["phase"])
        self._is_due = state.get("due", False)

    def evaluation_data(self, trainer: Engine) -> Iterable[Any]:
        """What the evaluator runs on at present."""
        phase = current_phase(trainer)
        if phase is None or phase.valid_data is None:
            return self.data
        if any(other.data is not self.data for other in Run(trainer).handlers(Validate)):
            raise ValueError(
                f"{phase} has valid_data, but there are several Validates with different data. "
                "Leave it out, and set the right one's .data on PhaseEvents.PHASE_STARTED."
            )
        return phase.valid_data

    def _models(self) -> list[nn.Module]:
        known = [*self.models.values(), *models_of(self.evaluator).values()]
        return known or models_used_by(self.evaluator)

    def _require_even_ranks(self, trainer: Engine) -> None:
        require_even_evaluation(self, self.evaluator, self.evaluation_data(trainer))

    def _become_due(self, trainer: Engine) -> None:
        self._is_due = True

    def _on(
        self, trainer: Engine, events: Any, when: Callable[[Engine], bool] | None = None
    ) -> None:
        for event in events if isinstance(events, EventsList) else [events]:
            callback = wraps(self._validate)(partial(self._validate, event))
            self.listen(trainer, event, callback, Stage.MEASURE, when=when)

    def _ends_interval(self, trainer: Engine) -> bool:
        return Run(trainer).epoch % self.every_epochs == 0

    def _is_last_chance(self, trainer: Engine) -> bool:
        """Whether `max_iters` or `MaxUpdates` ends the run here, with weights not yet evaluated."""
        return Run(trainer).plan.is_last_iteration and self._validated_at != trainer.state.iteration

    def _is_cut_short(self, trainer: Engine) -> bool:
        return self._is_last_chance(trainer) and not Run(trainer).ends_epoch

    def _validate(self, event: Any, trainer: Engine) -> None:
        if attachments(trainer).is_repeating:
            return
        self._is_due, self._validated_at = True, trainer.state.iteration  # until it has completed
        try:
            with interruptible(self, trainer, event):
                self._evaluate(trainer)
        except Preempted:
            return
        self._is_due = False

    def _evaluate(self, trainer: Engine) -> None:
        evaluator, data = self.evaluator, self.evaluation_data(trainer)
        ranks = require_even_evaluation(self, evaluator, data)
        if data is trainer.state.dataloader:
            data = unshared_loader(data)
        # Start afresh, even if the last evaluation failed, was cut short or had other data.
        forget_run(evaluator)
        evaluator.state.max_epochs = evaluator.state.max_iters = evaluator.state.epoch_length = None
        with preserve_state(trainer, *self._models(), data, evaluation=True):
            if ranks.size == world_size() > 1:
                for network in networks(trainer):
                    network.replicas.take_first_ranks_buffers()
            set_epoch(data, max(Run(trainer).epoch - 1, 0), spare=trainer.state.dataloader)
            with heeding_signals(evaluator), ExitStack() as stack:
                stack.callback(setattr, attachments(evaluator), "is_validating", False)
                attachments(evaluator).is_validating = True
                evaluator.run(data)

    def _validate_batch(self, trainer: Engine) -> None:
        data, self.batch_metrics = self.evaluation_data(trainer), {}
        with preserve_state(trainer, *self._models(), data, evaluation=True):
            batch = self._cycle.next(data, trainer)
            try:
                self.batch_metrics = dry_evaluation(self.evaluator, [batch])
            except Exception as error:  # some metrics have no value on some batches
                subject = f"Validate has no batch metrics at step {trainer.state.iteration}"
                self.warn_of_error(subject, error)
        named = {f"batch_{name}": value for name, value in self.batch_metrics.items()}
        Run(trainer).report(self.evaluator, named)


class _Cycle:
    """Goes through data again and again. Its batches follow from its counts alone."""

    def __init__(self, passes: int = 0, batches: int = 0, phase: int = 0) -> None:
        self.passes, self.batches, self.phase = passes, batches, phase
        self._data: Iterable[Any] | None = None
        self._iterator: Iterator[Any] | None = None

    def close(self) -> None:
        """Let the loader's workers go."""
        self._iterator = None

    def next(self, data: Iterable[Any], trainer: Engine) -> Any:
        """The next batch. It seeds the RNGs, so call it inside `preserve_state`."""
        phase = getattr(trainer.state, "phase_number", 0)
        other_data = self._data is not None and self._data is not data
        if self.batches and (phase != self.phase or other_data):
            self._start_over()
        self._data, self.phase = data, phase
        while True:
            wanted = self.batches + 1
            if self._iterator is None:
                seed_everything(self.passes)
                set_epoch(data, self.passes, spare=trainer.state.dataloader)
                self._iterator, self.batches = iter(unshared_loader(data)), 0
            try:
                while self.batches < wanted:  # more than one after a resume
                    seed_everything(hash((self.passes, self.batches)) % 2**32)
                    batch = next(self._iterator)
                    self.batches += 1
                return batch
            except StopIteration:
                if not self.batches:
                    raise ValueError("Validate's data is empty. Give it a batch.") from None
                self._start_over()

    def _start_over(self) -> None:
        self.passes, self.batches, self._iterator = self.passes + 1, 0, None
