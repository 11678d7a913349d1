"""What state is, and how to restore it.

A `state_dict` will not do: loading one replaces an optimizer's groups and tensors, which schedulers
and master weights hold on to, and it leaves out gradients and hidden state. So everything is
restored in place, into the very objects that held it.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import unserializable_hook

from ignite_tb_ext._torch.batches import Device
from ignite_tb_ext._torch.distributed import is_sharded, local_part
from ignite_tb_ext._torch.nested import parts_of, tensors_in
from ignite_tb_ext._torch.references import GENERATORS, is_stateful
from ignite_tb_ext._torch.torch_compat import (
    MODULE_INTERNALS,
    NormWithStatistics,
    own_buffers,
    own_parameters,
    set_own_buffers,
    tensor_version,
)
from ignite_tb_ext.core import Handler


def module_state(module: nn.Module) -> dict[str, Any]:
    """All that one module carries beside its weights: plain attributes, and buffers."""
    plain = {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
    return plain | own_buffers(module)


class ModelSnapshot(ExitStack):
    """What a forward and a backward pass may change in some modules. `close` restores it.

    Making one holds references and copies no tensor. That is left to `capture`, without which only
    the modes, and which gradient each parameter has, are restored.

    Args:
        modules: Each by itself, without its children.
        parameters: More whose gradients matter, such as master weights.

    Attributes:
        keeps_decisions: Whether what a handler does on purpose stays: freezing a parameter, and
            loading weights, such as the best so far, with their running statistics.
    """

    def __init__(self, modules: list[nn.Module], parameters: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.modules = {m: (m.training, vars(m).copy(), own_buffers(m)) for m in modules}
        self.buffers = [
            b for *_, own in self.modules.values() for b in own.values() if b is not None
        ]
        self.is_captured = self.keeps_decisions = False
        every = chain(parameters, *(own_parameters(module).values() for module in modules))
        self._gradients = {p: (p.grad, p.requires_grad) for p in every}
        plain: list[Tensor] = [p for p in self._gradients if type(p) is nn.Parameter]
        # A constraint may give a weight new data in the forward pass.
        self._weights = {p: (p.data, tensor_version(p)) for p in plain}
        self.callback(self._restore_modes)

    @property
    def has_lazy_layers(self) -> bool:
        return any(map(is_lazy, chain(self._gradients, self.buffers)))

    def capture_values(self) -> None:
        """As `capture`, but gradients are let go, and no hook is added. It need not be closed."""
        self._gradients = {}
        self.callback(self._restore_references)
        for module in self.modules:
            self._copy_values(module)

    def capture(self, *, hide_gradients: bool = False) -> None:
        if self.has_lazy_layers:
            raise RuntimeError(
                "The model has lazy layers, and initialising them cannot be undone. Call it on "
                "one batch before training."
            )
        self.is_captured = True
        self.callback(self._restore_references)
        for module in self.modules:
            if hasattr(type(module), "reshard"):  # FSDP keeps the root gathered after a forward
                self.push(partial(_reshard, module))
            self._copy_values(module)
        for parameter in self._gradients:
            if hide_gradients or parameter.grad is None:
                parameter.grad = None
            elif is_sharded(parameter):  # FSDP adds to these without any hook
                parameter.grad = parameter.grad.clone()
            elif parameter.requires_grad:
                self.enter_context(parameter.register_hook(_copy_on_write(parameter)))

    def _copy_values(self, module: nn.Module) -> None:
        state = module_state(module)
        for value in state.values():  # hidden state may have its items replaced in place
            if type(value) in (list, dict) and next(tensors_in(value), None) is not None:
                self.callback(_refill, value, value.copy())
            elif isinstance(value, GENERATORS):
                self.enter_context(Snapshot()).add(value)
        tensors = [tensor for tensor in tensors_in(state) if not isinstance(tensor, nn.Parameter)]
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            tensors.append(module.weight)  # looking a row up renormalises it, in eval mode too
        if tensors:
            self.callback(self._restore_values, module, [(t, _copy(t, t.device)) for t in tensors])

    def _restore_values(self, module: nn.Module, values: list[tuple[Tensor, Tensor]]) -> None:
        weights = (p for p in own_parameters(module).values() if p in self._weights)
        was_loaded = any(tensor_version(p) != self._weights[p][1] for p in weights)
        if not (self.keeps_decisions and was_loaded and isinstance(module, NormWithStatistics)):
            for tensor, value in values:
                put_back(tensor, value)

    def _restore_references(self) -> None:
        for module, (_, attributes, buffers) in self.modules.items():
            vars(module).clear()
            vars(module).update(attributes)
            set_own_buffers(module, buffers)
        for parameter, (data, _) in self._weights.items():
            if data.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
                parameter.data = data

    def _restore_modes(self) -> None:
        for module, (training, _, _) in self.modules.items():
            if module.training != training:
                module.training = training
        for parameter, (gradient, requires_grad) in self._gradients.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient
            if parameter.requires_grad != requires_grad and not self.keeps_decisions:
                parameter.requires_grad_(requires_grad)


class Snapshot(ExitStack):
    """Remembers whole objects, and on `close` restores them. Copies of tensors wait on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, Any] = {}  # keeps each alive, so that its id stays its own

    def add(self, *values: Any) -> None:
        """These, and all that they hold in containers, dataclasses and stateful objects."""
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._add_one(value))

    def _add_one(self, value: Any) -> Iterable[Any]:
        """Remember `value` itself, and return what it holds."""
        if isinstance(value, Tensor):
            self.callback(put_back, value, _copy(value, "cpu"))
            if not value.is_leaf:
                return ()
            self.callback(setattr, value, "grad", value.grad)
            self.callback(setattr, value, "requires_grad", value.requires_grad)
            gradient, value.grad = value.grad, None
            return [gradient]
        if isinstance(value, dict | list | set | deque):
            items = dict(value) if isinstance(value, dict) else list(value)
            self.callback(_refill, value, items)
            held = items.values() if isinstance(items, dict) else items
            return [*held, getattr(value, "__dict__", None)]
        if isinstance(value, tuple):
            return value
        if isinstance(value, nn.Module):  # its `module_state` is for a `ModelSnapshot`
            tables = map(vars(value).get, MODULE_INTERNALS)
            return [*own_parameters(value).values(), *value.children(), *tables]
        if isinstance(value, torch.Generator | np.random.RandomState):
            self.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            self.callback(value.setstate, value.getstate())
        elif (is_stateful(value) or parts_of(value)) and not isinstance(value, Handler):
            return [getattr(value, "__dict__", None)]
        return ()


def _copy(tensor: Tensor, device: Device) -> Tensor:
    return local_part(tensor).detach().to(device, copy=True)


def _copy_on_write(parameter: Tensor) -> Callable[[Tensor], None]:
    """A hook, so that a backward pass adds to a copy of the gradient that is there now."""
    original = parameter.grad

    def swap(incoming: Tensor) -> None:
        if original is not None and parameter.grad is original:
            parameter.grad = original.clone()

    return unserializable_hook(swap)  # type: ignore[no-any-return]


def _reshard(module: Any, error: type[BaseException] | None, *_: object) -> None:
    if error is not None:  # it may have left a forward pass half done
        with suppress(AttributeError, RuntimeError):  # an older torch, or not the root
            module.reset_iter_state()
    module.reshard()


def put_back(tensor: Tensor, value: Tensor) -> None:
    """Through `.data`, so that a graph that has saved the tensor stays valid."""
    target = local_part(tensor)
    if target.layout != torch.strided or target.shape != value.shape:
        target.data = value.to(target.device)
    elif all(step or size <= 1 for step, size in zip(target.stride(), target.shape, strict=True)):
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(value)


def _refill(container: Any, items: Any) -> None:
    """Give a list, dict, set or deque these items, in place."""
    container.clear()
    if isinstance(items, Mapping):
        for key, item in items.items():  # a Counter's `update` would add
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
