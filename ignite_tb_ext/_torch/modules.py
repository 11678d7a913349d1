"""Looking into models: names that do not depend on wrappers, and kinds of layers."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.torch_compat import (
    COMPILED_PREFIX,
    NormWithStatistics,
    all_modules,
    execution_device,
    own_children,
    own_parameters,
    wrapped_module,
)
from ignite_tb_ext._torch.dtensors import device_in_use

_NORMALISATION = (
    NormWithStatistics,
    nn.LayerNorm,
    nn.GroupNorm,
    nn.RMSNorm,
    nn.LocalResponseNorm,
)
_PARALLEL = (DistributedDataParallel, nn.DataParallel)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any nesting of DDP, `torch.compile` and checkpoint wrappers."""
    if isinstance(module, _PARALLEL):
        return unwrap(module.module)
    inner = wrapped_module(module)
    return module if inner is None else unwrap(inner)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every module once, under the name that it has without wrappers."""
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str) -> None:
        module = unwrap(module)
        if module not in found:
            found[module] = name
            for child_name, child in own_children(module).items():
                visit(child, f"{name}.{child_name}" if name else child_name)

    visit(model, "")
    return {name: module for module, name in found.items()}


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter once (tied ones too), under the name that it has without wrappers."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in named_modules(model).items():
        for name, parameter in own_parameters(module).items():
            found.setdefault(id(parameter), (f"{prefix}.{name}" if prefix else name, parameter))
    return dict(found.values())


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Every buffer, under the name that it has without wrappers."""
    return {
        name: buffer
        for prefix, module in named_modules(model).items()
        for name, buffer in module.named_buffers(prefix, recurse=False)
    }


def bare_state_dict(model: nn.Module, *, keep_vars: bool = False) -> dict[str, Any]:
    """The model's `state_dict`, under the keys that it has without wrappers."""
    inner = unwrap(model)  # whose own `state_dict` may take no arguments
    state = inner.state_dict(keep_vars=True) if keep_vars else inner.state_dict()
    for key in list(state):  # in place, which keeps the layers' versions that go with it
        state[key.replace(COMPILED_PREFIX, "")] = state.pop(key)
    return state


@contextmanager
def eval_mode(model: nn.Module, *, grad: bool = False) -> Iterator[None]:
    """Eval mode, with autograd on or off. Afterwards each module has the mode that it had."""
    modes = modes_of(model)
    cudnn = torch.backends.cudnn.enabled
    # cuDNN refuses a backward pass through a recurrent layer that ran in eval mode.
    without_cudnn = grad and any(isinstance(module, nn.RNNBase) for module in modes)
    model.eval()
    try:
        if without_cudnn:
            torch.backends.cudnn.enabled = False
        with torch.set_grad_enabled(grad):
            yield
    finally:
        if without_cudnn:
            torch.backends.cudnn.enabled = cudnn
        set_modes(model, modes)


def modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def set_modes(model: nn.Module, modes: Mapping[nn.Module, bool]) -> None:
    model.train(modes[model])  # modules may override `train` to do more than set the flag
    for module, training in modes.items():
        if module.training != training:
            module.training = training


def is_normalisation(module: nn.Module) -> bool:
    """Torch's normalisation layers, and home-made ones that go by such a name (`LlamaRMSNorm`).

    One may hold an activation, but no layer with weights.
    """
    if isinstance(module, _NORMALISATION):
        return True
    name = module.original_name if isinstance(module, ScriptModule) else type(module).__name__
    children = list(module.children())
    if name.rstrip("123d").endswith("Norm") and not children:
        return True
    own = list(module.parameters(recurse=False)) if re.search("Norm(?![a-z])", name) else []
    are_scales = all(not is_lazy(p) and max(p.shape, default=1) == p.numel() for p in own)
    return bool(own) and are_scales and len(own) == len(list(module.parameters()))


def time_first_layers(*models: nn.Module) -> list[nn.Module]:
    """The layers that take their input's first dimension for time."""
    return [layer for layer in all_modules(models) if getattr(layer, "batch_first", True) is False]


def resettable(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that have a `reset()`, for their hidden state.

    That of timm's heads needs arguments, and that of a metric from torchmetrics clears its sums.
    """
    model = unwrap(model)
    if hasattr(model, "metric_state"):
        return []
    with suppress(AttributeError, TypeError, ValueError):
        inspect.signature(model.reset).bind()  # type: ignore[arg-type]
        return [model]
    return [layer for child in model.children() for layer in resettable(child)]


def flatten_recurrent(model: nn.Module) -> None:
    """Put each recurrent layer's weights in one block again, as cuDNN needs after new `.data`."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def device_of(model: nn.Module) -> torch.device | None:
    """Where the model's inputs go: where its first parameter or buffer is used."""
    return next(_devices_in_use(model), None)


def compute_device(model: nn.Module) -> torch.device:
    """The first accelerator that any part of the model runs on, or else the CPU."""
    return next((d for d in _devices_in_use(model) if d.type != "cpu"), torch.device("cpu"))


def _devices_in_use(model: nn.Module) -> Iterator[torch.device]:
    """Offloading keeps a tensor on the CPU (FSDP2) or nowhere (`device_map`) until it is used."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_meta:
            yield next(filter(None, map(execution_device, model.modules())), tensor.device)
        else:
            yield device_in_use(tensor)


def named_models(models: nn.Module | Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """A handler's `models` argument, by name."""
    named = dict(models) if isinstance(models, Mapping) else {"model": models}
    if not named or not all(isinstance(model, nn.Module) for model in named.values()):
        raise TypeError(
            f"models must be a module or a dict of modules by name, got {type(models).__name__}. "
            "Pass models=model, or models={'encoder': encoder, 'decoder': decoder}."
        )
    for model in named.values():
        refuse_fsdp1(model)
    return named


def refuse_fsdp1(model: nn.Module) -> None:
    """Raise for FSDP1.

    Its parameters are plain tensors that hold one rank's shard, and nothing says so.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(m, fsdp.FullyShardedDataParallel) for m in model.modules()):
        raise TypeError(
            "FullyShardedDataParallel (FSDP1) is not supported: norms, clipping and histograms "
            "would be those of one rank's shard. Use FSDP2, which is fully_shard(model)."
        )


def is_container(model: nn.Module) -> bool:
    """Whether it only holds modules, and cannot be called."""
    return not isinstance(model, ScriptModule) and type(model).forward is nn.Module.forward


def called_modules(model: nn.Module) -> list[nn.Module]:
    """The model; of a mere container, its modules."""
    return list(model.children()) if is_container(model) else [model]
