"""The training loss, raw and smoothed."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from ignite.engine import Engine, Events

from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext.core import Run, RunEvents, Stage
from ignite_tb_ext.engine.charted import THE_LOSS, Entry, by_group
from ignite_tb_ext.engine.loss_buffer import loss_name, weighted_means
from ignite_tb_ext.engine.ranks import data_ranks, with_all_ranks
from ignite_tb_ext.engine.weighed import WeighedNetwork
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.observe.support.smoothed_losses import SmoothedLosses
from ignite_tb_ext.sinks.records import Record, ScalarRecord
from ignite_tb_ext.sinks.sink import Sinks


class LossLogger(Observer):
    """Logs `train/loss`, and `train/loss_smoothed`: a bias-corrected average with decay 0.98.

    The average is over every iteration, logged or not, but leaves out NaN and infinity. A network
    that is not named `model` gives `train/<name>_loss`; if it does not step on an iteration that is
    due, it is logged when it next does. On several ranks, another number that a step returns only
    at times has its latest value logged, as the mean of the ranks that have it. A batch with
    nothing to count has no loss.

    The terms and metrics of a loss that is a dict, and named penalties, are
    `train/loss_terms/<name>`. Under gradient accumulation they are the whole window's, as
    `train/update_loss` is: the window that was open when the logger was due, at the iteration that
    closed it.

    Args:
        sink: A sink, or a list of them.
        every: Iterations between points.
        every_updates: Updates in place of iterations.
        output_transform: Picks the loss out of `state.output`; a dict gives `train/<key>` for each
            number in it. By default the loss is what has reached `backward`.

    Examples:
        >>> LossLogger(sink, every=2).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> sorted(sink.scalars)
        ['train/loss', 'train/loss_smoothed']
    """

    implies_trainer = needs_networks = spans_runs = True
    observe_stage = Stage.MEASURE  # before a user's checkpoint, which may hold this handler's state

    def __init__(
        self,
        sink: Sinks,
        *,
        every: int = 25,
        every_updates: int | None = None,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(sink, every=every, every_updates=every_updates)
        self.output_transform = output_transform
        self.losses = SmoothedLosses(output_transform)  # the worker moves its averages
        self._latest: dict[str, int] = {}  # the iteration of each loss's latest value
        self._due: set[str] = set()
        self._all_due = False  # for a loss that is first seen after it was due
        self._updates_due: set[str] = set()  # the networks whose window is waited for

    def register(self, engine: Engine) -> None:
        trained = Events.ITERATION_COMPLETED | RunEvents.TRAINED_IN_HANDLER
        self.listen(engine, trained, self._collect, Stage.MEASURE)
        self.listen(engine, Events.EPOCH_COMPLETED, self._log_updates, Stage.MEASURE)

    def reset(self, engine: Engine) -> None:
        self.load_state_dict({"curves": {}, "all_due": False})

    def observe(self, engine: Engine) -> None:
        self._all_due = True
        for name, iteration in self._aligned().items():
            if iteration != engine.state.iteration and not self._is_logged_late(name):
                self._due.add(name)
            elif self.losses.unread[name]:  # else it was overdue, and has just been logged
                self._read(name, self.iteration(engine) - engine.state.iteration + iteration)
        self._updates_due |= {s.name for s in self._networks().values() if s.window.size > 1}
        self._log_updates(engine)

    def state_dict(self) -> dict[str, Any]:
        engine = self.attached_engine
        with (
            nullcontext()
            if engine is None
            else with_all_ranks(self, engine, engine.state.iteration)
        ):
            for name in self._aligned():
                self._read(name, None)
        self.sink.flush()
        curves = self.losses.state_dict()
        for name, curve in curves.items():
            del curve["iterations"]
            curve |= {"iteration": self._latest[name], "due": name in self._due}
        return {
            "curves": curves,
            "all_due": self._all_due,
            "updates_due": sorted(self._updates_due),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        curves, self._all_due = state["curves"].items(), state["all_due"]
        self._updates_due = set(state.get("updates_due", ()))
        self._latest = {name: curve["iteration"] for name, curve in curves}
        self._due = {name for name, curve in curves if curve["due"]}
        self.losses.load_state_dict(
            {name: c | {"iterations": [c["iteration"]] * len(c["unread"])} for name, c in curves}
        )

    def _collect(self, engine: Engine) -> None:
        for name in self.losses.collect(engine):
            is_due = name in self._due if name in self._latest else self._all_due
            self._latest[name] = engine.state.iteration
            if self._is_logged_late(name):
                continue
            if is_due:
                self._read(name, self.iteration(engine))
            elif self.losses.is_full(name):
                self._read(name, None)
        if self._updates_due and self.iteration(engine) % (self.every or 1):
            self._log_updates(engine)

    def _is_logged_late(self, name: str) -> bool:
        """Whether other ranks may lack it at times, so that it is read only when all are due."""
        return world_size() > 1 and name not in self._networks()

    def _aligned(self) -> dict[str, int]:
        """The iteration of each loss's latest value, on any rank."""
        if self.attached_engine is not None and self.losses.align():
            rows = self.losses.unread.items()
            self._latest = {name: own[-1][0] if own else self._latest[name] for name, own in rows}
        return self._latest

    def _networks(self) -> dict[str, WeighedNetwork]:
        """The networks whose losses are logged, by the losses' names."""
        engine = None if self.output_transform else self.attached_engine
        return {
            loss_name(s.name): s for s in (Run(engine).handlers(WeighedNetwork) if engine else ())
        }

    def _log_updates(self, engine: Engine) -> None:
        for name, network in sorted(self._networks().items()):
            closed = network.window.closed
            if network.name in self._updates_due and network.window.is_empty:
                self._updates_due.discard(network.name)
                if closed is not None and closed.iteration == engine.state.iteration:
                    self._log_window(name, network, closed.entries)

    def _log_window(self, name: str, network: WeighedNetwork, passes: list[list[Entry]]) -> None:
        def tag_of(term: str) -> str:
            if term == THE_LOSS:
                return f"train/{name.removesuffix('loss')}update_loss"
            return "train/loss_terms/" + ("" if name == "loss" else f"{network.name}/") + term

        # A rank may lack a term, as that of a rare class.
        ranks, groups = data_ranks(self.require_engine()).present(), by_group(passes)
        own = {
            (*key, es[0].weight is None): [(e.value, e.weight) for e in es]
            for key, es in groups.items()
        }
        keys, step = ranks.union(own), self.iteration(self.require_engine())
        tags = [tag_of(term) for term, *_ in keys]
        read = weighted_means(ranks, [own.get(key, [(0, None if key[-1] else 0)]) for key in keys])

        def make() -> list[Record]:
            totals: dict[str, float] = {}
            for tag, mean in zip(tags, read(), strict=True):
                if mean is not None:
                    totals[tag] = totals.get(tag, 0) + mean
            return [ScalarRecord(tag, step, total) for tag, total in totals.items()]

        self.sink.submit(tags[0], make, size=128 * len(tags))

    def _read(self, name: str, step: int | None) -> None:
        """Have the worker smooth the unread losses, and log the last at `step`.

        Without a `step` the last stays unread, since it may yet be logged.
        """
        count = len(self.losses.unread[name]) - (step is None)
        if count < 1:
            return
        if step is not None:
            self._due.discard(name)
        read = self.losses.take_smoothed(name, leave=step is None)

        def make() -> Iterator[Record]:
            _, value, smoothed = read()[-1]
            if step is not None and value is not None:
                yield ScalarRecord(f"train/{name}", step, value)
            if step is not None and not math.isnan(smoothed):
                yield ScalarRecord(f"train/{name}_smoothed", step, smoothed)

        self.sink.submit(f"train/{name}", make, size=16 * count)
        network = self._networks().get(name)
        if step is not None and network is not None and network.window.size == 1:
            self._log_terms(name, network)

    def _log_terms(self, name: str, network: WeighedNetwork) -> None:
        if (step := network.step_with_loss) is not None and step.loss_terms:
            weight = step.weight if step.weighted else 1
            terms = [Entry(term, 0, value, weight) for term, value in step.loss_terms.items()]
            self._log_window(name, network, [terms])
