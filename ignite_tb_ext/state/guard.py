"""Copying a snapshot's tensors only when they are about to change."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import unserializable_hook

from ignite_tb_ext._torch.dtensors import is_sharded, local_part
from ignite_tb_ext._torch.hooks import unobserved
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.state.snapshot import Snapshot
from ignite_tb_ext.state.walk import Scope, walk

_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


class CopyOnWrite(TorchFunctionMode):
    """Has the snapshot copy each weight and gradient before torch first writes into it.

    Args:
        snapshot: Restores the copies.
        parameters: Those whose gradients matter.
        lazily: Whether its other tensors are yet to be copied. That is done when one is first
            used, since batch norm writes into its statistics without saying so.
    """

    def __init__(self, snapshot: Snapshot, parameters: list[Tensor], *, lazily: bool) -> None:
        super().__init__()
        self._snapshot, self._parameters, self._is_lazy = snapshot, parameters, lazily
        self._state = {id(node.value) for node in snapshot.tensors}
        self._state |= {id(weight) for weight in snapshot.weights if is_lazy(weight)}
        self._gradients = [p.grad for p in parameters if p.grad is not None]
        self._unwritten: dict[int, list[Tensor]] | None = None  # by their memory

    def before_update(self, optimizer: Optimizer, *_: object) -> None:
        """A hook of `step`. If it updates these weights, the optimizer is restored with them."""
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not own.isdisjoint(self._parameters):
            moments = Snapshot(walk({Scope.MODEL: [("optimizer", optimizer)]}))
            self._snapshot.enter_context(moments).copy_state("cpu")
            self._snapshot.enter_context(unobserved())  # it is no update of the training's

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not torch.compiler.is_compiling() and name != "__get__":
            if self._is_lazy and (name in ("backward", "embedding") or self._uses(args, kwargs)):
                self._copy_state()
            is_in_place = name in _WRITERS or (
                name.endswith("_") and not name.endswith(("__", "grad_"))
            )
            if is_in_place or kwargs.get("inplace") or "out" in kwargs:
                self._before_writing(kwargs.get("out", args[:1] or kwargs))
            elif kwargs.get("max_norm") is not None:  # a lookup renormalises its embedding
                self._before_writing(args[:2])
        return function(*args, **kwargs)

    def _uses(self, *arguments: Any) -> bool:
        return bool(self._state) and not self._state.isdisjoint(map(id, tensors_in(arguments)))

    def _copy_state(self) -> None:
        self._snapshot.copy_state()
        self._is_lazy = False
        shield_gradients(self._snapshot, self._parameters)

    def _before_writing(self, targets: Any) -> None:
        if self._unwritten is None:
            self._unwritten, snapshot = defaultdict(list), self._snapshot
            others = (node.value for node in snapshot.tensors)
            for tensor in dict.fromkeys((*snapshot.weights, *self._parameters, *others)):
                self._unwritten[_memory_of(tensor)].append(tensor)
            for gradient in self._gradients:
                self._unwritten[_memory_of(gradient)].append(gradient)
        for target in tensors_in(targets):
            for tensor in self._unwritten.pop(_memory_of(target), ()):
                if self._is_lazy and id(tensor) in self._state:
                    self._copy_state()
                if id(tensor) not in self._state or id(tensor) in self._snapshot.uncopied:
                    self._snapshot.copy(tensor, "cpu")


def shield_gradients(snapshot: Snapshot, parameters: Iterable[Tensor]) -> None:
    """Make a backward pass add to copies of the gradients, until the snapshot is closed."""
    for parameter in (p for p in parameters if p.grad is not None):
        if is_sharded(parameter):  # FSDP adds to these without any hook
            parameter.grad = parameter.grad.clone()  # type: ignore[union-attr]
        elif parameter.requires_grad:
            snapshot.enter_context(parameter.register_hook(_copy_gradient(parameter)))


def _copy_gradient(parameter: Tensor) -> Callable[[Tensor], None]:
    original = parameter.grad

    def swap(incoming: Tensor) -> None:
        if original is not None and parameter.grad is original:
            parameter.grad = original.clone()

    return unserializable_hook(swap)  # type: ignore[no-any-return]


def _memory_of(tensor: Tensor) -> int:
    try:
        return local_part(tensor).untyped_storage().data_ptr() or id(tensor)
    except (RuntimeError, ValueError):  # it is sparse, lazy or a wrapper
        return id(tensor)
