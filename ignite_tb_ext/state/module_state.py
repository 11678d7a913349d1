"""What one module refers to, and how to make it do so again."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import (
    CHILDREN,
    MODULE_HOOKS,
    MODULE_INTERNALS,
    own_buffers,
    own_parameters,
    set_own_buffers,
)
from ignite_tb_ext.state.walk import refill


class ModuleState(NamedTuple):
    """No tensor is copied. `tables` has copies of torch's own dicts that are not empty."""

    module: nn.Module
    kind: type[nn.Module]
    training: bool
    attributes: dict[str, Any]
    parameters: set[str]
    buffers: dict[str, Tensor | None]
    tables: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module) -> "ModuleState":
        held = vars(module).copy()
        filled = filter(held.get, MODULE_INTERNALS)
        tables = {name: held[name].copy() for name in filled if isinstance(held[name], dict | set)}
        parameters, buffers = set(own_parameters(module)), own_buffers(module)
        return cls(module, type(module), module.training, held, parameters, buffers, tables)

    @property
    def has_other_parameters(self) -> bool:
        return own_parameters(self.module).keys() != self.parameters

    @property
    def has_other_layers(self) -> bool:
        layers = vars(self.module).get(CHILDREN)
        return type(layers) is dict and layers != self.tables.get(CHILDREN, {})

    @property
    def has_other_flags(self) -> bool:
        flags = {k: v for k, v in vars(self.module).items() if type(v) in (bool, str)}
        names = flags.keys() - MODULE_INTERNALS
        return any(flags[name] is not self.attributes.get(name) for name in names)

    def new_hooks(self) -> Iterator[tuple[nn.Module, str, int]]:
        """Each as the module, the name of its table, and its key."""
        held = vars(self.module)
        for name in filter(held.get, MODULE_HOOKS):
            keys = held[name].keys() - self.tables.get(name, ())
            yield from ((self.module, name, key) for key in keys)

    def restore_attributes(self, *, keeps_flags: bool) -> None:
        """Restore the buffers too. With the flags, it keeps the blanks that have been filled."""
        held = vars(self.module).items() if keeps_flags else ()
        kept = {k: v for k, v in held if type(v) in (bool, str) or self.attributes.get(k) is None}
        refill(vars(self.module), self.attributes | kept if kept else self.attributes)
        set_own_buffers(self.module, self.buffers)

    def restore_tables(self, names: Iterable[str]) -> None:
        for name in names:
            if isinstance(table := self.attributes.get(name), dict | set):
                refill(table, self.tables.get(name, {}))
