"""Counting the tokens that a trainer's loss is a mean over."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._compat.graph_compat import UnreadableError, saved_in
from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext._torch.batches import inputs_and_target
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.core import Handler, Stage, StepEvents
from ignite_tb_ext.engine.network import current_network, networks
from ignite_tb_ext.engine.step import current_step
from ignite_tb_ext.engine.weights.counts import IGNORED
from ignite_tb_ext.engine.weights.terms import operation_of, terms_in

_MOST_WAITING = 256


class TokenCounter:
    """Keeps each batch's count unevaluated until it is wanted.

    Attributes:
        has_tokens: Whether the loss counts any. None before the first batch.
    """

    def __init__(self) -> None:
        self.has_tokens: bool | None = None
        self._waiting: list[Callable[[], Weight]] = []
        self._total: Weight = 0

    def register(self, owner: Handler, engine: Engine) -> None:
        def is_wanted(engine: Engine) -> bool:
            return self.has_tokens is not False

        event = StepEvents.LOSS_COMPLETED
        owner.listen(engine, event, self._note, Stage.MEASURE, when=is_wanted, optional=True)

    def restart(self, total: int) -> None:
        self._waiting, self._total = [], total

    def total(self) -> Weight:
        """This rank's so far. It may be a tensor on the device, which is not read."""
        self._total = sum((count() for count in self._waiting), self._total)
        self._waiting = []
        return self._total

    def _note(self, engine: Engine) -> None:
        step, network = current_step(engine), current_network(engine)
        if network is not networks(engine)[0]:
            return
        inputs, target = step.inputs, step.target
        if inputs is None:
            inputs, target = inputs_and_target(engine.state.batch)
        labels = next(filter(_is_text, tensors_in(inputs if target is None else target)), None)
        if labels is None:
            self.has_tokens = self.has_tokens or False
            return
        assert step.loss is not None
        classes = _class_targets(step.loss)
        if self.has_tokens is None:
            # Two heads, such as those for an answer's start and end, make no sequence.
            sizes = [target.numel() for target, _ in classes]
            has_sequences = sum(sizes) > len(labels) and (
                max(sizes) > len(labels) or 2 * sum(sizes) > labels.numel()
            )
            texts = [] if classes or target is None else [*filter(_is_text, tensors_in(inputs))]
            # Zeros and ones in another shape are a text's several labels.
            has_text = any(text.shape == labels.shape or labels.max() > 1 for text in texts)
            self.has_tokens = has_sequences or has_text
        if self.has_tokens:
            masks = (term.mask for term in terms_in({"loss": step.loss}).values())
            mask = next((m for m in masks if m is not None and m.numel() > len(labels)), None)
            self._waiting.append(partial(_count, labels, classes, mask))
        if len(self._waiting) > _MOST_WAITING:
            self.total()


def _class_targets(loss: Tensor) -> list[tuple[Tensor, int]]:
    """The targets of the cross-entropies in the loss, each with its `ignore_index`."""
    nodes = nodes_behind([loss.grad_fn], lambda node: "Softmax" not in operation_of(node), reach=64)
    with suppress(UnreadableError):
        losses = [node for node in nodes if operation_of(node).startswith("NllLoss")]
        return [(saved_in(node, "target"), saved_in(node, "ignore_index")) for node in losses]
    return []


def _count(labels: Tensor, classes: list[tuple[Tensor, int]], mask: Tensor | None) -> Tensor:
    """A loss may come in chunks, and several heads may predict the same tokens."""
    if mask is not None:
        return (mask != 0).sum()
    if sum(target.numel() for target, _ in classes) > labels.numel():
        classes = classes[:1]
    first, *rest = ((t != ignored).sum() for t, ignored in classes or [(labels, IGNORED)])
    copies, odd = divmod(classes[0][0].numel() if classes else 0, max(labels.numel(), 1))
    return first // copies if copies > 1 and not odd else sum(rest, first)


def _is_text(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int64 and tensor.ndim == 2 and tensor.shape[1] > 1
