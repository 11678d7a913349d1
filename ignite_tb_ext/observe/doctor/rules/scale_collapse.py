"""fp16 training that skips most of its updates."""

from collections.abc import Iterator

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext.observe.doctor.rule import Finding, Rule, checked_share, lacks_networks, symptom
from ignite_tb_ext.observe.doctor.signals import Signals


class ScaleCollapseRule(Rule):
    """`scale_collapse`: most of the latest fp16 updates were skipped.

    Args:
        share: Of the updates.
        updates: The fewest to judge by; they are counted from one examination to another. A
            healthy dynamic loss scale loses up to 16 as it settles.
    """

    code = "scale_collapse"

    def __init__(self, *, share: float = 0.6, updates: int = 40) -> None:
        self.share = checked_share("share", share)
        self.updates = positive_int("updates", updates)

    def examine(self, signals: Signals) -> Iterator[Finding]:
        for network in signals.networks.values():
            attempts, skipped, scale = network.attempts[-1][1] if network.attempts else (0, 0, None)
            if scale is None or attempts < self.updates:
                continue
            counts = [(0, 0, None), *(count for _, count in network.attempts)]
            earlier = [count for count in counts if attempts - count[0] >= self.updates]
            attempts, skipped = attempts - earlier[-1][0], skipped - earlier[-1][1]
            if skipped >= self.share * attempts:
                evidence = (
                    f"{skipped} of the last {attempts} updates were skipped for non-finite "
                    f"gradients, and the loss scale is {scale:g}."
                )
                advice = (
                    "Lower a static scale; else look for values beyond fp16's 65504, or use "
                    "bfloat16."
                )
                yield symptom(self.code, signals.iteration, network.name, evidence, advice)

    def obstacle(self, signals: Signals) -> str | None:
        if any(n.attempts and n.attempts[-1][1][2] is not None for n in signals.networks.values()):
            return None
        return lacks_networks(signals) or "no loss scale is known (an adapter needs scaler=)"
