"""Standing in for a method of one object."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ignite_tb_ext._compat.torch_compat import never_compiled

# Is given the real function, and the arguments of the call.
StandIn = Callable[..., Any]


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """The stand-in that silences a method."""


def on_this_thread(stand_in: StandIn) -> StandIn:
    """A stand-in that leaves the calls of other threads to the real method."""
    thread = threading.get_ident()

    def choose(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        chosen = partial(stand_in, real) if threading.get_ident() == thread else real
        return chosen(*args, **kwargs)

    return choose


class Replaced:
    """A context in which `stand_in` gets the calls of one object's method."""

    def __init__(self, owner: object, name: str, stand_in: StandIn = do_nothing) -> None:
        self._owner, self._name, self._stand_in = owner, name, stand_in

    def __enter__(self) -> None:
        attributes, real = vars(self._owner), getattr(self._owner, self._name)
        self._own = attributes.get(self._name)
        method = attributes[self._name] = partial(_call, self._stand_in, real)
        # `GradScaler` reads the signature, and a scheduler looks for the mark that it has left.
        vars(method).update(getattr(real, "__dict__", {}), __wrapped__=real)
        vars(method)["__func__"] = getattr(real, "__func__", None)

    def __exit__(self, *exception: object) -> None:
        if self._own is None:
            vars(self._owner).pop(self._name, None)
        else:
            vars(self._owner)[self._name] = self._own


@never_compiled
def _call(stand_in: StandIn, /, *args: Any, **kwargs: Any) -> Any:
    return stand_in(*args, **kwargs)
