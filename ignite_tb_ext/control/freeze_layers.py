"""Layers that stay in eval mode during training."""

from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine, Events
from torch import nn
from torch.utils.hooks import RemovableHandle

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.events import StepEvents
from ignite_tb_ext.engine.handler import attachments
from ignite_tb_ext.engine.modules import is_normalisation, named_modules

Layer = str | nn.Module | type[nn.Module]


class FreezeLayers(Control):
    """Keeps layers in eval mode during a run, whatever calls `model.train()`.

    Setting `requires_grad = False` does not stop batch norm from updating its running statistics.
    With this handler it does, for as long as the layer's parameters are frozen.

    Args:
        layers: More to keep in eval mode: names as in `model.named_modules()`, modules, or classes.
            Each stands for the normalisation and dropout layers in it. Parameters are not frozen.
        only: The name of the one network to act on.

    Example:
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
        self._rules: dict[nn.Module, Any] = {}
        self._hooks: list[RemovableHandle] = []

    def register(self, engine: Engine) -> None:
        # The hooks decide. This only lets handlers see the modes that the forward pass will have.
        self._on_step(engine, StepEvents.STEP_STARTED, lambda step: self._apply())
        self.listen(engine, Events.ITERATION_STARTED, self._hook, when=lambda _: not self._hooks)

    def unregister(self, engine: Engine) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def check(self, engine: Engine) -> None:
        super().check(engine)
        models = [named_modules(network.model) for network in self._networks(engine)]
        self._rules = {
            module: _eval_if_frozen
            for modules in models
            for module in modules.values()
            if isinstance(module, _compat.NormWithStatistics)
        }
        for layer in self.layers:
            self._rules |= dict.fromkeys(_modal_layers(layer, models), _eval)

    def _hook(self, engine: Engine) -> None:
        attachments(engine).before_return(self, lambda: self.unregister(engine))
        for module, rule in self._rules.items():
            self._hooks.append(module.register_forward_pre_hook(rule, prepend=True))

    def _apply(self) -> None:
        for module, rule in self._rules.items():
            rule(module, ())


# The hooks are plain functions, so that a model that has them can still be copied and pickled.
def _eval(module: nn.Module, inputs: Any) -> None:
    module.training = False


def _eval_if_frozen(module: nn.Module, inputs: Any) -> None:
    parameters = list(module.parameters(recurse=False))
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        module.training = False


def _modal_layers(layer: Layer, models: list[dict[str, nn.Module]]) -> list[nn.Module]:
    named = [
        module
        for modules in models
        for name, module in modules.items()
        if layer in (name, module) or (isinstance(layer, type) and isinstance(module, layer))
    ]
    found = [
        inner
        for module in named
        for inner in module.modules()
        if is_normalisation(inner) or isinstance(inner, _compat.Dropout | nn.MultiheadAttention)
    ]
    if not found:
        shown = type(layer).__name__ if isinstance(layer, nn.Module) else repr(layer)
        cause = "holds no normalisation or dropout layer" if named else "is not in the model"
        raise ValueError(
            f"FreezeLayers was given {shown}, which {cause}. Name such layers, or a module that "
            "has some, as model.named_modules() does."
        )
    return found
