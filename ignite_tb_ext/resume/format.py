"""The names in a checkpoint. Users' files hold them, so no change of the code may change them.

A new name needs a new `FORMAT_VERSION`, a migration, and a fixture in `tests/released`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# A number marks the version that added a name. Each `load_state_dict` takes the states that lack
# one, since Ignite's `Checkpoint` may hold those too.
FORMAT_VERSION = 3

UNKNOWN_ARGUMENTS = "?"  # in `script`, for a handler that cannot be compared

_NETWORK = "counts skipped scale"
_DOCTOR = "findings signals intake due suspicions inspector examined_at"
_GRADIENT_OBSERVER = "due served"

# By class, the keys of each built-in handler's `state_dict`.
TRAINING_STATE = {
    "Stepper": f"{_NETWORK} unit weighting checked drift",  # 2: unit; 3: the last three
    "EMA": "weights buffers count",  # 2
    "Microbatches": "size cache",  # 2; 3: cache
    "Schedule": "scheduler kind updates",  # 2; 3: the last two
    "StepEventsAdapter": f"{_NETWORK} unit weighting checked drift not_own habits",  # 3: from unit
    "GradientAccumulation": "windows",
    "MixedPrecision": "scales masters before",  # 3: before
    "Phases": "number optimizers weights",
    "Recover": "before good candidate sound_at skipped_at dropped adopted",  # 3
    "SkipSpikes": "before counts recent peaks streak non_finite samples",  # 3
    "SkipNonFinite": "in_a_row before",
    "WeightAveraging": "weights buffers count epoch refitted",
}
OBSERVER_STATE = {
    "ActivationStats": "due",
    "Doctor": _DOCTOR,  # 2, 3: the last two
    "EpochTable": "history curves",
    "GradientHistograms": _GRADIENT_OBSERVER,
    "GradientNoiseScale": f"{_GRADIENT_OBSERVER} open averages",
    "GradientStats": _GRADIENT_OBSERVER,
    "KeepBest": "reference waited evaluated_at",  # 3
    "LayerMaps": f"{_GRADIENT_OBSERVER} histories",  # 2
    "LivePlot": "history curves points stride",
    "Lookout": _DOCTOR,  # 3
    "LossLogger": "curves all_due updates_due",  # 2: updates_due
    "ModelArtifact": "entry moment evaluated_at",
    "ModelGraph": "logged",
    "PredictionTable": "waiting",
    "Throughput": "tokens",  # 3
    "UpdateRatios": _GRADIENT_OBSERVER,
    "Validate": "passes batches phase due",  # 2: due
}


def keyed(objects: Iterable[Any], *, named: bool = True) -> dict[str, Any]:
    """The objects under `<class>/<number>`, with a handler's `name` or `only` between."""
    seen: Counter[str] = Counter()
    found = {}
    for value in objects:
        name = getattr(value, "name", None) or getattr(value, "only", None)
        kind = type(value).__name__ + (f"/{name}" if named and isinstance(name, str) else "")
        found[f"{kind}/{seen[kind]}"] = value
        seen[kind] += 1
    return found


def unused_keys(handlers: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[str]:
    """What the file holds and nothing takes, apart from the state of an observer that is gone."""
    for key, state in saved.items():
        kind = key.partition("/")[0]
        if key not in handlers and kind not in OBSERVER_STATE:
            yield key
        elif known := (TRAINING_STATE | OBSERVER_STATE).get(kind):
            yield from (f"{key}/{name}" for name in state if name not in known.split())
