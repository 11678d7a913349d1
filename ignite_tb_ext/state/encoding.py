"""Numbers, tensors, arrays and containers of those, in types that a safe load accepts.

A number stands for itself. Anything else is `(kind, contents, is_original)`, where the last says
whether it is still the object that the run began with. Such an object is loaded in place, since
others may hold it too. Any other is replaced, since it may have begun as an alias of something.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.torch_compat import is_annotated
from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext.state.snapshot import put_back
from ignite_tb_ext.state.walk import ATOMS, refill

NUMBERS = frozenset({int, float, bool, type(None)})
_BUILDERS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, dict, int, float)}


class NotStateError(Exception):
    """A value is, or holds, something that is not stored, such as a text."""


def encoded(value: Any, is_original: Callable[[Any], bool], within: tuple[int, ...] = ()) -> Any:
    """`is_original` is asked about every tensor, array and container, and may raise too."""
    if type(value) in NUMBERS:
        return value
    if type(value) in ATOMS or id(value) in within:
        raise NotStateError
    original, within = is_original(value), (*within, id(value))
    if isinstance(value, Tensor):
        is_usual = type(value) in (Tensor, nn.Parameter) or is_sharded(value) or is_annotated(value)
        if not is_usual or value.is_meta or is_lazy(value):
            raise NotStateError
        # A view would take all of its base along.
        is_view = value.layout == torch.strided and not is_sharded(value) and _is_part(value)
        tensor = value.detach().clone() if is_view else value.detach()
        return "tensor" if value.is_cpu else "device tensor", tensor, original
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, torch.from_numpy(np.array(value)), original
    if isinstance(value, dict) and {*map(type, value)} <= {str, int}:
        factory = getattr(value, "default_factory", int if isinstance(value, Counter) else None)
        kind = f"dict {factory.__name__}" if factory in _BUILDERS.values() else "dict"  # type: ignore[union-attr]
        return kind, {k: encoded(v, is_original, within) for k, v in value.items()}, original
    if type(value) in (list, tuple, set, deque):
        kind = f"deque {value.maxlen or ''}" if type(value) is deque else type(value).__name__
        return kind, [encoded(item, is_original, within) for item in value], original
    raise NotStateError


def decoded(saved: Any, present: Any, device: torch.device | None) -> Any:
    """The value. That is `present` itself, if it has been loaded in place."""
    if type(saved) in NUMBERS:
        return saved
    kind, contents, is_original = saved
    if isinstance(contents, Tensor):
        return _tensor(kind, contents, is_original, present, device)
    if isinstance(contents, dict):
        known = present if isinstance(present, dict) else {}
        items: Any = {key: decoded(item, known.get(key), device) for key, item in contents.items()}
    else:
        own = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        items = [decoded(item, own.get(at), device) for at, item in enumerate(contents)]
    if is_original and isinstance(present, list | dict | set | deque):
        refill(present, items)
        return present
    kind, _, option = kind.partition(" ")
    if kind == "dict" and option:
        return defaultdict(_BUILDERS[option], items)
    return (
        deque(items, int(option) if option else None) if kind == "deque" else _BUILDERS[kind](items)
    )


def _tensor(kind: str, value: Any, is_original: bool, present: Any, device: Any) -> Any:
    if kind in ("array", "scalar"):
        value = value.numpy().copy() if kind == "array" else value.numpy()[()]
    is_alike = isinstance(present, Tensor if isinstance(value, Tensor) else np.ndarray)
    fits = is_alike and not is_lazy(present) and present.shape == value.shape
    if isinstance(value, Tensor) and fits:
        value = sharded_like(value, present)
    has_moved = kind == "device tensor" and fits and present.is_cpu and str(device) != "cpu"
    is_same = fits and is_original and not has_moved and present.dtype == value.dtype
    if is_same or (fits and isinstance(present, nn.Parameter)):
        put_back(present, value.to_local() if kind != "array" and is_sharded(value) else value)
        return present
    if kind != "device tensor":
        return value.clone() if kind == "tensor" else value
    return value.to(present.device if fits and not has_moved else device, copy=True)


def _is_part(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > tensor.nbytes
