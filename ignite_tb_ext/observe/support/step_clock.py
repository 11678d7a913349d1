"""Where the time of a run goes, by the clock of the device that computes."""

from collections import deque
from functools import partial
from time import perf_counter, thread_time
from typing import Any, Literal

import torch
from ignite.engine import Engine, Events

from ignite_tb_ext._torch.devices import has_events, record_event
from ignite_tb_ext._torch.modules import compute_device
from ignite_tb_ext._torch.samples import samples_seen
from ignite_tb_ext.core.handler import Handler
from ignite_tb_ext.core.order import Stage
from ignite_tb_ext.engine.network import models_of

Activity = Literal["fetch", "work", "pause"]

# From one mark to the next: what was done, to how many samples, in how many seconds, and for how
# many of those the CPU or the device ran.
Interval = tuple[Activity, int, float, float]

_MOST_MARKS = 1024


class StepClock:
    """Times what an engine does.

    On an accelerator the host runs ahead, so its clock says nothing of when the device idles.

    There each mark is an event in the device's queue. A fetch then takes only as long as the
    device had nothing to do. No event is waited for.
    """

    def __init__(self, *, with_cpu_time: bool = False) -> None:
        self.device: torch.device | None = None
        self._with_cpu_time = with_cpu_time  # which costs a system call
        self._timed: torch.device | None = None  # the device, if it has a clock
        self._marks: deque[tuple[Activity, int, Any, float]] = deque()
        self._finished: list[Interval] = []

    def register(self, owner: Handler, engine: Engine, when: Any = None) -> None:
        """Have the engine's events make the marks. `when` is that of `Handler.listen`."""
        listen = partial(owner.listen, engine, when=when)
        listen(Events.GET_BATCH_STARTED, lambda _: self.mark("fetch"), Stage.FLUSH)
        listen(Events.GET_BATCH_COMPLETED, self._start_work, Stage.PREPARE)
        pauses = Events.EPOCH_COMPLETED | Events.INTERRUPT | Events.TERMINATE
        listen(pauses, lambda _: self.mark("pause"), Stage.PREPARE)

    def start(self, engine: Engine) -> None:
        """Start the clock, as a run starts or goes on."""
        devices = map(compute_device, models_of(engine).values())
        self.device = next((device for device in devices if device.type != "cpu"), None)
        self._timed = self.device if self.device and has_events(self.device) else None
        self._marks, self._finished = deque(), []

    def mark(self, activity: Activity, samples: int = 0) -> None:
        """Note what the engine does from now on, on so many samples."""
        moment = perf_counter() if self._timed is None else record_event(self._timed, timed=True)
        cpu = thread_time() if self._with_cpu_time else 0.0
        self._marks.append((activity, samples, moment, cpu))
        if len(self._marks) > _MOST_MARKS:
            self._finished = self.take()

    @property
    def activity(self) -> Activity:
        return self._marks[-1][0] if self._marks else "pause"

    def take(self) -> list[Interval]:
        """The intervals that have ended since the last call.

        The device may still be in the latest ones.
        """
        intervals, self._finished, marks = self._finished, [], self._marks
        while len(marks) > 1 and (self._timed is None or marks[1][2].query()):
            (activity, samples, start, cpu), (_, _, end, cpu_at_end) = marks.popleft(), marks[0]
            if self._timed is not None:
                busy = seconds = start.elapsed_time(end) / 1000
            else:
                seconds, busy = end - start, cpu_at_end - cpu
            if activity != "pause":
                intervals.append((activity, samples, seconds, busy))
        return intervals

    def _start_work(self, engine: Engine) -> None:
        self.mark("work", samples_seen(engine.state.batch))
