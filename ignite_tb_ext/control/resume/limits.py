"""What a run's set-up says about how exactly it can be resumed."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint, EarlyStopping
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch import nn

from ignite_tb_ext.control.resume.run_state import engines_of
from ignite_tb_ext.control.schedule import Schedule
from ignite_tb_ext.core import Run
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.engine.network import networks


def known_limits(engine: Engine, extra: Mapping[str, Any]) -> Iterator[str]:
    """The reasons why this run, if resumed, would not be exactly the same run."""
    if getattr(engine.state.dataloader, "persistent_workers", False):
        yield "persistent workers keep an RNG state of their own. Turn persistent_workers off"

    schedulers = (schedule.scheduler for schedule in Run(engine).handlers(Schedule))
    covered = [getattr(value, "optimizer", None) for value in (*extra.values(), *schedulers)]
    optimizers = [optimizer for network in networks(engine) for optimizer in network.optimizers]
    # Torch's schedulers leave their mark on the optimizer, and Ignite's are handlers.
    of_torch = any("initial_lr" in o.param_groups[0] and o not in covered for o in optimizers)
    owners = (owner for member in engines_of(engine) for owner in owners_of(member))
    unsaved = [owner for owner in owners if not any(owner is value for value in extra.values())]
    if of_torch or any(isinstance(owner, BaseParamScheduler) for owner in unsaved):
        yield (
            "an optimizer has a scheduler that is not saved. Pass extra={'scheduler': "
            "scheduler}, or step it with Schedule(scheduler)"
        )
    if any(isinstance(owner, EarlyStopping) for owner in unsaved):
        yield "EarlyStopping would start counting anew. Pass extra={'stopper': stopper}"
    if any(isinstance(owner, Checkpoint) and owner.score_function is not None for owner in unsaved):
        yield "a Checkpoint would forget its best score. Pass extra={'best': checkpoint}"

    if any(_drops_out_in_cudnn(m) for network in networks(engine) for m in network.model.modules()):
        yield (
            "cuDNN keeps an RNG state of its own for the dropout inside a recurrent layer. "
            "Stack single layers, with nn.Dropout between them"
        )


def has_stopped_early(extra: Mapping[str, Any]) -> bool:
    stoppers = (value for value in extra.values() if isinstance(value, EarlyStopping))
    return any(stopper.counter >= stopper.patience for stopper in stoppers)


def _drops_out_in_cudnn(module: nn.Module) -> bool:
    if not isinstance(module, nn.RNNBase) or not module.dropout or module.num_layers == 1:
        return False
    return torch.backends.cudnn.enabled and any(weight.is_cuda for weight in module.parameters())
