"""Noticing that a loss's terms, which share a weight, are not counted in proportion after all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext.engine.weights.counts import SUM
from ignite_tb_ext.engine.weights.evidence import TOLERANCE
from ignite_tb_ext.engine.weights.reading import Reading

_MOST_TERMS = 32


@dataclass(eq=False)
class Drift:
    """Compares each term's own divisors with the count that it is weighed by, in real batches.

    An experiment cannot see that they differ if its samples happen to be alike, or if batches
    cannot be joined, as those of different lengths cannot.

    Attributes:
        distinct: The terms for which the two have been out of proportion.
        ranges: By term, the least and the largest ratio of the two. They may be on the device.
    """

    distinct: set[str] = field(default_factory=set)
    ranges: dict[str, list[Any]] = field(default_factory=dict)
    is_first: bool = True

    def note(self, reading: Reading) -> None:
        """Take in a batch. Nothing is read from the device."""
        weighting, is_first, self.is_first = reading.weighting, self.is_first, False
        if len(reading.terms) > _MOST_TERMS or not (len(reading.terms) > 1 or self.ranges):
            return
        own = {count.of: count for count in reading.proposals("divisors")}
        for name in (own.keys() | self.ranges.keys()) - self.distinct:
            used = weighting.terms.get(name, weighting.main)
            if used not in (SUM, own.get(name)):
                items = reading.weight(own[name]) if name in own else 0
                ratio = torch.as_tensor(items + 1e-9) / (reading.weight(used) + 1e-9)
                # A term that earlier batches lacked had nothing to count in them.
                ends = self.ranges.get(name, [ratio if is_first else 0, ratio])
                self.ranges[name] = [_clamped(ratio, max=ends[0]), _clamped(ratio, min=ends[1])]

    def read(self, ranks: Group) -> bool:
        """Whether more terms have turned out to be `distinct`. All ranks must call this."""
        joint: dict[str, list[float]] = {}
        for ranges in ranks.gathered(self.state_dict()["ranges"]):
            for name, ends in ranges.items():
                joint.setdefault(name, []).extend(ends)
        new = {n for n, e in joint.items() if not math.isclose(min(e), max(e), rel_tol=TOLERANCE)}
        self.distinct |= new
        self.ranges = {name: ends for name, ends in self.ranges.items() if name not in new}
        return bool(new)

    def state_dict(self) -> dict[str, Any]:
        ranges = {name: list(map(float, ends)) for name, ends in self.ranges.items()}
        return {"distinct": sorted(self.distinct), "ranges": ranges, "first": self.is_first}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.distinct, self.ranges = set(state.get("distinct", ())), dict(state.get("ranges", {}))
        self.is_first = state.get("first", True)


def _clamped(ratio: Tensor, **limit: Any) -> Tensor:
    return ratio.clamp(**{k: v.to(ratio) if isinstance(v, Tensor) else v for k, v in limit.items()})
