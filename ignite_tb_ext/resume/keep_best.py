"""The best weights of a run, and early stopping."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from ignite.engine import Engine, Events
from torch import nn
from tqdm import tqdm

from ignite_tb_ext._checks import (
    optional_count,
    optional_engine,
    optional_module,
    positive_number,
)
from ignite_tb_ext._distributed.groups import Group, rank
from ignite_tb_ext._distributed.host_group import HostGroup, os_error_in
from ignite_tb_ext._folders import folder_at
from ignite_tb_ext._torch.outputs import numbers_among
from ignite_tb_ext.control.averaging.average import Average
from ignite_tb_ext.control.averaging.weight_averaging import WeightAveraging
from ignite_tb_ext.core import Handler, Run, RunEvents, Stage
from ignite_tb_ext.engine.evaluators import adopt_evaluator, validating_evaluator
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.ranks import require_evaluation_on_all, require_on_all, with_all_ranks
from ignite_tb_ext.resume import kept_file
from ignite_tb_ext.resume.kept_file import FILE, resolved
from ignite_tb_ext.resume.model_state import load_weights, require_match
from ignite_tb_ext.resume.scored_copy import ScoredCopy, evaluated_part
from ignite_tb_ext.resume.scored_weights import ScoredWeights, exported
from ignite_tb_ext.state.fields import Stateful, saved


class KeepBest(Handler, Stateful):
    """Keeps the weights with the best validation metric in `<directory>/best.pt`.

    The file is a plain `state_dict`, which `torch.load` opens without this library. It is replaced
    whole or not at all. A value that is NaN or infinite is never the best, and of equal ones the
    first stays. A new run renames the file of an earlier one to `earlier-1.pt`, and so on. A branch
    needs a directory of its own, and so does each `KeepBest`.

    Args:
        directory: A path, or an fsspec URL such as `s3://bucket/run/best`.
        metric: One of the evaluator's. For `ema_<metric>`, the weights are the `EMA`'s.
        mode: Whether `"min"` or `"max"` is best. A loss needs none.
        patience: End the run after so many validations in a row without an improvement.
        min_delta: For `patience`, the least change that is an improvement.
        evaluator: By default the trainer's main one, or the only one that its handlers run.
        model: Whose weights to keep. By default the network that the evaluator runs, or its copy.
        storage_options: For fsspec, such as `{"endpoint_url": ...}`.

    Attributes:
        path: The file's path or URL.
        notes: The `iteration`, the `epoch` and the metrics that go with it. Empty if there is none.

    Notes:
        - If the evaluator's handlers swap other weights in for its batches, such as an average or a
          schedule-free optimizer's, the file has those. It also has what a handler then fits for a
          score of its own, such as a temperature. Do not swap inside the evaluator's step.
        - On an unchanged step, the parameters of a loss such as ArcFace are left out, unless the
          evaluator's step uses it. To keep them, pass `model=nn.ModuleList([model, loss_fn])`. If
          that step runs several trained modules, each key starts with its variable's name.
        - With several ranks all must evaluate, or it raises. Rank 0's value counts.

    Examples:
        >>> best = KeepBest("runs/first/best", "loss", patience=3)
        >>> best.attach(trainer)
        >>> Validate(evaluator, loader).attach(trainer)
        >>> _ = trainer.run(loader, max_epochs=2)
        >>> best.notes["epoch"], list(torch.load(best.path))
        (2, ['weight', 'bias'])
        >>> best.load()
    """

    needs_networks = spans_runs = True

    _reference: float | None = saved(None)  # the latest improvement, as a value to minimise
    _waited: int = saved(0)
    _evaluated_at: int | None = saved(None)
    _origin: str | None = saved(None)  # the first `run_name`, since the folder may be moved

    def __init__(
        self,
        directory: str | os.PathLike[str],
        metric: str = "loss",
        *,
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        evaluator: Engine | None = None,
        model: nn.Module | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder = folder_at("directory", directory, storage_options)
        if not isinstance(metric, str):
            raise TypeError(f"metric must be a metric's name, such as 'accuracy', got {metric!r}.")
        if mode not in ("min", "max") and (mode is not None or not metric.lower().endswith("loss")):
            raise ValueError(
                f"Say whether a low or a high {metric!r} is best: mode='min' or 'max'."
            )
        self.directory, self.metric, self.mode = self._folder.location, metric, mode or "min"
        self.patience = optional_count("patience", patience)
        self.min_delta = positive_number("min_delta", min_delta, or_zero=True)
        self.evaluator = optional_engine("evaluator", evaluator)
        self.model = optional_module("model", model)
        location = self.directory
        self.path = location / FILE if isinstance(location, Path) else f"{location}/{FILE}"
        self.notes: dict[str, Any] = {}
        self._ranks, self._kept = HostGroup(), self.model
        self._scored: ScoredCopy | None = None
        self._weights: ScoredWeights | None = None

    @property
    def score(self) -> float | None:
        """The metric of the weights in the file."""
        return self.notes.get("score")

    @property
    def has_stopped(self) -> bool:
        """Whether the `patience` is spent."""
        return self.patience is not None and self._waited >= self.patience

    def load(self, model: nn.Module | None = None) -> None:
        """Put the best weights into the model that they are of, or into this one.

        With several ranks, all must call it.
        """
        target = self._kept if model is None else model
        if target is None:
            raise RuntimeError("KeepBest has seen no run, and so no model. Call load(model).")
        weights = self._ranks.from_first(lambda: kept_file.read(self._folder))
        if weights is None:
            raise FileNotFoundError(
                f"{self._folder.address(FILE)} does not exist: no validation has given a finite "
                f"{self.metric!r} yet. Train until one has."
            )
        require_match("the one that is to be loaded", target, weights, ())
        load_weights(target, weights)
        self.notes = kept_file.notes_of(weights)

    @contextmanager
    def file(self) -> Iterator[Path]:
        """The file on this machine: of a URL, a copy that lasts for the block."""
        with self._folder.reading(FILE) as path:
            yield path

    def register(self, engine: Engine) -> None:
        self.listen(engine, Events.STARTED, self._start, Stage.REPORT)
        self.listen(engine, RunEvents.EVALUATION_STARTED, self._watch)
        self.listen(
            engine, Events.ITERATION_COMPLETED, self._note_modes, when=lambda _: self._scored
        )
        self.listen(engine, RunEvents.RETURNING, self.unregister)
        self.listen(engine, RunEvents.EVALUATION_ENDING, self._copy_early)
        self.listen(engine, RunEvents.EVALUATION_COMPLETED, self._judge, Stage.MEASURE)
        self.listen(engine, Events.TERMINATE, self._announce, Stage.REPORT)

    def unregister(self, engine: Engine) -> None:
        if self._weights is not None:
            self._weights.stop()
        self._weights = None
        if self._scored is not None:
            self._scored.stop()

    def prepare_run(self, engine: Engine) -> None:
        adopt_evaluator(self, engine)

    def check(self, engine: Engine) -> None:
        evaluator = self.evaluator or Run(engine).evaluator
        if evaluator is None:
            raise ValueError(
                "KeepBest cannot tell which engine validates. Attach it to the trainer, and pass "
                "evaluator= or attach Validate."
            )
        others = (other for other in Run(engine).handlers(KeepBest) if other is not self)
        if resolved(self.directory) in (resolved(other.directory) for other in others):
            raise ValueError(
                f"Two KeepBest handlers would write the same file in {self._folder}. Give each a "
                "directory of its own."
            )
        self._kept = self._network_of(engine, evaluator) if self.model is None else self.model
        if self.model is None and self._average(engine) is None:
            self._scored = ScoredCopy(self._kept, engine, evaluator)
        require_on_all(self, engine, Group.world())
        self._ranks.from_first(lambda: kept_file.require_writable(self._folder))
        if engine.state.iteration:
            self._start(engine)

    def _network_of(self, engine: Engine, evaluator: Engine) -> nn.Module:
        average = self._average(engine)
        found = require_networks(engine, self) if average is None else [average.network]
        used = {p for model in models_used_by(evaluator) for p in model.parameters()}
        found = found if len(found) == 1 else [n for n in found if used & {*n.model.parameters()}]
        if len(found) != 1:
            names = ", ".join(repr(network.name) for network in networks(engine))
            raise ValueError(f"KeepBest cannot tell which of {names} to keep. Pass model=.")
        return evaluated_part(found[0], evaluator) if found[0].is_found else found[0].model

    def _note_modes(self, engine: Engine) -> None:
        assert self._scored is not None
        self._scored.note_modes(engine)

    def _average(self, engine: Engine) -> Average | None:
        found = (a for a in Run(engine).handlers(Average) if getattr(a, "evaluate", True))
        return next((a for a in found if self.metric.startswith(a.metric_prefix)), None)

    def _start(self, engine: Engine) -> None:
        """The file may be ahead of the checkpoint that is resumed, so it has its own score."""
        goal = self.metric, self.mode
        self.notes = self._ranks.from_first(
            lambda: kept_file.claim(self._folder, engine, goal, self._origin)
        )
        self._origin = self._origin or kept_file.run_name(engine)
        if self.has_stopped:
            engine.terminate()

    def _watch(self, engine: Engine) -> None:
        if (evaluator := validating_evaluator(self, engine)) is None:
            return
        assert self._kept is not None
        self.unregister(engine)
        require_evaluation_on_all(self, Group.world())
        if self._scored is not None:
            self._scored.start()
        if self._average(engine) is None:
            name = Run(evaluator).loss_metric if self.metric == "loss" else self.metric
            self._weights = ScoredWeights(self._kept, engine, evaluator, name)

    def _copy_early(self, engine: Engine) -> None:
        if self._weights is not None and validating_evaluator(self, engine):
            self._weights.after_last_batch()

    def _judge(self, engine: Engine) -> None:
        run, evaluator = Run(engine), validating_evaluator(self, engine)
        if evaluator is None:
            return
        scored = self._weights
        self.unregister(engine)
        if self._waits_for_average(engine, evaluator):
            return
        if self._scored is not None:
            self._kept, self._scored = self._scored.model(), None
        with with_all_ranks(self, engine, run.iteration):
            score = Group.world().gathered(self._score_of(evaluator))[0]
        sign = 1 if self.mode == "min" else -1
        value = sign * score if math.isfinite(score) else math.inf
        if value < (math.inf if self.score is None else sign * self.score):
            self._keep(engine, evaluator, score, scored)
        if value < (math.inf if self._reference is None else self._reference - self.min_delta):
            self._reference, self._waited = value, 0
        elif self._evaluated_at != run.iteration:  # a restart may repeat an evaluation
            self._waited += 1
        self._evaluated_at = run.iteration
        if self.has_stopped:
            engine.terminate()

    def _waits_for_average(self, engine: Engine, evaluator: Engine) -> bool:
        """`WeightAveraging` has metrics only in some epochs."""
        average = self._average(engine)
        if not isinstance(average, WeightAveraging) or average.evaluator is not evaluator:
            return False
        return not any(name.startswith(average.metric_prefix) for name in evaluator.state.metrics)

    def _announce(self, engine: Engine) -> None:
        if self.has_stopped and rank() == 0:
            tqdm.write(f"KeepBest: no better {self.metric} in {self._waited} validations; stopped.")

    def _score_of(self, evaluator: Engine) -> float:
        scores, loss = numbers_among(evaluator.state.metrics), Run(evaluator).loss_metric
        prefix = self.metric.removesuffix("loss")
        name = self.metric if self.metric in scores or prefix == self.metric else prefix + loss
        if name not in scores:
            raise ValueError(
                f"KeepBest goes by {self.metric!r}, but the evaluator's metrics that are single "
                f"numbers are {list(scores)}. Pass one of those."
            )
        return scores[name]

    def _keep(
        self, engine: Engine, evaluator: Engine, score: float, scored: ScoredWeights | None
    ) -> None:
        assert self._kept is not None
        run, average = Run(engine), self._average(engine)
        notes: dict[str, Any] = {
            **numbers_among(evaluator.state.metrics),
            "iteration": run.iteration,
        }
        notes |= {"epoch": run.epoch, "metric": self.metric, "mode": self.mode, "score": score}
        if average is not None:
            weights = average.exported(self._kept if self.model is None else None)
        elif scored is not None and scored.model is self._kept:
            weights = scored.weights()
        else:
            weights = exported(engine, self._kept)
        writer = {"name": kept_file.run_name(engine), "origin": self._origin}
        try:
            self._ranks.from_first(lambda: kept_file.write(self._folder, weights, notes, writer))
            self.notes = notes
        except Exception as error:
            subject = f"KeepBest could not save iteration {run.iteration}; the earlier best stays"
            self.warn_of_error(subject, os_error_in(error))
