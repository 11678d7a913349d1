"""The handler that takes a ruined run back, and finds a way past the trouble."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf, isfinite
from typing import Any, NoReturn

from ignite.engine import Engine, Events

from ignite_tb_ext._checks import optional_function, positive_int
from ignite_tb_ext.control.support.incidents import Incident, report, sinks_in_use
from ignite_tb_ext.core import Run, Stage, StepEvents
from ignite_tb_ext.doctor.doctor import Doctor
from ignite_tb_ext.doctor.recovery.applying import RemedyControl
from ignite_tb_ext.doctor.recovery.lookout import (
    STANDSTILL_SHOWS,
    Lookout,
    Trouble,
    has_sound_weights,
)
from ignite_tb_ext.doctor.recovery.remedies import (
    LONGEST_SKIP,
    MARGIN,
    Journal,
    Remedy,
    Rival,
    Trial,
    next_remedy,
)
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.resume.rollback import Rollback
from ignite_tb_ext.state.fields import rebuilt, saved, stored

_FILE = "recover.json"
_PROVEN = 200  # iterations without trouble, after which a checkpoint is known to be good
_LOWEST_GUESS = 1 / 32  # of the rate, for a model that has learnt nothing
_STALLED = 20  # updates in a row that are dropped for NaN
_BARRED = (
    "It does not go back to before this call of run(), which would undo what the script has done "
    "between the calls. Train in one call, or start from an earlier checkpoint."
)


class Recover(RemedyControl):
    """When the run diverges or contains NaN, goes back to a checkpoint and tries remedies.

    It needs `AutoResume`, and keeps a good checkpoint from being pruned. From the last one before
    the trouble began, or from the start, it tries in turn: the same again; skipping the batches
    concerned; and half the learning rate, a quarter, and so on. It adopts the first that gets 100
    iterations past the trouble, and still learns. Divergence is the doctor's `diverging`. If it has
    had to lower the rate from the start, it halves it for as long as that lowers the loss by 2%.

    It also tries the run without a bad stretch, and with lower rates for a model that has learnt
    nothing. The first is adopted if it undoes half the rise of the loss, and the second if the
    model learns. Otherwise the run is repeated as it was, and goes on.

    Each try is a restart inside `trainer.run`, so handlers of `STARTED` run again, and the sinks
    hide what was abandoned. It says what it does in the terminal, and as the text `recover`. A
    later restart repeats the remedies. When the tries are spent, `run` raises a `RuntimeError` with
    the doctor's report, and the good checkpoint is the newest. It acts also where `TerminateOnNan`,
    a doctor's `stop_on`, `SkipNonFinite` or `MixedPrecision` would end the run.

    Args:
        tries: The most remedies to try until one gets past a divergence.
        on_event: Is given an `Incident` at each rollback and outcome, on rank 0. It may fail.

    Attributes:
        journal: Its `adopted` are the remedies that are in force.

    Notes:
        - If the script calls `run` again to go on, it goes back no further than to the start of
          that call, so that what the script has done between the calls stays.
        - A bad stretch begins and ends with a jump of the loss, and leaves it a tenth higher. In
          it, the model does not beat a constant prediction, as it would on a new task. It is found
          if it lasts 30 to 150 iterations, and at most half as long as the run before it.
        - A model has learnt nothing if the doctor finds it `not_learning`, and its loss has never
          been 15% below a constant's. Unless one helps, the last rate that is tried is 1/32.
        - Both need a constant's loss, as in the doctor's verdict; a GAN has none.

    Examples:
        >>> AutoResume("checkpoints", every=100).attach(trainer)
        >>> Recover().attach(trainer)
        >>> trainer.run(loader).iteration
        4
    """

    decides = "how the run recovers"
    shapes_step = False

    _good: int | None = saved(None)  # the iteration of a checkpoint that is known to be good
    _candidate: int | None = saved(None)  # and of the one that may become the next
    _continued_at: int = saved(0)  # where the latest call of `run` has taken over from another
    _sound_at: int | None = saved(None)  # when the weights were last seen to be
    _dropped: dict[str, list[int]] = saved({})  # the iterations of those that are in a row

    def __init__(
        self, *, tries: int = 10, on_event: Callable[[Incident], object] | None = None
    ) -> None:
        super().__init__()
        self.tries = positive_int("tries", tries)
        self.on_event = optional_function("on_event", on_event, "print")
        self._lookout = Lookout()
        self._lookout.part_of = self
        self._news: str | None = None  # of a rollback, for the sinks once they have gone back too

    def register(self, engine: Engine) -> None:
        if Run(engine).is_running:
            raise RuntimeError("Recover takes a run back to its start. Attach it before run().")
        self._rollback = Rollback(self, engine)
        self._lookout.attach(engine)
        super().register(engine)
        self.listen(engine, Events.STARTED, self._start, Stage.REPORT)
        self.listen(
            engine,
            Events.ITERATION_STARTED,
            self._note_call,
            Stage.PREPARE,
            when=lambda _: self._rollback.continued_at > self._continued_at,
        )
        ends, is_examined = Events.ITERATION_COMPLETED | Events.COMPLETED, self._lookout.is_examined
        self.listen(engine, ends, self._judge, Stage.MEASURE, when=is_examined, after=self._lookout)
        self.listen(engine, Events.ITERATION_COMPLETED, self._protect, Stage.REPORT)
        self.on_step(engine, StepEvents.UPDATE_SKIPPED, self._note_drop)
        self.on_step(
            engine, StepEvents.UPDATE_COMPLETED, self._note_drop, when=lambda _: self._dropped
        )

    def unregister(self, engine: Engine) -> None:
        if "_rollback" in vars(self):
            self._rollback.remove(engine)
            self._lookout.detach(engine)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        self._rollback.check(engine)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"adopted": stored(list(self.journal))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A branch has no journal of its own yet, and goes on with its source's remedies."""
        super().load_state_dict(state)
        if not self._rollback.read(_FILE):
            self.journal = rebuilt(Journal, {"adopted": state.get("adopted", [])})

    def rescue(self, step: Step) -> None:
        engine, began = self.require_engine(), self._dropped.get(step.name, [step.iteration])[0]
        if not self._is_skipping():
            stall = Trouble("The gradients stay NaN or Inf.", began, step.iteration, inf)
            self._go_back(engine, self._damage(engine) or stall)

    def _start(self, engine: Engine) -> None:
        if known := self._rollback.read(_FILE):
            self.journal = rebuilt(Journal, known)
        elif not engine.state.iteration:
            self.journal = Journal()
        for doctor in Run(engine).handlers(Doctor):
            doctor.leave_out(self._may_be_dropped)
        if self._good != 0:  # the one that this checkpoint knew may have been pruned since
            kept = (at for at in self._rollback.saved() if at >= (self._good or inf))
            self._good = min([engine.state.iteration, *kept])
        if self._sound_at is None and has_sound_weights(engine):  # else they are meant so
            self._sound_at = engine.state.iteration
        self._protect(engine)
        news, self._news = self._news, None
        if news is not None:
            sinks_in_use(engine).text("recover", news, Run(engine).iteration)

    def _note_call(self, engine: Engine) -> None:
        self._continued_at, trial = self._rollback.continued_at, self.journal.trial
        if trial is not None and trial.remedy.after < self._continued_at:
            self._adopt(engine, trial)

    def _protect(self, engine: Engine) -> None:
        """The next checkpoint to be written becomes the candidate, on all ranks alike."""
        latest = self._rollback.latest
        if self._candidate is None and latest > (self._good or 0):
            self._candidate = latest
        self._rollback.protect(self._good, self._candidate, self._rollback.continued_at)

    def _judge(self, engine: Engine) -> None:
        now, trial = engine.state.iteration, self.journal.trial
        trouble = self._lookout.trouble(engine, is_trial=trial is not None)
        trouble = trouble or self._damage(engine) or self._stall(now)
        if trouble is not None:
            self._go_back(engine, trouble)
        elif trial is None:
            self._challenge(engine)
            is_due = self._candidate is not None and now >= self._candidate + _PROVEN
            if is_due and self._lookout.has_learnt(engine):
                self._good, self._candidate = self._candidate, None
        elif trial.rival is None:
            self._follow_trial(engine, trial)
        elif now >= trial.until:
            self._compare(engine, trial, self._lookout.mean_loss(trial.rival.since))
        elif self._has_ended(engine):
            self._compare(engine, trial, inf)

    def _has_ended(self, engine: Engine) -> bool:
        """Whether for good. After another `terminate`, a restart goes on with the trial."""
        if engine.last_event_name != Events.COMPLETED:
            return False
        is_finished = not engine.should_terminate or Run(engine).plan.is_finished
        return is_finished or self._rollback.has_stopped_early()

    def _follow_trial(self, engine: Engine, trial: Trial) -> None:
        now, has_ended = engine.state.iteration, self._has_ended(engine)
        if trial.number and (trouble := self._lookout.standstill(since=trial.remedy.after)):
            self._go_back(engine, trouble, is_fatal=True)
        if self._skips_in_vain(trial.remedy, now, has_ended=has_ended):
            evidence = "The loss does not come down while the updates are dropped."
            self._go_back(engine, trial.trouble._replace(evidence=evidence, noticed=now))
        if has_ended or now >= max(trial.until, self._skipped_at + MARGIN):
            loss = self._lookout.mean_loss(now - MARGIN)
            # No rate has worked before, and one just short of diverging is seldom good.
            if trial.remedy.rate < 1 and not trial.remedy.after and isfinite(loss):
                rival = Rival(trial.remedy, loss, now - MARGIN)
                self._halve(engine, replace(trial, until=now, rival=rival))
            self._adopt(engine, trial)

    def _challenge(self, engine: Engine) -> None:
        """A run that may be harmed, and has not diverged, is the rival of its remedy."""
        now, lookout, settled = engine.state.iteration, self._lookout, self.journal.settled
        if (stretch := lookout.bad_stretch(engine, settled)) and stretch.last:
            evidence = "The loss is up, after data on which the model has not beaten a constant."
            trouble = Trouble(evidence, stretch.first, now, inf)
            after = self._within_call(self._checkpoint_before(trouble))
            last = stretch.last + self._window - 1
            if after is not None and after < stretch.first and last < now:
                remedy = Remedy(after, skipped=[(stretch.first, last)], has_end=True)
                rival = Rival(Remedy(after), (lookout.mean_loss(last) + stretch.level) / 2, last)
                self._try(engine, Trial(trouble, remedy, 0, now, rival), _described(trouble))
        is_early = not (self._good or self._continued_at or lookout.signals.is_final)
        if (stuck := lookout.standstill(settled)) and is_early and not lookout.has_learnt(engine):
            rival = Rival(Remedy(0), lookout.mean_loss(now - MARGIN), now - MARGIN)
            self._try(engine, Trial(stuck, Remedy(0, rate=0.5), 0, now, rival), _described(stuck))

    def _compare(self, engine: Engine, trial: Trial, loss: float) -> None:
        remedy, rival = trial.remedy, trial.rival
        assert rival is not None
        if rival.is_beaten_by(loss) and self._lookout.has_learnt(engine):
            if remedy.skipped:
                self._adopt(engine, trial)
                return
            self._halve(engine, replace(trial, rival=Rival(remedy, loss, rival.since)))
        if rival.remedy.rate == 1 > remedy.rate > _LOWEST_GUESS:
            self._halve(engine, trial)
        self._news = self._adopt(engine, replace(trial, remedy=rival.remedy))
        self._rollback.abandon_run(engine, remedy.after)

    def _halve(self, engine: Engine, trial: Trial) -> NoReturn:
        what = f"At iteration {engine.state.iteration}: A lower rate may do better."
        self._try(engine, replace(trial, remedy=Remedy(0, rate=trial.remedy.rate / 2)), what)

    def _skips_in_vain(self, remedy: Remedy, now: int, *, has_ended: bool) -> bool:
        if not remedy.skipped or remedy.covers(self._skipped_at):
            return False
        is_spent = self._skipped_at + self._window > remedy.skipped[-1][0] + LONGEST_SKIP
        return is_spent or (has_ended and self._skipped_at + self._window > now)

    def _damage(self, engine: Engine) -> Trouble | None:
        """A weight that few samples use may be damaged long before a loss shows it."""
        if self._sound_at is None:
            return None
        if has_sound_weights(engine):
            self._sound_at = engine.state.iteration
            return None
        evidence = "A weight is NaN, or too large to square."
        return Trouble(evidence, self._sound_at + 1, engine.state.iteration, inf)

    def _note_drop(self, step: Step) -> None:
        earlier = self._dropped.pop(step.name, [])
        if step.skip_reason == "non_finite" and not self._is_skipping():
            self._dropped[step.name] = [*earlier, step.iteration]

    def _stall(self, now: int) -> Trouble | None:
        """A damaged weight may be finite, and so may the loss, while no gradient is."""
        began = [dropped[0] for dropped in self._dropped.values() if len(dropped) >= _STALLED]
        return Trouble("The gradients stay NaN or Inf.", min(began), now, inf) if began else None

    def _adopt(self, engine: Engine, trial: Trial) -> str:
        remedy, began = replace(trial.remedy, settles=trial.until), trial.trouble.began
        self._write(Journal([*self.journal.adopted, remedy]))
        way = f"going on from iteration {remedy.after} {remedy}."
        code = "recovered"
        message = f"The run has got past the trouble of iteration {began}, by {way}"
        if remedy.limit < inf:
            message += f" The last update that it has dropped is that of {self._skipped_at}."
        elif trial.rival is not None and remedy.rate == 1 and not remedy.skipped:
            code = "no_remedy"
            message = f"No remedy does better than the run as it was. It is {way}"
        report(self, engine, "recover", Incident(code, engine.state.iteration, message))
        return message

    def _checkpoint_before(self, trouble: Trouble) -> int:
        sound_at = inf if self._sound_at is None else self._sound_at
        last = min(trouble.began - self._window - 1, sound_at)
        return max([self._good or 0, *(at for at in self._rollback.saved() if at <= last)])

    def _within_call(self, iteration: int) -> int | None:
        """The first checkpoint from this one on that is of the latest call of `run`, if any is.

        An earlier one lacks what the script has done between the calls. The call's own start is in
        memory, unless the process has been restarted.
        """
        if not self._continued_at or iteration > self._continued_at:
            return iteration
        first = self._continued_at + (self._rollback.continued_at != self._continued_at)
        return min((at for at in self._rollback.saved() if at >= first), default=None)

    def _go_back(
        self, engine: Engine, trouble: Trouble, *, is_fatal: bool = False, can_skip: bool = True
    ) -> None:
        """With `is_fatal`, even the checkpoint that was tried may be from after the harm."""
        trial = self.journal.trial
        if trial is None:
            first, remedy, number = trouble, Remedy(self._checkpoint_before(trouble)), 0
        elif trial.rival is not None:
            self._compare(engine, trial, inf)
            return
        else:
            skipped_at = self._skipped_at if can_skip and not is_fatal else None
            remedy = next_remedy(trial.remedy, trouble, self._window, skipped_at)
            remedy.after = min(remedy.after, self._good or 0) if is_fatal else remedy.after
            first, number = trial.trouble, trial.number + 1
        after = self._within_call(remedy.after)
        is_barred = after is None or (self._continued_at and after >= first.began)
        if after is None or number >= self.tries:
            after = self._continued_at if after is None else after
            self._write(self.journal.up_to(after))
            good = f" The newest checkpoint is the good one, of iteration {after}." * (after > 0)
            why = _BARRED if is_barred else f"None of {self.tries} remedies has helped.{good}"
            self._give_up(engine, f"{_described(trouble)} {why}", after)
        remedy.after = after
        until = max(first.noticed + MARGIN, trouble.noticed + MARGIN, STANDSTILL_SHOWS)
        self._try(engine, Trial(first, remedy, number, until), _described(trouble))

    def _try(self, engine: Engine, trial: Trial, what: str) -> NoReturn:
        after = trial.remedy.after
        self._write(replace(self.journal.up_to(after), trial=trial))
        self._news = f"{what} Going back to iteration {after}, to try it {trial.remedy}."
        report(self, engine, "recover", Incident("rollback", engine.state.iteration, self._news))
        self._rollback.abandon_run(engine, after)

    def _give_up(self, engine: Engine, what: str, after: int) -> NoReturn:
        own = (doctor for doctor in Run(engine).handlers(Doctor) if doctor is not self._lookout)
        reports = [doctor.final_report() for doctor in own] or [
            "Attach a Doctor to look for the cause."
        ]
        message = f"{what}\n{reports[0]}"
        report(self, engine, "recover", Incident("gave_up", engine.state.iteration, message))
        self._rollback.abandon_run(engine, after, RuntimeError(f"Recover gives up. {message}"))

    def _pass_over(self) -> None:
        if (trial := self.journal.trial) is not None:
            evidence = "The updates of this step function cannot be dropped."
            trouble = trial.trouble._replace(evidence=evidence)
            self._go_back(self.require_engine(), trouble, can_skip=False)

    def _write(self, journal: Journal) -> None:
        self.journal = journal
        self._rollback.write(_FILE, stored(journal))


def _described(trouble: Trouble) -> str:
    return f"At iteration {trouble.noticed}: {trouble.evidence} It began at {trouble.began}."
