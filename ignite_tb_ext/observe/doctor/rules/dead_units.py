"""Rectifiers that never fire."""

import math
from collections.abc import Iterator

import torch

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.observe.doctor.rule import (
    Finding,
    Rule,
    checked_share,
    lacks_activations,
    symptom,
)
from ignite_tb_ext.observe.doctor.signals import Signals


class DeadUnitsRule(Rule):
    """`dead_units`: most features or channels of a ReLU, or one of its kin, are never active.

    Args:
        share: Of the layer's units. Healthy layers often lose a fifth, and some a half.
        iterations: For how long.
        samples: Over at least so many samples; in a tiny batch, a unit may just have had no turn.
    """

    code = "dead_units"
    _obstacles = (lacks_activations,)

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
                needed = max(math.ceil(self.samples / latest.samples), 3)
                seen = signals.recent(network.activations, self.iterations, at_least=needed)
                masks = [layers[label].active for layers in seen if label in layers]
                same = [m for m in masks if m is not None and m.shape == latest.active.shape]
                if len(same) < needed:
                    continue
                dead = units - int(torch.stack(same).any(0).sum())
                if dead >= self.share * units:
                    after = "" if latest.after is None else f" after {latest.after!r}"
                    evidence = (
                        f"{dead} of the {units} units{after} were not active once in {len(same)} "
                        "sampled batches, and so cannot learn."
                    )
                    advice = (
                        "Lower the learning rate, check that layer's initialisation and the "
                        "inputs' scale, or use LeakyReLU."
                    )
                    where = network.where(latest.where)
                    yield symptom(self.code, signals.iteration, where, evidence, advice)
