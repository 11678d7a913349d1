"""How fast training goes, and whether it waits for data."""

import math
from collections.abc import Iterator

import torch
from ignite.engine import Engine, Events

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext._torch.devices import download, peak_memory
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.core import Stage, side_effect_free
from ignite_tb_ext.engine.ranks import data_ranks
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.observe.support.step_clock import StepClock
from ignite_tb_ext.sinks.records import Record, ScalarRecord
from ignite_tb_ext.sinks.sink import Sinks

_TAGS = ("samples_per_second", "data_wait_share", "peak_memory_gib")


class Throughput(Observer):
    """Logs `throughput/samples_per_second` and `throughput/data_wait_share`, since the last point.

    A batch's samples are the length of its first tensor; a batch without one counts as one. Time
    between epochs, where validation and checkpoints run, is left out; in the middle of an epoch
    they count.

    On a GPU these go by its own clock, so waiting for data counts only while it has nothing to do.
    It is never waited for: a point covers the iterations that it has finished. There
    `throughput/peak_memory_gib` is logged too, which is torch's `max_memory_allocated`.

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
        self._clock = StepClock()
        self._samples, self._seconds, self._waiting = 0, 0.0, 0.0

    def register(self, engine: Engine) -> None:
        self.listen(engine, Events.GET_BATCH_STARTED, self._fetch_starts, Stage.FLUSH)
        self.listen(engine, Events.GET_BATCH_COMPLETED, self._fetch_ends, Stage.PREPARE)
        self.listen(engine, Events.EPOCH_COMPLETED | Events.INTERRUPT, self._pause, Stage.PREPARE)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._clock.start(engine)

    def reset(self, engine: Engine) -> None:
        self._clock.take()
        self._samples, self._seconds, self._waiting = 0, 0.0, 0.0

    @side_effect_free
    def observe(self, engine: Engine) -> None:
        if engine.state.dataloader is None:
            self.warn_once("data", "Throughput has nothing to count: run() got no data.")
            return
        values, step, ranks = self._measure(), self.iteration(engine), data_ranks(engine).present()
        if self._clock.device is not None and (peak := peak_memory(self._clock.device)) is not None:
            values.append(peak / 2**30)
        parts = None
        if ranks.size > 1:
            own = torch.tensor([values[0], values[1] / ranks.size, *values[2:]])
            parts = download(
                [ranks.sum(own[:2]), ranks.maximum(own[2:]) if values[2:] else own[2:]]
            )

        def make() -> Iterator[Record]:
            totals = values if parts is None else torch.cat(parts()).tolist()
            for tag, value in zip(_TAGS, totals, strict=False):
                if not math.isnan(value):
                    yield ScalarRecord(f"throughput/{tag}", step, value)

        self.sink.submit("throughput", make)

    def _measure(self) -> list[float]:
        """The rate and the share; NaN if no batch has been finished since the last point."""
        self._clock.mark(self._clock.activity)
        for activity, samples, seconds, _ in self._clock.take():
            self._samples += samples
            self._seconds += seconds
            self._waiting += seconds if activity == "fetch" else 0
        if not self._samples or not self._seconds:
            return [math.nan, math.nan]
        values = [self._samples / self._seconds, self._waiting / self._seconds]
        self._samples, self._seconds, self._waiting = 0, 0.0, 0.0
        return values

    @side_effect_free
    def _fetch_starts(self, engine: Engine) -> None:
        self._clock.mark("fetch")

    @side_effect_free
    def _fetch_ends(self, engine: Engine) -> None:
        self._clock.mark("work", batch_size(engine.state.batch) or 1)

    @side_effect_free
    def _pause(self, engine: Engine) -> None:
        self._clock.mark("pause")
