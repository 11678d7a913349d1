"""When activation probes go on and come off."""

from collections.abc import Callable
from functools import partial

from ignite.engine import Engine, Events

from ignite_tb_ext.core import Handler, RunEvents, Stage, StepEvents
from ignite_tb_ext.engine.network import Network, current_network
from ignite_tb_ext.engine.step import current_step
from ignite_tb_ext.engine.weighed import WeighedNetwork
from ignite_tb_ext.observe.support.activation_probe import ActivationProbe, LayerStats

Deliver = Callable[[Engine, Network, dict[str, LayerStats]], None]


class Probes:
    """Probes the next forward pass of each network that is `due`, and delivers what it saw.

    That is a stepper's `forward` block. In a script's own step, it is all before the backward pass.
    Under `Microbatches`, it is that of all the batch's parts.
    """

    def __init__(self, due: Callable[[], set[str]], deliver: Deliver, *, outputs: bool) -> None:
        self._due, self._deliver, self._outputs = due, deliver, outputs
        self._open: dict[Network, ActivationProbe] = {}
        self._passes: dict[Network, int] = {}  # that each open probe has seen

    def register(self, owner: Handler, engine: Engine) -> None:
        listen = partial(owner.listen, engine, optional=True)
        starts = StepEvents.STEP_STARTED
        listen(starts, self._start, Stage.REPORT, when=lambda _: self._due() or self._open)
        ends = StepEvents.LOSS_COMPLETED | Events.ITERATION_COMPLETED
        listen(ends, self._finish, Stage.PREPARE, when=lambda _: self._open)
        listen(Events.TERMINATE | RunEvents.RETURNING, self.remove, Stage.PREPARE)

    def remove(self, engine: Engine | None = None) -> None:
        while self._open:
            self._open.popitem()[1].remove()

    def _start(self, engine: Engine) -> None:
        network = current_network(engine)
        if network in self._open and current_step(engine).is_retry:  # it holds the failed graph
            self._open.pop(network).remove()
            self._due().add(network.name)
        self._hook(network)

    def _hook(self, network: Network) -> None:
        if network.name in self._due() and network not in self._open:
            self._due().discard(network.name)
            self._open[network] = ActivationProbe(network.model, outputs=self._outputs)
            self._passes[network] = 0

    def _finish(self, engine: Engine) -> None:
        ended = engine.last_event_name == Events.ITERATION_COMPLETED
        for network in list(self._open):
            self._passes[network] += not ended and network is current_network(engine)
            parts = network.window.parts if isinstance(network, WeighedNetwork) else 0
            if ended or self._passes[network] >= max(parts, 1):
                self._deliver(engine, network, self._open.pop(network).finish())
