"""The training recipes, and the reports on each epoch."""

import copy
import io

import torch

import ignite_tb_ext as tb
from tests.contracts.row import Row


def quiet(name, make, **options):
    return Row(name, lambda run, sink, every: make(run), logs=False, **options)


def validate_batches(run):
    loader = torch.utils.data.DataLoader(run.valid_loader.dataset, batch_size=4, shuffle=True)
    return tb.Validate(run.evaluator, loader, each_iteration=True)


def phases(run):
    return tb.Phases([tb.Phase(1), tb.Phase(1, copy.copy(run.loader))])


OBSERVERS = [
    quiet("EpochTable", lambda run: tb.EpochTable(marks=True, file=io.StringIO())),
    quiet("LivePlot", lambda run: tb.LivePlot(run.folder / "losses.png")),
    quiet("Validate-each-iteration", validate_batches, cadence=False),
    # It keeps a model of its own, and so has to leave the live one as an observer would.
    quiet("WeightAveraging", lambda run: tb.WeightAveraging(1, run.evaluator, run.valid_loader)),
]

CONTROLS = [
    quiet("OneCycle", lambda run: tb.OneCycle(0.02)),
    quiet("Mixup", lambda run: tb.Mixup(), adapter=False, cadence=False),
    quiet("Phases", phases),
]
