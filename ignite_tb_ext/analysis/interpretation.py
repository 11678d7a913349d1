"""The samples that a model does worst on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn

from ignite_tb_ext import views
from ignite_tb_ext._checks import (
    checked_loss,
    checked_tag,
    import_extra,
    optional_engine,
    optional_function,
    positive_int,
)
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._torch.devices import at_least_fp32
from ignite_tb_ext._torch.loss_functions import (
    LossFn,
    class_loss_options,
    ignored_class,
    is_torchs,
    losses_by_sample,
)
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import logits_in, without_cache
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.analysis.tally import Tally
from ignite_tb_ext.core import Handler, Run, RunEvents, Stage
from ignite_tb_ext.engine.dataset_indices import DatasetIndices
from ignite_tb_ext.engine.evaluator import prediction_and_target
from ignite_tb_ext.engine.network import current_inputs
from ignite_tb_ext.engine.ranks import data_ranks, with_all_ranks
from ignite_tb_ext.functional.images import is_image_batch
from ignite_tb_ext.sinks.sink import SinkGroup, Sinks
from ignite_tb_ext.views.html import html_table
from ignite_tb_ext.views.images import checked_image_view, range_after

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Activation = Callable[[Any], Any]
Judgement = tuple[Tensor, Tensor | None]

MISTAKE_COLUMNS = ("actual", "predicted", "count")
_SHOWN = 9  # samples in a plot, by default; and rows in a notebook's tables


class Interpretation(Handler):
    """Finds the samples with the largest losses in an evaluator's latest run, for any task.

    It keeps two numbers for each sample, and the images of the most extreme ones. With several
    ranks, every rank has the results of all. With a `sink` it logs `valid/top_losses` after each
    evaluation. While `Validate` runs the evaluator, an exception is only a warning. A notebook
    shows it as tables of the worst results.

    Args:
        loss_fn: `(prediction, target) -> loss`, such as the one trained with. It is used with
            `reduction="none"`, or if it knows no such thing and reduces, on one sample at a time.
            A sample's loss is the mean of its values.
        activation: Turns the model's output into the prediction that captions show.
        view: How to undo the normalisation of the input images.
        keep: How many images to keep of the largest losses, and of the smallest.
        sink: A sink, or a list of them, for the plots of each evaluation.
        trainer: The engine whose iteration is the step, as for `MetricsLogger`.
        tag: The prefix of the plots' tags, in place of `valid`.
        output_transform: `state.output -> (prediction, target)`.

    Notes:
        - If a loader cannot be followed, as when its collation drops samples, there is a warning,
          and the indices count samples in the order seen.
        - `keep=64` images are kept at either end of the losses, which bounds `k` in
          `plot_top_losses`.
        - After a warning under `Validate`, asking for the results raises the error.
        - With several ranks, every rank must evaluate. The samples that a `DistributedSampler`
          repeats are counted once.
        - An interpretation keeps 16 bytes for each sample, the matrix and the kept images, and
          never the scores. It reads each batch's losses, which on a GPU waits for the device.
        - Each plot is a matplotlib `Figure` that pyplot does not know about. A notebook shows it as
          a cell's last value.

    Examples:
        >>> interpretation = Interpretation(loss_fn)
        >>> interpretation.attach(evaluator)
        >>> _ = evaluator.run(loader)
        >>> losses, indices = interpretation.top_losses(3)
        >>> x, y = loader.dataset[indices[0]]
        >>> torch.allclose(loss_fn(model(x), y), losses[0])
        True
    """

    def __init__(
        self,
        loss_fn: LossFn,
        *,
        activation: Activation | None = None,
        view: views.Image | None = None,
        keep: int = 64,
        sink: Sinks | None = None,
        trainer: Engine | None = None,
        tag: str = "valid",
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if sink is not None:
            import_extra("matplotlib", f"{type(self).__name__} with a sink")
        self.loss_fn = checked_loss(loss_fn)
        self.activation = optional_function("activation", activation, "torch.sigmoid")
        if isinstance(loss_fn, nn.BCELoss) or loss_fn is nn.functional.binary_cross_entropy:
            self.activation = activation or nn.Identity()
        self.view = checked_image_view(view)
        self.keep = positive_int("keep", keep)
        self.sink = None if sink is None else SinkGroup(sink)
        self.trainer = optional_engine("trainer", trainer)
        self.tag = checked_tag(tag)
        self.output_transform = optional_function(
            "output_transform", output_transform, "lambda out: (out[1], out[2])"
        )
        self._open: Tally | None = None
        self._finished: Tally | None = None
        self._step, self._prefix = 0, self.tag

    def top_losses(self, k: int | None = None, largest: bool = True) -> tuple[Tensor, Tensor]:
        """The `k` largest or smallest losses (by default all), and their samples' indices.

        With a `DataLoader`, whatever its sampler, these index its dataset. With other data they
        count samples in the order seen. NaN is the largest loss.
        """
        return self._results().top(None if k is None else positive_int("k", k), largest)

    def plot_top_losses(self, k: int = _SHOWN, largest: bool = True) -> Figure:
        """The input images of `top_losses(k, largest)`, with captions. Needs matplotlib."""
        import_extra("matplotlib", "plot_top_losses")
        tally = self._results()
        if min(positive_int("k", k), len(tally.losses)) > self.keep:
            raise ValueError(
                f"Only {self.keep} images were kept. Make the {type(self).__name__} with keep={k}, "
                "and evaluate again."
            )
        examples = tally.examples[largest][:k]
        if not examples:
            raise ValueError(
                "plot_top_losses draws inputs of shape (N, H, W) or (N, C, H, W), and there were "
                "none. For other data, look the samples up by the indices from top_losses()."
            )
        from ignite_tb_ext.analysis import plots

        images = [(self.view or views.Image()).denormalize(example.image) for example in examples]
        captions = [[*example.caption, tally.describe(example.position)] for example in examples]
        value_range = range_after(self.view, torch.cat([image.flatten() for image in images]))
        title = "Largest losses" if largest else "Smallest losses"
        return plots.samples(images, captions, title, value_range)

    def log(self, sink: Sinks, step: int | None = None) -> None:
        """Log the plots as images; by default at the step at which the evaluation ran."""
        import_extra("matplotlib", f"{type(self).__name__}.log")
        group = SinkGroup(sink)
        figures = self._figures(self._results())
        if rank() == 0:
            from ignite_tb_ext.analysis import plots

            for name, draw in figures.items():
                pixels = plots.pixels_of(draw())
                group.image(f"{self._prefix}/{name}", pixels, self._step if step is None else step)

    def register(self, engine: Engine) -> None:
        self._indices = DatasetIndices(self, engine)
        self.listen(engine, Events.EPOCH_STARTED, self._start, Stage.FLUSH)
        self.listen(engine, Events.ITERATION_COMPLETED, self._collect, Stage.MEASURE)
        ends = Events.EPOCH_COMPLETED | Events.TERMINATE
        self.listen(engine, ends, self._finish, Stage.MEASURE, when=lambda _: self._open)
        self.listen(engine, RunEvents.RETURNING, self._flush, Stage.FLUSH)

    def check(self, engine: Engine) -> None:
        if self.sink is not None and not Run(engine, self.trainer).is_mid_training:
            self.sink.require_open()

    def _repr_html_(self) -> str | None:
        if self._finished is None or self._finished.error is not None:
            return None
        losses, indices = (tensor.tolist() for tensor in self.top_losses(_SHOWN))
        caption = f"The largest losses of {len(self._finished.losses):,} samples:"
        tables = html_table(("index", "loss"), zip(indices, losses, strict=True), caption=caption)
        if pairs := self._mistakes()[:_SHOWN]:
            tables += html_table(MISTAKE_COLUMNS, pairs, caption="The commonest mistakes:")
        return tables

    def _mistakes(self) -> list[tuple[Any, Any, int]]:
        return []

    def _judge(self, tally: Tally, prediction: Any, target: Any, count: int) -> Judgement:
        """Each sample's loss, and which samples count, if not all. Subclasses count here too."""
        losses = losses_by_sample(self.loss_fn, prediction, target, count)
        if isinstance(target, Tensor) and target.ndim and class_loss_options(self.loss_fn):
            return mean_where(losses, target != ignored_class(self.loss_fn))
        return losses.mean(1), None

    def _caption(self, prediction: Any, target: Any) -> list[str]:
        """Lines about a batch of one sample."""
        shown = prediction if self.activation is None else self.activation(prediction)
        return [
            f"{name}: " + ", ".join(f"{number:.3g}" for number in value.flatten().tolist())
            for name, value in (("actual", target), ("predicted", shown))
            if isinstance(value, Tensor) and value.numel() <= 3
        ]

    def _figures(self, tally: Tally) -> dict[str, Callable[[], Figure]]:
        shown = min(_SHOWN, self.keep)
        return {"top_losses": lambda: self.plot_top_losses(shown)} if tally.examples[True] else {}

    def _results(self) -> Tally:
        name = type(self).__name__
        if self._finished is None:
            raise RuntimeError(
                f"This {name} has seen no evaluation. Attach it to an evaluator, and run that."
            )
        if self._finished.error is not None:
            raise RuntimeError(f"This {name} failed in its last run: {self._finished.error}")
        outside, inside = self._finished.table("scores", 2).tolist()
        if inside and not outside:
            raise ValueError(
                "The model's scores all lie between 0 and 1, as a sigmoid's do, and would be taken "
                "for logits. Pass loss_fn=torch.nn.BCELoss(), or else activation=torch.sigmoid."
            )
        return self._finished

    def _note_scores(self, tally: Tally, scores: Tensor) -> None:
        """Note the range of scores that will get a sigmoid, since they may have had one."""
        if self.activation is None and not isinstance(self.loss_fn, nn.BCEWithLogitsLoss):
            least, most = torch.stack(scores.aminmax()).tolist()
            if least or most:  # a head may start at zero
                tally.table("scores", 2)[int(least >= 0 and most <= 1)] += 1

    def _as_logits(self, scores: Tensor) -> Tensor:
        """For the default loss of binary scores."""
        if self.activation in (None, torch.sigmoid) or isinstance(self.activation, nn.Sigmoid):
            return scores
        return torch.logit(self.activation(scores).float(), 1e-7)

    def _flush(self, engine: Engine) -> None:
        if self.sink is not None and not Run(engine, self.trainer).is_mid_training:
            self.sink.flush()

    def _start(self, engine: Engine) -> None:
        self._open, self._finished = Tally(self.keep), None

    def _collect(self, engine: Engine) -> None:
        if self._open is None or self._open.error is not None:
            return
        try:
            with torch.no_grad():
                self._add_batch(engine, self._open)
        except Exception as error:
            if not Run(engine, self.trainer).is_mid_training:
                raise
            self._open.error = str(error)
            self.warn_of_error(f"{type(self).__name__} could not follow the evaluation", error)

    def _add_batch(self, engine: Engine, tally: Tally) -> None:
        output = engine.state.output
        output = output if self.output_transform is None else self.output_transform(output)
        prediction, target = prediction_and_target(output)
        # A loss function of the user's may want all of an output that has logits.
        wants_all = type(self) is Interpretation and not is_torchs(self.loss_fn)
        prediction = without_cache(prediction) if wants_all else logits_in(prediction)
        pair = map_tensors((prediction, target), at_least_fp32)  # half precision would make ties
        pair = self._aligned(pair[0], pair[1], getattr(engine.state, "model_output", None))
        count = batch_size(pair[::-1])
        if count is None:
            raise TypeError("The prediction and the target hold no tensor with a batch dimension.")
        images = _images_in(current_inputs(engine, engine.state.batch), count)
        indices = self._indices.take(engine, count)
        if indices is not None and len(indices) < count:
            count = len(indices)
            pair = map_tensors(pair, lambda tensor: tensor[:count])
        if not count:
            return

        def caption(row: int) -> list[str]:
            return self._caption(*map_tensors(pair, lambda tensor: tensor[row : row + 1]))

        losses, counted = self._judge(tally, pair[0], pair[1], count)
        rows = np.arange(count) if counted is None else np.flatnonzero(counted.cpu().numpy())
        tally.add(losses, rows.astype(np.int64), indices, images, caption)

    def _aligned(self, prediction: Any, target: Any, model_output: Any) -> tuple[Any, Any]:
        """The prediction and the target that belong together."""
        return prediction, target

    def _finish(self, engine: Engine) -> None:
        assert self._open is not None
        run = Run(engine, self.trainer)
        self._step = run.evaluation_step
        self._prefix = (self.tag == "valid" and (run.data_name or run.name)) or self.tag
        with with_all_ranks(self, engine, self._step):
            ranks = data_ranks(engine).present()
        tally, *others = ranks.gathered(self._open)
        for other in [other for other in others if not tally.is_of_same_samples(other)]:
            tally.merge(other)
        self._finished, self._open = tally, None
        if self.sink is None or tally.error is not None:
            return
        try:
            self.log(self.sink.members)
        except Exception as error:
            for sink in self.sink.members:
                sink.dropped += 1
            self.warn_of_error(f"{type(self).__name__} could not log at step {self._step}", error)


def _images_in(inputs: Any, count: int) -> Tensor | None:
    return next((x for x in tensors_in(inputs) if is_image_batch(x) and len(x) == count), None)


def mean_where(losses: Tensor, counted: Tensor) -> Judgement:
    """Each sample's mean over the positions that count, and whether it has any."""
    counted = counted.reshape(len(losses), -1)
    if losses.shape != counted.shape:
        return losses.mean(1), counted.any(1)
    return losses.where(counted, 0).sum(1) / counted.sum(1), counted.any(1)
