"""The interpretations, which attach to an evaluator."""

import torch.nn.functional as F

import ignite_tb_ext as tb
from tests.contracts.row import Row


def plain(run, sink, every):
    return tb.Interpretation(run.loss_fn, keep=1, sink=sink)


def classification(run, sink, every):
    return tb.ClassificationInterpretation(["a", "b", "c"], keep=1, sink=sink)


def multi_label(run, sink, every):
    def one_hot(output):
        return output[0], F.one_hot(output[1], 3)

    return tb.MultiLabelInterpretation(["a", "b", "c"], keep=1, sink=sink, output_transform=one_hot)


OBSERVERS = [
    Row("Interpretation", plain, on="evaluator"),
    Row("ClassificationInterpretation", classification, on="evaluator"),
    Row("MultiLabelInterpretation", multi_label, on="evaluator"),
]
