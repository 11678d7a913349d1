"""How fast training goes, and whether it waits for data."""

from time import perf_counter

import torch
from ignite.engine import Engine, Events

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext._torch.batches import batch_size
from ignite_tb_ext._torch.distributed import sum_over_ranks, world_size
from ignite_tb_ext.core import Stage, side_effect_free
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks


class Throughput(Observer):
    """Logs `throughput/samples_per_second` and `throughput/data_wait_share`, since the last point.

    A batch's samples are the length of its first tensor; a batch without one counts as one. Time
    between epochs, where validation and checkpoints run, is left out; in the middle of an epoch
    they count. The device is never waited for, so on a GPU one point may be off by the work that is
    still queued.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between points.

    Examples:
        >>> Throughput(sink, every=4).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(sink.scalars)
        ['throughput/data_wait_share', 'throughput/samples_per_second']
    """

    def __init__(self, sink: Sinks, *, every: int = 25) -> None:
        super().__init__(sink, every=positive_int("every", every))
        self._samples = 0
        self._seconds = self._waiting = 0.0
        self._mark: float | None = None  # up to when time has been counted; None between epochs

    def register(self, engine: Engine) -> None:
        self.listen(engine, Events.GET_BATCH_STARTED, self._advance, Stage.FLUSH)
        self.listen(engine, Events.GET_BATCH_COMPLETED, self._fetch_ends, Stage.PREPARE)
        self.listen(engine, Events.EPOCH_COMPLETED | Events.INTERRUPT, self._pause, Stage.PREPARE)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._mark = None

    def reset(self, engine: Engine) -> None:
        self._samples, self._seconds, self._waiting = 0, 0.0, 0.0

    @side_effect_free
    def observe(self, engine: Engine) -> None:
        if self._mark is not None:
            self._advance(engine)
        if not self._samples:
            if engine.state.dataloader is None:
                self.warn_once("data", "Throughput has nothing to count: run() got no data.")
            return
        rate, share = self._samples / self._seconds, self._waiting / self._seconds
        self.reset(engine)
        values: dict[str, float | torch.Tensor]
        values = {"throughput/samples_per_second": rate, "throughput/data_wait_share": share}
        if world_size() > 1:
            total = sum_over_ranks(torch.tensor([rate, share / world_size()]))
            values = dict(zip(values, total, strict=True))
        self.sink.scalars(values, self.iteration(engine))

    @side_effect_free
    def _advance(self, engine: Engine) -> float:
        now = perf_counter()
        passed = 0.0 if self._mark is None else now - self._mark
        self._mark = now
        self._seconds += passed
        return passed

    @side_effect_free
    def _fetch_ends(self, engine: Engine) -> None:
        self._waiting += self._advance(engine)
        self._samples += batch_size(engine.state.batch) or 1

    @side_effect_free
    def _pause(self, engine: Engine) -> None:
        self._advance(engine)
        self._mark = None
