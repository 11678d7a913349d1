"""Finding the samples that have made a window's loss jump."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._torch.batches import to_device
from ignite_tb_ext._torch.hooks import unobserved
from ignite_tb_ext._torch.loss_functions import losses_by_sample
from ignite_tb_ext._torch.modules import device_of, unwrap
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import loss_in, total_of
from ignite_tb_ext._torch.samples import batch_size, cut_batch
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.isolation.unmixed import unmixed
from ignite_tb_ext.engine.network import Network

_MOST = 16
_FACTOR = 4  # times the median sample's loss


class Seen(NamedTuple):
    """One batch of a window, with its samples' indices in the data set if they are known."""

    iteration: int
    batch: Any
    indices: Sequence[int] | None


class Culprit(NamedTuple):
    loss: float
    iteration: int
    position: int
    index_in_data: int | None


def culprits_in(
    engine: Engine, network: Network, window: Sequence[Seen], usual: float
) -> list[Culprit]:
    """The samples whose losses stand out, the highest first. Empty if none can be taken.

    Args:
        engine: The trainer.
        network: The one whose update was dropped.
        window: Its batches.
        usual: The recent losses' level. A batch may have nothing but bad samples.
    """
    found: list[Culprit] = []
    if network.replicas.sharded or network.task.latent_dim:
        return found
    with suppress(Exception):  # the step may call its model in a way of its own
        for iteration, batch, indices in window:
            losses = _losses(engine, network, batch).nan_to_num(torch.inf, torch.inf).tolist()
            known: Any = (
                indices if indices and len(indices) == len(losses) else [None] * len(losses)
            )
            found += [Culprit(loss, iteration, at, known[at]) for at, loss in enumerate(losses)]
    if not found:
        return found
    found.sort(key=lambda culprit: -culprit.loss)
    least = max(_FACTOR * min(found[len(found) // 2].loss, abs(usual)), found[0].loss / 100)
    return [culprit for culprit in found if culprit.loss >= least][:_MOST]


def _losses(engine: Engine, network: Network, batch: Any) -> Tensor:
    """Each sample's, without the batch's statistics, through which one would spoil them all."""
    task, model = network.task, unwrap(network.model)
    with unobserved(), unmixed(engine), torch.no_grad():
        inputs, target = to_device(task.split(map_tensors(batch, torch.clone)), device_of(model))
        size = batch_size((target, inputs)) or 1
        output = task.model_fn(model, inputs)
        if task.loss_fn is None and loss_in(output) is not None:
            ones = (cut_batch((inputs,), size, at, at + 1)[0] for at in range(size))
            return torch.stack([total_of(loss_in(task.model_fn(model, one))) for one in ones])
        prediction = task.prediction_in(output, inputs)
        loss_fn = task.loss_fn or next(_likely_losses(engine, target))
        return losses_by_sample(loss_fn, prediction, target, size).float().mean(1)


def _likely_losses(engine: Engine, target: Any) -> Iterator[Any]:
    """A script's own step does not say which its loss is. Any that fits will rank the samples."""
    yield from (m for m in models_used_by(engine) if type(m).__module__ == nn.MSELoss.__module__)
    yield F.mse_loss if next(tensors_in(target)).is_floating_point() else F.cross_entropy
