"""Ranks that train one model must make the same number of steps, or some wait for ever."""

import warnings
from collections.abc import Callable

from ignite.engine import Engine, Events

from ignite_tb_ext._distributed.groups import Group, rank
from ignite_tb_ext._distributed.lockstep import runs_of
from ignite_tb_ext._distributed.store import key_of, read, store, wait_until
from ignite_tb_ext.core import Handler, Stage

_EVEN_OUT = "Give every rank as many batches, as DistributedSampler does, or pass epoch_length="


class EvenEpochs:
    """Evens known lengths out, and explains it when one rank's stream ends before another's."""

    def __init__(self, ranks: Callable[[], Group]) -> None:
        self._ranks, self._run = ranks, 0
        self._members: list[int] = []  # while the length is unknown

    def register(self, owner: Handler, engine: Engine) -> None:
        owner.listen(engine, Events.EPOCH_STARTED, self._start_epoch, Stage.MEASURE)
        owner.listen(engine, Events.ITERATION_STARTED, self._note_batch, Stage.PREPARE)
        owner.listen(engine, Events.EPOCH_COMPLETED, self._end_epoch, Stage.PREPARE)

    def shorten(self, engine: Engine) -> None:
        """Shorten the epoch, before other handlers plan by the epoch's length."""
        lengths = self._lengths(engine)
        if len(lengths) > 1:
            engine.state.epoch_length = min(lengths)
            warnings.warn(
                f"The ranks have from {min(lengths)} to {max(lengths)} batches, so an epoch has "
                f"{min(lengths)} on all, and a longer loader goes on in the next. {_EVEN_OUT}.",
                stacklevel=2,
            )

    def _start_epoch(self, engine: Engine) -> None:
        lengths = self._lengths(engine)
        if len(lengths) > 1:
            raise ValueError(
                f"The ranks have from {min(lengths)} to {max(lengths)} batches in this epoch, and "
                f"some would wait for ever. {_EVEN_OUT}."
            )

    def _note_batch(self, engine: Engine) -> None:
        if self._members:
            store().set(self._key(rank()), f"{engine.state.iteration} running")

    def _end_epoch(self, engine: Engine) -> None:
        """A rank with a further batch is in that batch's collective by now, and cannot be asked."""
        waiting, self._members, own = self._members, [], engine.state.iteration
        if waiting:
            store().set(self._key(rank()), f"{own} ended")

        def all_have_ended(_: float) -> bool:
            while waiting:
                iteration, state = (read(self._key(waiting[-1])) or "0 running").split()
                if int(iteration) > own:
                    raise RuntimeError(
                        f"The data of rank {rank()} ended after iteration {own}, but rank "
                        f"{waiting[-1]} has more, and would wait for ever. {_EVEN_OUT}."
                    )
                if state == "running":
                    return False
                waiting.pop()
            return True

        wait_until(all_have_ended)

    def _lengths(self, engine: Engine) -> set[int]:
        found = dict(self._ranks().gathered((rank(), engine.state.epoch_length)))
        self._members = list(found) if len(found) > 1 and None in found.values() else []
        self._run = runs_of(rank())
        return {length for length in found.values() if length is not None}

    def _key(self, member: int) -> str:
        return key_of(member, f"progress/{self._run}")
