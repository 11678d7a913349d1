"""The W&B sink, and the observers that make configs, tables and artifacts."""

from contextlib import contextmanager

import ignite_tb_ext as tb
from tests.contracts.row import Row
from tests.wandb_run import offline_run, read_run


def prediction_table(run, sink, every):
    return tb.PredictionTable(sink, tb.views.Image(), tb.views.Label(["a", "b", "c"]), n=3)


def dataset_artifact(run, sink, every):
    folder = run.folder / "dataset"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.csv").write_text("0,1,2")
    return tb.DatasetArtifact(sink, folder)


OBSERVERS = [
    Row("RunConfig", lambda run, sink, every: tb.RunConfig(sink, {"note": "contract"})),
    Row("PredictionTable", prediction_table, on="evaluator"),
    Row("ModelArtifact", lambda run, sink, every: tb.ModelArtifact(sink)),
    Row("DatasetArtifact", dataset_artifact),
]


@contextmanager
def wandb(folder):
    def read():
        saved = read_run(folder)
        return [(tag, step) for tag in saved.axes for step, _ in saved.series(tag)]

    with offline_run(folder) as run, tb.WandbSink(run) as sink:
        yield sink, read


SINKS = {"wandb": wandb}
