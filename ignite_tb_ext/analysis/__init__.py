"""Tools for before and after a run: learning rates, layer tables, predictions and mistakes."""

from ignite_tb_ext.analysis.classification import ClassificationInterpretation
from ignite_tb_ext.analysis.interpretation import Interpretation
from ignite_tb_ext.analysis.lr_curve import LRCurve
from ignite_tb_ext.analysis.lr_sweep import lr_find

__all__ = [
    "ClassificationInterpretation",
    "Interpretation",
    "LRCurve",
    "lr_find",
]
