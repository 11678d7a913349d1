"""The loss curves, redrawn as training goes."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ignite.engine import Engine

from ignite_tb_ext._checks import checked_path, import_extra
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._folders import LocalFolder
from ignite_tb_ext.core import Run
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.notebook import in_notebook
from ignite_tb_ext.observe.support.epoch_history import EpochHistory
from ignite_tb_ext.state.fields import saved

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 2000  # of one curve; more than the picture has pixels for


class LivePlot(EpochHistory):
    """Draws the smoothed training loss and the validation loss again after each epoch.

    In a notebook the picture is replaced in place; elsewhere a PNG file is. It needs matplotlib,
    and leaves pyplot's figures and back end alone. Only rank 0 draws.

    Args:
        path: The PNG file. By default `losses.png`, and in a notebook none.
        evaluator: Whose `loss` metric to draw. By default that of all the trainer's evaluators.
        output_transform: Picks the loss out of `state.output`, as for `LossLogger`.

    Attributes:
        figure: The latest matplotlib figure.

    Examples:
        >>> Validate(evaluator, loader).attach(trainer)
        >>> plot = LivePlot("curves.png")
        >>> plot.attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> [line.get_label() for line in plot.figure.axes[0].lines]
        ['train_loss', 'valid_loss']
    """

    _points: dict[str, list[tuple[int, float]]] = saved({})
    _stride: int = saved(1)  # iterations from one kept point to the next

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        evaluator: Engine | None = None,
        *,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(evaluator, output_transform)
        import_extra("matplotlib", "LivePlot")
        if path is not None and not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must name a file, got {path!r}. An engine goes in evaluator=.")
        if path is not None and Path(path).suffix.lower() != ".png":
            raise ValueError(f"LivePlot writes a PNG file, but path is {path}. End it in .png.")
        self.path = path
        self.figure: Figure | None = None

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if self.path is not None and rank() == 0:
            checked_path("path", self.path).parent.mkdir(parents=True, exist_ok=True)

    def note_point(self, column: str, iteration: int, value: float) -> None:
        points = self._points.setdefault(column, [])
        if not points or iteration - points[-1][0] >= self._stride:
            points.append((iteration, value))
        if len(points) > _MOST_POINTS:
            self._stride *= 2
            self._points = {name: curve[::2] for name, curve in self._points.items()}

    def show(self) -> None:
        self.figure, png = self._draw(), io.BytesIO()
        self.figure.savefig(png, format="png")
        notebook = in_notebook()
        if notebook:
            encoded = base64.b64encode(png.getvalue()).decode()
            self.output.show({"text/plain": "<loss curves>", "image/png": encoded})
        if self.path is not None or not notebook:
            path = checked_path("path", self.path or "losses.png")
            with LocalFolder(path.parent).writing(path.name, durable=False) as partial:
                partial.write_bytes(png.getvalue())  # a viewer never sees half a picture

    def _draw(self) -> "Figure":
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(7, 4), dpi=100, layout="constrained")
        axes = figure.subplots()
        for name, points in self._points.items():
            label = name.replace("$", r"\$")
            axes.plot(*zip(*points, strict=True), label=label, marker="." * (len(points) == 1))
        columns = dict.fromkeys(name for row in self.history for name in row)
        engine = self.require_engine()
        sources = [*(f"{name}_" for name in self.evaluators(engine)), *Run(engine).metric_prefixes]
        losses = {Run(evaluator).loss_metric for evaluator in self.evaluators(engine).values()}
        wanted = {source + loss for source in ("", *sources) for loss in {"loss", *losses}}
        for name in filter(wanted.__contains__, columns):
            points = [(int(row["iteration"]), row[name]) for row in self.history if name in row]
            marker = "o" if len(points) <= 50 else ""
            axes.plot(*zip(*points, strict=True), label=name, marker=marker, markersize=4)
        epoch, reached = self.history[-1]["epoch"], self.history[-1]["iteration"]
        earlier, state = attachments(engine).earlier, engine.state
        total = state.max_epochs and state.max_iters is None and earlier.epochs + state.max_epochs
        # The axis spans the whole run from the start, so that the curves grow into it.
        end = earlier.iterations + (Run(engine).plan.iterations or 0)
        axes.set(xlabel="iteration", ylabel="loss", xlim=(0, 1.02 * max(end, reached, 1)))
        axes.set_title(f"epoch {epoch}" + (f" of {total}" if total else ""), fontsize="medium")
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(loc="best")
        return figure
