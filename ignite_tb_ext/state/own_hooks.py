"""Hooks that a model registers on its own layers in a forward pass.

It notes in an attribute that it has done so, as transformers' models do for `output_hidden_states`.
The note and the hooks go together: one without the other gives no hooks, or each of them twice.
"""

from collections.abc import Container, Iterable
from typing import Any

from torch import nn

from ignite_tb_ext._compat.torch_compat import hooks_of
from ignite_tb_ext._torch.users_code import is_users


def is_made_by(hook: Any, modules: Iterable[nn.Module]) -> bool:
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
    return any(id(h) not in known and is_packages(h) and is_made_by(h, [module]) for h in hooks)


def is_packages(hook: Any) -> bool:
    """Such a hook may also be a tool's, as of a class activation map. Only a new flag tells."""
    return not is_users(_code_of(hook))


def _code_of(hook: Any) -> Any:
    code = getattr(hook, "func", hook)
    return code if hasattr(code, "__qualname__") else type(code)


def _package_of(defined: Any) -> str:
    return str(defined.__module__).partition(".")[0]
