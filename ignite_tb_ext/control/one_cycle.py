"""The one-cycle schedule of the learning rate and the momentum."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from torch import Tensor
from torch.optim import Optimizer, RMSprop

from ignite_tb_ext._checks import positive_int, positive_number
from ignite_tb_ext.control.support.rate_control import RateControl
from ignite_tb_ext.control.support.rates import assigned
from ignite_tb_ext.core import Run
from ignite_tb_ext.core.epochs import EpochPlan, Stretch
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.position import require_length, update_position


class OneCycle(RateControl):
    """Takes the learning rate up and then down along cosines, and the momentum the opposite way.

    The values are those of torch's `OneCycleLR`, stepped once per update. They follow from the
    engine's place in its run: a skipped update uses its step up, and there is no state to save.
    Where updates cannot be counted ahead (gradient accumulation by a function, a network that does
    not step on each iteration), an update takes the values of the iteration it happens on. With
    `MaxUpdates` the cycle has that many updates, and a skipped one does not count.

    Args:
        max_lr: The peak. A number; a list with one for each parameter group; or a range, as a tuple
            `(low, high)` or a `slice`, spread geometrically from the first group to the last.
        momentums: At the ends and at the peak: SGD's momentum, Adam's first beta. None leaves it.
        div_factor: The first rate is `max_lr / div_factor`.
        pct_start: The share of the cycle on the way up.
        final_div: The last rate is `max_lr / final_div`. By default `div_factor * 1e4`.
        total_epochs: The cycle's length, if it goes on after this run.
        start_epoch: Which of the cycle's epochs this run's first one is, counting from 1.
        only: The name of the one network to act on.

    Notes:
        - `OneCycleLR`'s `final_div_factor` is `final_div / div_factor`. Without `MaxUpdates`, data
          that has no length needs `epoch_length` or `max_iters`. A single `max_lr` is multiplied by
          each group's `lr_scale`, which timm's `layer_decay` sets. A generator with `critic_steps`,
          and an engine that accumulates by itself, get the values of the iteration on which each
          update happens.

    Examples:
        >>> OneCycle(max_lr=0.5, final_div=100).attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=3)
        >>> optimizer.param_groups[0]["lr"]
        0.005
    """

    def __init__(
        self,
        max_lr: float | Sequence[float] | slice,
        momentums: tuple[float, float] | None = (0.95, 0.85),
        div_factor: float = 25,
        pct_start: float = 0.3,
        final_div: float | None = None,
        *,
        total_epochs: int | None = None,
        start_epoch: int = 1,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        if isinstance(max_lr, slice):
            if max_lr.start is None or max_lr.stop is None:
                raise ValueError(f"max_lr={max_lr} lacks an end. Pass both: slice(1e-4, 1e-2).")
            max_lr = (max_lr.start, max_lr.stop)
        elif isinstance(max_lr, np.ndarray):
            max_lr = max_lr.tolist()
        self.max_lr: float | Sequence[float]
        if isinstance(max_lr, list | tuple):
            peaks = [positive_number("max_lr", peak, or_zero=True) for peak in max_lr]
            self.max_lr = peaks if isinstance(max_lr, list) else tuple(peaks)
        else:
            self.max_lr = positive_number("max_lr", max_lr)
        if momentums is not None and not (
            isinstance(momentums, list | tuple)
            and len(momentums) == 2
            and all(positive_number("momentums", value, or_zero=True) < 1 for value in momentums)
        ):
            raise ValueError(
                f"momentums must be two numbers below 1, got {momentums!r}. Pass a pair such as "
                "(0.95, 0.85), or None to leave the momentum alone."
            )
        self.momentums = momentums
        self.div_factor = positive_number("div_factor", div_factor)
        self.pct_start = positive_number("pct_start", pct_start, or_zero=True)
        if self.pct_start >= 1:
            raise ValueError(f"pct_start must be a share below 1, such as 0.3, got {pct_start}.")
        final_div = self.div_factor * 1e4 if final_div is None else final_div
        self.final_div = positive_number("final_div", final_div)
        if total_epochs is not None:
            positive_int("total_epochs", total_epochs)
        self.total_epochs = total_epochs
        self.start_epoch = positive_int("start_epoch", start_epoch)
        self._cycle = EpochPlan()
        self._run_length: tuple[int | None, ...] = ()  # that the cycles were laid out for
        self._is_starting = False

    @property
    def overwrites(self) -> set[str]:
        return {"lr"} if self.momentums is None else {"lr", "momentum", "betas"}

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._is_starting = True
        if Run(engine).plan.max_updates is None:
            self._lay_out(engine)
        elif self.total_epochs or self.start_epoch > 1:
            raise ValueError(
                "MaxUpdates gives OneCycle its length. Leave total_epochs and start_epoch out."
            )
        for network in self.networks(engine):
            self._peaks(network)

    def _lay_out(self, engine: Engine) -> None:
        state, plan = engine.state, Run(engine).plan.epochs
        require_length(engine, self)
        self._run_length = Run(engine).plan.limit, state.epoch_length
        if state.epoch_length is None and (self.total_epochs or self.start_epoch > 1):
            raise ValueError(
                "total_epochs and start_epoch need an epoch's length, and the data has none. "
                "Pass epoch_length= to run()."
            )
        plan = EpochPlan([Stretch(self.start_epoch - 1, plan[0].length), *plan])
        if self.total_epochs is not None:
            if plan.epochs > self.total_epochs:
                raise ValueError(
                    f"This run would end at epoch {plan.epochs} of a cycle of "
                    f"{self.total_epochs}. Shorten the run, or raise total_epochs. start_epoch "
                    "counts from 1."
                )
            if state.max_iters is not None and state.epoch_length is not None:
                plan = EpochPlan([Stretch(plan.epochs, state.epoch_length)])  # none of them is cut
            plan.append(Stretch(self.total_epochs - plan.epochs, plan[-1].length))
        self._cycle = plan

    def _warn_of_jump(self, before: float, rate: float, peak: float) -> None:
        if math.isclose(before, peak / self.final_div, rel_tol=1e-4) and rate > 1.01 * before:
            self.warn_once(
                "jump",
                "OneCycle had finished, and the run has been prolonged, so the rate will jump "
                f"from {before:.3g} to {rate:.3g}. Pass total_epochs= from the start, or begin a "
                "new run.",
            )

    def set_rates(self, engine: Engine) -> None:
        is_first, self._is_starting = self._is_starting, False
        plan = Run(engine).plan
        if is_first and self.total_epochs is None:
            self.warn_of_loop(engine)
        # The run may be prolonged, and a stream's length shows only at its end.
        if plan.max_updates is None and self._run_length != (plan.limit, engine.state.epoch_length):
            self._lay_out(engine)
        for network in self.networks(engine):
            position, total = update_position(engine, network, self._cycle, self.start_epoch - 1)
            top, last = self.pct_start * total - 1, total - 1
            # 0 at the peak, and 1 at either end.
            if position <= top:
                away, divisor = 1 - position / top if top else 1.0, self.div_factor
            else:
                away, divisor = (position - top) / (last - top) if last > top else 1, self.final_div
            for optimizer in network.optimizers if self.momentums is not None else ():
                _add_momentum_buffers(optimizer)
            height = (1 + math.cos(math.pi * away)) / 2
            peaks = self._peaks(network)
            rates = [peak / divisor + (peak - peak / divisor) * height for peak in peaks]
            for group, rate, peak in zip(network.groups, rates, peaks, strict=True):
                if is_first and engine.state.iteration > 1:
                    self._warn_of_jump(float(group["lr"]), rate, peak)
                if self.momentums is not None:
                    at_ends, at_peak = self.momentums
                    _set_momentum(group, at_ends + (at_peak - at_ends) * height)
            self.rates_of(network).give(rates)

    def _peaks(self, network: Network) -> Sequence[float]:
        count, peaks = len(network.groups), self.max_lr
        if not isinstance(peaks, Sequence):
            return [peaks * group.get("lr_scale", 1) for group in network.groups]  # timm's
        if len(peaks) == count:
            return peaks
        if isinstance(peaks, tuple) and len(peaks) == 2 and min(peaks) > 0:
            low, high = peaks
            return [high * (low / high) ** (i / max(count - 1, 1)) for i in reversed(range(count))]
        raise ValueError(
            f"OneCycle has {len(peaks)} rates, but {network.name!r} has {count} parameter groups. "
            "Pass one rate, a list with one for each group, or a tuple (low, high) above zero."
        )


def _add_momentum_buffers(optimizer: Optimizer) -> None:
    """RMSprop makes them at its first step only, and fails if it is given a momentum later."""
    for group in optimizer.param_groups if isinstance(optimizer, RMSprop) else ():
        if not isinstance(group["momentum"], Tensor) and not group["momentum"]:
            for state in filter(None, map(optimizer.state.get, group["params"])):
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(state["square_avg"])


def _set_momentum(group: dict[str, Any], value: float) -> None:
    if "betas" in group:
        group["betas"] = (assigned(group["betas"][0], value), *group["betas"][1:])
    elif "momentum" in group:
        group["momentum"] = assigned(group["momentum"], value)
