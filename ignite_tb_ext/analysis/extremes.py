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
    and the bars raised, so a long evaluation sorts about a dozen times. A note's cell is its flat
    index in the table of all losses, which has a row for each sample and a column for each class.
    """

    def __init__(self, classes: int, keep: int, largest: bool) -> None:
        self.classes, self.keep, self.largest = classes, keep, largest
        self._bars = np.full(classes, math.nan)  # everything passes NaN
        self.cells, self.losses = array("q"), array("d")

    def add(self, losses: NDArray[Any], start: int) -> None:
        """Take in `(samples, classes)`, whose first sample has the position `start`."""
        falls_short = np.less_equal if self.largest else np.greater_equal
        for first in range(0, len(losses), _ROWS_AT_ONCE):
            part = losses[first : first + _ROWS_AT_ONCE]
            passed = np.flatnonzero(~falls_short(part, self._bars.astype(part.dtype)))
            self.note(passed, part.take(passed), start + first)
            if len(self.losses) >= 2 * self.keep * self.classes:
                self._raise_bars()

    def note(self, cells: Any, losses: Any, start: int = 0) -> None:
        """Take in the losses in some cells of a table whose first row has the position `start`."""
        self.cells.frombytes((np.asarray(cells, np.int64) + start * self.classes).tobytes())
        self.losses.frombytes(np.asarray(losses, np.float64).tobytes())

    def of(self, index: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """One class's losses, the most extreme first, and their positions."""
        positions, classes = np.divmod(self.cells, self.classes)
        positions, losses = positions[classes == index], np.asarray(self.losses)[classes == index]
        order = np.lexsort((positions, sort_keys(losses, self.largest)))[: self.keep]
        return losses[order], positions[order]

    def _raise_bars(self) -> None:
        cells, losses = np.asarray(self.cells), np.asarray(self.losses)
        classes = cells % self.classes
        # The sort is stable, and equal losses of one class stand in the order of their positions.
        order = np.lexsort((sort_keys(losses, self.largest), classes))
        places = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
        kept, last = order[places < self.keep], order[places == self.keep - 1]
        self._bars[classes[last]] = losses[last]
        self.cells, self.losses = array("q"), array("d")
        self.note(cells[kept], losses[kept])


def sort_keys(losses: NDArray[np.float64], largest: bool) -> NDArray[np.float64]:
    """Keys that sort the largest losses first, or the smallest. NaN counts as the largest loss."""
    keys = np.where(np.isnan(losses), math.inf, losses)
    return np.negative(keys, out=keys) if largest else keys
