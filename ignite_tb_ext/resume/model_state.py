"""A model's weights, and which of them are frozen."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.torch_compat import COMPILED_PREFIX, own_buffers
from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.modules import (
    bare_state_dict,
    named_modules,
    named_parameters,
    unwrap,
)
from ignite_tb_ext._torch.shapes import describe_mismatch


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


def load_weights(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load the weights that `saved` has. A buffer of another shape is left to `TrackedState`."""
    inner = unwrap(model)
    state = inner.state_dict()  # which keeps the layers' versions beside the values
    for key, present in list(state.items()):
        value = saved.get(bare := key.replace(COMPILED_PREFIX, ""))
        is_shaped = (
            isinstance(value, Tensor) and isinstance(present, Tensor) and not is_lazy(present)
        )
        if bare in saved and not (is_shaped and value.shape != present.shape):  # type: ignore[union-attr]
            state[key] = sharded_like(value, present)
        else:
            del state[key]
    inner.load_state_dict(state, strict=False)


def flags_of(model: nn.Module) -> dict[str, Any]:
    """What is frozen, and whether DDP's next forward pass takes rank 0's buffers."""
    frozen = [name for name, p in named_parameters(model).items() if not p.requires_grad]
    return {"frozen": frozen, "syncing": [m.require_forward_param_sync for m in _wrappers(model)]}


def set_flags(model: nn.Module, saved: Mapping[str, Any]) -> None:
    for name, parameter in named_parameters(model).items():
        can_train = parameter.is_floating_point() or parameter.is_complex()
        if can_train and not is_lazy(parameter):
            parameter.requires_grad_(name not in saved["frozen"])
    for wrapper, syncing in zip(_wrappers(model), saved["syncing"], strict=False):
        wrapper.require_forward_param_sync = syncing


def _wrappers(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
