"""Putting a journal's remedies into effect, update by update."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from ignite.engine import Engine
from torch.optim import Optimizer

from ignite_tb_ext.control.support.rates import assigned
from ignite_tb_ext.control.support.skipping import SkippingControl
from ignite_tb_ext.core import RunEvents, Stage, StepEvents
from ignite_tb_ext.doctor.recovery.remedies import Journal, Remedy
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.state.fields import saved


class RemedyControl(SkippingControl):
    """Drops the updates and lowers the rates that its `journal` says."""

    _skipped_at: int = saved(0)

    def __init__(self) -> None:
        super().__init__()
        self.journal = Journal()
        self._rates: dict[Optimizer, list[float]] = {}  # to give back after the update
        self._hooks = ExitStack()

    def register(self, engine: Engine) -> None:
        def may_skip(engine: Engine) -> bool:
            return self._may_be_dropped()

        def is_slowed(engine: Engine) -> bool:
            return self.journal.rate_at(engine.state.iteration) != 1

        self.on_step(engine, StepEvents.STEP_STARTED, self._prepare_to_skip, when=may_skip)
        self.on_step(engine, StepEvents.UPDATE_SKIPPED, self._skipped, when=may_skip)
        self.on_step(engine, StepEvents.UPDATE_STARTED, self._lower_rates, when=is_slowed)
        self.on_step(
            engine,
            StepEvents.UPDATE_COMPLETED,
            self._restore_rates,
            stage=Stage.PREPARE,
            when=is_slowed,
        )
        self.listen(engine, RunEvents.RETURNING, self._unhook)

    def _pass_over(self) -> None:
        """The step function's updates cannot be dropped."""
        raise NotImplementedError

    def _is_skipping(self) -> bool:
        return self._skipped_at == self.require_engine().state.iteration

    def _may_be_dropped(self) -> bool:
        """Also true for a batch whose window is still open."""
        return bool(self._skipping(self.require_engine().state.iteration))

    @property
    def _window(self) -> int:
        return max(network.window.size for network in self.networks(self.require_engine()))

    def _skipping(self, iteration: int) -> list[Remedy]:
        """The remedies that may drop this update. Three in a row that pass end a stretch."""
        remedies = [remedy for remedy in self.journal if remedy.may_cover(iteration)]
        goes_on = bool(remedies) and iteration - self._skipped_at <= 3 * self._window
        return [remedy for remedy in remedies if goes_on or remedy.covers(iteration)]

    def _prepare_to_skip(self, step: Step) -> None:
        remedies = self._skipping(step.iteration)
        step.judges = (*step.judges, *(partial(r.skips, step.iteration) for r in remedies))
        step.on_refusal = self._pass_over
        step.check_finite = True
        self._back_up(step)

    def _skipped(self, step: Step) -> None:
        if step.name in self._before:  # else the window was open before the stretch began
            self._restore(step)
        self._skipped_at = step.iteration

    def _lower_rates(self, step: Step) -> None:
        """Only for the update itself, so that a scheduler goes on as it would have."""
        factor = self.journal.rate_at(step.iteration)
        self._rates = {o: [float(group["lr"]) for group in o.param_groups] for o in step.optimizers}
        self._hooks.close()
        for optimizer, rates in self._rates.items():
            _set_rates(optimizer, [rate * factor for rate in rates])
            if len(self._rates) > 1:  # its scheduler may step before the next optimizer does
                self._hooks.enter_context(optimizer.register_step_post_hook(self._restore_own))

    def _restore_own(self, optimizer: Optimizer, *_: Any) -> None:
        _set_rates(optimizer, self._rates.pop(optimizer, []))

    def _restore_rates(self, step: Step) -> None:
        for optimizer in step.optimizers:
            self._restore_own(optimizer)

    def _unhook(self, engine: Engine) -> None:
        self._hooks.close()


def _set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        group["lr"] = assigned(group["lr"], rate)
