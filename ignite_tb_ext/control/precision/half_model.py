"""A model held in half precision that still takes and returns fp32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ignite_tb_ext._compat.torch_compat import BatchNorm
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext._torch.modules import device_of, flatten_recurrent, is_normalisation, unwrap
from ignite_tb_ext._torch.nested import map_tensors
from ignite_tb_ext.engine.network import IS_HALVED

_NESTS = "use_nested_tensor"  # of `nn.TransformerEncoder`


@dataclass
class _Cast:
    """Hooks that convert floating tensors of at least `ndim` dimensions. Timesteps have one."""

    dtype: torch.dtype
    ndim: int = 0

    def __call__(self, tensor: Tensor) -> Tensor:
        is_cast = tensor.is_floating_point() and tensor.ndim >= self.ndim
        return tensor.to(self.dtype) if is_cast else tensor

    def inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors((args, kwargs), self)

    def output(self, module: nn.Module, args: Any, output: Any) -> Any:
        return map_tensors(output, self)


class _Autocast:
    """Hooks that give an evaluator the autocast that training has, for fp32 made on the way."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._open: list[torch.autocast] = []

    def enter(self, module: nn.Module, args: Any) -> None:
        if not module.training and not torch.compiler.is_compiling():
            device = device_of(module)
            self._open.append(torch.autocast(device.type if device else "cpu", self.dtype))
            self._open[-1].__enter__()

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._open:
            self._open.pop().__exit__(None, None, None)

    def leave_all(self) -> None:
        while self._open:
            self._open.pop().__exit__(None, None, None)


@dataclass(init=False, eq=False, repr=False)
class HalfModel:
    """Converts a model's weights in place, except for its normalisation layers, until `restore`.

    Buffers stay in fp32: rotary frequencies or a noise schedule would not bear rounding.
    A copy or a pickle of the model meanwhile is an ordinary one in fp32, without the hooks.
    """

    # The exact values of what has no master: weights that no optimizer holds.
    originals: dict[Tensor, Tensor]

    def __init__(self, model: nn.Module, dtype: torch.dtype, *, takes_targets: bool) -> None:
        self._model, self._dtype = unwrap(model), dtype
        self._hooks = Hooks()
        self.originals = {}
        half, full = _Cast(dtype), _Cast(torch.float32)
        unrounded = {part for module in self._model.modules() for part in _beside_buffers(module)}
        for module in self._model.modules():
            if is_normalisation(module):
                if not isinstance(module, BatchNorm):  # which takes mixed types everywhere
                    self._hook(module, full, half)
            elif module in unrounded:
                self._hook(module, full, None)
            elif next(module.parameters(recurse=False), None) is not None:
                self._convert(module)
                # Targets must not be rounded; autocast deals with the inputs beside them.
                if not (takes_targets and module is self._model):
                    has_layers = next(module.children(), None) is not None
                    self._hook(module, _Cast(dtype, 2 * has_layers), None)
        # With hooks, its layers would refuse the nested tensor that it makes of a padded batch.
        self._encoders = [m for m in self._model.modules() if getattr(m, _NESTS, False)]
        for encoder in self._encoders:
            setattr(encoder, _NESTS, False)
        flatten_recurrent(self._model)
        self._hook(self._model, None, full)
        autocast = self._autocast = _Autocast(dtype)
        self._hooks.add(self._model.register_forward_pre_hook(autocast.enter))
        self._hooks.add(self._model.register_forward_hook(autocast.leave, always_call=True))

    def leave_autocast(self) -> None:
        """Ctrl-C in a forward pass skips even the hooks that are always called."""
        self._autocast.leave_all()

    def restore(self) -> None:
        """Back to fp32, with the exact values of all that has not changed meanwhile."""
        self.leave_autocast()
        self._hooks.remove_all()
        for encoder in self._encoders:
            setattr(encoder, _NESTS, True)
        for parameter, original in self.originals.items():
            parameter.grad = None
            parameter.data = reconciled(original, parameter.data)
            for mark in (IS_HALVED, "__reduce_ex__", "__deepcopy__"):
                del vars(parameter)[mark]
        flatten_recurrent(self._model)

    def _convert(self, module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            if parameter.dtype == torch.float32:
                self.originals[parameter] = parameter.data.cpu()
                parameter.grad = None
                parameter.data = parameter.data.to(self._dtype)
                vars(_copied_in_fp32(parameter))[IS_HALVED] = True

    def _hook(self, module: nn.Module, before: _Cast | None, after: _Cast | None) -> None:
        if before is not None:
            self._hooks.add(module.register_forward_pre_hook(before.inputs, with_kwargs=True))
        if after is not None:
            self._hooks.add(module.register_forward_hook(after.output))


def _beside_buffers(module: nn.Module) -> list[nn.Module]:
    """The parts of a layer that may combine weights with fp32 buffers, as spectral norm does."""
    parts = [module, *module.parametrizations.modules()] if is_parametrized(module) else [module]  # type: ignore[union-attr]
    buffers = (buffer for part in parts for buffer in part.buffers(recurse=False))
    weights = (weight for part in parts for weight in part.parameters(recurse=False))
    has_both = any(b.dtype == torch.float32 for b in buffers) and next(weights, None) is not None
    own = list(module.parameters())  # such as the fixed frequencies of Fourier features
    is_table = bool(own) and all(p.ndim == 1 and not p.requires_grad for p in own)
    return parts if has_both or is_table else []


def _copied_in_fp32(tensor: Tensor) -> Tensor:
    """pickle and deepcopy look their methods up on the instance."""

    def widened(*_: object) -> Tensor:
        return nn.Parameter(tensor.detach().to(torch.float32, copy=True), tensor.requires_grad)

    vars(tensor)["__deepcopy__"] = widened
    vars(tensor)["__reduce_ex__"] = lambda protocol: widened().__reduce_ex__(protocol)
    return tensor


def reconciled(precise: Tensor, rounded: Tensor) -> Tensor:
    """`precise` wherever `rounded` is still its rounding; elsewhere `rounded`, which is newer."""
    if precise.shape != rounded.shape:
        return rounded.to(precise.dtype)
    precise = precise.to(rounded.device)
    return torch.where(precise.to(rounded.dtype) == rounded, precise, rounded.to(precise.dtype))
