"""What a model changes of itself in a forward pass: its weights, its layers or their hooks.

It notes in a flag that it has done so, as transformers' models do for `output_hidden_states`. The
flag and the change go together: one without the other gives no change, or the same one twice.
"""

from collections.abc import Collection, Container, Iterable
from typing import Any

from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import BACKWARD_HOOKS, CHILDREN, hooks_of
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.state.module_state import ModuleState


def settle_own_changes(
    states: Collection[ModuleState],
    weights: Iterable[Tensor],
    written: Iterable[Tensor],
    keeps_layers: bool,
) -> set[nn.Module]:
    """Undo those that can be undone. Returns the modules whose flags must stay with their change.

    Args:
        states: The modules as they were.
        weights: Those that they had.
        written: Those of the weights that have been written into.
        keeps_layers: Whether new layers stay, unless this undoes them.
    """
    changed = {weight for weight in written if weight.ndim > 1}  # a scale may be clamped each time
    rebuilt = [state for state in states if keeps_layers and state.has_other_layers]
    changed |= {p for state in rebuilt for p in state.module.parameters()}.difference(weights)
    hooks = [hook for state in states for hook in state.new_hooks()]
    flagged = {s.module for s in states if (changed or rebuilt or hooks) and s.has_other_flags}
    kept = {module for module in flagged if not changed.isdisjoint(module.parameters())}
    undone = {layer for module in flagged - kept for layer in module.modules()}
    for state in rebuilt:
        state.restore_tables([CHILDREN] if state.module in undone else [])
    for module, name, key in hooks:
        table = vars(module)[name]
        makers = flagged if _is_packages(table[key]) else {state.module for state in states}
        if _is_made_by(table[key], makers - kept):
            del table[key]
        elif name == BACKWARD_HOOKS:  # it needs a flag of torch's, and `inplace=False`
            kept.add(module)
    return kept


def _is_made_by(hook: Any, modules: Iterable[nn.Module]) -> bool:
    """Whether a hook's code is in the class of one of these modules, or in that class's package."""
    code = _code_of(hook)
    if _package_of(code) in ("torch", "builtins", "ignite_tb_ext"):
        return False
    classes = {base for module in modules for base in type(module).__mro__}
    if is_users(code):
        return any(code.__qualname__.startswith(f"{cls.__qualname__}.") for cls in classes)
    return _package_of(code) in map(_package_of, classes)


def has_hooked_itself(module: nn.Module, known: Container[int] = ()) -> bool:
    """Whether its layers have a hook from its own package, beside those with the `known` ids."""
    hooks = (hook for layer in module.modules() for hook in hooks_of(layer))
    return any(id(h) not in known and _is_packages(h) and _is_made_by(h, [module]) for h in hooks)


def _is_packages(hook: Any) -> bool:
    """Such a hook may also be a tool's, as of a class activation map. Only a new flag tells."""
    return not is_users(_code_of(hook))


def _code_of(hook: Any) -> Any:
    code = getattr(hook, "func", hook)
    return code if hasattr(code, "__qualname__") else type(code)


def _package_of(defined: Any) -> str:
    return str(defined.__module__).partition(".")[0]
