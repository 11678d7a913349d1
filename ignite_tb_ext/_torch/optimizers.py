"""Taking optimizers from the user."""

import inspect
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext._torch.modules import named_parameters

Optimizers = Optimizer | Iterable[Optimizer]

OUTSIDE_MODEL = "outside_model."


def as_optimizers(optimizer: Optimizers) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if not optimizers or not all(hasattr(item, "param_groups") for item in optimizers):
        raise TypeError(
            f"optimizer must be a torch optimizer or a list of them, got {optimizer!r}. "
            "Pass one such as torch.optim.AdamW(model.parameters())."
        )
    return optimizers


def refuse_closures(optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise TypeError(
                f"{type(optimizer).__name__} needs a closure, which a Stepper cannot give. Write "
                "the step function yourself, which handlers can watch as it is, or use another."
            )


def name_parameters(model: nn.Module, groups: list[list[Tensor]]) -> dict[str, Tensor]:
    """The tensors in these parameter groups, under the model's names for them."""
    held = dict.fromkeys(parameter for group in groups for parameter in group)
    named = {name: p for name, p in named_parameters(model).items() if p in held}
    in_model = set(named.values())
    outside = [p for p in held if p not in in_model]  # a loss's temperature, say
    return named | {f"{OUTSIDE_MODEL}{index}": p for index, p in enumerate(outside)}
