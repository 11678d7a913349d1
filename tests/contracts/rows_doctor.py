"""The doctor, and the observers of its signals."""

import ignite_tb_ext as tb
from tests.contracts.row import Row


def observer(kind, **options):
    return Row(kind.__name__, lambda run, sink, every: kind(sink, every=every), **options)


OBSERVERS = [
    Row("Doctor", lambda run, sink, every: tb.Doctor(sink, evaluator=run.evaluator, every=every)),
    observer(tb.ActivationStats),
    observer(tb.UpdateRatios),
    observer(tb.GradientNoiseScale, adapter=False, needs=lambda run: [tb.GradientAccumulation(3)]),
]
