"""Parameters that the backward pass never reaches."""

from collections.abc import Iterator

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.observe.doctor.rule import Finding, Rule, lacks_networks, listed, symptom
from ignite_tb_ext.observe.doctor.signals import NetworkSignals, Signals


class NoGradientRule(Rule):
    """`no_gradient`: an optimizer holds a trainable parameter that has never had a gradient.

    Or a weight matrix's is exactly zero in every sampled update, for twice as long. A part
    that the loss does not depend on, such as an unused pooler or expert, is only noted.

    Args:
        updates: How many to wait. Every update is looked at, so one use is enough to clear it.
    """

    code = "no_gradient"

    def __init__(self, *, updates: int = 50) -> None:
        self.updates = positive_int("updates", updates)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for network in signals.networks.values():
            waited = network.without_gradient
            missing = [name for name, count in waited.items() if count >= self.updates]
            for where, names in network.grouped(missing).items() if missing else ():
                verdicts, (epoch, last) = set(map(network.idle.get, names)), signals.epochs
                if verdicts == {"unused"}:
                    message = (
                        f"{listed(names)} has had no part in the loss so far, and is not trained."
                    )
                    yield Finding(
                        self.code, signals.iteration, network.where(where), message, harmless=True
                    )
                    continue
                if verdicts <= {"unused", "uncalled"} and epoch < min(4, last or 1):
                    continue  # a later epoch may have another task
                evidence = f"{listed(names)} had no gradient in {waited[names[0]]} updates."
                advice = (
                    "Look for a detach(), a no_grad() or an unused layer between it and the loss. "
                    "If it is meant to stay as it is, call requires_grad_(False)."
                )
                if names[0].startswith("outside_model."):
                    evidence = (
                        f"The optimizer holds {len(names)} tensors that are not in the model, and "
                        "never get a gradient."
                    )
                    advice = (
                        "Was a layer replaced, or the model copied, after the optimizer was made? "
                        "Make it last."
                    )
                yield symptom(self.code, signals.iteration, network.where(where), evidence, advice)
            if signals.recent(network.updates, 2 * self.updates, at_least=5):
                for where, names in _always_zero(network).items():
                    message = (
                        f"{listed(names)} had a gradient of exactly zero in all "
                        f"{len(network.updates)} sampled updates. Look for a sign, a round, a "
                        "clamp or a product with zero between it and the loss."
                    )
                    yield Finding(self.code, signals.iteration, network.where(where), message)

    def obstacle(self, signals: Signals) -> str | None:
        if any(network.flat for network in signals.networks.values()):
            return "flat master weights give every parameter a gradient"
        return lacks_networks(signals)


def _always_zero(network: NetworkSignals) -> dict[str, list[str]]:
    """By module, unless a dead or saturated layer explains it, or a loss that is at its floor."""
    if all(network.updates[-1][1].gradient_norms.values()):
        return {}
    norms = [update.gradient_norms for _, update in network.updates]
    needed = (name for name in network.dimensions if network.idle.get(name) != "unused")
    zero = [name for name in needed if all(sizes.get(name) == 0 for sizes in norms)]
    if not zero or network.flat or not any(norms[-1].values()):
        return {}
    for layer in network.activations[-1][1].values() if network.activations else ():
        is_dead = layer.active is not None and not layer.active.any()
        if is_dead or (layer.saturated_share or 0) > 0.99:
            return {}
    return {
        where: names
        for where, names in network.grouped(zero).items()
        if any(network.dimensions[name] > 1 for name in names)
    }
