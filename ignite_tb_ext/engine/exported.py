"""A model's weights, as another script would load them."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._distributed.shards import whole
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.modules import bare_state_dict, named_parameters
from ignite_tb_ext._torch.nested import map_tensors
from ignite_tb_ext.engine.network import Network


def exported_weights(
    model: nn.Module, network: Network | None = None, precise: Mapping[str, Tensor] | None = None
) -> OrderedDict[str, Any]:
    """A copy of the `state_dict`: whole tensors on the CPU, on rank 0. Every rank must call this.

    Args:
        model: With or without wrappers.
        network: The one that trains it. Under master weights, the values are those.
        precise: By name, the values to take in their place.
    """
    exact: dict[int, Tensor] = {}
    if network is not None and network.masters is not None:
        values = network.parameters if precise is None else precise
        named = named_parameters(model).items()
        exact = {id(p): values[n] for n, p in named if n in values and not is_sharded(p)}
    copies: dict[int, Tensor | None] = {}  # tied weights stay tied

    def copied(tensor: Tensor) -> Tensor | None:
        if id(tensor) not in copies:
            value = whole(exact.get(id(tensor), tensor).detach())
            if precise is None and id(tensor) in exact:  # a script may have written into the model
                value = value.where(value.to(tensor.dtype) == tensor, tensor.detach())
            copies[id(tensor)] = value.to("cpu", copy=True) if rank() == 0 else None
        return copies[id(tensor)]

    state = bare_state_dict(model, keep_vars=True)
    exported = OrderedDict((key, map_tensors(value, copied)) for key, value in state.items())
    vars(exported)["_metadata"] = OrderedDict(getattr(state, "_metadata", {}))
    return exported
