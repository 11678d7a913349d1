"""What the optimizers are set to, as it changes."""

from collections.abc import Iterator
from typing import Any

from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.engine.attachments import batches_into_epoch, handlers_of
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.network import Network, networks, require_networks
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.step import current_step
from ignite_tb_ext.observe.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks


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

    Examples:
        >>> HyperparameterLogger(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sink.scalars["model/hyperparameters/lr"], sink.scalars["train/epoch"]
        ([(2, 0.1), (4, 0.1)], [(2, 0.5), (4, 1.0)])
    """

    def __init__(self, sink: Sinks, *, every: int = 25) -> None:
        super().__init__(sink, every=positive_int("every", every))
        self._used: dict[str, tuple[int, dict[str, Any]]] = {}

    def check(self, engine: Engine) -> None:
        require_networks(engine, self)
        super().check(engine)

    def reset(self, engine: Engine) -> None:
        self._used.clear()

    def observe(self, engine: Engine) -> None:
        scalars: dict[str, Any] = {}
        if engine.state.epoch_length:  # unknown during the first pass over a stream
            done = batches_into_epoch(engine) / engine.state.epoch_length
            scalars["train/epoch"] = max(engine.state.epoch - 1, 0) + done
        for network in networks(engine):
            iteration, settings = self._used.pop(network.name, (None, {}))
            if iteration != engine.state.iteration:
                settings = dict(_settings(engine, network))
            settings["skipped_updates"] = network._skipped
            scalars |= {f"{network.name}/hyperparameters/{k}": v for k, v in settings.items()}
        self.sink._scalars(scalars, self.iteration(engine))

    def _schedule(self, engine: Engine, event: Any) -> None:
        # By the end of the iteration, a scheduler may have moved on to the next rate.
        remember = self._contained(self._remember)
        every = self.every if event is None and self.every else 1
        self.listen(engine, StepEvents.UPDATE_STARTED, remember, Stage.REPORT, every=every)
        super()._schedule(engine, event)

    def _remember(self, engine: Engine) -> None:
        network = current_step(engine)._network
        self._used[network.name] = engine.state.iteration, dict(_settings(engine, network))


def _settings(engine: Engine, network: Network) -> Iterator[tuple[str, Any]]:
    controls = [each for each in handlers_of(engine, Control) if each.acts_on(network.name)]
    groups = network._groups
    for index, group in enumerate(groups):
        values = {
            "lr": group.get("lr"),
            "momentum": group["betas"][0] if "betas" in group else group.get("momentum"),
            "weight_decay": group.get("weight_decay"),
        }
        for control in controls:
            values |= control._group_settings(index, group)
        for name, value in values.items():
            if value is not None:
                held = value.clone() if isinstance(value, Tensor) else value
                yield (name if len(groups) == 1 else f"{name}/{index}"), held
    scale = network._loss_scale()
    if scale is not None:
        yield "loss_scale", scale
