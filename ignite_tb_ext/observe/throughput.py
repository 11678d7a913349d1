"""How fast training goes, and whether it waits for data."""

import math
from collections.abc import Iterator

import torch
from ignite.engine import Engine

from ignite_tb_ext._torch.devices import download, peak_memory
from ignite_tb_ext.engine.ranks import data_ranks
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.observe.support.step_clock import Interval, StepClock
from ignite_tb_ext.sinks.records import Record, ScalarRecord
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.state.fields import unsaved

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
        every_updates: Updates in place of iterations.

    Examples:
        >>> Throughput(sink, every=4).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(sink.scalars)
        ['throughput/data_wait_share', 'throughput/samples_per_second']
    """

    _intervals: list[Interval] = unsaved([])  # since the last point

    def __init__(self, sink: Sinks, *, every: int = 25, every_updates: int | None = None) -> None:
        super().__init__(sink, every=every, every_updates=every_updates)
        self._clock = StepClock()

    def register(self, engine: Engine) -> None:
        self._clock.register(self, engine)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._clock.start(engine)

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
        self._intervals += self._clock.take()
        samples = sum(interval.samples for interval in self._intervals)
        seconds = sum(interval.seconds for interval in self._intervals)
        if not samples or not seconds:
            return [math.nan, math.nan]
        waits = [interval.seconds for interval in self._intervals if interval.activity == "fetch"]
        self._intervals = []
        return [samples / seconds, sum(waits) / seconds]
