"""When activation probes go on and come off."""

from collections.abc import Callable

from ignite.engine import Engine, Events

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.step import current_step
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.observe.activations import ActivationProbe, LayerStats
from ignite_tb_ext.observe.observer import Observer

Deliver = Callable[[Engine, Network, dict[str, LayerStats]], None]


class Probes:
    """Probes the next forward pass of each network that is `due`, and delivers what it saw.

    That is a stepper's `forward` block. Under an adapter it is a whole iteration.
    """

    def __init__(self, deliver: Deliver, *, outputs: bool) -> None:
        self.due: set[str] = set()
        self._deliver, self._outputs = deliver, outputs
        self._open: dict[Network, ActivationProbe] = {}

    def register(self, owner: Observer, engine: Engine) -> None:
        for event, action, stage in (
            (Events.ITERATION_STARTED, self._hook_adapters, Stage.REPORT),
            (StepEvents.STEP_STARTED, self._hook_stepper, Stage.REPORT),
        ):
            owner.listen(engine, event, owner._contained(action), stage, when=lambda _: self.due)
        finish, ends = owner._contained(self._finish), Events.ITERATION_COMPLETED
        for each in (StepEvents.LOSS_COMPLETED, ends):
            owner.listen(engine, each, finish, Stage.PREPARE, when=lambda _: self._open)
        owner.listen(engine, Events.TERMINATE, lambda _: self.remove(), Stage.PREPARE)

    def remove(self) -> None:
        while self._open:
            self._open.popitem()[1].remove()

    def _hook_adapters(self, engine: Engine) -> None:
        for network in networks(engine):
            if not isinstance(network, Stepper):
                self._hook(engine, network)

    def _hook_stepper(self, engine: Engine) -> None:
        self._hook(engine, current_step(engine)._network)

    def _hook(self, engine: Engine, network: Network) -> None:
        if network.name in self.due and network not in self._open:
            self.due.discard(network.name)
            self._open[network] = ActivationProbe(
                network.model, lambda: _compat.is_running(engine), outputs=self._outputs
            )

    def _finish(self, engine: Engine) -> None:
        ended = engine.last_event_name == Events.ITERATION_COMPLETED
        for network in list(self._open):
            if ended or network is current_step(engine)._network:
                self._deliver(engine, network, self._open.pop(network).finish())
