"""Clearing a model's hidden state where the user has not asked for its `reset()`."""

from typing import Any

from torch import nn

from ignite_tb_ext._torch.modules import resettable
from ignite_tb_ext._torch.rng import rng_state, set_rng_state
from ignite_tb_ext.state.fingerprints import fingerprint
from ignite_tb_ext.state.snapshot import Snapshot
from ignite_tb_ext.state.walk import Scope, walk


def reset_hidden_state(model: nn.Module) -> None:
    """Call the outermost `reset()` methods. One that turns out to initialise weights is undone."""
    layer: Any
    for layer in resettable(model):
        before = Snapshot(walk({Scope.MODEL: [("layer", layer)]}), whole=True)
        if before.has_lazy_layers:  # it has not run yet
            continue
        before.callback(set_rng_state, rng_state())
        before.copy_state("cpu", is_strict=False)
        for weight in before.weights:
            before.copy(weight, "cpu")
        weights = fingerprint(list(layer.parameters()))
        layer.reset()
        if fingerprint(list(layer.parameters())) != weights:
            before.close()
            for child in layer.children():
                reset_hidden_state(child)
