"""All that is known of earlier releases' checkpoints. Each is brought up to today's format."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ignite.engine import Engine
from ignite.handlers import EMAHandler
from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import own_buffers, own_parameters
from ignite_tb_ext._torch.modules import named_modules
from ignite_tb_ext.resume.format import UNKNOWN_ARGUMENTS, keyed
from ignite_tb_ext.resume.found_objects import FoundObjects
from ignite_tb_ext.resume.search import covered_in, saved_networks
from ignite_tb_ext.state.encoding import encoded
from ignite_tb_ext.state.slots import paths_of
from ignite_tb_ext.state.walk import Node

# The classes whose arguments version 2 shows in `script` as later versions do.
_DESCRIBED_ALIKE = re.compile(
    r"Gradient(Accumulation|Clipping)|MixedPrecision|SkipNonFinite|WeightDecay|OneCycle|Phases"
    r"|Microbatches|Mixup|FreezeLayers|ResetState|Schedule|EMA|EarlyStopping|EMAHandler"
    r"|\w+(Loss|LR|Scheduler)"
)


def migrate(saved: dict[str, Any], engine: Engine, nodes: list[Node]) -> None:
    """`nodes` are the trainer's state, in which the older versions' keys are looked for."""
    if saved["format_version"] < 2:
        _to_version_2(saved, saved["own"])
    if saved["format_version"] < 3:
        _to_version_3(saved, saved["own"])
        _name_by_paths(saved["own"], engine, nodes)


def _to_version_2(saved: dict[str, Any], own: dict[str, Any]) -> None:
    saved |= {"outside": {}, "next_handler": None, "finished": False}
    own |= {"found": {}, "frozen_base": {}, "script": None, "unsaved": []}
    own["unreplicated"]["outside"] = {}
    for carried in own["carried"].values():
        carried["off_cpu"] = []
    # A handler on an evaluator had a second key, and a table at times only that.
    handlers = own["handlers"]
    seconds = {key: handlers.pop(key) for key in list(handlers) if key.startswith("EndOfTraining/")}
    tables = (state for key, state in seconds.items() if "/PredictionTable " in key)
    for number, state in enumerate(tables):
        handlers.setdefault(f"PredictionTable/{number}", state)


def _to_version_3(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """Version 2 holds samples and may hold secrets, which must not pass into later checkpoints."""
    own |= {"identity": None, "logs": {}, "interrupted": None, "ends_epoch": False}
    if handler := saved.pop("next_handler"):
        remaining = [f"{handler} {stage}" for stage in ("CONTROL", "MEASURE")]
        own["interrupted"] = {"event": "EPOCH_COMPLETED", "remaining": remaining}
    script = own["script"] or {}
    schedulers = [label.split("/")[1] for label in script if label.startswith("last_epoch of Sch")]
    for key, state in own["handlers"].items():
        if key.startswith("Doctor/") and (inspector := state.get("inspector")):
            inspector |= {"memory": _typed(inspector["memory"]), "occasions": inspector["next"][0]}
        elif key.startswith("Schedule/") and len(set(schedulers)) == 1:
            state["kind"] = schedulers[0]
    for label, text in script.items():
        is_call = label.isidentifier() and isinstance(text, str)
        if is_call and not _DESCRIBED_ALIKE.fullmatch(label):
            script[label] = UNKNOWN_ARGUMENTS


def _typed(notes: dict[str, Any]) -> dict[str, Any]:
    """The doctor's memory had keys such as `"lags critic"` and `"scale differs"`."""
    memory: dict[str, Any] = {}
    for key, value in notes.items():
        kind, _, network = key.partition(" ")
        if kind in ("schedule", "waiting", "lags", "trained"):
            memory.setdefault(kind, {})[network] = value
        elif kind != "samples":
            memory[key.replace(" ", "_")] = value
    return memory


def _name_by_paths(own: dict[str, Any], engine: Engine, nodes: list[Node]) -> None:
    """Version 2 numbered the objects of each class, and kept modules apart from all else."""
    found, changes = own["found"], dict[str, Any]()
    paths = {id(node.value): path for path, node in paths_of(nodes).items()}
    models = {network.name: network.model for network in saved_networks(engine)}
    for name in own["carried"].keys() & models.keys():
        changes |= dict(_changes_of(models[name], paths, {}, own["carried"][name]))
    for key, module in _modules_beside(engine, nodes).items():
        if state := found.pop(key, None):
            weights = state if key.startswith("EMAHandler/") else state["weights"]
            trained = (n for n, p in module.named_parameters() if id(p) in covered_in(engine))
            weights = {**weights, **dict.fromkeys(trained)}  # those are in `outside`
            changes |= dict(_changes_of(module, paths, weights, state.get("carried")))
    seen: Counter[str] = Counter()
    own["found"] = {}
    for key, value in FoundObjects(paths_of(nodes)).by_key.items():
        seen[kind := type(value).__name__] += 1
        if (state := found.get(f"{kind}/{seen[kind] - 1}")) is not None:
            own["found"][key] = state
            if (set_value := state.pop("engine_value", None)) is not None:
                changes[f"state.{value.param_name}"] = (
                    value.param_name,
                    encoded(set_value, bool),
                    True,
                )
    own |= {"changes": changes, "flags": own.pop("carried")}


def _modules_beside(engine: Engine, nodes: list[Node]) -> dict[str, nn.Module]:
    """Losses, modules that the optimizers train beside the models, and Ignite's averages."""
    found = saved_networks(engine)
    in_models = {p for network in found for p in network.model.parameters()}
    trained = {p for network in found for p in network.parameters.values()} - in_models
    modules = [
        node.value
        for node in nodes
        if node.kind == "module" and not (node.parent and node.parent.kind == "module")
        if any(node.value is n.task.loss_fn for n in found) or trained & {*node.value.parameters()}
    ]
    averages = keyed(node.value for node in nodes if type(node.value) is EMAHandler)
    return keyed(modules, named=False) | {key: ema.ema_model for key, ema in averages.items()}


def _changes_of(
    model: nn.Module, paths: dict[int, str], weights: dict[str, Any], carried: Any
) -> Iterator[tuple[str, Any]]:
    for name, module in named_modules(model).items():
        registered = {**own_parameters(module), **own_buffers(module)}
        values = {key: weights.get(f"{name}.{key}".lstrip(".")) for key in registered}
        values = {key: value for key, value in values.items() if value is not None}
        for key, value in (values | (carried["modules"].get(name, {}) if carried else {})).items():
            stored = encoded(value, lambda _, key=key, known=registered: key in known)  # type: ignore[misc]
            is_placed = isinstance(value, Tensor) and getattr(module, key, None) is not None
            if type(stored) is tuple and (not is_placed or f"{name}.{key}" in _off_cpu(carried)):
                stored = _on_device(stored)
            yield f"{paths[id(module)]}.{key}", (key, stored, True)


def _off_cpu(carried: Any) -> list[str]:
    return list(carried["off_cpu"]) if carried else []


def _on_device(stored: Any) -> Any:
    """Version 2 sent every tensor that had no place yet to the model's device."""
    if type(stored) is not tuple:
        return stored
    kind, contents, is_original = stored
    if isinstance(contents, dict):
        contents = {key: _on_device(item) for key, item in contents.items()}
    elif isinstance(contents, list):
        contents = list(map(_on_device, contents))
    return "device tensor" if kind == "tensor" else kind, contents, is_original
