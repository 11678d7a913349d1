"""Where a classifier goes wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext import views
from ignite_tb_ext._checks import import_extra, ordered_names, positive_int
from ignite_tb_ext._torch.loss_functions import LossFn, ignored_class, is_torchs, losses_by_sample
from ignite_tb_ext._torch.outputs import has_several_classes, shifts_labels
from ignite_tb_ext.analysis.interpretation import (
    MISTAKE_COLUMNS,
    Activation,
    Interpretation,
    Judgement,
    mean_where,
)
from ignite_tb_ext.analysis.tally import Tally
from ignite_tb_ext.core.notebook import in_notebook
from ignite_tb_ext.functional.values import SOFTMAX_SLACK
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.views.html import Rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ClassificationInterpretation(Interpretation):
    """The confusion matrix and the worst samples of an evaluator's latest run.

    Predictions are scores of shape `(N, classes)`, or one logit for two classes. Targets are class
    indices or probabilities. Of `(N, classes, H, W)` and the like, every position is counted. The
    loss's `ignore_index` is left out. With a `sink` it logs `valid/confusion_matrix` and
    `valid/top_losses` after each evaluation.

    Args:
        classes: The names of the classes, in order; or a dict, such as a `class_to_idx`.
        loss_fn: As for `Interpretation`. By default cross-entropy, of logits or of a softmax.
        activation: Turns the model's output into probabilities. By default softmax; for one
            logit, the sigmoid, unless `loss_fn` is `BCELoss`.
        view: As for `Interpretation`.
        keep: As for `Interpretation`.
        sink: As for `Interpretation`.
        trainer: As for `Interpretation`.
        tag: As for `Interpretation`.
        output_transform: As for `Interpretation`.

    Notes:
        - Sequences may be `(N, length, classes)`. If every batch is as long as there are classes,
          the classes must come second, as for `cross_entropy`. The labels are shifted by one if the
          model's own loss shows that it does so.
        - A confusion matrix without cell text is coloured by the square root, so that rare mistakes
          show. Beyond 250 classes, each of its squares shows the largest cell of a block.

    Examples:
        >>> interpretation = ClassificationInterpretation(["cat", "dog", "bird"])
        >>> interpretation.attach(evaluator)
        >>> _ = evaluator.run(loader)
        >>> interpretation.confusion_matrix().sum(dim=1)
        tensor([11, 11, 10])
        >>> actual, predicted, count = interpretation.most_confused()[0]
        >>> figure = interpretation.plot_confusion_matrix(normalize=True)
    """

    def __init__(
        self,
        classes: Iterable[Any],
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
            _cross_entropy if loss_fn is None else loss_fn,
            activation=activation,
            view=view,
            keep=keep,
            sink=sink,
            trainer=trainer,
            tag=tag,
            output_transform=output_transform,
        )
        self.classes = ordered_names("classes", classes)
        self._class_axis: int | None = None  # of sequences, once a batch has shown it
        self._has_guessed = False
        self._is_shifted: bool | None = None  # until a batch has shown it

    def confusion_matrix(self) -> Tensor:
        """Counts, with a row for each actual class and a column for each predicted one."""
        return self._counts().clone()

    def most_confused(self, min_count: int = 1) -> list[tuple[Any, Any, int]]:
        """`(actual, predicted, count)` of the mistakes made so often or more, commonest first."""
        return commonest_pairs(self._counts(), self.classes, min_count)

    def plot_confusion_matrix(
        self,
        normalize: bool = False,
        *,
        title: str = "Confusion matrix",
        cmap: Any = "Blues",
        decimals: int = 2,
        cell_text: bool | None = None,
    ) -> Figure:
        """Draw the confusion matrix. Needs matplotlib.

        Beyond 250 classes, a square stands for a block of cells, and shows the largest of them.

        Args:
            normalize: Show each row as shares of its total. A class that never occurs has zeros.
            title: Above the plot.
            cmap: A matplotlib colour map, or its name.
            decimals: Of the shares.
            cell_text: Whether to write the numbers into the cells. By default, up to 30 classes.
        """
        import_extra("matplotlib", "plot_confusion_matrix")
        from ignite_tb_ext.analysis import plots

        counts, names = self._counts().numpy(), list(map(str, self.classes))
        return plots.confusion(counts, names, normalize, title, cmap, decimals, cell_text)

    def _counts(self) -> Tensor:
        return self._results().table("confusion", len(self.classes), len(self.classes))

    def _mistakes(self) -> list[tuple[Any, Any, int]]:
        return self.most_confused()

    @property
    def _has_users_loss(self) -> bool:
        return self.loss_fn is not _cross_entropy and not is_torchs(self.loss_fn)

    def _aligned(self, prediction: Any, target: Any, model_output: Any) -> tuple[Any, Any]:
        if not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
            return prediction, target
        if self._is_shifted is None:
            self._is_shifted = shifts_labels(model_output, prediction, target)
        if self._is_shifted:
            if self._has_users_loss:
                raise ValueError(
                    "The model shifts its labels, and loss_fn may do so too. Leave loss_fn out; or "
                    "give one that does not shift, and pass "
                    "output_transform=lambda o: (o[0][:, :-1], o[1][:, 1:])."
                )
            return prediction, F.pad(target[:, 1:], (0, 1), value=ignored_class(self.loss_fn))
        is_map = prediction.ndim > 2 and prediction.shape == target.shape
        is_map = is_map and len(self.classes) == 2 and 2 not in prediction.shape[1:]
        if is_map and prediction.shape[1] > 1 and (target.sum(1) != 1).any():
            return prediction[:, None], target[:, None]  # one logit for each pixel
        return prediction, target

    def _judge(self, tally: Tally, prediction: Any, target: Any, count: int) -> Judgement:
        given, prediction = prediction, self._classes_second(prediction, target)
        actual, predicted = self._classes_of(prediction, target)
        if _is_one_logit(prediction):
            self._note_scores(tally, prediction)
        counted = actual != ignored_class(self.loss_fn)
        actual, predicted = actual[counted].cpu(), predicted[counted].cpu()
        size = len(self.classes)
        unknown = actual[(actual < 0) | (actual >= size)]
        if len(unknown):
            raise ValueError(
                f"A target is {int(unknown[0])}, but there are {size} classes. Name every class; "
                "to leave such targets out, pass a loss_fn with that ignore_index."
            )
        cells = actual * size + predicted
        tally.table("confusion", size, size).view(-1).index_add_(0, cells, torch.ones_like(cells))

        if self.loss_fn is _cross_entropy and _is_one_logit(prediction):
            prediction = self._as_logits(prediction)
        scores = given if self._has_users_loss else prediction
        losses = losses_by_sample(self.loss_fn, scores, target, count)
        return mean_where(losses, counted)

    def _classes_second(self, prediction: Any, target: Any) -> Any:
        """Models of sequences give `(N, length, classes)`, and a batch may be as long as that."""
        shape, size = list(getattr(prediction, "shape", ())), len(self.classes)
        if len(shape) != 3 or getattr(target, "ndim", 0) != 2:
            return prediction
        if shape[1] != shape[2]:
            self._class_axis = 2 if shape == [*target.shape, size] else 1
        self._has_guessed |= self._class_axis is None
        if self._has_guessed and self._class_axis == 2:
            raise ValueError(
                f"The first batch had {size} steps and as many classes, and its axes were taken "
                "the wrong way round. Put the classes second with output_transform=."
            )
        return prediction.movedim(self._class_axis or 1, 1)

    def _classes_of(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
        """The actual and the predicted class at each position."""
        size = len(self.classes)
        if not isinstance(prediction, Tensor) or not isinstance(target, Tensor):
            raise TypeError(
                f"The prediction and the target must be tensors, got {type(prediction).__name__} "
                f"and {type(target).__name__}. Pick them out with output_transform=."
            )
        if size == 2 and _is_one_logit(prediction) and target.numel() == prediction.numel():
            predicted = self._probabilities(prediction).argmax(1)
            return target.reshape(predicted.shape).float().round().long(), predicted
        if prediction.ndim < 2 or prediction.shape[1] != size:
            raise ValueError(
                f"There are {size} classes, but the prediction has shape {list(prediction.shape)}."
                f" Name one class for each score, and give the scores as (N, {size})."
            )
        scores = prediction if self.activation is None else self.activation(prediction)
        predicted = scores.max(1).indices  # several times faster than argmax on the CPU
        if target.shape == prediction.shape:
            if has_several_classes(target):
                raise ValueError(
                    "A target has several classes at once. Use MultiLabelInterpretation."
                )
            ignored = ignored_class(self.loss_fn)
            return target.float().argmax(1).where(target.any(1), ignored), predicted
        if target.numel() != predicted.numel():
            raise ValueError(
                f"The prediction has shape {list(prediction.shape)}, so the target should have "
                f"{list(predicted.shape)}, but it has {list(target.shape)}. Reshape it in "
                "output_transform."
            )
        return target.reshape(predicted.shape).long(), predicted

    def _probabilities(self, prediction: Tensor) -> Tensor:
        if len(self.classes) == 2 and _is_one_logit(prediction):
            positive = (self.activation or torch.sigmoid)(prediction)
            positive = positive[:, None] if positive.ndim == 1 else positive
            return torch.cat([1 - positive, positive], dim=1)
        return self.activation(prediction) if self.activation else _logits_of(prediction).softmax(1)

    def _caption(self, prediction: Any, target: Any) -> list[str]:
        prediction = self._classes_second(prediction, target)
        actual, predicted = self._classes_of(prediction, target)
        if actual.numel() > 1:
            counted = actual != ignored_class(self.loss_fn)
            return [f"{float((actual == predicted)[counted].float().mean()):.0%} right"]
        probabilities = self._probabilities(prediction).flatten()
        return [
            f"{role}: {self.classes[index]} ({float(probabilities[index]):.2f})"
            for role, index in (("actual", int(actual)), ("predicted", int(predicted)))
        ]

    def _figures(self, tally: Tally) -> dict[str, Callable[[], Figure]]:
        return {"confusion_matrix": self.plot_confusion_matrix, **super()._figures(tally)}


def commonest_pairs(counts: Tensor, classes: list[Any], least: int) -> list[tuple[Any, Any, int]]:
    """The entries off the diagonal of `counts`."""
    pairs = (counts >= positive_int("min_count", least)).fill_diagonal_(False).nonzero()
    found, order = counts[pairs[:, 0], pairs[:, 1]].sort(descending=True, stable=True)
    rows, columns = pairs[order].T.tolist()
    named = (
        (classes[row], classes[column], count)
        for row, column, count in zip(rows, columns, found.tolist(), strict=True)
    )
    # A safe `torch.load` refuses a subclass, so a script gets a plain list.
    return Rows(named, MISTAKE_COLUMNS) if in_notebook() else list(named)


def _is_one_logit(prediction: Tensor) -> bool:
    return prediction.ndim == 1 or (prediction.ndim > 1 and prediction.shape[1] == 1)


def _logits_of(scores: Tensor) -> Tensor:
    """The scores, unless they are a softmax's probabilities."""
    is_softmax = (scores.min() >= 0) & ((scores.sum(1) - 1).abs().max() < SOFTMAX_SLACK)
    is_softmax &= scores.frac().any()
    return scores.clamp(min=torch.finfo(scores.dtype).tiny).log() if is_softmax else scores


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    if _is_one_logit(logits):
        target = target.reshape(logits.shape).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    logits = _logits_of(logits)
    if target.shape == logits.shape:
        return F.cross_entropy(logits, target.to(logits.dtype), reduction="none")
    return F.cross_entropy(logits, target.reshape(logits[:, 0].shape).long(), reduction="none")
