"""What a run's set-up says about how exactly it can be resumed."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ignite_tb_ext._compat.torch_compat import all_modules, communication_states
from ignite_tb_ext.control.schedule import Schedule
from ignite_tb_ext.control.warmup_decay import WarmupDecay
from ignite_tb_ext.core import Run
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.state.walk import find


def known_limits(engine: Engine, saved: Mapping[str, Any]) -> Iterator[str]:
    """The reasons why this run, which saves these objects, would not resume as the same run."""
    schedulers = (schedule.scheduler for schedule in Run(engine).handlers(Schedule))
    holders = (
        value for value in (*saved.values(), *schedulers) if not isinstance(value, Optimizer)
    )
    covered = list(find(*holders, kind=Optimizer))
    for handler in Run(engine).handlers(WarmupDecay):
        covered += [o for network in handler.networks(engine) for o in network.optimizers]
    optimizers = [optimizer for network in networks(engine) for optimizer in network.optimizers]
    # Torch's schedulers leave their mark on the optimizer, also one that nothing here can reach.
    groups = {id(optimizer.param_groups) for optimizer in covered}  # a wrapper's are the same
    if any(
        "initial_lr" in o.param_groups[0] and id(o.param_groups) not in groups for o in optimizers
    ):
        yield (
            "an optimizer has a scheduler that is not saved. Pass extra={'scheduler': scheduler}, "
            "or step it with Schedule(scheduler)"
        )

    modules = all_modules(network.model for network in networks(engine))
    if any(map(_communicates_with_state, modules)):
        yield (
            "DDP's communication hook keeps a state that is not saved, as PowerSGD does. It goes "
            "by DDP's buckets, which each start lays out anew"
        )
    if any(map(_drops_out_in_cudnn, modules)):
        yield (
            "cuDNN keeps an RNG state of its own for the dropout inside a recurrent layer. "
            "Stack single layers, with nn.Dropout between them"
        )


def _communicates_with_state(module: nn.Module) -> bool:
    states = communication_states(module) if isinstance(module, DistributedDataParallel) else ()
    return not all(state is None or isinstance(state, dist.ProcessGroup) for state in states)


def _drops_out_in_cudnn(module: nn.Module) -> bool:
    if not isinstance(module, nn.RNNBase) or not module.dropout or module.num_layers == 1:
        return False
    return torch.backends.cudnn.enabled and any(weight.is_cuda for weight in module.parameters())
