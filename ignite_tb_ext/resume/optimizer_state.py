"""The state of optimizers, and of the update in a step function that is not ours."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.optimizers import OUTSIDE_MODEL
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.unchanged.adapter import StepEventsAdapter
from ignite_tb_ext.resume.serialization import as_plain


def optimizer_state(optimizer: Any) -> Any:
    if hasattr(optimizer, "consolidate_state_dict"):  # ZeRO gathers its state on rank 0
        optimizer.consolidate_state_dict()
        if rank() > 0:
            return None
    return as_plain(optimizer.state_dict())


def outside_of(network: Network) -> dict[str, Tensor]:
    """The tensors that its optimizers hold beside the model's, such as a loss's temperature."""
    return {name: p for name, p in network.parameters.items() if name.startswith(OUTSIDE_MODEL)}


def load_outside(network: Network, saved: Mapping[str, Tensor]) -> None:
    for name, tensor in outside_of(network).items():
        if name in saved and saved[name].shape == tensor.shape:
            tensor.detach().copy_(sharded_like(saved[name], tensor))


def load_optimizers(network: Network, saved: list[dict[str, Any]], may_start_afresh: bool) -> bool:
    """Returns whether they were loaded."""
    if (misfit := _misfit(network, saved)) is not None:
        if may_start_afresh:
            return False
        raise ValueError(f"{misfit} (with AutoResume(prefer='script') it would start afresh)")
    for optimizer, state in zip(network.optimizers, saved, strict=True):
        optimizer.load_state_dict(state)
        if "param_groups" in state and not hasattr(optimizer, "consolidate_state_dict"):
            _mend_tensors(optimizer, state)
    return True


def _misfit(network: Network, saved: list[dict[str, Any]]) -> str | None:
    name, optimizers = network.name, network.optimizers
    if len(saved) == len(optimizers) and not all("param_groups" in state for state in saved):
        return None  # a wrapper such as Lookahead has a layout of its own, and checks it itself
    here = [[len(group["params"]) for group in optimizer.param_groups] for optimizer in optimizers]
    there = [[len(group["params"]) for group in state["param_groups"]] for state in saved]
    if here != there:
        return f"the optimizers of {name!r} had groups of {there} parameters, and have {here}"
    for optimizer, state in zip(optimizers, saved, strict=True):
        if missing := optimizer.defaults.keys() - state["param_groups"][0].keys() - _LATER_OPTIONS:
            kind = type(optimizer).__name__
            return f"its optimizer of {name!r} is no {kind}: it has no setting {min(missing)!r}"
    return None


def _mend_tensors(optimizer: Any, saved: Mapping[str, Any]) -> None:
    """Torch casts loaded state to its weight's type, though an optimizer may keep it in another."""
    for group, its_saved in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for weight, index in zip(group["params"], its_saved["params"], strict=True):
            for key, value in saved.get("state", {}).get(index, {}).items():
                loaded = optimizer.state[weight].get(key)
                if isinstance(value, Tensor) and isinstance(loaded, Tensor):
                    if loaded.dtype != value.dtype:
                        loaded = value.to(loaded.device)
                    is_shaped = loaded.ndim and loaded.shape == weight.shape
                    optimizer.state[weight][key] = (
                        sharded_like(loaded, weight) if is_shaped else loaded
                    )


# Options that torch has added to its optimizers over time, and fills in when it loads.
_LATER_OPTIONS = {
    "capturable",
    "decoupled_weight_decay",
    "differentiable",
    "foreach",
    "fused",
    "maximize",
}


def adapter_state(adapter: StepEventsAdapter) -> dict[str, Any]:
    """The step function's scaler, and the gradients that it is accumulating by itself."""
    state: dict[str, Any] = {}
    if adapter.scaler is not None:
        state["scaler"] = adapter.scaler.state_dict()
    is_updated = adapter.updated_at == adapter.require_engine().state.iteration
    if not (is_updated or adapter.follower.is_controlled):
        state["gradients"] = {
            n: p.grad for n, p in adapter.parameters.items() if p.grad is not None
        }
    return state


def load_adapter(adapter: StepEventsAdapter, state: Mapping[str, Any]) -> None:
    if adapter.scaler is not None and state.get("scaler"):
        adapter.scaler.load_state_dict(state["scaler"])
    for name, gradient in state.get("gradients", {}).items():
        parameter = adapter.parameters[name]
        parameter.grad = gradient.to(parameter.device, copy=True)
    adapter.replicas.mark_as_used(adapter.parameters[name] for name in state.get("gradients", {}))
