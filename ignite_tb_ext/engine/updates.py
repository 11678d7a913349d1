"""A run's progress, counted in updates."""

from collections.abc import Callable

from ignite.engine import Engine

from ignite_tb_ext.core import Handler, Stage, StepEvents
from ignite_tb_ext.engine.network import current_network, networks


def updates_of(engine: Engine, only: str | None = None) -> int:
    """How many updates each of the engine's networks has made at least."""
    return min((network.updates for network in networks(engine, only)), default=0)


def listen_to_updates(
    handler: Handler, engine: Engine, every: int, callback: Callable[[Engine], object]
) -> None:
    """Call `callback` at the update that brings `updates_of(engine)` to a multiple of `every`."""

    def is_due(engine: Engine) -> bool:
        updates = current_network(engine).updates
        return updates % every == 0 and updates == updates_of(engine)

    handler.listen(engine, StepEvents.UPDATE_COMPLETED, callback, Stage.PREPARE, when=is_due)


def has_reached_max_updates(engine: Engine) -> bool:
    """`MaxUpdates` ends a run as `max_iters` does."""
    state = engine.state
    return state.iteration == state.max_iters and getattr(state, "max_updates", None) is not None
