"""Records in an MLflow run."""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from ignite_tb_ext._checks import import_extra
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext.sinks.files import Artifact
from ignite_tb_ext.sinks.mlflow.run import MOST_METRICS, MlflowRun
from ignite_tb_ext.sinks.mlflow.sender import Request, Sender
from ignite_tb_ext.sinks.records import (
    ConfigRecord,
    FileRecord,
    ImageRecord,
    Record,
    ScalarRecord,
    TableRecord,
    TextRecord,
)
from ignite_tb_ext.sinks.sink import DEFAULT_PENDING_BYTES, Sink

_FLUSH_SECONDS = 10.0  # for one request, after which a flush leaves it to the background
_CLOSE_SECONDS = 300.0
_TRY_AGAIN = (408, 429)


class MlflowSink(Sink):
    """Writes scalars, the config, pictures, texts, tables and files to an MLflow run.

    Needs `mlflow`. It never ends the run. MLflow has no histograms or graphs, so those are ignored.
    While the server is away, records wait in memory and training goes on; the next checkpoint
    waits ten seconds for them, and closing the sink five minutes. After a restart in the same run,
    nothing is logged twice.

    Args:
        run_id: By default the active run's. With several ranks, only rank 0 needs one.
        tracking_uri: By default MLflow's present one.
        max_pending_bytes: As for `Sink`. So much again of pictures may wait for the server.

    Notes:
        - MLflow cannot delete a point. So a resumed run leaves out those that are there already,
          and if you have edited the script, the old and the new values both show. While the server
          is away, records wait in memory: they are lost if the job is killed meanwhile.
        - Scalars are metrics, sent in batches. A tag that MLflow would refuse is changed, and gets
          a digest. The config becomes parameters with dotted names, cut to 6,000 characters, and
          `config.json`. Pictures, texts, tables and files are artifacts. A model replaces that of
          an earlier step. Another trainer's goes to a folder that ends in `-2`, and so on.

    Examples:
        >>> import mlflow  # doctest: +SKIP
        >>> with mlflow.start_run(), MlflowSink() as sink:  # doctest: +SKIP
        ...     Monitor(sink).attach(trainer)
        ...     _ = trainer.run(loader)
    """

    def __init__(
        self,
        run_id: str | None = None,
        *,
        tracking_uri: str | None = None,
        max_pending_bytes: int = DEFAULT_PENDING_BYTES,
    ) -> None:
        super().__init__(max_pending_bytes=max_pending_bytes)
        mlflow = import_extra("mlflow", "MlflowSink")
        if not isinstance(run_id, str | None):
            raise TypeError(
                f"run_id must be text, got {type(run_id).__name__}. Pass run.info.run_id."
            )
        active = mlflow.active_run()  # which is this thread's, and not the worker's
        self.run_id = run_id or (active and active.info.run_id)
        self._scalars: list[tuple[ScalarRecord, int]] = []
        self._sender = Sender(_is_outage, self._note_loss)
        if rank() != 0:
            return
        if self.run_id is None:
            raise RuntimeError(
                "MlflowSink needs a run, and none is active. Call mlflow.start_run() first, or "
                "pass run_id=."
            )
        # Between its attempts, MLflow would draw from the `random` that training draws from.
        os.environ["MLFLOW_HTTP_REQUEST_BACKOFF_JITTER"] = "0"
        self._run = MlflowRun(mlflow.MlflowClient(tracking_uri), self.run_id)

    def write(self, record: Record) -> None:
        run, add = self._run, self._sender.add
        if isinstance(record, ScalarRecord):
            self._scalars.append((record, time.time_ns() // 10**6))
            if len(self._scalars) == MOST_METRICS:
                self.commit()
        elif isinstance(record, ConfigRecord):
            add(Request(record.tag, partial(run.log_config, record.value, record.step)))
        elif isinstance(record, ImageRecord):
            if self._sender.size > self.max_pending_bytes:
                raise MemoryError("too many pictures are waiting for the server")
            add(Request(record.tag, partial(run.log_image, record), size=record.value.nbytes))
        elif isinstance(record, TextRecord):
            add(Request(record.tag, partial(run.log_text, record, run.name_for(record))))
        elif isinstance(record, TableRecord):
            add(Request(record.tag, partial(run.log_table, record, run.name_for(record))))
        elif isinstance(record, FileRecord):
            place = run.folder_for(record.tag, record.value, record.step)
            upload = partial(self._upload, place, record.value, *_kept(record.value))
            add(Request(record.tag, upload))

    def commit(self) -> None:
        scalars, self._scalars = self._scalars, []
        if scalars:
            self._sender.add(
                self._request_for(scalars)._replace(parts=partial(self._by_tag, scalars))
            )

    def flush(self) -> None:
        super().flush()
        if not self._sender.wait(_FLUSH_SECONDS):
            self.delivery.warnings.warn(
                "away",
                f"{self!r} is waiting for its server. Training goes on, and the records are sent "
                "when it answers. They are lost if this process ends before the sink is closed.",
            )

    def release(self) -> None:
        if not self._sender.wait_again(_CLOSE_SECONDS):
            self.dropped += (lost := self._sender.give_up())
            raise TimeoutError(f"{lost} records are lost, since the server has not answered")

    def __repr__(self) -> str:
        return f"MlflowSink({self.run_id!r})"

    def _forget_held(self) -> None:
        self._scalars, self._sender = [], Sender(_is_outage, self._note_loss)

    def _request_for(self, scalars: list[tuple[ScalarRecord, int]]) -> Request:
        return Request(scalars[0][0].tag, partial(self._run.log_scalars, scalars), len(scalars))

    def _by_tag(self, scalars: list[tuple[ScalarRecord, int]]) -> list[Request]:
        """So that a tag which the server refuses takes no other with it."""
        tags = dict.fromkeys(record.tag for record, _ in scalars)
        return [self._request_for([x for x in scalars if x[0].tag == tag]) for tag in tags]

    def _upload(self, place: str, artifact: Artifact, files: dict[str, Path], folder: Any) -> None:
        self._run.log_files(place, artifact, files)
        if folder is not None:
            folder.cleanup()

    def _note_loss(self, request: Request, error: Exception) -> None:
        self.dropped += request.records
        self.delivery.warnings.report(f"{self!r} could not write {request.label!r}", error)


def _kept(artifact: Artifact) -> tuple[dict[str, Path], Any]:
    """The files, and the folder of their copies: a model's may be replaced before it is sent."""
    if artifact.kind == "dataset":
        return dict(artifact.files), None
    folder = tempfile.TemporaryDirectory(prefix="ignite_tb_ext-")
    copies = {name: Path(folder.name, name) for name in artifact.files}
    for name, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(artifact.files[name], copy)
    return copies, folder


def _is_outage(error: BaseException) -> bool:
    """Whether it has come from the network, or from a server that says to try again."""
    import requests

    while not isinstance(error, requests.RequestException):
        if (cause := error.__cause__ or error.__context__) is None:
            return False
        error = cause
    status = getattr(error.response, "status_code", 500)
    return status >= 500 or status in _TRY_AGAIN
