"""The names in a checkpoint. Users' files hold them, so no change of the code may change them.

A new name needs a new `FORMAT_VERSION`, a migration, and a fixture in `tests/released`.
`keys.py` there lists those in each handler's state.

Notes:
    - `checkpoint-<iteration>.pt` is a dict that `torch.load(weights_only=True)` reads. It is
      written under another name, synced and renamed. A number in brackets is the `format_version`
      that added a key. Version 1 has no record of its script, so edits go unreported.
    - `iteration`, `epoch` and `batches_into_epoch` say where the run was. `place` is `"in_epoch"`;
      `"end_of_epoch"`, whose handlers are yet to run; or `"between_epochs"`. `finished` (2) says
      whether the run had ended. `epoch_length` is that of the moment, and `given_epoch_length` as
      `run` was given it. `call` (3) counts the script's calls of `run`, from 1.
    - By network name: `models` has its `state_dict`, without the prefixes of DDP and
      `torch.compile`; `optimizers` a list of `state_dict`s; and `outside` (2) the tensors that its
      optimizers hold beside the model's.
    - `ranks` has, for each process: `handlers`, `extra`, `found` (2; objects with a `state_dict`),
      `changes` (3; all other state, by paths such as `model.1.queue`), `flags` (3; what is frozen),
      `script` (2), `frozen_base` (2; checksums), `unreplicated` (networks that not all ranks
      share), `adapters`, `metrics`, `metric_values`, `user_keys`, `data`, `random`, `ends_epoch`
      (3), `identity` (3; sums over the data), `logs` (3; which run of each log folder) and
      `interrupted` (3; the handlers that had yet to run), `added` (3; those that came or went in
      mid-run), `max_epochs` (3; as given and now), `layouts` (3; the class and groups of optimizers
      that the run has changed, at its start and now), `last_output` (3; the numbers in the step's,
      encoded as `changes` are), `unchanged` (3; the optimizers' settings that the run has left
      alone, and whether a handler of `STARTED` reaches them), `found_parts` (3; the texts, sets and
      deques that have changed in `found`, encoded) and `lost_sums`
      (3; the names of what a trainer's metrics held, and is not stored).
    - `checkpoint-<iteration>.json` holds the `losses` that followed and, once the run has
      `completed`, the handlers that have logged its end. A checkpoint resumes without it. One that
      has a `checkpoint-<iteration>.keep` beside it is never pruned.
    - Under FSDP2, sharded tensors are in `checkpoint-<iteration>.shards`, in the format of
      `torch.distributed.checkpoint`. In the `.pt` file, each is a dict whose `sharded_tensor` is
      its key there.
    - With master weights, `models` holds the fp16 model. The fp32 values are under
      `["ranks"][0]["handlers"]["MixedPrecision/0"]["masters"]`, by network name.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

FORMAT_VERSION = 3

UNKNOWN_ARGUMENTS = "?"  # in `script`, for a handler that cannot be compared

# The handlers whose state training does not need, so that a script may leave them out.
_OBSERVERS = frozenset({
    "ActivationStats", "Doctor", "EpochTable", "GradientHistograms", "GradientNoiseScale",
    "GradientStats", "KeepBest", "LayerMaps", "LivePlot", "Lookout", "LossLogger", "ModelArtifact",
    "ModelGraph", "PredictionTable", "Throughput", "UpdateRatios", "Validate",
})  # fmt: skip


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
    gone = (key for key in saved if key not in handlers)
    return (key for key in gone if key.partition("/")[0] not in _OBSERVERS)
