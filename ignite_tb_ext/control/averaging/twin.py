"""A model of its own that holds the averaged weights."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ignite_tb_ext._torch.devices import at_least_fp32
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext._torch.modules import (
    flatten_recurrent,
    named_buffers,
    named_modules,
    named_parameters,
    unwrap,
)
from ignite_tb_ext._torch.nested import leaves, map_tensors, tensors_in
from ignite_tb_ext.control.averaging.folding import may_be_folded, unfold
from ignite_tb_ext.engine.isolation.hidden_state import reset_hidden_state
from ignite_tb_ext.engine.task import ORIGINALS
from ignite_tb_ext.state.own_changes import has_hooked_itself
from ignite_tb_ext.state.walk import ATOMS, Scope, module_state, refill, walk


class Twin:
    """A copy of a model, in eval mode and at least fp32, without wrappers or this library's hooks.

    Args:
        live: The model that is trained.
        before_use: Under `watch`, called before any of the copy's modules runs or is saved.
    """

    def __init__(self, live: nn.Module, before_use: Callable[[], None]) -> None:
        self._live, self._before_use, self._hooks = unwrap(live), before_use, Hooks()
        if any(map(is_sharded, self._live.parameters())):
            raise RuntimeError(
                "FSDP cannot copy a model. Call copy_to_model() on every rank when training is "
                "over, which puts the average into the sharded model itself."
            )
        self.model = self._copy()
        ORIGINALS[self.model] = live

    def show(self, live: Mapping[str, Tensor], means: Mapping[str, Tensor], *, anew: bool) -> None:
        """Make it what a new model with these weights and buffers would be.

        Args:
            live: The live weights.
            means: The averages, whose memory it shares if it can.
            anew: Whether to copy what is not averaged too, such as frozen weights.
        """
        if _outline(self._live) != _outline(self.model):  # it has been pruned, say
            fresh, anew = self._copy(), True
            self.model.__class__ = type(fresh)
            refill(vars(self.model), vars(fresh))
            self.unwatch()
            self.watch()
        own, originals = named_modules(self.model), named_modules(self._live)
        folds = may_be_folded(self.model) or may_be_folded(self._live)
        for name, module in own.items():
            _copy_attributes(originals[name], module)
        if anew or folds:
            self._set({n: widened(weight) for n, weight in live.items() if folds or n not in means})
        unfold(self.model)
        self._set({name: mean.clone() for name, mean in means.items()} if folds else means)
        self.model.eval()
        reset_hidden_state(self.model)
        flatten_recurrent(self.model)

    def watch(self) -> None:
        """Have `before_use` called, from now on."""

        def hook(*_: Any) -> None:
            if not torch.compiler.is_compiling():
                self._before_use()

        for module in () if self._hooks else self.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.add(module.register_forward_pre_hook(hook, prepend=True))
                self._hooks.add(module.register_state_dict_pre_hook(hook))

    def unwatch(self) -> None:
        """Leave a plain model, which can be scripted or exported."""
        self._hooks.remove_all()

    def _set(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in (named_parameters(self.model) | named_buffers(self.model)).items():
            if name in values:
                tensor.data = values[name].to(tensor.device)

    def _copy(self) -> nn.Module:
        # A hidden state that still has its graph cannot be copied as it is.
        parts = walk({Scope.MODEL: [("model", self._live)]})
        carried = (node.value for node in parts if isinstance(node.value, Tensor))
        memo = {id(tensor): tensor.detach().clone() for tensor in carried if not tensor.is_leaf}
        model = copy.deepcopy(self._live, memo)
        if any(weight.element_size() == 2 for weight in model.parameters()):
            model.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.grad = None
            tensor.data = widened(tensor)
        return model


def widened(tensor: Tensor) -> Tensor:
    """A copy in at least fp32."""
    wide = at_least_fp32(tensor.detach())
    return wide.clone() if wide.dtype == tensor.dtype else wide


def _outline(model: nn.Module) -> list[Any]:
    layers = [(name, type(layer).__name__) for name, layer in named_modules(model).items()]
    return [layers, [*named_parameters(model)]]


def _copy_attributes(live: nn.Module, own: nn.Module) -> None:
    """Flags, caches and buffers belong together, so they all come from the live module."""

    def is_state(value: Any) -> bool:
        kinds = {type(leaf) for _, leaf in leaves(value)}
        return type(value) in (*ATOMS, Tensor, dict, list, tuple) and kinds <= {*ATOMS, Tensor}

    theirs, device = module_state(live), next((p.device for p in own.parameters(False)), None)
    for name, value in module_state(own).items():
        if name not in theirs and is_state(value) and any(True for _ in tensors_in(value)):
            delattr(own, name)
    for name, value in theirs.items():
        if value is True and not hasattr(own, name) and has_hooked_itself(live):
            continue  # without the flag, the copy registers its own hooks
        if is_state(value):
            new = map_tensors(value, lambda t: widened(t).to(device))
            if name in vars(live) or hasattr(own, name):
                setattr(own, name, new)
            else:
                own.register_buffer(name, new, persistent=name in live.state_dict())
    own.training = live.training


def _widen_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Cast the inputs, so that the average of a half-precision model takes that model's."""
    return map_tensors((args, kwargs), lambda x: at_least_fp32(x) if x.is_floating_point() else x)
