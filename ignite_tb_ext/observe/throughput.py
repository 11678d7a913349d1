"""How fast training goes, and whether it waits for data."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events

from ignite_tb_ext._checks import positive_number
from ignite_tb_ext._torch.devices import download, peak_memory
from ignite_tb_ext._torch.samples import samples_seen
from ignite_tb_ext.core import RunEvents, Stage
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.ranks import data_ranks, model_ranks
from ignite_tb_ext.observe.support.flops import FlopProbe
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.observe.support.step_clock import Interval, StepClock
from ignite_tb_ext.observe.support.tokens import TokenCounter
from ignite_tb_ext.sinks.records import Record, ScalarRecord
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.state.fields import unsaved


class Throughput(Observer):
    """Logs `throughput/samples_per_second` and `throughput/data_wait_share`, since the last point.

    A batch's samples are the length of its first tensor; a batch without one counts as one. Time
    between epochs, where validation and checkpoints run, is left out; in the middle of an epoch
    they count.

    Where the loss counts tokens, it logs `throughput/tokens_per_second` and `/tokens_seen`, without
    padding. For `throughput/flops_per_second`, it repeats one step's calls of the models under
    torch's `FlopCounterMode`, without side effects, and takes every sample to cost as those did.

    On a GPU these go by its own clock, so waiting for data counts only while it has nothing to do.
    It is never waited for: a point covers the iterations that it has finished. There
    `throughput/peak_memory_gib` is logged too, which is torch's `max_memory_allocated`.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between points.
        every_updates: Updates in place of iterations.
        flops: Whether to count floating-point operations.
        peak_flops: One device's FLOP/s, such as `989e12`. With it, `throughput/mfu` is the share of
            that which the models use.

    Notes:
        - On MPS it has only the host's clock. The peak memory is never reset, and with several
          ranks is the largest.

    Examples:
        >>> Throughput(sink, every=4).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [tag.removeprefix("throughput/") for tag in sorted(sink.scalars)]
        ['data_wait_share', 'flops_per_second', 'samples_per_second']
    """

    needs_networks = spans_runs = True

    _intervals: list[Interval] = unsaved([])  # since the last point
    _flops_per_sample: float | None = unsaved(None)  # NaN if they cannot be counted
    _wants_flops: bool = unsaved(False)
    _trained: list[bool] = unsaved([])  # of each parameter, when they were counted

    def __init__(
        self,
        sink: Sinks,
        *,
        every: int = 25,
        every_updates: int | None = None,
        flops: bool = True,
        peak_flops: float | None = None,
    ) -> None:
        super().__init__(sink, every=every, every_updates=every_updates)
        self.flops = flops or peak_flops is not None
        self.peak_flops = peak_flops and positive_number("peak_flops", peak_flops)
        self._clock, self._tokens = StepClock(), TokenCounter()
        self._probe: FlopProbe | None = None
        self._earlier: tuple[Any, int] = 0, 0  # the tokens and the iteration of the last point

    def register(self, engine: Engine) -> None:
        self._clock.register(self, engine)
        self._tokens.register(self, engine)
        self.listen(engine, Events.STARTED, self._note_start, Stage.REPORT)
        if self.flops:
            starts, ends = Events.ITERATION_STARTED, Events.ITERATION_COMPLETED
            self.listen(engine, starts, self._start_probe, Stage.FLUSH, when=self._is_probe_due)
            self.listen(engine, ends, self._count_flops, Stage.MEASURE, when=lambda _: self._probe)
            self.listen(engine, RunEvents.RETURNING, self.unregister, Stage.PREPARE)

    def unregister(self, engine: Engine) -> None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.remove()

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._clock.start(engine)

    def reset(self, engine: Engine) -> None:
        super().reset(engine)
        self.load_state_dict({})
        self._note_start(engine)

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": int(self._tokens.total())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._tokens.restart(state.get("tokens", 0))

    def observe(self, engine: Engine) -> None:
        if engine.state.dataloader is None:
            self.warn_once("data", "Throughput has nothing to count: run() got no data.")
            return
        self._wants_flops = True
        step, ranks = self.iteration(engine), data_ranks(engine).present()
        rate, waits, batches = self._measure()
        flops = rate * (self._flops_per_sample or math.nan)
        sums = {"samples_per_second": rate, "data_wait_share": waits / ranks.size}
        if self.flops:
            sums["flops_per_second"] = flops
        if self.peak_flops:  # under tensor parallelism, several devices share a batch
            sums["mfu"] = flops / self.peak_flops / max(model_ranks(engine).size, ranks.size)
        values: dict[str, Any] = sums | self._token_values(engine, batches)
        peak = None if self._clock.device is None else peak_memory(self._clock.device)
        if ranks.size > 1:
            values = {tag: ranks.sum(_widened(value)) for tag, value in values.items()}
            peak = None if peak is None else ranks.maximum(torch.tensor(float(peak)))  # type: ignore[assignment]
        read = download(values if peak is None else values | {"peak_memory_gib": peak / 2**30})

        def make() -> Iterator[Record]:
            for tag, value in read().items():
                if not math.isnan(value):
                    yield ScalarRecord(f"throughput/{tag}", step, float(value))

        self.sink.submit("throughput", make)

    def _note_start(self, engine: Engine) -> None:
        self._earlier = self._tokens.total(), engine.state.iteration

    def _measure(self) -> tuple[float, float, float]:
        """Samples per second, the share of waiting, and batches per second.

        They are NaN if no batch has been finished since the last point.
        """
        self._clock.mark(self._clock.activity)
        self._intervals += self._clock.take()
        samples = [count for _, count, _, _ in self._intervals if count]
        seconds = sum(row[2] for row in self._intervals)
        if not samples or not seconds:
            return math.nan, math.nan, math.nan
        waits = [wait for activity, _, wait, _ in self._intervals if activity == "fetch"]
        self._intervals = []
        return sum(samples) / seconds, sum(waits) / seconds, len(samples) / seconds

    def _token_values(self, engine: Engine, batches_per_second: float) -> dict[str, Any]:
        if not self._tokens.has_tokens:
            return {}
        total, batches = self._tokens.total(), engine.state.iteration
        (before, earlier), self._earlier = self._earlier, (total, batches)
        per_batch = (total - before) / max(batches - earlier, 1)
        return {"tokens_per_second": per_batch * batches_per_second, "tokens_seen": total}

    def _is_probe_due(self, engine: Engine) -> bool:
        is_next = self.every_updates is not None or self.iteration(engine) % (self.every or 1) == 0
        if self._flops_per_sample is None:
            return is_next or self._wants_flops
        if not (is_next and self._wants_flops):
            return False
        self._wants_flops = False  # until the next point
        return self._trained != _trained(engine)

    def _start_probe(self, engine: Engine) -> None:
        self._flops_per_sample, self._trained = math.nan, _trained(engine)
        self._probe = FlopProbe(engine)

    def _count_flops(self, engine: Engine) -> None:
        probe, self._probe = self._probe, None
        assert probe is not None
        self._clock.mark("pause")
        if flops := probe.count():
            self._flops_per_sample = flops / samples_seen(engine.state.batch)
        elif self.peak_flops:
            self.warn_once(
                "flops",
                "Throughput has no FLOP/s and no MFU, since it has not seen the step call a model. "
                "Call it as a whole, as model(x), and compile it as model = torch.compile(model).",
            )


def _trained(engine: Engine) -> list[bool]:
    return [p.requires_grad for network in networks(engine) for p in network.model.parameters()]


def _widened(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
