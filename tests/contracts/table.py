"""Every handler and every sink. One row here puts a new one under all the contracts."""

import importlib
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from ignite.metrics import RunningAverage

import ignite_tb_ext as tb
from tests.contracts.row import Row
from tests.support import read_events


def trainer_metrics(run, sink, every):
    average = RunningAverage(output_transform=lambda loss: 1.0)
    average.attach(run.trainer, "running")
    return tb.MetricsLogger(sink)


def image_grids(run, sink, every):
    pairs = torch.utils.data.TensorDataset(run.images, run.images)
    data = {
        "train": (run.images, run.images),
        "valid": torch.utils.data.DataLoader(pairs, batch_size=2, shuffle=True),
    }
    return tb.ImageGrids(sink, run.model.body, data, every=every)


def monitor(run, sink, every):
    cadences = ("loss_every", "histograms_every", "stats_every")
    return tb.Monitor(sink, evaluator=run.evaluator, **dict.fromkeys(cadences, every))


def auto_resume(run, sink, every):
    return tb.AutoResume(tempfile.mkdtemp(dir=run.folder), every=every)


def simple(kind, **options):
    """The row of an observer that takes only a sink and `every`."""
    return Row(kind.__name__, lambda run, sink, every: kind(sink, every=every), **options)


def control(kind, *arguments, adapter=False, name=None, **options):
    def make(run, sink, every):
        return kind(*arguments, **options)

    return Row(name or kind.__name__, make, logs=False, adapter=adapter)


OBSERVERS = [
    simple(tb.LossLogger),
    simple(tb.WeightHistograms),
    simple(tb.GradientStats),
    simple(tb.GradientHistograms),
    simple(tb.HyperparameterLogger),
    simple(tb.Throughput),
    Row("ImageGrids", image_grids),
    Row("ModelGraph", lambda run, sink, every: tb.ModelGraph(sink)),
    Row("MetricsLogger-trainer", trainer_metrics),
    Row("MetricsLogger", lambda run, sink, every: tb.MetricsLogger(sink), on="evaluator"),
    Row("Validate", lambda run, *_: tb.Validate(run.evaluator, run.valid_loader), logs=False),
    Row("Monitor", monitor),
    Row("AutoResume", auto_resume, logs=False),  # it changes no run that it does not resume
]

# All of these can be on one trainer together.
CONTROLS = [
    control(tb.GradientAccumulation, 4),
    control(tb.MixedPrecision, init_scale=2**17, growth_interval=2),
    control(tb.GradientClipping, 0.5, adapter=True),
    control(tb.SkipNonFinite),
    control(tb.WeightDecay, 0.1, adapter=True),
    control(tb.Regularizer, lambda step: 0.1 * step.output.float().square().mean()),
    control(tb.FreezeLayers, adapter=True),
    control(tb.ResetState, adapter=True),
]


@contextmanager
def memory(folder):
    """Yields the sink, and a function that, after the block, lists every `(tag, step)`."""
    with tb.MemorySink() as sink:
        yield sink, lambda: [(record.tag, record.step) for record in sink.records]


@contextmanager
def tensorboard(folder):
    def read():
        events = read_events(folder / "logs")
        readers = {
            "scalars": events.Scalars,
            "histograms": events.Histograms,
            "images": events.Images,
            "tensors": events.Tensors,
        }
        found = [("graph", 1)] if events.Tags()["graph"] else []
        for kind, reader in readers.items():
            found += [(tag, event.step) for tag in events.Tags()[kind] for event in reader(tag)]
        return found

    with tb.TensorBoardSink(folder / "logs") as sink:
        yield sink, read


SINKS = {"memory": memory, "tensorboard": tensorboard}

# A rows_<area>.py may define OBSERVERS, CONTROLS and SINKS, in the forms above.
for _path in sorted(Path(__file__).parent.glob("rows_*.py")):
    _rows = importlib.import_module(f"tests.contracts.{_path.stem}")
    OBSERVERS += getattr(_rows, "OBSERVERS", [])
    CONTROLS += getattr(_rows, "CONTROLS", [])
    SINKS |= getattr(_rows, "SINKS", {})

HANDLERS = OBSERVERS + CONTROLS
LOGGERS = [row for row in OBSERVERS if row.logs]
