"""Fitting batch norm's statistics to other weights."""

from collections.abc import Iterable
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext import _compat
from ignite_tb_ext._distributed import sum_over_ranks, world_size
from ignite_tb_ext.control.freeze_layers import FreezeLayers
from ignite_tb_ext.engine.attachments import handlers_of
from ignite_tb_ext.engine.batches import batch_size, call_model, split_batch, to_device
from ignite_tb_ext.engine.guard import eval_mode
from ignite_tb_ext.engine.modules import device_of
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.side_evaluation import evaluate_aside
from ignite_tb_ext.engine.stepper import Stepper


def refit_batch_norm(
    engine: Engine, network: Network, batches: Iterable[Any], evaluator: Engine | None
) -> None:
    """Make the statistics the plain mean over `batches`. Call it inside `side_run`."""
    model = network.model
    model.train()
    for freezer in handlers_of(engine, FreezeLayers):
        freezer._choose(engine)  # after an early stop, it has let go of its layers
        for frozen in freezer._hooks:
            frozen.training = False
    layers: list[Any] = [m for m in model.modules() if isinstance(m, _compat.BatchNorm)]
    layers = [layer for layer in layers if layer.training and layer.track_running_stats]
    if not layers:
        return
    for layer in layers:  # `side_run` undoes all of this
        layer.reset_running_stats()
        layer.momentum = None  # a plain mean over the batches
        layer.train = lambda mode=True: None  # a hook would not reach into a compiled model
    makes_noise = isinstance(network, Stepper) and network._latent_dim is not None
    if evaluator is not None and not makes_noise:
        evaluate_aside(evaluator, batches, with_metrics=False)
    else:
        with eval_mode(model), torch.no_grad():
            for batch in batches:
                _run_as_in_training(network, batch)
    if world_size() > 1:
        for each in (t for layer in layers for t in (layer.running_mean, layer.running_var)):
            each.copy_(sum_over_ranks(each) / world_size())


def _run_as_in_training(network: Network, batch: Any) -> None:
    model, stepper = network.model, network if isinstance(network, Stepper) else None
    if stepper and stepper._latent_dim:
        dtype = next(iter(network.parameters.values())).dtype
        inputs = torch.randn(batch_size(batch) or 1, stepper._latent_dim, dtype=dtype)
    elif stepper and stepper._prepare_batch:
        inputs = _inputs_of(stepper._prepare_batch(batch))
    else:
        inputs = _inputs_of(batch)
    predict = (stepper and stepper._predict) or call_model
    predict(model, to_device(inputs, device_of(model)))


def _inputs_of(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return batch
    if not isinstance(batch, tuple | list):
        raise TypeError(
            f"WeightAveraging cannot refit batch norm on a {type(batch).__name__}. Pass it an "
            "evaluator that knows such batches: create_evaluator(model, prepare_batch=...)."
        )
    return batch[0] if len(batch) == 1 else split_batch(batch)[0]
