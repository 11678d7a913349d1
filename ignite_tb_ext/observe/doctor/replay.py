"""One batch once more, with hooks that look for the first NaN or infinity."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext._torch.distributed import local_part
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext._torch.modules import device_of, named_modules, unwrap
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.task import inputs_and_target
from ignite_tb_ext.functional.values import stored_part

INPUT, OUTPUT, LOSS, GRADIENT, UNKNOWN = range(5)  # in the order in which a step goes


class Given(NamedTuple):
    """What one network's step had to work with, as far as it is known."""

    inputs: Any
    target: Any = None
    loss_fn: Any = None
    dtype: torch.dtype | None = None
    window: int = 1


def any_non_finite(tensors: Iterable[Tensor], *, but_masks: bool = False) -> bool:
    """One read, and no copy of a tensor. With `but_masks`, minus infinity passes."""
    values = [stored_part(local_part(each))[0] for each in tensors if each.is_floating_point()]
    ends = [each.amax() for each in values if each.numel()]
    ends += [] if but_masks else [-each.amin() for each in values if each.numel()]
    if not ends:
        return False
    return not torch.stack([end.to(ends[0].device) for end in ends]).max() < math.inf


class Replay(nn.Module):
    """One forward and backward pass with hooks. A module, so that its weights can be stood in."""

    def __init__(self, network: Network, given: Given) -> None:
        super().__init__()
        self.model, self.task, self.given = unwrap(network.model), network.task, given
        self.seen: list[tuple[int, str, str]] = []
        self.running: list[str] = []
        # Of each autograd node, the innermost module; None for the loss function.
        self.made_by: dict[Any, str | None] = {}

    def run(self, stand_ins: dict[Tensor, Tensor]) -> tuple[int, str, str] | None:
        # Fresh leaves: no `.grad` is touched, and DDP's hooks on the real ones stay silent.
        state = {
            name: stand_ins.get(each, each).detach().clone().requires_grad_(each.requires_grad)
            for name, each in [*self.named_parameters(), *self.named_buffers()]
        }
        with Hooks() as hooks:
            for name, module in named_modules(self.model).items():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.add(module.register_forward_pre_hook(partial(self.enter, name)))
                    hooks.add(module.register_forward_hook(partial(self.leave, name)))
            torch.func.functional_call(self, state, ([*state.values()],))
        return self.seen[0] if self.seen else None

    def forward(self, leaves: list[Tensor]) -> None:
        inputs, target, loss_fn, dtype, _ = self.given
        device = device_of(self.model) or torch.device("cpu")
        if target is None:  # a whole batch
            inputs, _ = inputs_and_target(inputs)
        inputs = map_tensors(inputs, lambda each: each.detach().to(device, copy=True))
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            output = self.task.predict(self.model, inputs)
            if loss_fn is not None:
                loss = loss_fn(output, target)
            else:  # the loss is unknown, and any other shows a layer whose slope is infinite
                loss = sum(each.float().mean() for each in tensors_in(output))
        # Infinity inside a model may be meant, as a mask is. It counts if it reaches the loss.
        if not any_non_finite([loss]):
            self.seen.clear()
        elif not self.seen:
            evidence = "The model's output is finite, and the loss function made it not so."
            self.seen.append((LOSS, "", evidence))
        leaves = [each for each in leaves if each.requires_grad]
        if loss.requires_grad and leaves:
            self.claim(loss, None)
            for node, name in self.made_by.items():
                node.register_hook(partial(self.differentiated, node.name(), name))
            found = torch.autograd.grad(loss, leaves, allow_unused=True)
            if not any_non_finite([each for each in found if each is not None]):
                self.seen = [each for each in self.seen if each[0] != GRADIENT]

    def enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        if self.running:
            self.look(self.running[-1], inputs, f"on its way into {name!r}")
        self.running.append(name)

    def leave(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        self.running.pop()
        self.look(name, output, "in its output")

    def look(self, name: str, values: Any, place: str) -> None:
        self.claim(values, name)
        tensors = list(tensors_in(values))
        if not any_non_finite(tensors):
            if place == "in its output" and not self.running:
                self.seen.clear()
        elif not self.seen and not _only_masks(tensors, place):
            self.seen.append((OUTPUT, name, f"It first appears in this module, {place}."))

    def claim(self, values: Any, name: str | None) -> None:
        roots = [tensor.grad_fn for tensor in tensors_in(values)]
        new = list(nodes_behind(roots, lambda node: node not in self.made_by))
        self.made_by |= dict.fromkeys(new, name)

    def differentiated(self, operation: str, name: str | None, made: Any, received: Any) -> None:
        if not self.seen and any_non_finite(tensors_in(made)):
            place = "the loss function" if name is None else "this module"
            evidence = f"The loss is finite, but the gradient through {place} is not ({operation})."
            self.seen.append((GRADIENT, name or "", evidence))


def _only_masks(tensors: list[Tensor], place: str) -> bool:
    """Whether all that is wrong is minus infinity in a constant, as in an attention mask."""
    wrong = [each for each in tensors if any_non_finite([each])]
    return place != "in its output" and all(
        not each.requires_grad and not any_non_finite([each], but_masks=True) for each in wrong
    )
