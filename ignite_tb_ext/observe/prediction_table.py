"""A table of the same few samples, with what the model made of them."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ignite.engine import Engine, Events
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ignite_tb_ext import _compat, views
from ignite_tb_ext._checks import checked_tag, positive_int, require_callable
from ignite_tb_ext._distributed import rank
from ignite_tb_ext.engine.attachments import attachments
from ignite_tb_ext.engine.batches import split_batch, tensors_in
from ignite_tb_ext.engine.evaluator import evaluation_step_number, prediction_and_target
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.sample_order import SampleIndices
from ignite_tb_ext.observe.end_of_training import EndOfTraining
from ignite_tb_ext.observe.observer import Observer
from ignite_tb_ext.observe.samples import (
    Choice,
    Unbatcher,
    copied,
    count_samples,
    is_loadable,
    on_cpu,
)
from ignite_tb_ext.sinks.records import Record, TableRecord
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.views.table import prediction_table

Samples = dict[int, tuple[Any, Any, Any]]  # input, target and prediction, by index


class PredictionTable(Observer):
    """On an evaluator: logs `valid/predictions`, a table of the same `n` samples each time.

    Its columns are `input`, `target`, `prediction`, any more that the views give, and the
    sample's `index`. The rows are copied from batches that pass anyway, and are read only when
    the table is made. By default there is one table, of the last evaluation, when the trainer
    completes. An evaluation outside a trainer's run is logged at once.

    Args:
        sink: A sink, or a list of them.
        input: The view for inputs, such as `views.Image(mean, std)`.
        target: The view for targets and predictions, such as `views.Label(classes)`.
        trainer: By default the one whose `Validate` runs the evaluator.
        n: How many samples to show.
        seed: Decides which.
        each_evaluation: Log a table after every evaluation.
        indices: The samples to show, in place of `n` seeded ones.
        tag: The prefix, in place of `valid`.
        batch_transform: `state.batch -> inputs`. By default what `create_evaluator` gave the
            model; on other engines, the batch without its last item.
        output_transform: `state.output -> (y_pred, y)`, as for Ignite's metrics.

    Examples:
        >>> PredictionTable(sink, views.Tabular(), views.Label(list("abc")), n=5).attach(evaluator)
        >>> Validate(evaluator, loader).attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> [(step, table)] = sink.tables["valid/predictions"]
        >>> step, len(table.rows), table.columns[4:]
        (8, 5, ['target', 'prediction', 'confidence', 'index'])
    """

    def __init__(
        self,
        sink: Sinks,
        input: views.View,
        target: views.View,
        trainer: Engine | None = None,
        *,
        n: int = 36,
        seed: int = 12345,
        each_evaluation: bool = False,
        indices: Iterable[int] | None = None,
        tag: str = "valid",
        batch_transform: Callable[[Any], Any] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(sink)
        if trainer is not None and not isinstance(trainer, Engine):
            raise TypeError(f"trainer must be an Engine, got {trainer!r}. A count goes in n=.")
        if batch_transform is not None:
            require_callable("batch_transform", batch_transform, "lambda batch: batch['image']")
        if output_transform is not None:
            require_callable("output_transform", output_transform, "lambda output: output[:2]")
        self.input = _checked_view("input", input, "views.Image(mean, std)")
        self.target = _checked_view("target", target, "views.Label(classes)")
        self.trainer = trainer
        self.n = positive_int("n", n)
        self.seed = operator.index(seed)
        self.each_evaluation = each_evaluation
        self.indices = None if indices is None else _checked_indices(indices)
        self.tag = checked_tag(tag)
        self._table_tag = f"{tag}/predictions"
        self.batch_transform = batch_transform
        self.output_transform = output_transform
        self._choice = Choice(self.n, self.seed, self.indices)
        self._unbatcher = Unbatcher()
        self._end = EndOfTraining(self, self._contained(self._log_waiting), self._forget)
        self._samples: Samples = {}
        self._collecting = self._tried = False
        self._indices: SampleIndices
        self._seen = 0
        self._waiting: tuple[int, Samples] | None = None  # with its step

    def register(self, engine: Engine) -> None:
        self._indices = SampleIndices(self, engine)
        self.listen(engine, Events.EPOCH_STARTED, self._contained(self._start), Stage.FLUSH)
        collect, wanted = self._contained(self._collect), lambda _: self._collecting
        self.listen(engine, Events.ITERATION_COMPLETED, collect, Stage.MEASURE, when=wanted)
        self._end._move_to(self.trainer)

    def unregister(self, engine: Engine) -> None:
        self._end._move_to(None)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if networks(engine) or engine is self.trainer:
            raise RuntimeError("Attach PredictionTable to the evaluator, not to the trainer.")

    def iteration(self, engine: Engine) -> int:
        if engine is self._end._engine:
            return engine.state.iteration
        return evaluation_step_number(engine, self.trainer)

    def observe(self, engine: Engine) -> None:
        self._log(self.iteration(engine), self._gathered())

    def state_dict(self) -> dict[str, Any]:
        """The rows that wait for the end of training, unless they hold objects of other types."""
        return {"waiting": self._waiting if is_loadable(self._waiting) else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = state["waiting"]

    def _prepare(self, engine: Engine) -> None:
        self._end._move_to(self.trainer or attachments(engine).trainer)

    def _schedule(self, engine: Engine, event: Any) -> None:
        if event is None:
            self.listen(engine, Events.COMPLETED, self._contained(self._evaluated), Stage.REPORT)
        else:
            super()._schedule(engine, event)

    def _forget(self) -> None:
        self._waiting = None

    def _start(self, engine: Engine) -> None:
        self._samples, self._waiting, self._seen = {}, None, 0
        order = self._indices.order
        # Without indices, other ranks' samples cannot be told from copies of rank 0's.
        self._collecting = order is not None or rank() == 0
        if rank() == 0 and _draws_other_samples(engine.state.dataloader, foreseen=bool(order)):
            self._faults.warn(
                "shuffled",
                f"The evaluator's loader draws at random, so {self._table_tag} shows other samples "
                "each time. Pass shuffle=False, and no sampler.",
            )

    def _collect(self, engine: Engine) -> None:
        # After a fault this evaluation has no table, rather than part of one.
        samples, self._samples, self._collecting = self._samples, {}, False
        prediction, target = self._outputs(engine.state.output)
        size = count_samples(prediction, target)
        known = self._indices.take(engine, size)
        indices = list(range(self._seen, self._seen + size) if known is None else known.tolist())
        self._seen += size
        chosen = self._choice.among([*samples, *indices])
        samples = {index: samples[index] for index in chosen if index in samples}
        if new := set(chosen) - set(samples):
            batch = {"input": self._inputs(engine), "target": target, "prediction": prediction}
            for at, index in enumerate(indices):
                if index in new:
                    x, y, made = (self._unbatcher.take(batch[k], at, size, (k,)) for k in batch)
                    samples[index] = copied((x, y, self.target._compact(made)))
        self._samples, self._collecting = samples, True

    def _inputs(self, engine: Engine) -> Any:
        batch = engine.state.batch
        if self.batch_transform is not None:
            return self.batch_transform(batch)
        if attachments(engine).model is not None and "inputs" in vars(engine.state):
            return vars(engine.state)["inputs"]
        has_target = isinstance(batch, tuple | list) and len(batch) > 1
        return split_batch(batch)[0] if has_target else batch

    def _outputs(self, output: Any) -> tuple[Any, Any]:
        output = output if self.output_transform is None else self.output_transform(output)
        return prediction_and_target(output)

    def _gathered(self) -> Samples:
        samples = self._choice.from_all_ranks(self._samples)
        missing = [index for index in self.indices or () if index not in samples]
        if missing and self._collecting and rank() == 0:
            self._faults.warn(
                "missing",
                f"{self._table_tag} leaves out the indices {missing}: the evaluator saw no such "
                "samples. Pass indices into the evaluator's data.",
            )
        return samples

    def _evaluated(self, engine: Engine) -> None:
        step, samples, trainer = self.iteration(engine), self._gathered(), self._end._engine
        self._samples = {}
        if self.each_evaluation or trainer is None or not _compat.is_running(trainer):
            self._log(step, samples)
            return
        self._waiting = step, samples
        if samples and not self._tried:
            self._tried = True
            self.sink._submit(self._table_tag, lambda: self._try_views(samples))

    def _log_waiting(self, trainer: Engine) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            self._log(*waiting)

    def _log(self, step: int, samples: Samples) -> None:
        if samples:
            size = sum(tensor.nbytes for tensor in tensors_in(samples))
            self.sink._submit(
                self._table_tag,
                lambda: [TableRecord(self._table_tag, step, self._table(samples))],
                size=size,
            )

    def _try_views(self, samples: Samples) -> list[Record]:
        """A view that does not fit should be heard of now, not when training is over."""
        try:
            self._table(samples)
        except Exception as error:  # under the worker's key, so that it is not said again
            self.sink.members[0]._faults.report(
                f"Could not log {self._table_tag}", error, key=self._table_tag
            )
        return []

    def _table(self, samples: Samples) -> views.Table:
        return prediction_table(self.input, self.target, on_cpu(samples))


def _draws_other_samples(loader: Any, *, foreseen: bool) -> bool:
    """A mere shuffle does no harm where its order is known."""
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        sampler = getattr(owner, "sampler", None)
        if isinstance(sampler, RandomSampler):
            return not foreseen or sampler.replacement or len(sampler) < len(sampler.data_source)
        if isinstance(sampler, SubsetRandomSampler | WeightedRandomSampler):
            return not foreseen or isinstance(sampler, WeightedRandomSampler)
    return False


def _checked_view(name: str, view: Any, example: str) -> views.View:
    if not isinstance(view, views.View) or type(view).show is views.View.show:
        raise TypeError(
            f"{name} must be a view, got {view!r}. Pass one such as {example}, or an instance of "
            "a subclass of views.View that implements show."
        )
    return view


def _checked_indices(given: Iterable[int]) -> list[int]:
    try:
        indices = list(dict.fromkeys(map(operator.index, given)))
    except TypeError:
        raise TypeError(f"indices must be a list of whole numbers, got {given!r}.") from None
    if not indices or min(indices) < 0:
        raise ValueError(f"indices must be one or more numbers from 0 up, got {indices}.")
    return indices
