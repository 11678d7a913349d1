"""What else holds or changes a model's weights, and cannot do so beside master weights."""

from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ignite_tb_ext._compat.torch_compat import communication_states, has_accumulation_hook
from ignite_tb_ext.engine.network import refuse_halved
from ignite_tb_ext.engine.stepper import Stepper

# These look at a tensor's shape or norm, or need sparse gradients.
_NOT_ELEMENTWISE = ("Muon", "Adafactor", "SparseAdam", "Lamb", "LARS", "Shampoo")
_AUTOCAST_ALONE = "Leave master_weights out: autocast alone keeps the weights in fp32."


def refuse_unsuitable(stepper: Stepper, flat: bool) -> None:
    if stepper.replicas.sharded:
        raise ValueError(
            "FSDP keeps fp32 shards by itself. Pass it a MixedPrecisionPolicy, and leave "
            "master_weights out."
        )
    refuse_halved(stepper.model.parameters())
    for name, parameter in stepper.model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} is lazy. Call the model once before using master_weights.")
        if parameter.is_floating_point() and parameter.element_size() != 4:
            raise ValueError(
                f"master_weights starts from an fp32 model, but {name} is {parameter.dtype}. Call "
                "model.float() first."
            )
    refuse_other_holders(stepper)
    for optimizer in stepper.optimizers:
        if flat and type(optimizer).__name__ in _NOT_ELEMENTWISE:
            raise ValueError(
                f"{type(optimizer).__name__} treats each tensor as a whole, so they cannot be "
                "joined. Leave flat_master out."
            )


def refuse_other_holders(stepper: Stepper) -> None:
    """Called again as each run starts, since these may be set up after attaching."""
    for holder in _other_holders(stepper):
        raise ValueError(f"master_weights cannot work with {holder}. {_AUTOCAST_ALONE}")


def bypassed_hooks(stepper: Stepper) -> Iterator[str]:
    """The hooks that training goes on without, or that do not do what they were meant to."""
    for wrapper in (m for m in stepper.model.modules() if isinstance(m, DistributedDataParallel)):
        if communication_states(wrapper):
            yield "DDP's communication hook is not used, and gradients are averaged plainly"
    if any(map(has_accumulation_hook, stepper.model.parameters())):
        yield "a post-accumulate-grad hook sees one batch's gradient, scaled and in half precision"


def _other_holders(stepper: Stepper) -> Iterator[str]:
    for optimizer in stepper.optimizers:
        groups = set(map(id, optimizer.param_groups))
        for inner in (value for value in vars(optimizer).values() if isinstance(value, Optimizer)):
            if not groups.issuperset(map(id, inner.param_groups)):
                yield f"{type(optimizer).__name__}, whose inner optimizer holds the model's weights"
    for wrapper in (m for m in stepper.model.modules() if isinstance(m, DistributedDataParallel)):
        if wrapper.static_graph:
            yield "DDP's static_graph, which reduces fp32 gradients in every backward pass"
