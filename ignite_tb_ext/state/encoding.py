"""Numbers, tensors, containers and objects, in types that a safe load accepts.

A number stands for itself. Anything else is `(kind, contents, is_original)`, where the last says
whether it is still the object that the run began with. Such an object is loaded in place, since
others may hold it too. Any other is replaced, since it may have begun as an alias of something.

A text may be a sample or a secret, so only its digest is stored. That serves for one that the
script holds from its start, such as the name of a stage. Other objects that it holds from its start
are stored by name. One that the run has made is stored as its class and its attributes.
"""

import copyreg
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.torch_compat import is_annotated
from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext.state.known import Known, digest, may_be_named, qualified
from ignite_tb_ext.state.slots import has_value_keys
from ignite_tb_ext.state.snapshot import put_back
from ignite_tb_ext.state.walk import ATOMS, refill

NUMBERS = frozenset({int, float, bool, type(None)})
_AS_THEY_ARE = NUMBERS | {torch.dtype, torch.device, torch.Size}
_BUILDERS: dict[str, Any] = {
    cls.__name__: cls for cls in (list, tuple, set, dict, int, float, OrderedDict, Counter)
}
_NOTHING = Known((), {})


class NotStateError(Exception):
    """A value is, or holds, something that is not stored, such as a file."""


def encoded(value: Any, is_original: Callable[[Any], bool], known: Known | None = None) -> Any:
    """`is_original` is asked about every text, tensor, container and object, and may raise too.

    Without `known`, objects are refused.
    """

    def encode(value: Any, within: tuple[int, ...]) -> Any:
        cls = type(value)
        if cls in _AS_THEY_ARE:
            return value
        if cls is str:
            return "text", digest(value), is_original(value)
        if known is not None and (name := known.name_of(value)) is not None:
            return "known", name, False
        if isinstance(value, Enum) and _is_defined(cls, known):
            return f"member {qualified(cls)}", value.name, False
        if cls in ATOMS or id(value) in within:
            raise NotStateError
        original, within = is_original(value), (*within, id(value))
        if known is not None and cls is nn.Parameter and not original:
            parts = [known.note_made(value), _encoded_tensor(value, False), value.requires_grad]
            return "parameter", parts, False
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return _encoded_tensor(value, original)
        if isinstance(value, dict) and {*map(type, value)} <= {str, int}:
            return (
                _kind_of_dict(value, known),
                {k: encode(v, within) for k, v in value.items()},
                original,
            )
        if has_value_keys(value):
            pairs = [encode(pair, within) for pair in value.items()]
            return _kind_of_dict(value, known), pairs, original
        if isinstance(value, tuple) and hasattr(value, "_fields") and _is_defined(cls, known):
            return f"record {qualified(cls)}", [encode(item, within) for item in value], False
        if cls in (list, tuple, set, deque):
            kind = f"deque {value.maxlen or ''}" if cls is deque else cls.__name__
            return kind, [encode(item, within) for item in value], original
        if known is not None and cls is MethodType:
            return f"method {value.__name__}", [encode(value.__self__, within)], False
        if known is not None and may_be_named(value) and _is_defined(value, known):
            return "function", qualified(value), False
        if known is not None and known.may_rebuild(cls) and _is_defined(cls, known):
            parts = [known.note_made(value), encode(_attributes_of(value), within)]
            return f"object {qualified(cls)}", parts, False
        raise NotStateError

    return encode(value, ())


def decoded(saved: Any, present: Any, device: torch.device | None, known: Known) -> Any:
    """The value, which is `present` itself if it was loaded in place."""
    if type(saved) in _AS_THEY_ARE:
        return saved
    kind, contents, is_original = saved
    if isinstance(contents, Tensor):
        return _tensor(kind, contents, is_original, present, device)
    kind, _, option = kind.partition(" ")
    if isinstance(contents, str):
        return _referred_to(kind, option, contents, known)
    if kind == "parameter":
        return _parameter(contents, present, device, known)
    if kind == "object":
        return _object(known.definition(option), contents, present, device, known)
    if isinstance(contents, dict):
        own = present if isinstance(present, dict) else {}
        items: Any = {k: decoded(item, own.get(k), device, known) for k, item in contents.items()}
    else:
        own = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        items = [decoded(item, own.get(at), device, known) for at, item in enumerate(contents)]
        items = dict(items) if kind in ("dict", "OrderedDict", "Counter", "mapping") else items
    if is_original and isinstance(present, list | dict | set | deque):
        refill(present, items)
        return present
    if kind == "method":
        return _required(getattr(items[0], option, None))
    if kind == "record":
        record = known.definition(option)
        if len(getattr(record, "_fields", ())) != len(items) or not issubclass(record, tuple):
            raise NotStateError
        return tuple.__new__(record, items)
    if kind == "mapping":
        cls = known.definition(option)
        mapping = _required(
            cls.__new__(cls) if isinstance(cls, type) and issubclass(cls, dict) else None
        )
        refill(mapping, items)
        return mapping
    if kind == "dict" and option:
        return defaultdict(_BUILDERS[option], items)
    return (
        deque(items, int(option) if option else None) if kind == "deque" else _BUILDERS[kind](items)
    )


def _is_defined(defined: Any, known: Known | None) -> bool:
    return (known or _NOTHING).definition(qualified(defined)) is defined


def _encoded_tensor(value: Any, original: bool) -> Any:
    if not isinstance(value, Tensor):
        if value.dtype.kind not in "biuf":
            raise NotStateError
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, torch.from_numpy(np.array(value)), original
    is_usual = type(value) in (Tensor, nn.Parameter) or is_sharded(value) or is_annotated(value)
    if not is_usual or value.is_meta or is_lazy(value):
        raise NotStateError
    # A view would take all of its base along.
    is_view = value.layout == torch.strided and not is_sharded(value) and _is_part(value)
    tensor = value.detach().clone() if is_view else value.detach()
    return "tensor" if value.is_cpu else "device tensor", tensor, original


def _kind_of_dict(value: dict[Any, Any], known: Known | None) -> str:
    factory = value.default_factory if isinstance(value, defaultdict) else None
    if isinstance(value, Counter):
        return "Counter"
    if factory is not None and factory in _BUILDERS.values():
        return f"dict {factory.__name__}"
    if type(value) not in (dict, OrderedDict, defaultdict) and _is_defined(type(value), known):
        return f"mapping {qualified(type(value))}"
    return "OrderedDict" if isinstance(value, OrderedDict) else "dict"


def _attributes_of(value: Any) -> dict[str, Any]:
    """What `copy.copy` would give an empty object of the class, if that is all that it does."""
    with suppress(Exception):
        build, arguments, state, *more = value.__reduce_ex__(2)
        usual = (copyreg.__newobj__, (type(value),)), (type(value), ())  # type: ignore[attr-defined]
        if (build, arguments) in usual and isinstance(state, dict | None) and not any(more):
            return dict(state or {})
    raise NotStateError


def _referred_to(kind: str, option: str, name: str, known: Known) -> Any:
    if kind == "member":
        return _required(getattr(known.definition(option), "__members__", {}).get(name))
    if kind == "function":
        return _required(found if may_be_named(found := known.definition(name)) else None)
    return _required(known.texts.get(name) if kind == "text" else known.get(name))


def _required(found: Any) -> Any:
    if found is None:  # the script has it no longer
        raise NotStateError
    return found


def _parameter(parts: list[Any], present: Any, device: Any, known: Known) -> Any:
    name, saved, requires_grad = parts
    value = decoded(saved, present, device, known)
    value = value if isinstance(value, nn.Parameter) else nn.Parameter(value, False)
    known.note_made(value, name)
    return value.requires_grad_(requires_grad)


def _object(cls: Any, parts: list[Any], present: Any, device: Any, known: Known) -> Any:
    """One that this start has made too is filled, since others may hold it."""
    if not known.may_rebuild(cls):
        raise NotStateError
    is_made = type(present) is cls and known.name_of(present) is None
    value = present if is_made else cls.__new__(cls)
    known.note_made(value, parts[0])
    state = decoded(parts[1], vars(value), device, known)
    getattr(value, "__setstate__", vars(value).update)(state)
    return value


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
