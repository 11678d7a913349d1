"""What every handler is built on: events, `Handler`, `Run`, and the order of handlers."""

from ignite_tb_ext.core.events import PhaseEvents, RunEvents, StepEvents
from ignite_tb_ext.core.handler import Handler, side_effect_free
from ignite_tb_ext.core.order import Stage
from ignite_tb_ext.core.run import Run

__all__ = ["Handler", "PhaseEvents", "Run", "RunEvents", "Stage", "StepEvents", "side_effect_free"]
