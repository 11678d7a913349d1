"""Statistics of the gradients."""

from collections.abc import Iterator

from ignite_tb_ext.engine.network import Names
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.functional.statistics import SUMMARY, TensorSummary, combine
from ignite_tb_ext.observe.support.gradient_observer import GradientObserver
from ignite_tb_ext.sinks.records import Record, ScalarRecord
from ignite_tb_ext.sinks.sink import Sinks


class GradientStats(GradientObserver):
    """Logs `<name>/gradients/<statistic>` of the true gradients, unscaled and unclipped.

    Over the tensors that have a gradient: `avg_norm`, `median_norm`, `max_norm` and `min_norm` of
    their L2 norms, and `global_norm`; `avg_gradient` of their means, `median_gradient` of their
    medians, `max_gradient` and `min_gradient`; `num_zeros` and `num_nonfinite`.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between statistics. Each network is logged at its next update.
        every_updates: Updates in place of iterations.
        per_layer: Also log each tensor's norm, as `<name>/gradient_norms/<parameter>`.
        only: The name of the one network to log, or several names.

    Examples:
        >>> GradientStats(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sink.scalars["model/gradients/num_nonfinite"]
        [(2, 0.0), (4, 0.0)]
    """

    def __init__(
        self,
        sink: Sinks,
        *,
        every: int = 100,
        every_updates: int | None = None,
        per_layer: bool = False,
        only: Names | None = None,
    ) -> None:
        super().__init__(sink, every=every, every_updates=every_updates, only=only)
        self.per_layer = per_layer

    def observe_gradients(self, step: Step, iteration: int) -> None:
        network, per_layer = step.name, self.per_layer
        gradients = {
            name: parameter.grad
            for name, parameter in step.parameters.items()
            if parameter.grad is not None and parameter.numel()
        }
        if not gradients:
            self.warn_once(
                network,
                f"GradientStats has nothing to log: no parameter of {network!r} has a gradient. "
                "Check that its optimizer holds this model's parameters.",
            )
        expected = len(gradients)
        summaries: list[TensorSummary] = []

        def record(name: str, summary: TensorSummary) -> Iterator[Record]:
            summaries.append(summary)
            if per_layer:
                yield ScalarRecord(f"{network}/gradient_norms/{name}", iteration, summary.norm)
            if len(summaries) == expected:
                for statistic, value in combine(summaries).items():
                    yield ScalarRecord(f"{network}/gradients/{statistic}", iteration, value)

        self.sink.reduce("gradient statistics", gradients, SUMMARY, record)
