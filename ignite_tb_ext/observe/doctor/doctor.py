"""The handler that says what is wrong with a run, and where."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import astuple, replace
from itertools import chain
from typing import Any

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import optional_engine, positive_int
from ignite_tb_ext._torch.distributed import rank
from ignite_tb_ext._warnings import WarnOnce
from ignite_tb_ext.core import Run, RunEvents, Stage, side_effect_free
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.notebook import in_notebook
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.ranks import model_ranks
from ignite_tb_ext.observe.doctor.checks import CHECKS
from ignite_tb_ext.observe.doctor.findings import Findings, causes_first
from ignite_tb_ext.observe.doctor.inspector import Inspector
from ignite_tb_ext.observe.doctor.intake import Intake
from ignite_tb_ext.observe.doctor.measurements import Measurements
from ignite_tb_ext.observe.doctor.origin import Tracer, has_non_finite_weights
from ignite_tb_ext.observe.doctor.report import Report
from ignite_tb_ext.observe.doctor.rule import Finding, Rule
from ignite_tb_ext.observe.doctor.rules import CODES, checked_codes, chosen_rules
from ignite_tb_ext.observe.doctor.signals import MEMORY, Signals, as_state, from_state
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.sink import Sinks


class Doctor(Observer):
    """Says what is wrong with a run, where, on what evidence, and what to try.

    It watches a few steps and probes one batch for causes, such as a softmax before cross-entropy,
    and reads the curves for symptoms. Each finding is given once: as a warning, in `findings`, and
    as the text `doctor/<code>`. When the run ends or crashes, `report()` is logged as
    `doctor/report`. A healthy run should get none. With several ranks, all have the same findings
    and stop together, and rank 0 warns.

    Args:
        sink: A sink, or a list of them, if you want the findings there too.
        evaluator: The engine that validates; `overfitting` needs a metric named `loss` on it. By
            default the trainer's main one. The doctor only listens.
        every: Iterations between examinations. In between, no tensor is touched, except up to the
            next update, and in a few evaluations.
        stop_on: Codes on which to end the run, as `engine.terminate()` does.
        rules: Rules of your own. One that has a built-in rule's code replaces it.
        ignore: Codes not to look for.
        output_transform: Picks the loss out of `state.output`, as for `LossLogger`.
        max_kept_bytes: To trace a NaN, the doctor keeps the batches since its last examination
            and a copy of the weights from then, each only up to this size. A quarter of it bounds
            the batches that wait to be hashed.

    Attributes:
        findings: The run's `Finding`s so far, each with `code`, `iteration`, `where`, `message`.
        signals: What the rules read.

    Examples:
        >>> doctor = Doctor(stop_on={"non_finite"})
        >>> doctor.attach(trainer)
        >>> _ = trainer.run([*loader, (torch.full((2, 4), torch.nan), torch.tensor([0, 1]))])
        >>> [(finding.code, finding.iteration, finding.where) for finding in doctor.findings]
        [('non_finite', 5, 'input')]
    """

    observe_event = Events.ITERATION_STARTED
    observe_stage = Stage.CONTROL
    sink_is_optional = True

    def __init__(
        self,
        sink: Sinks | None = None,
        *,
        evaluator: Engine | None = None,
        every: int = 25,
        stop_on: str | Iterable[str] = (),
        rules: Iterable[Rule] = (),
        ignore: str | Iterable[str] = (),
        output_transform: Callable[[Any], Any] | None = None,
        max_kept_bytes: int = 256 << 20,
    ) -> None:
        super().__init__(sink, every=positive_int("every", every))
        self.evaluator = optional_engine("evaluator", evaluator)
        self.rules = [rules] if isinstance(rules, Rule) else list(rules)
        known = chosen_rules(self.rules)
        codes = list(dict.fromkeys([*CODES, *known]))
        self.ignore = checked_codes("ignore", ignore, codes)
        self._rules = {code: rule for code, rule in known.items() if code not in self.ignore}
        self.stop_on = checked_codes("stop_on", stop_on, [c for c in codes if c not in self.ignore])
        self.output_transform = output_transform
        self.max_kept_bytes = positive_int("max_kept_bytes", max_kept_bytes)
        self._intake = Intake(output_transform)
        self._tracer = Tracer(self.max_kept_bytes)
        self._measurements = Measurements(lambda: self.signals, self._tracer)
        replaced = {*self.ignore, *(rule.code for rule in self.rules)}
        replaced.discard("no_gradient")  # that check only takes notes, which rules read
        checks = (check for check in CHECKS if check.code not in replaced)
        self._inspector = Inspector(checks, lambda: self.signals, self.max_kept_bytes // 4)
        self._inspector.evaluator = self.evaluator  # the one that is listened to
        self.findings: list[Finding]
        self._forget()

    @property
    def notes(self) -> list[Finding]:
        """What is true but probably meant, such as a layer that is not used. It gets no warning."""
        return self._findings.notes

    @property
    def cannot_run(self) -> dict[str, str]:
        """By code, why a rule or a check cannot run on this engine, or can only in part."""
        reasons = {code: rule.obstacle(self.signals) for code, rule in self._rules.items()}
        known = {code: why for code, why in (reasons | self._broken).items() if why is not None}
        of_checks = self._inspector.checker.cannot_run
        return known | {c: why for c, why in of_checks.items() if c not in known}

    def report(self) -> str:
        """The findings, causes first; the notes; and what could not run.

        It is text, which a notebook shows as tables.
        """
        findings = causes_first(self.findings)
        report = Report.of(findings, self.notes, self.cannot_run, self.signals.iteration)
        return report if in_notebook() else str(report)  # a safe `torch.load` refuses a subclass

    def crash_report(self) -> str:
        """The report, for the text `crash`."""
        return f"The doctor: {self.report()}"

    def register(self, engine: Engine) -> None:
        if engine is self.evaluator:
            raise ValueError("Attach the Doctor to the trainer, not to its evaluator.")
        self._measurements.register(self, engine)
        self._inspector.register(self, engine)
        intake, ends = self._intake, Events.ITERATION_COMPLETED
        self.listen(engine, Events.STARTED, self._start, Stage.REPORT)
        self.listen(engine, Events.GET_BATCH_STARTED, intake.fetch_starts, Stage.FLUSH)
        self.listen(engine, Events.GET_BATCH_COMPLETED, intake.fetch_ends, Stage.PREPARE)
        self.listen(engine, ends, intake.note_losses, Stage.WINDOW)
        self.listen(engine, ends, self._after_iteration, Stage.MEASURE)
        pauses = Events.EPOCH_COMPLETED | Events.INTERRUPT | Events.TERMINATE
        self.listen(engine, pauses, intake.pause, Stage.PREPARE)
        self.listen(engine, Events.TERMINATE, self._conclude, Stage.MEASURE)
        self.listen(engine, Events.COMPLETED, self._conclude, Stage.MEASURE, when=_ran_to_end)
        self.listen(engine, RunEvents.EVALUATION_COMPLETED, self._note_evaluation)
        self.listen(engine, RunEvents.RETURNING, self._report_crash, Stage.REPORT)

    def unregister(self, engine: Engine) -> None:
        self._measurements.drop_unfinished()
        self._tracer.release()
        self._inspector.release()

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._intake.clock.start(engine)
        self._measurements.drop_unfinished()

    def reset(self, engine: Engine) -> None:
        self._forget()
        if engine.state.iteration:  # attached in the middle of a run
            self._start(engine)

    @side_effect_free
    def observe(self, engine: Engine) -> None:
        self._due = True
        self._measurements.schedule(engine)
        self._inspector.schedule(engine)

    def state_dict(self) -> dict[str, Any]:
        """All but the timings, what it knows of the samples, and the weights kept for a replay."""
        measurements, tracer = self._measurements, self._tracer
        return {
            "findings": [astuple(finding) for finding in (*self.findings, *self.notes)],
            "signals": as_state(replace(self.signals, timings=[])),
            "intake": self._intake.state_dict(),
            "due": (self._due, sorted(measurements.due), sorted(measurements.probes.due)),
            "suspicions": (tracer.bad_gradient, tracer.bad_update, tracer.hurried),
            "inspector": self._inspector.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        measurements, tracer = self._measurements, self._tracer
        saved = [Finding(*fields) for fields in state["findings"]]
        self.findings[:] = [finding for finding in saved if not finding.harmless]
        self.notes[:] = [finding for finding in saved if finding.harmless]
        if "inspector" in state:  # format 1 has none, and the checks begin anew
            self._inspector.load_state_dict(state["inspector"])
        self.signals = from_state(state["signals"])
        self._expect_evaluations()
        self._intake.load_state_dict(state["intake"])
        self._due, updates, activations = state["due"]
        measurements.due, measurements.probes.due = set(updates), set(activations)
        tracer.bad_gradient, tracer.bad_update, tracer.hurried = state["suspicions"]

    def prepare_run(self, engine: Engine) -> None:
        self._inspector.evaluator = self.evaluator or Run(engine).evaluator
        self._expect_evaluations()

    def _expect_evaluations(self) -> None:
        if self._inspector.evaluator is not None and self.signals.validation is None:
            self.signals.validation = {}

    def _forget(self) -> None:
        self._findings = Findings()
        self.findings = self._findings.given
        self._inspector.clear()
        self.signals = Signals()
        self._expect_evaluations()
        self._intake.clear()
        self._tracer.clear()
        self._warnings = WarnOnce()
        self._broken: dict[str, str] = {}
        self._due = False
        self._measurements.due, self._measurements.probes.due = set(), set()

    @property
    def _is_tracing(self) -> bool:
        return self.signals.origin is None and "non_finite" in self._rules

    @side_effect_free
    def _start(self, engine: Engine) -> None:
        self._measurements.describe(engine)
        if self._is_tracing and not has_non_finite_weights(engine):
            self._tracer.copy_weights(engine)

    @side_effect_free
    def _note_evaluation(self, engine: Engine) -> None:
        evaluator = self._inspector.evaluator
        if evaluator is None or Run(engine).latest_evaluator is not evaluator:
            return
        state = evaluator.state
        if "loss" in state.metrics:
            noted = engine.state.iteration, state.epoch_length or 0, float(state.metrics["loss"])
            self._intake.evaluations.append(noted)
            return
        self._broken["overfitting"] = why = "the evaluator has no metric named 'loss'"
        if self.evaluator is not None:
            self._warn("loss", f"The Doctor cannot look for overfitting: {why}. Attach one.")

    @side_effect_free
    def _after_iteration(self, engine: Engine) -> None:
        hurry = self._is_tracing and self._tracer.note_iteration(engine, self.signals.iteration)
        self._inspector.hold(engine)
        is_late = engine.state.iteration - self.signals.iteration >= MEMORY
        if self._due or hurry or (is_late and self._intake.is_full):
            self._tracer.hurried, self._due = not self._due, False
            self._examine(engine)

    @side_effect_free
    def _conclude(self, engine: Engine) -> None:
        self._examine(engine, is_final=True)
        self._tracer.release()
        self._inspector.release()
        self.sink.text("doctor/report", self.report(), self.iteration(engine))

    @side_effect_free
    def _report_crash(self, engine: Engine) -> None:
        """Without an examination: the other ranks would not come to it."""
        if attachments(engine).failure is not None:
            self._findings.add(self._inspector.checker.found)
            self._inspector.release()
            self.sink.text("doctor/report", self.report(), self.iteration(engine))

    def _examine(self, engine: Engine, *, is_final: bool = False) -> None:
        self._measurements.describe(engine)
        if any(network.replicas.splits_layers for network in networks(engine)):
            why = "under tensor parallelism a rank sees only a slice of a layer"
            self._broken |= {c: why for c in ("dead_units", "saturated_units") if c in self._rules}
        ranks = model_ranks(engine).present()
        # The ranks without a doctor would go on.
        can_stop, self.signals.is_final = ranks == model_ranks(engine) and not is_final, is_final
        bad_loss = self._intake.read_into(self.signals, engine)
        if self._is_tracing:
            self.signals.origin = self._tracer.examine(engine, self.signals, bad_loss, ranks)
        found = self._inspector.examine(engine, ranks, is_final=is_final)
        with preserve_state() if self.rules else nullcontext():  # for the user's rules
            found += [finding for code in self._rules for finding in self._apply(code)]
        new = self._findings.add(chain(*ranks.gathered(found)))
        if can_stop and any(finding.code in self.stop_on for finding in new):
            engine.terminate()
        for finding in new:
            ending = " The run stops here." if can_stop and finding.code in self.stop_on else ""
            self._warn(finding, f"Doctor: {finding}{ending}")
        for finding in new:
            self.sink.text(f"doctor/{finding.code}", str(finding), self.iteration(engine))

    def _apply(self, code: str) -> list[Finding]:
        try:
            found = list(self._rules[code].examine(self.signals) or ())
            if not all(isinstance(finding, Finding) for finding in found):
                raise TypeError("examine must yield Finding(code, iteration, where, message)")
        except Exception as error:
            self._broken[code] = f"it raised {type(error).__name__}"
            if rank() == 0:
                self.warn_of_error(f"The Doctor's rule {code!r} failed", error, key=code)
            return []
        return found

    def _warn(self, cause: Any, message: str) -> None:
        if rank() == 0:
            self._warnings.warn(cause, message)


def _ran_to_end(engine: Engine) -> bool:
    return not engine.should_terminate
