"""The one guard inside which anything runs a model, or draws data, on the side."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from ignite.engine import Engine
from torch import nn

from ignite_tb_ext import _compat
from ignite_tb_ext.engine.attachments import attachments
from ignite_tb_ext.engine.batches import tensors_in
from ignite_tb_ext.engine.events import SideEvents
from ignite_tb_ext.engine.gradients import set_aside
from ignite_tb_ext.engine.network import models_of
from ignite_tb_ext.engine.random_streams import generators_of, random_state, set_random_state


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and then give each module the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # modules may override `train` to do more than set the flag
        for module, training in modes:
            if module.training != training:
                module.training = training


@contextmanager
def evaluation_mode(model: nn.Module, *, grad: bool) -> Iterator[None]:
    """`eval_mode`, with autograd on or off."""
    with eval_mode(model), torch.set_grad_enabled(grad), ExitStack() as undo:
        # cuDNN refuses a backward pass through a recurrent layer that ran in eval mode.
        if grad and any(isinstance(module, nn.RNNBase) for module in model.modules()):
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


@contextmanager
def undisturbed(models: Iterable[nn.Module] = (), data: Iterable[Any] = ()) -> Iterator[None]:
    """Put back all that running `models` or drawing from `data` may change, except the weights.

    That is the random streams and the loaders' own generators, and of each module its mode,
    buffers, gradients and plain attributes, where recurrent models keep their hidden state.
    """
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    parameters = [each for module in modules for each in module.parameters(recurse=False)]
    if any(map(nn.parameter.is_lazy, parameters)):
        raise RuntimeError(
            "The model has lazy layers, and running it on the side would initialise them. "
            "Call it on one batch before training."
        )
    with ExitStack() as undo:
        undo.callback(set_random_state, random_state())
        for generator in {each for loader in data for each in generators_of(loader)}:
            undo.callback(generator.set_state, generator.get_state())
        for module in modules:
            undo.callback(_remember(module))
            if hasattr(module, "reshard"):  # FSDP keeps the root gathered after a forward pass
                undo.callback(module.reshard)  # type: ignore[arg-type]
        undo.enter_context(set_aside(parameters))
        yield


@contextmanager
def side_run(
    engine: Engine, models: Iterable[nn.Module] = (), data: Iterable[Any] = ()
) -> Iterator[None]:
    """`undisturbed`, for the engine's own models and data too, with their hidden state fresh."""
    attachments(engine)
    with undisturbed([*models_of(engine).values(), *models], [engine.state.dataloader, *data]):
        _compat.fire(engine, SideEvents.SIDE_RUN_STARTED)
        yield


def _remember(module: nn.Module) -> Callable[[], None]:
    """Returns the function that gives `module` its present attributes and buffers back."""
    attributes, training = dict(vars(module)), module.training
    buffers = _compat.own_buffers(module)
    plain = [value for name, value in attributes.items() if name not in _compat.MODULE_INTERNALS]
    # Hidden state may be a list or dict whose items are replaced in place.
    containers = [
        (value, value.copy())
        for value in plain
        if type(value) in (list, dict) and next(tensors_in(value), None) is not None
    ]
    tensors = [each for each in tensors_in([plain, buffers]) if not isinstance(each, nn.Parameter)]
    versions = [_compat.version(each) for each in module.parameters(recurse=False)]
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        tensors.append(module.weight)  # looking a row up renormalises it, in eval mode too
    values = [tensor.detach().clone() for tensor in tensors]
    # A constraint may give a weight new data in the forward pass. Holding the old costs no copy.
    weights = [(p, p.data) for p in module.parameters(recurse=False) if type(p) is nn.Parameter]

    def restore() -> None:
        for weight, data in weights:
            if data.layout == torch.strided and weight.data_ptr() != data.data_ptr():
                weight.data = data
        refill(vars(module), attributes)
        module.training = training  # a scripted module keeps it elsewhere
        _compat.set_own_buffers(module, buffers)
        for container, items in containers:
            refill(container, items)
        # A handler has loaded weights, such as the best so far. Its statistics go with them.
        now = [_compat.version(each) for each in module.parameters(recurse=False)]
        if now != versions and isinstance(module, _compat.NormWithStatistics):
            return
        for tensor, value in zip(tensors, values, strict=True):
            # Through `.data`, so that a graph that has saved the tensor stays valid.
            if tensor.shape != value.shape or tensor.is_sparse:
                tensor.data = value
            elif tensor.layout == torch.strided and 0 not in tensor.stride():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(value)

    return restore


def refill(container: Any, items: Any) -> None:
    """Give a list, dict, set or deque these items, in place."""
    container.clear()
    if isinstance(items, Mapping):
        for key, item in items.items():  # a Counter's `update` would add
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
