"""Deciding the learning rate, which one handler or one scheduler may do."""

from abc import ABC

from ignite.engine import Engine, Events
from ignite.handlers import ParamScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ignite_tb_ext.control.support.rates import Rates
from ignite_tb_ext.core import Run, RunEvents
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.evaluators import NOT_ENTERED, script_of
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.state.walk import find

RATE = "the learning rate"  # what a `Control` that sets it decides


class TimmScheduler(ABC):  # noqa: B024
    """A scheduler of timm's. It is told the epoch and the update, so its state is its settings."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "step_update")


class RateControl(Control):
    """The base of controls that set the learning rate before each iteration."""

    is_base = True
    decides = RATE
    shapes_step = False

    _rates: dict[Network, Rates]

    def register(self, engine: Engine) -> None:
        self._rates = {}
        self.listen(engine, Events.ITERATION_STARTED, self.set_rates)
        self.listen(engine, RunEvents.RETURNING, self._leave)

    def prepare_run(self, engine: Engine) -> None:
        self._rates = {network: Rates(self, network) for network in self.networks(engine)}

    def check(self, engine: Engine) -> None:
        super().check(engine)
        _refuse_schedulers(self, engine)

    def rates_of(self, network: Network) -> Rates:
        return self._rates.get(network) or self._rates.setdefault(network, Rates(self, network))

    def set_rates(self, engine: Engine) -> None:
        raise NotImplementedError

    def warn_of_loop(self, engine: Engine) -> None:
        """Warn if the schedule is about to be gone through in one epoch, as it has just been."""
        state, earlier, run = engine.state, attachments(engine).earlier, Run(engine)
        is_one_epoch = state.max_epochs == 1 and not (state.max_iters or run.plan.max_updates)
        if is_one_epoch and state.iteration == 1 and 0 < earlier.epochs < run.count:
            self.warn_once(
                "loop",
                f"{type(self).__name__} goes through its whole schedule in each call of run(), "
                "which here is one epoch. Call run() once, with max_epochs=, and move the rest of "
                "the loop into a handler of EPOCH_COMPLETED.",
            )

    def _leave(self, engine: Engine) -> None:
        for rates in self._rates.values():
            rates.leave()


def _refuse_schedulers(control: Control, engine: Engine) -> None:
    """Raise if the script has a scheduler for a rate that this handler sets. One would be lost."""
    kinds, opaque = (LRScheduler, ParamScheduler, TimmScheduler), (Optimizer, nn.Module)
    for scheduler in find(*script_of(engine), kind=kinds, opaque=(*NOT_ENTERED, *opaque)):
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        is_shared = any(
            o.param_groups is groups for n in control.networks(engine) for o in n.optimizers
        )
        if is_shared and getattr(scheduler, "param_name", "lr") == "lr":
            raise ValueError(
                f"{type(control).__name__} decides the learning rate, and so would the script's "
                f"{type(scheduler).__name__}. Leave one of them out."
            )
