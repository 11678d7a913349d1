"""What is learnt after a checkpoint: the next few losses, and whether the run has completed."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ignite.engine import Engine

from ignite_tb_ext._torch.devices import download
from ignite_tb_ext._torch.modules import compute_device
from ignite_tb_ext.engine.cadence import updates_of
from ignite_tb_ext.engine.loss_buffer import losses_of
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.resume.background import Background
from ignite_tb_ext.resume.store import Store

# Losses are kept for so many iterations, and then until two updates have shown their effect.
_FEWEST, _MOST = 10, 100


class Notes:
    """Rank 0's notes on one checkpoint. They are read, compared and written in the background.

    Args:
        store: Where the checkpoint is.
        background: The thread that writes it.
        engine: The trainer, at the checkpoint's iteration.
        known: The notes of an earlier start, which went on from the same checkpoint.
        report: Is told the first loss that differs from those.
    """

    def __init__(
        self,
        store: Store,
        background: Background,
        engine: Engine,
        known: Mapping[str, Any] | None = None,
        report: Callable[[str], None] | None = None,
    ) -> None:
        self._store, self._background, self._report = store, background, report
        self.iteration, self._updates = engine.state.iteration, updates_of(engine)
        self._notes: dict[str, Any] = {"losses": {}, **(known or {})}
        self._submitted = 0
        self.wants_losses = True

    def add_losses(self, engine: Engine) -> None:
        """Call it after each iteration, while it `wants_losses`."""
        iteration, losses = engine.state.iteration, {}
        with suppress(TypeError):  # the output is no loss
            losses = {name: loss for name, (loss, _) in losses_of(engine).items() if "loss" in name}
        count, has_updated = iteration - self.iteration, updates_of(engine) > self._updates + 2
        self.wants_losses = count < _FEWEST or (count < _MOST and not has_updated)
        if losses:
            # Rounding errors grow from one update to the next.
            tolerance = _rounding_of(engine) * (1 + updates_of(engine) - self._updates)
            self._submit(partial(self._compare, iteration, download(losses), tolerance))

    def add_completion(self, loggers: list[str]) -> None:
        self._submit(lambda: self._notes.update(completed=loggers))

    def _submit(self, change: Callable[[], None]) -> None:
        def job(number: int) -> None:
            change()
            if number == self._submitted:  # else a later job writes them
                with suppress(Exception):  # the next checkpoint will report a store that fails
                    self._store.write_notes(self.iteration, self._notes)

        self._submitted += 1
        self._background.submit(partial(job, self._submitted))

    def _compare(self, iteration: int, read: Callable[[], Any], tolerance: float) -> None:
        known: dict[str, dict[str, float]] = self._notes["losses"]
        now = {name: float(value) for name, value in read().items()}
        for name, before in known.get(str(iteration), {}).items():
            # A loss may pass through zero, so its other values say how large it is.
            sizes = (abs(row.get(name, 0)) for row in known.values())
            allowed = tolerance * max(filter(math.isfinite, sizes), default=0)
            if (
                name in now
                and repr(now[name]) != repr(before)
                and not abs(now[name] - before) <= allowed
            ):
                if self._report is not None:
                    self._report(
                        f"at iteration {iteration} the {name} is {now[name]:.7g}, and before the "
                        f"restart it was {before:.7g}"
                    )
                self._notes["losses"] = known = {
                    k: v for k, v in known.items() if int(k) < iteration
                }
                break
        known[str(iteration)] = now


def _rounding_of(engine: Engine) -> float:
    """The relative difference that kernels which add in another order may make to a loss."""
    found = networks(engine)
    if all(compute_device(network.model).type == "cpu" for network in found):
        return 1e-5
    is_half = any(
        getattr(network.latest_step, "autocast_dtype", None)
        or network.loss_scale
        or any(p.element_size() == 2 for p in network.model.parameters())
        for network in found
    )
    return 3e-3 if is_half else 1e-4
