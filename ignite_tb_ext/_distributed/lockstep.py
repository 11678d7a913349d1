"""Making a handler's collectives safe when another rank lacks the handler, or has failed in it.

Before each collective the ranks meet in the store. If one does not come, all the others skip it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from ignite_tb_ext._compat.torch_compat import process_group_of
from ignite_tb_ext._distributed.store import (
    count,
    generation,
    key_of,
    meet,
    patience,
    read,
    store,
    wait_until,
)
from ignite_tb_ext._warnings import WarnOnce

ATTACH_EVERYWHERE = "Attach it on every rank, with no `if rank == 0`: only rank 0 writes anyway"
GRACE = 5.0  # seconds for a rank that is not known to be on its way
_LONG = 20.0  # seconds of waiting that deserve a word


class _Current(threading.local):
    barrier: "RankBarrier | None" = None
    step = 0


_current = _Current()


class RankBarrier:
    """Tells the other ranks that this one has a handler, and finds out whether they do.

    Args:
        name: The handler's class.
        cadence: With `name`, what its counterparts on the other ranks are known by.

    Attributes:
        grace_factor: How many times `GRACE` a rank may be late before it counts as absent.
    """

    def __init__(self, name: str, cadence: object) -> None:
        self.name, self._key = name, f"{name}/{cadence}"
        self.grace_factor: Callable[[], float] = lambda: 1
        self._number = count(self._key)
        store().set(self._mark(dist.get_rank()), "")
        self._verdicts: dict[tuple[int, ...], bool] = {}
        self._has_met = self._was_left_alone = self._has_evaluated = False
        self._forgiven: str | None = None  # the latest failure that no longer matters
        self._warnings = WarnOnce()
        self.start_run()

    def start_run(self) -> None:
        self._run = f"run {runs_of(dist.get_rank())}"
        store().set(self._mark(dist.get_rank(), self._run), "")
        self._forgiven = read(f"{self._key}/failed")

    @contextmanager
    def at(self, step: int) -> Iterator[None]:
        """Run a block whose collectives are this handler's, and tell the others if it raises."""
        outer = _current.barrier, _current.step
        _current.barrier, _current.step, self._has_met = self, step, False
        try:
            yield
        except Exception:
            self._announce_failure(step)
            raise
        finally:
            _current.barrier, _current.step = outer
        if self._has_met and (failure := self._failure()) and not failure.startswith(f"{step} "):
            self._forgiven = failure  # the ranks are in step again

    def is_complete(self, axis: Any) -> bool:
        """Whether every rank has the handler. All that do get the same answer."""
        if (ranks := _ranks(axis)) not in self._verdicts:
            self._verdicts[ranks] = self._meet(axis, "roll call", None)
        return self._verdicts[ranks]

    def warn_of_absence(self, axis: Any) -> None:
        self._warnings.warn(
            "alone",
            f"{self._absence(axis)}, so it goes by rank {dist.get_rank()}'s own values, not by all "
            f"ranks'. {ATTACH_EVERYWHERE}.",
        )

    def require(self, axis: Any, *, before_run: int | None) -> None:
        """Raise unless every rank has such a handler. One that is only slow is waited for.

        Args:
            axis: The process group.
            before_run: The run that is yet to begin. A rank that has begun it lacks one.
        """

        def is_settled(waited: float) -> bool:
            # This rank may have attached more than the others, for a trainer of its own.
            if not self._missing(axis) or not (missing := self._missing(axis, self._run)):
                return True
            self._explain_wait(axis, waited)
            own = before_run if waited > GRACE else None
            if waited > patience() or (own and any(runs_of(rank) >= own for rank in missing)):
                raise RuntimeError(f"{self._absence(axis)}. {ATTACH_EVERYWHERE}.")
            return False

        wait_until(is_settled)

    def require_evaluation(self, axis: Any) -> None:
        """Raise unless every rank starts the evaluation that this one is starting.

        A rank that skips it is in some other collective, and cannot say so. So rank 0, which has
        more to do than the others, waits only briefly for them until they have come once.
        """
        limit = patience()
        if dist.get_rank() == 0:
            limit = min(limit, GRACE * (60 if self._has_evaluated else 6))
        place = f"{self._key}/evaluation/{hash(_ranks(axis))}"
        if not meet(place, "start", axis.size(), lambda waited: waited > limit):
            raise RuntimeError(
                f"{self.name} needs all ranks to evaluate, but rank {dist.get_rank()} has waited "
                "for another in vain. Run the evaluator on every rank, with no `if rank == 0`. If "
                "they are only late, call torch.distributed.barrier() before it."
            )
        self._has_evaluated = True

    def all_come_for(self, axis: Any, purpose: str) -> bool:
        return self._meet(axis, f"{_current.step}/{purpose}", _current.step)

    def wait_for_all(self, axis: Any, purpose: str) -> None:
        """Raise on all ranks, unless all come."""
        step = _current.step
        self._has_met = self.all_come_for(axis, purpose)
        if self._has_met:
            return
        self._announce_failure(step)
        if self._missing(axis):
            raise RuntimeError(f"{self._absence(axis)}, and needs them all. {ATTACH_EVERYWHERE}")
        raise RuntimeError(
            "another rank failed in it, has other values or did not come, so all ranks skip it"
        )

    @contextmanager
    def while_rank_zero_works(self) -> Iterator[None]:
        """The others wait here for as long as it takes: in their next collective they time out."""
        turn = count(f"{self._key}/turn")

        def key(moment: str) -> str:
            return key_of(0, f"{self._key}/{moment}/{turn}")

        def is_over(waited: float) -> bool:
            if store().check([key("began")]):
                return bool(store().check([key("ended")]))
            return waited > (patience() if store().check([self._mark(0)]) else GRACE)

        if dist.get_rank() == 0:
            store().set(key("began"), "")
        try:
            yield
        finally:
            if dist.get_rank() == 0:
                store().set(key("ended"), "")
        wait_until(is_over)

    def _meet(self, axis: Any, purpose: str, step: int | None) -> bool:
        def gives_up(waited: float) -> bool:
            failure, left = self._failure(), f"{generation()}/{self._key}/left/{self._number}"
            # After a failure the ranks' states may differ, and with them what each comes for.
            if failure and (waited > GRACE or failure.startswith(f"{step} ")):
                return True
            if step is None and store().check([left]):  # this rank is the one that came too late
                return True
            if (waited > GRACE or self._was_left_alone) and self._missing(axis):
                if self._was_left_alone or waited > GRACE * self.grace_factor():
                    store().set(left, "")
                    self._was_left_alone = True
                    return True
                self._explain_wait(axis, waited)
            return waited > patience()

        return meet(f"{self._key}/{hash(_ranks(axis))}", purpose, axis.size(), gives_up)

    def _explain_wait(self, axis: Any, waited: float) -> None:
        if waited > _LONG:
            message = f"{self._absence(axis)} yet, and waits. {ATTACH_EVERYWHERE}."
            self._warnings.warn("waiting", message)

    def _announce_failure(self, step: int) -> None:
        store().set(f"{self._key}/failed", f"{step} {store().add('failures', 1)}")

    def _failure(self) -> str | None:
        failure = read(f"{self._key}/failed")
        return None if failure == self._forgiven else failure

    def _mark(self, rank: int, run: str | None = None) -> str:
        return f"{self._key}/attached/{run or self._number}/{rank}"

    def _missing(self, axis: Any, run: str | None = None) -> list[int]:
        """Some ranks that have attached fewer such handlers than this one, or none for `run`."""
        marks = {rank: self._mark(rank, run) for rank in _ranks(axis)}
        if store().check(list(marks.values())):
            return []
        return list(islice((rank for rank in marks if not store().check([marks[rank]])), 3))

    def _absence(self, axis: Any) -> str:
        missing = ", ".join(map(str, self._missing(axis)))
        if not missing:
            return f"{self.name} has not heard from all ranks"
        return f"{self.name} is not attached on every rank (not on rank {missing})"


def barrier_of(handler: object) -> RankBarrier:
    """The handler's barrier, which needs several ranks.

    The first call tells the others that this rank has the handler.
    """
    if "_barrier" not in vars(handler):
        cadence = getattr(handler, "every", None)
        vars(handler)["_barrier"] = RankBarrier(type(handler).__name__, cadence)
    barrier: RankBarrier = vars(handler)["_barrier"]
    return barrier


def current_barrier() -> RankBarrier | None:
    return _current.barrier


def announce_run() -> None:
    """Count a run that all ranks of a model make together."""
    count("runs")


def runs_of(rank: int) -> int:
    return int(store().add(key_of(rank, "runs"), 0))


@contextmanager
def in_lockstep(axis: Any, purpose: str) -> Iterator[None]:
    """Wrap one collective. Within `RankBarrier.at`, it is made by all of the ranks or by none."""
    barrier = _current.barrier
    if barrier is not None:
        barrier.wait_for_all(axis, purpose)
    _current.barrier = None  # or `any_collective_in_lockstep` would meet a second time
    try:
        yield
    finally:
        _current.barrier = barrier


def any_collective_in_lockstep() -> AbstractContextManager[Any]:
    """Put in lockstep the collectives of a user's observer, or of a sharded forward pass."""
    # In a torch without this, a model that is called under the mode is never compiled again.
    if _current.barrier is None or not hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return nullcontext()
    return _Collectives()  # type: ignore[no-untyped-call]


def refusing_collectives() -> AbstractContextManager[Any]:
    """Make any collective raise, in work that the other ranks may not do."""
    return _NoCollectives() if dist.is_available() and dist.is_initialized() else nullcontext()  # type: ignore[no-untyped-call]


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _has_shards(types):
            return NotImplemented
        if "c10d" in function.namespace and "wait_tensor" not in function.name():
            raise RuntimeError("the model needs the other ranks for this")
        return function(*args, **(kwargs or {}))


class _Collectives(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _has_shards(types):
            return NotImplemented
        axis = process_group_of(function, args)
        with nullcontext() if axis is None else in_lockstep(axis, "collective"):
            return function(*args, **(kwargs or {}))


def _has_shards(types: Any) -> bool:
    """Whether a call has a `DTensor`.

    If a mode declines it, it comes back as plain operations and collectives.
    """
    return any(kind.__name__ == "DTensor" for kind in types)


def _ranks(axis: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(axis))
