"""Finding what a script's step function trains: its optimizers, their modules and its scalers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ignite.engine import Engine
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._compat.torch_compat import all_modules
from ignite_tb_ext._torch.modules import is_container, unwrap
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.core.listeners import entries_of, listener_in, owner_of
from ignite_tb_ext.engine.isolation.preserve import users_state
from ignite_tb_ext.state.slots import is_long
from ignite_tb_ext.state.walk import Node, Scope, find, public_attributes, walk

NAME_EACH = (
    "Say what it trains: attach StepEventsAdapter(model, optimizer) for each network, each with "
    "its own name=."
)


class AmbiguousError(ValueError):
    """The step function's optimizers can be shared out among networks in more than one way."""


class Found(NamedTuple):
    name: str
    model: nn.Module
    optimizers: list[Optimizer]


class Parts:
    """What an engine's step function refers to, and those of the user's handlers that train.

    Attributes:
        optimizers: Those of the step function; if it has none, those of the user's handlers.
        wrappers: The optimizers that only pass their step on to one of those, as Lookahead does.
        engines: Those that the step function may run.
        events: By optimizer, the events on which a function of the user's refers to it.
        in_step: The optimizers that the step function itself refers to.
    """

    def __init__(self, engine: Engine) -> None:
        self._nodes = _reached(_roots(engine))
        self.in_step = _values(self._nodes, Optimizer)
        self.events: dict[Optimizer, set[Any]] = {}
        for event, entries in entries_of(engine).items():
            for entry in entries:
                owner: Any = owner_of(entry)
                is_own = is_users(owner if hasattr(owner, "__qualname__") else type(owner))
                if is_own and listener_in(entry) is None:
                    nodes = _reached(entry, enters_modules=False)
                    for optimizer in _values(nodes, Optimizer):
                        self.events.setdefault(optimizer, set()).add(event)
                        self._nodes += nodes if not self.in_step else []
        self.engines: list[Engine] = _values(self._nodes, Engine)
        self.scalers: list[GradScaler] = _values(self._nodes, GradScaler)
        outer = {_innermost(found): found for found in _values(self._nodes, Optimizer)[::-1]}
        self.optimizers = list(outer)[::-1]
        self.wrappers = [o for o in _values(self._nodes, Optimizer) if o not in self.optimizers]
        self._names = {id(node.value): _name_of(node) for node in reversed(self._nodes)}
        self._names |= {id(inner): self._names[id(found)] for inner, found in outer.items()}
        self.in_step = list(map(_innermost, self.in_step))
        self.events = {_innermost(found): events for found, events in self.events.items()}

    def networks(self) -> list[Found]:
        """Each optimizer with the modules that own its parameters."""
        held = {optimizer: set(parameters_of(optimizer)) for optimizer in self.optimizers}
        for one in held:
            for other in (other for other in held if other is not one and held[one] & held[other]):
                raise AmbiguousError(
                    f"The step function has the optimizers {self._names[id(one)]} and "
                    f"{self._names[id(other)]}, which share parameters. {NAME_EACH}"
                )
        modules = _values(self._nodes, nn.Module)
        inner = {child for module in all_modules(modules) for child in module.children()}
        outermost = [module for module in modules if module not in inner]
        groups: list[tuple[list[nn.Module], list[Optimizer]]] = []
        for optimizer in held:
            owners, optimizers = _owners(outermost, held[optimizer], held.values()), [optimizer]
            for group in [group for group in groups if set(group[0]) & set(owners)]:
                groups.remove(group)
                owners, optimizers = [*dict.fromkeys(group[0] + owners)], group[1] + optimizers
            groups.append((owners, optimizers))
        found = [self._network(*group) for group in groups]
        if len(found) == 1:
            return [found[0]._replace(name="model")]
        if len({network.name for network in found}) < len(found):
            names = ", ".join(network.name for network in found)
            raise AmbiguousError(f"The step function's networks go by {names}. {NAME_EACH}")
        return found

    def _network(self, owners: list[nn.Module], optimizers: list[Optimizer]) -> Found:
        if len(owners) == 1:
            return Found(self._name(owners[0]), owners[0], optimizers)
        together = nn.Module()
        for at, owner in enumerate(owners):
            name = self._name(owner)
            together.add_module(f"{name}_{at}" if hasattr(together, name) else name, owner)
        return Found(self._names[id(optimizers[0])], together, optimizers)

    def _name(self, module: nn.Module) -> str:
        return self._names.get(id(module), type(module).__name__)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_at_hand(engine: Engine) -> list[Optimizer]:
    """Those that the step function refers to outside its modules, which is quick to find out."""
    return _values(_reached(_roots(engine), enters_modules=False), Optimizer)


def _roots(engine: Engine) -> tuple[Any, ...]:
    return step_function(engine), public_attributes(engine), users_state(engine)


def _reached(roots: Iterable[Any], *, enters_modules: bool = True) -> list[Node]:
    ends = (Optimizer, GradScaler) if enters_modules else (Optimizer, GradScaler, nn.Module)
    return walk(
        {Scope.STEP: enumerate(roots)},
        _is_data,
        lambda value: issubclass(type(value), ends),
    )


def _is_data(value: Any) -> bool:
    return is_long(value) or issubclass(type(value), DataLoader | Dataset)


def _values(nodes: list[Node], kind: type) -> list[Any]:
    return list(dict.fromkeys(node.value for node in nodes if issubclass(type(node.value), kind)))


def _innermost(optimizer: Optimizer) -> Optimizer:
    inside = find(vars(optimizer), kind=Optimizer, opaque=(Tensor, nn.Module))
    shared = (o for o in inside if o is not optimizer and o.param_groups is optimizer.param_groups)
    return next(map(_innermost, shared), optimizer)


def _name_of(node: Node) -> str:
    """The variable, attribute or key that holds it; in a list, the list's with the index."""
    if isinstance(node.key, str) or node.parent is None:
        return str(node.key).replace(".", "_").strip("_") or type(node.value).__name__
    return f"{_name_of(node.parent)}_{node.key}"


def _owners(
    modules: list[nn.Module], wanted: set[Tensor], every: Iterable[set[Tensor]]
) -> list[nn.Module]:
    """The fewest of these modules that have the parameters.

    A mere container, which has no `forward`, is taken apart if it serves several optimizers.
    """
    owners, left = [], set(wanted)
    own = {module: set(module.parameters()) for module in modules}
    for module in sorted(modules, key=lambda module: -len(own[module] & wanted)):
        if own[module] & left:
            left -= own[module]
            is_shared = sum(bool(own[module] & held) for held in every) > 1
            is_split = is_shared and is_container(unwrap(module))
            owners += _owners(list(module.children()), wanted, every) if is_split else [module]
    return sorted(owners, key=lambda owner: modules.index(owner) if owner in modules else -1)
