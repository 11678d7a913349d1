"""Taking back a stretch of training.

`state_dict` will not do: loading one replaces an optimizer's groups and tensors, which schedulers
and master weights hold on to, and it leaves out gradients and hooks. So everything is put back in
place, into the very objects that held it.
"""

import copy
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ignite_tb_ext import _compat
from ignite_tb_ext._distributed import local_part
from ignite_tb_ext.engine.guard import refill
from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.references import TRAINING_OBJECTS

_OWN_PACKAGES = ("ignite_tb_ext.engine.", "ignite_tb_ext.control.")


@contextmanager
def rolled_back(objects: Iterable[Any], saved: Iterable[Any] = ()) -> Iterator[None]:
    """On leaving, `objects` and all that they hold are as before. Copies wait on the CPU.

    A module's plain attributes are left to the guard. `saved` are objects of any other kind, which
    go through their `state_dict`.
    """
    with ExitStack() as undo:
        for each in saved:
            undo.callback(each.load_state_dict, copy.deepcopy(each.state_dict()))
        waiting = list(objects)
        seen: dict[int, Any] = {}
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen[id(value)] = value  # kept alive, so that its id stays its own
                waiting.extend(_remember(value, undo))
        yield


def _remember(value: Any, undo: ExitStack) -> Iterable[Any]:
    """Have `undo` restore `value` itself. Returns what it holds."""
    if isinstance(value, Tensor):
        copied = local_part(value).detach().to("cpu", copy=True)
        undo.callback(_put_back, value, copied)
        if not value.is_leaf:
            return ()
        undo.callback(setattr, value, "grad", value.grad)
        undo.callback(setattr, value, "requires_grad", value.requires_grad)
        return [value.grad]
    if isinstance(value, dict | list | set | deque):
        items = dict(value) if isinstance(value, dict) else list(value)
        undo.callback(refill, value, items)
        return items.values() if isinstance(items, dict) else items
    if isinstance(value, tuple):
        return value
    if isinstance(value, nn.Module):
        return [
            *value.parameters(False),
            *value.children(),
            *map(vars(value).get, _compat.MODULE_INTERNALS),
        ]
    if isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif isinstance(value, (Handler, *TRAINING_OBJECTS)) or _is_own(value):
        return [getattr(value, "__dict__", None)]
    return ()


def _is_own(value: Any) -> bool:
    return type(value).__module__.startswith(_OWN_PACKAGES)


def _put_back(tensor: Tensor, value: Tensor) -> None:
    target = local_part(tensor)
    if target.layout != torch.strided or target.shape != value.shape:
        target.data = value.to(target.device)
    elif not any(
        step == 0 and size > 1 for step, size in zip(target.stride(), target.shape, strict=True)
    ):
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(value)
