"""The gradient of a loss over a whole batch, with one micro-batch's activations at a time."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import BatchNorm
from ignite_tb_ext._torch.modules import named_modules
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import without_cache
from ignite_tb_ext._torch.rng import rng_state, set_rng_state
from ignite_tb_ext._torch.samples import cut_batch
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.state.snapshot import Snapshot


class GradientCache:
    """One batch's two passes (Gao et al. 2021).

    The first has no gradients, and its outputs are joined into leaves for the loss. After the
    loss's backward pass, the second repeats each micro-batch, and sends its part of their gradient
    back.

    Args:
        stepper: Whose model to run.
        edges: Where each micro-batch starts, and where the last one ends.
        verify: Whether to check the outputs of the passes, which reads from the device.
        in_step: Whether the other ranks make each forward pass together with this one.
    """

    def __init__(self, stepper: Stepper, edges: list[int], *, verify: bool, in_step: bool) -> None:
        self._stepper, self._edges, self._verify, self._in_step = stepper, edges, verify, in_step

    def forward(self, step: Step) -> Any:
        """The model's output for the whole batch."""
        stepper, edges = self._stepper, self._edges
        if len(edges) == 2:
            return stepper.task.model_fn(stepper.model, step.inputs)
        self._step, self._rng, self._before = step, rng_state(), Snapshot.of(stepper.model)
        self._parts = [cut_batch((step.inputs,), edges[-1], *ends)[0] for ends in pairwise(edges)]
        with torch.no_grad():
            # Copies, since a view such as `hidden[:, 0]` would keep all activations behind it.
            outputs = [map_tensors(self._run(part), torch.clone) for part in self._parts]
        torch.clear_autocast_cache()  # it holds weights that were cast without a graph
        self._fewer = self._shapes_for_fewer_samples() if self._needs_fewer(outputs[0]) else []
        columns = zip(*map(tensors_in, outputs), strict=True)
        self._leaves = [self._joined(column) for column in columns]
        step.finish_backward = self._backward
        # Not the leaves themselves, which a loss could not change in place.
        waiting = (leaf.clone() for leaf in self._leaves)
        return map_tensors(outputs[0], lambda _: next(waiting))

    def _run(self, inputs: Any) -> Any:
        stepper = self._stepper
        # A copy, in case the model changes its input in place.
        output = stepper.task.model_fn(stepper.model, map_tensors(inputs, torch.clone))
        if isinstance(output, Mapping) and {"loss", "logits"} <= output.keys():
            output = type(output)({k: v for k, v in output.items() if k != "loss"})  # type: ignore[call-arg]
        return without_cache(output)

    def _joined(self, column: tuple[Tensor, ...]) -> Tensor:
        """A scalar, such as a learned temperature, is the same for all, and is taken once."""
        sizes = [stop - start for start, stop in pairwise(self._edges)]
        if not column[0].ndim:
            is_joinable = not self._verify or all(column[0].allclose(other) for other in column)
        else:
            is_joinable = [part.shape for part in column] == [
                (n, *column[0].shape[1:]) for n in sizes
            ]
            if is_joinable and self._fewer and self._is_ambiguous(column[0]):
                is_joinable = column[0].shape[1:] in self._fewer
        if not is_joinable:
            raise ValueError(
                f"The gradient cache joins the model's outputs by sample, but for {sizes[0]} "
                f"samples one has shape {list(column[0].shape)} and belongs to them all. Return "
                "embeddings or scores for each sample, and compare them in loss_fn."
            )
        joined = torch.cat(column) if column[0].ndim else column[0]
        return joined.requires_grad_(joined.is_floating_point() or joined.is_complex())

    def _is_ambiguous(self, output: Tensor) -> bool:
        """Whether another dimension of the first micro-batch's output may run over samples."""
        return self._edges[1] > 1 and self._edges[1] in output.shape[1:]

    def _needs_fewer(self, output: Any) -> bool:
        if not self._verify:
            return False
        own = any(map(self._is_ambiguous, tensors_in(output)))
        return any(self._stepper.replicas.everyone.gathered(own)) if self._in_step else own

    def _shapes_for_fewer_samples(self) -> list[torch.Size]:
        """A matrix of similarities between samples shrinks in both dimensions."""
        size = self._edges[1]
        with preserve_state(self._stepper.model, evaluation=True), torch.no_grad():
            output = self._run(cut_batch((self._parts[0],), size, 0, max(size - 1, 1))[0])
        return [tensor.shape[1:] for tensor in tensors_in(output)]

    def _backward(self) -> None:
        stepper, after = self._stepper, rng_state()
        self._before.close()
        self._before = Snapshot.of(stepper.model)  # each group of terms has a pass of its own
        set_rng_state(self._rng)
        for inputs, (start, stop) in zip(self._parts, pairwise(self._edges), strict=True):
            with self._step.autocast(), stepper.replicas.unsynchronised():
                outputs = list(tensors_in(self._run(inputs)))
            roots, gradients = [], []
            for output, leaf in zip(outputs, self._leaves, strict=True):
                rows = slice(start, stop) if leaf.ndim else ...
                if self._verify and leaf.requires_grad:
                    _require_equal(output.detach(), leaf.detach()[rows])
                if output.requires_grad and leaf.grad is not None and (leaf.ndim or not start):
                    roots.append(output)
                    gradients.append(leaf.grad[rows])
            torch.autograd.backward(roots, gradients)
            if stepper.masters is not None and not stepper.window.buffers:
                stepper.masters.collect_gradients()
        for leaf in self._leaves:
            leaf.grad = None
        set_rng_state(after)


def refuse_batch_norm(model: nn.Module) -> None:
    for name, layer in named_modules(model).items():
        if isinstance(layer, BatchNorm) and (layer.training or not layer.track_running_stats):
            raise ValueError(
                f"gradient_cache cannot give the whole batch's gradient, since the batch norm "
                f"{name!r} would take its statistics from each micro-batch. Use GroupNorm, or "
                "keep it in eval mode with FreezeLayers; or leave gradient_cache out."
            )


def _require_equal(second: Tensor, first: Tensor) -> None:
    """Kernels may round otherwise with gradients on."""
    tolerance = 0.05 if second.element_size() == 2 else 0.01
    second, first = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (second, first))
    if (second - first).norm() > tolerance * first.norm():
        raise RuntimeError(
            "The gradient cache runs each micro-batch twice, and the model gave other outputs the "
            "second time. Draw its random numbers from torch's global generator."
        )
