"""The private names of torch that are no kernels. `tests/test_compat.py` checks each.

One that only buys speed falls back to the public way. Only `TorchDispatchMode`, which torch's
manual documents, is needed at import.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import DataLoader

Data = TypeVar("Data")


def _base_of(*public: type[nn.Module]) -> Any:
    """The private class that these share, so that other libraries' subclasses of it count too."""
    shared = next(base for base in public[0].__mro__ if all(issubclass(p, base) for p in public))
    return public if shared is nn.Module else shared


BatchNorm = _base_of(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
NormWithStatistics = _base_of(
    nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d
)
Dropout = _base_of(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)

# What every module has in its `vars`, and what `torch.compile` puts into the keys of a state_dict.
MODULE_INTERNALS = frozenset(vars(nn.Module()))
BACKWARD_HOOKS = "_backward_hooks"
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", BACKWARD_HOOKS)
CHILDREN = "_modules"
MODULE_PARTS = ("_parameters", CHILDREN)
RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")  # each forward pass renews them
COMPILED_PREFIX = "_orig_mod."

_MAKE_FRESH_SCALARS = {f"{op}Backward0" for op in ("NllLoss", "Mean", "Sum", "Add", "Mul", "Div")}


def skip_batch(iterator: Any) -> None:
    """Pass over one batch; without loading it, if it is a map-style loader's own to load."""
    in_process = type(iterator).__name__ == "_SingleProcessDataLoaderIter"
    by_index = in_process and getattr(iterator, "_dataset_kind", None) == 0
    if by_index and hasattr(iterator, "_next_index"):
        iterator._next_index()
    else:
        next(iterator)


def index_sampler(loader: DataLoader[Any]) -> Any:
    """What yields the indices of each batch."""
    return loader._index_sampler


def loader_of(iterator: Any) -> Any:
    """For a `DataLoader`'s iterator, what has that loader's `dataset` and `sampler`. Else None."""
    if not isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter):
        return None
    indices = iterator._index_sampler
    return SimpleNamespace(dataset=iterator._dataset, sampler=getattr(indices, "sampler", indices))


def set_index_sampler(loader: DataLoader[Any], sampler: Any) -> None:
    """Set the sampler of the next `iter(loader)`, also if that reuses persistent workers."""
    vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler
    if loader._iterator is not None:
        loader._iterator._index_sampler = sampler


def wrap_indices(iterator: Any, wrap: Callable[[Any], Any]) -> None:
    """Pass the indices of a `DataLoader`'s iterator through `wrap`, unless it has workers."""
    if type(iterator).__name__ == "_SingleProcessDataLoaderIter":
        iterator._sampler_iter = wrap(iterator._sampler_iter)


def has_live_workers(data: Any) -> bool:
    """Whether it is a loader whose persistent workers have been started."""
    return isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None


def unshared_loader(data: Data) -> Data:
    """`data`, to iterate without side effects: a loader may keep its workers, or its place."""
    if not isinstance(data, DataLoader):
        return data
    twin = copy.copy(data)
    inner = {k: unshared_loader(v) for k, v in vars(data).items() if isinstance(v, DataLoader)}
    fresh = {"persistent_workers": False, "_iterator": None, "_initial_iter_for_state_dict": False}
    vars(twin).update(inner | fresh)
    return twin


def loader_with_waiting_pass(data: Any) -> Any:
    """The stateful loader in `data` that has begun a pass for `state_dict`, and gives it next."""
    parts = vars(data).values() if isinstance(data, DataLoader) else ()
    loaders = (part for part in (data, *parts) if isinstance(part, DataLoader))
    return next((x for x in loaders if vars(x).get("_initial_iter_for_state_dict")), None)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` or activation checkpointing has wrapped, if `module` is a wrapper."""
    children = module._modules  # of a scripted module, no dict
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if name in children:
            return children[name]
    return None


def needs_train_call(model: nn.Module) -> bool:
    """Whether `model.train()` might do anything. Several times faster than calling it."""
    modules, usual = [model], nn.Module.train
    for module in modules:  # the list grows
        attributes = module.__dict__
        if not module.training or type(module).train is not usual or "train" in attributes:
            return True
        if (children := attributes.get("_modules")) is None:
            return True
        if children:
            modules += [child for child in children.values() if child is not None]
    return False


def all_modules(models: Iterable[nn.Module]) -> list[nn.Module]:
    """Every module in these, once. Several times faster than `modules()`."""
    modules = list(dict.fromkeys(models))
    seen = set(modules)
    for module in modules:  # the list grows
        table = vars(module).get("_modules")
        for child in table.values() if isinstance(table, dict) else module.children():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """`module.named_parameters(recurse=False)`, several times faster."""
    table = vars(module).get("_parameters")
    if not isinstance(table, dict):
        return dict(module.named_parameters(recurse=False))
    return {name: parameter for name, parameter in table.items() if parameter is not None}


def own_children(module: nn.Module) -> dict[str, nn.Module]:
    """`module.named_children()`, several times faster. One that has two names is there twice."""
    table = vars(module).get("_modules")
    if not isinstance(table, dict):
        return dict(module.named_children())
    return {name: child for name, child in table.items() if child is not None}


def module_parts(module: nn.Module) -> dict[str, Any]:
    """The module's plain attributes, parameters, buffers and children, by name."""
    plain = {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
    return plain | own_parameters(module) | own_buffers(module) | own_children(module)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's buffers, empty slots included."""
    return dict(module._buffers.items())


def set_own_buffers(module: nn.Module, buffers: dict[str, Tensor | None]) -> None:
    """Make these the module's buffers, and no others."""
    if isinstance(module._buffers, dict):  # a scripted module cannot gain any
        module._buffers.clear()
    for name, buffer in buffers.items():
        module._buffers[name] = buffer


def tensor_version(tensor: Tensor) -> int:
    """A counter that grows whenever the tensor is changed in place."""
    try:
        return tensor._version
    except RuntimeError:  # made in inference mode
        return 0


def same_version_afterwards(tensor: Tensor) -> AbstractContextManager[Any]:
    """Restore a tensor's version afterwards, so that a graph which has saved it stays valid."""
    if tensor.is_inference():
        return nullcontext()
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def is_annotated(tensor: Tensor) -> bool:
    """Whether it is of a subclass that adds only attributes, as MONAI's `MetaTensor` does."""
    is_subclass = type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter)
    has_own_kernels = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_subclass and not has_own_kernels and not nn.parameter.is_lazy(tensor)


def is_fresh(result: Tensor) -> bool:
    """Whether it is known to have just been made, in memory of its own and of just its size."""
    is_usual = type(result.grad_fn).__name__ in _MAKE_FRESH_SCALARS and type(result) is Tensor
    return is_usual and not result._version


def trace_graph(model: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """The model's graph as TensorBoard's `GraphDef`. Needs the `tensorboard` package."""
    from torch.utils.tensorboard._pytorch_graph import parse

    trace = torch.jit.trace(model, inputs, strict=False, check_trace=False)
    graph = trace.graph
    torch._C._jit_pass_inline(graph)
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    return GraphDef(node=parse(graph, trace, inputs), versions={"producer": 22})


def is_compiled(module: nn.Module) -> bool:
    """Whether hooks cannot see into it: it is scripted, or compiled in place or by a wrapper."""
    if isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules:
        return True
    return getattr(module, "_compiled_call_impl", None) is not None


def is_fsdp(module: nn.Module) -> bool:
    """Whether `fully_shard` has been applied to this very module."""
    return hasattr(type(module), "reshard")


def fsdp_process_groups(module: nn.Module) -> list[Any]:
    """The groups, if any, over which FSDP2 averages the module's own gradients."""
    if not is_fsdp(module):
        return []
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    info = getattr(groups[0], "mesh_info", None)
    found = (getattr(info, f"{kind}_process_group", None) for kind in ("replicate", "shard"))
    return [group for group in found if group is not None]


def process_group_of(operator: Any, arguments: tuple[Any, ...]) -> Any:
    """The process group of an operator's call, or None if it is no collective."""
    library, _, name = operator.name().partition("::")
    if library == "c10d" and not name.startswith(("send", "recv")):
        boxed = next(value for value in arguments if isinstance(value, torch.ScriptObject))
        return dist.ProcessGroup.unbox(boxed)
    if library == "_c10d_functional" and name.startswith(("all_", "reduce_", "broadcast")):
        group = arguments[-1]
        c10d: Any = dist.distributed_c10d
        return c10d._resolve_process_group(group) if isinstance(group, str) else group
    return None


def execution_device(module: nn.Module) -> torch.device | None:
    """Where Accelerate's `device_map` runs a module whose weights it keeps elsewhere."""
    hook = getattr(module, "_hf_hook", None)
    devices = (getattr(part, "execution_device", None) for part in getattr(hook, "hooks", [hook]))
    return next((torch.device(device) for device in devices if device is not None), None)


def broadcast_buffers(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Do now what DDP's next forward pass would begin with."""
    if wrapper.will_sync_module_buffers():
        wrapper._sync_buffers()
    wrapper.require_forward_param_sync = False


def note_optimizer_step(optimizer: Any) -> None:
    """A scheduler warns if it has not seen its optimizer step, as it has not after a restart."""
    optimizer._opt_called = True


class _IdleScheduler(LRScheduler):
    def _initial_step(self) -> None:
        pass


def note_scheduler(scheduler: Any) -> None:
    """Let a scheduler that has been rebuilt without its constructor see its optimizer's steps."""
    if issubclass(type(scheduler), LRScheduler) and getattr(scheduler, "_step_count", 0) == 1:
        if inspect.ismethod(scheduler.optimizer.step):  # as yet, no scheduler has wrapped it
            _IdleScheduler(scheduler.optimizer)
        note_optimizer_step(scheduler.optimizer)


def forget_unscaling(scaler: Any) -> None:
    """The part of `GradScaler.update` that lets `unscale_` be called again."""
    scaler._per_optimizer_states.clear()


def never_compiled(function: Callable[..., Data]) -> Callable[..., Data]:
    """`torch.compiler.disable`, which is slow to import, from the function's first call on."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined]


def forget_used_parameters(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """DDP notes those of passes under `no_sync`, and needs their gradients when it averages."""
    if wrapper.find_unused_parameters and not wrapper.static_graph:
        wrapper.reducer._reset_state()


def communication_states(wrapper: nn.parallel.DistributedDataParallel) -> list[Any]:
    """The `state` that each call of `register_comm_hook` has given it."""
    return [state for _, state in getattr(wrapper, "_comm_hooks", ())]


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Any]]:
    """Those that `register_hook` has been given."""
    return list((parameter._backward_hooks or {}).values())


def hooks_of(module: nn.Module) -> list[Any]:
    """Those on its forward and backward passes, and on its own parameters."""
    tables = (getattr(module, name) for name in MODULE_HOOKS)
    own = (hook for parameter in module.parameters(False) for hook in gradient_hooks(parameter))
    return [*(hook for table in tables for hook in table.values()), *own]


def has_accumulation_hook(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_post_accumulate_grad_hooks", None))


def default_store() -> Any:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def world_timeout() -> timedelta | None:
    """How long the default process group waits in a collective, if its back end says."""
    world: Any = dist.group.WORLD
    options = (getattr(world._get_backend(kind), "options", None) for kind in world._device_types)
    return max((found._timeout for found in options if found is not None), default=None)


def has_compiled_code() -> bool:
    """Whether `torch.compile` has traced anything in this process. A mode would recompile it."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(getattr(frames, "FRAME_COUNTER", True))


def leave_mode(mode: object) -> bool:
    """Take this `TorchFunctionMode` off the stack, unless one of another class lies above it."""
    overrides: Any = torch.overrides
    stack = overrides._get_current_function_mode_stack()
    upper = stack[stack.index(mode) :] if mode in stack else []
    if not upper or any(type(other) is not type(mode) for other in upper):
        return False
    for _ in upper:
        overrides._pop_mode()
    for other in upper[1:]:
        overrides._push_mode(other)
    return True


def forget_hook(handle: Any) -> None:
    """Remove it. A global hook with kwargs leaves a flag behind, of which `torch.compile` warns."""
    handle.remove()
    getattr(nn.modules.module, "_global_forward_hooks_with_kwargs", {}).pop(handle.id, None)


def allows_uneven_inputs(module: nn.Module) -> bool:
    """Whether it has been given to a `Join`, as by DDP's `join`. Leaving that does not undo it."""
    return bool(getattr(vars(module).get("_join_config"), "enable", False))
