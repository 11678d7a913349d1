"""The names in the handlers' saved state. Users' files hold them, so none may change.

A number marks the format that added a name. Each `load_state_dict` takes the states that lack one,
since Ignite's `Checkpoint` may hold those too.
"""

_NETWORK = "counts skipped scale"
_DOCTOR = "findings signals intake due suspicions inspector examined_at"
_GRADIENT_OBSERVER = "due served"

# By class, the keys of each built-in handler's `state_dict`.
TRAINING_STATE = {
    "Stepper": f"{_NETWORK} unit weighting checked drift",  # 2: unit; 3: the last three
    "EMA": "weights buffers count frozen",  # 2; 3: frozen
    "Microbatches": "size cache",  # 2; 3: cache
    "Schedule": "scheduler kind updates",  # 2; 3: the last two
    # 3: from unit
    "StepEventsAdapter": f"{_NETWORK} unit weighting checked drift not_own habits own_window seen",
    "GradientAccumulation": "windows",
    "MixedPrecision": "scales masters before",  # 3: before
    "Phases": "number optimizers weights",
    "Recover": "before good continued_at candidate sound_at skipped_at dropped adopted",  # 3
    "SkipSpikes": "before counts recent peaks streak non_finite samples scored usual",  # 3
    "SkipNonFinite": "in_a_row before",
    "WeightAveraging": "weights buffers count frozen epoch refitted",  # 3: frozen
}
OBSERVER_STATE = {
    "ActivationStats": "due",
    "Doctor": _DOCTOR,  # 2, 3: the last two
    "EpochTable": "history curves has_rows_in_epochs",  # 3: the last
    "GradientHistograms": _GRADIENT_OBSERVER,
    "GradientNoiseScale": f"{_GRADIENT_OBSERVER} open averages",
    "GradientStats": _GRADIENT_OBSERVER,
    "KeepBest": "reference waited evaluated_at origin",  # 3
    "LayerMaps": f"{_GRADIENT_OBSERVER} histories",  # 2
    "LivePlot": "history curves points stride has_rows_in_epochs",  # 3: the last
    "Lookout": f"{_DOCTOR} followed",  # 3
    "LossLogger": "curves all_due updates_due",  # 2: updates_due
    "ModelArtifact": "entry moment evaluated_at",
    "ModelGraph": "logged",
    "PredictionTable": "waiting",
    "Throughput": "tokens",  # 3
    "UpdateRatios": _GRADIENT_OBSERVER,
    "Validate": "passes batches phase due",  # 2: due
}
# The keys of the records inside those, by where they are. `*` is any name or index.
INNER_STATE = {
    "GradientAccumulation windows *": (
        "size loss_scale can_lower_scale check_finite batches total divisor losses gradients "
        "weights "  # 2
        "summed entries buffers least rank"  # 3
    ),
    "MixedPrecision scales *": "value clean_updates skips_in_a_row",
    "Doctor intake": "unread evaluations rates",  # 3: rates
    "Doctor signals": (
        "iteration losses networks validation timings origin "
        "fits is_surrogate epochs is_final "  # 2, with beats_guessing
        "chances validation_chance restarts is_finite"  # 3
    ),
    "Doctor inspector": "found memory obstacles occasions",  # 2; 3: occasions, in place of next
    "Doctor due": "examination updates activations",  # 3: a tuple before
    "Doctor suspicions": "bad_gradient bad_update hurried",  # 3: a tuple before
    "Doctor signals losses *": (
        "iterations values sizes fresh count first early scale lowest changes"  # 2
    ),
    "Doctor signals networks *": (
        "name prefix dimensions updates activations attempts variety peak_learning_rate "
        "without_gradient with_gradient compiled flat "
        "idle unchanged"  # 2
    ),
    "EpochTable curves *": "total count unread iterations",
    "GradientNoiseScale open *": "squares weight batches window_weight",
    "GradientNoiseScale averages * *": "decay total count",
    "LayerMaps histories *": "layers ends columns stride count",  # 2
    "LivePlot curves *": "total count unread iterations",
    "LossLogger curves *": "total count unread iteration due",
}
TABLE = TRAINING_STATE | OBSERVER_STATE | INNER_STATE
