"""Units that are dead, or stuck at their ends."""

import math
from collections.abc import Iterator
from statistics import fmean

import torch

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.doctor.rule import Finding, Rule, checked_share, lacks_activations
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.observe.support.activation_probe import LayerStats


class DeadUnitsRule(Rule):
    """`dead_units`: most features or channels of a ReLU, or one of its kin, are never active.

    A small layer between large ones, such as a gate, counts only if the model is not learning.

    Args:
        share: Of the layer's units. Healthy layers often lose a fifth, and some a half.
        iterations: For how long.
        samples: Over at least so many samples; in a tiny batch, a unit may just have had no turn.

    Notes:
        - `F.relu`, `torch.tanh` and `torch.sigmoid` are found in the autograd graph, so not in
          frozen or checkpointed parts. Other functions, such as `F.gelu`, are not seen. Nothing
          inside an `nn.TransformerEncoderLayer` is hooked, because that would turn off its fused
          kernel.
    """

    code = "dead_units"
    obstacle = staticmethod(lacks_activations)

    def __init__(self, *, share: float = 0.7, iterations: int = 75, samples: int = 64) -> None:
        self.share = checked_share("share", share)
        self.iterations = positive_int("iterations", iterations)
        self.samples = positive_int("samples", samples)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for network in signals.networks.values():
            for label, latest in network.activations[-1][1].items() if network.activations else ():
                if latest.active is None:
                    continue
                units = latest.active.numel()
                if units - int(latest.active.count_nonzero()) < self.share * units:
                    continue
                if _is_gate(label, network.activations[-1][1]) and not signals.is_struggling():
                    continue
                signals.look_closer()
                needed = max(math.ceil(self.samples / latest.samples), 3)
                seen = signals.recent(network.activations, self.iterations, at_least=needed)
                masks = [layers[label].active for layers in seen if label in layers]
                same = [m for m in masks if m is not None and m.shape == latest.active.shape]
                if len(same) < needed:
                    continue
                dead = units - int(torch.stack(same).any(0).sum())
                if dead >= self.share * units:
                    after = "" if latest.after is None else f" after {latest.after!r}"
                    yield Finding.of(
                        network.where(latest.where),
                        f"{dead} of the {units} units{after} were not active once in {len(same)} "
                        "sampled batches, and so cannot learn.",
                        "Lower the learning rate, check that layer's initialisation and the "
                        "inputs' scale, or use LeakyReLU.",
                    )


class SaturatedUnitsRule(Rule):
    """`saturated_units`: most of a hidden tanh's or sigmoid's values lie within 1% of an end.

    A confident prediction belongs there, so the model's last activation counts only if all its
    values are at the same end, and the loss is stuck. If the model has learnt well, it is a note.

    Args:
        share: Of the layer's values, in every sampled batch.
        iterations: For how long.
    """

    code = "saturated_units"
    obstacle = staticmethod(lacks_activations)

    def __init__(self, *, share: float = 0.7, iterations: int = 75) -> None:
        self.share = checked_share("share", share)
        self.iterations = positive_int("iterations", iterations)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for network in signals.networks.values():
            seen = signals.recent(network.activations, self.iterations)
            for label, latest in network.activations[-1][1].items() if network.activations else ():
                if (latest.saturated_share or 0) < self.share:
                    continue
                if latest.is_hidden:
                    signals.look_closer()
                stats = [layers[label] for layers in seen if label in layers]
                shares = [layer.saturated_share or 0 for layer in stats]
                if not seen or len(stats) < len(seen) or min(shares) < self.share:
                    continue
                is_constant = all(layer.std < 0.02 for layer in stats)
                if latest.is_hidden or (is_constant and signals.is_struggling()):
                    after = "" if latest.after is None else f" after {latest.after!r}"
                    yield Finding.of(
                        network.where(latest.where),
                        f"{fmean(shares):.0%} of the values{after} are at the activation's flat "
                        "ends, where almost no gradient passes.",
                        "Normalise the inputs, shrink that layer's initial weights, or lower the "
                        "learning rate.",
                        harmless=(signals.removed() or 0) > 0.97,
                    )


def _is_gate(label: str, layers: dict[str, LayerStats]) -> bool:
    """Whether far more values pass before and after it, as around squeeze-and-excitation."""
    sizes, at = [layer.values for layer in layers.values()], list(layers).index(label)
    return min(max(sizes[:at], default=0), max(sizes[at:])) >= 8 * sizes[at] > 0
