"""A loss buffer with an exponential average of each loss."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext.engine.loss_buffer import LossBuffer
from ignite_tb_ext.functional.smoothing import ExponentialAverage

Point = tuple[int, float | None, float]  # the iteration, its loss if it had one, and the average


class SmoothedLosses(LossBuffer, Mapping[str, float]):
    """A mapping of the smoothed losses by name, computed only when they are looked up.

    A lookup makes no collective, so a progress bar on one rank alone is safe.
    """

    def __init__(
        self, output_transform: Callable[[Any], Any] | None, ranks: Group | None = None
    ) -> None:
        super().__init__(output_transform, ranks)
        self._averages: dict[str, ExponentialAverage] = defaultdict(ExponentialAverage)
        # Each average as it would be with the first so many unread losses of this rank's.
        self._previews: dict[str, tuple[ExponentialAverage, int]] = {}

    def take_smoothed(self, name: str, leave: int = 0) -> Callable[[], list[Point]]:
        """Take the smoothed points.

        Reading also moves the average on, so read in the order of taking.
        """
        read, average = self.take(name, leave), self._averages[name]
        self._previews.pop(name, None)

        def read_smoothed() -> list[Point]:
            points = []
            for iteration, _, value in read():
                if value is not None:
                    average.add(value)
                points.append((iteration, value, average.value))
            return points

        return read_smoothed

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "total": self._averages[name].total,
                "count": self._averages[name].count,
                "unread": [loss for _, _, loss in self.as_numbers(name)],
                "iterations": [iteration for iteration, _, _ in rows],
            }
            for name, rows in self.unread.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.unread, self._previews = {}, {}
        self._averages.clear()
        for name, saved in state.items():
            self._averages[name] = ExponentialAverage(total=saved["total"], count=saved["count"])
            rows = zip(saved["iterations"], saved["unread"], strict=True)
            self.unread[name] = [(iteration, 1, loss) for iteration, loss in rows]

    def __getitem__(self, name: str) -> float:
        rows = self.unread[name]
        preview, seen = self._previews.get(name) or (replace(self._averages[name]), 0)
        for _, _, (value, weight) in rows[seen:]:
            if weight:
                preview.add(float(value))
        self._previews[name] = preview, len(rows)
        return preview.value

    def __iter__(self) -> Iterator[str]:
        return iter(self.unread)

    def __len__(self) -> int:
        return len(self.unread)


def to_show(latest: float | None, average: float) -> float:
    """The average passes over NaN, and would show a run that has diverged as a healthy one."""
    return average if latest is None or math.isfinite(latest) else latest
