"""The handler that says what is wrong with a run, and where."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import optional_engine, optional_function, positive_int
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext.control.support.incidents import notify
from ignite_tb_ext.core import Run, RunEvents, Stage
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.notebook import in_notebook
from ignite_tb_ext.doctor.collector import Collector
from ignite_tb_ext.doctor.findings import add_findings, causes_first
from ignite_tb_ext.doctor.inspector import Inspector
from ignite_tb_ext.doctor.measurements import Measurements
from ignite_tb_ext.doctor.origin import Tracer, has_non_finite_weights
from ignite_tb_ext.doctor.report import FindingList, Report
from ignite_tb_ext.doctor.rule import Finding, Rule
from ignite_tb_ext.doctor.rules import CODES, checked_codes, checked_rules, chosen_rules
from ignite_tb_ext.doctor.series import BLOCK, MEMORY
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.doctor.verdict import verdict
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.ranks import model_ranks
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.state.fields import Stateful, clear_fields, saved, unsaved

_LONGEST_GAP = 200  # iterations between examinations


class Doctor(Observer, Stateful):
    """Says what is wrong with a run, where, on what evidence, and what to try.

    It watches a few steps and probes one batch for causes, such as a softmax before cross-entropy,
    and reads the curves for symptoms. Each finding is given once: as a warning, in `findings`, and
    as the text `doctor/<code>`. When the run ends or crashes, `report()` is logged as
    `doctor/report`. A healthy run should get none. With several ranks, all have the same findings
    and stop together, and rank 0 warns.

    Args:
        sink: A sink, or a list of them, if you want the findings there too.
        evaluator: The engine that validates; by default the trainer's main one. The doctor only
            listens. Without a loss among the metrics, it takes the training loss of the outputs.
        every: Iterations between examinations. In between, no tensor is touched, except up to the
            next update, and in a few evaluations. By default 25, and without `stop_on` ever more,
            up to 200, for as long as there is no sign of trouble.
        every_updates: Updates in place of iterations.
        stop_on: Codes on which to end the run, as `engine.terminate()` does.
        on_event: Is given each `Finding`, on rank 0, to send it by chat or mail, say. It may fail.
        rules: Rules of your own. One that has a built-in rule's code replaces it.
        ignore: Codes not to look for.
        output_transform: Picks the loss out of `state.output`, as for `LossLogger`.
        max_kept_bytes: To trace a NaN, the doctor keeps the batches since its last examination
            and a copy of the weights from then, each only up to this size. A quarter of it bounds
            the batches that wait to be hashed.

    Attributes:
        signals: What the rules read.

    Notes:
        - On a GPU, the recent batches that it keeps take at most a quarter of the memory that
          training leaves spare. Early batches, validation batches and their outputs take up to 64
          MiB each. To measure an update, it copies about 4 MiB of the weights. A probe takes a
          forward pass without gradients, and a copy of the buffers. The copy of the weights waits
          on the CPU. A replay, after a NaN, takes a copy of the model and of its gradients.
        - In a notebook, the report and the lists are subclasses of `str` and `list`. Convert them
          before `torch.save`, or `torch.load` refuses the file unless it has `weights_only=False`.
        - A finding's warning does not end the run even where warnings are errors. With several
          ranks, each examines the losses of all, and its own activations and timings.
        - The loss rules ignore a GAN's losses, if its networks or losses are named `generator` and
          `critic` or `discriminator`.
        - Sequence-first batches, graph networks, contrastive losses, masked and prefix language
          models, manual accumulation and replay buffers raise no alarm. Attention over a set of
          tokens, an intended `[layer] * n`, and a series that drifts between the splits cannot be
          told from bugs, and need `ignore=`.
        - It watches steps with a `TorchFunctionMode`: more of them while the model does not learn
          or the loss is up, and all through one window of manual accumulation. Its probe calls your
          model and its hooks up to about ten more times, and it calls your loss function on
          constants. It keeps hashes and a few statistics of the first epoch, up to 20,000 samples,
          and of 32 validation batches.
        - A run that ends before its first examination gets no checks of validation, and with a step
          of your own, none of the step, the loss or the model. Under `GradientAccumulation`,
          `MixedPrecision` or `SkipNonFinite`, the order of an unchanged step's calls is not
          checked. `mode_collapse` needs a `Stepper` or `create_gan_trainer`. Metrics are computed
          again only on one rank, and if all outputs fit in a quarter of `max_kept_bytes`.

    Examples:
        >>> doctor = Doctor(stop_on={"non_finite"})
        >>> doctor.attach(trainer)
        >>> _ = trainer.run([*loader, (torch.full((2, 4), torch.nan), torch.tensor([0, 1]))])
        >>> [(finding.code, finding.iteration, finding.where) for finding in doctor.findings]
        [('non_finite', 5, 'input')]
    """

    observe_event = Events.ITERATION_STARTED
    observe_stage = Stage.CONTROL
    sink_is_optional = needs_networks = True

    signals: Signals = saved(Signals())
    _findings: list[Finding] = saved([])
    _examined_at: int = saved(0)
    _is_timing: bool = unsaved(True)

    def __init__(
        self,
        sink: Sinks | None = None,
        *,
        evaluator: Engine | None = None,
        every: int | None = None,
        every_updates: int | None = None,
        stop_on: str | Iterable[str] = (),
        on_event: Callable[[Finding], object] | None = None,
        rules: Iterable[Rule] = (),
        ignore: str | Iterable[str] = (),
        output_transform: Callable[[Any], Any] | None = None,
        max_kept_bytes: int = 256 << 20,
    ) -> None:
        super().__init__(sink, every=BLOCK if every is None else every, every_updates=every_updates)
        self.evaluator = optional_engine("evaluator", evaluator)
        self.rules = checked_rules([rules] if isinstance(rules, Rule) else rules)
        codes = list(dict.fromkeys([*CODES, *(rule.code for rule in self.rules)]))
        self.ignore = checked_codes("ignore", ignore, codes)
        self.stop_on = checked_codes("stop_on", stop_on, [c for c in codes if c not in self.ignore])
        self._is_adaptive = every is None and every_updates is None and not self.stop_on
        self.on_event = optional_function("on_event", on_event, "print")
        self.output_transform = output_transform
        self.max_kept_bytes = positive_int("max_kept_bytes", max_kept_bytes)
        self._collector = Collector(output_transform)
        self._tracer = Tracer(self.max_kept_bytes)
        self._measurements = Measurements(lambda: self.signals, self._tracer)
        rules = chosen_rules(self.rules, self.ignore)
        self._inspector = Inspector(
            rules, lambda: self.signals, self.warn_of_error, max_bytes=self.max_kept_bytes // 4
        )
        self._parts: dict[str, Stateful] = {
            "intake": self._collector,
            "due": self._measurements,
            "suspicions": self._tracer,
            "inspector": self._inspector,
        }

    @property
    def findings(self) -> list[Finding]:
        """The run's `Finding`s so far, each with `code`, `iteration`, `where` and `message`."""
        return FindingList(finding for finding in self._findings if not finding.harmless)

    @property
    def notes(self) -> list[Finding]:
        """What is true but probably meant, such as a layer that is not used. It gets no warning."""
        return FindingList(finding for finding in self._findings if finding.harmless)

    @property
    def cannot_run(self) -> dict[str, str]:
        """The reason, by code, why a rule cannot run on this engine, or can only in part."""
        return self._inspector.cannot_run

    def report(self) -> str:
        """How much has been learnt; any findings, causes first, and notes; and what could not run.

        It is text, which a notebook shows as tables.
        """
        findings = causes_first(self.findings)
        report = Report.of(
            findings,
            self.notes,
            self.cannot_run,
            self.signals.iteration,
            "" if self._inspector.dry_run else verdict(self.signals),
        )
        return report if in_notebook() else str(report)  # a safe `torch.load` refuses a subclass

    def leave_out(self, is_dropped: Callable[[], bool]) -> None:
        """Pass over the losses of the iterations for which this holds. `Recover` calls it."""
        self._collector.is_left_out = is_dropped

    def crash_report(self) -> str:
        """The report, for the text `crash`."""
        return f"The doctor: {self.report()}"

    def register(self, engine: Engine) -> None:
        if engine is self.evaluator:
            raise ValueError("Attach the Doctor to the trainer, not to its evaluator.")
        self._measurements.register(self, engine)
        self._inspector.register(self, engine)
        self._collector.clock.register(self, engine, when=lambda _: self._is_timing)
        self.listen(engine, Events.STARTED, self._start, Stage.REPORT)
        trained = Events.ITERATION_COMPLETED | RunEvents.TRAINED_IN_HANDLER
        self.listen(engine, trained, self._collector.note_losses, Stage.WINDOW)
        self.listen(engine, Events.ITERATION_COMPLETED, self._after_iteration, Stage.MEASURE)
        self.listen(engine, Events.TERMINATE, self._conclude, Stage.MEASURE)
        self.listen(engine, Events.COMPLETED, self._conclude, Stage.MEASURE, when=_ran_to_end)
        self.listen(engine, RunEvents.EVALUATION_COMPLETED, self._note_evaluation)
        self.listen(engine, RunEvents.RETURNING, self._report_crash, Stage.REPORT)

    def unregister(self, engine: Engine) -> None:
        self._measurements.probes.remove()
        self._tracer.release()
        self._inspector.release()

    def prepare_run(self, engine: Engine) -> None:
        self._inspector.evaluator = self.evaluator or Run(engine).evaluator

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if attachments(engine).ambiguity is not None:
            require_networks(engine, self)
        self._collector.clock.start(engine)

    def reset(self, engine: Engine) -> None:
        self.load_state_dict({})
        if engine.state.iteration:  # attached in the middle of a run
            self._start(engine)

    def schedule_observe(self, engine: Engine, event: Any) -> None:
        self._is_adaptive &= event is None
        super().schedule_observe(engine, event)

    def observe(self, engine: Engine) -> None:
        iteration, gap = self.iteration(engine), self._gap
        self._is_timing |= (iteration + BLOCK) % gap == 0
        if not self._is_adaptive or iteration % gap == 0:
            self._measurements.schedule(engine)
            self._watch_step(engine)

    def state_dict(self) -> dict[str, Any]:
        """The state, without the timings, what is known of samples, and the replay's weights."""
        timings, self.signals.timings = self.signals.timings, []
        try:
            return super().state_dict() | {k: part.state_dict() for k, part in self._parts.items()}
        finally:
            self.signals.timings = timings

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._inspector.release()
        for key, part in self._parts.items():
            clear_fields(part)
            part.load_state_dict(state.get(key, {}))

    @property
    def _gap(self) -> int:
        healthy = (self._examined_at - self._inspector.memory.troubled) // (2 * BLOCK)
        return min(BLOCK << max(healthy.bit_length() - 1, 0), _LONGEST_GAP)

    @property
    def _is_tracing(self) -> bool:
        return self.signals.origin is None and "non_finite" not in self.ignore

    def _watch_step(self, engine: Engine) -> None:
        if not self._collector.is_left_out():
            self._inspector.schedule(engine)

    def _start(self, engine: Engine) -> None:
        self._is_timing = True
        self._measurements.describe(engine)
        if self._is_tracing and not has_non_finite_weights(engine):
            self._tracer.copy_weights(engine)

    def _note_evaluation(self, engine: Engine) -> None:
        evaluator = self._inspector.evaluator
        if evaluator is None or Run(engine).latest_evaluator is not evaluator:
            return
        state, name = evaluator.state, Run(evaluator).loss_metric
        if not Run(evaluator).is_validation:
            return
        loss = state.metrics.get(name, self._inspector.training_data.computed_loss)
        if loss is not None:
            noted = engine.state.iteration, state.epoch_length or 0, float(loss)
            self._collector.evaluations.append(noted)
            self._inspector.failures.pop("overfitting", None)
        elif not self.signals.validation:
            why = "the evaluator has no metric named 'loss', no Loss, and no outputs that give one"
            self._inspector.failures["overfitting"] = why
            if self.evaluator is not None and self._inspector.memory.validated:
                self._warn("loss", f"The Doctor cannot look for overfitting: {why}. Attach one.")

    def _after_iteration(self, engine: Engine) -> None:
        hurry = self._is_tracing and self._tracer.note_iteration(engine, self._examined_at)
        self._inspector.hold(engine)
        self._collector.note_rate(engine, self.signals)
        is_late = engine.state.iteration - self._examined_at >= MEMORY
        due = self._measurements
        if due.examination or hurry or (is_late and self._collector.is_full):
            self._tracer.hurried, due.examination = not due.examination, False
            self._examine(engine)

    def _conclude(self, engine: Engine) -> None:
        self.sink.text("doctor/report", self.final_report(), self.iteration(engine))
        self.unregister(engine)

    def final_report(self) -> str:
        """The report, after one more examination. All ranks must call this."""
        self._examine(self.require_engine(), is_final=True)
        return self.report()

    def _report_crash(self, engine: Engine) -> None:
        """Log the report without an examination: the other ranks would not come to it."""
        if attachments(engine).failure is not None:
            add_findings(self._findings, self._inspector.found)
            self._inspector.release()
            self.sink.text("doctor/report", self.report(), self.iteration(engine))

    def _examine(self, engine: Engine, *, is_final: bool = False) -> None:
        self._measurements.describe(engine)
        if any(network.replicas.splits_layers for network in networks(engine)):
            why = "under tensor parallelism a rank sees only a slice of a layer"
            self._inspector.failures |= dict.fromkeys(("dead_units", "saturated_units"), why)
        if self._inspector.evaluator is not None and self.signals.validation is None:
            self.signals.validation = {}
        ranks = model_ranks(engine).present()
        # The ranks without a doctor would go on.
        can_stop, self.signals.is_final = ranks == model_ranks(engine) and not is_final, is_final
        self._examined_at = engine.state.iteration
        bad_loss = self._collector.read_into(self.signals, engine)
        if self._is_tracing:
            self.signals.origin = self._tracer.examine(engine, self.signals, bad_loss, ranks)
        found = self._inspector.examine(engine, ranks, is_final=is_final)
        memory = self._inspector.memory
        everyones, troubled = zip(*ranks.gathered((found, memory.troubled)), strict=True)
        new = add_findings(self._findings, chain(*everyones))
        memory.troubled = self._examined_at if new else max(troubled)
        self._is_timing = not self._is_adaptive or self._gap == BLOCK
        if not self._is_timing:
            self._collector.clock.mark("pause")
        if can_stop and any(finding.code in self.stop_on for finding in new):
            engine.terminate()
        for finding in new:
            ending = " The run stops here." if can_stop and finding.code in self.stop_on else ""
            self._warn(finding, f"Doctor: {finding}{ending}")
        for finding in new:
            self.sink.text(f"doctor/{finding.code}", str(finding), self.iteration(engine))
            if not finding.harmless:
                notify(self, self.on_event, finding)

    def _warn(self, cause: Any, message: str) -> None:
        if rank() == 0:
            self.warn_once((Run(self.require_engine()).count, cause), message)


def _ran_to_end(engine: Engine) -> bool:
    return not engine.should_terminate
