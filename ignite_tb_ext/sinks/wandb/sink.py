"""Records in a Weights & Biases run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ignite.handlers.wandb_logger import WandBLogger

from ignite_tb_ext._checks import import_extra
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.records import (
    ConfigRecord,
    FileRecord,
    GraphRecord,
    HistogramRecord,
    Record,
)
from ignite_tb_ext.sinks.sink import DEFAULT_PENDING_BYTES, Sink
from ignite_tb_ext.sinks.wandb import compat
from ignite_tb_ext.sinks.wandb.history import History
from ignite_tb_ext.sinks.wandb.run_file_compat import repeat_definitions
from ignite_tb_ext.sinks.wandb.values import InHistory, artifact_of, bytes_in_row, key_of, value_of

_LONGEST_LINE = 10_383_360  # bytes; W&B does not upload a longer row or summary
_HISTORY_KEY = "_ignite_tb_ext"
_OUR_KEYS = "set_by_ignite_tb_ext"


class WandbSink(Sink):
    """Writes to a W&B run. Needs `wandb`.

    What is logged at one iteration shares a row, whose `iteration` is the axis of its charts.
    The sink never finishes the run. When you do, it first writes all that it has, and closes.
    Rows that you log yourself, with `step=` too, and your `define_metric` calls keep their effect.

    Args:
        run: What `wandb.init()` returned, or Ignite's `WandBLogger`. By default the active run.
            With several ranks, only rank 0 needs one.
        max_pending_bytes: As for `Sink`.

    Notes:
        - It also writes all that it has if an exception leaves the run's `with` block. With several
          ranks, call `wandb.init()` on rank 0 only. An offline run cannot be resumed: a resumed
          trainer gets a new run, whose axis goes on from its checkpoint.
        - Offline, W&B keeps table images and artifact files in `WANDB_DATA_DIR`, outside the run's
          folder. To sync from another machine, copy both, to the same paths.
        - What is logged at one iteration shares a row, unless half a second passes between the
          records. W&B's own `_step` only counts rows, so late rows and a resumed trainer's rows are
          kept.
        - W&B uploads no row and no summary of more than 10 MB, which a few thousand histograms
          reach. The sink starts another row, with the same `iteration`, before it has used half of
          that. Histograms that would take the summary beyond the same half are in the history only.
        - Tags are kept, with three exceptions. `iteration`, `_step`, `_runtime`, `_timestamp` and
          `_wandb` become `logged/<tag>`. `*` becomes `×`. The tag of an image, a text or a table
          becomes part of a file's name, so it is cut to 100 bytes, and a `..` or an empty part
          between slashes becomes `_`.
        - `define_metric` holds for names and for patterns, whether you call it before or after the
          sink is made. A `step_metric` of yours takes the place of `iteration` and of `step`. wandb
          0.32 itself applies no pattern's `summary` to a key that has a dot in it.
        - Text is an HTML panel that shows it as typed, a file is an artifact, and the graph is the
          file `graph.pb`, since W&B cannot draw it. A histogram keeps its buckets.
        - W&B drops a row whose `step=` is behind its count of rows, and the sink's rows add to that
          count. So a `step=` of yours is added to its row as `step`. If W&B's count is already past
          it, the row is logged at once by itself, and `step` becomes the axis of its keys. A
          `step=` below an earlier one of yours is dropped as usual.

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
        self._row_bytes = self._summary_bytes = 0
        self._in_summary: set[str] = set()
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
            size = bytes_in_row(key, record)
            is_full = self._row_bytes + size > self._most_bytes
            if record.step != self._row_step or key in self._row or is_full:
                self.commit()
            self._row[key], self._row_step = record, record.step
            self._row_bytes += size

    def commit(self) -> None:
        row, self._row, self._row_bytes = self._row, {}, 0
        if row:
            self._log(row)

    def __repr__(self) -> str:
        return f"WandbSink({'' if self.run is None else repr(self.run.id)})"

    def _forget_held(self) -> None:
        self._row, self._row_bytes = {}, 0

    def _join(self, run: Any) -> None:
        # The other half is for what the user has logged to the same row, or to the summary.
        limit = getattr(run.settings, "x_file_stream_max_line_bytes", None) or _LONGEST_LINE
        self._most_bytes: int = limit // 2
        is_first = _HISTORY_KEY not in vars(run)
        history = self._history = vars(run).setdefault(_HISTORY_KEY, History(run))
        losses = []

        def attempt(use_private_name: Callable[..., None], *arguments: Any, loss: str) -> None:
            try:
                use_private_name(run, *arguments)
            except compat.MISSING:
                losses.append(loss)

        loss = "close the sink before you finish the run, or its last records may be lost"
        attempt(compat.before_finish, self.close, loss=loss)
        if not is_first:
            return
        loss = "a finished run is noticed only when logging to it fails"
        attempt(compat.require_finished_flag, loss=loss)
        loss = "log your own rows without step=, or W&B may drop them"
        attempt(compat.wrap_rows, history.pass_row, loss=loss)
        loss = "call define_metric before anything is logged, and expect only its summary= to hold"
        attempt(compat.wrap_definitions, history.pass_definition, loss=loss)
        if loss not in losses:
            attempt(repeat_definitions, loss="call define_metric after the sink is made")
        if losses:
            self._warn_of_version("; ".join(losses))

    def _warn_of_version(self, consequence: str) -> None:
        version = import_extra("wandb", "WandbSink").__version__
        self.delivery.warnings.warn(
            consequence,
            f"wandb {version} lacks a private name or file that WandbSink uses (it is tested with "
            f"0.32). Logging goes on, but {consequence}.",
        )

    def _log(self, row: dict[str, InHistory]) -> None:
        try:
            values = {key: value_of(record) for key, record in row.items()}
            self._history.log(values, self._row_step)
        except Exception as error:
            if len(row) == 1:
                self.dropped += 1
                self.delivery.warnings.report(
                    f"{self!r} could not write {next(iter(row))!r}", error
                )
                return
            for key, record in row.items():  # lose only the record that raised
                self._log({key: record})
        else:
            self._trim_summary(row)

    def _trim_summary(self, row: dict[str, InHistory]) -> None:
        """The summary has each key's latest value. Histograms stay in it while there is room."""
        for key, record in row.items():
            if isinstance(record, HistogramRecord) and key not in self._in_summary:
                self._summary_bytes += bytes_in_row(key, record)
                if self._summary_bytes <= self._most_bytes:
                    self._in_summary.add(key)
                else:
                    self.run.summary[key] = None  # in wandb 0.28, `del` leaves a histogram in place

    def _configure(self, config: Mapping[str, Any]) -> None:
        """What `wandb.init(config=…)` or a sweep has set stays, and ours goes beside it.

        A resumed run comes back with the earlier start's config, which therefore names our keys.
        """
        present = dict(self.run.config)
        earlier = present.pop(_OUR_KEYS, [])
        theirs = {key: value for key, value in present.items() if key not in earlier}
        ours = {key: value for key, value in config.items() if key not in (*theirs, _OUR_KEYS)}
        differing = {key: value for key, value in config.items() if theirs.get(key, value) != value}
        if differing:
            ours["observed"] = {**differing, **ours.get("observed", {})}
        ours = dict.fromkeys(earlier) | ours  # an entry cannot be removed
        self.run.config.update({**ours, _OUR_KEYS: sorted(ours)}, allow_val_change=True)

    def _upload(self, artifact: Artifact) -> None:
        made = artifact_of(artifact, self.run.id)
        if artifact.kind == "dataset":
            try:
                compat.log_as_input(self.run, made)
                return
            except compat.MISSING:
                self._warn_of_version("a data set is recorded as an output of the run")
        self.run.log_artifact(made)

    def _refuse_closed(self) -> None:
        if self.run is not None and compat.is_finished(self.run):
            raise RuntimeError(
                f"{self!r} is closed, because its run is finished. Train inside the run's `with` "
                "block, or call wandb.init() again and make a new sink."
            )
        super()._refuse_closed()


class ArtifactSink(WandbSink):
    """A sink that writes one artifact at once, and adds no row to the run."""

    def _join(self, run: Any) -> None:
        pass
