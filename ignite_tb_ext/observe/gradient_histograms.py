"""Histograms of the gradients."""

from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.observe.support.gradient_observer import GradientObserver
from ignite_tb_ext.sinks.sink import Sinks


class GradientHistograms(GradientObserver):
    """Logs `<name>/gradient_histograms/<parameter>`: true gradients, unscaled and unclipped.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between histograms. Each network is logged at its next update.
        every_updates: Updates in place of iterations.

    Examples:
        >>> GradientHistograms(sink, every=4).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(sink.histograms)
        ['model/gradient_histograms/bias', 'model/gradient_histograms/weight']
    """

    def __init__(self, sink: Sinks, *, every: int = 500, every_updates: int | None = None) -> None:
        super().__init__(sink, every=every, every_updates=every_updates)

    def observe_gradients(self, step: Step, iteration: int) -> None:
        gradients = {
            f"{step.name}/gradient_histograms/{name}": parameter.grad
            for name, parameter in step.parameters.items()
            if parameter.grad is not None
        }
        self.sink.histograms(gradients, iteration)
