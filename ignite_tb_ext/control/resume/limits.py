"""What is known, before it happens, to keep a resumed run from being exact."""

from collections.abc import Iterator, Mapping
from typing import Any

from ignite.engine import Engine
from ignite.handlers.param_scheduler import BaseParamScheduler

from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.order import users_objects


def known_limits(engine: Engine, extra: Mapping[str, Any]) -> Iterator[str]:
    if getattr(engine.state.dataloader, "persistent_workers", False):
        yield "persistent workers keep random streams of their own. Turn persistent_workers off"

    given = list(extra.values())
    covered = [getattr(each, "optimizer", None) for each in given]
    optimizers = [each for network in networks(engine) for each in network.optimizers]
    # Torch's schedulers leave their mark on the optimizer, and Ignite's are handlers.
    of_torch = any("initial_lr" in o.param_groups[0] and o not in covered for o in optimizers)
    of_ignite = any(each not in given for each in users_objects(engine, BaseParamScheduler))
    if of_torch or of_ignite:
        yield "an optimizer has a scheduler that is not saved. Pass extra={'scheduler': scheduler}"
