"""Training on blends of pairs of samples."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._checks import optional_function, positive_int, positive_number
from ignite_tb_ext._compat.kernels_compat import assert_without_waiting
from ignite_tb_ext._torch.batches import Keywords
from ignite_tb_ext._torch.devices import Weight, at_least_fp32, upload
from ignite_tb_ext._torch.loss_functions import (
    LossFn,
    class_counts,
    is_torchs,
    one_by_one,
    reduction_of,
    unreduced,
)
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import total_of
from ignite_tb_ext._torch.rng import ConstantNoise
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.network import current_network
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.weights.reading import Reading


class Mixup(Control):
    """Blends each training sample with another of its batch, and weighs the two targets' losses.

    Each sample has its own weight, `max(b, 1 - b)` for `b` from Beta(alpha, alpha), so
    `step.target` stays the target that counts most. Weights and partners come from torch's global
    generator. The batch is not changed in place, and evaluation is untouched.

    The loss is taken apart by sample through its `reduction`, as an attribute or an argument;
    class weights, `ignore_index` and label smoothing keep their meaning. A loss that has no
    `reduction` is called on each sample by itself, which is slower. The first batch checks that
    the parts give the whole batch's gradient.

    Args:
        alpha: Near 0 most samples stay almost pure; at 1 all weights are equally likely.
        blend_inputs: If False, the model is called as `model(x, partner_x, weight)`, to blend
            where it likes: after an embedding, say.
        blend_targets: Blend the targets themselves, and leave the loss as it is.
        num_classes: With `blend_targets`, makes class indices into probabilities.
        loss_fn: For a step function of your own, which then calls
            `step.loss_fn(prediction, step.target)`.
        only: The name of the one network to act on.

    Notes:
        - Samples must lie along the first dimension. `reduction="sum"` keeps its meaning, also
          across a window.
        - A loss that has no `reduction` is called twice on each sample, or on two copies of the
          sample if one alone fails, as after `squeeze()`. If those parts do not give the first
          batch's gradient, the loss is refused.
        - With `blend_inputs=False`, give the model's two extra arguments defaults, because
          evaluation calls `model(x)`.

    Examples:
        >>> Mixup(alpha=0.4).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> torch.equal(trainer.state.step.inputs, trainer.state.batch[0])
        False
    """

    decides = "the mixing of samples"

    def __init__(
        self,
        alpha: float = 0.4,
        *,
        blend_inputs: bool = True,
        blend_targets: bool = False,
        num_classes: int | None = None,
        loss_fn: LossFn | None = None,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        self.alpha = positive_number("alpha", alpha)
        self.blend_inputs = blend_inputs
        self.blend_targets = blend_targets
        self.num_classes = None if num_classes is None else positive_int("num_classes", num_classes)
        self.loss_fn = optional_function("loss_fn", loss_fn, "torch.nn.CrossEntropyLoss()")
        self._by_graph: dict[str, bool] = {}  # by network, once its loss has been checked
        self._unused: set[str] = set()  # networks whose step has yet to call the mixed loss

    def register(self, engine: Engine) -> None:
        self.on_step(engine, StepEvents.STEP_STARTED, self._mix)
        self.on_step(engine, StepEvents.LOSS_COMPLETED, self._require_mixed_loss)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        for stepper in self.steppers(engine):
            if stepper.task.pass_targets:
                raise RuntimeError(
                    "Mixup weighs the losses of two targets, and cannot reach a loss that the "
                    "model computes itself. Pass loss_fn to create_trainer."
                )
            if not self.blend_targets and self.loss_fn is None and stepper.task.loss_fn is None:
                raise RuntimeError(
                    f"Mixup does not know the loss of {stepper.name!r}. Pass Mixup(loss_fn=), and "
                    "call step.loss_fn(prediction, step.target) in the step function; or pass "
                    "blend_targets=True."
                )

    def _mix(self, step: Step) -> None:
        if isinstance(step.inputs, Keywords):
            step.inputs = step.inputs.without_target()
        size = _size_of(step)
        alpha = torch.tensor(self.alpha, dtype=torch.float64)
        share = torch.distributions.Beta(alpha, alpha, validate_args=False).sample((size,))
        # With a small alpha both gamma draws may underflow, even in float64. That gives a half.
        share = torch.maximum(share, 1 - share).where(share != 0.5, 1).float()
        order = torch.randperm(size)
        device = next(tensors_in((step.inputs, step.target))).device
        share, order = upload(share, device), upload(order, device)

        def partners(tensor: Tensor) -> Tensor:
            return tensor[order.to(tensor.device)] if tensor.ndim else tensor

        def blended(tensor: Tensor) -> Tensor:
            if not tensor.ndim:
                return tensor
            if not (tensor.is_floating_point() or tensor.is_complex()):
                raise TypeError(
                    f"Mixup cannot blend an input of type {tensor.dtype}. Convert it to float in "
                    "prepare_batch, or pass blend_inputs=False and blend inside the model."
                )
            weight = share.to(tensor).view(-1, *[1] * (tensor.ndim - 1))
            return torch.lerp(partners(tensor), tensor, weight)

        if self.blend_inputs:
            step.inputs = map_tensors(step.inputs, blended)
        else:
            inputs = step.inputs if type(step.inputs) is tuple else (step.inputs,)
            step.inputs = (*inputs, *map_tensors(inputs, partners), share)
        if self.blend_targets:
            step.loss_fn = self.loss_fn or step.loss_fn
            _refuse_loss_of_indices(step.loss_fn)
            target = self._as_indices(step.target)
            step.target = map_tensors(target, lambda part: blended(self._soft(part)))
        else:
            self._mix_loss(step, map_tensors(step.target, partners), share)

    def _mix_loss(self, step: Step, second: Any, share: Tensor) -> None:
        stepper = current_network(self.require_engine())
        loss_fn = step.loss_fn if self.loss_fn is None else self.loss_fn
        assert loss_fn is not None
        stated = getattr(stepper, "reduction", None), reduction_of(step.loss_fn)
        summed = "sum" in stated
        mixed = _MixedLoss(loss_fn, summed, second, share)
        name = step.name  # the closure must not hold the step, which holds it

        def mixed_loss(prediction: Any, target: Any) -> Tensor:
            self._unused.discard(name)
            if name not in self._by_graph:
                self._by_graph[name] = _counts_by_graph(mixed, prediction, target)
            mixed.by_graph = self._by_graph[name]
            return mixed(prediction, target)

        step.loss_fn, step.batch_weight = mixed_loss, lambda inputs, target: mixed.count
        self._unused.add(name)

    def _require_mixed_loss(self, step: Step) -> None:
        if step.name in self._unused:
            raise RuntimeError(
                f"The step function of {step.name!r} did not use Mixup's loss. Compute it as "
                "step.loss_fn(prediction, step.target)."
            )

    def _as_indices(self, target: Any) -> Any:
        """A label map may be of floats, and have a channel, as MONAI's do."""
        if not isinstance(target, Tensor) or (self.num_classes or 1) == 1 or not target.ndim:
            return target
        if target.dtype == torch.bool or (target.is_floating_point() and self.num_classes == 2):
            return target  # its blend is a probability
        if target.ndim > 3 and target.shape[1] == 1:
            target = target[:, 0]
        elif self.num_classes in target.shape[1:]:
            return target
        return target.long().where(target == target.long(), -1)  # a fraction is no class

    def _soft(self, target: Tensor) -> Tensor:
        if target.is_floating_point() or target.is_complex() or not target.ndim:
            return target
        if target.dtype == torch.bool:
            return target.float()
        if self.num_classes is None:
            raise TypeError(
                "Mixup cannot blend a target of whole numbers. Pass num_classes= if they are class "
                "indices, and otherwise convert them to float."
            )
        known = ((target >= 0) & (target < self.num_classes)).all()
        advice = "Raise num_classes, or for ignore_index leave blend_targets out."
        assert_without_waiting(known, f"A target is not one of the classes. {advice}")
        return F.one_hot(target.long(), self.num_classes).movedim(-1, 1).float()


def _refuse_loss_of_indices(loss_fn: Any) -> None:
    parts = loss_fn.modules() if isinstance(loss_fn, torch.nn.Module) else ()
    if any(getattr(part, "to_onehot_y", False) for part in parts):
        raise ValueError(
            "A loss with to_onehot_y=True takes class indices, which cannot be blended. Turn "
            "that off, and pass Mixup(blend_targets=True, num_classes=...)."
        )


@dataclass(eq=False)
class _MixedLoss:
    """One batch's loss against two targets: the sum of the samples' totals over that of counts."""

    loss_fn: LossFn
    summed: bool  # whether it is a sum, which has no counts
    second: Any  # the partners' target
    share: Tensor  # how much each sample's first target counts; its second counts the rest
    by_graph: bool = False  # whether a sample counts for what its own loss's graph divides by
    count: Weight = 1  # what the latest loss was a mean over

    def __call__(self, prediction: Any, first: Any) -> Tensor:
        totals, counts = zip(
            *(self._parts(prediction, t) for t in (first, self.second)), strict=True
        )
        total = self._blend(*totals)
        count = self.count = len(self.share) if counts[0] is None else self._blend(*counts)
        if self.summed:
            return total
        return total / (torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count)

    def _parts(self, prediction: Any, target: Any) -> tuple[Tensor, Any]:
        """Each sample's total, and its count; or None if each counts as one."""
        loss_fn, size = self.loss_fn, len(self.share)
        if self.by_graph:
            return self._counted_parts(prediction, target)
        counts = class_counts(loss_fn, target)
        counts = None if counts is None else counts.reshape(size, -1).sum(1)
        by_item = unreduced(loss_fn)
        losses: Tensor | None = None if by_item is None else total_of(by_item(prediction, target))
        if losses is None or not losses.ndim or len(losses) % size:
            return one_by_one(loss_fn, (prediction, target), size, summed=self.summed), None
        losses = losses.to(torch.promote_types(losses.dtype, torch.float32)).reshape(size, -1)
        is_total = self.summed or reduction_of(loss_fn) == "batchmean" or counts is not None
        return losses.sum(1) if is_total else losses.mean(1), counts

    def _counted_parts(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
        counts = []

        def total(prediction: Any, target: Any) -> Tensor:
            reading = Reading(self.loss_fn(prediction, target), target, prediction, None)
            loss = at_least_fp32(reading.objective)
            counts.append(torch.zeros_like(loss) + reading.value)
            return torch.where(counts[-1] > 0, loss * counts[-1], 0).to(loss.dtype)

        totals = one_by_one(total, (prediction, target), len(self.share))
        return totals, torch.stack(counts[-len(totals) :]).to(totals).flatten()

    def _blend(self, first: Tensor, second: Tensor) -> Tensor:
        share = self.share.to(first.device)
        return (share * first + (1 - share) * second).sum()


def _size_of(step: Step) -> int:
    size = batch_size(step.inputs)
    if size is None or step.target is None:
        raise RuntimeError(
            f"Mixup needs the input and target tensors of {step.name!r}. Pass them as "
            "stepper.forward(x, y), and use step.inputs and step.target; or name another network "
            "with only=."
        )
    sizes = {len(tensor) for tensor in tensors_in((step.inputs, step.target)) if tensor.ndim}
    if sizes != {size}:
        raise ValueError(
            f"Mixup takes the first dimension as the samples, but the batch's tensors have lengths "
            f"{sorted(sizes)}. Put the batch dimension first in each of them."
        )
    return size


def _counts_by_graph(mixed: _MixedLoss, prediction: Any, target: Any) -> bool:
    """Find out which way of taking the loss apart by sample gives the whole batch's gradient."""
    if is_torchs(mixed.loss_fn) or not any(t.requires_grad for t in tensors_in(prediction)):
        return False

    def gradient(loss_fn: LossFn) -> Tensor:
        own = map_tensors(
            prediction, lambda t: at_least_fp32(t.detach()).requires_grad_(t.requires_grad)
        )
        leaves = [tensor for tensor in tensors_in(own) if tensor.requires_grad]
        with preserve_state(mixed.loss_fn), ConstantNoise():
            loss = total_of(loss_fn(map_tensors(own, Tensor.clone), target))
            found = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in found])

    whole = gradient(mixed.loss_fn)
    again = gradient(lambda *pair: [mixed.loss_fn(*pair) for _ in range(2)][-1])
    if (again - whole).norm() > 0.001 * whole.norm():  # it is random, or has a state
        return False
    # Class weights or a mask inside a function may not show in this batch, but in the next.
    ways = [False] if mixed.summed else [False, True] if unreduced(mixed.loss_fn) else [True, False]
    for by_graph in ways:
        error = (gradient(replace(mixed, second=target, by_graph=by_graph)) - whole).norm()
        if not whole.isfinite().all() or error <= 0.01 * whole.norm():
            return by_graph
    raise ValueError(
        "Mixup weighs each sample's own loss, but those do not add up to this loss's gradient for "
        "the whole batch. If the loss is a sum, pass reduction='sum' to create_trainer. If it "
        "compares samples, or has terms with different denominators, pass blend_targets=True."
    )
