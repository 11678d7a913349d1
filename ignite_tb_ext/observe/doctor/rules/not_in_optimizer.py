"""Parameters that nobody updates."""

from collections.abc import Iterator

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.observe.doctor.rule import Finding, Rule, lacks_networks, listed
from ignite_tb_ext.observe.doctor.signals import Signals


class NotInOptimizerRule(Rule):
    """`not_in_optimizer`: a parameter keeps getting gradients, and no optimizer holds it.

    One that changes all the same, through an optimizer that the engine does not know, is fine.

    Args:
        iterations: For how long.
    """

    code = "not_in_optimizer"
    _obstacles = (lacks_networks,)

    def __init__(self, *, iterations: int = 25) -> None:
        self.iterations = positive_int("iterations", iterations)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for network in signals.networks.values():
            updates = signals.recent(network.updates, self.iterations, at_least=2)
            first, last = (updates[0].strays, updates[-1].strays) if updates else ({}, {})
            stuck = [
                name
                for name, (weights, gradient) in last.items()
                # A gradient that stays the same is left over from earlier training.
                if name in first and first[name][0] == weights and first[name][1] != gradient
            ]
            for where, names in network.grouped(stuck).items() if stuck else ():
                message = (
                    f"{listed(names)} kept getting gradients, but no optimizer holds it, and it "
                    "has not changed. Make the optimizer after the model is complete, or call "
                    "add_param_group. If it is meant to stay as it is, call requires_grad_(False)."
                )
                yield Finding(self.code, signals.iteration, network.where(where), message)
