"""Names for the data sets that a script runs one evaluator on."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, SubsetRandomSampler

from ignite_tb_ext._torch.loaders import loaders_behind
from ignite_tb_ext._torch.nested import tensors_in

TRAINING_DATA = "train_eval"


@dataclass(eq=False)
class _Seen:
    identity: tuple[int, int | None]
    is_alive: Callable[[], object] | None  # a list has no weak references
    iteration: int
    is_trial: bool = False  # a batch or two, seen only as the trainer started

    def may_be_remade(self, size: int | None) -> bool:
        """Whether other data of this size may have taken its place."""
        if self.is_alive is None:
            return size == self.identity[1]
        if size == self.identity[1] and self.is_alive() is not None:
            gc.collect()  # a cycle may be all that holds it
        return self.is_alive() is None


class DataNames:
    """Tells an evaluator's data sets apart. The main one has the name None.

    Attributes:
        latest: The name of the latest evaluation's.
        main_metrics: Those of the latest evaluation on the main one.
    """

    def __init__(self) -> None:
        self.latest: str | None = None
        self.main_metrics: dict[str, Any] | None = None
        self._seen: dict[str | None, _Seen] = {}
        self._rounds = 0  # of evaluations on the training data

    @property
    def is_aside(self) -> bool:
        """Whether the latest evaluation is no validation, which decisions may go by.

        One on the training data is, once the script has turned out to make no other.
        """
        return self.latest is not None and (bool(self._seen) or self._rounds == 1)

    def note_main(self, data: Any, iteration: int) -> None:
        self._seen[None], self.latest = _Seen(identity_of(data), object, iteration), None

    def note(
        self, data: Any, training_data: Any, behind: list[Any], iteration: int, *, at_start: bool
    ) -> None:
        """Name the data of an evaluation that is starting at this iteration of the trainer's.

        `behind` has the loaders that a wrapper around the training data draws from. It may take
        only a part of one, and a wrapper around the evaluation's the rest. A check of a batch or
        two `at_start` gives up its name once other data come.
        """
        loaders = loaders_behind(data)
        is_whole = len(loaders) == 1 and _length(data) == _length(loaders[0]) is not None
        trained = behind[0] if len(behind) == 1 and is_whole else training_data
        parts = loaders if loaders and _length(trained) is not None else [data]
        if all(_is_from(part, trained) for part in parts):
            self.latest, self._rounds = TRAINING_DATA, self._rounds + 1
            return
        identity, main = identity_of(data), self._seen.get(None)
        if main is not None and main.is_trial and main.identity != identity:
            del self._seen[None]
        known = [name for name, seen in self._seen.items() if seen.identity == identity]
        # A script may make its loader anew for each evaluation.
        known = known or [
            name
            for name, seen in self._seen.items()
            if seen.iteration != iteration and seen.may_be_remade(identity[1])
        ]
        names = (f"valid{number}" if number > 1 else None for number in count(1))
        self.latest = known[0] if known else next(n for n in names if n not in self._seen)
        is_part = isinstance(data, list | tuple | Iterator) and (_length(data) or 0) <= 2
        is_trial = at_start and is_part and (not known or self._seen[self.latest].is_trial)
        seen = self._seen[self.latest] = _Seen(identity, None, iteration, is_trial)
        with suppress(TypeError):
            seen.is_alive = weakref.ref(_source(data))


def _source(data: Any) -> Any:
    """The data set, unless the loader draws only a part of it."""
    dataset, sampler = getattr(data, "dataset", None), getattr(data, "sampler", None)
    drawn = getattr(sampler, "total_size", None) or _length(sampler)
    return dataset if dataset is not None and (drawn or 0) >= (_length(dataset) or 0) else data


def identity_of(data: Any) -> tuple[int, int | None]:
    """A script may make the same data anew, so this goes by the contents if they are at hand."""
    source = _source(data)
    size = _length(source)
    if isinstance(source, list | tuple):
        ends = (
            tensor for tensor in tensors_in([*source[:1], *source[-1:]]) if not tensor.is_sparse
        )
        contents = [repr(tensor.flatten()[:16].tolist()) for tensor in ends if not tensor.is_nested]
    else:
        contents = (
            _some_of_each_column(source, size) if size and isinstance(source, Dataset) else []
        )
    return hash(tuple(contents)) if contents else id(source), size


def _is_from(data: Any, training_data: Any) -> bool:
    """Whether each of its samples is among the training data."""
    if isinstance(data, list | tuple) and isinstance(training_data, list | tuple):
        return bool(data) and set(map(id, data)) <= set(map(id, training_data))
    if _are_alike(_source(data), _source(training_data)):
        return True
    trained = [*_parts(training_data), (_source(training_data), None)]
    return all(
        any(
            _are_alike(own, theirs)
            and (known is None or (rows is not None and {*rows} <= {*known}))
            for theirs, known in trained
        )
        for own, rows in _parts(data)
    )


def _parts(data: Any) -> Iterator[tuple[Any, list[int] | None]]:
    """The data sets that a loader draws from, each with those indices, unless it draws all."""
    source, sampler = _source(data), getattr(data, "sampler", None)
    if isinstance(sampler, SubsetRandomSampler):
        yield data.dataset, np.asarray(sampler.indices).tolist()
    elif isinstance(source, Subset):
        yield source.dataset, np.asarray(source.indices).tolist()
    else:
        yield from (
            (part, None)
            for part in (source.datasets if isinstance(source, ConcatDataset) else [source])
        )


def _are_alike(one: Any, other: Any) -> bool:
    """Whether two data sets hold the same samples, as a copy without augmentation does."""
    size = _length(one)
    if one is other or not isinstance(one, Dataset) or not size or size != _length(other):
        return one is other
    if isinstance(one, Subset) and isinstance(other, Subset):
        return list(one.indices) == list(other.indices) and _are_alike(one.dataset, other.dataset)
    ours, theirs = (_some_of_each_column(dataset, size) for dataset in (one, other))
    return bool(ours) and ours == theirs


def _some_of_each_column(dataset: Any, size: int) -> list[str]:
    """Of what has an item for each sample, such as `targets` or paths. No sample is loaded."""
    held = getattr(dataset, "__dict__", {}).values()
    parts = [part for value in held for part in (value if type(value) is tuple else [value])]
    columns = (x for x in parts if isinstance(x, Tensor | np.ndarray | list) and _length(x) == size)
    items = (column[at] for column in columns for at in range(0, size, size // 16 + 1))
    return [repr(item.tolist() if hasattr(item, "tolist") else item) for item in items]


def _length(data: Any) -> int | None:
    with suppress(TypeError):  # a loader of a stream has no length
        return len(data) if isinstance(data, Sized) else None
    return None
