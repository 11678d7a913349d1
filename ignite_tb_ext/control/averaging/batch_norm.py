"""Fitting batch norm's statistics to other weights."""

from collections.abc import Iterable, Mapping
from typing import Any

from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._compat.torch_compat import BatchNorm
from ignite_tb_ext._torch.batches import to_device
from ignite_tb_ext._torch.modules import device_of, eval_mode
from ignite_tb_ext.control.freeze_layers import FreezeLayers
from ignite_tb_ext.core import Run
from ignite_tb_ext.engine.isolation.scratch import dry_evaluation
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.ranks import data_ranks


def refit_batch_norm(
    engine: Engine, network: Network, batches: Iterable[Any], evaluator: Engine | None
) -> None:
    """Make the statistics the plain mean over `batches`. Call it inside `preserve_state`."""
    model = network.model
    model.train()
    for freezer in Run(engine).handlers(FreezeLayers):
        for frozen in freezer.frozen_layers():
            frozen.training = False
    layers: list[Any] = [m for m in model.modules() if isinstance(m, BatchNorm)]
    layers = [layer for layer in layers if layer.training and layer.track_running_stats]
    if not layers:
        return
    for layer in layers:  # `preserve_state` undoes all of this
        layer.reset_running_stats()
        layer.momentum = None  # a plain mean over the batches
        layer.train = lambda mode=True: None  # a hook would not reach into a compiled model
    if evaluator is not None and network.task.latent_dim is None:
        dry_evaluation(evaluator, batches, with_metrics=False)
    else:
        with eval_mode(model):
            for batch in batches:
                _run_as_in_training(network, batch)
    if (ranks := data_ranks(engine).present()).size > 1:
        for values in (t for layer in layers for t in (layer.running_mean, layer.running_var)):
            values.copy_(ranks.sum(values) / ranks.size)


def _run_as_in_training(network: Network, batch: Any) -> None:
    inputs, _ = network.task.split(batch)
    if network.task.prepare_batch is None and not isinstance(
        batch, Tensor | tuple | list | Mapping
    ):
        raise TypeError(
            f"WeightAveraging cannot refit batch norm on a {type(batch).__name__}. Pass it an "
            "evaluator that knows such batches: create_evaluator(model, prepare_batch=...)."
        )
    network.task.predict(network.model, to_device(inputs, device_of(network.model)))
