"""Writing a checkpoint, in the background where that is possible."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ignite.engine import Engine
from torch import Tensor
from torch.nn.parameter import is_lazy

from ignite_tb_ext._distributed.groups import rank, world_size
from ignite_tb_ext._distributed.host_group import os_error_in
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.pieces import pieces
from ignite_tb_ext.resume.background import Background, Outline
from ignite_tb_ext.resume.notes import Notes
from ignite_tb_ext.resume.ranks import Ranks
from ignite_tb_ext.resume.search import saved_networks


class Saver:
    """Has at most one checkpoint in flight.

    Args:
        ranks: With the store.
        max_bytes: The largest state that is copied, to be written in the background.
        report: Is told the iteration and the exception, on any thread, if a checkpoint fails.

    Attributes:
        notes: On rank 0, those on the latest checkpoint.
        written: The iteration of the latest that did not fail, or that was resumed from.
    """

    def __init__(self, ranks: Ranks, max_bytes: int, report: Callable[[int, Any], None]) -> None:
        self._ranks, self._max_bytes, self._report = ranks, max_bytes, report
        self.background = Background()
        self.notes: Notes | None = None
        self.written: int | None = None

    def save(self, engine: Engine, gather: Callable[[], tuple[Any, Any]], *, wait: bool) -> None:
        """Every rank must call this. `gather` gives the state that all share, and this rank's."""
        ranks, iteration = self._ranks, engine.state.iteration
        self.background.wait()
        try:
            with ranks.together():
                for network in saved_networks(engine):
                    if network.replicas.sharded or network.replicas.everyone.size < world_size():
                        _refuse_nan(network.name, network.parameters)  # not all in rank 0's file
                shared, own = gather()
            state = ranks.collect(iteration, shared, own)
            trained = {network.name: list(network.parameters) for network in saved_networks(engine)}

            def write(state: Any) -> None:
                for name, keys in trained.items():
                    weights = {**state["models"][name], **state["outside"][name]}
                    _refuse_nan(name, {key: weights.get(key) for key in keys})
                ranks.store.write(iteration, state)

            outline = Outline(None if wait else state)
            if wait or ranks.any(outline.size > self._max_bytes):
                ranks.from_first(lambda: write(state))
                self.written = iteration
            elif rank() == 0:
                copied = self.background.copy(outline)
                self.background.submit(partial(self._write_later, iteration, write, copied))
        except Exception as error:
            self._report(iteration, os_error_in(error))
        else:
            self.notes = Notes(ranks.store, self.background, engine) if rank() == 0 else None

    def _write_later(
        self, iteration: int, write: Callable[[Any], None], copied: Callable[[], Any]
    ) -> None:
        try:
            write(copied())
            self.written = iteration
        except Exception as error:
            self._report(iteration, os_error_in(error))


def _refuse_nan(network: str, weights: Mapping[str, Any]) -> None:
    """Saving would push the last valid checkpoints out, one by one."""
    for name, weight in weights.items():
        parts = (
            pieces(local_part(weight)) if isinstance(weight, Tensor) and not is_lazy(weight) else ()
        )
        if any(part.isnan().any() for part in parts):
            raise ValueError(f"{name} of {network!r} contains NaN")
