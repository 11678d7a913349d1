"""The adversarial losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ignite_tb_ext._checks import positive_number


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
