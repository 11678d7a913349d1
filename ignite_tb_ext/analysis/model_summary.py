"""A table of a model's layers."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ignite_tb_ext._checks import checked_module
from ignite_tb_ext._torch.batches import Keywords, call_model
from ignite_tb_ext._torch.modules import device_of, named_modules, unwrap
from ignite_tb_ext._torch.nested import is_packed, leaves, map_tensors
from ignite_tb_ext.analysis.dry_run import inference
from ignite_tb_ext.views.html import html_table

Shapes = list[tuple[int, ...]]

_COLUMNS = ("Layer", "Type", "Input", "Output", "Parameters", "Trains")


@dataclass(frozen=True)
class LayerSummary:
    """One call of one layer.

    Attributes:
        name: As in `model.named_modules()`.
        kind: The name of its class.
        input_shapes: The shapes of the tensors that it got. None if it was not called.
        output_shapes: The shapes of those that it returned, or None.
        parameters: How many numbers it has that no earlier row has counted.
        shared_parameters: How many an earlier row has counted: tied, or from an earlier call.
        trainable_parameters: How many of `parameters` require a gradient.
        trainable: Whether any of its parameters does, shared ones too.
    """

    name: str
    kind: str
    input_shapes: Shapes | None
    output_shapes: Shapes | None
    parameters: int
    shared_parameters: int
    trainable_parameters: int
    trainable: bool


@dataclass(frozen=True, repr=False)
class ModelSummary:
    """The result of `summary`. It prints as a table.

    Attributes:
        layers: In the order of their calls, and then those with parameters that were not called.
    """

    layers: list[LayerSummary]

    @property
    def parameters(self) -> int:
        """How many numbers the model has, each counted once."""
        return sum(layer.parameters for layer in self.layers)

    @property
    def trainable_parameters(self) -> int:
        return sum(layer.trainable_parameters for layer in self.layers)

    def __repr__(self) -> str:
        rows = [_COLUMNS, *map(_cells, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        template = "  ".join(f"{{:{a}{w}}}" for a, w in zip("<<<<><", widths, strict=True))
        heading, *lines = (template.format(*row).rstrip() for row in rows)
        return "\n".join([heading, "-" * len(heading), *lines, "-" * len(heading), self._totals()])

    def _repr_html_(self) -> str:
        rows = map(_cells, self.layers)
        return html_table(_COLUMNS, rows, caption=self._totals(), right=["Parameters"])

    def _totals(self) -> str:
        total, trainable = self.parameters, self.trainable_parameters
        return f"{total:,} parameters: {trainable:,} trainable, {total - trainable:,} frozen"


@dataclass
class _Call:
    module: nn.Module
    inputs: Shapes | None = None
    outputs: Shapes | None = None


def summary(model: nn.Module, /, *inputs: Any, **keywords: Any) -> ModelSummary:
    """Each layer's shapes and parameters, from one call of `model(*inputs, **keywords)`.

    A batch that is a dict may be the only input, and is given to the model as an evaluator would.
    A layer is a module without children, or with parameters of its own. One that is called twice
    has two rows. The call is in eval mode, on the model's device, and changes nothing.

    Examples:
        >>> summary(torch.nn.Sequential(model, torch.nn.ReLU()), torch.randn(8, 4))
        Layer  Type    Input   Output  Parameters  Trains
        -------------------------------------------------
        0      Linear  [8, 4]  [8, 3]          15  yes
        1      ReLU    [8, 3]  [8, 3]           0
        -------------------------------------------------
        15 parameters: 15 trainable, 0 frozen
    """
    checked_module("model", model)
    if not keywords and all(map(_is_shape, inputs)):
        raise TypeError(
            "summary needs what the model is called with, not its shape. Pass a batch, such as "
            "summary(model, torch.zeros(1, 3, 224, 224))."
        )
    model = unwrap(model)
    layers = _layers(model)
    calls = _calls(model, list(layers), inputs, keywords)
    called = {call.module for call in calls}
    calls += [_Call(layer) for layer, (_, owned) in layers.items() if owned and layer not in called]

    counted: set[Tensor] = set()
    rows = []
    for call in calls:
        name, owned = layers[call.module]
        new = [parameter for parameter in owned if parameter not in counted]
        counted.update(new)
        row = LayerSummary(
            name=name,
            kind=parametrize.type_before_parametrizations(call.module).__name__,
            input_shapes=call.inputs,
            output_shapes=call.outputs,
            parameters=_size(new),
            shared_parameters=_size(owned) - _size(new),
            trainable_parameters=_size([parameter for parameter in new if parameter.requires_grad]),
            trainable=any(parameter.requires_grad for parameter in owned),
        )
        rows.append(row)
    return ModelSummary(rows)


def _layers(model: nn.Module) -> dict[nn.Module, tuple[str, list[Tensor]]]:
    """The modules that get rows, with their names and the parameters that they stand for."""
    layers: dict[nn.Module, tuple[str, list[Tensor]]] = {}
    parts: set[nn.Module] = set()
    for name, module in named_modules(model).items():
        if module in parts:
            continue
        # These use their children's weights without a call, or hide their calls from hooks.
        is_whole = isinstance(module, nn.MultiheadAttention | torch.jit.ScriptModule)
        is_whole = is_whole or parametrize.is_parametrized(module)
        if is_whole:
            parts.update(module.modules())
        owned: list[Tensor] = list(module.parameters(recurse=is_whole))
        if owned or is_whole or next(module.children(), None) is None:
            layers[module] = name, owned
    return layers


def _calls(model: nn.Module, layers: list[nn.Module], inputs: Any, keywords: Any) -> list[_Call]:
    calls: list[_Call] = []
    waiting: list[_Call] = []

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(_Call(module, _shapes([args, kwargs])))
        waiting.append(calls[-1])

    def after(module: nn.Module, args: Any, output: Any) -> None:
        waiting.pop().outputs = _shapes(output)

    device = device_of(model)  # copies, since a layer may work in place
    inputs, keywords = map_tensors((inputs, keywords), lambda x: x.to(device=device, copy=True))
    with inference(model), ExitStack() as undo:
        # Without the transformer's fused path, and without compiling the hooks into the model.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and importing it is slow
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in layers:
            if not isinstance(layer, torch.jit.ScriptModule):
                undo.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                undo.enter_context(layer.register_forward_hook(after, always_call=True))
        if len(inputs) == 1 and isinstance(inputs[0], Mapping) and not keywords:
            output = call_model(model, Keywords(inputs[0]))
        else:
            output = model(*inputs, **keywords)
    if isinstance(model, torch.jit.ScriptModule):
        return [_Call(model, _shapes([inputs, keywords]), _shapes(output))]
    return calls


def _shapes(value: Any) -> Shapes:
    found = (leaf.data if is_packed(leaf) else leaf for _, leaf in leaves(value, is_packed))
    return [tuple(leaf.shape) for leaf in found if isinstance(leaf, Tensor)]


def _is_shape(value: Any) -> bool:
    numbers = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(number, int) for number in numbers)


def _size(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _cells(layer: LayerSummary) -> tuple[str, str, str, str, str, str]:
    def shown(shapes: Shapes | None) -> str:
        return "-" if shapes is None else " ".join(str(list(shape)) for shape in shapes)

    count, trains = f"{layer.parameters:,}", "yes" if layer.trainable else "no"
    if layer.shared_parameters:
        count = f"{count} + shared" if layer.parameters else "shared"
    elif not layer.parameters:
        trains = ""
    if 0 < layer.trainable_parameters < layer.parameters:
        trains = "partly"
    shapes = shown(layer.input_shapes), shown(layer.output_shapes)
    return layer.name or "(model)", layer.kind, *shapes, count, trains
