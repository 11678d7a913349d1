"""The one search for state: through attributes, containers, closures and global variables."""

import dataclasses
import operator
import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal

import numpy as np
import torch
from ignite.engine import Engine, State
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from ignite_tb_ext._compat.torch_compat import MODULE_INTERNALS, module_parts
from ignite_tb_ext._torch.rng import GENERATORS
from ignite_tb_ext._torch.users_code import is_users, is_users_module

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
CONTAINERS = (dict, list, deque, set, tuple)
_CONSTANTS = (Enum, np.generic, np.dtype, torch.dtype, torch.device)
_LIBRARIES = sys.stdlib_module_names | {"torch", "ignite", "ignite_tb_ext", "numpy"}
_READING = {*dir(tuple), *dir(frozenset), *dir(MappingProxyType)}  # such as a vocabulary's `get`
_MOST_PARTS = 1000  # in a data set, a longer container of other things holds its samples

Kind = Literal["leaf", "opaque", "container", "code", "class", "variable", "module", "object"]


class Scope(Enum):
    """What something belongs to. The values are in the order of searching."""

    MODEL, DATA, STEP, HANDLER = range(4)


@dataclasses.dataclass(eq=False, slots=True)
class Variable:
    """A variable of a function's. Its home is a closure's cell, or a Python module's globals."""

    name: str
    home: Any


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One object that has been found.

    Attributes:
        is_own: Whether its numbers and containers belong to the run, and not to a library that
            the script only uses, such as a progress bar.
        parent: The node through which it was first found, under `key`.
        identity: Is the same in every walk that finds the object.
    """

    value: Any
    kind: Kind
    scope: Scope
    is_own: bool
    parent: "Node | None"
    key: Any
    identity: Any = None


def walk(
    roots: Mapping[Scope, Iterable[tuple[Any, Any]]],
    skip: Callable[[Any], bool] | None = None,
    stop: Callable[[Any], bool] | None = None,
) -> list[Node]:
    """Every object that these reach, once, at any depth. A data set's samples are left out.

    Args:
        roots: By scope, pairs of a name and an object.
        skip: Says which objects to leave out, with what only they lead to.
        stop: Says which to give, but not to enter.
    """
    nodes: list[Node] = []
    seen: dict[Any, Any] = {}  # keeps each alive, so that its id stays its own

    def visit(parent: Node | None, scope: Scope, parts: Iterable[tuple[Any, Any]]) -> None:
        for key, value in parts:
            if type(value) in ATOMS:
                continue
            if type(value) is BuiltinMethodType:
                value = _owner_of(value, key)
            identity = (id(value.home), value.name) if type(value) is Variable else id(value)
            if identity not in seen:
                seen[identity] = value
                if (skip is None or not skip(value)) and (kind := kind_of(type(value))) != "opaque":
                    nodes.append(_node(value, kind, scope, parent, key))
                    nodes[-1].identity = identity

    for scope, named in roots.items():
        at = len(nodes)
        visit(None, scope, named)
        while at < len(nodes):
            node, at = nodes[at], at + 1
            if node.kind != "leaf" and (stop is None or not stop(node.value)):
                visit(node, node.scope, _children(node))
    return nodes


def find(*roots: Any, kind: Any, opaque: tuple[type, ...] = ()) -> list[Any]:
    """The outermost objects of a `kind` that these reach, but not through data or the `opaque`."""
    opaque = (*opaque, DataLoader, Dataset)
    nodes = walk(
        {Scope.STEP: enumerate(roots)},
        lambda value: issubclass(type(value), opaque),
        lambda value: issubclass(type(value), kind),
    )
    return [node.value for node in nodes if issubclass(type(node.value), kind)]


def parts_in(holder: Any) -> dict[Any, Any]:
    """What a dict, an object, a class or a variable holds, by name."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, nn.Module):
        return module_parts(holder)
    if type(holder) is Variable:
        with suppress(KeyError, ValueError):  # it is not assigned yet
            home = holder.home
            return {holder.name: home[holder.name] if type(home) is dict else home.cell_contents}
        return {}
    slots = (name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ()))
    parts = {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
    parts |= vars(holder) if type(holder).__dictoffset__ else {}
    return {name: part for name, part in parts.items() if name not in ("__dict__", "__weakref__")}


def assign(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is Variable and type(holder.home) is not dict:
        holder.home.cell_contents = value
    elif isinstance(holder, Variable | dict):
        (holder if isinstance(holder, dict) else holder.home)[key] = value
    else:  # a dataclass may be frozen
        (setattr if isinstance(holder, nn.Module | type) else object.__setattr__)(
            holder, key, value
        )


def refill(container: Any, items: Any) -> None:
    """Give a list, dict, set or deque these items, in place."""
    now, then = ([*x, *x.values()] if isinstance(x, Mapping) else x for x in (container, items))
    if len(now) == len(then) and all(map(operator.is_, now, then)):
        return  # it may be frozen, or be in use
    container.clear()
    if isinstance(items, Mapping):
        for key, item in items.items():  # a Counter's `update` would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and not issubclass(type(value), Engine)


_KINDS: weakref.WeakKeyDictionary[type, Kind] = weakref.WeakKeyDictionary()


def kind_of(cls: type) -> Kind:
    """A value's kind.

    It goes by the class, since `isinstance` would make a lazy proxy load what it stands for.
    """
    return _KINDS.get(cls) or _KINDS.setdefault(cls, _classified(cls))


def _classified(cls: type) -> Kind:
    if issubclass(cls, np.memmap | State):
        return "opaque"
    table: list[tuple[Any, Kind]] = [
        ((Tensor, np.ndarray, Engine, *GENERATORS), "leaf"),
        (CONTAINERS, "container"),
        ((FunctionType, MethodType, partial, GeneratorType, staticmethod, classmethod), "code"),
        (type, "class"),
        (Variable, "variable"),
        (nn.Module, "module"),
        ((SimpleNamespace, Namespace, DataLoader, Dataset, Sampler), "object"),
    ]
    for classes, kind in table:
        if issubclass(cls, classes):
            return kind
    packages = [str(base.__module__).partition(".")[0] for base in cls.__mro__]
    if "ignite_tb_ext" in packages:  # handlers and sinks look after their own state
        is_part = hasattr(cls, "state_dict") and not hasattr(cls, "attach")
        return "object" if is_part or dataclasses.is_dataclass(cls) else "opaque"
    if hasattr(cls, "state_dict") or packages[0] == "ignite":
        return "object"
    is_value = hasattr(cls, "__array__") or hasattr(cls, "__array_interface__")
    return "opaque" if is_value or packages[0] in _LIBRARIES or "enum" in packages else "object"


def _node(value: Any, kind: Kind, scope: Scope, parent: Node | None, key: Any) -> Node:
    is_own = parent is None or parent.is_own
    if kind == "module":
        scope, is_own = Scope.MODEL, True
    elif kind == "variable":
        scope = Scope.STEP if scope is Scope.MODEL else scope
    elif kind == "class" or type(value) is FunctionType:
        is_own = is_users(value) or (scope is Scope.MODEL and not _is_library(value))
    elif kind == "object":
        scope = Scope.DATA if isinstance(value, DataLoader | Dataset | Sampler) else scope
        is_record = type(value) in (SimpleNamespace, Namespace) or dataclasses.is_dataclass(value)
        is_inside = scope in (Scope.MODEL, Scope.DATA) or has_state_dict(value)
        if str(type(value).__module__).startswith("omegaconf."):  # its dataclasses are bookkeeping
            return Node(value, kind, scope, is_own and not is_record, parent, key)
        is_own = is_inside or is_users(type(value)) or (is_own and (is_record or _is_plain(value)))
    return Node(value, kind, scope, is_own, parent, key)


def _owner_of(method: BuiltinMethodType, key: Any) -> Variable | None:
    """What `losses.append` or `generator.random` acts on. Nothing else may lead to it."""
    name, owner = f"{key}.{method.__name__}", method.__self__
    may_change = kind_of(type(owner)) in ("leaf", "container") and method.__name__ not in _READING
    return Variable(name, {name: owner}) if may_change else None


def _is_plain(value: Any) -> bool:
    """Whether another package's object holds only values, as a meter does, and no client."""
    if _is_library(type(value)):
        return False
    others = (x for x in parts_in(value).values() if type(x) not in ATOMS)
    kinds = (kind_of(type(x)) for x in others if not issubclass(type(x), _CONSTANTS))
    return all(kind in ("leaf", "container", "code", "class") for kind in kinds)


def _children(node: Node) -> Iterable[tuple[Any, Any]]:
    value = node.value
    if node.kind == "container":
        return _items(value, node.scope)
    if node.kind == "code":
        return _references(value)
    if node.kind == "class":
        own = vars(value).items() if is_users(value) else ()
        parts = [item for item in own if callable(item[1]) or not item[0].startswith("__")]
        return [*parts, *enumerate(value.__bases__ if parts else ())]
    parts = list(parts_in(value).items())
    if node.kind == "variable" or _is_library(type(value)):
        return parts
    return [*parts, (type(value).__name__, type(value))]


def _items(container: Any, scope: Scope) -> Iterable[tuple[Any, Any]]:
    values = container.values() if isinstance(container, dict) else container
    is_long = scope is Scope.DATA and len(values) > _MOST_PARTS
    if is_long and not _is_no_sample(type(next(iter(values)))):
        return ()
    wanted = set(map(type, values)) - ATOMS
    if scope is Scope.DATA:  # beside a data set stand the other stages of its pipeline
        has_stages = any(issubclass(cls, IterableDataset) for cls in wanted)
        wanted = {c for c in wanted if _is_no_sample(c) or (has_stages and kind_of(c) == "object")}
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [item for item in list(items) if type(item[1]) in wanted] if wanted else ()


def _is_no_sample(cls: type) -> bool:
    return issubclass(cls, (Callable, DataLoader, Dataset, Sampler, *GENERATORS))  # type: ignore[arg-type]


def _references(code: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(code, partial):
        return [("func", code.func), *enumerate(code.args), *code.keywords.items()]
    if isinstance(code, GeneratorType):
        return list(code.gi_frame.f_locals.items()) if code.gi_frame else ()
    if not isinstance(code, FunctionType):
        owner = getattr(code, "__self__", None)
        # A subclass of Engine may hold the model.
        held = public_attributes(owner) if isinstance(owner, Engine) else {}
        return [(type(owner).__name__, owner), ("func", code.__func__), *held.items()]
    variables = list(map(Variable, code.__code__.co_freevars, code.__closure__ or ()))
    variables = [variable for variable in variables if variable.name != "__class__"]  # `super`'s
    names = () if _is_library(code) else _names_in(code.__code__)
    homes = [code.__globals__]
    for home in homes:  # the list grows by the user's own modules, as in `config.steps`
        variables += [Variable(name, home) for name in names if name in home]
        for module in (home[name] for name in names if type(home.get(name)) is ModuleType):
            is_new = not any(vars(module) is known for known in homes)
            if (
                is_new
                and not _is_library_name(module.__name__)
                and is_users_module(module.__name__)
            ):
                homes.append(vars(module))
    defaults = [*enumerate(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).items()]
    return [*((variable.name, variable) for variable in variables), *defaults]


def texts_in(nodes: Collection[Node]) -> set[str]:
    """The texts that the script's own functions, objects and layers hold, apart from its data."""
    found: set[str] = set()
    classes = {type(node.value) for node in nodes if node.kind == "module"}
    for node in (node for node in nodes if node.is_own and node.scope is not Scope.DATA):
        value, parts = node.value, list[Any]()
        if type(value) is FunctionType:
            parts = texts_of(value)
        elif node.kind == "container" and len(value) <= _MOST_PARTS:
            parts = [*value, *value.values()] if isinstance(value, dict) else list(value)
        elif node.kind in ("variable", "object", "module"):
            parts = list(parts_in(value).values())
        found.update(part for part in parts if type(part) is str)
    return found.union(*map(texts_of_class, classes))


def texts_of_class(cls: type) -> set[str]:
    """The texts in its methods."""
    return {text for base in cls.__mro__ for part in vars(base).values() for text in texts_of(part)}


def texts_of(function: Any) -> list[str]:
    """The texts in a function's code and among its defaults."""
    if type(function) is not FunctionType:
        return []
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [part for part in (*_constants_in(function.__code__), *defaults) if type(part) is str]


def public_attributes(engine: Engine) -> dict[str, Any]:
    own = ("state", "last_event_name")
    return {
        k: v for k, v in vars(engine).items() if not (k.startswith(("_", "should_")) or k in own)
    }


def module_state(module: nn.Module) -> dict[str, Any]:
    """The state that one module carries beside its weights: plain attributes, and buffers."""
    plain = {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
    return plain | dict(module.named_buffers(recurse=False))


def _is_library(defined: Any) -> bool:
    return _is_library_name(str(defined.__module__))


def _is_library_name(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (*code.co_names, *(name for function in inner for name in _names_in(function)))


def _constants_in(code: CodeType | tuple[Any, ...]) -> Iterator[Any]:
    for constant in code.co_consts if isinstance(code, CodeType) else code:
        yield from _constants_in(constant) if type(constant) in (CodeType, tuple) else [constant]
