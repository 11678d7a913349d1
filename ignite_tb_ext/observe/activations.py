"""Statistics of each layer's activations."""

from collections.abc import Iterable

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._torch.modules import named_modules
from ignite_tb_ext.core import Stage
from ignite_tb_ext.engine.network import Network, networks, require_networks
from ignite_tb_ext.observe.support.activation_probe import LayerStats, compiled_parts
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.observe.support.probe_schedule import Probes
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.state.fields import Stateful, saved


class ActivationStats(Observer, Stateful):
    """Logs `<name>/activations/<layer>/mean` and `/std`, from the training step's own forward pass.

    Layers are those with weights, and activations. A rectifier (ReLU, GELU and their kin) also gets
    `/dead_share`: of its features or channels, those that no sample of this batch made active. A
    tanh or a sigmoid gets `/saturated_share`: of its values, those within 1% of an end.

    An activation that is a function, or a module that serves several layers, is named after the
    layer before it: `fc1.relu`, for any rectifier. The functions that are found are `relu`,
    `leaky_relu`, `gelu`, `silu`, `tanh` and `sigmoid`. Hooks exist only during a step that is due,
    and cannot see into a compiled module. With several ranks, the batch is rank 0's.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between statistics. Each network is logged at its next step.
        every_updates: Updates in place of iterations. It then looks at the first micro-batch.
        layers: Names of modules, as in `model.named_modules()`: log only these and what is in them.

    Notes:
        - On a GPU it takes about 64 MiB during the step that it measures.
        - Under tensor parallelism a rank has only a slice of some layers' outputs, so it warns.

    Examples:
        >>> model = torch.nn.Sequential(model, torch.nn.ReLU())
        >>> trainer = create_trainer(model, optimizer, loss_fn)
        >>> ActivationStats(sink, every=2, layers=["1"]).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(sink.scalars)
        ['model/activations/1/dead_share', 'model/activations/1/mean', 'model/activations/1/std']
    """

    observe_event = Events.ITERATION_STARTED
    observe_stage = Stage.CONTROL

    _due: set[str] = saved(set())

    needs_networks = True

    def __init__(
        self,
        sink: Sinks,
        *,
        every: int = 100,
        every_updates: int | None = None,
        layers: str | Iterable[str] | None = None,
    ) -> None:
        super().__init__(sink, every=positive_int("every", every), every_updates=every_updates)
        layers = [layers] if isinstance(layers, str) else layers
        self.layers = None if layers is None else list(layers)
        if self.layers is not None and set(map(type, self.layers)) != {str}:
            raise TypeError("layers must be names of modules, such as ['encoder', 'head.1'].")
        self._probes = Probes(lambda: self._due, self._log, outputs=True)

    def register(self, engine: Engine) -> None:
        self._probes.register(self, engine)

    def unregister(self, engine: Engine) -> None:
        self._probes.remove()

    def check(self, engine: Engine) -> None:
        known = {name for n in require_networks(engine, self) for name in named_modules(n.model)}
        for name in self.layers or ():
            if name not in known:
                raise ValueError(
                    f"ActivationStats was given the layer {name!r}, which is not in the model. "
                    "Name layers as model.named_modules() does."
                )
        super().check(engine)

    def observe(self, engine: Engine) -> None:
        if rank() == 0:
            self._due.update(network.name for network in networks(engine))

    def _log(self, engine: Engine, network: Network, layers: dict[str, LayerStats]) -> None:
        if not layers:
            self.warn_once(
                network.name,
                f"ActivationStats saw no layer of {network.name!r} run. Hooks cannot see into a "
                "compiled or scripted model: look at a run without compilation.",
            )
        elif unseen := [part for part in compiled_parts(network.model) if self._wants_any_of(part)]:
            self.warn_once(
                network.name,
                f"ActivationStats leaves out {', '.join(map(repr, unseen))}: hooks cannot see into "
                "a compiled or scripted module. Name the other layers in layers=.",
            )
        if network.replicas.splits_layers:
            self.warn_once(
                (network.name, "slices"),
                f"{network.name!r} is tensor parallel, so for a layer whose output is split, "
                "ActivationStats logs rank 0's slice alone. Take it as a sample of the units.",
            )
        scalars: dict[str, float] = {}
        for label, stats in layers.items():
            if self.layers is None or any(_is_within(label, name) for name in self.layers):
                root = f"{network.name}/activations/{label or 'output'}"
                scalars |= {f"{root}/mean": stats.mean, f"{root}/std": stats.std}
                if stats.active is not None:
                    scalars[f"{root}/dead_share"] = 1 - int(stats.active.sum()) / len(stats.active)
                if stats.saturated_share is not None:
                    scalars[f"{root}/saturated_share"] = stats.saturated_share
        if scalars:
            self.sink.scalars(scalars, self.iteration(engine))

    def _wants_any_of(self, part: str) -> bool:
        names = [part] if self.layers is None else self.layers
        return any(_is_within(part, name) or _is_within(name, part) for name in names)


def _is_within(layer: str, outer: str) -> bool:
    return f"{layer}.".startswith(f"{outer}.")
