"""Each class's most extreme losses, out of more than could be kept."""

import math
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROWS_AT_ONCE = 128  # bounds the memory while there is no bar yet


class ClassExtremes:
    """The `keep` largest or smallest losses of each class. Of equal ones, the earlier count.

    A loss is noted if it passes its class's bar. Only when the notes have doubled are they sorted
    and the bars raised, so a long evaluation sorts about a dozen times.
    """

    def __init__(self, classes: int, keep: int, largest: bool) -> None:
        self.classes, self.keep, self.largest = classes, keep, largest
        self._bars = np.full(classes, math.nan)  # everything passes NaN
        self._classes, self._positions, self._losses = array("q"), array("q"), array("d")

    def add(self, losses: NDArray[Any], start: int) -> None:
        """Take in `(samples, classes)`, whose first sample has the position `start`."""
        size, falls_short = self.classes, np.less_equal if self.largest else np.greater_equal
        for first in range(0, len(losses), _ROWS_AT_ONCE):
            part = losses[first : first + _ROWS_AT_ONCE]
            passed = np.flatnonzero(~falls_short(part, self._bars.astype(part.dtype)))
            rows, classes = np.divmod(passed, size)
            self._note(classes, rows + start + first, part[rows, classes])
            if len(self._losses) >= 2 * self.keep * size:
                self._raise_bars()

    def merge(self, other: "ClassExtremes", start: int) -> None:
        """Take in those of later samples, whose positions begin at `start`."""
        classes, positions, losses = other.notes()
        self._note(classes, positions + start, losses)
        self._raise_bars()

    def of(self, index: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """One class's losses, the most extreme first, and their positions."""
        classes, positions, losses = self.notes()
        positions, losses = positions[classes == index], losses[classes == index]
        order = np.lexsort((positions, -extremeness(losses, self.largest)))[: self.keep]
        return losses[order], positions[order]

    def notes(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        return np.asarray(self._classes), np.asarray(self._positions), np.asarray(self._losses)

    def _note(self, classes: NDArray[Any], positions: NDArray[Any], losses: NDArray[Any]) -> None:
        self._classes.frombytes(classes.astype(np.int64).tobytes())
        self._positions.frombytes(positions.astype(np.int64).tobytes())
        self._losses.frombytes(losses.astype(np.float64).tobytes())

    def _raise_bars(self) -> None:
        classes, positions, losses = self.notes()
        # The sort is stable, and equal losses of one class stand in the order of their positions.
        order = np.lexsort((-extremeness(losses, self.largest), classes))
        places = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
        kept, last = order[places < self.keep], order[places == self.keep - 1]
        self._bars[classes[last]] = losses[last]
        self._classes, self._positions, self._losses = array("q"), array("q"), array("d")
        self._note(classes[kept], positions[kept], losses[kept])


def extremeness(losses: NDArray[np.float64], largest: bool) -> NDArray[np.float64]:
    """NaN counts as the worst of losses."""
    badness = np.where(np.isnan(losses), math.inf, losses)
    return badness if largest else np.negative(badness, out=badness)
