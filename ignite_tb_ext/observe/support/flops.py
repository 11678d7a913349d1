"""Counting the floating-point operations of one training step."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ignite_tb_ext._compat.torch_compat import has_compiled_code, is_compiled, wrapped_module
from ignite_tb_ext._distributed.lockstep import any_collective_in_lockstep
from ignite_tb_ext._torch.hooks import Hooks, is_observed, unobserved
from ignite_tb_ext._torch.modules import compute_device, unwrap
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext.engine.isolation.preserve import models_used_by, preserve_state


class _Call(NamedTuple):
    model: nn.Module
    arguments: Any
    has_gradients: bool
    precision: torch.dtype | None


class FlopProbe:
    """Notes how a step calls its models, and repeats those calls under torch's counter.

    The counter is a dispatch mode, which would change the last bits of a real step.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._hooks = engine, Hooks()
        self._calls: list[_Call] = []
        self._depth = 0
        for model in dict.fromkeys(models_used_by(engine)):
            # In compiled code, a hook would have it compiled again.
            is_outside = wrapped_module(model) is not None or unwrap(model) is not model
            if is_outside or not (is_compiled(model) or has_compiled_code()):
                self._hooks.add(model.register_forward_pre_hook(self._enter, with_kwargs=True))
                self._hooks.add(model.register_forward_hook(self._leave, always_call=True))

    def remove(self) -> None:
        self._hooks.remove_all()

    def count(self) -> int:
        """Of the forward and the backward passes. 0 if the step has called no model as a whole."""
        self.remove()
        total = 0
        for call in self._calls:
            device = compute_device(call.model).type
            with (
                preserve_state(self._engine, call.model),
                any_collective_in_lockstep(),
                unobserved(),
                torch.set_grad_enabled(call.has_gradients),
                _countable_kernels(call.model, device),
                FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter,
            ):
                args, kwargs = map_tensors(call.arguments, Tensor.clone)
                with torch.autocast(device, call.precision, enabled=call.precision is not None):
                    output = unwrap(call.model)(*args, **kwargs)
                if ends := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
                    torch.autograd.backward(ends, list(map(torch.ones_like, ends)))
            total += counter.get_total_flops()
        return total

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1 or not is_observed() or torch.compiler.is_compiling():
            return
        if self._engine.last_event_name != Events.ITERATION_COMPLETED:  # else the doctor calls it
            device = compute_device(model).type
            is_on = torch.is_autocast_enabled(device)
            precision = torch.get_autocast_dtype(device) if is_on else None
            arguments = map_tensors((args, kwargs), _leaf_like)
            self._calls.append(_Call(model, arguments, torch.is_grad_enabled(), precision))

    def _leave(self, *_: Any) -> None:
        self._depth -= 1


def _convolution_backward(output: Any, input: Any, weight: Any, *options: Any, **_: Any) -> int:
    """Torch's formula leaves out the groups. The first three arguments are shapes."""
    is_transposed, wanted = options[4], options[7]
    places = input if is_transposed else output
    return int(2 * math.prod(weight) * places[0] * math.prod(places[2:]) * sum(wanted[:2]))


_FORMULAS = {torch.ops.aten.convolution_backward: _convolution_backward}


@contextmanager
def _countable_kernels(model: nn.Module, device: str) -> Iterator[None]:
    """The counter knows neither the CPU's kernel for attention, nor those for recurrent layers."""
    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
            backend: Any = torch.backends.mkldnn if device == "cpu" else torch.backends.cudnn
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


def _leaf_like(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
