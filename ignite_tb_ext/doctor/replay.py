"""Replaying one batch, with hooks that look for the first NaN or infinity."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ignite_tb_ext._compat.kernels_compat import maxima_of_all
from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext._torch.batches import inputs_and_target
from ignite_tb_ext._torch.devices import read_scalars
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext._torch.modules import compute_device, device_of, named_modules, unwrap
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import loss_in, total_of
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.doctor.series import GRADIENT, LOSS, OUTPUT
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.functional.values import stored_part


class Given(NamedTuple):
    """What one network's step had to work with, as far as it is known."""

    inputs: Any
    target: Any = None
    loss_fn: Any = None
    dtype: torch.dtype | None = None
    window: int = 1  # micro-batches per update, under gradient accumulation


def any_non_finite(tensors: Iterable[Tensor], *, but_masks: bool = False) -> bool:
    """Whether any tensor contains NaN or Inf.

    It takes one read, and no copy. With `but_masks`, minus infinity passes.
    """
    inexact = (tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex())
    parts = [stored_part(local_part(tensor))[0] for tensor in inexact]
    parts = [part for part in parts if part.numel() and not part.is_meta]
    if not parts:
        return False
    ends = maxima_of_all(parts) + ([] if but_masks else [-part.amin() for part in parts])
    return not all(end < math.inf for end in read_scalars(ends))


def which_samples(values: Any) -> str:
    """The samples that contain NaN or Inf, as the end of a sentence. Empty if it cannot be told."""
    tensors = [t for t in tensors_in(values) if t.ndim and t.layout == torch.strided]
    bad = next((t for t in tensors if t.is_floating_point() and any_non_finite([t])), None)
    if bad is None or len(bad) != batch_size(values):
        return ""
    rows = (~bad.detach().isfinite()).reshape(len(bad), -1).any(1).nonzero()[:, 0].tolist()
    if len(rows) == len(bad) > 1:
        return ", in every sample"
    more = f" and {len(rows) - 4} more" * (len(rows) > 4)
    return f", in sample{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:4]))}{more} of the batch"


class Replay(nn.Module):
    """One forward and backward pass with hooks. A module, so that its weights can be swapped."""

    def __init__(self, network: Network, given: Given) -> None:
        super().__init__()
        self.model, self.task, self.given = unwrap(network.model), network.task, given
        self.seen: tuple[int, str, str] | None = None  # the first: its stage, module and evidence
        self.running: list[str] = []
        # Of each autograd node, the innermost module; None for the loss function.
        self.made_by: dict[Any, str | None] = {}

    def run(self, stand_ins: dict[Tensor, Tensor]) -> tuple[int, str, str] | None:
        # Fresh leaves: no `.grad` is touched, and DDP's hooks on the real ones stay silent.
        state = {
            name: stand_ins.get(own, own)
            .detach()
            .to(own.device, copy=True)
            .requires_grad_(own.requires_grad)
            for name, own in [*self.named_parameters(), *self.named_buffers()]
        }
        with Hooks() as hooks:
            for name, module in named_modules(self.model).items():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.add(module.register_forward_pre_hook(partial(self.enter, name)))
                    hooks.add(module.register_forward_hook(partial(self.leave, name)))
            torch.func.functional_call(self, state, ([*state.values()],))
        return self.seen

    def forward(self, leaves: list[Tensor]) -> None:
        inputs, target, loss_fn, dtype, _ = self.given
        device = device_of(self.model) or torch.device("cpu")
        if target is None and not self.task.pass_targets:  # a whole batch
            inputs, _ = inputs_and_target(inputs)
        inputs = map_tensors(inputs, lambda tensor: tensor.detach().to(device, copy=True))
        with torch.autocast(compute_device(self.model).type, dtype, enabled=dtype is not None):
            whole = self.task.model_fn(self.model, inputs)
            output = self.task.prediction_in(whole, inputs)
            if loss_fn is not None:
                loss = total_of(loss_fn(output, target))
            elif self.task.pass_targets:
                loss = total_of(loss_in(whole))
            else:  # the loss is unknown, and any other shows a layer whose slope is infinite
                loss = sum(tensor.float().mean() for tensor in tensors_in(output))
        # Infinity inside a model may be intended, as in a mask. It counts if it reaches the loss.
        if not any_non_finite([loss]):
            self.seen = None
        elif not self.seen:
            evidence = "The model's output is finite, and the loss function made it not so"
            evidence += f"{_culprits(loss_fn, output, target)}."
            self.seen = LOSS, "", evidence
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        if loss.requires_grad and leaves:
            self.claim(loss, None)
            for node, name in self.made_by.items():
                node.register_hook(partial(self.differentiated, node.name(), name))
            found = torch.autograd.grad(loss, leaves, allow_unused=True)
            if self.seen and self.seen[0] == GRADIENT and not any_non_finite(tensors_in(found)):
                self.seen = None

    def enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        if self.running:
            outer = self.running[-1]
            self.claim(inputs, outer)
            if not self.seen and any(map(_is_wrong_input, tensors_in(inputs))):
                evidence = f"It first appears in this module, on its way into {name!r}"
                evidence += f"{self.samples(inputs)}."
                self.seen = OUTPUT, outer, evidence
        self.running.append(name)

    def leave(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        self.running.pop()
        self.claim(output, name)
        is_finite = not any_non_finite(tensors_in(output))
        if is_finite and not self.running:
            self.seen = None
        elif not is_finite and not self.seen:
            self.seen = (
                OUTPUT,
                name,
                f"It first appears in this module, in its output{self.samples(output)}.",
            )

    def samples(self, values: Any) -> str:
        return which_samples(values) if batch_size(values) == batch_size(self.given.inputs) else ""

    def claim(self, values: Any, name: str | None) -> None:
        roots = [tensor.grad_fn for tensor in tensors_in(values)]
        new = list(nodes_behind(roots, lambda node: node not in self.made_by))
        self.made_by |= dict.fromkeys(new, name)

    def differentiated(self, operation: str, name: str | None, made: Any, received: Any) -> None:
        if not self.seen and any_non_finite(tensors_in(made)):
            place = "the loss function" if name is None else "this module"
            evidence = f"The loss is finite, but the gradient through {place} is not ({operation})."
            self.seen = GRADIENT, name or "", evidence


def _culprits(loss_fn: Any, output: Any, target: Any) -> str:
    """The samples whose loss is not finite by itself."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor) and loss_fn is not None):
        return ""
    try:
        with torch.no_grad():
            pairs = zip(output.split(1), target.split(1), strict=True)
            return which_samples(torch.stack([total_of(loss_fn(*pair)) for pair in pairs]))
    except Exception:  # a loss may need a whole batch
        return ""


def _is_wrong_input(tensor: Tensor) -> bool:
    """Minus infinity in a constant is not wrong: an attention mask holds it."""
    return any_non_finite([tensor], but_masks=not tensor.requires_grad)
