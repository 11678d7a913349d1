"""Copying state, and restoring it.

A `state_dict` will not do: loading one replaces an optimizer's groups and tensors, which schedulers
and master weights hold on to, and it leaves out gradients and hidden state. So everything is
restored in place, into the very objects that held it.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import Sampler

from ignite_tb_ext._compat.torch_compat import (
    MODULE_INTERNALS,
    MODULE_PARTS,
    NormWithStatistics,
    is_fsdp,
    own_parameters,
    same_version_afterwards,
    tensor_version,
)
from ignite_tb_ext._torch.batches import Device
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.rng import GENERATORS, generator_state, set_generator_state
from ignite_tb_ext.state.module_state import ModuleState
from ignite_tb_ext.state.own_changes import settle_own_changes
from ignite_tb_ext.state.walk import Node, Scope, Variable, assign, parts_in, refill, walk

_MOST_FROZEN_BYTES = 1 << 20
_MOST_BYTES = 64 << 20  # a larger tensor that no model holds is taken for data, and is not copied


class Snapshot(ExitStack):
    """Remembers what these objects hold, and on `close` restores it.

    Making one copies no tensor: see `copy_state` and `copy_weights`.

    Args:
        nodes: From `walk`.
        whole: Also restore the containers of data sets, which may be caches, and the tables of
            modules, such as their hooks.

    Attributes:
        weights: The parameters.
        tensors: The other tensors, such as buffers and hidden state, with their nodes.
        uncopied: The ids of those that `copy_state` has taken for data.
        keeps_decisions: Whether what a handler does on purpose stays: freezing a parameter, and
            loading weights, such as the best so far, with their running statistics.
    """

    def __init__(self, nodes: Iterable[Node], *, whole: bool = False) -> None:
        super().__init__()
        self.weights: list[Tensor] = []
        self.tensors: list[Node] = []
        self.uncopied: set[int] = set()
        self.keeps_decisions = False
        self._whole = whole
        self._states: dict[nn.Module, ModuleState] = {}
        self._kept: set[nn.Module] = set()  # those whose flags stay as they have become
        for node in nodes:
            self._add(node)
        self.modules = list(self._states)
        self._is_sharded = any(map(is_fsdp, self.modules))
        # A constraint may give a weight new data in the forward pass.
        plain: list[Tensor] = [weight for weight in self.weights if type(weight) is nn.Parameter]
        self._data = {p: (p.data, tensor_version(p), p.requires_grad) for p in plain}
        self._gradients = [(p.grad, p.grad.data) for p in plain if p.grad is not None]
        if not whole:
            self.callback(self._settle_own_changes)
        self.callback(self._restore_weights)

    @classmethod
    def of(cls, *models: Any) -> "Snapshot":
        """What a forward pass changes in these models and losses. It need not be closed."""
        snapshot = cls(walk({Scope.MODEL: enumerate(models)}))
        if snapshot.has_lazy_layers:
            return cls([])
        snapshot.copy_state()
        return snapshot

    @property
    def has_lazy_layers(self) -> bool:
        return any(map(is_lazy, (*self.weights, *(node.value for node in self.tensors))))

    def copy_state(self, device: Device = None, *, is_strict: bool = True) -> None:
        """Copy the values that a forward pass may change.

        If it `is_strict`, a change to a tensor that is too large to copy raises at the end.
        """
        if self.has_lazy_layers:
            raise RuntimeError(
                "The model has lazy layers, and initialising them cannot be undone. Call it on "
                "one batch before training."
            )
        for module in self.modules:
            if is_fsdp(module):  # FSDP keeps the root gathered after a forward
                self.push(partial(_reshard, module))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                self.copy(module.weight, device)  # a lookup renormalises it, in eval mode too
        for node in self.tensors:
            if isinstance(owner := node.parent and node.parent.value, NormWithStatistics):
                self._copy_unless_loaded(node.value, own_parameters(owner).values(), device)
            elif is_strict or not is_too_large(node.value):
                self._copy_or_check(node, device)
        for weight in filter(may_be_buffer, self._data):
            self._copy_unless_loaded(weight, [weight], device)

    def copy_weights(self) -> None:
        """Copy the weights, and set their gradients aside. The copies wait on the CPU."""
        loose = (node.value for node in self.tensors)
        for tensor in (*self.weights, *(t for t in loose if t.is_leaf and t.requires_grad)):
            self.copy(tensor, "cpu")
            self.callback(setattr, tensor, "grad", tensor.grad)
            if tensor.grad is not None:
                self.copy(tensor.grad, "cpu")
            tensor.grad = None

    def copy(self, tensor: Any, device: Device = None) -> None:
        if isinstance(tensor, Tensor):
            self.enter_context(same_version_afterwards(tensor))
        # A weight gets its memory back, whatever it has been given since, so that is the target.
        is_plain = type(tensor) is nn.Parameter and tensor.layout == torch.strided
        self.callback(put_back, tensor.data if is_plain else tensor, _copy(tensor, device))

    def _add(self, node: Node) -> None:
        value, is_content = node.value, node.scope is Scope.DATA and not _is_of_sampler(node)
        if node.kind == "module":
            self._states[value] = ModuleState.of(value)
            self.callback(self._restore_module, self._states[value])
        elif isinstance(value, GENERATORS):
            self.callback(set_generator_state, value, generator_state(value))
        elif isinstance(value, nn.Parameter):
            self.weights.append(value)
        elif node.kind == "leaf":
            is_row = self._whole and getattr(value, "ndim", 0) == 1  # such as a loader's order
            is_state = node.is_own and (not is_content or is_row)
            if is_state and isinstance(value, np.ndarray):
                self._copy_or_check(node, None)  # nothing says when numpy writes
            elif is_state and isinstance(value, Tensor):
                self.tensors.append(node)
        elif not node.is_own or node.kind == "code" or isinstance(value, tuple):
            return
        elif node.kind != "container":
            self.callback(_restore_parts, value, parts_in(value))
        elif self._whole or not is_content:
            self.callback(refill, value, dict(value) if isinstance(value, dict) else list(value))

    def _copy_or_check(self, node: Node, device: Device) -> None:
        if node.scope is not Scope.MODEL and is_too_large(node.value):
            self.callback(_require_unchanged, node, _sign_of(node.value))
            self.uncopied.add(id(node.value))
        else:
            self.copy(node.value, device)

    def _copy_unless_loaded(
        self, tensor: Tensor, weights: Iterable[Tensor], device: Device
    ) -> None:
        def restore() -> None:
            was_loaded = any(tensor_version(p) != self._data[p][1] for p in known)
            if not (self.keeps_decisions and was_loaded):
                put_back(tensor, value)

        value, known = _copy(tensor, device), [p for p in weights if p in self._data]
        self.callback(restore)

    def _settle_own_changes(self) -> None:
        written = {p for p, (_, was, _) in self._data.items() if tensor_version(p) != was}
        states = self._states.values()
        self._kept = settle_own_changes(states, self.weights, written, self.keeps_decisions)

    def _restore_module(self, before: ModuleState) -> None:
        """New hooks stay, unless they came with other parameters."""
        module, is_rebuilt = before.module, before.has_other_parameters
        if module.training != before.training:  # a scripted module keeps it elsewhere
            module.training = before.training
        if is_rebuilt and self.keeps_decisions:  # as pruning does
            return
        before.restore_attributes(keeps_flags=module in self._kept)
        # FSDP swaps the parameters by itself.
        parts = () if self.keeps_decisions or self._is_sharded else MODULE_PARTS
        before.restore_tables(MODULE_INTERNALS if self._whole or is_rebuilt else parts)
        if is_rebuilt and type(module) is not before.kind:  # as a parametrization does
            module.__class__ = before.kind

    def _restore_weights(self) -> None:
        for parameter, (data, _, requires_grad) in self._data.items():
            if data.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
                parameter.data = data
            if parameter.requires_grad != requires_grad and not self.keeps_decisions:
                parameter.requires_grad_(requires_grad)
        for gradient, data in self._gradients:  # `module.to` converts these too
            if (gradient.dtype, gradient.device) != (data.dtype, data.device):
                gradient.data = data


def put_back(tensor: Any, value: Any) -> None:
    """Through `.data`, so that a graph that has saved the tensor stays valid."""
    if isinstance(tensor, np.ndarray):
        if tensor.flags.writeable:
            np.copyto(tensor, value)
        return
    target = local_part(tensor)
    if target.layout != torch.strided or target.shape != value.shape:
        target.data = value.to(target.device)
    elif all(step or size <= 1 for step, size in zip(target.stride(), target.shape, strict=True)):
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(value)


def _copy(tensor: Any, device: Device) -> Any:
    if isinstance(tensor, np.ndarray):
        return tensor.copy()
    return local_part(tensor).detach().to(tensor.device if tensor.is_meta else device, copy=True)


def _is_of_sampler(node: Node) -> bool:
    return node.parent is not None and isinstance(node.parent.value, Sampler)


def _restore_parts(holder: Any, before: dict[str, Any]) -> None:
    now = parts_in(holder)
    for name in () if type(holder) is Variable else now.keys() - before.keys():
        (delattr if isinstance(holder, type) else object.__delattr__)(holder, name)
    for name, part in before.items():
        if now.get(name, now) is not part:
            assign(holder, name, part)


def may_be_buffer(weight: Tensor) -> bool:
    """Whether it is a small frozen parameter, which a forward pass may update, as a codebook."""
    is_frozen = type(weight) is nn.Parameter and not weight.requires_grad
    return is_frozen and weight.layout == torch.strided and _size_of(weight) <= _MOST_FROZEN_BYTES


def is_too_large(value: Any) -> bool:
    """Whether it is a tensor or an array that is taken for data, unless a model holds it."""
    return isinstance(value, Tensor | np.ndarray) and _size_of(value) > _MOST_BYTES


def _size_of(tensor: Any) -> int:
    return int(tensor.itemsize * (tensor.numel() if isinstance(tensor, Tensor) else tensor.size))


def _sign_of(tensor: Any) -> Any:
    is_tensor = isinstance(tensor, Tensor)
    return tensor_version(tensor) if is_tensor else tensor.flat[:: tensor.size >> 12].tobytes()


def _require_unchanged(node: Node, sign: Any) -> None:
    if _sign_of(node.value) != sign:
        raise RuntimeError(
            f"{node.key!r} was changed in place, and that cannot be undone: at over "
            f"{_MOST_BYTES >> 20} MiB it was taken for data. Make it a buffer of a module."
        )


def _reshard(module: Any, error: type[BaseException] | None, *_: object) -> None:
    if error is not None:  # it may have left a forward pass half done
        with suppress(AttributeError, RuntimeError):  # an older torch, or not the root
            module.reset_iter_state()
    module.reshard()
