"""The model that a run made."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from torch import nn

from ignite_tb_ext import _compat
from ignite_tb_ext._distributed import rank, whole
from ignite_tb_ext.engine.batches import map_tensors
from ignite_tb_ext.engine.handler import attachments
from ignite_tb_ext.engine.modules import named_models, unwrap
from ignite_tb_ext.engine.network import models_of
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.observe.end_of_training import EndOfTraining
from ignite_tb_ext.observe.observer import Observer
from ignite_tb_ext.sinks.files import Artifact, StrPath, checked_labels, existing, files_in
from ignite_tb_ext.sinks.plain import plain
from ignite_tb_ext.sinks.sink import SinkGroup, Sinks
from ignite_tb_ext.sinks.wandb import WandbSink

_TAG = "artifacts/model"


class ModelArtifact(Observer):
    """Records the model when training completes. Tag: `artifacts/model`.

    In W&B it is an artifact of type `model`. In TensorBoard it is a note of where the file is.
    Its metadata has the `iteration`, the `epoch` and the metrics of the moment at which the file
    was saved: the evaluator's by their names, and the trainer's too, as `train/<metric>` where a
    name is taken.

    Args:
        sink: A sink, or a list of them.
        checkpoint: An Ignite `Checkpoint` or `ModelCheckpoint`, on whichever engine. Its best file
            is recorded, or its last if it has no score. Without one, each network's `state_dict`
            is saved as `<network>.pt`.
        model: What to save without a checkpoint, in place of the engine's networks: a module, or
            a dict of them.
        evaluator: Whose metrics to note. By default the one that a `Validate` runs.
        name: By default `run-<id>-model`, after the W&B run. It is made legal.
        metadata: Your own notes, as a dict.
        description: Free text.

    Example:
        >>> Validate(evaluator, loader).attach(trainer)
        >>> ModelArtifact(sink).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [(_, artifact)] = sink.files["artifacts/model"]
        >>> list(artifact.files), list(artifact.metadata)
        (['model.pt'], ['iteration', 'epoch', 'loss'])
    """

    def __init__(
        self,
        sink: Sinks,
        checkpoint: Checkpoint | None = None,
        *,
        model: nn.Module | Mapping[str, nn.Module] | None = None,
        evaluator: Engine | None = None,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(sink)
        if checkpoint is not None:
            _check_checkpoint(checkpoint, model)
        if evaluator is not None and not isinstance(evaluator, Engine):
            raise TypeError(f"evaluator must be an Ignite Engine, got {type(evaluator).__name__}.")
        self.checkpoint = checkpoint
        self.model = None if model is None else named_models(model)
        self.evaluator = evaluator
        self.name = name
        self.metadata = checked_labels(name, metadata, description)
        self.description = description
        self._end = EndOfTraining(self, self._contained(self.observe))
        self._by_default = True
        self._entry: Any = None  # the checkpoint's own note of the file to record
        self._moment: dict[str, Any] = {}  # of the saving of that file
        self._restored: list[Any] | None = None
        self._unrecorded = False

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if self.checkpoint is None and not self._models():
            raise RuntimeError(
                "ModelArtifact cannot tell what to record. Pass Ignite's Checkpoint, or model=."
            )

    def unregister(self, engine: Engine) -> None:
        self._end.follow(None)

    def observe(self, engine: Engine) -> None:
        trainer = self._trainer()
        if self.checkpoint is None:
            self._save(trainer)
            return
        self._note_saving(trainer)
        if rank() != 0:
            return
        if self._entry is None and self._by_default:
            self._faults.warn(
                "unsaved",
                "ModelArtifact has nothing to record: its Checkpoint has saved no file. Add that "
                "to an engine, as in trainer.add_event_handler(Events.COMPLETED, checkpoint).",
            )
        elif self._unrecorded:
            self._unrecorded = False
            path = existing(self.checkpoint.last_checkpoint or "")
            self._record(trainer, path, self._moment, temporary=False)

    def state_dict(self) -> dict[str, Any]:
        """The metrics that go with the checkpoint's file."""
        entry = None if self._entry is None else plain(list(self._entry))
        return {"entry": entry or self._restored, "moment": dict(self._moment)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._entry, self._restored, self._moment = None, state["entry"], dict(state["moment"])

    def _prepare(self, engine: Engine) -> None:
        self._end.follow(self._trainer() if self._by_default else None)

    def _schedule(self, engine: Engine, event: Any) -> None:
        self._by_default = event is None
        if self.checkpoint is not None:
            # Looking, and not listening for its event: it may be on an engine that is unknown here.
            moments = Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.COMPLETED
            note = self._contained(lambda _: self._note_saving(self._trainer()))
            self.listen(engine, moments, note, Stage.REPORT, when=lambda _: self._has_saved())
        if event is not None:
            super()._schedule(engine, event)
        self._prepare(engine)

    def _trainer(self) -> Engine:
        engine = self._require_engine()
        return attachments(engine).trainer or engine

    def _models(self) -> dict[str, nn.Module]:
        return self.model or models_of(self._require_engine())

    def _has_saved(self) -> bool:
        return (
            self.checkpoint is not None and _compat.best_saved(self.checkpoint) is not self._entry
        )

    def _note_saving(self, trainer: Engine) -> None:
        if self.checkpoint is None or not self._has_saved():
            return
        before = self.state_dict()["entry"] if self._entry is None else None
        self._entry = _compat.best_saved(self.checkpoint)
        self._unrecorded = self._entry is not None
        if self._entry is not None and plain(list(self._entry)) != before:  # else it was resumed
            self._moment = self._present(trainer)
            if self.checkpoint.score_function is not None:
                self._moment.setdefault("score", plain(self._entry.priority))

    def _present(self, trainer: Engine) -> dict[str, Any]:
        handlers = sorted(attachments(trainer).handlers, key=lambda each: each._tie_break())
        own = None if self._engine is trainer else self._engine
        known = [self.evaluator, own, *(getattr(each, "evaluator", None) for each in handlers)]
        evaluator = next((each for each in known if isinstance(each, Engine)), None)
        moment = {"iteration": trainer.state.iteration, "epoch": trainer.state.epoch}
        for prefix, engine in (("valid", evaluator), ("train", trainer)):
            for name, value in engine.state.metrics.items() if engine else ():
                moment[f"{prefix}/{name}" if name in moment else str(name)] = plain(value)
        return moment

    def _save(self, trainer: Engine) -> None:
        states = {name: _state_of(model) for name, model in self._models().items()}
        if rank() != 0:
            return
        folder = Path(tempfile.mkdtemp(prefix="ignite_tb_ext-"))
        try:
            for name, state in states.items():
                torch.save(state, folder / f"{name.replace('/', '_')}.pt")
            self._record(trainer, folder, self._present(trainer), temporary=True)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _record(
        self, trainer: Engine, path: Path, moment: Mapping[str, Any], *, temporary: bool
    ) -> None:
        metadata = {**moment, **self.metadata}
        files = files_in(path)
        artifact = Artifact(path, files, "model", self.name, metadata, self.description, temporary)
        if temporary:
            weakref.finalize(artifact, shutil.rmtree, path, ignore_errors=True)
        self.sink._artifact(_TAG, artifact, trainer.state.iteration)


def log_model(
    path: StrPath,
    name: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    description: str | None = None,
    *,
    sink: Sinks | None = None,
) -> None:
    """Record a saved model, a file or a folder. `sink` is by default the active W&B run.

    Example:
        >>> torch.save(model.state_dict(), "final.pt")
        >>> log_model("final.pt", metadata={"accuracy": 0.9}, sink=sink)
        >>> list(sink.files["artifacts/model"][0][1].files)
        ['final.pt']
    """
    metadata = checked_labels(name, metadata, description)
    if rank() == 0:
        found = existing(path)
        artifact = Artifact(found, files_in(found), "model", name, metadata, description)
        SinkGroup(WandbSink() if sink is None else sink)._artifact(_TAG, artifact, 0)


def _check_checkpoint(checkpoint: Any, model: Any) -> None:
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(
            f"checkpoint must be Ignite's Checkpoint, got {type(checkpoint).__name__}. A module "
            "goes in model=; for a file that you saved yourself, call log_model(path)."
        )
    if not isinstance(checkpoint.save_handler, DiskSaver):
        raise ValueError(
            "ModelArtifact cannot find the files of this Checkpoint's save_handler. Give it a "
            "folder or a DiskSaver."
        )
    if model is not None:
        raise ValueError("ModelArtifact records a checkpoint or a model. Pass one of the two.")


def _state_of(model: nn.Module) -> dict[str, Any]:
    """Whole tensors on the CPU, under names that do not depend on wrappers. A collective."""
    state = unwrap(model).state_dict()
    for name in list(state):  # in place, which keeps the layers' versions that go with it
        value = map_tensors(state.pop(name), whole)
        if rank() == 0:
            state[re.sub(r"(^|\.)_orig_mod\.", r"\1", name)] = map_tensors(value, torch.Tensor.cpu)
    return state
