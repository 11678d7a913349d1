"""Warm-up, a constant stretch and a decay of the learning rate."""

import math
from typing import Literal

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import positive_number
from ignite_tb_ext.control.support.rate_control import RateControl
from ignite_tb_ext.engine.position import require_length, update_position


class WarmupDecay(RateControl):
    """Raises the learning rate from zero, holds it at the optimizer's own, and then lowers it.

    Each parameter group keeps its ratio to the others. The length is that of the call of `run`, or
    of `MaxUpdates`, counted in updates as for `OneCycle`. With `final=0`, the rates are those of
    transformers' `get_wsd_schedule`, and with `decay=1` of its `get_cosine_schedule_with_warmup`.

    Args:
        warmup: A share of the run, or above 1 a number of updates.
        decay: The same, at the run's end. 1 is all that follows the warm-up, and 0 is no decay.
            Where updates cannot be counted ahead, a number is one of iterations.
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
        self._unseen: dict[str, int] = {}  # by network, the updates that it has not counted
        self._left: dict[str, tuple[int, float]] = {}  # the latest position, and its decay's share
        self._counted: int | None = None  # the iterations whose updates are known, at the start

    def register(self, engine: Engine) -> None:
        super().register(engine)
        self.listen(engine, Events.STARTED, self._note_start)

    def prepare_run(self, engine: Engine) -> None:
        """Note the peaks before a checkpoint is loaded, so that an edited rate wins."""
        super().prepare_run(engine)
        self._unseen, self._counted = {}, None if engine.state.iteration else 0
        for network in self.networks(engine):
            for group, peak in zip(network.groups, self.rates_of(network).own, strict=True):
                if peak is not None:
                    group["initial_lr"] = peak
            if not engine.state.iteration:
                self.rates_of(network).rewind()

    def check(self, engine: Engine) -> None:
        super().check(engine)
        require_length(engine, self)

    def set_rates(self, engine: Engine) -> None:
        for network in self.networks(engine):
            position, total = update_position(engine, network)
            if engine.state.iteration == 1:
                self.warn_of_loop(engine)
                self.rates_of(network).take_changes()
                if None in self.rates_of(network).own:
                    raise ValueError(
                        "The optimizer has been loaded with the initial_lr of an earlier schedule, "
                        "and another lr. Set both to the rate that WarmupDecay is to reach."
                    )
            is_counted = network.attempted_updates or self._counted == engine.state.iteration - 1
            unseen = self._unseen.setdefault(network.name, 0 if is_counted else position)
            # Where updates cannot be counted ahead, the position is that of the iteration.
            made = network.attempted_updates + unseen
            warmup = _in_updates(self.warmup, total)
            risen = (min(position, made) if self.warmup > 1 else position) / warmup if warmup else 1
            factor = min(risen, decayed := self._decayed(position, total, warmup))
            earlier, left = self._left.get(network.name, (0, 1))
            if position > earlier and decayed > left:
                self.warn_once(
                    "prolonged",
                    "The run has been prolonged during or after WarmupDecay's decay, so the rate "
                    "goes up again. Give run() the whole max_epochs from the start.",
                )
            self._left[network.name] = position, decayed
            # A new group, or a new optimizer's, has no peak yet. The scale is timm's.
            peaks = (
                float(group.setdefault("initial_lr", float(group["lr"]))) * group.get("lr_scale", 1)
                for group in network.groups
            )
            self.rates_of(network).give([factor * peak for peak in peaks])

    def _note_start(self, engine: Engine) -> None:
        """`AutoResume` has restored the count of updates by now. Ignite's `Checkpoint` does not."""
        self._counted = None if self._counted is None else engine.state.iteration

    def _decayed(self, position: int, total: int, warmup: int) -> float:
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
