"""The script's code between the calls of `run` that a restart skips."""

import sys
import traceback
from collections.abc import Callable

import torch
from ignite.engine import Engine

from ignite_tb_ext._compat.ignite_compat import is_running
from ignite_tb_ext._compat.torch_compat import all_modules
from ignite_tb_ext._torch.hooks import Hooks, is_observed
from ignite_tb_ext.engine.network import networks


def watch_later_weights(engine: Engine, hooks: Hooks, warn: Callable[[str], None]) -> None:
    """That code runs again, and takes the checkpoint's weights for those of its own call.

    Saving them would overwrite the files of the earlier start, so that is refused.
    """
    epoch = engine.state.epoch
    cause = (
        "the code after a run() that had finished is running again, on the later weights of "
        f"iteration {engine.state.iteration}"
    )
    advice = (
        f"Skip that code while trainer.state.epoch, now {epoch}, is above the call's max_epochs, "
        "and pass what it changes in extra=; or move it to a handler of EPOCH_COMPLETED"
    )

    def on_forward(*_: object) -> None:
        if not torch.compiler.is_compiling() and is_observed() and not is_running(engine):
            warn(f"{cause}. {advice}")

    def on_state_dict(*_: object) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))  # noqa: SLF001
        packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
        caller = next((package for package in packages if package != "torch"), None)
        if caller not in ("ignite", "ignite_tb_ext") and not is_running(engine):
            raise RuntimeError(f"state_dict() would give the wrong weights: {cause}. {advice}.")

    for module in all_modules(network.model for network in networks(engine)):
        if not isinstance(module, torch.jit.ScriptModule):
            hooks.add(module.register_forward_pre_hook(on_forward))
            hooks.add(module.register_state_dict_pre_hook(on_state_dict))
