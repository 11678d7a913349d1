"""Looking at a model's activations for one step, without changing what it computes."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized
from torch.utils.module_tracker import ModuleTracker

from ignite_tb_ext._compat.torch_compat import (
    NormWithStatistics,
    all_modules,
    is_compiled,
    own_children,
    own_parameters,
)
from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext._torch.devices import read_scalars
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.hooks import Hooks, is_observed
from ignite_tb_ext._torch.modules import named_modules, named_parameters, unwrap
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.pieces import pieces
from ignite_tb_ext.observe.support.functional_activations import activations_behind

_RECTIFIERS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish)
_KINDS: dict[Any, str] = {_RECTIFIERS: "relu", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_RECTIFIER_NAME = re.compile("[RG]ELU|SiLU|Swish|Mish", re.IGNORECASE)  # as in NewGELUActivation
_CHANNELS_FIRST = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(NormWithStatistics, nn.GroupNorm),
)
_FLAT = 0.98  # of tanh's range: beyond it, the slope is under 4% of its greatest
_FAINT = -0.01  # a leaky or smooth rectifier still passes a signal below this
_FORMULA = 12  # the most operations in a row that an activation is written with
_PHASE = ModuleTracker()  # never entered: it only says whether this is a backward pass


class LayerStats(NamedTuple):
    """What one layer put out in one step.

    Attributes:
        where: The activation's module. For a function, or a module that serves several layers,
            the layer before it.
        after: The layer with weights that feeds it, if any.
        mean: Of all values.
        std: Of all values.
        samples: The length of the batch.
        active: After a rectifier, for each unit (a feature or a channel) whether it ever fired.
        saturated_share: After a tanh or a sigmoid, the share of values at its flat ends.
        is_hidden: Whether another layer with weights comes later.
        values: How many it put out.
    """

    where: str
    after: str | None
    mean: float
    std: float
    samples: int
    active: Tensor | None
    saturated_share: float | None
    is_hidden: bool
    values: int = 0


@dataclass
class _Site:
    """One place in the forward pass. A layer that runs in a loop adds to it."""

    position: int
    count: int
    samples: int
    mean: Tensor
    squares: Tensor  # the sum of the squared deviations
    saturated: Tensor | None  # how many values are
    active: Tensor | None

    def add(self, other: "_Site") -> None:
        count, shift = self.count + other.count, other.mean - self.mean
        self.mean += shift * (other.count / count)
        self.squares += other.squares + shift.square() * (self.count * other.count / count)
        self.position, self.count = other.position, count
        if self.saturated is not None and other.saturated is not None:
            self.saturated += other.saturated
        if self.active is not None and other.active is not None:
            same = self.active.shape == other.active.shape
            self.active = self.active | other.active if same else other.active


class ActivationProbe:
    """Hooks a model until `finish`, which reads what they saw.

    Activations that are modules are hooked. Those that are functions (`F.relu`, `torch.tanh`,
    `F.gelu`) are found in the autograd graph, which keeps their outputs or inputs anyway.

    Args:
        model: The network.
        outputs: Whether to measure the outputs of layers with weights too.
    """

    def __init__(self, model: nn.Module, *, outputs: bool) -> None:
        self._outputs = outputs
        self._modules = named_modules(model)
        self._names = {module: name for name, module in self._modules.items()}
        self._model = model
        self._sites: dict[tuple[str | None, str | None, str], _Site] = {}  # module, after, kind
        self._layers_run = 0
        self._latest: str | None = None
        self._walked: set[Any] = set()
        self._hooked: set[Any] = set()
        self._error: Exception | None = None
        self._hooks = Hooks()
        for module in dict.fromkeys(_hookable(model)):
            if _kind_of(module):
                self._hooks.add(module.register_forward_hook(partial(self._call, self._activation)))
            elif own_parameters(module) or is_parametrized(module):
                self._hooks.add(module.register_forward_pre_hook(partial(self._call, self._enter)))
                self._hooks.add(module.register_forward_hook(partial(self._call, self._layer)))

    def remove(self) -> None:
        self._hooks.remove_all()
        self._walked.clear()
        self._hooked.clear()

    def finish(self) -> dict[str, LayerStats]:
        """The statistics by module name; without a module, by `<layer before>.<kind>`."""
        self.remove()
        if self._error is not None:
            raise self._error
        sites = self._sites.values()
        scalars = (x for site in sites for x in (site.mean, site.squares, site.saturated))
        numbers = iter(read_scalars([scalar for scalar in scalars if scalar is not None]))
        active = iter(_on_cpu([site.active for site in sites if site.active is not None]))
        modules = [module for module, _, _ in self._sites]
        found = {}
        for (module, after, kind), site in self._sites.items():
            mean, squares = next(numbers), next(numbers)
            if module is not None and modules.count(module) == 1:
                where = label = module
            else:
                where = (module if after is None else after) or ""
                label = f"{where}.{kind}".lstrip(".")
            found[label] = LayerStats(
                where,
                after,
                mean,
                (squares / site.count) ** 0.5,
                site.samples,
                None if site.active is None else next(active),
                None if site.saturated is None else next(numbers) / site.count,
                site.position < self._layers_run,
                site.count,
            )
        return found

    @cached_property
    def _owners(self) -> dict[Tensor, str]:
        return {weight: layer_of(name) for name, weight in named_parameters(self._model).items()}

    def _call(self, action: Callable[..., None], *arguments: Any) -> None:
        """A hook that never raises into the forward pass."""
        # Activation checkpointing runs layers again in the backward pass.
        if not torch.compiler.is_compiling() and not _PHASE.is_bw and is_observed():
            try:
                action(*arguments)
            except Exception as error:
                self._error = error

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        for kind, parameter, values in activations_behind(inputs, self._walked, self._hooked):
            after = self._owners.get(parameter)
            # Gates are meant to saturate, and only some devices' kernels show them.
            if after is not None and not isinstance(self._modules[after], nn.RNNBase):
                self._measure(None, after, kind, values)

    def _layer(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._latest = self._names[module]
        self._layers_run += 1
        values = next(tensors_in(output), None) if self._outputs else None
        if values is not None:
            self._measure(self._latest, None, "", values)

    def _activation(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not isinstance(output, Tensor):
            return
        # One that is written as a formula may have a tanh or a sigmoid in it.
        before = {tensor.grad_fn for tensor in tensors_in(inputs)}
        inner = nodes_behind([output.grad_fn], lambda node: node not in before, reach=_FORMULA)
        self._hooked.update([output.grad_fn, *(inner if before else ())])
        self._measure(self._names[module], self._latest, _kind_of(module), output)

    def _measure(self, module: str | None, after: str | None, kind: str, values: Tensor) -> None:
        if not values.is_floating_point() or values.is_nested or values.layout != torch.strided:
            return
        if not values.ndim or not values.numel():
            return
        values, active = local_part(values).detach(), None
        if kind == "relu":
            others = self._other_dimensions(values, after)
            active = (values.amax(others) > 0) | (values.amin(others) < _FAINT)
            active = active.flatten()
        for piece in pieces(values):  # a language model's logits take gigabytes
            moments = _moments(piece, kind)
            site = _Site(self._layers_run, piece.numel(), values.shape[0], *moments, active)
            if self._sites.setdefault((module, after, kind), site) is not site:
                self._sites[module, after, kind].add(site)

    def _other_dimensions(self, values: Tensor, after: str | None) -> list[int]:
        """All dimensions but the one that runs over the units.

        An empty list means all, to torch.
        """
        layer = None if after is None else self._modules[after]
        if isinstance(layer, nn.Linear) and values.shape[1:].numel() == layer.out_features > 1:
            return [0]  # its output may have been unflattened
        channels = isinstance(layer, _CHANNELS_FIRST) or (
            values.ndim > 3 and not isinstance(layer, nn.Linear | nn.LayerNorm)
        )
        if isinstance(layer, nn.LayerNorm) and type(layer).forward is not nn.LayerNorm.forward:
            channels = values.ndim > 3 and values.shape[1:2] == layer.normalized_shape  # timm's 2d
        units = 1 if channels else max(values.ndim - 1, 1)
        return [dimension for dimension in range(values.ndim) if dimension != units]


def _on_cpu(masks: list[Tensor]) -> Sequence[Tensor]:
    """The masks on the CPU, in one read if they are on an accelerator."""
    if all(mask.is_cpu for mask in masks):
        return masks
    joined = torch.cat([mask.to(masks[0].device) for mask in masks])
    return torch.split(joined.cpu(), [len(mask) for mask in masks])


def _moments(values: Tensor, kind: str) -> tuple[Tensor, Tensor, Tensor | None]:
    values = values.float()
    mean, flat = values.mean(), None
    if kind in ("tanh", "sigmoid"):
        flat = (values if kind == "tanh" else 2 * values - 1).abs().gt_(_FLAT).sum()
    return mean, (values - mean).square_().sum(), flat


def layer_of(parameter: str) -> str:
    """The name of the layer that a parameter belongs to, also under spectral normalisation."""
    return f".{parameter}".rpartition(".")[0].partition(".parametrizations.")[0][1:]


def compiled_parts(model: nn.Module) -> list[str]:
    """The outermost modules that hooks cannot see into. `""` is the whole model."""
    compiled = set(map(unwrap, filter(is_compiled, all_modules([model]))))
    found = (
        [n for n, module in named_modules(model).items() if module in compiled] if compiled else []
    )
    return [n for n in found if n == "" or not {"", n.rpartition(".")[0]} & set(found)]


def _hookable(module: nn.Module) -> Iterator[nn.Module]:
    # A hook in or on an encoder layer would turn off its fused path, which rounds differently.
    # What a parametrization puts out is a weight.
    passed_over = isinstance(module, (nn.TransformerEncoderLayer, ParametrizationList))
    if not passed_over and not is_compiled(module):
        yield module
        for child in own_children(module).values():
            yield from _hookable(child)


def _kind_of(module: nn.Module) -> str:
    is_bare = not (own_children(module) or own_parameters(module))
    other = "relu" if is_bare and _RECTIFIER_NAME.search(type(module).__name__) else ""
    return next((kind for types, kind in _KINDS.items() if isinstance(module, types)), other)
