"""Every use of a private name of Ignite or torch. `tests/test_compat.py` holds each to its word."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

Data = TypeVar("Data")
HandlerEntry = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

BatchNorm = nn.modules.batchnorm._BatchNorm
NormWithStatistics = nn.modules.batchnorm._NormBase  # batch norm and instance norm
Dropout = nn.modules.dropout._DropoutNd

# What every module has in its `vars`, and what `torch.compile` puts into the keys of a state_dict.
MODULE_INTERNALS = frozenset(vars(nn.Module()))
COMPILED_PREFIX = "_orig_mod."


def handler_lists(engine: Engine) -> dict[Any, list[HandlerEntry]]:
    """The engine's live lists of handlers, by event, in the order in which they run."""
    return engine._event_handlers


def fire(engine: Engine, event: Any) -> None:
    """`engine.fire_event` without its linear search of the registered events."""
    engine._fire_event(event)


def is_running(engine: Engine) -> bool:
    """Whether the caller is inside `engine.run`."""
    if not engine.interrupt_resume_enabled:
        return engine._dataloader_iter is not None
    return bool(getattr(engine._internal_run_generator, "gi_running", False))


def forget_failed_run(engine: Engine) -> None:
    """Let the next `run` do its work. After an exception, Ignite's would return at once."""
    engine._internal_run_generator = None


def step_function(engine: Engine) -> Callable[[Engine, Any], Any]:
    return engine._process_function


def set_run_aside(engine: Engine, handlers: dict[Any, list[HandlerEntry]]) -> None:
    """Give the engine other handlers, and have it forget a run that is open or interrupted."""
    engine._event_handlers = handlers
    engine._internal_run_generator = engine._dataloader_iter = engine._init_iter = None


def bare_twin(engine: Engine) -> Engine:
    """An engine of the same class and step function, with no handlers, that has never run."""
    twin = copy.copy(engine)
    state = twin.state = copy.copy(engine.state)
    state.max_epochs = state.max_iters = state.epoch_length = None
    state.metrics, state.times = {}, dict(state.times)
    set_run_aside(twin, defaultdict(list))
    vars(twin).pop("_handle_exception", None)  # see `on_failure`
    return twin


def on_failure(engine: Engine, action: Callable[[Engine], None]) -> None:
    """Call `action` when an exception is about to leave `run`; it may be called twice.

    A handler on `EXCEPTION_RAISED` cannot serve: once there has been one, Ignite swallows them all.
    """
    handle = engine._handle_exception

    def handle_and_clean_up(error: BaseException) -> None:
        try:
            handle(error)
        except BaseException:
            action(engine)
            raise

    vars(engine)["_handle_exception"] = handle_and_clean_up


def data_iterator(engine: Engine) -> Iterator[Any] | None:
    """The iterator that the engine draws from. None until the run has made one."""
    return engine._dataloader_iter


def set_data_iterator(engine: Engine, iterator: Iterator[Any]) -> None:
    engine._dataloader_iter = iterator


def start_epoch_at(engine: Engine, batches_done: int) -> None:
    """Have the engine count its next epoch from `batches_done`."""
    engine._init_iter = batches_done


def skip_batch(iterator: Iterator[Any]) -> None:
    """Pass over one batch; without loading it, if it is a map-style loader's own to load."""
    if type(iterator) is _SingleProcessDataLoaderIter and iterator._dataset_kind == 0:
        iterator._next_index()
    else:
        next(iterator)


def batches_already_done(engine: Engine) -> int:
    """At `EPOCH_STARTED`: how far into the epoch Ignite takes a resumed run to be."""
    if engine._init_iter is not None:
        return engine._init_iter
    if engine._dataloader_iter is None and engine.state.epoch_length:
        return engine.state.iteration % engine.state.epoch_length
    return 0


def best_saved(checkpoint: Checkpoint) -> Any:
    """Its best `(priority, filename)`: a new object after each saving, even of an equal one."""
    return checkpoint._saved[-1] if checkpoint._saved else None


def move_to_own_device(metric: Metric) -> None:
    """Put a metric's sums, and those of the metrics inside it, where it adds them up."""

    def moved(value: Any) -> Any:
        if isinstance(value, Metric):
            move_to_own_device(value)
        elif type(value) in (list, tuple):
            return type(value)(map(moved, value))
        elif isinstance(value, dict):
            value.update({key: moved(item) for key, item in value.items()})
        return value.to(metric._device) if isinstance(value, Tensor) else value

    for name in metric._state_dict_all_req_keys:
        setattr(metric, name, moved(getattr(metric, name)))


def has_live_workers(loader: DataLoader[Any]) -> bool:
    return loader._iterator is not None


def unshared_loader(data: Data) -> Data:
    """`data`, or for a loader that keeps one iterator for all its users, a twin that does not."""
    if not isinstance(data, DataLoader) or not (data.persistent_workers or data._iterator):
        return data
    twin = copy.copy(data)
    vars(twin).update(persistent_workers=False, _iterator=None)
    return twin


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` or activation checkpointing has wrapped, if `module` is a wrapper."""
    children = module._modules  # of a scripted module, no dict
    names = ("_orig_mod", "_checkpoint_wrapped_module")
    return next((children[name] for name in names if name in children), None)


def needs_train_call(module: nn.Module) -> bool:
    """Whether `module.train()` might do anything. Several times faster than calling it."""
    modules, usual = [module], nn.Module.train
    for each in modules:  # the list grows
        if not each.training or type(each).train is not usual or "train" in each.__dict__:
            return True
        if each._modules:
            modules += [child for child in each._modules.values() if child is not None]
    return False


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's buffers, empty slots included."""
    return dict(module._buffers.items())


def set_own_buffers(module: nn.Module, buffers: dict[str, Tensor | None]) -> None:
    """Make these the module's buffers, and no others."""
    if isinstance(module._buffers, dict):  # a scripted module cannot gain any
        module._buffers.clear()
    for name, buffer in buffers.items():
        module._buffers[name] = buffer


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The module's live tables of hooks, before and after its forward pass."""
    return module._forward_pre_hooks, module._forward_hooks


def version(tensor: Tensor) -> int:
    """A counter that grows whenever the tensor is changed in place."""
    return tensor._version


def multiply_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """Multiply tensors of one device and type in place, in few kernels."""
    torch._foreach_mul_(tensors, factor)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in few kernels."""
    if targets:
        torch._foreach_copy_(targets, sources)


def unscale_and_check(tensors: list[Tensor], inverse_scale: Tensor, found: Tensor) -> None:
    """`GradScaler`'s kernel: multiply in place, and set `found` to 1 on a non-finite value."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, inverse_scale)


def assert_without_waiting(condition: Tensor, message: str) -> None:
    """Raise on the CPU; on a GPU, fail on the device without stalling it."""
    torch._assert_async(condition, message)


def trace_graph(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """The model's graph as TensorBoard's `GraphDef`. Needs the `tensorboard` package."""
    from torch.utils.tensorboard._pytorch_graph import parse

    trace = torch.jit.trace(model, inputs, strict=False, check_trace=False)
    graph = trace.graph
    torch._C._jit_pass_inline(graph)
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    return GraphDef(node=parse(graph, trace, inputs), versions={"producer": 22})


def saved_result(node: Any) -> Tensor | None:
    """The output that a node keeps for the backward pass, if fetching it has no side effect."""
    # Under checkpointing or offloading, unpacking would run the user's code.
    if getattr(node._raw_saved_result, "unpack_hook", True) is not None:
        return None
    try:
        return node._saved_result  # type: ignore[no-any-return]
    except RuntimeError:  # freed by an earlier backward pass
        return None


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` has wrapped the module, or its own `compile()` has been called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None
