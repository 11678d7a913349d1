"""The passes of a window that is being checked, kept so that they can be made again."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._torch.batches import inputs_and_target
from ignite_tb_ext._torch.hooks import Hooks, unobserved
from ignite_tb_ext._torch.loss_functions import with_graph
from ignite_tb_ext._torch.modules import time_first_layers, unwrap
from ignite_tb_ext._torch.nested import map_tensors
from ignite_tb_ext._torch.rng import rng_state, set_rng_state
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.engine.isolation.iterators import giving, taps_of
from ignite_tb_ext.engine.isolation.preserve import models_used_by, preserve_state
from ignite_tb_ext.engine.isolation.unmixed import unmixed
from ignite_tb_ext.engine.pairs import named_pair
from ignite_tb_ext.engine.replay import can_run_again, checksums_of_inputs, fresh_copy
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.weights.counts import Weighting
from ignite_tb_ext.engine.weights.experiment import Subject
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.window import Window
from ignite_tb_ext.state.snapshot import Snapshot

Context = AbstractContextManager[Any]


@dataclass(eq=False)
class KeptPass:
    """What it takes to repeat a pass, should its weight turn out to be wrong."""

    step: Step
    batch: Any
    rng: Mapping[str, Any]
    place: tuple[int, int]  # the window's `batches` and `parts`
    earlier: int  # passes of this network in the same iteration
    weighting: Weighting | None = None
    penalties: int = 0
    drawn: list[list[Any]] | None = None  # from each iterator; None if it cannot be repeated


class KeptPasses:
    """Makes a window's passes again: on other samples for an experiment, or as they were.

    Attributes:
        passes: Those of the open window.
    """

    def __init__(self, window: Window, run_again: Callable[..., tuple[Step, Any]]) -> None:
        self._window, self._network, self._run_again = window, window.network, run_again
        self.clear()

    def clear(self) -> None:
        self.passes: list[KeptPass] = []
        self._before: Snapshot | None = None  # the model, before the first of them

    def keep(self, step: Step, earlier: int) -> KeptPass:
        """Call this before the pass."""
        engine, window = self._network.require_engine(), self._window
        if step.opens_window:
            self.passes, self._before = [], self._snapshot()
        own = (step.inputs, step.target) if step.recompute else engine.state.batch
        for tap in taps_of(engine) if step.recompute else ():
            tap.drawn.clear()  # for earlier parts of the batch
        batch = map_tensors(own, Tensor.clone)  # the model may change it in place
        place = window.batches, window.parts
        self.passes.append(KeptPass(step, batch, rng_state(), place, earlier))
        return self.passes[-1]

    def subjects(self, kept: KeptPass, reading: Reading) -> list[Subject]:
        """The ways to compute the pass's loss on other samples, the cheapest first."""
        engine, step = self._network.require_engine(), kept.step
        options = step.autocast_dtype, bool(time_first_layers(*models_used_by(engine)))

        def on_model(batch: tuple[Any, ...]) -> Reading:
            with Hooks() as hooks:
                model, size = self._network.model, batch_size(batch[0])
                sums = [] if step.recompute else checksums_of_inputs(model, size, hooks)
                other, loss, prediction = self._compute(
                    kept, batch[0], nullcontext(), as_real=False
                )
            found = reading_of(other, loss, prediction, batch[0])
            found.checksum = sum(sums)
            found.add_penalties(other.penalties)
            return found

        def on_output(batch: tuple[Any, ...]) -> Reading:
            loss = with_graph(reading.loss_fn(batch[1], batch[0]), batch[1])
            return Reading(named_pair(loss), batch[0], batch[1], None)

        weights = *self._network.model.parameters(), *self._network.parameters.values()
        trained = [weight for weight in dict.fromkeys(weights) if weight.requires_grad]
        things = () if step.recompute else (step_function(engine),)
        guard = partial(unmixed, engine, *things)
        subjects = [Subject((kept.batch,), on_model, guard, True, *options, trained).spread()]
        if reading.loss_fn is not None and not step.regularizers:
            guard = partial(preserve_state, reading.loss_fn)
            subjects.insert(0, Subject(reading.batch[:2], on_output, guard, False, *options))
        if not kept.drawn:
            return subjects
        give = partial(giving, taps_of(engine))
        return [subject.drawing(kept.drawn, give) for subject in subjects]

    def subjects_now(self, step: Step, reading: Reading, earlier: int) -> list[Subject]:
        """Those of a pass that has not been kept. There are none if the step cannot run again."""
        taps = taps_of(engine := self._network.require_engine())
        if not can_run_again(engine, taps):
            return []
        batch = (step.inputs, step.target) if step.recompute else engine.state.batch
        drawn = [list(tap.drawn) for tap in taps]
        return self.subjects(KeptPass(step, batch, {}, (0, 0), earlier, drawn=drawn), reading)

    def repeat(
        self, context: Callable[[], Context | None], add: Callable[[KeptPass, Step, Reading], None]
    ) -> None:
        """Empty the window, and make each pass again with the same state and random numbers.

        Args:
            context: Gives that of a forward pass.
            add: Makes its backward pass.
        """
        window, engine = self._window, self._network.require_engine()
        with self._snapshot() as now, unobserved():
            now.callback(set_rng_state, rng_state())
            assert self._before is not None
            self._before.close()
            self._before, taps = self._snapshot(), taps_of(engine)
            window.start_over()
            for kept in self.passes:
                window.batches, window.parts = kept.place
                set_rng_state(kept.rng)
                with ExitStack() as stack:
                    if kept.step.recompute is None:
                        stack.enter_context(preserve_state(step_function(engine), self._network))
                    stack.enter_context(giving(taps, kept.drawn or ()))
                    stack.enter_context(window.synchronisation() or nullcontext())
                    batch = map_tensors(kept.batch, Tensor.clone)
                    around = context() or nullcontext()
                    step, loss, prediction = self._compute(kept, batch, around, as_real=True)
                add(kept, step, reading_of(step, loss, prediction, batch))

    def _snapshot(self) -> Snapshot:
        return Snapshot.of(unwrap(self._network.model), self._network.task.loss_fn)

    def _compute(
        self, kept: KeptPass, batch: Any, context: Context, *, as_real: bool
    ) -> tuple[Step, Any, Any]:
        """The step, the loss and the prediction of a pass like this one, on another batch."""
        real = kept.step
        if real.recompute is None:
            step, loss = self._run_again(real, kept.earlier, context, batch)
            prediction = step.output
        else:
            step = fresh_copy(real, *batch)
            with step.autocast(), context:
                loss, prediction = real.recompute(step, as_real)
        step.regularizers = ()
        step.set_loss(loss := named_pair(loss))
        for regularizer in real.regularizers:
            regularizer(step)
        return step, loss, prediction


def reading_of(step: Step, loss: Any, prediction: Any, batch: Any) -> Reading:
    if step.recompute is not None:
        return Reading(loss, step.target, prediction, step.inputs, step.loss_fn)
    # A step function of the user's need not show its inputs, nor have a batch with samples.
    target = inputs_and_target(batch)[1] if step.target is None else step.target
    reading = Reading(loss, target, prediction, (step.inputs, batch))
    reading.needs_samples = False
    if batch is None and step.inputs is None:  # an update that a handler makes
        reading.samples = None
    return reading
