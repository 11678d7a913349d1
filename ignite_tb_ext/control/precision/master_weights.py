"""fp32 copies of a half-precision model's weights, for the optimizer to update."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext._compat.kernels_compat import copy_all, norms_of_all
from ignite_tb_ext._compat.torch_compat import tensor_version
from ignite_tb_ext._torch.devices import copies_of
from ignite_tb_ext._torch.optimizers import name_parameters
from ignite_tb_ext._torch.shapes import describe_mismatch
from ignite_tb_ext.control.precision.half_model import HalfModel, reconciled
from ignite_tb_ext.control.precision.holders import refuse_unsuitable
from ignite_tb_ext.engine.network import IS_MASTER
from ignite_tb_ext.engine.stepper import Stepper


@dataclass
class _Swap:
    """One group of an optimizer's, and what it held before."""

    optimizer: Optimizer
    group: dict[str, Any]
    weights: list[Tensor]
    names: list[str] | None


class MasterWeights:
    """Holds a stepper's model in half precision, and gives its optimizers fp32 copies."""

    def __init__(self, stepper: Stepper, dtype: torch.dtype, flat: bool) -> None:
        self._stepper, self._dtype, self._flat = stepper, dtype, flat
        self._install()

    def _install(self) -> None:
        refuse_unsuitable(self._stepper, self._flat)
        self._stepper.close_window()
        takes_targets = self._stepper.task.pass_targets
        self._half = HalfModel(self._stepper.model, self._dtype, takes_targets=takes_targets)
        self._master_of: dict[Tensor, Tensor] = {}
        self._parts: dict[Tensor, list[Tensor]] = {}  # of each flat master, its weights
        self._versions: dict[Tensor, int] = {}
        self._frozen: dict[Tensor, Tensor] = {}
        self._swaps: list[_Swap] = []
        self._norms: list[Tensor] = []  # of the masters, when the model was last set to them
        self._wrapped = ExitStack()
        self._is_in_optimizer = False
        self.parameters: dict[str, Tensor] = {}
        self._adopt_new_groups()
        for optimizer in self._stepper.optimizers:
            self._watch_methods(optimizer)
        self._stepper.masters = self

    def parts_of(self, tensor: Tensor) -> list[Tensor]:
        if tensor not in self._parts:
            return [tensor]
        return [self._master_of[weight] for weight in self._parts[tensor]]

    def start_window(self) -> None:
        self._adopt_new_groups()
        self._follow_model()
        for weight, master in self._master_of.items():
            weight.grad = master.grad = None
            master.requires_grad_(weight.requires_grad)
        # The optimizer moves all of a flat master, even what has been frozen since it was joined.
        joined = (master for flat in self._parts for master in self.parts_of(flat))
        self._frozen = {master: master.clone() for master in joined if not master.requires_grad}
        for flat in self._parts:
            flat.grad = torch.zeros_like(flat)
            gradients = self._cut(flat, flat.grad)
            for master, gradient in zip(self.parts_of(flat), gradients, strict=True):
                master.grad = gradient

    def collect_gradients(self) -> None:
        for weight, master in self._master_of.items():
            if weight.grad is None:
                continue
            if master.grad is None:
                # A copy, since a CUDA graph would overwrite the gradient.
                master.grad = weight.grad.to(master.dtype, copy=True)
            else:
                master.grad.add_(weight.grad.to(master.dtype))
            weight.grad = None

    def update_model(self) -> None:
        with torch.no_grad():
            copy_all(list(self._frozen), list(self._frozen.values()))
            copy_all(list(self._master_of), list(self._master_of.values()))
        self._versions = {weight: tensor_version(weight) for weight in self._master_of}
        self._norms = self._master_norms()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.remove()
        yield
        self._install()

    def follow_edits(self) -> None:
        """Take over what was written into the model through `.data`, which leaves no sign.

        A master that has been edited itself, as its norm shows, keeps its values.
        """
        self._follow_model()
        for (weight, master), now, before in zip(
            self._master_of.items(), self._master_norms(), self._norms, strict=True
        ):
            is_kept = (master.data.to(weight.dtype) == weight.data).logical_or_(now != before)
            torch.where(is_kept, master.data, weight.data, out=master.data)
        self._frozen = {master: master.detach().clone() for master in self._frozen}

    def leave_autocast(self) -> None:
        self._half.leave_autocast()

    def exact_values(self) -> Mapping[Tensor, Tensor]:
        return self._half.originals

    def state_dict(self) -> dict[str, Tensor]:
        self.follow_edits()
        return copies_of(self.parameters)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if mismatch := describe_mismatch(state, self.parameters):
            raise ValueError(
                f"The saved master weights do not match the model: {mismatch}. Load them into "
                "the model that they were saved from."
            )
        with torch.no_grad():
            copy_all([self.parameters[name] for name in state], list(state.values()))
        self._frozen = {master: master.detach().clone() for master in self._frozen}
        self.update_model()

    def remove(self) -> None:
        """Give back an fp32 model with the masters' values, and optimizers that update it."""
        if self._stepper.attached_engine is not None:
            self._stepper.close_window()
        self._adopt_new_groups()
        self._wrapped.close()
        self._stepper.masters = None
        self._half.originals |= {w: master.detach() for w, master in self._master_of.items()}
        self._half.restore()
        for swap in self._swaps:
            state = swap.optimizer.state
            for flat in set(swap.group["params"]) & self._parts.keys():
                for key, value in state.pop(flat, {}).items():
                    for weight, part in zip(self._parts[flat], self._cut(flat, value), strict=True):
                        state[weight][key] = part.clone() if isinstance(part, Tensor) else part
            for weight in swap.weights:
                if self._master_of.get(weight) in state:
                    state[weight] = state.pop(self._master_of[weight])
            swap.group["params"] = swap.weights
            if swap.names is not None:
                swap.group["param_names"] = swap.names

    def _adopt_new_groups(self) -> None:
        """Give new parameter groups master weights.

        At first all are new. More may be added, and `load_state_dict` replaces them.
        """
        groups = [(o, group) for o in self._stepper.optimizers for group in o.param_groups]
        known = {id(swap.group["params"]): swap for swap in self._swaps}
        for optimizer, group in groups:
            if id(group["params"]) in known:
                known[id(group["params"])].group = group
            else:
                self._swap_in(optimizer, group)
        if len(known) != len(self._swaps):
            named = name_parameters(self._stepper.model, [swap.weights for swap in self._swaps])
            self.parameters = {name: self._master_of.get(w, w) for name, w in named.items()}
            self._norms = self._master_norms()

    def _master_norms(self) -> list[Tensor]:
        masters = [master.data for master in self._master_of.values()]
        return norms_of_all(masters) if masters else []

    def _watch_methods(self, optimizer: Optimizer) -> None:
        """An optimizer's own methods may move the masters, as a schedule-free one's `eval` does."""

        def note(is_inside: bool, *_: Any) -> None:
            self._is_in_optimizer = is_inside

        def call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._is_in_optimizer:
                return method(*args, **kwargs)
            self.follow_edits()
            with ExitStack() as undo:
                undo.callback(self.update_model)
                undo.callback(note, False)
                note(True)
                return method(*args, **kwargs)

        members = inspect.getmembers(type(optimizer), inspect.isfunction)
        names = [name for name, _ in members if name[0] != "_" and not hasattr(Optimizer, name)]
        for name in names:
            vars(optimizer)[name] = partial(call, getattr(optimizer, name))
            self._wrapped.callback(vars(optimizer).pop, name, None)
        if names:
            self._wrapped.enter_context(optimizer.register_step_pre_hook(partial(note, True)))
            self._wrapped.enter_context(optimizer.register_step_post_hook(partial(note, False)))

    def _swap_in(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        weights = list(group["params"])
        self._swaps.append(_Swap(optimizer, group, weights, group.get("param_names")))
        halved = [weight for weight in weights if weight in self._half.originals]
        self._versions |= {weight: tensor_version(weight) for weight in halved}
        values = {w: reconciled(self._half.originals.pop(w), w.data) for w in halved}
        # A frozen weight stays apart, or the optimizer would move it along with the rest.
        joined = [weight for weight in halved if self._flat and weight.requires_grad]
        if joined:
            flat = nn.Parameter(torch.cat([values.pop(weight).reshape(-1) for weight in joined]))
            self._parts[flat] = joined
            parts = map(nn.Parameter, self._cut(flat, flat.data))  # which share its memory
            self._master_of |= zip(joined, parts, strict=True)
            _join_state(optimizer, joined, flat)
            group.pop("param_names", None)
            group["params"] = [flat, *(w for w in weights if w not in self._master_of)]
        for weight, value in values.items():
            self._master_of[weight] = nn.Parameter(value)
            if weight in optimizer.state:
                optimizer.state[self._master_of[weight]] = optimizer.state.pop(weight)
        group["params"] = [self._master_of.get(tensor, tensor) for tensor in group["params"]]
        for master in set(group["params"]) - set(weights):
            vars(master)[IS_MASTER] = True

    def _follow_model(self) -> None:
        """Take over what was written into the model since, by `load_state_dict` or by hand."""
        for weight, master in self._master_of.items():
            if tensor_version(weight) != self._versions[weight]:
                master.data.copy_(reconciled(master.data, weight.data))
                self._versions[weight] = tensor_version(weight)

    def _cut(self, flat: Tensor, value: Any) -> list[Any]:
        """Split a flat tensor by weight. Any other value, such as a step count, is repeated."""
        weights = self._parts[flat]
        if not isinstance(value, Tensor) or value.shape != flat.shape:
            return [value] * len(weights)
        parts = value.split([weight.numel() for weight in weights])
        return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


def _join_state(optimizer: Optimizer, weights: list[Tensor], flat: Tensor) -> None:
    states = [optimizer.state.pop(weight, {}) for weight in weights]
    example, its_state = max(
        zip(weights, states, strict=True), key=lambda pair: (len(pair[1]), pair[0].ndim)
    )
    for key, value in its_state.items():
        if isinstance(value, Tensor) and value.shape == example.shape:
            parts = zip(weights, states, strict=True)
            value = torch.cat([s.get(key, value.new_zeros(w.shape)).reshape(-1) for w, s in parts])
        optimizer.state[flat][key] = value
