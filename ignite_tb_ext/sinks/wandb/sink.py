"""Records in a Weights & Biases run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite.handlers.wandb_logger import WandBLogger

from ignite_tb_ext._checks import import_extra
from ignite_tb_ext._torch.distributed import rank
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.records import ConfigRecord, FileRecord, GraphRecord, Record
from ignite_tb_ext.sinks.sink import DEFAULT_PENDING_BYTES, Sink
from ignite_tb_ext.sinks.wandb import compat
from ignite_tb_ext.sinks.wandb.values import AXIS, InHistory, artifact_of, key_of, value_of


class WandbSink(Sink):
    """Writes to a W&B run. Needs `wandb`.

    What is logged at one iteration shares a row, whose `iteration` is the axis of its charts.
    The sink never finishes the run. When you do, it first writes all that it has, and closes.
    It wraps the run's private `_log`, so that its rows never make W&B drop those that you log
    with `step=`.

    Args:
        run: What `wandb.init()` returned, or Ignite's `WandBLogger`. By default the active run.
            With several ranks, only rank 0 needs one.
        max_pending_bytes: As for `Sink`.

    Examples:
        >>> import wandb
        >>> with wandb.init(mode="disabled") as run:
        ...     Monitor(WandbSink(run)).attach(trainer)
        ...     _ = trainer.run(loader)
    """

    def __init__(self, run: Any = None, *, max_pending_bytes: int = DEFAULT_PENDING_BYTES) -> None:
        super().__init__(max_pending_bytes=max_pending_bytes)
        wandb = import_extra("wandb", "WandbSink")
        if run is None or isinstance(run, WandBLogger):  # which logs to the active run
            run = wandb.run
        if not isinstance(run, wandb.Run | None):
            raise TypeError(
                f"run must be a W&B run or Ignite's WandBLogger, got {run!r}. Pass what "
                "wandb.init(project=...) returns."
            )
        self.run: Any = run
        self._row: dict[str, InHistory] = {}
        self._row_step = 0
        self._charted: set[str] = set()
        self._configured: set[str] = set()
        if rank() != 0:
            return
        if run is None or compat.is_finished(run):
            problem = "none is active" if run is None else "this one is finished"
            raise RuntimeError(f"WandbSink needs a run, and {problem}. Call wandb.init() first.")
        if not run.disabled:
            self._join(run)

    def write(self, record: Record) -> None:
        if self.run.disabled:
            return
        if isinstance(record, ConfigRecord):
            self._configure(record.value)
        elif isinstance(record, FileRecord):
            self._upload(record.value)
        elif isinstance(record, GraphRecord):  # W&B cannot draw it, but keeps the run's files
            Path(self.run.dir, "graph.pb").write_bytes(record.value)
        elif isinstance(record, InHistory):
            key = key_of(record)
            if record.step != self._row_step or key in self._row:
                self.commit()
            if key not in self._charted:  # key by key, to leave the user's own charts alone
                self.run.define_metric(key, step_metric=AXIS)
                self._charted.add(key)
            self._row[key], self._row_step = record, record.step

    def commit(self) -> None:
        row, self._row = self._row, {}
        if row:
            self._log(row)

    def __repr__(self) -> str:
        return f"WandbSink({'' if self.run is None else repr(self.run.id)})"

    def _join(self, run: Any) -> None:
        run.define_metric(AXIS, hidden=True)
        compat.before_finish(run, self.close)
        compat.keep_stepped_rows(run)

    def _log(self, row: dict[str, InHistory]) -> None:
        try:
            values = {key: value_of(record) for key, record in row.items()}
            # Not as W&B's `step`: it would drop a late row, and a resumed trainer's first ones.
            self.run.log({**values, AXIS: self._row_step})
        except Exception as error:
            if len(row) == 1:
                self.dropped += 1
                self.delivery.warnings.report(
                    f"{self!r} could not write {next(iter(row))!r}", error
                )
                return
            for key, record in row.items():  # lose only the record that raised
                self._log({key: record})

    def _configure(self, config: Mapping[str, Any]) -> None:
        """What `wandb.init(config=…)` or a sweep has set stays, and ours goes beside it."""
        theirs = {k: v for k, v in dict(self.run.config).items() if k not in self._configured}
        ours = {key: value for key, value in config.items() if key not in theirs}
        differing = {key: value for key, value in config.items() if theirs.get(key, value) != value}
        if differing:
            ours["observed"] = {**differing, **ours.get("observed", {})}
        self.run.config.update(ours, allow_val_change=True)
        self._configured.update(ours)

    def _upload(self, artifact: Artifact) -> None:
        made = artifact_of(artifact, self.run.id)
        if artifact.kind == "dataset":
            compat.log_as_input(self.run, made)
        else:
            self.run.log_artifact(made)

    def _refuse_closed(self) -> None:
        if self.run is not None and compat.is_finished(self.run):
            raise RuntimeError(
                f"{self!r} is closed, because its run is finished. Train inside the run's `with` "
                "block, or call wandb.init() again and make a new sink."
            )
        super()._refuse_closed()


class ArtifactSink(WandbSink):
    """For one artifact, which is written at once and adds no row: it leaves the run as it is."""

    def _join(self, run: Any) -> None:
        pass
