"""Warm-up, a constant stretch and a decay of the learning rate."""

import math
from typing import Literal

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import positive_number
from ignite_tb_ext.control.support.rates import RATE, assigned, refuse_schedulers, unshare_rates
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.position import require_length, update_position


class WarmupDecay(Control):
    """Raises the learning rate from zero, holds it at the optimizer's own, and then lowers it.

    Each parameter group keeps its ratio to the others. The length is the run's, counted in
    updates as for `OneCycle`. The rates are those of transformers' `get_wsd_schedule`, and with
    `decay=1` those of its `get_cosine_schedule_with_warmup`.

    Args:
        warmup: A share of the run, or above 1 a number of updates.
        decay: The same, at the run's end. 1 is all that follows the warm-up, and 0 is no decay.
        shape: Of the decay: `"cosine"` or `"linear"`.
        final: The share of its rate that the decay takes each group down to.
        only: The name of the one network to act on.

    Examples:
        >>> WarmupDecay(warmup=0.25, decay=0.5, shape="linear").attach(trainer)
        >>> HyperparameterLogger(sink, every=1).attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> [round(rate, 3) for _, rate in sink.scalars["model/hyperparameters/lr"]]
        [0.0, 0.05, 0.1, 0.1, 0.1, 0.075, 0.05, 0.025]
    """

    decides = RATE
    shapes_step = False

    def __init__(
        self,
        warmup: float = 0.05,
        decay: float = 0.2,
        *,
        shape: Literal["cosine", "linear"] = "cosine",
        final: float = 0.0,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        self.warmup, self.decay = _checked_length("warmup", warmup), _checked_length("decay", decay)
        if shape not in ("cosine", "linear"):
            raise ValueError(f"shape must be 'cosine' or 'linear', got {shape!r}.")
        if positive_number("final", final, or_zero=True) > 1:
            raise ValueError(f"final is a share of the rate, got {final}. Pass one such as 0.1.")
        if max(warmup, decay) < 1 < warmup + decay - 1e-9:
            raise ValueError(
                f"warmup={warmup} and decay={decay} are more than the whole run. Lower one; for a "
                "decay over all that follows the warm-up, pass decay=1."
            )
        self.shape, self.final = shape, final
        self._latest: dict[tuple[str, int], float] = {}  # the rate that each group was last given

    def register(self, engine: Engine) -> None:
        self.listen(engine, Events.ITERATION_STARTED, self._set_rates)

    def prepare_run(self, engine: Engine) -> None:
        """Note the peaks before a checkpoint is loaded, so that an edited rate wins."""
        for network in self.networks(engine):
            unshare_rates(network.groups)
            for at, group in enumerate(network.groups):
                rate = float(group["lr"])
                if "initial_lr" not in group or self._latest.get((network.name, at), rate) != rate:
                    group["initial_lr"] = rate

    def check(self, engine: Engine) -> None:
        super().check(engine)
        require_length(engine, self)
        refuse_schedulers(self, engine)

    def _set_rates(self, engine: Engine) -> None:
        for network in self.networks(engine):
            factor = self._factor(*update_position(engine, network))
            for group in network.groups:
                if "initial_lr" not in group:  # a new group, or a new optimizer
                    group["initial_lr"] = float(group["lr"])
                rate = factor * float(group["initial_lr"]) * group.get("lr_scale", 1)  # timm's
                group["lr"] = assigned(group["lr"], rate)
            self._latest |= {(network.name, at): g["lr"] for at, g in enumerate(network.groups)}

    def _factor(self, position: int, total: int) -> float:
        warmup = _in_updates(self.warmup, total)
        if position < warmup:
            return position / warmup
        decay = min(_in_updates(self.decay, total), total - warmup)
        if position < total - decay or decay <= 0:
            return 1.0
        done = min((position - (total - decay)) / decay, 1)
        left = (1 + math.cos(math.pi * done)) / 2 if self.shape == "cosine" else 1 - done
        return self.final + (1 - self.final) * left


def _checked_length(name: str, length: float) -> float:
    if positive_number(name, length, or_zero=True) > 1 and length % 1:
        raise ValueError(
            f"{name} must be a share of the run, such as 0.1, or a whole number of updates, got "
            f"{length}."
        )
    return length


def _in_updates(length: float, total: int) -> int:
    return int(length) if length > 1 else math.ceil(round(length * total, 6))
