"""Where a run is, counted in updates."""

from typing import Any

from ignite.engine import Engine

from ignite_tb_ext.core import Run
from ignite_tb_ext.core.epochs import EpochPlan
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.window import ACCUMULATION


def batches_per_update(engine: Engine, network: Network) -> tuple[int, bool]:
    """The batches of one update, if known ahead, and whether an epoch's short window is dropped."""
    controls: tuple[Any, ...] = Run(engine).handlers(Control)
    for control in controls:
        is_ours = control.decides == ACCUMULATION and control.acts_on(network.name)
        if is_ours and isinstance(getattr(control, "batches", None), int):
            return control.batches, control.drop_last
    return 1, False


def require_length(engine: Engine, needed_by: object) -> None:
    plan = Run(engine).plan
    if plan.max_updates is None and not plan.epochs:
        raise ValueError(
            f"{type(needed_by).__name__} needs the length of the run, and the data has none. Pass "
            "epoch_length= or max_iters= to run(), or attach MaxUpdates."
        )


def update_position(
    engine: Engine, network: Network, epochs: EpochPlan | None = None, first_epoch: int = 0
) -> tuple[int, int]:
    """The number, from 0, of the update that this iteration belongs to, and how many there are.

    Args:
        engine: A trainer, during an iteration.
        network: One of its networks.
        epochs: Those of a schedule that is longer than the run.
        first_epoch: Which of them, from 0, the run's first one is.
    """
    state, plan = engine.state, Run(engine).plan
    if plan.max_updates is not None:
        return plan.updates_done(), plan.max_updates
    if state.max_iters is None:
        epoch, batch = state.epoch - 1, Run(engine).batches_into_epoch - 1
    else:
        epoch, batch = divmod(state.iteration - 1, plan.epochs[0].length)
    batches, drop_last = batches_per_update(engine, network)
    updates = (plan.epochs if epochs is None else epochs).in_updates(batches, drop_last)
    return updates.index_of(epoch + first_epoch, batch // batches), updates.total
