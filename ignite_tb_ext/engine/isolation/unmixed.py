"""Running a model so that each sample's result does not depend on the rest of its batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ignite_tb_ext._compat.torch_compat import BatchNorm, all_modules
from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext.engine.isolation.preserve import models_used_by, preserve_state


@contextmanager
def unmixed(engine: Engine, *things: Any) -> Iterator[None]:
    """`preserve_state`, with no dropout, no batch statistics, and no collective of DDP's.

    Each model's outermost module keeps its mode, since it may give a loss in train mode only.
    """
    with preserve_state(engine, *things):
        models = models_used_by(engine)
        roots = set(map(unwrap, models))
        for module in all_modules(models):
            vars(module)["train"] = partial(_unchanged, module)  # a step function may call it
            if isinstance(module, BatchNorm) and not module.track_running_stats:
                raise LookupError("This batch norm has only its batch's statistics.")
            if isinstance(module, DistributedDataParallel):
                vars(module)["forward"] = _calling(module.module)
            elif isinstance(module, nn.RNNBase):  # cuDNN cannot differentiate it in eval mode
                module.dropout = 0
            # transformers checkpoints activations in train mode only.
            elif module not in roots and not vars(module).get("gradient_checkpointing"):
                module.training = False
        yield


def _unchanged(module: nn.Module, mode: bool = True) -> nn.Module:
    return module


def _calling(module: torch.nn.Module) -> Any:
    return lambda *args, **kwargs: module(*args, **kwargs)
