"""Every event that this library adds to an engine."""

from typing import Any

from ignite.engine import Engine, EventEnum


class StepEvents(EventEnum):
    """The events inside a training step. During each, `engine.state.step` is the `Step`.

    A window is the micro-batches that make one update: without gradient accumulation, one batch.
    These are ordinary Ignite events. A filter counts each network's firings apart.

    Attributes:
        STEP_STARTED: Each batch, before the forward pass.
        LOSS_COMPLETED: Each batch, before the backward pass.
        BATCH_ACCUMULATED: Each batch, after the backward pass. Gradients are partial and scaled.
        BACKWARD_COMPLETED: Once per window. Gradients are the true ones: unscaled, unclipped.
        UPDATE_STARTED: Once per window, before `optimizer.step()`.
        UPDATE_COMPLETED: Once per window, after `optimizer.step()`.
        UPDATE_SKIPPED: In place of the last three, when a window is dropped.

    Examples:
        >>> @trainer.on(StepEvents.BACKWARD_COMPLETED(every=4))
        ... def report(engine):
        ...     print(engine.state.step.name, engine.state.iteration)
        >>> _ = trainer.run(loader)
        model 4
    """

    # Ignite compares events by member name, and MONAI has a BACKWARD_COMPLETED of its own. So each
    # public name is an alias of a member whose name nobody else uses.
    TB_EXT_STEP_STARTED = STEP_STARTED = "tb_ext_step_started"
    TB_EXT_LOSS_COMPLETED = LOSS_COMPLETED = "tb_ext_loss_completed"
    TB_EXT_BATCH_ACCUMULATED = BATCH_ACCUMULATED = "tb_ext_batch_accumulated"
    TB_EXT_BACKWARD_COMPLETED = BACKWARD_COMPLETED = "tb_ext_backward_completed"
    TB_EXT_UPDATE_STARTED = UPDATE_STARTED = "tb_ext_update_started"
    TB_EXT_UPDATE_COMPLETED = UPDATE_COMPLETED = "tb_ext_update_completed"
    TB_EXT_UPDATE_SKIPPED = UPDATE_SKIPPED = "tb_ext_update_skipped"


class PhaseEvents(EventEnum):
    """The events of `Phases`. During each, `engine.state.phase` is the `Phase`.

    A filter goes by `engine.state.phase_number`, which counts from 1.

    Attributes:
        PHASE_STARTED: Before the phase's first epoch, with its data and optimizer in place. As a
            run resumes, it fires again for each phase so far, in order.
        PHASE_COMPLETED: After the phase's last epoch, and your own handlers on that.
    """

    TB_EXT_PHASE_STARTED = PHASE_STARTED = "tb_ext_phase_started"
    TB_EXT_PHASE_COMPLETED = PHASE_COMPLETED = "tb_ext_phase_completed"


class RunEvents(EventEnum):
    """The events that pass between a trainer and its evaluators. See `Run`.

    Attributes:
        EVALUATION_STARTED: On a trainer, when one of its evaluators is about to start.
        MODES_CHANGED: On a trainer, when an evaluator's handlers have set other modes than before.
        EVALUATION_ENDING: On a trainer, between an evaluator's last batch and its handlers.
        EVALUATION_COMPLETED: On a trainer, when one of its evaluators has completed.
        TRAINING_COMPLETED: On a trainer and on its evaluators, when training ends in any way but
            an exception.
        FAILING: When an exception is about to end the engine's run.
        RETURNING: Last of all, whenever `run` returns or raises. A trainer's evaluators get its
            own too. Remove hooks here.
        STATE_PRESERVED: As a `preserve_state` block of this engine begins.
        METRICS_REPORTED: On an evaluator, while its `state.metrics` are those of `Run.report`.
        TRAINED_IN_HANDLER: After a handler of the script's has made a backward pass.
    """

    TB_EXT_EVALUATION_STARTED = EVALUATION_STARTED = "tb_ext_evaluation_started"
    TB_EXT_MODES_CHANGED = MODES_CHANGED = "tb_ext_modes_changed"
    TB_EXT_EVALUATION_ENDING = EVALUATION_ENDING = "tb_ext_evaluation_ending"
    TB_EXT_EVALUATION_COMPLETED = EVALUATION_COMPLETED = "tb_ext_evaluation_completed"
    TB_EXT_TRAINING_COMPLETED = TRAINING_COMPLETED = "tb_ext_training_completed"
    TB_EXT_FAILING = FAILING = "tb_ext_failing"
    TB_EXT_RETURNING = RETURNING = "tb_ext_returning"
    TB_EXT_STATE_PRESERVED = STATE_PRESERVED = "tb_ext_state_preserved"
    TB_EXT_METRICS_REPORTED = METRICS_REPORTED = "tb_ext_metrics_reported"
    TB_EXT_TRAINED_IN_HANDLER = TRAINED_IN_HANDLER = "tb_ext_trained_in_handler"


HOW_TO_GET: dict[Any, str] = {
    **dict.fromkeys(
        StepEvents,
        "No optimizer was found in the step function. Attach StepEventsAdapter(model, optimizer), "
        "or build the trainer with create_trainer().",
    ),
    **dict.fromkeys(PhaseEvents, "Attach Phases."),
}


# Ignite's filters read an event's count from an attribute of the state. The table of these
# attributes is shared by the whole process, so all step events use one, set before each firing.
STEP_COUNT = "step_event_count"

# What this library keeps on `engine.state`.
OWN_STATE = (
    STEP_COUNT,
    "step",
    "inputs",
    "model_output",
    "phase",
    "phase_number",
    "smoothed",
)


def register_events(engine: Engine) -> None:
    if not engine.has_registered_events(StepEvents.STEP_STARTED):
        engine.register_events(*StepEvents, event_to_attr=dict.fromkeys(StepEvents, STEP_COUNT))
        by_number = dict.fromkeys(PhaseEvents, "phase_number")
        engine.register_events(*PhaseEvents, event_to_attr=by_number)
        engine.register_events(*RunEvents, event_to_attr=dict.fromkeys(RunEvents, "iteration"))
