"""The adversarial losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ignite_tb_ext._checks import positive_number
from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext.engine.weights.terms import operation_of


class GanLoss(NamedTuple):
    """An adversarial loss of your own, for `create_gan_trainer`.

    Attributes:
        critic: `(real_scores, fake_scores) -> scalar`.
        generator: `fake_scores -> scalar`.
        gradient_penalty: The weight of the penalty of Gulrajani et al. (2017) on the critic.

    Examples:
        >>> least_squares = GanLoss(
        ...     critic=lambda real, fake: (real - 1).square().mean() + fake.square().mean(),
        ...     generator=lambda fake: (fake - 1).square().mean(),
        ... )
    """

    critic: Callable[[Tensor, Tensor], Tensor]
    generator: Callable[[Tensor], Tensor]
    gradient_penalty: float = 0.0


_LOSSES = {
    "non_saturating": GanLoss(
        critic=lambda real, fake: F.softplus(-real).mean() + F.softplus(fake).mean(),
        generator=lambda fake: F.softplus(-fake).mean(),
    ),
    "hinge": GanLoss(
        critic=lambda real, fake: F.relu(1 - real).mean() + F.relu(1 + fake).mean(),
        generator=lambda fake: -fake.mean(),
    ),
    "wasserstein": GanLoss(
        critic=lambda real, fake: fake.mean() - real.mean(),
        generator=lambda fake: -fake.mean(),
        gradient_penalty=10.0,
    ),
}


def resolve_loss(loss: Any) -> GanLoss:
    if isinstance(loss, str) and loss in _LOSSES:
        return _LOSSES[loss]
    if isinstance(loss, tuple | list) and len(loss) in (2, 3) and all(map(callable, loss[:2])):
        own = GanLoss(*loss)
        positive_number("gradient_penalty", own.gradient_penalty, or_zero=True)
        return own
    raise ValueError(
        f"Unknown GAN loss {loss!r}. Pass one of {', '.join(map(repr, _LOSSES))}, or "
        "GanLoss(critic=..., generator=...)."
    )


def gradient_penalty(score: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    """How far the critic's slope is from 1, at random points between real and fake samples."""
    shape = (len(real),) + (1,) * (real.ndim - 1)
    share = torch.rand(shape, device=real.device, dtype=real.dtype)
    between = (share * real + (1 - share) * fake).detach().requires_grad_()
    # A patch critic gives many scores for a sample, and the loss is over their mean.
    scores = score(between).reshape(len(real), -1).mean(1)
    (slope,) = torch.autograd.grad(scores.sum(), between, create_graph=True)
    penalty: Tensor = (slope.reshape(len(real), -1).norm(dim=1) - 1).square().mean()
    return penalty


def r1_penalty(real_scores: Tensor, real: Tensor) -> Tensor:
    """The mean squared slope of the critic at real samples (Mescheder et al. 2018)."""
    scores = real_scores.reshape(len(real), -1).mean(1)
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    return slope.reshape(len(real), -1).square().sum(1).mean()


def ends_in_sigmoid(scores: Tensor) -> bool:
    """Whether only reshaping and averaging lie between a sigmoid and these scores."""
    passed = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Select", "ToCopy", "Mean", "Clone")
    near = nodes_behind([scores.grad_fn], lambda node: operation_of(node) in (*passed, "Sigmoid"))
    return any(operation_of(node) == "Sigmoid" for node in near)
