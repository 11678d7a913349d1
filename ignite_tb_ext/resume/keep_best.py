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
from ignite_tb_ext._distributed.replicas import Replicas
from ignite_tb_ext._folders import folder_at
from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext._torch.outputs import numbers_among
from ignite_tb_ext.control.averaging.average import Average
from ignite_tb_ext.control.averaging.weight_averaging import WeightAveraging
from ignite_tb_ext.core import Handler, Run, RunEvents, Stage
from ignite_tb_ext.engine.evaluators import adopt_evaluator
from ignite_tb_ext.engine.exported import exported_weights
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.network import networks, require_networks
from ignite_tb_ext.engine.ranks import require_on_all, with_all_ranks
from ignite_tb_ext.resume import kept_file
from ignite_tb_ext.resume.kept_file import FILE, resolved
from ignite_tb_ext.resume.model_state import load_weights, require_match
from ignite_tb_ext.resume.scored_copy import ScoredCopy, may_swap_weights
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
        self._early: tuple[nn.Module, Any] | None = None  # a model's weights as they were scored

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
        self.listen(engine, RunEvents.EVALUATION_STARTED, self._watch, when=lambda _: self._scored)
        self.listen(
            engine, Events.ITERATION_COMPLETED, self._note_modes, when=lambda _: self._scored
        )
        self.listen(engine, RunEvents.RETURNING, self.unregister)
        self.listen(engine, RunEvents.EVALUATION_ENDING, self._copy_early)
        self.listen(engine, RunEvents.EVALUATION_COMPLETED, self._judge, Stage.MEASURE)
        self.listen(engine, Events.TERMINATE, self._announce, Stage.REPORT)

    def unregister(self, engine: Engine) -> None:
        self._early = None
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
        if (average := self._average(engine)) is not None:
            return average.network.model
        found = [network.model for network in require_networks(engine, self)]
        used = {p for model in models_used_by(evaluator) for p in model.parameters()}
        found = found if len(found) == 1 else [m for m in found if used & set(m.parameters())]
        if len(found) != 1:
            names = ", ".join(repr(network.name) for network in networks(engine))
            raise ValueError(f"KeepBest cannot tell which of {names} to keep. Pass model=.")
        return found[0]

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
        assert self._scored is not None
        self._scored.start()

    def _ending_evaluator(self, engine: Engine) -> Engine | None:
        """The evaluator that this goes by, unless it is another one whose run ends."""
        run = Run(engine)
        evaluator = self.evaluator or run.evaluator
        return evaluator if run.latest_evaluator is evaluator else None

    def _copy_early(self, engine: Engine) -> None:
        """A sharded model is left out: gathering needs all ranks, and their handlers may differ."""
        model, evaluator = self._kept, self._ending_evaluator(engine)
        if model is None or evaluator is None:
            return
        is_plain = self._average(engine) is None and not Replicas(model).sharded
        name = Run(evaluator).loss_metric if self.metric == "loss" else self.metric
        if is_plain and may_swap_weights(evaluator, name):
            self._early = model, _exported(engine, model)

    def _judge(self, engine: Engine) -> None:
        early = self._early
        self.unregister(engine)
        run, evaluator = Run(engine), self._ending_evaluator(engine)
        if evaluator is None:
            return
        if not Run(evaluator).is_validation or self._waits_for_average(engine, evaluator):
            return
        if self._scored is not None:
            self._kept, self._scored = self._scored.model(), None
        with with_all_ranks(self, engine, run.iteration):  # it says so if only some have evaluated
            score = Group.world().gathered(self._score_of(evaluator))[0]
        sign = 1 if self.mode == "min" else -1
        value = sign * score if math.isfinite(score) else math.inf
        if value < (math.inf if self.score is None else sign * self.score):
            self._keep(
                engine, evaluator, score, early[1] if early and early[0] is self._kept else None
            )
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

    def _keep(self, engine: Engine, evaluator: Engine, score: float, weights: Any) -> None:
        assert self._kept is not None
        run, average = Run(engine), self._average(engine)
        notes: dict[str, Any] = {
            **numbers_among(evaluator.state.metrics),
            "iteration": run.iteration,
        }
        notes |= {"epoch": run.epoch, "metric": self.metric, "mode": self.mode, "score": score}
        if weights is None:
            weights = _exported(engine, self._kept) if average is None else average.exported()
        writer = {"name": kept_file.run_name(engine), "origin": self._origin}
        try:
            self._ranks.from_first(lambda: kept_file.write(self._folder, weights, notes, writer))
            self.notes = notes
        except Exception as error:
            subject = f"KeepBest could not save iteration {run.iteration}; the earlier best stays"
            self.warn_of_error(subject, os_error_in(error))


def _exported(engine: Engine, model: nn.Module) -> Any:
    network = next((n for n in networks(engine) if unwrap(n.model) is unwrap(model)), None)
    return exported_weights(unwrap(model), network)
