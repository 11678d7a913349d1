"""The state of a data set, its samplers, its `collate_fn` and the wrappers around its loader."""

from collections.abc import Mapping
from contextlib import suppress
from threading import Thread
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from ignite_tb_ext._torch.rng import GENERATORS, rng_state, set_rng_state
from ignite_tb_ext.resume.serialization import saves_itself
from ignite_tb_ext.state.slots import paths_of
from ignite_tb_ext.state.tracked import TrackedState
from ignite_tb_ext.state.walk import Node, Scope, has_state_dict, parts_in, walk


class Pipeline:
    """The state that decides which batch some data gives next, apart from its iterator.

    Attributes:
        has_threads: Whether a data set has been seen with one. Its state is then left alone.
        inner_lengths: Those of the loaders that the data wraps, as `while True: yield from` does.
    """

    def __init__(self, data: Any) -> None:
        self.data, self.has_threads = data, False
        self._tracked = TrackedState(self._search)
        self.inner_lengths: list[int] = []
        for node in self._search()[1:]:
            with suppress(TypeError):  # a loader of a stream has no length
                is_loader = issubclass(type(node.value), DataLoader) and len(node.value)
                self.inner_lengths += [len(node.value)] if is_loader else []

    def moment(self, *, brief: bool = False) -> dict[str, Any]:
        """The pipeline's state, with the RNG state.

        A `brief` one leaves out a sampler's lists, which may be long.
        """
        return rng_state(self.data) | {"pipeline": self._tracked.changes(only_numbers=brief)}

    def go_to(self, moment: Mapping[str, Any]) -> None:
        if "pipeline" in moment:
            self._tracked.rewind(moment["pipeline"])
        set_rng_state(moment, self.data)

    def _search(self) -> list[Node]:
        roots = [("data", self.data)]
        if saves_itself(self.data) and not isinstance(self.data, DataLoader):
            # Its `state_dict` may omit a sampler's generator, as that of torchdata's nodes does.
            parts = paths_of(walk({Scope.DATA: roots}, lambda x: issubclass(type(x), nn.Module)))
            roots += [(p, n.value) for p, n in parts.items() if isinstance(n.value, GENERATORS)]
        return walk({Scope.DATA: roots}, self._is_saved_elsewhere)

    def _is_saved_elsewhere(self, value: Any) -> bool:
        """A loader's `state_dict` has those of its parts. A `collate_fn` may lead to the model."""
        if issubclass(type(value), Dataset) and _has_thread(value):  # as MONAI's SmartCacheDataset
            self.has_threads = True
            return True
        if value is self.data or not has_state_dict(value):
            return False
        if isinstance(value, nn.Module):
            return any(True for _ in value.parameters())
        return saves_itself(self.data) or not isinstance(value, DataLoader | Dataset | Sampler)


def _has_thread(value: Any) -> bool:
    """Whether it has one that has not finished."""
    threads = (part for part in parts_in(value).values() if issubclass(type(part), Thread))
    return any(thread.is_alive() or thread.ident is None for thread in threads)
