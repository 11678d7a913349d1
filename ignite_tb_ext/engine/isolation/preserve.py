"""A block without side effects."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from ignite.engine import Engine, State
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._compat.torch_compat import has_compiled_code, is_compiled, is_fsdp
from ignite_tb_ext._torch.loss_functions import is_torchs
from ignite_tb_ext._torch.rng import GENERATORS, rng_state, set_rng_state
from ignite_tb_ext.core import Handler, RunEvents
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.events import OWN_STATE
from ignite_tb_ext.core.links import announce
from ignite_tb_ext.core.listeners import owners_of, users_entries
from ignite_tb_ext.engine.network import Network, models_of, networks
from ignite_tb_ext.state.guard import CopyOnWrite, shield_gradients
from ignite_tb_ext.state.snapshot import Snapshot
from ignite_tb_ext.state.walk import Node, Scope, find, public_attributes, walk

_NOT_USERS = {*vars(State()), *OWN_STATE}


@contextmanager
def preserve_state(
    *things: Any, evaluation: bool = False, weights: bool = False, lazily: bool = False
) -> Iterator[None]:
    """Run a model or draw data inside this block, and training goes on as if you had not.

    On leaving it restores the RNG state of torch, numpy and `random`, and all that the models,
    their losses and the loaders hold: modes, buffers, gradients, generators, counters and hidden
    state. A weight or a gradient is copied when it is first written into, and is restored too,
    as is an optimizer that steps. Compiled code runs eagerly meanwhile.

    Args:
        things: Engines, networks, modules and loaders. An engine stands for its loader, its
            networks and their losses. If you name no module, it also stands for the others that
            its step function refers to, such as a teacher.
        evaluation: For a block in which handlers may act on the results, as under `Validate`.
            Weights that they load stay, with their running statistics, and so does what they
            freeze, and what they set outside the models. Every `.grad` is None inside, and
            compiled code stays compiled.
        weights: Undo training too: weights, optimizers, handlers among `things`, and all that the
            step function refers to. The copies wait on the CPU.
        lazily: Copy no tensor until the block uses one. This is what an `Observer` does.

    Notes:
        - It also guards observers, `Validate` and `predict`. It does not restore an iterator, a
          file, a loader's persistent workers, or the containers in a data set, which may be caches.
          It sees a write into a weight only if torch makes it, and not if it goes through numpy or
          a kernel of your own. As in plain PyTorch, `F.embedding(max_norm=)` renormalises its table
          during an evaluation.
        - If a model rewrites its own weights in an evaluation, as RWKV does, or makes new ones,
          that stays, with its flags, as in plain PyTorch. To average RWKV, set `rescale_every=0`.
        - A tensor or an array of over 64 MiB that no model or loss holds is not copied for a dry
          run. If the run changes it, that is an error.
        - On a GPU, a `preserve_state` block that draws random numbers there, and `lr_find`, make
          cuDNN reseed the dropout inside recurrent layers.
        - TorchScript optimises a model on its first two calls. If one of them is an observer's, the
          last bits of a scripted model's weights can differ.
        - It copies the buffers, and if you call `backward`, the gradients that it reaches.

    Examples:
        >>> before = torch.get_rng_state()
        >>> with preserve_state(trainer):
        ...     model.eval()(torch.randn(8, 4)).sum().backward()
        >>> model.training, model.weight.grad, torch.equal(torch.get_rng_state(), before)
        (True, None, True)
    """
    snapshot, engines, gradients = _begun(things, evaluation=evaluation, weights=weights)
    with snapshot:
        is_guarded = not (evaluation or weights)
        lazily &= is_guarded and not any(map(_hides_its_state, snapshot.modules))
        if not lazily:
            snapshot.copy_state("cpu" if weights else None)
        if weights:
            snapshot.copy_weights()
        elif evaluation:
            _set_gradients(dict.fromkeys(gradients))
        elif not lazily:
            shield_gradients(snapshot, gradients)
        if is_guarded and (has_compiled_code() or any(map(is_compiled, snapshot.modules))):
            snapshot.enter_context(torch.compiler.set_stance("force_eager"))
        if is_guarded:
            guard = CopyOnWrite(snapshot, [*gradients], lazily=lazily)
            snapshot.enter_context(register_optimizer_step_pre_hook(guard.before_update))
        with guard if is_guarded else nullcontext():
            for engine in () if weights else engines:  # training keeps its hidden state
                announce(engine, RunEvents.STATE_PRESERVED)
            yield


def restore_point(*things: Any, spared: Collection[int] = ()) -> Snapshot:
    """What `preserve_state(weights=True)` would restore. Close it to do so, or just let it go.

    The objects whose ids are `spared` stay as they are.
    """
    snapshot, _, _ = _begun(things, evaluation=False, weights=True, spared=spared)
    snapshot.copy_state("cpu")
    snapshot.copy_weights()
    return snapshot


def _begun(
    things: Any, *, evaluation: bool, weights: bool, spared: Collection[int] = ()
) -> tuple[Snapshot, list[Engine], dict[Tensor, Any]]:
    """A snapshot that has copied no tensor yet, the engines among the things, and each `.grad`."""
    engines = [thing for thing in things if isinstance(thing, Engine)]
    trained = [t for t in chain(things, *map(networks, engines)) if isinstance(t, Network)]
    nodes = _state_of(things, engines, trained, evaluation=evaluation, weights=weights)
    snapshot = Snapshot([n for n in nodes if n.identity not in spared], whole=weights)
    snapshot.keeps_decisions = evaluation
    snapshot.callback(set_rng_state, rng_state())
    # With master weights, the gradients that matter are not the model's.
    updated = (p for n in trained for g in n.groups for p in (*g["params"], *n.members(g)))
    gradients = {p: p.grad for p in chain(snapshot.weights, updated)}
    snapshot.callback(_set_gradients, gradients)
    return snapshot, engines, gradients


def models_used_by(engine: Engine) -> list[nn.Module]:
    """The engine's networks, and the other modules that its step function refers to."""
    others = find(step_function(engine), *users_state(engine).values(), kind=nn.Module)
    return [
        *models_of(engine).values(),
        *(m for m in others if not any(map(is_lazy, m.parameters()))),
    ]


def shared_losses(trainer: Engine, evaluators: Iterable[Engine]) -> list[nn.Module]:
    """The modules of the trainer's step that these evaluators' metrics call too."""
    metrics = (vars(metric) for evaluator in evaluators for metric in owners_of(evaluator, Metric))
    losses = [module for module in find(*metrics, kind=nn.Module) if not is_torchs(module)]
    used = models_used_by(trainer) if losses else []
    return [module for module in losses if module in used]


def state_used_by(engine: Engine, *, evaluation: bool = False) -> list[Any]:
    """The generators, schedulers and scalers that the step function refers to, outside its models.

    An `evaluation` may step a scheduler on purpose, so for that it is only the generators.
    """
    roots = step_function(engine), *users_state(engine).values()
    kinds = GENERATORS if evaluation else (*GENERATORS, LRScheduler, GradScaler)
    return find(*roots, kind=kinds, opaque=(nn.Module,))


def users_state(engine: Engine) -> dict[str, Any]:
    """What the script keeps on `engine.state`."""
    return {name: value for name, value in vars(engine.state).items() if name not in _NOT_USERS}


def _state_of(
    things: Any, engines: list[Engine], trained: list[Network], *, evaluation: bool, weights: bool
) -> list[Node]:
    named = [thing for thing in things if isinstance(thing, nn.Module)]
    found = (models_of(engine).values() if named else models_used_by(engine) for engine in engines)
    models = [*chain(*found), *named, *(network.model for network in trained)]
    others = [thing for thing in things if not isinstance(thing, Engine | Handler | nn.Module)]
    roots: dict[Scope, list[Any]] = {
        Scope.MODEL: [*models, *(network.task.loss_fn for network in trained)],
        Scope.DATA: [engine.state.dataloader for engine in engines],
        Scope.STEP: [x for engine in engines for x in state_used_by(engine, evaluation=evaluation)],
    }
    for engine in engines if evaluation and named else ():
        roots[Scope.MODEL] += shared_losses(engine, attachments(engine).evaluators(engine))
    for thing in others:
        roots[Scope.DATA if hasattr(type(thing), "__iter__") else Scope.STEP].append(thing)
    for engine in engines if weights else ():
        roots[Scope.STEP] += step_function(engine), users_state(engine), public_attributes(engine)
    for handler in chain(things, trained) if weights else ():
        if isinstance(handler, Handler):
            roots[Scope.STEP].append(vars(handler))
    # Only an update changes these, and they are as large as the model.
    moments = {id(getattr(o, "state", o)) for n in trained for o in n.optimizers if not weights}
    named_roots = {scope: enumerate(values) for scope, values in roots.items()}
    nodes = walk(named_roots, (lambda value: id(value) in moments) if moments else None)
    return _without_decisions(nodes, engines, models) if evaluation else nodes


def _without_decisions(nodes: list[Node], engines: list[Engine], models: list[Any]) -> list[Node]:
    """Leave out what the user's handlers hold beside the models."""
    members = [other for e in engines for other in (e, *attachments(e).evaluators(e))]
    in_models = {id(module) for model in models for module in model.modules()}
    held = walk(
        {Scope.HANDLER: enumerate(chain(*map(users_entries, members)))},
        lambda value: id(value) in in_models or issubclass(type(value), Metric),
    )
    spared = {node.identity for node in held if not isinstance(node.value, GENERATORS)}
    return [node for node in nodes if node.identity not in spared]


def _hides_its_state(module: nn.Module) -> bool:
    """A function mode sees neither into TorchScript, nor what FSDP gathers."""
    return isinstance(module, torch.jit.ScriptModule) or is_fsdp(module)


def _set_gradients(gradients: dict[Tensor, Any]) -> None:
    for parameter, gradient in gradients.items():
        if parameter.grad is not gradient:
            parameter.grad = gradient
