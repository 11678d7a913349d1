"""How far each update moves the weights."""

from ignite.engine import Engine

from ignite_tb_ext.core import Stage, StepEvents, side_effect_free
from ignite_tb_ext.engine.step import Step, current_step
from ignite_tb_ext.observe.support.gradient_observer import GradientObserver
from ignite_tb_ext.observe.support.norms import WeightsBefore
from ignite_tb_ext.sinks.sink import Sinks


class UpdateRatios(GradientObserver):
    """Logs `<name>/update_ratios/<parameter>`: the L2 norm of one update over that of the weights.

    The update is what really happened to the tensor, with momentum, clipping and weight decay.
    Around 1e-3 is usual. Tensors that have no gradient, or were all zeros, are left out. While an
    update is measured, a copy of the weights is held: on the CPU, if their device lacks the room.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between points. Each network is logged at its next update.

    Examples:
        >>> UpdateRatios(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(sink.scalars)
        ['model/update_ratios/bias', 'model/update_ratios/weight']
    """

    def __init__(self, sink: Sinks, *, every: int = 100) -> None:
        super().__init__(sink, every=every)
        self._before: dict[str, WeightsBefore] = {}

    def register(self, engine: Engine) -> None:
        self.listen(
            engine,
            StepEvents.UPDATE_COMPLETED,
            self._log,
            Stage.MEASURE,
            when=lambda _: self._before,
        )

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._before.clear()  # of an update that an exception cut short

    @side_effect_free
    def observe_gradients(self, step: Step, iteration: int) -> None:
        updated = {name: p for name, p in step.parameters.items() if p.grad is not None}
        self._before[step.name] = WeightsBefore(updated)

    @side_effect_free
    def _log(self, engine: Engine) -> None:
        network = current_step(engine).name
        before = self._before.pop(network, None)
        ratios = {} if before is None else before.ratios()
        if ratios:
            tagged = {f"{network}/update_ratios/{name}": ratio for name, ratio in ratios.items()}
            self.sink.scalars(tagged, self.iteration(engine))
