"""Where a multi-label classifier goes wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from numpy.typing import NDArray
from torch import Tensor

from ignite_tb_ext import views
from ignite_tb_ext._checks import import_extra, ordered_names, positive_int
from ignite_tb_ext._torch.loss_functions import LossFn, losses_by_sample
from ignite_tb_ext.analysis.classification import commonest_pairs
from ignite_tb_ext.analysis.interpretation import Activation, Interpretation, Judgement
from ignite_tb_ext.analysis.tally import Tally
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.views.labels import checked_threshold

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Labels = NDArray[np.bool_]


class MultiLabelInterpretation(Interpretation):
    """Each class's confusion matrix and worst samples, where a sample may have several labels.

    Predictions and targets have the shape `(N, classes)`. A target above one half is a label. With
    a `sink` it logs `valid/confusion_matrix` and `valid/top_losses` after each evaluation.

    Args:
        classes: The names of the classes, in order; or a dict, such as a `class_to_idx`.
        threshold: A class is predicted if its probability is above this.
        loss_fn: As for `Interpretation`. By default the probabilities' binary cross-entropy.
        activation: Turns the model's output into probabilities. By default the sigmoid, unless
            `loss_fn` is `BCELoss`.
        view: As for `Interpretation`.
        keep: How many images to keep at either end of the losses, and how many losses of each
            class.
        sink: As for `Interpretation`.
        trainer: As for `Interpretation`.
        tag: As for `Interpretation`.
        output_transform: As for `Interpretation`.

    Examples:
        >>> interpretation = MultiLabelInterpretation(["indoors", "people", "night"])
        >>> evaluator = create_evaluator(model)
        >>> interpretation.attach(evaluator)
        >>> _ = evaluator.run([(torch.randn(8, 4), torch.randint(2, (8, 3)))])
        >>> interpretation.confusion_matrix().shape
        torch.Size([3, 2, 2])
        >>> losses, indices = interpretation.top_losses(5, label="night")
    """

    def __init__(
        self,
        classes: Iterable[Any],
        threshold: float = 0.3,
        *,
        loss_fn: LossFn | None = None,
        activation: Activation | None = None,
        view: views.Image | None = None,
        keep: int = 64,
        sink: Sinks | None = None,
        trainer: Engine | None = None,
        tag: str = "valid",
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(
            _binary_cross_entropy if loss_fn is None else loss_fn,
            activation=activation,
            view=view,
            keep=keep,
            sink=sink,
            trainer=trainer,
            tag=tag,
            output_transform=output_transform,
        )
        self.threshold: float = checked_threshold(threshold)
        self.classes: list[Any] = ordered_names("classes", classes)

    def top_losses(
        self, k: int | None = None, largest: bool = True, *, label: Any = None
    ) -> tuple[Tensor, Tensor]:
        """The extreme losses and their positions; with a `label`, up to `keep` of that class's."""
        if label is None:
            return super().top_losses(k, largest)
        tally = self._results()
        if label not in self.classes:
            raise ValueError(f"label must be one of the classes, such as {self.classes[0]!r}.")
        if largest not in tally.by_class:
            raise ValueError(
                "loss_fn gave no loss for each class. Pass one that does, such as "
                "torch.nn.BCEWithLogitsLoss()."
            )
        if k is not None and min(positive_int("k", k), len(tally.losses)) > self.keep:
            raise ValueError(
                f"Only {self.keep} losses of each class were kept. Make the "
                f"MultiLabelInterpretation with keep={k}, and evaluate again."
            )
        losses, positions = tally.by_class[largest].of(self.classes.index(label))
        return torch.from_numpy(losses[:k]).to(tally.dtype), tally.indices_at(positions[:k])

    def confusion_matrix(self) -> Tensor:
        """`(classes, 2, 2)`: `[[true negatives, false positives], [false negatives, true …]]`."""
        tally = self._results()
        present, predicted, hits = tally.table("labels", 3, len(self.classes))
        neither = len(tally.losses) - present - predicted + hits
        return torch.stack([neither, predicted - hits, present - hits, hits], 1).view(-1, 2, 2)

    def most_confused(self, min_count: int = 1) -> list[tuple[Any, Any, int]]:
        """`(actual, predicted, count)`: how often one label was missed and another wrongly given.

        Pairs that occur `min_count` times or more, commonest first.
        """
        pairs = self._results().table("pairs", len(self.classes), len(self.classes))
        return commonest_pairs(pairs, self.classes, min_count)

    def plot_confusion_matrix(
        self,
        normalize: bool = False,
        *,
        title: str = "Confusion matrices",
        cmap: Any = "Blues",
        decimals: int = 2,
        cell_text: bool | None = None,
    ) -> Figure:
        """Draw each class's matrix as a row. Needs matplotlib.

        Args:
            normalize: Write shares of the samples that have the label, and of those that lack it,
                in place of counts. Colours always show these shares.
            title: Above the plot.
            cmap: A matplotlib colour map, or its name.
            decimals: Of the shares.
            cell_text: Whether to write the numbers into the cells. By default, up to 200 classes.
        """
        import_extra("matplotlib", "plot_confusion_matrix")
        from ignite_tb_ext.analysis import plots

        counts, names = self.confusion_matrix().numpy(), list(map(str, self.classes))
        return plots.confusion_by_class(counts, names, normalize, title, cmap, decimals, cell_text)

    def _mistakes(self) -> list[tuple[Any, Any, int]]:
        return self.most_confused()

    def _judge(self, tally: Tally, prediction: Any, target: Any, count: int) -> Judgement:
        size = len(self.classes)
        shapes = [list(getattr(value, "shape", ())) for value in (prediction, target)]
        if shapes != [[count, size]] * 2:
            raise ValueError(
                f"There are {size} classes, so the prediction and the target must have the shape "
                f"(N, {size}), but they have {shapes[0]} and {shapes[1]}. For one label a sample, "
                "use ClassificationInterpretation."
            )
        self._note_scores(tally, prediction)
        actual, predicted = self._labels(prediction, target)
        hits = actual & predicted
        totals = [labels.sum(0, dtype=np.int32) for labels in (actual, predicted, hits)]
        tally.table("labels", 3, size).add_(torch.from_numpy(np.stack(totals)))
        _count_pairs(tally.table("pairs", size, size), actual ^ hits, predicted ^ hits)

        if self.loss_fn is _binary_cross_entropy:
            prediction = self._as_logits(prediction)
        losses = losses_by_sample(self.loss_fn, prediction, target.to(prediction.dtype), count)
        if losses.shape[1] == size:
            tally.add_by_class(losses)
        return losses.mean(1), None

    def _labels(self, prediction: Tensor, target: Tensor) -> tuple[Labels, Labels]:
        probabilities = (self.activation or torch.sigmoid)(prediction)
        return _above(target, 0.5), _above(probabilities, self.threshold)

    def _caption(self, prediction: Any, target: Any) -> list[str]:
        actual, predicted = (labels[0] for labels in self._labels(prediction, target))
        kinds = {
            "found": actual & predicted,
            "missed": actual & ~predicted,
            "wrong": ~actual & predicted,
        }
        return [f"{kind}: {self._names(labels)}" for kind, labels in kinds.items()]

    def _names(self, labels: Labels) -> str:
        """As many names as fit above an image."""
        names = [str(self.classes[index]) for index in np.flatnonzero(labels).tolist()]
        shown = min(len(names), 8)
        while shown > 1 and len(", ".join(names[:shown])) > 22:
            shown -= 1
        more = f" +{len(names) - shown}" if shown < len(names) else ""
        return ", ".join(names[:shown]) + more if names else "–"

    def _figures(self, tally: Tally) -> dict[str, Callable[[], Figure]]:
        return {"confusion_matrix": self.plot_confusion_matrix, **super()._figures(tally)}


def _binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Binary cross-entropy on logits, which on the CPU is three times as fast as torch's own."""
    return F.softplus(logits).addcmul_(logits, target, value=-1).clamp_min_(0)


def _above(values: Tensor, bar: float) -> Labels:
    if values.is_cpu and values.dtype == torch.float32:  # numpy compares several times faster
        above: Labels = values.detach().numpy() > np.float32(bar)
        return above
    return (values > bar).cpu().numpy()


def _count_pairs(pairs: Tensor, missed: Labels, wrong: Labels) -> None:
    """Add one to `pairs[a, b]` for each sample that has `a` missed and `b` wrong."""
    size = len(pairs)
    rows, actual = np.divmod(np.flatnonzero(missed), size)
    wrong_in_row = wrong.sum(1, dtype=np.int32)
    partners = wrong_in_row[rows]
    if partners.sum(dtype=np.int64) > wrong.size:  # too many to list: add whole rows instead
        whole = torch.from_numpy(wrong).long()
        for part in torch.from_numpy(np.stack([rows, actual], 1)).split(128):  # bounds the memory
            pairs.index_add_(0, part[:, 1], whole[part[:, 0]])
        return
    # In the list of all wrong labels, each missed one takes the stretch that is its sample's.
    shifts = np.repeat(wrong_in_row.cumsum()[rows] - partners.cumsum(), partners)
    predicted = (np.flatnonzero(wrong) % size)[np.arange(len(shifts)) + shifts]
    cells = torch.from_numpy(np.repeat(actual * size, partners) + predicted)
    pairs.view(-1).index_add_(0, cells, torch.ones_like(cells))
