"""What can be told from a run's set-up about resuming it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ignite.engine import DeterministicEngine, Engine
from ignite.handlers import Checkpoint, EarlyStopping
from ignite.handlers.param_scheduler import BaseParamScheduler
from torch import nn

from ignite_tb_ext._torch.ignite_compat import is_running
from ignite_tb_ext.control.resume.run_state import engines_of
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.engine.network import networks


def known_limits(engine: Engine, extra: Mapping[str, Any]) -> Iterator[str]:
    if getattr(engine.state.dataloader, "persistent_workers", False):
        yield "persistent workers keep an RNG state of their own. Turn persistent_workers off"

    given = list(extra.values())
    covered = [getattr(each, "optimizer", None) for each in given]
    optimizers = [each for network in networks(engine) for each in network.optimizers]
    # Torch's schedulers leave their mark on the optimizer, and Ignite's are handlers.
    of_torch = any("initial_lr" in o.param_groups[0] and o not in covered for o in optimizers)
    handlers = (h for each in engines_of(engine) for h in owners_of(each, object))
    unsaved = [each for each in handlers if not any(each is other for other in given)]
    if of_torch or any(isinstance(each, BaseParamScheduler) for each in unsaved):
        yield "an optimizer has a scheduler that is not saved. Pass extra={'scheduler': scheduler}"
    if any(isinstance(each, EarlyStopping) for each in unsaved):
        yield "EarlyStopping would start counting anew. Pass extra={'stopper': stopper}"
    if any(isinstance(each, Checkpoint) and each.score_function is not None for each in unsaved):
        yield "a Checkpoint would forget its best score. Pass extra={'best': checkpoint}"

    if any(_drops_out_in_cudnn(m) for network in networks(engine) for m in network.model.modules()):
        yield (
            "cuDNN keeps an RNG state of its own for the dropout inside a recurrent layer. "
            "Stack single layers, with nn.Dropout between them"
        )


def refuse_unsuitable(engine: Engine) -> None:
    if is_running(engine):
        raise RuntimeError("AutoResume acts as the run starts. Attach it before calling run().")
    if isinstance(engine, DeterministicEngine):
        raise TypeError(
            "A DeterministicEngine reseeds and rewinds its data by itself, which AutoResume would "
            "undo. Leave deterministic=True out: AutoResume is exact without it."
        )


def has_stopped_early(extra: Mapping[str, Any]) -> bool:
    stoppers = (each for each in extra.values() if isinstance(each, EarlyStopping))
    return any(stopper.counter >= stopper.patience for stopper in stoppers)


def _drops_out_in_cudnn(module: nn.Module) -> bool:
    if not isinstance(module, nn.RNNBase) or not module.dropout or module.num_layers == 1:
        return False
    return torch.backends.cudnn.enabled and any(each.is_cuda for each in module.parameters())
