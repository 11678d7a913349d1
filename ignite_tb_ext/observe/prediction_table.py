"""A table of the same few samples, with what the model made of them."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ignite.engine import Engine, Events
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ignite_tb_ext import views
from ignite_tb_ext._checks import checked_tag, optional_function, positive_int
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._torch.loaders import sampler_of
from ignite_tb_ext._torch.outputs import without_cache
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.core import Run, RunEvents, Stage
from ignite_tb_ext.engine.dataset_indices import DatasetIndices, can_follow
from ignite_tb_ext.engine.evaluator import prediction_and_target
from ignite_tb_ext.engine.network import current_inputs, networks
from ignite_tb_ext.engine.ranks import data_ranks
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.observe.support.table_rows import (
    Choice,
    Unbatcher,
    copied,
)
from ignite_tb_ext.sinks.records import Record, TableRecord
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.views.table import prediction_table

Samples = dict[int, tuple[Any, Any, Any]]  # input, target and prediction, by index


class PredictionTable(Observer):
    """Logs an evaluator's `valid/predictions`, a table of the same `n` samples each time.

    Its columns are `input`, `target`, `prediction`, any more that the views give, and the
    sample's `index`. The rows are copied from batches that pass anyway, and are read only when
    the table is made. By default there is one table, of the last evaluation, when the trainer
    completes or breaks off. An evaluation outside a trainer's run is logged at once.

    Args:
        sink: A sink, or a list of them.
        input: The view for inputs, such as `views.Image(mean, std)`.
        target: The view for targets and predictions, such as `views.Label(classes)`.
        trainer: By default the one whose handlers, such as `Validate`, were given the evaluator.
        n: How many samples to show.
        seed: Decides which.
        each_evaluation: Log a table after every evaluation.
        indices: The samples to show, in place of `n` seeded ones.
        tag: The prefix, in place of `valid`.
        batch_transform: `state.batch -> inputs`. By default what `create_evaluator` gave the
            model; on other engines, the batch without its last item.
        output_transform: `state.output -> (y_pred, y)`, as for Ignite's metrics.

    Notes:
        - The table is logged at the iteration of its evaluation, also after `terminate()`. If none
          of the trainer's handlers knows the evaluator, pass `trainer`.
        - The choice of samples does not depend on the batch size, needs no length, and leaves the
          RNG state alone. The training thread reads no tensor's value, except to send rows between
          ranks.
        - With a `DataLoader`, a sample's `index` is its place in the dataset, whatever the sampler,
          and several ranks give the same table as one process. With other data it is the order of
          arrival, and only rank 0's samples are shown.
        - You get a warning if the loader cannot be followed, as when its collation drops samples,
          or if its sampler draws with replacement, which gives other samples each time.
        - A view that does not fit the data gives one warning after the first evaluation, and
          training continues without the table.
        - Of several inputs or outputs, a view shows the first. In a dict, `Image` first looks for
          `pixel_values` or `image`, and `Text` for `input_ids` or `text`. A prediction's scores are
          its `logits`.
        - Markdown and HTML in a sample or a class name are shown as typed. A contact sheet has a
          legend for masks, cuts captions after four lines, and draws only the characters that its
          font has (DejaVu Sans or Arial, where installed).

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
        self.input = _checked_view("input", input, "views.Image(mean, std)")
        self.target = _checked_view("target", target, "views.Label(classes)")
        self.trainer = trainer
        self.n = positive_int("n", n)
        self.seed = operator.index(seed)
        self.each_evaluation = each_evaluation
        self.indices = None if indices is None else _checked_indices(indices)
        self.tag = self.order_key = checked_tag(tag)
        self._table_tag = f"{tag}/predictions"
        self.batch_transform = optional_function(
            "batch_transform", batch_transform, "lambda batch: batch['image']"
        )
        self.output_transform = optional_function(
            "output_transform", output_transform, "lambda output: output[:2]"
        )
        self._choice = Choice(self.n, self.seed, self.indices)
        self._unbatcher = Unbatcher()
        self._samples: Samples = {}
        self._collecting = self._tried = False
        self._indices: DatasetIndices
        self._seen = 0
        self._waiting: tuple[int, Samples] | None = None  # with its step

    def register(self, engine: Engine) -> None:
        self._indices = DatasetIndices(self, engine)
        self.listen(engine, Events.EPOCH_STARTED, self._start, Stage.REPORT)
        ends = Events.ITERATION_COMPLETED
        self.listen(engine, ends, self._collect, Stage.MEASURE, when=lambda _: self._collecting)
        self.listen(engine, RunEvents.TRAINING_COMPLETED, self._log_waiting, Stage.REPORT)
        self.listen(engine, RunEvents.RETURNING, self._log_early, Stage.REPORT)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if networks(engine) or engine is self.trainer:
            raise RuntimeError("Attach PredictionTable to the evaluator, not to the trainer.")
        if self.iteration(engine) == 0:  # a new run of the trainer
            self._waiting = None
        run = Run(engine, self.trainer)
        name = self.tag == "valid" and ((not run.is_mid_training and run.data_name) or run.name)
        self._table_tag = f"{name or self.tag}/predictions"

    def iteration(self, engine: Engine) -> int:
        return Run(engine, self.trainer).evaluation_step

    def observe(self, engine: Engine) -> None:
        self._log(self.iteration(engine), self._gathered(engine))

    def state_dict(self) -> dict[str, Any]:
        """The step of the table that waits for the end of training. Samples are not saved."""
        return {"waiting": self._waiting and (self._waiting[0], {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = state["waiting"]

    def schedule_observe(self, engine: Engine, event: Any) -> None:
        if event is None:
            self.listen(engine, Events.COMPLETED, self._evaluated, Stage.REPORT)
        else:
            super().schedule_observe(engine, event)

    def _start(self, engine: Engine) -> None:
        self._samples, self._seen, self._collecting = {}, 0, False
        if Run(engine, self.trainer).is_mid_training and not Run(engine).is_validation:
            return
        self._waiting = None
        is_followed = can_follow(engine.state.dataloader)
        # Without indices, other ranks' samples cannot be told from copies of rank 0's.
        self._collecting = is_followed or rank() == 0
        if rank() == 0 and _draws_other_samples(engine.state.dataloader, is_followed):
            self.warn_once(
                "shuffled",
                f"The evaluator's loader draws at random, so {self._table_tag} shows other samples "
                "each time. Pass shuffle=False, and no sampler.",
            )

    def _collect(self, engine: Engine) -> None:
        # After an exception this evaluation has no table, rather than part of one.
        samples, self._samples, self._collecting = self._samples, {}, False
        output = engine.state.output
        output = output if self.output_transform is None else self.output_transform(output)
        prediction, target = prediction_and_target(output)
        prediction = without_cache(prediction)
        # A bare tensor says more than a tuple, which may begin with an RNN's state.
        size = batch_size(sorted((prediction, target), key=lambda part: not hasattr(part, "shape")))
        if size is None:
            raise ValueError(
                "The prediction and the target have no dimension for samples. Pass "
                "output_transform=lambda output: (y_pred, y)"
            )
        known = self._indices.take(engine, size)
        indices = list(range(self._seen, self._seen + size) if known is None else known.tolist())
        self._seen += size
        chosen = self._choice.among([*samples, *indices])
        samples = {index: samples[index] for index in chosen if index in samples}
        if new := set(chosen) - set(samples):
            inputs_of = self.batch_transform or partial(current_inputs, engine)
            inputs = inputs_of(engine.state.batch)
            batch = {"input": inputs, "target": target, "prediction": prediction}
            for at, index in enumerate(indices):
                if index in new:
                    x, y, made = (self._unbatcher.take(batch[k], at, size, (k,)) for k in batch)
                    samples[index] = copied((x, y, self.target.compact_prediction(made)))
        self._samples, self._collecting = samples, True

    def _gathered(self, engine: Engine) -> Samples:
        samples = self._choice.from_all_ranks(self._samples, data_ranks(engine).present())
        missing = [index for index in self.indices or () if index not in samples]
        if missing and self._collecting and rank() == 0:
            self.warn_once(
                "missing",
                f"{self._table_tag} leaves out the indices {missing}: the evaluator saw no such "
                "samples. Pass indices into the evaluator's data.",
            )
        return samples

    def _evaluated(self, engine: Engine) -> None:
        if Run(engine, self.trainer).is_mid_training and not Run(engine).is_validation:
            return
        step, samples = self.iteration(engine), self._gathered(engine)
        self._samples = {}
        if self.each_evaluation or not Run(engine, self.trainer).is_mid_training:
            self._log(step, samples)
            return
        self._waiting = (step, samples) if samples else None
        if samples and not self._tried:
            self._tried = True
            self.sink.submit_copies(self._table_tag, [samples], self._try_views)

    def _log_waiting(self, engine: Engine) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return
        if not waiting[1]:
            self.warn_once(
                "restart",
                f"There has been no evaluation since the restart. {self._table_tag} of step "
                f"{waiting[0]} is missing, unless the earlier start could log it as it stopped.",
            )
        self._log(*waiting)

    def _log_early(self, engine: Engine) -> None:
        """Training has broken off, and a checkpoint does not keep the rows."""
        if self._waiting and self._waiting[1] and not Run(engine, self.trainer).is_mid_training:
            self._log_waiting(engine)

    def _log(self, step: int, samples: Samples) -> None:
        if samples:
            tag = self._table_tag
            self.sink.submit_copies(
                tag, [samples], lambda rows: [TableRecord(tag, step, self._table(rows))]
            )

    def _try_views(self, samples: Samples) -> list[Record]:
        """A view that does not fit should be reported now, not when training is over."""
        try:
            self._table(samples)
        except Exception as error:  # under the worker's key, so that it is reported once
            self.sink.warnings.report(
                f"Could not log {self._table_tag}", error, key=self._table_tag
            )
        return []

    def _table(self, samples: Samples) -> views.Table:
        return prediction_table(self.input, self.target, samples)


def _draws_other_samples(loader: Any, is_followed: bool) -> bool:
    """A mere shuffle does no harm where its order is known."""
    sampler = sampler_of(loader, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    if isinstance(sampler, RandomSampler):
        return not is_followed or sampler.replacement or len(sampler) < len(sampler.data_source)
    return sampler is not None and (not is_followed or isinstance(sampler, WeightedRandomSampler))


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
