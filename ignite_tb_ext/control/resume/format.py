"""The names in a checkpoint. Users' files hold them, so no change of the code may change them.

A new name needs a new `FORMAT_VERSION`, a migration, and a fixture in `tests/released`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# A number marks the version that added a name. Each `load_state_dict` takes the states that lack
# one, since Ignite's `Checkpoint` may hold those too.
FORMAT_VERSION = 3

UNKNOWN_ARGUMENTS = "?"  # in `script`, for a handler that cannot be compared

_NETWORK = "counts skipped scale"
_GRADIENT_OBSERVER = "due served"

# By class, the keys of each built-in handler's `state_dict`.
TRAINING_STATE = {
    "Stepper": f"{_NETWORK} unit",  # 2: unit
    "EMA": "weights buffers count",  # 2
    "Microbatches": "size",  # 2
    "Schedule": "scheduler",  # 2
    "StepEventsAdapter": _NETWORK,
    "GradientAccumulation": "windows",
    "MixedPrecision": "scales masters before",  # 3: before
    "Phases": "number optimizers weights",
    "SkipNonFinite": "in_a_row before",
    "WeightAveraging": "weights buffers count epoch refitted",
}
OBSERVER_STATE = {
    "ActivationStats": "due",
    "Doctor": "findings signals intake due suspicions inspector",  # 2: inspector
    "EpochTable": "history curves",
    "GradientHistograms": _GRADIENT_OBSERVER,
    "GradientNoiseScale": f"{_GRADIENT_OBSERVER} open averages",
    "GradientStats": _GRADIENT_OBSERVER,
    "LayerMaps": f"{_GRADIENT_OBSERVER} histories",  # 2
    "LivePlot": "history curves points stride",
    "LossLogger": "curves all_due updates_due",  # 2: updates_due
    "ModelArtifact": "entry moment evaluated_at",
    "ModelGraph": "logged",
    "PredictionTable": "waiting",
    "UpdateRatios": _GRADIENT_OBSERVER,
    "Validate": "passes batches phase due",  # 2: due
}
# The keys of the records inside those, by where they are. `*` is any name or index.
INNER_STATE = {
    "GradientAccumulation windows *": (
        "size loss_scale can_lower_scale check_finite batches total divisor losses gradients "
        "weights"  # 2
    ),
    "MixedPrecision scales *": "value clean_updates skips_in_a_row",
    "Doctor intake": "unread evaluations",
    "Doctor signals": (
        "iteration losses networks validation timings origin "
        "fits beats_guessing is_surrogate epochs is_final"  # 2
    ),
    "Doctor inspector": "found memory obstacles next",  # 2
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
# Some files hold the state of a handler on an evaluator under a second key, or only under that.
_SECOND_KEY = re.compile(r"EndOfTraining/(\w+)")
# The classes whose arguments version 2 shows in `script` as later versions do.
_DESCRIBED_ALIKE = re.compile(
    r"Gradient(Accumulation|Clipping)|MixedPrecision|SkipNonFinite|WeightDecay|OneCycle|Phases"
    r"|Microbatches|Mixup|FreezeLayers|ResetState|Schedule|EMA|EarlyStopping|EMAHandler"
    r"|\w+(Loss|LR|Scheduler)"
)


def migrate(saved: dict[str, Any]) -> None:
    """Give a checkpoint that has been read what later versions have added around the handlers."""
    if saved["format_version"] < 2:
        saved |= {"outside": {}, "next_handler": None, "finished": False}
        saved["own"] |= {"found": {}, "frozen_base": {}, "script": None, "unsaved": []}
        saved["own"]["unreplicated"]["outside"] = {}
        for carried in saved["own"]["carried"].values():
            carried["off_cpu"] = []
    if saved["format_version"] < 3:
        _migrate_to_3(saved, saved["own"])


def _migrate_to_3(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Version 2 holds samples and may hold secrets, which must not pass into later checkpoints."""
    own |= {"identity": None, "logs": {}, "interrupted": None}
    if handler := saved.pop("next_handler"):
        remaining = [f"{handler} {stage}" for stage in ("CONTROL", "MEASURE")]
        own["interrupted"] = {"event": "EPOCH_COMPLETED", "remaining": remaining}
    for key, state in own["handlers"].items():
        if key.startswith("Doctor/") and (inspector := state.get("inspector")):
            notes = inspector["memory"].items()
            inspector["memory"] = {k: v for k, v in notes if not k.startswith("samples ")}
    for label, text in (own["script"] or {}).items():
        is_call = label.isidentifier() and isinstance(text, str)
        if is_call and not _DESCRIBED_ALIKE.fullmatch(label):
            own["script"][label] = UNKNOWN_ARGUMENTS


def keyed(objects: Iterable[Any], *, named: bool = True) -> dict[str, Any]:
    """Under `<class>/<number>`, or for a handler with a `name` or `only`, with that between."""
    seen: Counter[str] = Counter()
    found = {}
    for value in objects:
        name = getattr(value, "name", None) or getattr(value, "only", None)
        kind = type(value).__name__ + (f"/{name}" if named and isinstance(name, str) else "")
        found[f"{kind}/{seen[kind]}"] = value
        seen[kind] += 1
    return found


def states_for(handlers: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved state of each handler that has one, by its key."""
    states = {key: saved[key] for key in handlers if key in saved}
    for second, state in saved.items():
        if match := _SECOND_KEY.match(second):
            for key, handler in handlers.items():
                is_its = f"{match[0]} {getattr(handler, 'tag', '')}/predictions/" in second
                if is_its and key not in states:
                    states[key] = state
                    break
    return states


def unused_keys(handlers: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[str]:
    """What the file holds and nothing takes, apart from the state of an observer that is gone."""
    for key, state in saved.items():
        kind = key.partition("/")[0]
        if key not in handlers and kind not in OBSERVER_STATE and not _SECOND_KEY.match(key):
            yield key
        elif known := (TRAINING_STATE | OBSERVER_STATE).get(kind):
            yield from (f"{key}/{name}" for name in state if name not in known.split())
