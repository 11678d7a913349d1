"""Telling another data set or fold from the data that a run began with.

Data that is merely in another order, or augmented at random, is the same data. So only two things
count as another: other rows in what it holds, and a first batch that repeatably differs.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch.utils.data import DataLoader

from ignite_tb_ext._compat.torch_compat import unshared_loader
from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext.core.listeners import entries_of, owner_of
from ignite_tb_ext.core.settings import is_built_in
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.resume.data_contents import FEWEST_VALUES, Column, Contents, values_of
from ignite_tb_ext.resume.data_position import same_pass
from ignite_tb_ext.resume.pipeline import Pipeline

_STARTS = (Events.STARTED, Events.EPOCH_STARTED)
_DRAWS = 6  # two shuffles of a short stream may begin alike by chance

Measures = dict[str, list[float]]  # for each part of a batch, its size and three weighted sums


class DataIdentity:
    """The identity of the data that the script's first `run` was given.

    Attributes:
        first_batch: How the first pass began, and the `Measures` of its first batch.
        wants_batch: Whether the next batch is that one.
    """

    def __init__(self, data: Any) -> None:
        self._contents = Contents(unshared_loader(data))
        self.first_batch: dict[str, Any] | None = None
        self.wants_batch = False

    def expect_batch(self, engine: Engine) -> None:
        """Expect the first epoch's first batch.

        A restart cannot repeat what handlers did to the data.
        """
        before, lists = self._contents, entries_of(engine)
        owners = (owner_of(e) for start in _STARTS for e in lists.get(start, ()))
        may_have_changed = not all(is_built_in(x) or isinstance(x, Metric) for x in owners)
        now = Contents(unshared_loader(engine.state.dataloader)) if may_have_changed else before
        self.wants_batch = (now.columns, now.settings) == (before.columns, before.settings)

    def add_batch(self, batch: Any, its_pass: Mapping[str, Any] | None) -> None:
        self.wants_batch = False
        with suppress(Exception):  # a batch of an unusual kind
            self.first_batch = its_pass and {"pass": dict(its_pass), "measures": _measured(batch)}  # type: ignore[assignment]

    def state_dict(self) -> dict[str, Any]:
        columns = {path: tuple(column) for path, column in self._contents.columns.items()}
        return {"columns": columns, "first_batch": self.first_batch}

    def difference(self, data: Any, saved: Mapping[str, Any], *, is_finished: bool) -> str | None:
        """How `data` is not what `saved` is of. If it is, this takes over the saved first batch."""
        contents, is_reordered = self._contents, False
        for path in contents.columns.keys() & saved["columns"].keys():
            now, before = contents.columns[path], Column(*saved["columns"][path])
            if now.has_rows_of(before):
                is_reordered |= now.order != before.order
            elif now.is_data and before.is_data:
                return f"{path} holds other values"
        first = self.first_batch = saved["first_batch"]
        if first is not None and not is_reordered and not contents.is_read_once:
            with suppress(Exception):  # if the data cannot be loaded, training will say so
                return self._other_first_batch(data, first, is_finished)
        return None

    def _other_first_batch(self, data: Any, first: Any, is_finished: bool) -> str | None:
        def drawn(loader: Any) -> Measures:
            with same_pass(Pipeline(loader), first["pass"]) as batches:
                return _measured(next(batches))

        with preserve_state(data, weights=True):
            now = drawn(unshared_loader(data))
            other = _differing(now, first["measures"])
            # Workers all start from one copy of any generator, so only this process can tell.
            loader = _without_workers(data)
            draws = [drawn(loader) for _ in range(_DRAWS)] if other else []
            random = {key for draw in draws for key in _differing(draw, draws[0])}
        same = (now.keys() & first["measures"].keys()) - other
        # With the same labels, an unfinished run may only have had its preprocessing edited.
        if other - random and (is_finished or not same):
            return "its first batch is another, from the same RNG state"
        return None


def _without_workers(data: Any) -> Any:
    if not isinstance(data, DataLoader):
        return data
    loader = copy.copy(unshared_loader(data))
    vars(loader).update(num_workers=0, timeout=0, prefetch_factor=None)
    return loader


def _measured(batch: Any) -> Measures:
    def is_column(part: Any) -> bool:
        return isinstance(part, list | tuple) and len(part) >= FEWEST_VALUES

    measures = {}
    for number, (_, part) in enumerate(leaves(batch, is_column)):
        values = values_of(part, every_row=True)
        if len(values) >= FEWEST_VALUES and values.min() < values.max():
            weights = np.cos(np.outer([1, 2, 3], np.arange(1, len(values) + 1)))
            sums = np.linalg.norm(values), *(weights * values).sum(1)
            measures[str(number)] = [float(f"{value:.3g}") for value in sums]
    return measures


def _differing(one: Measures, other: Measures) -> set[str]:
    """The keys that differ by more than another machine's rounding would."""
    shared = one.keys() & other.keys()
    return {k for k in shared if not np.allclose(one[k], other[k], 0.01, 0.02 * one[k][0])}
