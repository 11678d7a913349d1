"""What the optimizers are set to, as it changes."""

from collections.abc import Iterator
from typing import Any

from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext.core import Run, Stage, StepEvents
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.network import Names, Network, current_network, networks, require_networks
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.state.fields import unsaved


class HyperparameterLogger(Observer):
    """Logs `train/epoch`, with its fraction, and `<name>/hyperparameters/<setting>`.

    The settings are `lr`, `momentum` (of Adam, the first beta) and `weight_decay`, followed by
    `/<group>` where there are several groups; with a `WeightDecay` handler,
    `decoupled_weight_decay`; with a loss scale, `loss_scale`; and `skipped_updates`, the number of
    updates lost so far to non-finite gradients. A rate is the one that the iteration's update used,
    whenever your scheduler steps.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between points.
        every_updates: Updates in place of iterations.
        only: The name of the one network to log, or several names.

    Examples:
        >>> HyperparameterLogger(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sink.scalars["model/hyperparameters/lr"], sink.scalars["train/epoch"]
        ([(2, 0.1), (4, 0.1)], [(2, 0.5), (4, 1.0)])
    """

    _used: dict[str, tuple[int, dict[str, Any]]] = unsaved({})

    def __init__(
        self,
        sink: Sinks,
        *,
        every: int = 25,
        every_updates: int | None = None,
        only: Names | None = None,
    ) -> None:
        super().__init__(sink, every=every, every_updates=every_updates)
        self.only = only
        self._logs_epoch = True

    def check(self, engine: Engine) -> None:
        require_networks(engine, self, self.only)
        super().check(engine)
        # Of those that share the networks out among them, one logs the epoch.
        alike = (h for h in Run(engine).handlers(HyperparameterLogger) if h.only is not None)
        first = next((h for h in alike if set(h.sink.members) >= set(self.sink.members)), self)
        self._logs_epoch = self.only is None or first is self

    def observe(self, engine: Engine) -> None:
        scalars: dict[str, Any] = {}
        if self._logs_epoch and engine.state.epoch_length:  # unknown in a stream's first pass
            done = Run(engine).batches_into_epoch / engine.state.epoch_length
            scalars["train/epoch"] = max(Run(engine).epoch - 1, 0) + done
        for network in networks(engine, self.only):
            iteration, settings = self._used.pop(network.name, (None, {}))
            if iteration != engine.state.iteration:
                settings = dict(_settings(engine, network))
            settings["skipped_updates"] = network.skipped_updates
            scalars |= {f"{network.name}/hyperparameters/{k}": v for k, v in settings.items()}
        self.sink.scalars(scalars, self.iteration(engine))

    def schedule_observe(self, engine: Engine, event: Any) -> None:
        # By the end of the iteration, a scheduler may have moved on to the next rate.
        every = self.every if event is None and self.every and not self.every_updates else 1
        self.listen(engine, StepEvents.UPDATE_STARTED, self._remember, Stage.REPORT, every=every)
        super().schedule_observe(engine, event)

    def _remember(self, engine: Engine) -> None:
        network = current_network(engine)
        self._used[network.name] = engine.state.iteration, dict(_settings(engine, network))


def _settings(engine: Engine, network: Network) -> Iterator[tuple[str, Any]]:
    controls = [h for h in Run(engine).handlers(Control) if h.acts_on(network.name)]
    groups = network.groups
    for index, group in enumerate(groups):
        values = {
            "lr": group.get("lr"),
            "momentum": group["betas"][0] if "betas" in group else group.get("momentum"),
            "weight_decay": group.get("weight_decay"),
        }
        for control in controls:
            values |= control.group_settings(index, group)
        for name, value in values.items():
            if value is not None:
                held = value.clone() if isinstance(value, Tensor) else value
                yield (name if len(groups) == 1 else f"{name}/{index}"), held
    scale = network.loss_scale
    if scale is not None:
        yield "loss_scale", scale
