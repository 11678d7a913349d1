"""The state of optimizers, and of the update in a step function that is not ours."""

from collections.abc import Mapping
from typing import Any

from ignite_tb_ext._torch.distributed import rank
from ignite_tb_ext.control.resume.serialization import as_plain
from ignite_tb_ext.engine.adapter import StepEventsAdapter


def optimizer_state(optimizer: Any) -> Any:
    if hasattr(optimizer, "consolidate_state_dict"):  # ZeRO gathers its state on rank 0
        optimizer.consolidate_state_dict()
        if rank() > 0:
            return None
    return as_plain(optimizer.state_dict())


def load_optimizers(name: str, optimizers: list[Any], saved: list[dict[str, Any]]) -> None:
    here = [[len(group["params"]) for group in optimizer.param_groups] for optimizer in optimizers]
    there = [[len(group["params"]) for group in state["param_groups"]] for state in saved]
    if here != there:
        raise ValueError(
            f"the optimizers of {name!r} had groups of {there} parameters, and have {here}; give "
            "them all their groups before the run"
        )
    for optimizer, state in zip(optimizers, saved, strict=True):
        if missing := optimizer.defaults.keys() - state["param_groups"][0].keys() - _LATER_OPTIONS:
            raise ValueError(
                f"its optimizer of {name!r} is no {type(optimizer).__name__}: it has no setting "
                f"{min(missing)!r}"
            )
        optimizer.load_state_dict(state)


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
    step = adapter.latest_step
    if step is None or step.iteration != adapter.require_engine().state.iteration:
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
