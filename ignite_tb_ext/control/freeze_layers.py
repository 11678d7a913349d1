"""Layers that stay in eval mode during training."""

from collections.abc import Iterable
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn
from torch.jit import ScriptModule

from ignite_tb_ext._compat.torch_compat import Dropout, NormWithStatistics
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext._torch.modules import is_normalisation, named_modules
from ignite_tb_ext.core import RunEvents, Stage, StepEvents
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.step import Step

Layer = str | nn.Module | type[nn.Module]


class FreezeLayers(Control):
    """Keeps layers in eval mode during a run, whatever calls `model.train()`.

    Setting `requires_grad = False` does not stop batch norm from updating its running statistics.
    With this handler it does, for as long as the layer's parameters are frozen. A layer that has
    none goes by those of the module around it. In a step function that stays as it is, this holds
    for all the modules that it refers to, unless `only` names one.

    Args:
        layers: More to keep in eval mode: names as in `model.named_modules()`, modules, or classes.
            One that has no trainable parameter is in eval mode as a whole. Any other stands for the
            normalisation and dropout layers in it. Parameters are not frozen.
        only: The name of the one network to act on.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm1d(4).requires_grad_(False), model)
        >>> trainer = create_trainer(model, optimizer, loss_fn)
        >>> FreezeLayers().attach(trainer)
        >>> _ = trainer.run(loader)
        >>> model[0].running_mean
        tensor([0., 0., 0., 0.])
    """

    def __init__(self, layers: Layer | Iterable[Layer] = (), *, only: str | None = None) -> None:
        super().__init__(only=only)
        self.layers = [layers] if isinstance(layers, str | nn.Module | type) else list(layers)
        self._models: list[nn.Module] = []
        self._named: list[nn.Module] = []
        self._wholes: list[tuple[list[nn.Module], list[Tensor]]] = []  # of each that is named
        self._deciding: dict[nn.Module, list[Tensor]] = {}  # the parameters that freeze a layer
        self._hooked: set[nn.Module] = set()
        self._switched: set[nn.Module] = set()  # those that the script has had in train mode
        self._hooks = Hooks()

    def register(self, engine: Engine) -> None:
        # Not later: within an iteration, a GAN's step freezes the critic for a while.
        self.listen(engine, Events.ITERATION_STARTED, self._choose, Stage.REPORT)
        # The hooks decide. This only lets handlers see the modes that the forward pass will have.
        self.on_step(engine, StepEvents.STEP_STARTED, self._apply, optional=True)
        self.listen(engine, RunEvents.RETURNING, self.unregister)

    def unregister(self, engine: Engine) -> None:
        self._thaw(self._switched)
        self._hook(set())

    def check(self, engine: Engine) -> None:
        super().check(engine)
        found = self.networks(engine)
        # A frozen backbone is in no optimizer, and so in no network that has been found.
        is_whole_step = self.only is None and any(network.is_found for network in found)
        used = models_used_by(engine) if is_whole_step else [network.model for network in found]
        self._models, models = list(used), list(map(named_modules, used))
        named = [module for layer in self.layers for module in _modules_of(layer, models)]
        self._named = [inner for module in named for inner in module.modules() if _is_modal(inner)]
        self._wholes = [(_all_of(module), list(module.parameters())) for module in named]
        self._deciding = {
            module: list(module.parameters()) or list(modules[name.rpartition(".")[0]].parameters())
            for modules in models
            for name, module in modules.items()
            if isinstance(module, NormWithStatistics) or _is_scripted_norm(module)
        }
        self._switched.update(module for module in self._frozen_layers() if module.training)

    def _frozen_layers(self) -> set[nn.Module]:
        """The layers that are to be in eval mode now."""
        wholes = (inner for inner, weights in self._wholes if not _any_trains(weights))
        return set(self._named).union(*wholes) | {
            module
            for module, parameters in self._deciding.items()
            if parameters and not _any_trains(parameters)
        }

    def _choose(self, engine: Engine) -> None:
        frozen = self._frozen_layers()
        self._switched.update(module for module in frozen if module.training)
        if freed := self._switched - frozen:
            self._thaw(freed)
        if frozen != self._hooked:
            self._hook(frozen)

    def _thaw(self, freed: set[nn.Module]) -> None:
        for model in self._models:
            model.training |= model in freed and _any_trains(model.parameters())
            _set_training(model, freed)
        self._switched -= {module for module in freed if module.training}

    def _hook(self, frozen: set[nn.Module]) -> None:
        self._hooks.remove_all()
        self._hooked = frozen
        for module in (m for m in frozen if not isinstance(m, torch.jit.ScriptModule)):
            self._hooks.add(module.register_forward_pre_hook(_eval, prepend=True))

    def _apply(self, step: Step) -> None:
        for module in self._hooked:
            module.training = False


def _eval(module: nn.Module, inputs: Any) -> None:
    """Models that earlier releases pickled refer to this function by its name."""
    module.training = False


def _set_training(module: nn.Module, freed: set[nn.Module]) -> None:
    """Have these layers train again, unless the script has put what holds them in eval mode."""
    for child in module.children() if module.training and freed else ():
        child.training |= child in freed
        _set_training(child, freed)


def _is_scripted_norm(module: nn.Module) -> bool:
    return isinstance(module, ScriptModule) and hasattr(module, "running_mean")


def _any_trains(parameters: Iterable[Tensor]) -> bool:
    return any(parameter.requires_grad for parameter in parameters)


def _is_modal(module: nn.Module) -> bool:
    return is_normalisation(module) or isinstance(module, Dropout | nn.MultiheadAttention)


def _all_of(module: nn.Module) -> list[nn.Module]:
    """cuDNN has no backward pass in eval mode, and without dropout the mode changes nothing."""
    return [m for m in module.modules() if not isinstance(m, nn.RNNBase) or m.dropout]


def _modules_of(layer: Layer, models: list[dict[str, nn.Module]]) -> list[nn.Module]:
    named = [
        module
        for modules in models
        for name, module in modules.items()
        if layer in (name, module) or (isinstance(layer, type) and isinstance(module, layer))
    ]
    has_modes = any(_is_modal(inner) for module in named for inner in module.modules())
    if not has_modes and all(_any_trains(module.parameters()) for module in named):
        shown = type(layer).__name__ if isinstance(layer, nn.Module) else repr(layer)
        cause = "holds no normalisation or dropout layer" if named else "is not in the model"
        raise ValueError(
            f"FreezeLayers was given {shown}, which {cause}. Name such layers, a module that has "
            "some, or one whose parameters are frozen, as model.named_modules() does."
        )
    return named
