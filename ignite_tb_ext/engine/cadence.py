"""What is due, counted in updates, and holding it until a network's next update."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial, wraps

from ignite.engine import Engine, Events

from ignite_tb_ext.core import Handler, RunEvents, Stage, StepEvents
from ignite_tb_ext.engine.network import current_network, networks
from ignite_tb_ext.engine.step import Step, current_step

# It reads a step's gradients. If it is a generator, it goes on from its `yield` after the update.
Measure = Callable[[Step], Iterator[None] | None]


def updates_of(engine: Engine, only: str | None = None) -> int:
    """How many updates each of the engine's networks has made at least."""
    return min((network.updates for network in networks(engine, only)), default=0)


def listen_to_updates(
    handler: Handler,
    engine: Engine,
    every: int,
    callback: Callable[[Engine], object],
    stage: Stage = Stage.CONTROL,
    *,
    ahead: bool = False,
) -> None:
    """Call `callback` as the iteration ends that brings `updates_of` to a multiple of `every`.

    With `ahead` it is called one update sooner, so that it can prepare for the update that is due.
    """
    waiting: list[Engine] = []

    def is_due(engine: Engine) -> bool:
        updates = current_network(engine).updates
        return (updates + ahead) % every == 0 and updates == updates_of(engine) and not waiting

    handler.listen(engine, StepEvents.UPDATE_COMPLETED, lambda e: waiting.append(e), when=is_due)
    # The last window of a stream closes only when its epoch has ended.
    ends = Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
    handler.listen(engine, ends, callback, stage, when=lambda _: waiting and waiting.pop())
    if ahead and every == 1:
        handler.listen(engine, Events.STARTED, callback, stage, when=lambda e: not updates_of(e))


def listen_to_next_update(
    handler: Handler, engine: Engine, due: Callable[[], set[str]], measure: Measure
) -> None:
    """Call `measure` at the next update of each network whose name is `due`, and strike it off."""
    listen = partial(handler.listen, engine, stage=Stage.MEASURE, optional=True)
    started: dict[str, Iterator[None]] = {}

    @wraps(measure)  # so that a function of the user's is guarded
    def start(engine: Engine) -> None:
        due().discard((step := current_step(engine)).name)
        if isinstance(rest := measure(step), Iterator) and next(rest, False) is None:
            started[step.name] = rest

    @wraps(measure)
    def finish(engine: Engine) -> None:
        next(started.pop(current_step(engine).name), None)

    listen(StepEvents.BACKWARD_COMPLETED, start, when=lambda e: current_step(e).name in due())
    if inspect.isgeneratorfunction(inspect.unwrap(measure)):
        listen(StepEvents.UPDATE_COMPLETED, finish, when=lambda e: current_step(e).name in started)
        listen(RunEvents.RETURNING, lambda _: started.clear())  # after an exception
