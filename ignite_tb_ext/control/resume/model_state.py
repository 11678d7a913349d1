"""A model's weights, and what it carries from batch to batch beside them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ignite_tb_ext._torch.modules import (
    bare_state_dict,
    device_of,
    named_modules,
    named_parameters,
    unwrap,
)
from ignite_tb_ext._torch.nested import is_no_plain_container, leaves, map_tensors
from ignite_tb_ext._torch.shapes import describe_mismatch
from ignite_tb_ext._torch.torch_compat import COMPILED_PREFIX, own_buffers
from ignite_tb_ext.engine.isolation.snapshot import module_state


def require_match(name: str, model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Raise `ValueError` with the differences, unless the weights fit."""
    # A buffer may be hidden state, which starts empty or takes the shape of the batch.
    buffers = {
        f"{prefix}.{key}".lstrip(".")
        for prefix, module in named_modules(model).items()
        for key in own_buffers(module)
    }
    if mismatch := describe_mismatch(saved, bare_state_dict(model), ignore=buffers):
        raise ValueError(f"it is of another model than {name!r}: {mismatch}")


def load_weights(model: nn.Module, saved: Mapping[str, Any]) -> None:
    inner = unwrap(model)
    state = inner.state_dict()  # which keeps the layers' versions beside the values
    for key in state:
        state[key] = saved[key.replace(COMPILED_PREFIX, "")]
    inner.load_state_dict(state)


class Carried:
    """Buffers, tensors in plain attributes, numbers that have changed, and what is frozen.

    Numbers count only if the run has changed them, so that a setting edited in the script between
    two starts takes effect.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._first = {
            module: {k: v if _is_number(v) else Tensor for k, v in _attributes(module).items()}
            for module in named_modules(model).values()
        }
        self._began_on_cpu = self._scalars(on_cpu=True)

    def moved_scalars(self) -> list[str]:
        """A restart would leave these on the CPU, where a GPU's kernels round them otherwise."""
        return sorted(self._began_on_cpu & self._scalars(on_cpu=False))

    def state_dict(self) -> dict[str, Any]:
        modules = {}
        for name, module in named_modules(self._model).items():
            first = self._first.get(module, {})
            held = {
                key: value
                for key, value in _attributes(module).items()
                if not _is_number(value) or key not in first or first[key] != value
            }
            if held := held | own_buffers(module):
                modules[name] = map_tensors(held, Tensor.detach)
        frozen = [name for name, p in named_parameters(self._model).items() if not p.requires_grad]
        syncing = [wrapper.require_forward_param_sync for wrapper in self._wrappers()]
        return {"modules": modules, "frozen": frozen, "syncing": syncing}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        modules, device = named_modules(self._model), device_of(self._model)
        for name in saved["modules"].keys() & modules.keys():
            for key, value in saved["modules"][name].items():
                _put(modules[name], key, value, device)
        for name, parameter in named_parameters(self._model).items():
            can_train = parameter.is_floating_point() or parameter.is_complex()
            if can_train and not nn.parameter.is_lazy(parameter):
                parameter.requires_grad_(name not in saved["frozen"])
        # Whether DDP's next forward pass takes rank 0's buffers: while accumulating, it does not.
        for wrapper, syncing in zip(self._wrappers(), saved["syncing"], strict=False):
            wrapper.require_forward_param_sync = syncing

    def _scalars(self, *, on_cpu: bool) -> set[str]:
        return {
            f"{name}.{key}".lstrip(".")
            for name, module in named_modules(self._model).items()
            for key, value in vars(module).items()
            if isinstance(value, Tensor) and not value.ndim and value.is_cpu == on_cpu
        }

    def _wrappers(self) -> list[DistributedDataParallel]:
        return [m for m in self._model.modules() if isinstance(m, DistributedDataParallel)]


def _put(module: nn.Module, key: str, value: Any, device: torch.device | None) -> None:
    present = getattr(module, key, None)
    if isinstance(present, Tensor):
        if nn.parameter.is_lazy(present):
            return  # loading the weights gives it its shape
        if isinstance(value, Tensor) and value.shape == present.shape and present.is_contiguous():
            present.detach().copy_(value)
            return
    setattr(module, key, map_tensors(value, lambda tensor: tensor.to(device, copy=True)))


def _attributes(module: nn.Module) -> dict[str, Any]:
    """That part of its state which a safe load accepts."""
    state = module_state(module).items()
    return {key: value for key, value in state if _is_number(value) or _is_tensors(value)}


def _is_number(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float)


def _is_tensors(value: Any) -> bool:
    """Tensors that are no weights, in plain containers."""
    found = [leaf for _, leaf in leaves(value, is_no_plain_container) if not _is_number(leaf)]
    return bool(found) and all(type(leaf) is Tensor for leaf in found)
