"""The model that a run made."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from torch import nn

from ignite_tb_ext import _compat
from ignite_tb_ext._checks import require_engine
from ignite_tb_ext._distributed import rank, whole
from ignite_tb_ext.engine.attachments import attachments
from ignite_tb_ext.engine.batches import map_tensors
from ignite_tb_ext.engine.modules import named_models, unwrap
from ignite_tb_ext.engine.network import models_of
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.observe.checkpoint_watch import CheckpointWatch
from ignite_tb_ext.observe.end_of_training import EndOfTraining
from ignite_tb_ext.observe.observer import Observer
from ignite_tb_ext.sinks.files import Artifact, StrPath, checked_labels, existing, files_in
from ignite_tb_ext.sinks.plain import plain
from ignite_tb_ext.sinks.sink import SinkGroup, Sinks
from ignite_tb_ext.sinks.wandb import ArtifactSink

_TAG = "artifacts/model"


class ModelArtifact(Observer):
    """Records the model when training completes. Tag: `artifacts/model`.

    In W&B it is an artifact of type `model`. In TensorBoard it is a note of where the file is.
    Its metadata has the `iteration`, the `epoch` and the metrics of the moment at which the file
    was saved: the evaluator's by their names, and the trainer's too, as `train/<metric>` where a
    name is taken. If the evaluator's are of an earlier iteration, `evaluated_at` is that.

    Args:
        sink: A sink, or a list of them.
        checkpoint: An Ignite `Checkpoint` or `ModelCheckpoint`, on whichever engine. Its best file
            is recorded, or its last if it has no score. Without one, each network's `state_dict`
            is saved as `<network>.pt`. A module in this place is taken for `model`.
        model: What to save without a checkpoint, in place of the engine's networks: a module, or
            a dict of them.
        evaluator: Whose metrics to note. By default the one that gives the checkpoint its score,
            else the one that a `Validate` runs.
        name: By default `run-<id>-model`, after the W&B run. It is made legal.
        metadata: Your own notes, as a dict.
        description: Free text.

    Examples:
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
        checkpoint: Checkpoint | nn.Module | None = None,
        *,
        model: nn.Module | Mapping[str, nn.Module] | None = None,
        evaluator: Engine | None = None,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(sink)
        if isinstance(checkpoint, nn.Module) and model is None:
            checkpoint, model = None, checkpoint
        self._watch = None if checkpoint is None else CheckpointWatch(checkpoint)
        if checkpoint is not None and model is not None:
            raise ValueError("ModelArtifact records a checkpoint or a model. Pass one of the two.")
        if evaluator is not None:
            require_engine("evaluator", evaluator)
        self.checkpoint = None if self._watch is None else self._watch.checkpoint
        self.model = None if model is None else named_models(model)
        self.evaluator = evaluator
        self.name = name
        self.metadata = checked_labels(name, metadata, description)
        self.description = description
        self._end = EndOfTraining(self, self._contained(self.observe))
        self._by_default = True
        self._moment: dict[str, Any] = {}  # of the saving of the checkpoint's file
        self._unrecorded = False
        self._evaluated_at: int | None = None
        self._on_evaluator, self._on_checkpoint = ExitStack(), ExitStack()  # what to undo

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if self.checkpoint is None and not self._models():
            raise RuntimeError(
                "ModelArtifact cannot tell what to record. Pass Ignite's Checkpoint, or model=."
            )

    def unregister(self, engine: Engine) -> None:
        self._end._move_to(None)
        self._on_evaluator.close()
        self._on_checkpoint.close()

    def observe(self, engine: Engine) -> None:
        trainer = self._trainer()
        if self._watch is None:
            self._save(trainer)
            return
        self._note_saving(self._watch)
        if rank() != 0:
            return
        if self._watch.entry is None and self._by_default:
            self._faults.warn(
                "unsaved",
                "ModelArtifact has nothing to record: its Checkpoint has saved no file. Add that "
                "to an engine, as in trainer.add_event_handler(Events.COMPLETED, checkpoint).",
            )
        elif self._unrecorded:
            self._unrecorded = False
            path = existing(self._watch.checkpoint.last_checkpoint or "")
            self._record(trainer, path, self._moment, temporary=False)

    def state_dict(self) -> dict[str, Any]:
        """The metrics that go with the checkpoint's file."""
        entry = self._watch and self._watch.state()
        return {"entry": entry, "moment": dict(self._moment), "evaluated_at": self._evaluated_at}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._watch is not None:
            self._watch.restore(state["entry"])
        self._moment = dict(state["moment"])
        self._evaluated_at = state["evaluated_at"]

    def _prepare(self, engine: Engine) -> None:
        self._end._move_to(self._trainer() if self._by_default else None)
        self._on_evaluator.close()
        if len(evaluators := self._evaluators()) == 1:
            handle = evaluators[0].add_event_handler(Events.EPOCH_STARTED, self._note_evaluation)
            self._on_evaluator.callback(handle.remove)

    def _note_evaluation(self) -> None:
        if self._engine is not None:
            self._evaluated_at = self._trainer().state.iteration

    def _is_evaluator(self, engine: Engine) -> bool:
        is_other = self._engine is not None and engine is not self._trainer()
        return is_other and self.evaluator in (None, engine)

    def _schedule(self, engine: Engine, event: Any) -> None:
        self._by_default = event is None
        if (watch := self._watch) is not None:
            # Looking, and not listening for its event: it may be on an engine that is unknown here.
            moments = Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.COMPLETED
            note = self._contained(lambda _: self._note_saving(watch))
            self.listen(engine, moments, note, Stage.REPORT, when=lambda _: watch.has_saved())
            self._on_checkpoint.enter_context(watch.hearing_scores(self._is_evaluator))
        if event is not None:
            super()._schedule(engine, event)
        self._prepare(engine)

    def _trainer(self) -> Engine:
        engine = self._require_engine()
        return attachments(engine).trainer or engine

    def _models(self) -> dict[str, nn.Module]:
        return self.model or models_of(self._require_engine())

    def _note_saving(self, watch: CheckpointWatch) -> None:
        if not watch.has_saved():
            return
        is_new = watch.catch_up()
        self._unrecorded = watch.entry is not None
        if is_new:
            self._moment = self._present(self._trainer(), watch.earned)
            if watch.checkpoint.score_function is not None:
                self._moment.setdefault("score", plain(watch.entry.priority))

    def _evaluators(self) -> list[Engine]:
        """Those whose metrics may go with the file; several if there is no telling."""
        trainer = self._trainer()
        for chosen in (self.evaluator, self._engine):
            if chosen is not None and chosen is not trainer:
                return [chosen]
        known = [
            (each._tie_break(), evaluator)
            for each in attachments(trainer).handlers
            if each is not self and isinstance(evaluator := getattr(each, "evaluator", 0), Engine)
        ]
        saving = [e for _, e in known if self.checkpoint and e.has_event_handler(self.checkpoint)]
        first = min((kind for kind, _ in known), default=None)
        return list(dict.fromkeys(saving or [each for kind, each in known if kind == first]))

    def _present(self, trainer: Engine, earned: Mapping[str, Any] | None = None) -> dict[str, Any]:
        moment = {"iteration": trainer.state.iteration, "epoch": trainer.state.epoch}
        evaluators = self._evaluators() if earned is None else []
        if len(evaluators) == 1:
            earned = evaluators[0].state.metrics
            if earned and self._evaluated_at not in (None, trainer.state.iteration):
                moment["evaluated_at"] = self._evaluated_at or 0
        elif evaluators:
            self._faults.warn(
                "evaluators",
                "ModelArtifact notes no evaluator's metrics, since there are several. Pass the "
                "one that you mean as evaluator=.",
            )
        for prefix, metrics in (("valid", earned or {}), ("train", trainer.state.metrics)):
            for name, value in metrics.items():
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

    Examples:
        >>> torch.save(model.state_dict(), "final.pt")
        >>> log_model("final.pt", metadata={"accuracy": 0.9}, sink=sink)
        >>> list(sink.files["artifacts/model"][0][1].files)
        ['final.pt']
    """
    metadata = checked_labels(name, metadata, description)
    if rank() == 0:
        found = existing(path)
        artifact = Artifact(found, files_in(found), "model", name, metadata, description)
        SinkGroup(ArtifactSink() if sink is None else sink)._artifact(_TAG, artifact, 0)


def _state_of(model: nn.Module) -> dict[str, Any]:
    """Whole tensors on the CPU, under names that do not depend on wrappers. A collective."""
    state = unwrap(model).state_dict()
    for name in list(state):  # in place, which keeps the layers' versions that go with it
        value = map_tensors(state.pop(name), whole)
        if rank() == 0:
            state[name.replace(_compat.COMPILED_PREFIX, "")] = map_tensors(value, torch.Tensor.cpu)
    return state
