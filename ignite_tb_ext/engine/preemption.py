"""Cutting an evaluation short when the job has been told to stop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from ignite.engine import Engine, Events

from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext._distributed.lockstep import barrier_of
from ignite_tb_ext.core import Handler, Stage
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.listeners import Listener, arrange, remove_listeners
from ignite_tb_ext.core.order import FIRST, Place
from ignite_tb_ext.engine.network import networks


class Preemption(NamedTuple):
    """What `AutoResume` keeps in a trainer's `Attachments.preemption`.

    Attributes:
        is_received: Whether this process has got the signal.
        on_any_rank: Whether a flag is true on any rank. All must call it.
        leave: Saves, so that a restart goes on with this handler of this event, and exits. It
            returns if no checkpoint can be made there.
    """

    is_received: Callable[[], bool]
    on_any_rank: Callable[[bool], bool]
    leave: Callable[[Handler, Any], None]


class Preempted(BaseException):
    """All ranks have given up the evaluation."""


# A checkpoint can follow these with no step between. A restart makes up an evaluation at the first.
_BETWEEN_STEPS = (
    Events.GET_BATCH_STARTED,
    Events.ITERATION_COMPLETED,
    Events.EPOCH_COMPLETED,
    Events.COMPLETED,
)
_TRAINER: ContextVar[Engine | None] = ContextVar("trainer", default=None)


@contextmanager
def interruptible(handler: Handler, trainer: Engine, event: Any) -> Iterator[None]:
    """Let a signal end any evaluation in the block that is under `heeding_signals`.

    The run is then saved, and exits; or if that cannot be done during the handler's `event`, this
    raises `Preempted`. Either way the block must have left no trace, and be fit to be repeated.
    On an event before a step it runs to its end, since a restart would have other weights.
    """
    preemption = attachments(trainer).preemption if event in _BETWEEN_STEPS else None
    axes = () if preemption is None else Group.world().axes
    is_everywhere = all(barrier_of(handler).is_complete(axis) for axis in axes)
    token = _TRAINER.set(trainer if preemption is not None and is_everywhere else None)
    try:
        yield
    except Preempted:
        attachments(trainer).preemption.leave(handler, event)
        raise
    finally:
        _TRAINER.reset(token)


def vote_before_pass() -> None:
    """Call this before a forward pass for which the other ranks fetch a batch, and vote."""
    if (trainer := _TRAINER.get()) is not None and _is_sharded(trainer):
        _vote(trainer)


def _vote(trainer: Engine) -> None:
    preemption: Preemption = attachments(trainer).preemption
    if preemption.on_any_rank(preemption.is_received()):
        raise Preempted


def _is_sharded(trainer: Engine) -> bool:
    return any(network.replicas.sharded for network in networks(trainer))


@contextmanager
def heeding_signals(evaluator: Engine) -> Iterator[None]:
    """Let a signal end the evaluator's run in the block.

    Ranks may differ in their batches. So they vote once, when their data ends or is cut short, and
    before that only where the model's forward pass would leave a rank waiting.
    """
    if (trainer := _TRAINER.get()) is None:
        yield
        return
    preemption: Preemption = attachments(trainer).preemption
    vote, is_sharded, is_decided = partial(_vote, trainer), _is_sharded(trainer), False

    def after_fetch(engine: Engine) -> None:
        if preemption.is_received() or is_sharded or engine.state.iteration == 0:
            vote()

    def after_data(engine: Engine) -> None:
        nonlocal is_decided
        if not is_decided:
            is_decided = True
            vote()

    place = Place(vote, Stage.PREPARE, FIRST)
    evaluator.add_event_handler(Events.GET_BATCH_COMPLETED, Listener(after_fetch, place))
    ends = Events.EPOCH_COMPLETED | Events.TERMINATE
    evaluator.add_event_handler(ends, Listener(after_data, place))
    arrange(evaluator, running=False)
    try:
        yield
    except Exception:
        if preemption.is_received() and not is_decided:  # it has killed the loader's workers too
            vote()
        raise
    finally:
        remove_listeners(evaluator, vote)
