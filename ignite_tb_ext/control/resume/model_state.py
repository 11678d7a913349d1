"""A model's weights, and what it carries from batch to batch beside them."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ignite_tb_ext._torch.distributed import is_sharded, sharded_like
from ignite_tb_ext._torch.modules import (
    bare_state_dict,
    device_of,
    named_modules,
    named_parameters,
    unwrap,
)
from ignite_tb_ext._torch.nested import is_no_plain_container, leaves, map_tensors, tensors_in
from ignite_tb_ext._torch.shapes import describe_mismatch
from ignite_tb_ext._torch.torch_compat import COMPILED_PREFIX, own_buffers
from ignite_tb_ext.engine.isolation.snapshot import module_state


def require_match(
    name: str, model: nn.Module, saved: Mapping[str, Any], left_out: Collection[str]
) -> None:
    """Raise `ValueError` with the differences, unless the weights fit."""
    # A buffer may be hidden state, which starts empty or takes the shape of the batch.
    buffers = {
        f"{prefix}.{key}".lstrip(".")
        for prefix, module in named_modules(model).items()
        for key in own_buffers(module)
    }
    present = {key: value for key, value in bare_state_dict(model).items() if key not in left_out}
    if mismatch := describe_mismatch(saved, present, ignore=buffers):
        raise ValueError(f"it is of another model than {name!r}: {mismatch}")


def load_weights(
    model: nn.Module, saved: Mapping[str, Any], carried: "Carried", its_state: Mapping[str, Any]
) -> None:
    """Those that `saved` has, and then what this rank's model carries."""
    carried.shape_buffers(its_state)
    inner = unwrap(model)
    state = inner.state_dict()  # which keeps the layers' versions beside the values
    for key, present in list(state.items()):
        if (bare := key.replace(COMPILED_PREFIX, "")) in saved:
            state[key] = sharded_like(saved[bare], present)
        else:
            del state[key]
    inner.load_state_dict(state, strict=False)
    carried.load_state_dict(its_state)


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
        off_cpu = [
            f"{name}.{key}"
            for name, held in modules.items()
            for key, value in held.items()
            if isinstance(value, Tensor) and not value.is_cpu
        ]
        return {"modules": modules, "frozen": frozen, "syncing": syncing, "off_cpu": off_cpu}

    def shape_buffers(self, saved: Mapping[str, Any]) -> None:
        """A buffer may be hidden state, which starts empty or takes the shape of the batch."""
        modules, device = named_modules(self._model), device_of(self._model)
        for name in saved["modules"].keys() & modules.keys():
            for key, buffer in own_buffers(modules[name]).items():
                value = saved["modules"][name].get(key, buffer)
                if not _fits(value, buffer) and (buffer is None or not is_lazy(buffer)):
                    setattr(modules[name], key, _copied(value, device))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        modules, device = named_modules(self._model), device_of(self._model)
        held = [(list(m.parameters(recurse=False)), module_state(m)) for m in modules.values()]
        uses = Counter(map(_memory_of, tensors_in(held)))
        for name in saved["modules"].keys() & modules.keys():
            for key, value in saved["modules"][name].items():
                present: Any = getattr(modules[name], key, None)
                was_off_cpu = f"{name}.{key}" in saved["off_cpu"]
                has_moved = was_off_cpu and isinstance(present, Tensor) and present.is_cpu
                if _fits(value, present) and not (has_moved and device != present.device):
                    _put(modules[name], key, value, is_shared=uses[_memory_of(present)] > 1)
                elif not is_lazy(present):
                    setattr(modules[name], key, _copied(value, device))
        for name, parameter in named_parameters(self._model).items():
            can_train = parameter.is_floating_point() or parameter.is_complex()
            if can_train and not is_lazy(parameter):
                parameter.requires_grad_(name not in saved["frozen"])
        # Whether DDP's next forward pass takes rank 0's buffers: while accumulating, it does not.
        for wrapper, syncing in zip(self._wrappers(), saved["syncing"], strict=False):
            wrapper.require_forward_param_sync = syncing

    def _wrappers(self) -> list[DistributedDataParallel]:
        return [m for m in self._model.modules() if isinstance(m, DistributedDataParallel)]


def _fits(value: Any, present: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(present, Tensor)) or is_lazy(present):
        return False
    is_dense = present.layout == value.layout == torch.strided and 0 not in present.stride()
    return is_dense and (value.shape, value.dtype) == (present.shape, present.dtype)


def _put(module: nn.Module, key: str, value: Tensor, *, is_shared: bool) -> None:
    """In place, since others may hold the tensor; but never into the memory of another one.

    The old `spectral_norm` starts with its `weight` in the memory of `weight_orig`.
    """
    present = getattr(module, key)
    value = sharded_like(value, present).to(present.device)
    if not is_shared:
        present.detach().copy_(value)
    elif not torch.equal(present, value):
        setattr(module, key, value.clone())


def _copied(value: Any, device: torch.device | None) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device, copy=True))


def _memory_of(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not is_lazy(tensor) and not is_sharded(tensor)
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)


def _attributes(module: nn.Module) -> dict[str, Any]:
    """That part of its state which a safe load accepts."""
    state = module_state(module).items()
    return {key: value for key, value in state if _is_number(value) or _is_tensors(value)}


def _is_number(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float)


def _is_tensors(value: Any) -> bool:
    """Tensors that are no weights, in plain containers."""
    if is_no_plain_container(value):
        return type(value) is Tensor
    found = [leaf for _, leaf in leaves(value, is_no_plain_container) if not _is_number(leaf)]
    return bool(found) and all(type(leaf) is Tensor for leaf in found)
