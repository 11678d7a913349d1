"""The smoothed loss."""

import math
from dataclasses import dataclass


@dataclass
class ExponentialAverage:
    """A bias-corrected exponential average. It passes over NaN and infinity, which would stay."""

    decay: float = 0.98
    total: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self.total = self.decay * self.total + (1 - self.decay) * value
            self.count += 1

    @property
    def value(self) -> float:
        return self.total / (1 - self.decay**self.count) if self.count else math.nan
