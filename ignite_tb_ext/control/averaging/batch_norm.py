"""Fitting batch norm's statistics to other weights."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import BatchNorm
from ignite_tb_ext._distributed.groups import ALONE, world_size
from ignite_tb_ext._torch.batches import to_device
from ignite_tb_ext._torch.devices import at_least_fp32
from ignite_tb_ext._torch.modules import device_of, eval_mode, named_buffers, named_modules
from ignite_tb_ext.control.skip_spikes import SkipSpikes
from ignite_tb_ext.core import Run
from ignite_tb_ext.engine.isolation.scratch import dry_evaluation
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.ranks import data_ranks
from ignite_tb_ext.engine.weighed import WeighedNetwork

_BLOCK = 16  # batches that are compared with each other
_SPIKE = 25  # times the median of their mean squares


def with_statistics(model: nn.Module) -> dict[str, nn.Module]:
    layers = named_modules(model).items()
    return {name: m for name, m in layers if isinstance(m, BatchNorm) and m.track_running_stats}


def refit_batch_norm(
    engine: Engine,
    network: Network,
    model: nn.Module,
    batches: Iterable[Any],
    evaluator: Engine | None,
    frozen: Collection[str],
    *,
    through_step: bool,
) -> dict[str, Tensor]:
    """The statistics, by name, as the plain mean over `batches`. Call it inside `preserve_state`.

    Args:
        engine: The trainer.
        network: Whose task calls the model, unless the `evaluator` does.
        model: The network's, which all ranks refit together; or a copy, on this rank alone.
        batches: Of the training data.
        evaluator: One that runs the model.
        frozen: The layers that train in eval mode. They keep their statistics.
        through_step: Whether the batches are the trainer's own, which its step may prepare.
    """
    model.train()
    is_live = model is network.model
    found = with_statistics(model).items()
    layers: dict[str, Any] = {n: layer for n, layer in found if layer.training and n not in frozen}
    if not layers:
        return {}
    for layer in layers.values():  # `preserve_state` undoes all of this
        layer.reset_running_stats()
        layer.momentum = None  # a plain mean over its calls
        layer.train = lambda mode=True: None  # a hook would not reach into a compiled model
        if not is_live and isinstance(layer, nn.SyncBatchNorm):
            layer.forward = partial(BatchNorm.forward, layer)  # type: ignore[method-assign]
    drops_spikes = bool(Run(engine).handlers(SkipSpikes))
    batches = _without_bad_ones(batches, layers.values(), drops_spikes=drops_spikes)
    if evaluator is not None and network.task.latent_dim is None:
        dry_evaluation(evaluator, batches, with_metrics=False)
    else:
        # A rank that is on its own must not run the live model, which may wait for the others.
        most = None if is_live or world_size() == 1 else 1
        caller = cast(WeighedNetwork, network)
        with eval_mode(model):
            for batch in batches:
                calls = caller.model_calls(batch, most) if through_step else []
                for args, kwargs in calls:
                    model(*args, **kwargs)
                if not calls:
                    _run_by_task(network, model, batch)
                most = most or len(calls) or None
    ranks, fitted = data_ranks(engine).present() if is_live else ALONE, {}
    for name, layer in layers.items():
        is_reached = layer.num_batches_tracked > 0
        if count := int(ranks.sum(is_reached.long())):  # else it keeps the live statistics
            for kind, values in layer.named_buffers():
                mean = ranks.sum(values * is_reached) / count
                fitted[f"{name}.{kind}".lstrip(".")] = mean.to(values)
    return fitted


def use_batch_statistics(model: nn.Module, live: nn.Module) -> None:
    """Have a copy normalise each batch by itself wherever the live model does, as a teacher."""
    originals = named_modules(live)
    for name, layer in named_modules(model).items():
        if isinstance(layer, BatchNorm):
            layer.training = originals[name].training


def set_buffers(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    for name, buffer in named_buffers(model).items():
        if name in values:
            buffer.data.copy_(values[name])


def _without_bad_ones(
    batches: Iterable[Any], layers: Collection[Any], *, drops_spikes: bool
) -> Iterator[Any]:
    """Leave out of the statistics the batches that training skips. No tensor is read.

    Those are the ones with NaN or Inf; and with `drops_spikes`, those whose values are far larger
    than the median batch's, in any layer.
    """
    block: list[list[Tensor]] = []  # for each batch and layer: the means, variances and count
    totals: list[Any] = [0] * len(layers)

    def add_block() -> None:
        rows = [torch.stack(column) for column in zip(*block, strict=True)]
        each = (
            torch.stack([(own[:, 0].square() + own[:, 1]).mean(1), own[:, 2, 0]]) for own in rows
        )
        sizes, calls = torch.stack([own.to(rows[0].device) for own in each], 1)
        usual = sizes.where(calls > 0, torch.nan).nanmedian(1, keepdim=True).values
        is_spike = (sizes * (calls > 0) > _SPIKE * usual) & drops_spikes
        is_good = (sizes.isfinite() & ~is_spike).all(0)[:, None, None]
        for at, own in enumerate(rows):
            counted = torch.cat([own[:, :2] * own[:, 2:], own[:, 2:]], 1)
            totals[at] += counted.where(is_good.to(own.device), 0).sum(0)

    for batch in batches:
        for layer in layers:
            layer.reset_running_stats()
        yield batch
        own = ((m.running_mean, m.running_var, m.num_batches_tracked) for m in layers)
        block.append([torch.stack(torch.broadcast_tensors(*map(at_least_fp32, x))) for x in own])
        if len(block) == 2 * _BLOCK:  # so that the last one is not short
            block, rest = block[:_BLOCK], block[_BLOCK:]
            add_block()
            block = rest
    if block:
        add_block()
        for layer, (means, variances, counts) in zip(layers, totals, strict=True):
            layer.running_mean.copy_(means / counts.clamp(min=1))
            layer.running_var.copy_((variances / counts).nan_to_num(1))
            layer.num_batches_tracked.copy_(counts[0])


def _run_by_task(network: Network, model: nn.Module, batch: Any) -> None:
    inputs, _ = network.task.split(batch)
    if network.task.prepare_batch is None and not isinstance(
        batch, Tensor | tuple | list | Mapping
    ):
        raise TypeError(
            f"Cannot refit batch norm on a {type(batch).__name__}. Pass an evaluator that knows "
            "such batches: create_evaluator(model, prepare_batch=...)."
        )
    network.task.predict(model, to_device(inputs, device_of(model)))
