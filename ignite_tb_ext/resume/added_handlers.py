"""The script's handlers and hooks that come or go in mid-run, which no checkpoint brings back."""

from collections import Counter
from collections.abc import Mapping
from inspect import isroutine

from ignite.engine import Engine

from ignite_tb_ext._compat.torch_compat import all_modules, hooks_of
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.core.listeners import owner_of, users_entries
from ignite_tb_ext.core.settings import is_built_in
from ignite_tb_ext.resume.search import saved_networks


class AddedHandlers:
    """Counts them by name, from the call of `begin` on."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._first: Counter[str] | None = None

    def begin(self) -> None:
        self._first = self._present()

    def counts(self) -> dict[str, int]:
        now = self._present()
        now.subtract(now if self._first is None else self._first)
        return {name: count for name, count in now.items() if count}

    def missing(self, earlier: Mapping[str, int]) -> str | None:
        """One that an earlier start had added or removed, and this one has not."""
        now = self.counts()
        return next((name for name in earlier if earlier[name] != now.get(name)), None)

    def _present(self) -> Counter[str]:
        owners = map(owner_of, users_entries(self._engine))
        modules = all_modules(network.model for network in saved_networks(self._engine))
        hooks = (getattr(hook, "func", hook) for module in modules for hook in hooks_of(module))
        others = [owner for owner in owners if not is_built_in(owner)]
        others += [hook for hook in hooks if is_users(hook if isroutine(hook) else type(hook))]
        return Counter((o if isroutine(o) else type(o)).__name__ for o in others)
