"""What a run's set-up says about how exactly it can be resumed."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine
from torch import nn

from ignite_tb_ext.control.schedule import Schedule
from ignite_tb_ext.core import Run
from ignite_tb_ext.engine.network import networks


def known_limits(engine: Engine, saved: Mapping[str, Any]) -> Iterator[str]:
    """The reasons why this run, which saves these objects, would not resume as the same run."""
    if getattr(engine.state.dataloader, "persistent_workers", False):
        yield "persistent workers keep an RNG state of their own. Turn persistent_workers off"

    schedulers = (schedule.scheduler for schedule in Run(engine).handlers(Schedule))
    covered = [getattr(value, "optimizer", None) for value in (*saved.values(), *schedulers)]
    optimizers = [optimizer for network in networks(engine) for optimizer in network.optimizers]
    # Torch's schedulers leave their mark on the optimizer, also one that nothing here can reach.
    if any("initial_lr" in o.param_groups[0] and o not in covered for o in optimizers):
        yield (
            "an optimizer has a scheduler that is not saved. Pass extra={'scheduler': scheduler}, "
            "or step it with Schedule(scheduler)"
        )

    if any(_drops_out_in_cudnn(m) for network in networks(engine) for m in network.model.modules()):
        yield (
            "cuDNN keeps an RNG state of its own for the dropout inside a recurrent layer. "
            "Stack single layers, with nn.Dropout between them"
        )


def unsaved_reason(kinds: list[str]) -> str:
    return (
        f"the step or a handler holds state that changes and is not saved: {', '.join(kinds)}. "
        "Pass each in extra={'name': ...}"
    )


def _drops_out_in_cudnn(module: nn.Module) -> bool:
    if not isinstance(module, nn.RNNBase) or not module.dropout or module.num_layers == 1:
        return False
    return torch.backends.cudnn.enabled and any(weight.is_cuda for weight in module.parameters())
