"""A block without side effects."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from ignite.engine import Engine
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from ignite_tb_ext._torch.ignite_compat import step_function
from ignite_tb_ext._torch.loaders import generators_of
from ignite_tb_ext._torch.references import held_by, is_stateful
from ignite_tb_ext._torch.rng import rng_state, set_rng_state
from ignite_tb_ext._torch.torch_compat import all_modules, is_compiled
from ignite_tb_ext.core import Handler, RunEvents
from ignite_tb_ext.core.attachments import announce
from ignite_tb_ext.engine.isolation.snapshot import ModelSnapshot, Snapshot
from ignite_tb_ext.engine.network import models_of, networks


@contextmanager
def preserve_state(
    *things: Any, hide_gradients: bool = False, weights: bool = False, lazily: bool = False
) -> Iterator[None]:
    """Run a model or draw data inside this block, and training goes on as if you had not.

    On leaving it restores the RNG state of torch, numpy and `random`, and of each module its mode,
    buffers, gradients and plain attributes, where recurrent models keep their hidden state. It
    cannot undo what you write into a weight or a gradient in place.

    Args:
        things: Engines, modules, and loaders that may have generators of their own. An engine
            stands for its loader and its networks. If you name no module, it also stands for the
            others that its step function refers to, such as a teacher.
        hide_gradients: Have every `.grad` be None inside. By default they can be read.
        weights: Undo training too: weights, handlers among `things`, and the optimizers,
            schedulers and other objects with a `state_dict` that are among them or that the step
            function refers to. The copies wait on the CPU.
        lazily: Copy no tensor until a module is called. This is what an `Observer` does.

    Examples:
        >>> before = torch.get_rng_state()
        >>> with preserve_state(trainer):
        ...     model.eval()(torch.randn(8, 4)).sum().backward()
        >>> model.training, model.weight.grad, torch.equal(torch.get_rng_state(), before)
        (True, None, True)
    """
    engines = [thing for thing in things if isinstance(thing, Engine)]
    named = [thing for thing in things if isinstance(thing, nn.Module)]
    found = (models_of(engine).values() if named else models_used_by(engine) for engine in engines)
    models = [*chain(*found), *named]
    modules = all_modules(models)
    with Snapshot() as undo:
        undo.callback(set_rng_state, rng_state())
        for data in (*things, *(engine.state.dataloader for engine in engines)):
            undo.add(*() if isinstance(data, nn.Module) else generators_of(data))
        snapshot = undo.enter_context(ModelSnapshot(modules))
        if lazily and (snapshot.has_lazy_layers or not any(map(_may_change_unseen, modules))):
            undo.enter_context(_capturing_on_call(snapshot))
        else:
            snapshot.capture(hide_gradients=hide_gradients and not weights)
        if weights:
            trained = (found for engine in engines for found in _trained_by(engine))
            undo.add(*models, *trained, *(vars(t) if isinstance(t, Handler) else t for t in things))
        for engine in () if weights else engines:  # training keeps its hidden state
            announce(engine, RunEvents.STATE_PRESERVED)
        yield


def models_used_by(engine: Engine) -> list[nn.Module]:
    """Its networks, and the other modules that its step function refers to."""
    on_state = (value for value in vars(engine.state).values() if isinstance(value, nn.Module))
    others = [*held_by(step_function(engine), nn.Module), *on_state]
    return [
        *models_of(engine).values(),
        *(m for m in others if not any(map(is_lazy, m.parameters()))),
    ]


def _trained_by(engine: Engine) -> list[Any]:
    optimizers = [network.optimizers for network in networks(engine)]
    return [
        *optimizers,
        *held_by(step_function(engine)),
        *filter(is_stateful, vars(engine.state).values()),
    ]


def _may_change_unseen(module: nn.Module) -> bool:
    """No hook sees into compiled code, and a recurrent model is reset before it is called."""
    return is_compiled(module) or hasattr(type(module), "reset")


def _capturing_on_call(snapshot: ModelSnapshot) -> RemovableHandle:
    """Capture the modules when this thread first calls one of them."""
    thread, is_captured = threading.get_ident(), False

    def hook(module: nn.Module, inputs: Any) -> None:
        nonlocal is_captured
        if torch.compiler.is_compiling() or threading.get_ident() != thread:
            return
        if module in snapshot and not is_captured:
            snapshot.capture(statistics=False)
            is_captured = True
        # Not sooner: in eval mode they may be an average's, which the caller will take out again.
        if module in snapshot and module.training:
            snapshot.copy_values(module)

    return register_module_forward_pre_hook(hook)
