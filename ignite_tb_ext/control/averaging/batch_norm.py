"""Fitting batch norm's statistics to other weights."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import BatchNorm
from ignite_tb_ext._distributed.groups import ALONE
from ignite_tb_ext._torch.batches import to_device
from ignite_tb_ext._torch.modules import device_of, eval_mode, named_buffers, named_modules
from ignite_tb_ext.control.freeze_layers import FreezeLayers
from ignite_tb_ext.core import Run
from ignite_tb_ext.engine.isolation.scratch import dry_evaluation
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.ranks import data_ranks


def has_statistics(model: nn.Module) -> bool:
    return any(isinstance(m, BatchNorm) and m.track_running_stats for m in model.modules())


def refit_batch_norm(
    engine: Engine,
    network: Network,
    model: nn.Module,
    batches: Iterable[Any],
    evaluator: Engine | None = None,
) -> dict[str, Tensor]:
    """The statistics, by name, as the plain mean over `batches`. Call it inside `preserve_state`.

    Args:
        engine: The trainer.
        network: Whose task calls the model, unless the `evaluator` does.
        model: The network's, which all ranks refit together; or a copy, on this rank alone.
        batches: Of the training data.
        evaluator: One that runs the model.
    """
    model.train()
    frozen = {m for freezer in Run(engine).handlers(FreezeLayers) for m in freezer.frozen_layers()}
    originals, is_live = named_modules(network.model), model is network.model
    layers: dict[str, Any] = {
        name: layer
        for name, layer in named_modules(model).items()
        if isinstance(layer, BatchNorm) and layer.training and layer.track_running_stats
        if originals[name] not in frozen
    }
    if not layers:
        return {}
    for layer in layers.values():  # `preserve_state` undoes all of this
        layer.reset_running_stats()
        layer.momentum = None  # a plain mean over the batches
        layer.train = lambda mode=True: None  # a hook would not reach into a compiled model
        if not is_live and isinstance(layer, nn.SyncBatchNorm):
            layer.forward = partial(BatchNorm.forward, layer)  # type: ignore[method-assign]
    batches = _without_non_finite(batches, layers.values())
    if evaluator is not None and network.task.latent_dim is None:
        dry_evaluation(evaluator, batches, with_metrics=False)
    else:
        with eval_mode(model):
            for batch in batches:
                _run_as_in_training(network, model, batch)
    ranks = data_ranks(engine).present() if is_live else ALONE
    return {
        f"{name}.{kind}".lstrip("."): (ranks.sum(values) / ranks.size).to(values)
        for name, layer in layers.items()
        for kind, values in layer.named_buffers()
    }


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


def _without_non_finite(batches: Iterable[Any], layers: Iterable[nn.Module]) -> Iterator[Any]:
    """Undo what a batch with NaN or Inf does to the statistics, as training skips its update."""
    buffers = [buffer for layer in layers for buffer in layer.buffers()]
    for batch in batches:
        before = [buffer.clone() for buffer in buffers]
        yield batch
        flags = [buffer.isfinite().all().to(buffers[0].device) for buffer in buffers]
        is_finite = torch.stack(flags).all()
        for buffer, earlier in zip(buffers, before, strict=True):
            buffer.copy_(buffer.where(is_finite.to(buffer.device), earlier))


def _run_as_in_training(network: Network, model: nn.Module, batch: Any) -> None:
    inputs, _ = network.task.split(batch)
    if network.task.prepare_batch is None and not isinstance(
        batch, Tensor | tuple | list | Mapping
    ):
        raise TypeError(
            f"Cannot refit batch norm on a {type(batch).__name__}. Pass an evaluator that knows "
            "such batches: create_evaluator(model, prepare_batch=...)."
        )
    network.task.predict(model, to_device(inputs, device_of(model)))
